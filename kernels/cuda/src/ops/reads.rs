//! Sampling and scoring on the device, and bringing the readings back.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::{Error, Result, View, require};
use baton_protocol::{Logprobs, Pick, RowOutput};
use bytemuck::{Pod, Zeroable, cast_slice};

use crate::buffers::{FLOAT, Rows};
use crate::device::{Device, NONE};
use crate::driver::{Address, Context, PinnedMemory, Shape};
use crate::kernels::parameters;
use crate::queue::{FRAMES, Queue, Scratch};

/// These are as in `device/sampling.cu`.
const THREADS: usize = 256;
const PART_TOKENS: usize = 4096;
const MAX_VOCABULARY: usize = 1 << 24;
const READING_WORDS: usize = 4;
const PART_BYTES: usize = 32;
const HISTOGRAM_BYTES: usize = 15 * 256 * size_of::<u64>();
/// Each search's histograms, one for each digit of its key.
const TOP_K: Range<u32> = 0..4;
const TOP_P: Range<u32> = 4..8;
const TOP_LOGPROBS: Range<u32> = 8..15;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sampling {
    logits: Rows,
    scratch: Rows,
    reads: Address,
    words: Address,
    results: Address,
    parts: Address,
    histograms: Address,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct OutputSpec {
    uniform: f64,
    row: u32,
    token: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_k: u32,
    mask: u32,
    mask_words: u32,
    adjustments: u32,
    adjustment_count: u32,
    scored: u32,
    top: u32,
    ids: u32,
    id_count: u32,
    result: u32,
    padding: u32,
}

/// Reads that are served together.
#[derive(Default)]
struct Launch {
    reads: Vec<OutputSpec>,
    words: Vec<u32>,
    result_words: usize,
}

impl Launch {
    /// The offset and length of the added words.
    fn append(&mut self, words: impl IntoIterator<Item = u32>) -> (u32, u32) {
        let start = self.words.len();
        self.words.extend(words);
        (start as u32, (self.words.len() - start) as u32)
    }

    /// Returns where the read's result will lie, in words.
    fn add(&mut self, row: usize, wish: &baton_protocol::OutputSpec, vocabulary: usize) -> Result<Range<usize>> {
        let known = |id: &u32| (*id as usize) < vocabulary;
        let scored = (wish.logprobs.is_some() || wish.entropy).into();
        let mut read = OutputSpec {
            row: row as u32,
            mask: NONE,
            scored,
            result: self.result_words as u32,
            ..OutputSpec::default()
        };
        match &wish.pick {
            Pick::None => {}
            Pick::Given(id) => {
                require!(known(id), "token {id} is outside the vocabulary of {vocabulary}");
                read.token = *id;
            }
            Pick::Sample(draw) => {
                let baton_protocol::SamplingParams { temperature, top_k, top_p, min_p, .. } = *draw.params;
                let top_k = if top_k as usize >= vocabulary { 0 } else { top_k };
                read = OutputSpec { token: NONE, uniform: draw.uniform(), temperature, top_k, top_p, min_p, ..read };
                if let Some(mask) = &draw.allowed {
                    (read.mask, read.mask_words) = self.append(mask.iter().copied());
                }
                let changes = draw.adjustments(vocabulary);
                let words = changes.iter().flat_map(|change| {
                    [change.id, change.bias.to_bits(), change.repetition.to_bits(), change.penalty.to_bits()]
                });
                (read.adjustments, read.adjustment_count) = (self.append(words).0, changes.len() as u32);
            }
        }
        if let Some(wanted) = &wish.logprobs {
            require!(wanted.ids.iter().all(known), "a token to score is outside the vocabulary of {vocabulary}");
            (read.ids, read.id_count) = self.append(wanted.ids.iter().copied());
            read.top = wanted.top.min(vocabulary as u32);
        }
        self.reads.push(read);
        self.result_words += READING_WORDS + (read.id_count + 2 * read.top) as usize;
        Ok(read.result as usize..self.result_words)
    }

    /// Queues only the kernels that some read needs: two, if all are greedy.
    fn run(&self, device: &Device, sampling: Sampling) -> Result<()> {
        let (queue, kernels, reads) = (&device.queue, &device.kernels, self.reads.len());
        let by_part = Shape::fixed([reads, sampling.logits.columns().div_ceil(PART_TOKENS)], THREADS);
        let drawn = || self.reads.iter().filter(|read| read.token == NONE && read.temperature > 0.0);
        let searches = [
            (TOP_K, drawn().any(|read| read.top_k > 0)),
            (TOP_P, drawn().any(|read| read.top_p < 1.0)),
            (TOP_LOGPROBS, self.reads.iter().any(|read| read.top > 0)),
        ];
        if searches.iter().any(|&(_, is_needed)| is_needed) {
            queue.stream.fill(sampling.histograms, reads * HISTOGRAM_BYTES, 0)?;
        }
        queue.launch(&kernels.scan_logits, by_part, parameters![sampling])?;
        for (search, _) in searches.into_iter().filter(|&(_, is_needed)| is_needed) {
            for digit in 0..search.end - search.start {
                queue.launch(&kernels.count_digit, by_part, parameters![sampling, search.start, digit])?;
            }
        }
        if drawn().next().is_some() {
            queue.launch(&kernels.weigh_logits, by_part, parameters![sampling])?;
        }
        queue.launch(&kernels.pick_token, Shape::fixed([reads, 1], THREADS), parameters![sampling])?;
        if self.reads.iter().any(|read| read.scored != 0) {
            queue.launch(&kernels.rank_logits, by_part, parameters![sampling])?;
        }
        Ok(())
    }
}

/// A reading on its way. The ranges count words of the inbox.
struct Awaited {
    result: Option<Range<usize>>,
    /// How many ids were to be scored, if logprobs were asked for.
    scored_ids: Option<usize>,
    entropy: bool,
    hidden: Option<Range<usize>>,
}

/// Where one step's readings arrive.
struct Inbox {
    memory: PinnedMemory,
    used_words: usize,
    awaited: Vec<Awaited>,
    readings: Vec<RowOutput>,
}

impl Inbox {
    /// Waits only if this step has filled its inbox.
    fn make_room(&mut self, queue: &mut Queue, words: usize) -> Result<()> {
        if (self.used_words + words) * FLOAT > self.memory.bytes() {
            queue.drain()?;
            self.collect();
        }
        if words * FLOAT > self.memory.bytes() {
            self.memory = PinnedMemory::new(&queue.context, (words * FLOAT).next_power_of_two())?;
        }
        Ok(())
    }

    fn receive(&mut self, queue: &Queue, from: Address, words: usize) -> Result<Range<usize>> {
        let place = self.used_words..self.used_words + words;
        self.used_words = place.end;
        if words > 0 {
            self.memory.download(from, place.start * FLOAT..place.end * FLOAT, &queue.stream)?;
        }
        Ok(place)
    }

    /// Only once the copies have finished.
    fn collect(&mut self) {
        let words: &[u32] = cast_slice(self.memory.get(0..std::mem::take(&mut self.used_words) * FLOAT));
        self.readings.extend(self.awaited.drain(..).map(|awaited| {
            let hidden = awaited.hidden.map(|range| cast_slice(&words[range]).to_vec());
            let Some((&[token, rank, logprob, entropy], rest)) =
                awaited.result.and_then(|at| words[at].split_first_chunk())
            else {
                return RowOutput { hidden, ..RowOutput::default() };
            };
            let logprobs = awaited.scored_ids.map(|ids| {
                let (ids, top) = rest.split_at(ids);
                let mut top: Vec<_> = top.chunks(2).map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
                top.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
                Logprobs { logprob: f32::from_bits(logprob), rank, top, ids: cast_slice(ids).to_vec() }
            });
            RowOutput { token, logprobs, entropy: awaited.entropy.then(|| f32::from_bits(entropy)), hidden }
        }));
    }
}

pub(crate) struct Reads {
    results: Scratch,
    inboxes: Vec<Inbox>,
}

impl Reads {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let inbox = |_| {
            let memory = PinnedMemory::new(context, bytes)?;
            Ok(Inbox { memory, used_words: 0, awaited: Vec::new(), readings: Vec::new() })
        };
        Ok(Self { results: Scratch::new(context, bytes)?, inboxes: (0..FRAMES).map(inbox).collect::<Result<_>>()? })
    }

    /// Only once the step's work has finished.
    pub fn take(&mut self, step: usize) -> Vec<RowOutput> {
        let inbox = &mut self.inboxes[step % FRAMES];
        inbox.collect();
        std::mem::take(&mut inbox.readings)
    }

    pub fn read(
        &mut self,
        device: &mut Device,
        logits: Option<View>,
        hidden: View,
        mut reads: &[(usize, &baton_protocol::OutputSpec)],
    ) -> Result<()> {
        let vocabulary = logits.map_or(0, |logits| logits.columns);
        if vocabulary > MAX_VOCABULARY {
            return Err(Error::Unsupported(format!("the CUDA kernels cannot sample from {vocabulary} tokens")));
        }
        for &(row, read) in reads {
            let has_logits = vocabulary > 0 && logits.is_some_and(|logits| row < logits.rows);
            require!(has_logits || !read.needs_logits(), "there are no logits for row {row}");
            require!(row < hidden.rows || !read.hidden, "there is no hidden state for row {row}");
        }
        let logits = logits.map(|logits| device.buffers.rows(logits)?.float32()).transpose()?.unwrap_or_default();
        let hidden = device.buffers.rows(hidden)?.float32()?;
        while !reads.is_empty() {
            reads = &reads[self.read_some(device, logits, hidden, reads)?..];
        }
        Ok(())
    }

    /// Takes as many reads as the buffers hold, and returns their number.
    fn read_some(
        &mut self,
        device: &mut Device,
        logits: Rows,
        hidden: Rows,
        reads: &[(usize, &baton_protocol::OutputSpec)],
    ) -> Result<usize> {
        let part_bytes = logits.columns().div_ceil(PART_TOKENS) * PART_BYTES;
        let read_bytes = HISTOGRAM_BYTES + part_bytes + logits.columns() * FLOAT;
        let (at_once, histograms) = device.workspace.batch(&mut device.queue, reads.len(), read_bytes)?;
        let parts = histograms + at_once * HISTOGRAM_BYTES;
        let scratch = Rows::dense(parts + at_once * part_bytes, logits.columns(), false);
        // Half, so that the read that passes the mark fits too.
        let enough_words = self.results.bytes().min(device.arguments.bytes()) / FLOAT / 2;
        let (mut launch, mut places, mut hidden_words) = (Launch::default(), Vec::new(), 0);
        for &(row, read) in &reads[..at_once] {
            places.push(read.needs_logits().then(|| launch.add(row, read, logits.columns())).transpose()?);
            hidden_words += if read.hidden { hidden.columns() } else { 0 };
            if launch.words.len().max(launch.result_words + hidden_words) >= enough_words {
                break;
            }
        }

        let queue = &mut device.queue;
        let inbox = &mut self.inboxes[queue.frame()];
        inbox.make_room(queue, launch.result_words + hidden_words)?;
        let results = self.results.reserve(queue, launch.result_words * FLOAT)?;
        let lists = device.arguments.stage(queue, [cast_slice(&launch.reads), cast_slice(&launch.words)])?;
        launch
            .run(device, Sampling { logits, scratch, reads: lists[0], words: lists[1], results, parts, histograms })?;

        let queue = &device.queue;
        let (first, taken) = (inbox.receive(queue, results, launch.result_words)?.start, places.len());
        for (&(row, read), place) in reads.iter().zip(places) {
            let hidden =
                read.hidden.then(|| inbox.receive(queue, hidden.skip(row).data, hidden.columns())).transpose()?;
            let result = place.map(|place| first + place.start..first + place.end);
            let scored_ids = read.logprobs.as_ref().map(|wanted| wanted.ids.len());
            inbox.awaited.push(Awaited { result, scored_ids, entropy: read.entropy, hidden });
        }
        Ok(taken)
    }
}
