//! Normalizes and rotates heads, and stores keys and values in their pages, all in one launch.

use baton_kernels::{Error, KvPlace, Norm, Result, Rotary, View, require};
use baton_kv::PageLayout;
use bytemuck::{Pod, Zeroable};

use super::rows::{GpuNorm, norm_of};
use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape, WARP};
use crate::kernels::parameters;
use crate::pool::{GpuLayer, GpuPagePool};

/// This must match `device/pages.cu`.
const STORE_THREADS: usize = 256;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuRotary {
    table: GpuRows,
    start: u32,
    interleaved: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuProjections {
    queries: GpuRows,
    keys: GpuRows,
    values: GpuRows,
    norms: [GpuNorm; 2],
    query_blocks: u32,
    key_blocks: u32,
}

impl GpuProjections {
    pub fn unrotated(keys: GpuRows, values: GpuRows) -> Self {
        Self { keys, values, ..Self::default() }
    }
}

/// Treats the heads as queries that come with nothing to store.
pub fn rotate(device: &CudaDevice, heads: View, head_dim: usize, rotary: Rotary) -> Result<()> {
    rotary.check(heads, head_dim)?;
    let table = device.buffers.shaped(rotary.table, heads.rows, rotary.table.columns)?.float32()?;
    let rotary = GpuRotary { table, start: rotary.start as u32, interleaved: rotary.interleaved.into() };
    let queries = device.buffers.shaped(heads, heads.rows, heads.columns)?;
    let mut layer = GpuLayer::zeroed();
    layer.key_dim = head_dim as u32;
    let projections = GpuProjections { queries, ..GpuProjections::default() };
    store(device, projections, heads.rows, rotary, layer, DeviceAddress::default())
}

pub fn rotate_and_store(
    device: &CudaDevice,
    pool: &GpuPagePool,
    place: KvPlace,
    norms: Option<&[Norm; 2]>,
    rotary: Option<Rotary>,
    [queries, keys]: [View; 2],
    values: Option<View>,
) -> Result<()> {
    let (heads, layer, group) = pool.layer(place)?;
    let (PageLayout { kv_heads, key_dim, value_dim, .. }, rows) = (heads.layout, pool.rows);
    require!(values.is_some() == (value_dim > 0), "values must be given exactly if pages hold them");
    let rotary = rotary.map_or(Ok(GpuRotary::default()), |Rotary { table, start, interleaved }| {
        require!(table.columns % 2 == 0 && start + table.columns <= key_dim, "{rotary:?} does not fit a head");
        let table = device.buffers.shaped(table, rows, table.columns)?.float32()?;
        Ok(GpuRotary { table, start: start as u32, interleaved: interleaved.into() })
    })?;
    let mut projections = GpuProjections {
        queries: device.buffers.shaped(queries, rows, queries.columns / key_dim * key_dim)?,
        keys: device.buffers.shaped(keys, rows, kv_heads * key_dim)?,
        values: device.buffers.optional(values, rows, kv_heads * value_dim)?,
        ..GpuProjections::default()
    };
    if let Some(norms) = norms {
        require!(norms.iter().all(|norm| norm.width == key_dim), "a head's norm is not {key_dim} wide");
        projections.norms = [norm_of(device, &norms[0], queries.columns)?, norm_of(device, &norms[1], keys.columns)?];
    }
    store(device, projections, rows, rotary, layer, group.places)
}

pub(super) fn store(
    device: &CudaDevice,
    mut heads: GpuProjections,
    rows: usize,
    rotary: GpuRotary,
    layer: GpuLayer,
    places: DeviceAddress,
) -> Result<()> {
    let (key_dim, value_dim) = (layer.key_dim as usize, (layer.value_dim as usize).max(1));
    if key_dim.max(value_dim) > 8 * STORE_THREADS {
        return Err(Error::Unsupported(format!(
            "the CUDA kernels take heads of {} dimensions at most",
            8 * STORE_THREADS
        )));
    }
    // Queries, keys and values each have a number of heads, and a number of threads that a head needs.
    let needs = [(heads.queries, key_dim), (heads.keys, key_dim), (heads.values, value_dim)]
        .map(|(rows, dims)| (rows.columns() / dims, dims.div_ceil(8)));
    let threads = needs.iter().map(|(heads, each)| heads * each).max().unwrap_or(0);
    let threads = threads.next_multiple_of(WARP).clamp(WARP, STORE_THREADS);
    let blocks = needs.map(|(heads, each)| heads.div_ceil((threads / each).max(1)));
    (heads.query_blocks, heads.key_blocks) = (blocks[0] as u32, blocks[1] as u32);
    let shape = LaunchShape::fixed([rows, blocks.iter().sum()], threads);
    device.queue.launch(&device.kernels.rotate_and_store, shape, parameters![heads, rotary, layer, places])
}
