//! From a job's image files to the embeddings that its chunks need.
//!
//! Files are decoded and scaled on background threads. The vision encoder shares the decoder's device and ranks, so it
//! runs on the engine thread, in slices between steps. Only the tiles that a job's next chunk may reach are made: a
//! cached or imported prefix needs none.
//!
//! A job whose router has named encoders asks those first. On an encoder, each such call is a job here like any other.

mod job;
mod key;
mod remote;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_engine::{Engine, TileEmbeddings};
use baton_media::{Processor, Tile};
use baton_protocol::{Media, Outcome, Peer, Step, TenantId, TileSlice};
use baton_sched::{JobSpec, WorkerCore, WorkerJobId};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use key::ImageKey;

use crate::background::{BackgroundThreads, guarded};
use crate::encoders::{EncodeCall, EncoderClient, EncoderDesk, FetchedTiles};
use crate::lru::LruCache;
use crate::metrics::WorkerMetrics;
use job::JobImages;
use key::{BatchKey, TileKey};
use remote::OpenCall;

/// The bound on cached pixels, and the same again on cached embeddings unless the worker is an encoder.
pub const CACHE_BYTES: usize = 64 << 20;
/// The largest image takes most of a gigabyte while it is decoded and scaled.
const DECODING_THREADS: usize = 2;
/// How many jobs may hold one image's pixels and one chunk's embeddings, and how many of them a tenant or a request may have.
const PERMITS: usize = 16;
const PERMITS_PER_TENANT: usize = 12;
const PERMITS_PER_REQUEST: usize = 4;

/// What other threads have for the [`ImageEncoder`].
pub enum MediaNews {
    /// An error says what is wrong with the image's file.
    Decoded(ImageKey, Result<Arc<[Tile]>, String>),
    /// A job's call to an encoder has ended.
    Fetched { job: WorkerJobId, batch: BatchKey, encoder: Peer, numbers: Vec<usize>, tiles: FetchedTiles },
    /// Another worker calls this encoder.
    Called(EncodeCall),
}

type OnNews = Arc<dyn Fn(MediaNews) + Send + Sync>;

/// The encoder has one tile under way in each of its [lanes](Processor::lanes).
#[derive(Default)]
struct EncoderLane {
    /// The tile that it is in the middle of, and what has come of that so far.
    encoding: Option<(TileKey, TileEmbeddings)>,
    /// Tenants take turns at a lane, a tile each, and so do the jobs of each.
    last_tenant: TenantId,
    /// Busy lanes get equal time. This is how much more it has had than the one that was furthest behind.
    ahead: Duration,
}

pub struct ImageEncoder {
    processor: Processor,
    jobs: BTreeMap<WorkerJobId, JobImages>,
    pixels: LruCache<ImageKey, Arc<[Tile]>>,
    embeddings: LruCache<TileKey, Arc<TileEmbeddings>>,
    /// Dropping an entry stops its work.
    decoding: BTreeMap<ImageKey, DropGuard>,
    lanes: Vec<EncoderLane>,
    turns: u64,
    /// How long the encoder may run after a step, which is as long as prompts may beside streams.
    turn: Duration,
    /// How far it has overrun its turns.
    debt: Duration,
    threads: BackgroundThreads,
    client: EncoderClient,
    desk: EncoderDesk,
    on_news: OnNews,
    metrics: WorkerMetrics,
}

impl ImageEncoder {
    pub fn new(
        processor: Processor,
        turn: Duration,
        cache_bytes: usize,
        client: EncoderClient,
        on_news: OnNews,
        metrics: WorkerMetrics,
    ) -> std::io::Result<Self> {
        Ok(Self {
            lanes: processor.lanes().iter().map(|_| EncoderLane::default()).collect(),
            processor,
            jobs: BTreeMap::new(),
            pixels: LruCache::new(CACHE_BYTES),
            embeddings: LruCache::new(cache_bytes),
            decoding: BTreeMap::new(),
            turns: 0,
            threads: BackgroundThreads::start("images", DECODING_THREADS)?,
            turn,
            debt: Duration::ZERO,
            client,
            desk: EncoderDesk::default(),
            on_news,
            metrics,
        })
    }

    /// Call it before the job's first step.
    pub fn add(&mut self, id: WorkerJobId, spec: &Arc<JobSpec>, core: &mut WorkerCore) {
        if !spec.media.is_empty() {
            let mut job = JobImages::new(id, spec, &self.processor);
            if self.desk.tiles(id).is_some_and(|tiles| !job.answer_call(tiles)) {
                return core.end(id, Outcome::Invalid("the call names a tile that its media lack".into()));
            }
            core.set_unready(id, job.unready());
            self.jobs.insert(id, job);
        }
    }

    pub fn remove(&mut self, id: WorkerJobId, outcome: Outcome) {
        self.jobs.remove(&id);
        self.desk.answer(id, Err(outcome));
    }

