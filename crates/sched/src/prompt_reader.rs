//! Collects what a job wants to know of its prompt: logprobs, hidden states, routed experts or an embedding.

use std::ops::Range;

use baton_protocol::{OutputSpec, Pick, Pooler, PromptOutputs, RowOutput, Sample};

use crate::spec::{JobSpec, answer_start};

pub struct PromptReader {
    /// The wanted positions that no step has taken yet.
    unread: Range<usize>,
    pooler: Option<Pooler>,
    outputs: PromptOutputs,
}

impl PromptReader {
    pub fn new(spec: &JobSpec) -> Self {
        Self { unread: spec.wanted_rows(), pooler: spec.pooler(), outputs: PromptOutputs::default() }
    }

    /// The first position that must be run although a cache may have its KV.
    pub fn first_unread(&self) -> Option<usize> {
        self.unread.clone().next()
    }

    /// Takes the wanted positions among those of a chunk, and adds an output to `specs` for each.
    pub fn plan(&mut self, chunk: Range<usize>, spec: &JobSpec, specs: &mut Vec<OutputSpec>) -> Range<usize> {
        let job = spec.job();
        let rows = self.unread.start..self.unread.end.min(chunk.end).max(self.unread.start);
        self.unread.start = rows.end;
        for position in rows.clone() {
            let is_pooled = self.pooler.as_ref().is_some_and(|pooler| pooler.positions().contains(&position));
            let hidden = job.hidden_states || is_pooled;
            let (row, routed_experts) = (position - chunk.start, job.routed_prompt().contains(&position));
            let mut output = OutputSpec { row, hidden, routed_experts, ..OutputSpec::default() };
            if let Some(&next) = job.prompt.get(position + 1)
                && spec.first_scored_row().is_some_and(|first| position >= first)
            {
                output.logprobs = job.prompt_logprobs.clone();
                output.pick = if job.scales_prompt_logprobs {
                    Pick::GivenUnder(next, sample_after(position, spec))
                } else {
                    Pick::Given(next)
                };
            }
            specs.push(output);
        }
        rows
    }

    pub fn record(&mut self, position: usize, output: RowOutput, spec: &JobSpec) {
        self.outputs.logprobs.extend(output.logprobs);
        self.outputs.routed_experts.extend(output.routed_experts.unwrap_or_default());
        let Some(state) = output.hidden else { return };
        if let Some(pooled) = self.pooler.as_mut().and_then(|pooler| pooler.add(position, &state)) {
            self.outputs.embedding = Some(if spec.job().unnormalized { pooled } else { unit_length(&pooled) });
        }
        if spec.job().hidden_states {
            self.outputs.hidden_states.push(state);
        }
    }

    /// Takes the outputs so far, if there are any. An embedding waits for the prompt's end.
    pub fn take_part(&mut self) -> Option<PromptOutputs> {
        let PromptOutputs { logprobs, hidden_states, routed_experts, .. } = &self.outputs;
        if logprobs.is_empty() && hidden_states.is_empty() && routed_experts.is_empty() {
            return None;
        }
        let mut part = self.take_rest();
        self.outputs.embedding = part.embedding.take();
        Some(part)
    }

    pub fn take_rest(&mut self) -> PromptOutputs {
        std::mem::take(&mut self.outputs)
    }
}

/// The sample that could have given the token after `position`, in a job that scores an answer.
fn sample_after(position: usize, spec: &JobSpec) -> Sample {
    let job = spec.job();
    let answer = job.prompt.get(answer_start(job)..=position).filter(|_| job.sampling.needs_generated_tokens());
    Sample {
        params: job.sampling.clone(),
        prompt: spec.penalized_prompt.clone(),
        generated: answer.unwrap_or_default().to_vec(),
        ..Sample::default()
    }
}

fn unit_length(values: &[f32]) -> Vec<f32> {
    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    values.iter().map(|&value| (f64::from(value) / length) as f32).collect()
}
