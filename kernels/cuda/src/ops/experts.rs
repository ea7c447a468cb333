//! Runs MoE layers. The host does not wait to learn which experts were chosen, so it launches for as many tiles as
//! there could be.

use baton_kernels::{Error, ExpertScoring, Result, Routing, View, require};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::matmul::{GpuProduct, TILE_BYTES, multiply_tiles};
use crate::buffers::GpuRows;
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::matrices::DeviceWeights;
use crate::queue::DeviceScratch;

/// This must match `device/experts.cu`.
const MAX_EXPERTS: usize = 1024;
/// No variant has smaller tiles.
const FEWEST_TILE_ROWS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuRouting {
    bias: DeviceAddress,
    expert_scales: DeviceAddress,
    fixed: GpuRows,
    scoring: u32,
    top_k: u32,
    groups: u32,
    top_groups: u32,
    group_score_experts: u32,
    normalize: u32,
    scale: f32,
    padding: u32,
}

/// The experts that the last call of `route` chose, which stay on the device.
#[derive(Clone, Copy)]
struct ExpertChoice {
    rows: usize,
    top_k: usize,
    experts: usize,
    /// The slots have been cut into tiles of this size. It is 0 until they are cut.
    tile_rows: usize,
    chosen: DeviceAddress,
    weights: DeviceAddress,
    sorted: DeviceAddress,
    tiles: DeviceAddress,
}

impl ExpertChoice {
    /// Returns the most tiles that the slots can fill.
    fn tile_count(&self, tile_rows: usize) -> usize {
        let slots = self.rows * self.top_k;
        slots / tile_rows + self.experts.min(slots)
    }
}

pub(crate) struct ExpertState {
    lists: DeviceScratch,
    choice: Option<ExpertChoice>,
    /// If this is set, products use it in place of the choice. Its lists lie apart, since the choice is mixed later.
    assigned: Option<ExpertChoice>,
    assigned_lists: Option<DeviceScratch>,
}

impl ExpertState {
    pub fn new(lists: DeviceScratch) -> Self {
        Self { lists, choice: None, assigned: None, assigned_lists: None }
    }

    fn choice(&self) -> Result<ExpertChoice> {
        self.choice.ok_or_else(|| Error::Invalid("no experts have been chosen".into()))
    }

    pub fn route(&mut self, device: &mut CudaDevice, logits: View, routing: &Routing) -> Result<()> {
        let (rows, experts) = (logits.rows, logits.columns);
        let Routing { top_k, groups, top_groups, .. } = *routing;
        if experts > MAX_EXPERTS {
            return Err(Error::Unsupported(format!("the CUDA kernels take {MAX_EXPERTS} experts, not {experts}")));
        }
        require!(groups > 0 && experts % groups == 0, "{experts} experts do not form {groups} groups");
        let eligible = if groups == 1 { experts } else { experts / groups * top_groups.min(groups) };
        require!((1..=eligible).contains(&top_k), "cannot choose {top_k} of {eligible} experts");
        let settings = GpuRouting {
            bias: device.buffers.optional(routing.bias, 1, experts)?.float32()?.data,
            expert_scales: device.buffers.optional(routing.expert_scales, 1, experts)?.float32()?.data,
            fixed: device.buffers.optional(routing.fixed, rows, top_k)?.float32()?,
            scoring: match routing.scoring {
                ExpertScoring::Softmax => 0,
                ExpertScoring::Sigmoid => 1,
                ExpertScoring::SqrtSoftplus => 2,
            },
            top_k: top_k as u32,
            groups: groups as u32,
            top_groups: top_groups as u32,
            group_score_experts: routing.group_score_experts as u32,
            normalize: routing.normalize.into(),
            scale: routing.scale,
            padding: 0,
        };

        let slots = rows * top_k;
        let (most_tiles, list_bytes) = (slots / FEWEST_TILE_ROWS + experts, slots * size_of::<u32>());
        let chosen = self.lists.reserve(&mut device.queue, 3 * list_bytes + most_tiles * TILE_BYTES)?;
        let [weights, sorted, tiles] = [1, 2, 3].map(|list| chosen + list * list_bytes);
        let parameters = parameters![device.buffers.rows(logits)?.float32()?, settings, chosen, weights];
        self.assigned = None;
        self.choice = Some(ExpertChoice { rows, top_k, experts, tile_rows: 0, chosen, weights, sorted, tiles });
        device.queue.launch(&device.kernels.route, LaunchShape::looping([rows, 1], experts), parameters)
    }