    pub fn take_news(&mut self, news: MediaNews, core: &mut WorkerCore) {
        match news {
            MediaNews::Decoded(image, tiles) => self.decoded(image, tiles, core),
            MediaNews::Called(call) => self.desk.take(call, core),
            MediaNews::Fetched { job, batch, encoder, numbers, tiles } => {
                let Some(job) = self.jobs.get_mut(&job) else { return };
                if !job.remote.close(batch, &encoder, &numbers) {
                    return;
                }
                self.metrics.encoder_call(if tiles.is_ok() { "done" } else { "failed" });
                let tiles = tiles.inspect_err(|cause| {
                    tracing::warn!(request_id = job.request_id(), encoder = encoder.id, cause, "an encoder failed");
                    job.remote.give_up_on(&encoder);
                });
                for (number, embeddings) in numbers.into_iter().zip(tiles.unwrap_or_default()) {
                    self.embeddings.insert((batch.0, number), embeddings.clone(), embeddings.bytes());
                    job.keep((batch.0, number), embeddings);
                }
            }
        }
    }

    pub fn forget(&mut self) {
        self.pixels.clear();
        self.embeddings.clear();
        self.metrics.embeddings_cached(0);
        self.lanes.iter_mut().for_each(|lane| lane.encoding = None);
    }

    /// Gives each chunk the embeddings that take the place of its image tokens.
    pub fn add_rows(&self, step: &mut Step) {
        for chunk in &mut step.chunks {
            if let Some(job) = self.jobs.get(&WorkerJobId(chunk.sequence.0)) {
                chunk.images = job.rows(&(chunk.start..chunk.start + chunk.tokens.len()));
            }
        }
    }

    /// Runs the encoder after a step that took `step_time`, or after none. Returns whether anything moved.
    ///
    /// Its turn is half as long as the step, if that is more than the usual one. A slice that overruns is made up for in
    /// the next turns, unless no step is waiting.
    pub fn take_turn(
        &mut self,
        step_time: Option<Duration>,
        engine: &mut dyn Engine,
        core: &mut WorkerCore,
    ) -> baton_engine::Result<bool> {
        let turn = self.turn.max(step_time.unwrap_or_default() / 2).max(Duration::from_millis(1));
        let debt = if step_time.is_some() { self.debt } else { Duration::ZERO };
        let (start, chunk_tokens) = (Instant::now(), engine.info().max_prefill_tokens);
        let (mut has_moved, mut may_begin) = (self.follow(core, chunk_tokens), debt < turn);
        while may_begin && self.encode(engine, core)? {
            self.follow(core, chunk_tokens);
            (has_moved, may_begin) = (true, debt + start.elapsed() < turn);
        }
        self.debt = (debt + start.elapsed()).saturating_sub(turn);
        Ok(has_moved)
    }

    /// Follows the jobs to where the core has them, and returns whether that changed what it may run.
    fn follow(&mut self, core: &mut WorkerCore, chunk_tokens: usize) -> bool {
        for (&id, job) in &mut self.jobs {
            job.move_window(core.unscheduled(id).unwrap_or_default(), chunk_tokens);
        }
        self.give_permits();
        let mut has_changed = false;
        for (&id, job) in &mut self.jobs {
            for (tile, cached) in job.missing().into_iter().filter_map(|it| Some((it, self.embeddings.get(&it)?))) {
                self.metrics.embeddings_found();
                job.keep(tile, cached);
            }
            if std::mem::take(&mut job.has_changed) {
                core.set_unready(id, job.unready());
                has_changed = true;
            }
        }
        self.metrics.embeddings_cached(self.embeddings.size());
        self.ask_encoders(&core.weights().digest);
        self.find_pixels();
        self.desk.settle(|id| self.jobs.get(&id)?.all_tiles(), core) || has_changed
    }

    fn ask_encoders(&mut self, digest: &str) {
        for (&id, job) in &mut self.jobs {
            while let Some((batch, order)) = job.next_order(&self.processor) {
                let (encoder, numbers, on_news) = (order.encoder.clone(), order.tiles.clone(), self.on_news.clone());
                let asked = (encoder.clone(), numbers.clone());
                let on_end = move |tiles| on_news(MediaNews::Fetched { job: id, batch, encoder, numbers, tiles });
                let _task = self.client.ask(order, digest, on_end);
                job.remote.open(batch, OpenCall { encoder: asked.0, tiles: asked.1, _task });
            }
        }
    }

    fn give_permits(&mut self) {
        let mut taken: Vec<_> = self.jobs.values().filter(|job| job.has_permit).map(|job| job.request).collect();
        while taken.len() < PERMITS {
            let claims = self.jobs.values_mut().filter(|job| job.needs_permit() && !job.has_permit).filter_map(|job| {
                let of_tenant = taken.iter().filter(|other| other.tenant == job.request.tenant).count();
                let of_request = taken.iter().filter(|&&other| other == job.request).count();
                (of_tenant < PERMITS_PER_TENANT && of_request < PERMITS_PER_REQUEST).then_some((of_tenant, job))
            });
            let Some((_, job)) = claims.min_by_key(|(of_tenant, _)| *of_tenant) else { return };
            job.has_permit = true;
            taken.push(job.request);
        }
    }

