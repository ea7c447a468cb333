//! Launches the kernels of compressed attention, which make entries, store them, and gather a row's keys.

use std::ops::Range;

use baton_kernels::{Compression, Entries, EntryReach, KvPlace, Result, TailPlace, View, require};
use bytemuck::{Pod, Zeroable, cast_slice};

use crate::buffers::GpuRows;
use crate::device::{CudaDevice, NONE};
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuPagePool, GroupPlan};

/// This must match `device/compression.cu`.
const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuGroupRows {
    rows: DeviceAddress,
    origins: DeviceAddress,
    block_tables: DeviceAddress,
    groups: u32,
    padding: u32,
}

impl GpuGroupRows {
    fn stage(device: &mut CudaDevice, pool: &GpuPagePool, groups: &[&GroupPlan]) -> Result<Self> {
        let (mut rows, mut origins) = (Vec::<[u32; 2]>::new(), Vec::<u32>::new());
        for (index, run) in groups[0].runs.iter().enumerate() {
            rows.extend((run.start..run.start + run.tokens).map(|position| [index as u32, position as u32]));
            origins.extend(groups.iter().map(|group| group.runs[index].block_table));
        }
        // The lists' sizes depend only on the rows, so that steps with draft tokens share their graphs.
        origins.resize(rows.len() * groups.len(), 0);
        let [rows, origins] = device.arguments.stage(&mut device.queue, [cast_slice(&rows), cast_slice(&origins)])?;
        Ok(Self { rows, origins, block_tables: pool.block_tables(), groups: groups.len() as u32, padding: 0 })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuTails {
    step: GpuGroupRows,
    slot: GpuLayer,
    first: u32,
    cell_columns: u32,
}

pub fn compress(
    device: &mut CudaDevice,
    pool: &GpuPagePool,
    inputs: View,
    settings: &Compression,
    output: View,
) -> Result<()> {
    let groups = Vec::from_iter(&pool.groups()[settings.check(&pool.layout, pool.groups().len(), inputs, output)?]);
    let is_held = groups.iter().all(|group| settings.reach() <= group.widest_window);
    require!(is_held, "an entry has tokens before its block table");
    let [inputs, output] = [inputs, output].map(|view| device.buffers.shaped(view, pool.rows, view.columns));
    let (inputs, output, bias) = (inputs?, output?, device.buffers.rows(settings.position_bias)?);
    let cell_columns = TailPlace::cell_columns(pool.layout.head_bytes());
    let tails = GpuTails {
        step: GpuGroupRows::stage(device, pool, &groups)?,
        slot: pool.slot(pool.layout.locate(settings.tails.layer).1),
        first: (settings.tails.column % cell_columns) as u32,
        cell_columns: cell_columns as u32,
    };
    let shape = LaunchShape::looping([pool.rows, 1], inputs.columns());
    device.queue.launch(&device.kernels.store_tails, shape, parameters![tails, inputs])?;
    let shape = LaunchShape::looping([pool.rows, output.columns().div_ceil(THREADS)], output.columns());
    let parameters = parameters![tails, bias, output, settings.ratio as u32, settings.halves() as u32];
    device.queue.launch(&device.kernels.weigh_tails, shape, parameters)
}

pub fn store_entries(
    device: &mut CudaDevice,
    pool: &GpuPagePool,
    keys: View,
    place: KvPlace,
    ratio: usize,
) -> Result<()> {
    let (heads, layer, group) = pool.entries(place, ratio)?;
    let keys = device.buffers.shaped(keys, pool.rows, heads.kv.layout.key_dim)?;
    let parameters = parameters![GpuGroupRows::stage(device, pool, &[group])?, layer, keys, ratio as u32];
    let shape = LaunchShape::looping([pool.rows, 1], keys.columns());
    device.queue.launch(&device.kernels.store_entries, shape, parameters)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuEntrySources {
    step: GpuGroupRows,
    entries: GpuLayer,
    recent: GpuLayer,
    chosen: GpuRows,
    ratio: u32,
    top: u32,
    window: u32,
    padding: u32,
}

impl GpuEntrySources {
    /// `recent` is the place of the window's tokens.
    pub fn new(
        device: &mut CudaDevice,
        pool: &GpuPagePool,
        settings: Entries,
        reach: EntryReach,
        recent: KvPlace,
    ) -> Result<Self> {
        let (_, entries, of_entries) = pool.entries(settings.place, settings.ratio)?;
        let (_, recent, of_window) = pool.layer(recent)?;
        let chosen = device.buffers.optional(settings.chosen, pool.rows, reach.top)?;
        let step = GpuGroupRows::stage(device, pool, &[of_entries, of_window])?;
        let [ratio, top, window] = [reach.ratio, reach.top, reach.window].map(|it| it.try_into().unwrap_or(NONE));
        Ok(Self { step, entries, recent, chosen, ratio, top, window, padding: 0 })
    }

    /// Copies the keys of some of the rows to `gathered`, where each of those rows has `pages` pages.
    pub fn gather(self, device: &CudaDevice, rows: Range<usize>, pages: usize, gathered: GpuLayer) -> Result<()> {
        let shape = LaunchShape::fixed([rows.len(), pages], THREADS);
        device.queue.launch(&device.kernels.gather_entries, shape, parameters![self, gathered, rows.start as u32])
    }
}
