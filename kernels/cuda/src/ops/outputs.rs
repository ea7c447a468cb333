//! Samples and scores on the device, and brings the outputs back to the host.

use std::ops::Range;

use baton_kernels::{Error, KEPT_SAMPLES, Result, View, require};
use baton_protocol::{Logprobs, LogprobsMode, OutputSpec, Pick, RowOutput, Sample};
use bytemuck::{Pod, Zeroable, cast_slice};

use crate::buffers::{FLOAT, GpuRows};
use crate::device::{CudaDevice, NONE};
use crate::driver::{DeviceAddress, DeviceAllocation, LaunchShape, PinnedMemory};
use crate::kernels::parameters;
use crate::queue::{ComputeQueue, DeviceScratch, FRAMES};

/// These constants must match `device/sampling.cu`.
const THREADS: usize = 256;
const PART_TOKENS: usize = 4096;
const MAX_VOCABULARY: usize = 1 << 24;
const RESULT_WORDS: usize = 4;
const PART_BYTES: usize = 48;
const HISTOGRAM_BYTES: usize = 15 * 256 * size_of::<u64>();
/// These ranges are each search's histograms, one for each digit of its key.
const TOP_K: Range<u32> = 0..4;
const TOP_P: Range<u32> = 4..8;
const TOP_LOGPROBS: Range<u32> = 8..15;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuSampling {
    logits: GpuRows,
    scratch: GpuRows,
    specs: DeviceAddress,
    words: DeviceAddress,
    results: DeviceAddress,
    sampled: DeviceAddress,
    parts: DeviceAddress,
    histograms: DeviceAddress,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct GpuOutputSpec {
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
    number: u32,
    mode: u32,
    padding: u32,
}

/// The specs that one series of launches serves together.
#[derive(Default)]
struct SamplingLaunch {
    specs: Vec<GpuOutputSpec>,
    words: Vec<u32>,
    result_words: usize,
    /// The step has this many samples, with those of this launch.
    samples: usize,
}

impl SamplingLaunch {
    /// Adds words to the launch, and returns their offset and length.
    fn append(&mut self, words: impl IntoIterator<Item = u32>) -> (u32, u32) {
        let start = self.words.len();
        self.words.extend(words);
        (start as u32, (self.words.len() - start) as u32)
    }

    /// Gives a spec the sample's masks, adjustments and temperature, and perhaps its filters.
    fn add_distribution(&mut self, spec: &mut GpuOutputSpec, sample: &Sample, is_filtered: bool, vocabulary: usize) {
        let params = &*sample.params;
        spec.temperature = params.temperature;
        if is_filtered {
            spec.top_k = if params.top_k as usize >= vocabulary { 0 } else { params.top_k };
            (spec.top_p, spec.min_p) = (params.top_p, params.min_p);
        }
        if let Some(mask) = &sample.allowed {
            (spec.mask, spec.mask_words) = self.append(mask.iter().copied());
        }
        let changes = sample.adjustments(vocabulary);
        let words = changes.iter().flat_map(|change| {
            [change.id, change.bias.to_bits(), change.repetition.to_bits(), change.penalty.to_bits()]
        });
        (spec.adjustments, spec.adjustment_count) = (self.append(words).0, changes.len() as u32);
    }

    /// Adds a spec, and returns where its result will lie, in words.
    fn add(&mut self, row: usize, spec: &OutputSpec, vocabulary: usize) -> Result<Range<usize>> {
        let known = |id: &u32| (*id as usize) < vocabulary;
        let scored = (spec.logprobs.is_some() || spec.entropy).into();
        let mut gpu_spec = GpuOutputSpec {
            row: row as u32,
            mask: NONE,
            number: NONE,
            top_p: 1.0,
            scored,
            mode: spec.scaled_by().map_or(LogprobsMode::Raw, |sample| sample.params.logprobs_mode) as u32,
            result: self.result_words as u32,
            ..GpuOutputSpec::default()
        };
        match &spec.pick {
            Pick::None => {}
            Pick::Given(id) | Pick::GivenUnder(id, _) => {
                require!(known(id), "token {id} is outside the vocabulary of {vocabulary}");
                gpu_spec.token = *id;
                if let Some(sample) = spec.scaled_by() {
                    let is_filtered = sample.params.logprobs_mode == LogprobsMode::Processed;
                    self.add_distribution(&mut gpu_spec, sample, is_filtered, vocabulary);
                }
            }
            Pick::Sample(sample) => {
                (gpu_spec.token, gpu_spec.uniform) = (NONE, sample.uniform());
                gpu_spec.number = if self.samples < KEPT_SAMPLES { self.samples as u32 } else { NONE };
                self.samples += 1;
                self.add_distribution(&mut gpu_spec, sample, true, vocabulary);
            }
        }
        if let Some(wanted) = &spec.logprobs {
            require!(wanted.ids.iter().all(known), "a token to score is outside the vocabulary of {vocabulary}");
            (gpu_spec.ids, gpu_spec.id_count) = self.append(wanted.ids.iter().copied());
            gpu_spec.top = wanted.top.min(vocabulary as u32);
        }
        self.specs.push(gpu_spec);
        self.result_words += RESULT_WORDS + (gpu_spec.id_count + 2 * gpu_spec.top) as usize;
        Ok(gpu_spec.result as usize..self.result_words)
    }

    /// Queues only the kernels that some spec needs. If all are greedy, that is two.
    fn run(&self, device: &CudaDevice, sampling: GpuSampling) -> Result<()> {
        let (queue, kernels, specs) = (&device.queue, &device.kernels, self.specs.len());
        let by_part = LaunchShape::fixed([specs, sampling.logits.columns().div_ceil(PART_TOKENS)], THREADS);
        let tempered = || self.specs.iter().filter(|spec| spec.temperature > 0.0);
        let searches = [
            (TOP_K, tempered().any(|spec| spec.top_k > 0)),
            (TOP_P, tempered().any(|spec| spec.top_p < 1.0)),
            (TOP_LOGPROBS, self.specs.iter().any(|spec| spec.top > 0)),
        ];
        if searches.iter().any(|&(_, is_needed)| is_needed) {
            queue.fill(sampling.histograms, specs * HISTOGRAM_BYTES, 0)?;
        }
        queue.launch(&kernels.scan_logits, by_part, parameters![sampling])?;
        for (search, _) in searches.into_iter().filter(|&(_, is_needed)| is_needed) {
            for digit in 0..search.end - search.start {
                queue.launch(&kernels.count_digit, by_part, parameters![sampling, search.start, digit])?;
            }
        }
        if tempered().any(|spec| spec.token == NONE) {
            queue.launch(&kernels.weigh_logits, by_part, parameters![sampling])?;
        }
        if self.specs.iter().any(|spec| spec.mode != LogprobsMode::Raw as u32) {
            queue.launch(&kernels.scale_logits, by_part, parameters![sampling])?;
        }
        queue.launch(&kernels.pick_token, LaunchShape::fixed([specs, 1], THREADS), parameters![sampling])?;
        if self.specs.iter().any(|spec| spec.scored != 0) {
            queue.launch(&kernels.rank_logits, by_part, parameters![sampling])?;
        }
        Ok(())
    }
}

/// An output that is being copied to the host. The ranges count words of its [`OutputBuffer`].
struct PendingOutput {
    result: Option<Range<usize>>,
    /// If logprobs were asked for, this many ids were to be scored.
    scored_ids: Option<usize>,
    entropy: bool,
    hidden: Option<Range<usize>>,
}

/// The pinned memory in which one step's outputs arrive.
struct OutputBuffer {
    memory: PinnedMemory,
    used_words: usize,
    pending: Vec<PendingOutput>,
    outputs: Vec<RowOutput>,
    samples: usize,
}

impl OutputBuffer {
    /// Makes sure that `words` more fit. It waits for the GPU only if this step has filled the buffer.
    fn reserve(&mut self, queue: &mut ComputeQueue, words: usize) -> Result<()> {
        if (self.used_words + words) * FLOAT > self.memory.bytes() {
            queue.drain()?;
            self.collect();
        }
        if words * FLOAT > self.memory.bytes() {
            self.memory = PinnedMemory::new(&queue.context, (words * FLOAT).next_power_of_two())?;
        }
        Ok(())
    }

    fn receive(&mut self, queue: &mut ComputeQueue, from: DeviceAddress, words: usize) -> Result<Range<usize>> {
        let place = self.used_words..self.used_words + words;
        self.used_words = place.end;
        if words > 0 {
            self.memory.download(from, place.start * FLOAT..place.end * FLOAT, queue.stream()?)?;
        }
        Ok(place)
    }

    /// Decodes the pending outputs. Their copies must have finished.
    fn collect(&mut self) {
        let words: &[u32] = cast_slice(self.memory.get(0..std::mem::take(&mut self.used_words) * FLOAT));
        self.outputs.extend(self.pending.drain(..).map(|pending| {
            let hidden = pending.hidden.map(|range| cast_slice(&words[range]).to_vec());
            let Some((&[token, rank, logprob, entropy], rest)) =
                pending.result.and_then(|at| words[at].split_first_chunk())
            else {
                return RowOutput { hidden, ..RowOutput::default() };
            };
            let logprobs = pending.scored_ids.map(|ids| {
                let (ids, top) = rest.split_at(ids);
                let mut top: Vec<_> = top.chunks(2).map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
                top.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
                Logprobs { logprob: f32::from_bits(logprob), rank, top, ids: cast_slice(ids).to_vec() }
            });
            let entropy = pending.entropy.then(|| f32::from_bits(entropy));
            RowOutput { token, logprobs, entropy, hidden, ..RowOutput::default() }
        }));
    }
}

pub(crate) struct StepOutputs {
    results: DeviceScratch,
    /// The latest token of each sample number, which the next step may embed.
    sampled: DeviceAllocation,
    buffers: Vec<OutputBuffer>,
}

impl StepOutputs {
    pub fn new(queue: &ComputeQueue, bytes: usize) -> Result<Self> {
        let context = &queue.context;
        let sampled = DeviceAllocation::new(context, KEPT_SAMPLES * size_of::<u32>(), "sampled tokens")?;
        queue.fill(sampled.address(), sampled.bytes(), 0)?;
        let buffer = |_| {
            let memory = PinnedMemory::new(context, bytes)?;
            Ok(OutputBuffer { memory, used_words: 0, pending: Vec::new(), outputs: Vec::new(), samples: 0 })
        };
        Ok(Self {
            results: DeviceScratch::new(context, bytes)?,
            sampled,
            buffers: (0..FRAMES).map(buffer).collect::<Result<_>>()?,
        })
    }

    pub fn sampled(&self) -> DeviceAddress {
        self.sampled.address()
    }

    /// Returns a step's outputs. Its work must have finished.
    pub fn take(&mut self, step: usize) -> Vec<RowOutput> {
        let buffer = &mut self.buffers[step % FRAMES];
        buffer.collect();
        buffer.samples = 0;
        std::mem::take(&mut buffer.outputs)
    }

    pub fn compute(
        &mut self,
        device: &mut CudaDevice,
        logits: Option<View>,
        hidden: View,
        mut specs: &[(usize, &OutputSpec)],
    ) -> Result<()> {
        let vocabulary = logits.map_or(0, |logits| logits.columns);
        if vocabulary > MAX_VOCABULARY {
            return Err(Error::Unsupported(format!("the CUDA kernels cannot sample from {vocabulary} tokens")));
        }
        for &(row, spec) in specs {
            let has_logits = vocabulary > 0 && logits.is_some_and(|logits| row < logits.rows);
            require!(has_logits || !spec.needs_logits(), "there are no logits for row {row}");
            require!(row < hidden.rows || !spec.hidden, "there is no hidden state for row {row}");
        }
        let logits = logits.map(|logits| device.buffers.rows(logits)?.float32()).transpose()?.unwrap_or_default();
        let hidden = device.buffers.rows(hidden)?.float32()?;
        // Which kernels sample differs from step to step, so a step's graph ends here.
        device.queue.flush()?;
        while !specs.is_empty() {
            specs = &specs[self.compute_some(device, logits, hidden, specs)?..];
        }
        Ok(())
    }

    /// Serves as many specs as the buffers hold, and returns their number.
    fn compute_some(
        &mut self,
        device: &mut CudaDevice,
        logits: GpuRows,
        hidden: GpuRows,
        specs: &[(usize, &OutputSpec)],
    ) -> Result<usize> {
        let part_bytes = logits.columns().div_ceil(PART_TOKENS) * PART_BYTES;
        let spec_bytes = HISTOGRAM_BYTES + part_bytes + logits.columns() * FLOAT;
        let (at_once, histograms) = device.workspace.batch(&mut device.queue, specs.len(), spec_bytes)?;
        let parts = histograms + at_once * HISTOGRAM_BYTES;
        let scratch = GpuRows::dense(parts + at_once * part_bytes, logits.columns(), false);
        // The mark is half the capacity, so that the spec that passes it still fits.
        let enough_words = self.results.bytes().min(device.arguments.bytes()) / FLOAT / 2;
        let buffer = &mut self.buffers[device.queue.frame()];
        let mut launch = SamplingLaunch { samples: buffer.samples, ..SamplingLaunch::default() };
        let (mut places, mut hidden_words) = (Vec::new(), 0);
        for &(row, spec) in &specs[..at_once] {
            places.push(if spec.needs_logits() { Some(launch.add(row, spec, logits.columns())?) } else { None });
            hidden_words += if spec.hidden { hidden.columns() } else { 0 };
            if launch.words.len().max(launch.result_words + hidden_words) >= enough_words {
                break;
            }
        }

        let queue = &mut device.queue;
        buffer.samples = launch.samples;
        buffer.reserve(queue, launch.result_words + hidden_words)?;
        let results = self.results.reserve(queue, launch.result_words * FLOAT)?;
        let sampled = self.sampled.address();
        let lists = device.arguments.stage(queue, [cast_slice(&launch.specs), cast_slice(&launch.words)])?;
        launch.run(
            device,
            GpuSampling { logits, scratch, specs: lists[0], words: lists[1], results, sampled, parts, histograms },
        )?;

        let queue = &mut device.queue;
        let (first, taken) = (buffer.receive(queue, results, launch.result_words)?.start, places.len());
        for (&(row, spec), place) in specs.iter().zip(places) {
            let hidden =
                if spec.hidden { Some(buffer.receive(queue, hidden.skip(row).data, hidden.columns())?) } else { None };
            let result = place.map(|place| first + place.start..first + place.end);
            let scored_ids = spec.logprobs.as_ref().map(|wanted| wanted.ids.len());
            buffer.pending.push(PendingOutput { result, scored_ids, entropy: spec.entropy, hidden });
        }
        Ok(taken)
    }
}
