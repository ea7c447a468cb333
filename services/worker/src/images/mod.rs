//! From a job's image files to the embeddings that its chunks need.
//!
//! Files are decoded and scaled on background threads. The vision encoder shares the decoder's device and ranks, so it
//! runs on the engine thread, in slices between steps. Only the tiles that a job's next chunk may reach are made: a
//! cached or imported prefix needs none.

mod job;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use baton_engine::{Engine, ImageRows, TileSlice};
use baton_media::{Processor, Tile};
use baton_protocol::TenantId;
use baton_sched::{JobId, Outcome, Scheduler};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use job::ImageKey;

use crate::background::{Background, guarded};
use crate::inbox::{Inbox, Input};
use crate::metrics::Metrics;
use crate::recent::Recent;
use crate::request::Request;
use job::{JobImages, TileKey};

/// The bound on cached pixels, and the same again on cached embeddings.
const CACHE_BYTES: usize = 64 << 20;
/// The largest image takes most of a gigabyte while it is decoded and scaled.
const DECODING_THREADS: usize = 2;
/// Jobs that may hold one image's pixels and one chunk's embeddings, and how many of them a tenant or a request may have.
const PLACES: usize = 16;
const PLACES_PER_TENANT: usize = 12;
const PLACES_PER_REQUEST: usize = 4;

pub struct Images {
    processor: Processor,
    jobs: BTreeMap<JobId, JobImages>,
    pixels: Recent<ImageKey, Arc<[Tile]>>,
    embeddings: Recent<TileKey, Arc<[f32]>>,
    /// Dropping an entry stops its work.
    decoding: BTreeMap<ImageKey, DropGuard>,
    /// The tile in the encoder.
    encoding: Option<TileKey>,
    /// Tenants take turns at the encoder, a tile each, and so do the jobs of each.
    last_tenant: TenantId,
    turns: u64,
    threads: Background,
    inbox: Inbox,
    metrics: Metrics,
}

impl Images {
    pub fn new(processor: Processor, inbox: Inbox, metrics: Metrics) -> std::io::Result<Self> {
        Ok(Self {
            processor,
            jobs: BTreeMap::new(),
            pixels: Recent::new(CACHE_BYTES),
            embeddings: Recent::new(CACHE_BYTES),
            decoding: BTreeMap::new(),
            encoding: None,
            last_tenant: TenantId::default(),
            turns: 0,
            threads: Background::start("images", DECODING_THREADS)?,
            inbox,
            metrics,
        })
    }

    /// Call it before the job's first step.
    pub fn add(&mut self, id: JobId, request: &Request, scheduler: &mut Scheduler) {
        if !request.images.is_empty() {
            let job = JobImages::new(request, &self.processor);
            scheduler.set_unready(id, job.unready());
            self.jobs.insert(id, job);
        }
    }

