//! Cuts attention into tasks for blocks, and launches them.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Attention, HeadShape, Result, View, require};
use baton_kv::{KvType, PageLayout};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::store::{GpuProjections, GpuRotary, store};
use crate::buffers::GpuRows;
use crate::device::{CudaDevice, NONE};
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuPagePool, GpuRun, GroupPlan};
use crate::queue::ComputeQueue;
use crate::variants::{AttentionKernel, AttentionPhase};

/// This must match `device/softmax.cuh`.
const SEGMENT_TOKENS: usize = 256;
/// A run of more tokens than this is treated as a prompt.
const MOST_DECODE_TOKENS: usize = 16;
/// A graph's grid has room for a number of tasks that is a power of two in this range, or for as many as there can be.
const TASK_BUCKETS: [usize; 2] = [4, 4096];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuTask {
    first_row: u32,
    start: u32,
    tokens: u32,
    block_table: u32,
    first_query: u32,
    segment: u32,
    partial: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuAttention {
    queries: GpuRows,
    output: GpuRows,
    sinks: GpuRows,
    layer: GpuLayer,
    tasks: DeviceAddress,
    block_tables: DeviceAddress,
    partials: DeviceAddress,
    arrivals: DeviceAddress,
    kv_heads: u32,
    heads: u32,
    group: u32,
    output_dim: u32,
    pub causal: u32,
    pub window: u32,
    pub skipped_keys: u32,
    padding: u32,
    pub scale: f32,
    pub soft_cap: f32,
}

impl GpuAttention {
    /// Makes causal attention with no window or cap, and a scale of 1.
    pub fn new(
        [queries, output]: [GpuRows; 2],
        shape: HeadShape,
        pages: (GpuLayer, usize),
        block_tables: DeviceAddress,
    ) -> Self {
        let counts = [pages.1, queries.columns() / shape.key_dim, shape.group, shape.output_dim];
        let [kv_heads, heads, group, output_dim] = counts.map(|count| count as u32);
        let (layer, causal, window, scale) = (pages.0, 1, NONE, 1.0);
        Self {
            queries,
            output,
            layer,
            block_tables,
            kv_heads,
            heads,
            group,
            output_dim,
            causal,
            window,
            scale,
            ..Self::zeroed()
        }
    }
}

/// One kernel's tasks.
pub(crate) struct AttentionLaunch {
    kernel: Arc<AttentionKernel>,
    window: Option<usize>,
    is_bidirectional: bool,
    tasks: Vec<GpuTask>,
    partials: usize,
    staged: DeviceAddress,
}

impl AttentionLaunch {
    pub fn new(kernel: Arc<AttentionKernel>) -> Self {
        Self {
            kernel,
            window: None,
            is_bidirectional: false,
            tasks: Vec::new(),
            partials: 0,
            staged: DeviceAddress::default(),
        }
    }

    /// Returns the segments that some query of the run sees.
    fn segments(&self, run: &GpuRun) -> Range<usize> {
        let first_key = self.window.map_or(0, |window| (run.start + 1).saturating_sub(window));
        first_key / SEGMENT_TOKENS..(run.start + run.tokens).div_ceil(SEGMENT_TOKENS)
    }

    /// Adds empty tasks, up to a number that holds for many steps with as many rows.
    fn fill_up(&mut self, queue: &mut ComputeQueue, runs: &[GpuRun], group: usize, most_partials: usize) {
        // The bucket depends on nothing in which the ranks of a group may differ, so they change graphs together.
        let work: usize = runs.iter().map(|run| run.tokens * self.segments(run).len()).sum();
        let bucket = work.next_power_of_two().clamp(TASK_BUCKETS[0], TASK_BUCKETS[1]);
        queue.distinguish(bucket);
        let (rows, tiles) = (runs.iter().map(|run| run.tokens).sum::<usize>(), group.div_ceil(self.kernel.queries));
        let most = rows * tiles + most_partials;
        let room = if bucket < TASK_BUCKETS[1] { most.min(bucket * tiles) } else { most };
        self.tasks.resize(room.max(self.tasks.len()), GpuTask::zeroed());
    }

    /// Adds a run's tasks. Each segment gets its own block while `most_partials` results fit, which affects only speed.
    pub fn add(&mut self, run: GpuRun, group: usize, most_partials: usize) {
        let segments = self.segments(&run);
        let [first_row, start, tokens] = [run.first_row, run.start, run.tokens].map(|n| n as u32);
        // The last queries see the most keys, so they start first.
        for first_query in (0..tokens * group as u32).step_by(self.kernel.queries).rev() {
            let task = GpuTask {
                first_row,
                start,
                tokens,
                block_table: run.block_table,
                first_query,
                segment: NONE,
                partial: self.partials.wrapping_sub(segments.start) as u32,
            };
            if segments.len() > 1 && self.partials + segments.len() <= most_partials {
                self.tasks.extend(segments.clone().map(|segment| GpuTask { segment: segment as u32, ..task }));
                self.partials += segments.len();
            } else {
                self.tasks.push(task);
            }
        }
    }
}

/// Layers that agree in these have the same tasks.
#[derive(Clone, Copy, PartialEq)]
struct LayerKind {
    cache_group: usize,
    kv_heads: usize,
    shape: HeadShape,
    window: Option<usize>,
    bidirectional: bool,
}

/// A step's launches, which its layers share.
#[derive(Default)]
pub(crate) struct AttentionPlan(Vec<(LayerKind, Vec<AttentionLaunch>)>);

impl AttentionPlan {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn plan(device: &mut CudaDevice, pages: &GroupPlan, kind: LayerKind) -> Result<Vec<AttentionLaunch>> {
        let Some([causal, ranges]) = pages.pieces.as_ref().filter(|_| kind.bidirectional) else {
            return Self::plan_causal(device, &pages.runs, kind);
        };
        let kernel = device.variants.attention(kind.shape, AttentionPhase::Prefill);
        let mut launch = AttentionLaunch { is_bidirectional: true, ..AttentionLaunch::new(kernel) };
        ranges.iter().for_each(|&run| launch.add(run, kind.shape.group, 0));
        launch.staged = device.queue.keep(&launch.tasks)?;
        let mut launches = Self::plan_causal(device, causal, kind)?;
        launches.push(launch);
        Ok(launches)
    }

    fn plan_causal(device: &mut CudaDevice, runs: &[GpuRun], kind: LayerKind) -> Result<Vec<AttentionLaunch>> {
        let LayerKind { kv_heads, shape, window, .. } = kind;
        let [mut decode, mut prefill] = [AttentionPhase::Decode, AttentionPhase::Prefill]
            .map(|phase| AttentionLaunch { window, ..AttentionLaunch::new(device.variants.attention(shape, phase)) });
        let most_partials = most_partials(device, &decode.kernel, kv_heads);
        let mut runs = runs.to_vec();
        runs.sort_by_key(|run| Reverse(run.start + run.tokens));
        for &run in &runs {
            let blocks = (run.tokens * shape.group).div_ceil(prefill.kernel.queries) * kv_heads;
            // A few tokens after a long cached prefix would leave most of the GPU idle.
            let is_narrow = 2 * blocks < device.hardware.multiprocessors && run.start > 2 * SEGMENT_TOKENS;
            if run.tokens <= MOST_DECODE_TOKENS || is_narrow {
                decode.add(run, shape.group, most_partials);
            } else {
                prefill.add(run, shape.group, 0);
            }
        }
        if device.queue.is_recording() {
            decode.fill_up(&mut device.queue, &runs, shape.group, most_partials);
        }
        (decode.staged, prefill.staged) = (device.queue.keep(&decode.tasks)?, device.queue.keep(&prefill.tasks)?);
        Ok(vec![decode, prefill])
    }

    pub fn attend(
        &mut self,
        device: &mut CudaDevice,
        pool: &GpuPagePool,
        queries: View,
        settings: &Attention,
        output: View,
    ) -> Result<()> {
        let (kv, layer, pages) = pool.layer(settings.place)?;
        let PageLayout { kv_heads, key_dim, value_dim, kv_type, .. } = kv.layout;
        let group = settings.group;
        let heads = queries.columns / key_dim;
        require!(heads > 0 && heads <= kv_heads * group, "{heads} query heads do not fit {settings:?}");
        require!(settings.window != Some(0), "the attention window is empty");
        let output_dim = if value_dim == 0 { (output.columns / heads).min(key_dim) } else { value_dim };
        require!(output_dim > 0 && output_dim % 2 == 0, "an output head cannot be {output_dim} wide");
        let queries = device.buffers.shaped(queries, pool.rows, heads * key_dim)?;
        let output = device.buffers.shaped(output, pool.rows, heads * output_dim)?;

        let shape = HeadShape { key_dim, value_dim, output_dim, group, kv_type };
        let reach = settings.window.unwrap_or(usize::MAX);
        require!(
            reach <= pages.widest_window,
            "a query of layer {} sees keys before its block table",
            settings.place.layer
        );
        let Attention { window, bidirectional, .. } = *settings;
        let kind = LayerKind { cache_group: kv.group, kv_heads, shape, window, bidirectional };
        let index = self.0.iter().position(|(planned, _)| *planned == kind).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push((kind, Self::plan(device, pages, kind)?));
        }
        let attention = GpuAttention {
            sinks: device.buffers.optional(settings.sinks, 1, heads)?.float32()?,
            window: window.and_then(|window| window.try_into().ok()).unwrap_or(NONE),
            skipped_keys: settings.skipped_keys.try_into().unwrap_or(NONE),
            scale: settings.scale,
            soft_cap: settings.soft_cap.unwrap_or(0.0),
            ..GpuAttention::new([queries, output], shape, (layer, kv_heads), pool.block_tables())
        };
        self.0[index].1.iter().try_for_each(|launch| {
            run_tasks(device, launch, GpuAttention { causal: (!launch.is_bidirectional).into(), ..attention })
        })
    }
}

