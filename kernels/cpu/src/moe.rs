//! Chooses the experts of each row in a MoE layer.

use baton_kernels::{ExpertScoring, Result, Routing, View, require};

use crate::buffers::CpuBuffers;
use crate::thread_pool::ThreadPool;

/// A thread routes this many rows at a time.
const TASK_ROWS: usize = 16;

#[derive(Default)]
pub struct ExpertRoutes {
    pub top_k: usize,
    pub experts: usize,
    /// Each slot's expert and weight.
    pub slots: Vec<(usize, f32)>,
    /// The slots' numbers, sorted by expert.
    sorted: Vec<u32>,
}

/// Returns the indices of the greatest values, best first; ties go to the lowest.
fn best(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    let order = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    if count < indices.len() {
        indices.select_nth_unstable_by(count, order);
        indices.truncate(count);
    }
    indices.sort_unstable_by(order);
    indices
}

/// Fills one row's slots. `rows` are the values of the routing's `bias`, `expert_scales` and `fixed`.
fn choose(logits: &[f32], routing: &Routing, rows: [Option<&[f32]>; 3], slots: &mut [(usize, f32)]) {
    let [bias, expert_scales, fixed] = rows;
    let scores: Vec<f32> = match routing.scoring {
        ExpertScoring::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
        ExpertScoring::SqrtSoftplus => logits.iter().map(|x| (x.max(0.0) + (-x.abs()).exp().ln_1p()).sqrt()).collect(),
        ExpertScoring::Softmax => {
            let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let weights: Vec<f32> = logits.iter().map(|logit| (logit - peak).exp()).collect();
            let total: f32 = weights.iter().sum();
            weights.iter().map(|weight| weight / total).collect()
        }
    };
    let mut merits = scores.clone();
    merits.iter_mut().zip(bias.unwrap_or_default()).for_each(|(merit, bias)| *merit += bias);
    if routing.top_groups < routing.groups {
        let size = logits.len() / routing.groups;
        let merit_of = |group: &[f32]| best(group, routing.group_score_experts).iter().map(|&i| group[i]).sum();
        let kept = best(&merits.chunks(size).map(merit_of).collect::<Vec<f32>>(), routing.top_groups);
        for (_, group) in merits.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group)) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    let chosen = match fixed {
        Some(numbers) => numbers.iter().map(|&number| (number as usize).min(logits.len() - 1)).collect(),
        None => best(&merits, routing.top_k),
    };
    let total = if routing.normalize { chosen.iter().map(|&i| scores[i]).sum::<f32>() + 1e-20 } else { 1.0 };
    for (slot, expert) in slots.iter_mut().zip(chosen) {
        *slot = (expert, scores[expert] / total * routing.scale * expert_scales.map_or(1.0, |scales| scales[expert]));
    }
}

impl ExpertRoutes {
    pub fn new(buffers: &CpuBuffers, logits: View, routing: &Routing, pool: &ThreadPool) -> Result<Self> {
        let (Routing { top_k, groups, top_groups, .. }, experts) = (*routing, logits.columns);
        require!(groups > 0 && experts.is_multiple_of(groups), "{experts} experts do not form {groups} equal groups");
        let candidates = experts / groups * top_groups.min(groups);
        require!((1..=candidates).contains(&top_k), "cannot choose {top_k} of {candidates} experts");
        let by_expert = |row| buffers.optional_input(row, [1, experts], logits);
        let by_expert = [by_expert(routing.bias)?, by_expert(routing.expert_scales)?];
        let [bias, scales] = by_expert.each_ref().map(|row| row.as_ref().map(|row| row.get(0)));
        let fixed = buffers.optional_input(routing.fixed, [logits.rows, top_k], logits)?;
        let (mut slots, logits) = (vec![(0, 0.0); logits.rows * top_k], buffers.resolve(logits)?);
        pool.run_each(slots.chunks_mut(TASK_ROWS * top_k), |task, slots| {
            for (row, slots) in (task * TASK_ROWS..).zip(slots.chunks_mut(top_k)) {
                choose(logits.get(row), routing, [bias, scales, fixed.as_ref().map(|it| it.get(row))], slots);
            }
        });
        Ok(Self::of_slots(top_k, experts, slots))
    }

    /// Gives each row one slot, for the expert that `chosen` names.
    pub fn assigned(chosen: &[u32], experts: usize) -> Result<Self> {
        require!(chosen.iter().all(|&expert| (expert as usize) < experts), "a slot names none of {experts} experts");
        Ok(Self::of_slots(1, experts, chosen.iter().map(|&expert| (expert as usize, 1.0)).collect()))
    }

    fn of_slots(top_k: usize, experts: usize, slots: Vec<(usize, f32)>) -> Self {
        let mut sorted: Vec<u32> = (0..slots.len() as u32).collect();
        sorted.sort_by_key(|&slot| slots[slot as usize].0);
        Self { top_k, experts, slots, sorted }
    }

    pub fn rows(&self) -> usize {
        self.slots.len().checked_div(self.top_k).unwrap_or(0)
    }

    /// Lists the input row and the slot of every product, sorted by expert.
    pub fn products(&self, slots_per_input: usize) -> Vec<(u32, u32)> {
        self.sorted.iter().map(|&slot| (slot / slots_per_input as u32, slot)).collect()
    }

    /// Cuts the [`products`](Self::products) into those of each expert that has some.
    pub fn by_expert<'a>(&self, products: &'a [(u32, u32)]) -> impl Iterator<Item = (usize, &'a [(u32, u32)])> {
        let expert = |product: &(u32, u32)| self.slots[product.1 as usize].0;
        products.chunk_by(move |a, b| expert(a) == expert(b)).map(move |run| (expert(&run[0]), run))
    }
}
