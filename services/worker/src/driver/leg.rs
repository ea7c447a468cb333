//! This worker's share of one request: what to read from each step, and what to tell the router.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_engine::{Logprobs, OutputSpec, Pick, RowOutput, Sample};
use baton_sched::{Chunk, Finish, JobSpec, Limits, Outcome, PrefillReport, Route, Tally};
use baton_text::Lookahead;
use baton_wire::internal::{self, Ended, Prefilled, Token, Vector};
use baton_wire::{continue_trace, record_phase, tracing_enabled};
use tracing::{Span, info_span};

use super::sessions::Address;
use crate::adapters;
use crate::grammar::{Advance, Follower, Guide};
use crate::request::Request;
use crate::speculate::Guesser;

/// All of it is a function of the request and the tokens so far, so any worker can rebuild it.
#[derive(Default)]
pub struct Choice {
    generated: Vec<u32>,
    /// How many of those its matcher has been given.
    followed: usize,
    /// Under a grammar, the masks for its next step. Its job is paused while they are missing.
    pub lookahead: Option<Arc<Lookahead>>,
    pub guesser: Guesser,
}

pub struct Leg {
    pub address: Address,
    pub request: Request,
    pub adapter: Option<adapters::Handle>,
    pub choices: BTreeMap<u32, Choice>,
    pub guide: Option<Guide>,
    /// The choices whose masks are still to be ordered.
    unmasked: BTreeSet<u32>,
    /// No step waits for its masks, and it takes no guesses.
    pub costly_grammar: bool,
    started: Option<SystemTime>,
    /// From its arrival until the scheduler got it.
    waited: Duration,
    /// What has been read from the prompt so far.
    prefilled: Prefilled,
    span: Span,
}

impl Leg {
    pub fn new(address: Address, request: Request, adapter: Option<adapters::Handle>, guide: Option<Guide>) -> Self {
        let request_id = &request.id;
        let span = match request.spec.route {
            _ if !tracing_enabled() => Span::none(),
            Route::Local => info_span!(parent: None, "worker", request_id),
            Route::Export(_) => info_span!(parent: None, "prefill worker", request_id),
            Route::Import(_) => info_span!(parent: None, "decode worker", request_id),
        };
        continue_trace(&span, &request.traceparent);
        let choices = request.spec.choices.iter();
        let choices: BTreeMap<_, _> = choices
            .map(|spec| (spec.index, Choice { generated: spec.generated.clone(), ..Choice::default() }))
            .collect();
        Self {
            address,
            request,
            adapter,
            unmasked: choices.keys().copied().filter(|_| guide.is_some()).collect(),
            choices,
            guide,
            costly_grammar: false,
            started: None,
            waited: Duration::ZERO,
            prefilled: Prefilled::default(),
            span,
        }
    }

    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// Drops a choice from a job that the scheduler does not have yet. Returns whether none is left.
    pub fn cancel_before_start(&mut self, choice: u32) -> bool {
        if self.has_started() {
            return false;
        }
        self.request.spec.choices.retain(|spec| spec.index != choice);
        self.choices.remove(&choice);
        self.request.spec.choices.is_empty()
    }

    pub fn start(&mut self) -> JobSpec {
        self.waited = self.request.received.elapsed();
        self.started = Some(SystemTime::now() - self.waited);
        self.request.spec.clone()
    }

    pub fn needs_masks(&self) -> bool {
        !self.unmasked.is_empty() && !self.awaits_masks()
    }

    pub fn awaits_masks(&self) -> bool {
        self.guide.as_ref().is_some_and(|guide| guide.follower.is_none())
    }

    /// What the grammar has yet to hear of.
    pub fn take_advances(&mut self, mut guesses: impl FnMut(u32) -> Vec<u32>) -> Vec<Advance> {
        let advances = std::mem::take(&mut self.unmasked).into_iter().filter_map(|choice| {
            let Choice { generated, followed, .. } = self.choices.get_mut(&choice)?;
            let tokens = generated[std::mem::replace(followed, generated.len())..].to_vec();
            let most = self.request.spec.max_tokens.saturating_sub(generated.len() + 1).min(Limits::MAX_DRAFT);
            Some(Advance { choice, tokens, guesses: guesses(choice), most })
        });
        advances.collect()
    }

