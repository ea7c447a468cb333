//! A step from the time that it is put together until its outputs are recorded.

use std::ops::Range;
use std::rc::Rc;

use baton_kv::{PageName, PagePool};
use baton_protocol::{AdapterInfo, Chunk, DraftWanted, Event, RowOutput, StateWork, Step, StepCost, Token};

use crate::action::Outbox;
use crate::ids::WorkerJobId;
use crate::job::JobState;
use crate::planted::WorkerBug;
use crate::recurrent::{ChunkSpan, SavedStates};
use crate::sequence::ChoiceSequence;
use crate::sequence_kv::{SequenceKv, StepHold};
use crate::token_rules;

/// What the scheduler keeps of a step that the engine has. It holds all that the step touches, so that its jobs can end
/// at any time.
#[derive(Default)]
pub struct InflightStep {
    pub chunks: Vec<InflightChunk>,
    /// The prompt pages that it completes. Other jobs adopt them afterwards, instead of computing them too.
    pub completes: Vec<PageName>,
    pub decodes: bool,
    /// No step may follow it: one of its sequences needs its token on the host, or is about to be preempted.
    pub must_end_first: bool,
}

pub struct InflightChunk {
    pub job: WorkerJobId,
    pub choice: Option<u32>,
    /// The positions of its known tokens, which its draft follows.
    pub positions: Range<usize>,
    /// The prompt positions whose outputs come before those of its samples.
    rows: Range<usize>,
    pub draft: Vec<u32>,
    states: SavedStates,
    _pages: Rc<StepHold>,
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
    /// Adds the next `count` tokens of a sequence to `step`. If it is decoding, its draft follows, with `states` for that.
    /// If its token is still being sampled, the engine supplies that. The engine is asked for a chain of `chain` draft tokens.
    pub fn add_chunk(
        &mut self,
        step: &mut Step,
        job: &mut JobState,
        (index, count): (usize, usize),
        mut states: SavedStates,
        chain: usize,
        pool: &PagePool,
    ) {
        let (is_prefilling, sequence) = (job.is_prefilling(), &mut job.sequences[index]);
        let mut draft = std::mem::take(&mut sequence.draft);
        if !sequence.is_decoding() {
            draft.clear();
        }
        let (known_tokens, prompt_tokens) = (sequence.tokens.len(), sequence.prompt_tokens);
        let Some(kv) = &mut sequence.kv else { return };
        let (start, end) = (kv.scheduled, kv.scheduled + count);
        kv.scheduled = end;
        let (tables, hold) = kv.enter_step();
        kv.take_copies(&mut step.copies);
        let span = ChunkSpan { start, end, prompt_tokens, known_tokens, may_publish: !kv.is_foreign };
        let (state, snapshot) =
            kv.state.as_mut().map_or((StateWork::default(), None), |state| state.plan(&span, &mut states, pool));
        if let Some(snapshot) = snapshot {
            kv.retire(snapshot);
        }

        let mut outputs = Vec::new();
        let rows = job.reader.plan(start..end, &job.spec, &mut outputs);
        let follows = sequence.sampled_in.take().filter(|_| start == known_tokens);
        let samples = sequence.choice.is_some() && end >= known_tokens;
        let tokens = if follows.is_some() { vec![0] } else { [&sequence.tokens[start..end], &draft].concat() };
        if follows.is_some() {
            outputs.push(sequence.sample_after(&tokens, 0, &job.spec));
        } else if samples {
            let sample = |drafted: usize| sequence.sample_after(&draft[..drafted], count - 1 + drafted, &job.spec);
            outputs.extend((0..=draft.len()).map(sample));
        }
        if samples && !is_prefilling {
            let is_plain = draft.is_empty()
                && job.grammar.is_none()
                && !job.spec.job().sampling.needs_generated_tokens()
                && !token_rules::need_last_token(job.spec.job(), sequence.thinking);
            sequence.sampled_in = is_plain.then_some(step.chunks.len());
            self.must_end_first |= !is_plain;
        }
        step.chunks.push(Chunk {
            sequence: (job.id.0, sequence.choice.unwrap_or(0)),
            tokens,
            follows,
            start,
            second_segment: job.spec.job().second_segment,
            tables,
            state,
            adapter: job.adapter.as_ref().map(|adapter| adapter.id),
            // The shell adds them, since it runs the vision encoder.
            images: Vec::new(),
            grids: job.spec.grids.clone(),
            outputs,
            draft: DraftWanted { tokens: chain, top_logprobs: 0 },
        });
        self.chunks.push(InflightChunk {
            job: job.id,
            choice: sequence.choice,
            positions: start..end,
            rows,
            draft,
            states,
            _pages: hold,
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

    /// Enters what the chunk has completed in the prefix cache, and gives the keys that are new to it and meant to last.
    pub fn publish(&mut self, job: &mut JobState, index: usize, pool: &PagePool) -> Vec<PageName> {
        let mut keys = job.publish(index);
        if let ChoiceSequence { kv: Some(SequenceKv { state: Some(state), published, .. }), names, .. } =
            &mut job.sequences[index]
        {
            keys.extend(state.publish(&mut self.states, &names[..*published], pool));
        }
        keys
    }

    /// Accepts sampled tokens up to the first that differs from the draft, and tells the router of each. Every token of
    /// an answer, the first too, passes through here.
    pub fn accept_tokens(
        &mut self,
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
        for RowOutput { token: id, logprobs, entropy, hidden, routed_experts, draft } in samples {
            sequence.draft = draft.iter().map(|drafted| drafted.token).collect();
            let finish = sequence.accept(id, &job.spec);
            let (logprobs, routed_experts) = (logprobs.map(Box::new), routed_experts.unwrap_or_default());
            let token = Token { choice, id, finish, logprobs, entropy, hidden_state: hidden, routed_experts };
            outbox.tell(job.address, Event::Token(token));
            accepted.tokens += 1;
            accepted.is_finished = finish.is_some();
            if accepted.is_finished || self.draft.get(accepted.draft_tokens) != Some(&id) {
                break;
            }
            accepted.draft_tokens += 1;
        }
        if let Some(kv) = &mut sequence.kv {
            kv.computed = self.positions.end + accepted.draft_tokens;
            kv.scheduled = kv.scheduled.max(kv.computed);
            let kept = if WorkerBug::RejectedDraftKept.is_planted() { self.draft.len() } else { accepted.draft_tokens };
            if let Some(state) = &mut kv.state {
                state.accept_drafts(&mut self.states, kept);
            }
        }
        job.has_generated = true;
        job.drafts.verify_steps += u32::from(!self.draft.is_empty());
        job.drafts.accepted_tokens += accepted.draft_tokens as u32;
        accepted
    }
}
