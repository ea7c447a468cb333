//! Launches the kernels of sparse attention that pool keys, choose them and gather them. The last two take as many rows
//! at a time as the workspace holds.

use std::ops::Range;

use baton_kernels::{ChosenKeys, Error, KeyIndex, KeyPooling, KvHeads, Result, View, require};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::rows::norm_of;
use crate::buffers::{FLOAT, GpuRows};
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape, WARP};
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuPagePool, GpuRun};
use crate::queue::ComputeQueue;

/// These must match `device/index.cu`.
const SCORE_THREADS: usize = 128;
const SCORED_KEYS: usize = 1024;
const CHOOSE_THREADS: usize = 256;
const GATHER_THREADS: usize = 256;
/// Any GPU gives a block this much shared memory without being asked.
const MOST_SHARED_BYTES: usize = 48 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SparseRow {
    pub row: u32,
    pub position: u32,
    block_table: u32,
}

impl SparseRow {
    pub fn all(runs: &[GpuRun]) -> Vec<Self> {
        let rows = runs.iter().flat_map(|run| (0..run.tokens).map(move |token| run.part(token..token + 1)));
        rows.map(|it| Self { row: it.first_row as u32, position: it.start as u32, block_table: it.block_table })
            .collect()
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuSparse {
    chosen: GpuRows,
    layer: GpuLayer,
    rows: DeviceAddress,
    block_tables: DeviceAddress,
    kv_heads: u32,
    block: u32,
    top: u32,
    ratio: u32,
    pooled: u32,
    padding: u32,
}

impl GpuSparse {
    /// `rows` is the address of a list of [`SparseRow`].
    pub fn new(
        device: &CudaDevice,
        pool: &GpuPagePool,
        (kv, layer): (&KvHeads, GpuLayer),
        chosen: ChosenKeys,
        rows: DeviceAddress,
    ) -> Result<Self> {
        let [kv_heads, block, top] = [kv.layout.kv_heads, chosen.sparsity.block, chosen.sparsity.top].map(|n| n as u32);
        let pooled = chosen.sparsity.pooled.into();
        let (chosen, block_tables) = (device.buffers.rows(chosen.blocks)?, pool.block_tables());
        Ok(Self { chosen, layer, rows, block_tables, kv_heads, block, top, ratio: 0, pooled, padding: 0 })
    }

    /// Returns the operands for some of the rows, and how many blocks those take along the grid's first axis.
    fn part(self, rows: Range<usize>) -> (Self, usize) {
        (Self { rows: self.rows + rows.start * size_of::<SparseRow>(), ..self }, rows.len() * self.kv_heads as usize)
    }

    /// Copies the chosen keys of some of the rows to `gathered`, where each of those rows has `pages` pages.
    pub fn gather(self, device: &CudaDevice, rows: Range<usize>, pages: usize, gathered: GpuLayer) -> Result<()> {
        let (sparse, blocks) = self.part(rows);
        let shape = LaunchShape::fixed([blocks, pages], GATHER_THREADS);
        device.queue.launch(&device.kernels.gather_keys, shape, parameters![sparse, gathered])
    }
}

fn longest(runs: &[GpuRun]) -> usize {
    runs.iter().map(|run| run.start + run.tokens).max().unwrap_or(0)
}

/// Returns a bound on the runs' lengths that holds for many steps, so that those share a graph.
pub(super) fn length_bucket(queue: &mut ComputeQueue, runs: &[GpuRun]) -> usize {
    let bucket = longest(runs).next_power_of_two().max(SCORED_KEYS);
    if queue.is_recording() {
        queue.distinguish(bucket);
    }
    bucket
}

pub fn pool_keys(device: &mut CudaDevice, pool: &GpuPagePool, pooling: &KeyPooling, keys: View) -> Result<()> {
    let (kv, layer, pages) = pool.layer(pooling.place)?;
    let gates = pooling.gates.map(|(place, _)| pool.layer(place)).transpose()?;
    pooling.check(&kv, gates.as_ref().map(|gates| &gates.0), pool.rows, keys)?;
    require!(pages.widest_window == usize::MAX, "an index sees keys before its block table");
    let (cells, dim) = (kv.layout.kv_heads, kv.layout.key_dim);
    let bias = device.buffers.optional(pooling.gates.map(|(_, bias)| bias), pooling.block, dim)?;
    let norm = pooling.norm.map(|norm| norm_of(device, &norm, dim)).transpose()?.unwrap_or_default();
    let [rows] = device.arguments.stage(&mut device.queue, [cast_slice(&SparseRow::all(&pages.runs))])?;
    let (block_tables, kv_heads, block) = (pool.block_tables(), cells as u32, pooling.block as u32);
    let sparse = GpuSparse { layer, rows, block_tables, kv_heads, block, ..GpuSparse::zeroed() };
    let parameters = parameters![sparse, gates.map_or(layer, |gates| gates.1), bias, norm, device.buffers.rows(keys)?];
    let shape = LaunchShape::fixed([pool.rows * cells, 1], dim.next_multiple_of(WARP));
    device.queue.launch(&device.kernels.pool_keys, shape, parameters)
}

pub fn choose_keys(device: &mut CudaDevice, pool: &GpuPagePool, queries: View, index: &KeyIndex) -> Result<()> {
    let (kv, layer, pages) = match index.ratio {
        Some(ratio) => pool.entries(index.place, ratio).map(|(heads, layer, pages)| (heads.kv, layer, pages))?,
        None => pool.layer(index.place)?,
    };
    let (heads, cells) = (index.check(&kv, queries, longest(&pages.runs))?, kv.layout.kv_heads);
    require!(pages.widest_window == usize::MAX, "an index sees keys before its block table");
    let weights = device.buffers.optional(index.weights, pool.rows, cells * heads)?;
    let queries = device.buffers.shaped(queries, pool.rows, queries.columns)?;
    let shared_bytes = heads.next_multiple_of(16) * (kv.layout.key_dim.next_multiple_of(16) / 2 + 4) * FLOAT;
    if shared_bytes > MOST_SHARED_BYTES {
        let dims = kv.layout.key_dim;
        return Err(Error::Unsupported(format!("the CUDA kernels cannot score with {heads} index heads of {dims}")));
    }

    let width = length_bucket(&mut device.queue, &pages.runs).div_ceil(index.ratio.unwrap_or(1));
    let (width, mut rows) = (width.next_multiple_of(SCORED_KEYS), SparseRow::all(&pages.runs));
    // A row without entries lists the first all the same, which nothing reads.
    rows.iter_mut().for_each(|row| row.position = index.last_key(row.position as usize).unwrap_or(0) as u32);
    let (at_once, scores) = device.workspace.batch(&mut device.queue, pool.rows, cells * width * FLOAT)?;
    let [rows] = device.arguments.stage(&mut device.queue, [cast_slice(&rows)])?;
    let all = GpuSparse::new(device, pool, (&kv, layer), index.chosen, rows)?;
    let all = GpuSparse { ratio: index.ratio.unwrap_or(0) as u32, ..all };
    for first in (0..pool.rows).step_by(at_once) {
        let (sparse, blocks) = all.part(first..pool.rows.min(first + at_once));
        let shape = LaunchShape { grid: [blocks, width / SCORED_KEYS, 1], threads: SCORE_THREADS, shared_bytes };
        let parameters = parameters![sparse, queries, weights, scores, heads as u32, width as u32];
        device.queue.launch(&device.kernels.score_keys, shape, parameters)?;
        let parameters = parameters![sparse, scores, width as u32, index.local_blocks as u32];
        device.queue.launch(
            &device.kernels.choose_blocks,
            LaunchShape::fixed([blocks, 1], CHOOSE_THREADS),
            parameters,
        )?;
    }
    Ok(())
}