    pub fn remove(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    pub fn forget(&mut self) {
        self.pixels.clear();
        self.embeddings.clear();
    }

    pub fn rows(&self, id: JobId, positions: &Range<usize>, hidden: usize) -> Vec<ImageRows> {
        self.jobs.get(&id).map(|job| job.rows(positions, hidden)).unwrap_or_default()
    }

    /// Follows the jobs to where the scheduler has them, and returns whether that changed what it may run.
    pub fn follow(&mut self, scheduler: &mut Scheduler, chunk_tokens: usize) -> bool {
        for (&id, job) in &mut self.jobs {
            let left = scheduler.unscheduled(id).unwrap_or_default();
            job.move_window(left.start..left.end.min(left.start + chunk_tokens));
        }
        self.give_places();
        let mut has_changed = false;
        for (&id, job) in &mut self.jobs {
            while let Some((tile, cached)) = job.wanted().and_then(|tile| Some((tile, self.embeddings.get(&tile)?))) {
                job.keep(tile, cached);
            }
            if std::mem::take(&mut job.has_changed) {
                scheduler.set_unready(id, job.unready());
                has_changed = true;
            }
        }
        self.find_pixels();
        has_changed
    }

    fn give_places(&mut self) {
        let mut taken: Vec<_> = self.jobs.values().filter(|job| job.has_place).map(|job| job.request).collect();
        while taken.len() < PLACES {
            let claims = self.jobs.values_mut().filter(|job| job.needs_place() && !job.has_place).filter_map(|job| {
                let of_tenant = taken.iter().filter(|other| other.tenant == job.request.tenant).count();
                let of_request = taken.iter().filter(|&&other| other == job.request).count();
                (of_tenant < PLACES_PER_TENANT && of_request < PLACES_PER_REQUEST).then_some((of_tenant, job))
            });
            let Some((_, job)) = claims.min_by_key(|(of_tenant, _)| *of_tenant) else { return };
            job.has_place = true;
            taken.push(job.request);
        }
    }

    /// Has the images decoded that are wanted and not at hand, and no others.
    fn find_pixels(&mut self) {
        let mut under_way = std::mem::take(&mut self.decoding);
        for job in self.jobs.values_mut() {
            let Some((image, _)) = job.wanted() else { continue };
            let held = job.pixels.take().filter(|(held, _)| *held == image);
            job.pixels = held.or_else(|| Some((image, self.pixels.get(&image)?)));
            let Some((_, file)) = job.files.iter().find(|file| job.pixels.is_none() && file.0 == image) else {
                continue;
            };
            self.decoding.entry(image).or_insert_with(|| {
                under_way.remove(&image).unwrap_or_else(|| {
                    let stop = CancellationToken::new();
                    let task = decode(self.processor.clone(), image, file.clone(), stop.clone(), self.inbox.clone());
                    self.threads.run(job.request, task);
                    stop.drop_guard()
                })
            });
        }
    }

    /// A file that cannot be decoded ends the jobs that wait for it.
    pub fn decoded(&mut self, image: ImageKey, tiles: Result<Arc<[Tile]>, String>, scheduler: &mut Scheduler) {
        self.decoding.remove(&image);
        if let Ok(tiles) = &tiles {
            self.metrics.prepared("image");
            self.pixels.insert(image, tiles.clone(), tiles.iter().map(Tile::bytes).sum());
        }
        for (&id, job) in self.jobs.iter_mut().filter(|(_, job)| job.wants_image(image)) {
            match &tiles {
                Ok(tiles) => job.pixels = Some((image, tiles.clone())),
                Err(reason) => scheduler.end(id, Outcome::Invalid(reason.clone())),
            }
        }
    }

    /// Runs one slice of the vision encoder, and returns whether there was work for it. Call [`follow`](Self::follow)
    /// before each.
    pub fn encode(&mut self, engine: &mut dyn Engine, scheduler: &mut Scheduler) -> baton_engine::Result<bool> {
        let is_wanted = |tile: &TileKey| self.jobs.values().any(|job| job.wanted() == Some(*tile));
        let (tile, slice) = match self.encoding.take().filter(is_wanted) {
            Some(tile) => (tile, TileSlice::Next),
            None => {
                let Some((id, tile, pixels)) = self.next_turn() else { return Ok(false) };
                self.turns += 1;
                self.jobs
                    .entry(id)
                    .and_modify(|job| (job.last_turn, self.last_tenant) = (self.turns, job.request.tenant));
                let Some(pixels) = pixels.get(tile.1) else {
                    scheduler.end(id, Outcome::Invalid("an image has too many placeholders".into()));
                    return Ok(true);
                };
                (tile, TileSlice::First(self.processor.patches(pixels)))
            }
        };
        match engine.encode(slice)?.map(Arc::<[f32]>::from) {
            None => self.encoding = Some(tile),
            Some(embeddings) => {
                self.metrics.prepared("tile");
                let waiting = self.jobs.values_mut().filter(|job| job.wanted() == Some(tile));
                waiting.for_each(|job| job.keep(tile, embeddings.clone()));
                self.embeddings.insert(tile, embeddings.clone(), size_of_val(&*embeddings));
            }
        }
        Ok(true)
    }

    fn next_turn(&self) -> Option<(JobId, TileKey, Arc<[Tile]>)> {
        let ready = self.jobs.iter().filter_map(|(&id, job)| Some((id, job.wanted()?, job.pixels.clone()?.1)));
        ready.min_by_key(|(id, ..)| {
            let JobImages { request, last_turn, .. } = self.jobs[id];
            (request.tenant <= self.last_tenant, request.tenant, last_turn)
        })
    }
}

fn decode(
    processor: Processor,
    image: ImageKey,
    file: bytes::Bytes,
    stop: CancellationToken,
    inbox: Inbox,
) -> impl FnMut() -> ControlFlow<()> + Send {
    move || {
        let is_wanted = || !stop.is_cancelled();
        let tiles = is_wanted().then(|| guarded(|| processor.tiles(&file, is_wanted)));
        if let Some(tiles) = tiles.filter(|_| is_wanted()) {
            inbox.send(Input::Decoded(image, tiles.map(Arc::from)));
        }
        ControlFlow::Break(())
    }
}