/// Returns how many segments' results the workspace holds.
pub fn most_partials(device: &CudaDevice, kernel: &AttentionKernel, kv_heads: usize) -> usize {
    let counted = device.arrivals.bytes() / size_of::<u32>() / (kv_heads * kernel.warps);
    device.workspace.bytes().checked_div(kv_heads * kernel.partial_bytes).unwrap_or(0).min(counted)
}

fn run_tasks(device: &mut CudaDevice, launch: &AttentionLaunch, attention: GpuAttention) -> Result<()> {
    let (partials, arrivals) = (device.workspace.address(), device.arrivals.address());
    let AttentionKernel { function, output_dim, threads, shared_bytes, .. } = &*launch.kernel;
    let blocks = launch.tasks.len() * attention.kv_heads as usize;
    let grid = [blocks, (attention.output_dim as usize).div_ceil(*output_dim), 1];
    let parameters = parameters![GpuAttention { tasks: launch.staged, partials, arrivals, ..attention }];
    device.queue.launch(function, LaunchShape { grid, threads: *threads, shared_bytes: *shared_bytes }, parameters)
}

/// Runs tasks that are used once.
pub fn attend_once(device: &mut CudaDevice, mut launch: AttentionLaunch, attention: GpuAttention) -> Result<()> {
    [launch.staged] = device.arguments.stage(&mut device.queue, [cast_slice(&launch.tasks)])?;
    run_tasks(device, &launch, attention)
}

