//! Chooses the experts of each row in a MoE layer.

use baton_kernels::{ExpertScoring, Result, Routing, require};

#[derive(Default)]
pub struct ExpertRoutes {
    pub top_k: usize,
    pub experts: usize,
    /// Each slot's expert and weight.
    pub slots: Vec<(usize, f32)>,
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

impl ExpertRoutes {
    pub fn new(routing: &Routing, experts: usize) -> Result<Self> {
        let Routing { top_k, groups, top_groups, .. } = *routing;
        require!(groups > 0 && experts.is_multiple_of(groups), "{experts} experts do not form {groups} equal groups");
        let candidates = experts / groups * top_groups.min(groups);
        require!((1..=candidates).contains(&top_k), "cannot choose {top_k} of {candidates} experts");
        Ok(Self { top_k, experts, slots: Vec::new() })
    }

    pub fn rows(&self) -> usize {
        self.slots.len().checked_div(self.top_k).unwrap_or(0)
    }

    pub fn add_row(&mut self, logits: &[f32], routing: &Routing, bias: Option<&[f32]>) {
        let scores: Vec<f32> = match routing.scoring {
            ExpertScoring::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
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
            let size = self.experts / routing.groups;
            let merit_of = |group: &[f32]| best(group, routing.group_score_experts).iter().map(|&i| group[i]).sum();
            let kept = best(&merits.chunks(size).map(merit_of).collect::<Vec<f32>>(), routing.top_groups);
            for (_, group) in merits.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group)) {
                group.fill(f32::NEG_INFINITY);
            }
        }
        let chosen = best(&merits, self.top_k);
        let total = if routing.normalize { chosen.iter().map(|&i| scores[i]).sum::<f32>() + 1e-20 } else { 1.0 };
        self.slots.extend(chosen.into_iter().map(|expert| (expert, scores[expert] / total * routing.scale)));
    }

    /// Lists, for each expert, the input row and the slot of each of its products.
    pub fn by_expert(&self, slots_per_input: usize) -> Vec<Vec<(u32, u32)>> {
        let mut products = vec![Vec::new(); self.experts];
        for (slot, &(expert, _)) in self.slots.iter().enumerate() {
            products[expert].push(((slot / slots_per_input) as u32, slot as u32));
        }
        products
    }
}
