//! Mixtures of experts. The host never learns the choice, so it launches for as many tiles as there could be.

use baton_kernels::{Error, Result, Scoring, View};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::Device;
use super::matmul::{Batch, Epilogue, Product, Tiling, Weights};
use crate::driver::{Address, Shape};
use crate::kernels::parameters;
use crate::queue::Scratch;

/// As in `device/experts.cu`.
const MAX_EXPERTS: usize = 1024;
const TILE_BYTES: usize = 12;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Routing {
    bias: Address,
    use_sigmoid: u32,
    top_k: u32,
    groups: u32,
    top_groups: u32,
    group_score_experts: u32,
    normalize: u32,
    scale: f32,
    padding: u32,
}

/// The latest choice.
#[derive(Clone, Copy)]
struct Choice {
    rows: usize,
    top_k: usize,
    experts: usize,
    tiling: Tiling,
    tile_count: usize,
    weights: Address,
    sorted: Address,
    tiles: Address,
}

pub(crate) struct Experts {
    lists: Scratch,
    choice: Option<Choice>,
}

impl Experts {
    pub fn new(lists: Scratch) -> Self {
        Self { lists, choice: None }
    }

    fn choice(&self) -> Result<Choice> {
        self.choice.ok_or_else(|| Error::Invalid("no experts have been chosen".into()))
    }

    pub fn route(&mut self, device: &mut Device, logits: View, routing: &baton_kernels::Routing) -> Result<()> {
        let (rows, experts) = (logits.rows, logits.columns);
        let baton_kernels::Routing { top_k, groups, top_groups, .. } = *routing;
        if experts > MAX_EXPERTS {
            return Err(Error::Unsupported(format!("the CUDA kernels take {MAX_EXPERTS} experts, not {experts}")));
        }
        require!(groups > 0 && experts % groups == 0, "{experts} experts do not form {groups} groups");
        let eligible = if groups == 1 { experts } else { experts / groups * top_groups.min(groups) };
        require!((1..=eligible).contains(&top_k), "cannot choose {top_k} of {eligible} experts");
        let settings = Routing {
            bias: device.buffers.optional(routing.bias, 1, experts)?.data,
            use_sigmoid: (routing.scoring == Scoring::Sigmoid).into(),
            top_k: top_k as u32,
            groups: groups as u32,
            top_groups: top_groups as u32,
            group_score_experts: routing.group_score_experts as u32,
            normalize: routing.normalize.into(),
            scale: routing.scale,
            padding: 0,
        };

        let slots = rows * top_k;
        let tiling = Tiling::for_rows(slots / experts);
        let (tile_count, list_bytes) = (slots / tiling.rows() + experts.min(slots), slots * size_of::<u32>());
        let chosen = self.lists.reserve(&mut device.queue, 3 * list_bytes + tile_count * TILE_BYTES)?;
        let [weights, sorted, tiles] = [1, 2, 3].map(|list| chosen + list * list_bytes);
        let parameters = parameters![device.buffers.rows(logits)?, settings, chosen, weights];
        device.queue.launch(&device.kernels.route, Shape::looping([rows, 1], experts), parameters)?;
        let counts = [slots, experts, tiling.rows(), tile_count].map(|count| count as u32);
        let parameters = parameters![chosen, sorted, tiles, counts];
        device.queue.launch(&device.kernels.group_slots, Shape::looping([1, 1], slots), parameters)?;
        self.choice = Some(Choice { rows, top_k, experts, tiling, tile_count, weights, sorted, tiles });
        Ok(())
    }

    pub fn matmul(&self, device: &mut Device, input: View, experts: &[&Weights], output: View) -> Result<()> {
        let choice @ Choice { rows, top_k, tiling, tile_count, .. } = self.choice()?;
        require!(experts.len() == choice.experts, "{} matrices for {} experts", experts.len(), choice.experts);
        let first = experts[0];
        if !experts.iter().all(|expert| expert.is_like(first)) {
            return Err(Error::Unsupported("the experts of a layer differ in shape or format".into()));
        }
        let slots_per_row = if input.rows == rows { top_k } else { 1 };
        let input = device.buffers.shaped(input, rows * top_k / slots_per_row, first.inputs)?;
        device.buffers.shaped(output, rows * top_k, first.outputs)?;
        let epilogue = Epilogue { bias: Address::default(), scale: 1.0, accumulate: 0 };

        for (index, band) in first.bands.iter().enumerate() {
            let matrices: Vec<_> = experts.iter().map(|expert| expert.bands[index].matrix).collect();
            let [experts] = device.arguments.stage(&mut device.queue, [cast_slice(&matrices)])?;
            let output = device.buffers.rows(band.columns(output))?;
            let (at_once, packed) = device.workspace.batch(&mut device.queue, tile_count, band.tile_bytes(tiling))?;
            for done in (0..tile_count).step_by(at_once) {
                let (tiles, tile_rows) = (choice.tiles + done * TILE_BYTES, tiling.rows() as u32);
                let batch = Batch { experts, tiles, slots: choice.sorted, tile_rows, ..Batch::default() };
                let tiles = at_once.min(tile_count - done);
                device.multiply(Product {
                    band,
                    tiling,
                    tiles,
                    batch,
                    input,
                    slots_per_row,
                    packed,
                    epilogue,
                    output,
                })?;
            }
        }
        Ok(())
    }

    pub fn mix(&self, device: &Device, input: View, output: View) -> Result<()> {
        let Choice { rows, top_k, weights, .. } = self.choice()?;
        let source = device.buffers.shaped(input, rows * top_k, output.columns)?;
        let parameters =
            parameters![source, weights, device.buffers.shaped(output, rows, input.columns)?, top_k as u32];
        device.queue.launch(&device.kernels.mix_experts, Shape::elements(rows, output.columns), parameters)
    }
}
