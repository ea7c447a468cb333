//! Works out from a step's outputs where each sequence has got to, and what to draft from there.

use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_protocol::{Chunk, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams};

/// What the drafter is to do for one chunk.
pub struct Chain<'a> {
    pub chunk: &'a Chunk,
    /// How many of the chunk's tokens stand: all but the draft tokens from the first wrong one on.
    pub accepted: usize,
    /// `None` if the chunk gets no draft.
    pub start: Option<ChainStart>,
}

pub struct ChainStart {
    /// The chunk's output that gave the sequence's newest token, and that will carry the draft.
    pub output: usize,
    pub token: u32,
    pub length: usize,
    params: Arc<SamplingParams>,
    choice: u32,
}

impl<'a> Chain<'a> {
    pub fn new(chunk: &'a Chunk, outputs: &[RowOutput]) -> Self {
        let mut samples = chunk.outputs.iter().zip(outputs).enumerate().filter_map(|(index, (spec, output))| {
            if let Pick::Sample(sample) = &spec.pick { Some((index, spec.row, sample, output.token)) } else { None }
        });
        let Some((output, row, sample, token)) =
            samples.find(|&(_, row, _, token)| chunk.tokens.get(row + 1) != Some(&token))
        else {
            return Self { chunk, accepted: chunk.tokens.len(), start: None };
        };
        // Each link stores one key, from the newest token's position on, and the block tables must have room for it.
        let reach = chunk.tables.iter().map(|table| table.range().end * PAGE_TOKENS).min().unwrap_or(0);
        let length = chunk.draft.tokens.min(reach.saturating_sub(chunk.start + row + 1));
        let start = (length > 0).then(|| {
            // Bias and penalties are left out, since they name the model's ids and not the drafter's.
            let SamplingParams { temperature, top_k, top_p, min_p, seed, .. } = *sample.params;
            let params = SamplingParams { temperature, top_k, top_p, min_p, seed, ..SamplingParams::default() };
            ChainStart { output, token, length, params: Arc::new(params), choice: sample.choice }
        });
        Self { chunk, accepted: row + 1, start }
    }

    /// The position of the first token that the model has not run.
    pub fn position(&self) -> usize {
        self.chunk.start + self.accepted
    }

    pub fn length(&self) -> usize {
        self.start.as_ref().map_or(0, |start| start.length)
    }

    /// Says how to pick a draft token. It gets the random number that the model will use in its place, so that similar
    /// distributions give the same token.
    pub fn spec(&self, link: usize) -> Option<OutputSpec> {
        let ChainStart { params, choice, .. } = self.start.as_ref().filter(|start| link < start.length)?;
        let position = self.position() + link + 1;
        let top = self.chunk.draft.top_logprobs;
        Some(OutputSpec {
            pick: Pick::Sample(Sample { params: params.clone(), choice: *choice, position, ..Sample::default() }),
            logprobs: (top > 0).then(|| LogprobsWanted { top, ids: Vec::new() }),
            ..OutputSpec::default()
        })
    }
}
