//! Cuts attention into tasks for blocks, and launches them.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{HeadShape, Result, View, require};
use baton_kv::{KvType, PageLayout};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::store::{GpuProjections, GpuRotary, store};
use crate::buffers::GpuRows;
use crate::device::{CudaDevice, NONE};
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuRun};
use crate::queue::ComputeQueue;
use crate::variants::{AttentionKernel, AttentionPhase};

/// This must match `device/softmax.cuh`.
pub(super) const SEGMENT_TOKENS: usize = 256;
/// A graph's grid has room for a number of tasks that is a power of two in this range, or for as many as there can be.
const TASK_BUCKETS: [usize; 2] = [4, 4096];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuTask {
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
    pub queries: GpuRows,
    pub output: GpuRows,
    pub sinks: GpuRows,
    pub layer: GpuLayer,
    pub tasks: DeviceAddress,
    pub block_tables: DeviceAddress,
    pub partials: DeviceAddress,
    pub arrivals: DeviceAddress,
    pub kv_heads: u32,
    pub heads: u32,
    pub group: u32,
    pub output_dim: u32,
    pub causal: u32,
    pub window: u32,
    pub skipped_keys: u32,
    /// This is 1 over the natural logarithm of the position from which capped scores grow, or 0 if they do not.
    pub growth: f32,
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
    pub kernel: Arc<AttentionKernel>,
    pub window: Option<usize>,
    pub is_bidirectional: bool,
    pub(super) tasks: Vec<GpuTask>,
    partials: usize,
    pub staged: DeviceAddress,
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
    pub(super) fn fill_up(&mut self, queue: &mut ComputeQueue, runs: &[GpuRun], group: usize, most_partials: usize) {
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

/// Returns how many segments' results the workspace holds.
pub fn most_partials(device: &CudaDevice, kernel: &AttentionKernel, kv_heads: usize) -> usize {
    let counted = device.arrivals.bytes() / size_of::<u32>() / (kv_heads * kernel.warps);
    device.workspace.bytes().checked_div(kv_heads * kernel.partial_bytes).unwrap_or(0).min(counted)
}

pub(super) fn run_tasks(device: &mut CudaDevice, launch: &AttentionLaunch, attention: GpuAttention) -> Result<()> {
    run_some_tasks(device, launch, 0..launch.tasks.len(), attention)
}

pub(super) fn run_some_tasks(
    device: &mut CudaDevice,
    launch: &AttentionLaunch,
    tasks: Range<usize>,
    attention: GpuAttention,
) -> Result<()> {
    let (partials, arrivals) = (device.workspace.address(), device.arrivals.address());
    let AttentionKernel { function, output_dim, threads, shared_bytes, .. } = &*launch.kernel;
    let (blocks, tasks) =
        (tasks.len() * attention.kv_heads as usize, launch.staged + tasks.start * size_of::<GpuTask>());
    let grid = [blocks, (attention.output_dim as usize).div_ceil(*output_dim), 1];
    let parameters = parameters![GpuAttention { tasks, partials, arrivals, ..attention }];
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