/// Puts the keys and values in temporary pages, where the paged kernel can read them.
pub fn attend_all(device: &mut CudaDevice, qkv: [View; 3], heads: usize, scale: f32, output: View) -> Result<()> {
    let (rows, columns, dim) = (qkv[1].rows, output.columns, output.columns / heads.max(1));
    require!(output.rows <= rows, "{} queries for {rows} keys", output.rows);
    require!(dim > 0 && dim % 2 == 0 && heads * dim == columns, "{columns} columns are not {heads} even heads");
    // Each query sees all keys, so any position will do for it.
    let last = GpuRun { first_row: 0, start: rows - output.rows, tokens: output.rows, block_table: 0 };
    let [queries, output] = [qkv[0], output].map(|view| device.buffers.shaped(view, output.rows, columns));
    let [keys, values] = [qkv[1], qkv[2]].map(|view| device.buffers.shaped(view, rows, columns));
    let whole = [queries?, keys?, values?, output?];
    let shape = HeadShape::of_encoder(dim);
    let mut launch = AttentionLaunch::new(device.variants.attention(shape, AttentionPhase::Prefill));
    launch.add(last, 1, 0);
    // This list serves both as the rows' places and as the block table.
    let counting: Vec<u32> = (0..rows as u32).collect();
    let [tasks, counting] =
        device.arguments.stage(&mut device.queue, [cast_slice(&launch.tasks), cast_slice(&counting)])?;
    launch.staged = tasks;

    let (page_tokens, kv_type) = (PAGE_TOKENS, KvType::Bf16);
    let layout = PageLayout { page_tokens, layers: 1, kv_heads: 1, key_dim: dim, value_dim: dim, kv_type };
    let (at_once, pages) =
        device.workspace.batch(&mut device.queue, heads, layout.pages_for(rows) * layout.page_bytes())?;
    for first in (0..heads).step_by(at_once) {
        let kv_heads = at_once.min(heads - first);
        let [queries, keys, values, output] = whole.map(|all| all.slice(first * dim..(first + kv_heads) * dim));
        let layer = GpuLayer::new(pages, &PageLayout { kv_heads, ..layout }, 0);
        store(device, GpuProjections::unrotated(keys, values), rows, GpuRotary::default(), layer, counting)?;
        let attention = GpuAttention::new([queries, output], shape, (layer, kv_heads), counting);
        run_tasks(device, &launch, GpuAttention { causal: 0, scale, ..attention })?;
    }
    Ok(())
}
