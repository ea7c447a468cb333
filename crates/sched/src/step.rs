//! A step from the time that it is put together until its outputs are recorded.

use std::ops::Range;
use std::rc::Rc;

use baton_kv::{Lease, PageId, PageName};
use baton_protocol::{AdapterInfo, Chunk, Event, RowOutput, Step, StepCost, Token};

use crate::action::Outbox;
use crate::ids::WorkerJobId;
use crate::job::JobState;

/// What the scheduler keeps of a step that the engine has. It holds all that the step touches, so that its jobs can end
/// at any time.
#[derive(Default)]
pub struct InflightStep {
    pub chunks: Vec<InflightChunk>,
    /// The prompt pages that it completes. Other jobs adopt them afterwards, instead of computing them too.
    pub completes: Vec<PageName>,
    /// The pages that it tells the engine have arrived. The next step must do so again if this one fails.
    pub arrived: Vec<PageId>,
    pub decodes: bool,
    copy_sources: Vec<Lease>,
}

pub struct InflightChunk {
    pub job: WorkerJobId,
    pub choice: Option<u32>,
    /// The positions of its known tokens, which its draft follows.
    pub positions: Range<usize>,
    /// The prompt positions whose outputs come before those of its samples.
    rows: Range<usize>,
    pub draft: Vec<u32>,
    _pages: Lease,
    _adapter: Option<Rc<AdapterInfo>>,
}

/// What a chunk's samples did to its sequence.
pub struct Accepted {
    pub tokens: usize,
    /// How many draft tokens were sampled too, so that their KV is in place.
    pub draft_tokens: usize,
    pub is_finished: bool,
}

impl InflightStep {
    /// Adds the next `count` tokens of a sequence to `step`, and its draft if it is decoding.
    pub fn add_chunk(&mut self, step: &mut Step, job: &mut JobState, index: usize, count: usize, page_tokens: usize) {
        let sequence = &mut job.sequences[index];
        let mut draft = std::mem::take(&mut sequence.draft);
        if !sequence.is_decoding() {
            draft.clear();
        }
        let Some(table) = &mut sequence.table else { return };
        let (start, end) = (table.scheduled, table.scheduled + count);
        table.scheduled = end;
        if let Some(source) = table.copy_from.take() {
            step.copies.push((source.pages()[0], table.lease.pages()[start / page_tokens]));
            self.copy_sources.push(source);
        }
        let pages = table.lease.share(0..(end + draft.len()).div_ceil(page_tokens));

        let mut outputs = Vec::new();
        let rows = job.reader.plan(start..end, &job.spec, &mut outputs);
        if sequence.choice.is_some() && end == sequence.tokens.len() {
            let sample = |drafted: usize| sequence.sample_after(&draft[..drafted], count - 1 + drafted, &job.spec);
            outputs.extend((0..=draft.len()).map(sample));
        }
        step.chunks.push(Chunk {
            sequence: (job.id.0, sequence.choice.unwrap_or(0)),
            tokens: [&sequence.tokens[start..end], &draft].concat(),
            start,
            follows: None,
            tables: vec![pages.pages().into()],
            state: Default::default(),
            adapter: job.adapter.as_ref().map(|adapter| adapter.id),
            // The shell adds them, since it runs the vision encoder.
            images: Vec::new(),
            outputs,
            draft: Default::default(),
        });
        self.chunks.push(InflightChunk {
            job: job.id,
            choice: sequence.choice,
            positions: start..end,
            rows,
            draft,
            _pages: pages,
            _adapter: job.adapter.clone(),
        });
    }

    /// Its size, in the terms of the cost model.
    pub fn work(&self) -> (f64, f64) {
        StepCost::work(
            self.chunks.iter().map(|chunk| (chunk.positions.start, chunk.positions.len() + chunk.draft.len())),
        )
    }
}

impl InflightChunk {
    /// Takes the prompt's outputs from the front of `outputs`, which leaves the samples.
    pub fn record_prompt_outputs(&self, job: &mut JobState, outputs: &mut Vec<RowOutput>, outbox: &mut Outbox) {
        for (position, output) in self.rows.clone().zip(outputs.drain(..self.rows.len())) {
            job.reader.record(position, output, &job.spec);
        }
        if job.spec.assignment.takes_prompt_outputs
            && let Some(part) = job.reader.take_part()
        {
            outbox.tell(job.address, Event::PromptOutputs(Box::new(part)));
        }
    }

    /// Accepts sampled tokens up to the first that differs from the draft, and tells the router of each. Every token of
    /// an answer, the first too, passes through here.
    pub fn accept_tokens(
        &self,
        job: &mut JobState,
        index: usize,
        samples: Vec<RowOutput>,
        outbox: &mut Outbox,
    ) -> Accepted {
        let mut accepted = Accepted { tokens: 0, draft_tokens: 0, is_finished: true };
        let Some(choice) = self.choice else { return accepted };
        if std::mem::take(&mut job.first_is_cancelled) {
            return accepted;
        }
        let sequence = &mut job.sequences[index];
        for RowOutput { token: id, logprobs, entropy, hidden, .. } in samples {
            let finish = sequence.accept(id, &job.spec);
            let token = Token { choice, id, finish, logprobs: logprobs.map(Box::new), entropy, hidden_state: hidden };
            outbox.tell(job.address, Event::Token(token));
            accepted.tokens += 1;
            accepted.is_finished = finish.is_some();
            if accepted.is_finished || self.draft.get(accepted.draft_tokens) != Some(&id) {
                break;
            }
            accepted.draft_tokens += 1;
        }
        if let Some(table) = &mut sequence.table {
            table.skip_to(self.positions.end + accepted.draft_tokens);
        }
        job.has_generated = true;
        job.drafts.verify_steps += u32::from(!self.draft.is_empty());
        job.drafts.accepted_tokens += accepted.draft_tokens as u32;
        accepted
    }
}