    pub fn assign(&mut self, device: &mut CudaDevice, numbers: &[u32], experts: usize) -> Result<()> {
        if experts > MAX_EXPERTS {
            return Err(Error::Unsupported(format!("the CUDA kernels take {MAX_EXPERTS} experts, not {experts}")));
        }
        require!(numbers.iter().all(|&expert| (expert as usize) < experts), "a slot names none of {experts} experts");
        let lists = match &mut self.assigned_lists {
            Some(lists) => lists,
            none => none.insert(DeviceScratch::new(&device.queue.context, self.lists.bytes())?),
        };
        let (rows, list_bytes) = (numbers.len(), size_of_val(numbers));
        let chosen =
            lists.reserve(&mut device.queue, 2 * list_bytes + (rows / FEWEST_TILE_ROWS + experts) * TILE_BYTES)?;
        let (weights, [sorted, tiles]) = (DeviceAddress::default(), [1, 2].map(|list| chosen + list * list_bytes));
        self.assigned = Some(ExpertChoice { rows, top_k: 1, experts, tile_rows: 0, chosen, weights, sorted, tiles });
        device.queue.upload(numbers, chosen)
    }

    pub fn list(&self, device: &CudaDevice, output: View) -> Result<()> {
        let ExpertChoice { rows, top_k, chosen, .. } = self.choice()?;
        let parameters = parameters![chosen, device.buffers.shaped(output, rows, top_k)?.float32()?];
        device.queue.launch(&device.kernels.list_experts, LaunchShape::looping([rows, 1], top_k), parameters)
    }

    /// Sorts the slots into tiles of this size, unless the product before had the same.
    fn group(&mut self, device: &CudaDevice, tile_rows: usize) -> Result<()> {
        let choice = self.assigned.as_mut().or(self.choice.as_mut());
        let Some(choice) = choice.filter(|choice| choice.tile_rows != tile_rows) else { return Ok(()) };
        choice.tile_rows = tile_rows;
        let slots = choice.rows * choice.top_k;
        let counts = [slots, choice.experts, tile_rows, choice.tile_count(tile_rows)].map(|count| count as u32);
        let parameters = parameters![choice.chosen, choice.sorted, choice.tiles, counts];
        device.queue.launch(&device.kernels.group_slots, LaunchShape::looping([1, 1], slots), parameters)
    }

    pub fn matmul(
        &mut self,
        device: &mut CudaDevice,
        input: View,
        experts: &[&DeviceWeights],
        bias: Option<View>,
        output: View,
    ) -> Result<()> {
        let choice @ ExpertChoice { rows, top_k, .. } = self.assigned.map_or_else(|| self.choice(), Ok)?;
        require!(experts.len() == choice.experts, "{} matrices for {} experts", experts.len(), choice.experts);
        let first = experts[0];
        if !experts.iter().all(|expert| expert.is_like(first)) {
            return Err(Error::Unsupported("the experts of a layer differ in shape or format".into()));
        }
        let slots_per_row = if input.rows == rows { top_k } else { 1 };
        let input = device.buffers.shaped(input, rows * top_k / slots_per_row, first.inputs)?;
        let output = device.buffers.shaped(output, rows * top_k, first.outputs)?;
        let bias = bias.map(|bias| device.buffers.shaped(bias, experts.len(), first.outputs)).transpose()?;

        for (index, band) in first.bands.iter().enumerate() {
            // Experts are chosen unevenly, so a tile is sized for twice the mean number of rows.
            let tiling = device.variants.tiling(band.form.format, rows.min(2 * rows * top_k / experts.len()));
            self.group(device, tiling.rows)?;
            let matrices: Vec<_> = experts.iter().map(|expert| expert.bands[index].matrix).collect();
            let is_reordered = matrices.iter().any(|matrix| matrix.is_reordered());
            let [matrices] = device.arguments.stage(&mut device.queue, [cast_slice(&matrices)])?;
            let product = GpuProduct {
                matrices,
                bias: bias.map(|bias| bias.slice(band.outputs())).unwrap_or_default(),
                tiles: choice.tiles,
                slots: choice.sorted,
                slots_per_row: slots_per_row as u32,
                ..GpuProduct::new(input, 0, band.form, band.matrix, output.slice(band.outputs()))
            };
            multiply_tiles(device, &tiling, product, choice.tile_count(tiling.rows), is_reordered)?;
        }
        Ok(())
    }

    pub fn mix(&self, device: &CudaDevice, input: View, output: View) -> Result<()> {
        let ExpertChoice { rows, top_k, weights, .. } = self.choice()?;
        let source = device.buffers.shaped(input, rows * top_k, output.columns)?;
        let parameters =
            parameters![source, weights, device.buffers.shaped(output, rows, input.columns)?, top_k as u32];
        device.queue.launch(&device.kernels.mix_experts, LaunchShape::octets(rows, output.columns), parameters)
    }
}
