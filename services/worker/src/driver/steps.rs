//! Turning the scheduler's steps into the engine's, and the engine's readings into the scheduler's tokens.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_engine::RowOutput;
use baton_protocol::StepCost;
use baton_sched::{JobId, Step};
use baton_wire::internal::event;

use super::masks::Guesses;
use super::{Driver, Pacing, Parts};
use crate::adapters;
use crate::speculate::Candidate;

pub struct Submitted {
    /// Each chunk's job, and the prompt rows that it reads.
    chunks: Vec<(JobId, Range<usize>)>,
    /// Kept loaded until the step is over, even if their jobs end first.
    _adapters: Vec<adapters::Handle>,
    work: (f64, f64),
    at: Instant,
    /// Why the engine refused it, if it did.
    refusal: Option<baton_engine::Error>,
}

impl Driver {
    pub(super) fn choose(&mut self) -> Option<Step> {
        if self.parts.scheduler.has_room() {
            let mut drafts = self.guess();
            if self.legs.values().any(|leg| leg.guide.is_some()) {
                self.make_masks(&mut drafts);
            }
            drafts.into_iter().for_each(|((job, choice), draft)| self.parts.scheduler.propose(job, choice, draft));
        }
        let Parts { scheduler, cost, pacing, engine, .. } = &mut self.parts;
        let (full, position) = (engine.info().max_prefill_tokens, scheduler.deepest_prompt());
        scheduler.set_mixed_prefill_tokens(pacing.mixed_tokens(cost, position));
        scheduler.set_decode_positions(Pacing::decode_positions(cost, full));
        scheduler.set_deep_prefill_tokens(Pacing::deep_tokens(cost, position, full));
        let step = self.parts.scheduler.plan(self.born.elapsed());
        // Offers go out now, so that their exporters work while this step runs.
        self.act(None);
        step
    }

    fn guess(&mut self) -> Guesses {
        let Some(speculator) = &mut self.parts.speculator else { return Guesses::new() };
        let (mut candidates, mut keys) = (Vec::new(), Vec::new());
        let mut decoding: BTreeMap<_, _> =
            self.parts.scheduler.decoding().map(|sequence| ((sequence.job, sequence.choice), sequence)).collect();
        let batch = decoding.len();
        for (&job, leg) in self.legs.iter_mut().filter(|(_, leg)| !leg.costly_grammar) {
            // A choice that has its masks has its draft too.
            for (&index, choice) in leg.choices.iter_mut().filter(|(_, choice)| choice.lookahead.is_none()) {
                let Some(sequence) = decoding.remove(&(job, index)).filter(|it| it.max_draft > 0) else { continue };
                let (tokens, most) = (sequence.tokens, sequence.max_draft);
                let (params, guesser) = (&leg.request.params, &mut choice.guesser);
                candidates.push(Candidate { tokens, most, choice: index, params, guesser });
                keys.push((job, index));
            }
        }
        keys.into_iter().zip(speculator.guess(&mut candidates, batch, &self.parts.cost)).collect()
    }

    pub(super) fn submit(&mut self, Step { arrived, copies, chunks }: Step) -> Result<()> {
        let work = StepCost::work(chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len())));
        let jobs = chunks.iter().map(|chunk| (chunk.job, chunk.rows.clone())).collect();
        let _adapters = chunks.iter().filter_map(|chunk| self.legs.get(&chunk.job)?.adapter.clone()).collect();
        let mut step = baton_engine::Step { arrived, copies, chunks: Vec::with_capacity(chunks.len()) };
        let hidden = self.parts.engine.info().hidden_size;
        for chunk in chunks {
            let leg = self.legs.get(&chunk.job);
            let positions = chunk.start..chunk.start + chunk.tokens.len();
            step.chunks.push(baton_engine::Chunk {
                sequence: (chunk.job.0, chunk.choice.unwrap_or(0)),
                adapter: leg.and_then(|leg| Some(leg.adapter.as_ref()?.id)),
                images: self.parts.images.as_ref().map(|it| it.rows(chunk.job, &positions, hidden)).unwrap_or_default(),
                outputs: leg.map(|leg| leg.reads(&chunk)).unwrap_or_default(),
                tokens: chunk.tokens,
                start: chunk.start,
                pages: chunk.pages,
            });
        }
        let tokens = || step.chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>();
        tracing::debug!(sequences = step.chunks.len(), tokens = tokens(), "step");
        let at = Instant::now();
        let refusal = match self.parts.engine.submit(step) {
            Err(error) if error.is_fatal() => return Err(error.into()),
            result => result.err(),
        };
        self.submitted.push_back(Submitted { chunks: jobs, _adapters, work, at, refusal });
        Ok(())
    }

    /// Returns how long the step took.
    pub(super) fn complete(&mut self) -> Result<Duration> {
        let Some(Submitted { chunks, work, at, refusal, .. }) = self.submitted.pop_front() else {
            return Ok(Duration::ZERO);
        };
        let mut readings = match refusal.map_or_else(|| self.parts.engine.complete(), Err) {
            Err(error) if !error.is_fatal() => {
                self.parts.scheduler.fail_step(&error.to_string());
                self.act(None);
                return Ok(Duration::ZERO);
            }
            result => result?,
        };
        // In a pipeline, the time spent behind the step before is not this one's.
        let time = at.max(std::mem::replace(&mut self.last_completion, Instant::now())).elapsed();
        self.parts.cost.observe(work, time.as_secs_f64());
        self.parts.status.metrics().step(time);

        for ((job, rows), readings) in chunks.into_iter().zip(&mut readings) {
            let Some(leg) = self.legs.get_mut(&job) else { continue };
            let prompt_readings = readings.drain(..rows.len());
            rows.zip(prompt_readings).for_each(|(position, reading)| leg.keep_prompt_reading(position, reading));
            if let Some(readings) = leg.take_prompt_readings() {
                self.sessions.tell(leg.address, event::Kind::PromptOutputs(Box::new(readings)));
            }
        }
        let tokens = |draws: &Vec<RowOutput>| draws.iter().map(|reading| reading.token).collect();
        self.parts.scheduler.record(&readings.iter().map(tokens).collect::<Vec<_>>(), self.born.elapsed());
        self.act(Some(&mut readings));
        Ok(time)
    }
}