    pub fn keep_masks(&mut self, follower: Follower, lookaheads: Vec<(u32, Arc<Lookahead>)>) {
        if let Some(guide) = &mut self.guide {
            guide.follower = Some(follower);
        }
        for (index, lookahead) in lookaheads {
            self.choices.entry(index).and_modify(|choice| choice.lookahead = Some(lookahead));
        }
    }

    /// One read for each of the chunk's prompt rows, then one for each draw.
    pub fn reads(&self, chunk: &Chunk) -> Vec<OutputSpec> {
        let Request { spec, wants, params, min_tokens, penalized_prompt, .. } = &self.request;
        let mut reads = Vec::with_capacity(chunk.rows.len() + chunk.draws);
        for position in chunk.rows.clone() {
            let next = spec.prompt.get(position + 1);
            let scored = wants.prompt_logprobs.as_ref().filter(|(from, _)| position >= *from).zip(next);
            reads.push(OutputSpec {
                row: position - chunk.start,
                pick: scored.map_or(Pick::None, |(_, &next)| Pick::Given(next)),
                logprobs: scored.map(|((_, wanted), _)| wanted.clone()),
                entropy: false,
                hidden: wants.hidden_states
                    || wants.embedding.as_ref().is_some_and(|it| it.positions().contains(&position)),
            });
        }

        let Some((index, choice)) = chunk.choice.and_then(|index| Some((index, self.choices.get(&index)?))) else {
            return reads;
        };
        let first_row = chunk.tokens.len() - chunk.draws;
        for row in first_row..chunk.tokens.len() {
            let guesses = &chunk.tokens[first_row + 1..=row];
            let allowed = choice.lookahead.as_ref().map(|lookahead| lookahead.masks[guesses.len()].clone());
            let too_soon = choice.generated.len() + guesses.len() < *min_tokens;
            let can_go_on = too_soon && allowed.as_ref().is_none_or(|mask| allows_other_than(mask, &spec.stop_ids));
            let draw = Sample {
                params: params.clone(),
                choice: index,
                position: chunk.start + row + 1,
                prompt: penalized_prompt.clone(),
                generated: if params.has_penalties() { [&choice.generated, guesses].concat() } else { Vec::new() },
                banned: if can_go_on { spec.stop_ids.clone() } else { Vec::new() },
                allowed,
            };
            let (logprobs, entropy, hidden) = (wants.output_logprobs.clone(), wants.entropy, wants.hidden_states);
            reads.push(OutputSpec { row, pick: Pick::Sample(draw), logprobs, entropy, hidden });
        }
        reads
    }

    pub fn keep_prompt_reading(&mut self, position: usize, reading: RowOutput) {
        let wants = &mut self.request.wants;
        self.prefilled.prompt_logprobs.extend(reading.logprobs.map(logprobs));
        let Some(values) = reading.hidden else { return };
        if let Some(values) = wants.embedding.as_mut().and_then(|pooler| pooler.add(position, &values)) {
            let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
            let length = if wants.unnormalized { 1.0 } else { length };
            let values = values.iter().map(|&value| (f64::from(value) / length) as f32).collect();
            self.prefilled.embedding = Some(Vector { values });
        }
        if wants.hidden_states {
            self.prefilled.hidden_states.push(Vector { values });
        }
    }

    /// What has been read from the prompt since the last call, if the router takes it in parts.
    pub fn take_prompt_readings(&mut self) -> Option<Prefilled> {
        let Prefilled { prompt_logprobs, hidden_states, .. } = &mut self.prefilled;
        (self.request.wants.early_readings && prompt_logprobs.len() + hidden_states.len() > 0).then(|| Prefilled {
            prompt_logprobs: std::mem::take(prompt_logprobs),
            hidden_states: std::mem::take(hidden_states),
            ..Prefilled::default()
        })
    }

    pub fn count_sent(&mut self, bytes: u64) {
        self.prefilled.transfer_bytes += bytes;
    }

    /// A room's bytes are its exporter's to report.
    pub fn count_received(&mut self, bytes: u64) {
        if !matches!(self.request.spec.route, Route::Import(_)) {
            self.prefilled.transfer_bytes += bytes;
        }
    }