    /// Starts decoding the images that are wanted and not at hand, and stops decoding all others.
    fn find_pixels(&mut self) {
        let mut under_way = std::mem::take(&mut self.decoding);
        for job in self.jobs.values_mut() {
            let Some((image, _)) = job.wanted() else { continue };
            let held = job.pixels.take().filter(|(held, _)| *held == image);
            job.pixels = held.or_else(|| Some((image, self.pixels.get(&image)?)));
            if job.pixels.is_some() {
                continue;
            }
            let Some(file) = job.file(image) else { continue };
            self.decoding.entry(image).or_insert_with(|| {
                under_way.remove(&image).unwrap_or_else(|| {
                    let stop = CancellationToken::new();
                    let task = decode(self.processor.clone(), image, file.clone(), stop.clone(), self.on_news.clone());
                    self.threads.run(job.request, task);
                    stop.drop_guard()
                })
            });
        }
    }

    /// A file that cannot be decoded ends the jobs that wait for it.
    fn decoded(&mut self, image: ImageKey, tiles: Result<Arc<[Tile]>, String>, core: &mut WorkerCore) {
        self.decoding.remove(&image);
        if let Ok(tiles) = &tiles {
            self.metrics.prepared("image");
            self.pixels.insert(image, tiles.clone(), tiles.iter().map(Tile::bytes).sum());
        }
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.wants_image(image)) {
            match &tiles {
                Ok(tiles) => job.pixels = Some((image, tiles.clone())),
                Err(reason) => core.end(id, Outcome::Invalid(reason.clone())),
            }
        }
    }

    /// Runs one slice of the vision encoder, and returns whether there was work for it. Call [`follow`](Self::follow)
    /// before each.
    fn encode(&mut self, engine: &mut dyn Engine, core: &mut WorkerCore) -> baton_engine::Result<bool> {
        let mut order: Vec<_> = self.lanes.iter().map(|lane| lane.ahead).zip(0..).collect();
        order.sort_unstable();
        for (ahead, lane) in order {
            let start = Instant::now();
            if self.encode_in(lane, engine, core)? {
                self.lanes.iter_mut().for_each(|lane| lane.ahead = lane.ahead.saturating_sub(ahead));
                self.lanes[lane].ahead = start.elapsed();
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn encode_in(&mut self, lane: usize, engine: &mut dyn Engine, core: &mut WorkerCore) -> baton_engine::Result<bool> {
        let is_wanted = |(tile, _): &(TileKey, _)| self.jobs.values().any(|job| job.wanted() == Some(*tile));
        let (tile, mut embeddings, slice) = match self.lanes[lane].encoding.take().filter(is_wanted) {
            Some((tile, embeddings)) => (tile, embeddings, TileSlice::Next { lane }),
            None => {
                let Some((id, tile, pixels)) = self.next_turn(lane) else { return Ok(false) };
                self.turns += 1;
                if let Some(job) = self.jobs.get_mut(&id) {
                    (job.last_turn, self.lanes[lane].last_tenant) = (self.turns, job.request.tenant);
                }
                let Some(pixels) = pixels.get(tile.1) else {
                    core.end(id, Outcome::Invalid("an image has too many placeholders".into()));
                    return Ok(true);
                };
                let tokens = self.processor.tokens(pixels);
                let slice = TileSlice::First { width: pixels.width, frames: pixels.frames, rgb: pixels.rgb.clone() };
                (tile, TileEmbeddings::new(tokens, engine.info().hidden_size), slice)
            }
        };
        if !embeddings.extend(engine.encode(slice)?) {
            self.lanes[lane].encoding = Some((tile, embeddings));
            return Ok(true);
        }
        self.metrics.prepared("tile");
        let embeddings = Arc::new(embeddings);
        let waiting = self.jobs.values_mut().filter(|job| job.wanted() == Some(tile));
        waiting.for_each(|job| job.keep(tile, embeddings.clone()));
        self.embeddings.insert(tile, embeddings.clone(), embeddings.bytes());
        Ok(true)
    }

    fn next_turn(&self, lane: usize) -> Option<(WorkerJobId, TileKey, Arc<[Tile]>)> {
        let ready = self.jobs.iter().filter_map(|(&id, job)| Some((id, job.wanted()?, job.pixels.clone()?.1)));
        // All tiles of an image are equally large.
        let ready = ready.filter(|(.., tiles)| self.processor.lane(&tiles[0]) == lane);
        ready.min_by_key(|(id, ..)| {
            let JobImages { request, last_turn, .. } = self.jobs[id];
            (request.tenant <= self.lanes[lane].last_tenant, request.tenant, last_turn)
        })
    }
}

fn decode(
    processor: Processor,
    image: ImageKey,
    file: Media,
    stop: CancellationToken,
    on_news: OnNews,
) -> impl FnMut() -> ControlFlow<()> + Send {
    move || {
        let is_wanted = || !stop.is_cancelled();
        if is_wanted() {
            let tiles = guarded(|| processor.tiles(file.kind, &file.data, file.grid, is_wanted));
            // Work that was stopped fails, and that error must not reach a later job that wants the same image.
            if is_wanted() {
                on_news(MediaNews::Decoded(image, tiles.map(Arc::from)));
            }
        }
        ControlFlow::Break(())
    }
}