    pub fn prefilled(&mut self, mut report: PrefillReport) -> Prefilled {
        report.queued += self.waited;
        if let Some(start) = self.started.as_mut().filter(|_| tracing_enabled()) {
            let phases = match self.request.spec.route {
                Route::Local => &[("queue", report.queued), ("prefill", report.prefill)][..],
                Route::Export(_) => {
                    &[("queue", report.queued), ("prefill", report.prefill), ("transfer", report.transfer)]
                }
                Route::Import(_) => &[("queue", report.queued), ("import", report.prefill)],
            };
            for &(name, time) in phases {
                record_phase(&self.span, name, *start, time);
                *start += time;
            }
        }
        Prefilled {
            cached_tokens: report.cached_tokens as u32,
            queue_us: report.queued.as_micros() as u64,
            prefill_us: report.prefill.as_micros() as u64,
            transfer_us: report.transfer.as_micros() as u64,
            ..std::mem::take(&mut self.prefilled)
        }
    }

    pub fn accept(&mut self, choice: u32, reading: RowOutput, finish: Option<Finish>) -> Token {
        if finish.is_some() {
            self.choices.remove(&choice);
            self.unmasked.remove(&choice);
        } else if let Some(state) = self.choices.get_mut(&choice) {
            state.generated.push(reading.token);
            state.lookahead = None;
            self.unmasked.extend(self.guide.as_ref().map(|_| choice));
        }
        let finish = match finish {
            None => internal::Finish::Unspecified,
            Some(Finish::Stop) => internal::Finish::Stop,
            Some(Finish::Length) => internal::Finish::Length,
        };
        Token {
            choice,
            id: reading.token,
            finish: finish.into(),
            logprobs: reading.logprobs.map(|read| Box::new(logprobs(read))),
            entropy: reading.entropy,
            hidden_state: reading.hidden.map(|values| Vector { values }),
        }
    }

    pub fn close(self, outcome: &Outcome) {
        let request_id = self.request.id;
        match outcome {
            Outcome::RoomFailed(_) | Outcome::Failed(_) => tracing::warn!(request_id, %outcome, "a job failed"),
            _ => tracing::debug!(request_id, %outcome, "a job ended"),
        }
        let first_token = self.choices.len() < self.request.spec.choices.len()
            || self
                .request
                .spec
                .choices
                .iter()
                .any(|spec| self.choices[&spec.index].generated.len() > spec.generated.len());
        if let Some(start) = self.started.filter(|_| tracing_enabled() && first_token) {
            record_phase(&self.span, "decode", start, start.elapsed().unwrap_or_default());
        }
    }
}

fn allows_other_than(mask: &[u32], ids: &[u32]) -> bool {
    let allowed = |id: &&u32| mask.get(**id as usize / 32).is_some_and(|word| word >> (**id % 32) & 1 == 1);
    mask.iter().map(|word| word.count_ones() as usize).sum::<usize>() > ids.iter().filter(allowed).count()
}

fn logprobs(read: Logprobs) -> internal::Logprobs {
    let (top_ids, top_logprobs) = read.top.into_iter().unzip();
    internal::Logprobs { logprob: read.logprob, rank: read.rank, top_ids, top_logprobs, id_logprobs: read.ids }
}

pub fn ended(outcome: &Outcome, Tally { verify_steps, accepted_tokens, .. }: Tally) -> Ended {
    let kind = match outcome {
        Outcome::Done => internal::Outcome::Done,
        Outcome::Cancelled => internal::Outcome::Cancelled,
        Outcome::Invalid(_) => internal::Outcome::Invalid,
        Outcome::Overloaded(_) | Outcome::Displaced => internal::Outcome::Overloaded,
        Outcome::Draining => internal::Outcome::Draining,
        Outcome::RoomFailed(_) => internal::Outcome::RoomFailed,
        Outcome::Failed(_) => internal::Outcome::Failed,
    };
    Ended {
        outcome: kind.into(),
        message: outcome.to_string(),
        verify_steps,
        accepted_tokens,
        displaced: *outcome == Outcome::Displaced,
    }
}
