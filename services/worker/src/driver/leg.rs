//! This worker's share of one request: what to read from each step, and what to tell the router.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_model::{Draw, Logprobs, Pick, Read, Reading};
use baton_sched::worker::{Chunk, Finish, JobSpec, Outcome, PrefillReport, Route, Tally};
use baton_wire::internal::{self, Ended, Prefilled, Token, Vector};
use baton_wire::{continue_trace, record_phase, tracing_enabled};
use tracing::{Span, info_span};

use super::masks::Constraint;
use super::sessions::Address;
use crate::adapters;
use crate::request::Request;
use crate::speculate::Guesser;

/// All of it is a function of the request and the tokens so far, so any worker can rebuild it.
#[derive(Default)]
pub struct Choice {
    generated: Vec<u32>,
    /// Away while its job is paused.
    pub constraint: Option<Constraint>,
    pub guesser: Guesser,
}

pub struct Leg {
    pub address: Address,
    pub request: Request,
    pub adapter: Option<adapters::Handle>,
    /// Filled when the scheduler gets the job.
    pub choices: BTreeMap<u32, Choice>,
    /// Its masks are made on another thread, and it takes no guesses.
    pub costly_grammar: bool,
    started: Option<SystemTime>,
    /// From its arrival until the scheduler got it.
    waited: Duration,
    /// What has been read from the prompt so far.
    prefilled: Prefilled,
    span: Span,
}

impl Leg {
    pub fn new(address: Address, request: Request, adapter: Option<adapters::Handle>) -> Self {
        let request_id = &request.id;
        let span = match request.spec.route {
            _ if !tracing_enabled() => Span::none(),
            Route::Local => info_span!(parent: None, "worker", request_id),
            Route::Export(_) => info_span!(parent: None, "prefill worker", request_id),
            Route::Import(_) => info_span!(parent: None, "decode worker", request_id),
        };
        continue_trace(&span, &request.traceparent);
        Self {
            address,
            request,
            adapter,
            choices: BTreeMap::new(),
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
        self.request.spec.choices.is_empty()
    }

    pub fn start(&mut self, matchers: Vec<(u32, Constraint)>) -> JobSpec {
        let mut matchers = BTreeMap::from_iter(matchers);
        for spec in &self.request.spec.choices {
            let choice = Choice {
                generated: spec.generated.clone(),
                constraint: matchers.remove(&spec.index),
                ..Choice::default()
            };
            self.choices.insert(spec.index, choice);
        }
        self.waited = self.request.received.elapsed();
        self.started = Some(SystemTime::now() - self.waited);
        self.request.spec.clone()
    }

    /// One read for each of the chunk's prompt rows, then one for each draw.
    pub fn reads(&mut self, chunk: &Chunk) -> baton_text::Result<Vec<Read>> {
        let Request { spec, wants, params, min_tokens, .. } = &self.request;
        let mut reads = Vec::with_capacity(chunk.rows.len() + chunk.draws);
        for position in chunk.rows.clone() {
            let next = spec.prompt.get(position + 1);
            let scored = wants.prompt_logprobs.as_ref().filter(|(from, _)| position >= *from).zip(next);
            reads.push(Read {
                row: position - chunk.start,
                pick: scored.map_or(Pick::None, |(_, &next)| Pick::Given(next)),
                logprobs: scored.map(|((_, wanted), _)| wanted.clone()),
                entropy: false,
                hidden: wants.hidden_states
                    || wants.embedding.as_ref().is_some_and(|it| it.positions().contains(&position)),
            });
        }

        let Some((index, choice)) = chunk.choice.and_then(|index| Some((index, self.choices.get_mut(&index)?))) else {
            return Ok(reads);
        };
        let first_row = chunk.tokens.len() - chunk.draws;
        let mut ahead = choice.constraint.as_ref().filter(|_| chunk.draws > 1).map(|it| it.matcher.clone());
        for row in first_row..chunk.tokens.len() {
            let guesses = &chunk.tokens[first_row + 1..=row];
            let allowed = match (guesses.last(), &mut ahead) {
                (Some(&guess), Some(ahead)) => Some(ahead.accept(guess).and_then(|()| ahead.mask())?),
                _ => choice.constraint.as_mut().map(Constraint::mask).transpose()?.map(<[u32]>::to_vec),
            };
            let too_soon = choice.generated.len() + guesses.len() < *min_tokens;
            let can_go_on = too_soon && allowed.as_ref().is_none_or(|mask| allows_other_than(mask, &spec.stop_ids));
            let draw = Draw {
                params: params.clone(),
                choice: index,
                position: chunk.start + row + 1,
                // A group sends each draw to every rank, so it carries only the tokens that the sampler will read.
                prompt: if params.repetition_penalty == 1.0 { Arc::default() } else { spec.prompt.clone() },
                generated: if params.has_penalties() { [&choice.generated, guesses].concat() } else { Vec::new() },
                banned: if can_go_on { spec.stop_ids.clone() } else { Vec::new() },
                allowed,
            };
            let (logprobs, entropy, hidden) = (wants.output_logprobs.clone(), wants.entropy, wants.hidden_states);
            reads.push(Read { row, pick: Pick::Sample(draw), logprobs, entropy, hidden });
        }
        Ok(reads)
    }

    pub fn keep_prompt_reading(&mut self, position: usize, reading: Reading) {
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

    pub fn accept(&mut self, choice: u32, reading: Reading, finish: Option<Finish>) -> baton_text::Result<Token> {
        if finish.is_some() {
            self.choices.remove(&choice);
        } else if let Some(state) = self.choices.get_mut(&choice) {
            state.generated.push(reading.token);
            state.constraint.as_mut().map(|constraint| constraint.accept(reading.token)).transpose()?;
        }
        let finish = match finish {
            None => internal::Finish::Unspecified,
            Some(Finish::Stop) => internal::Finish::Stop,
            Some(Finish::Length) => internal::Finish::Length,
        };
        Ok(Token {
            choice,
            id: reading.token,
            finish: finish.into(),
            logprobs: reading.logprobs.map(|read| Box::new(logprobs(read))),
            entropy: reading.entropy,
            hidden_state: reading.hidden.map(|values| Vector { values }),
        })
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
        Outcome::Overloaded(_) => internal::Outcome::Overloaded,
        Outcome::Draining => internal::Outcome::Draining,
        Outcome::RoomFailed(_) => internal::Outcome::RoomFailed,
        Outcome::Failed(_) => internal::Outcome::Failed,
    };
    Ended { outcome: kind.into(), message: outcome.to_string(), verify_steps, accepted_tokens, displaced: false }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use baton_kv::Namespace;
    use baton_model::SamplingParams;
    use baton_sched::worker::{ChoiceSpec, JobId};

    use super::*;
    use crate::inbox::SessionId;
    use crate::request::Wants;

    /// How many tokens of the prompt and of the answer so far go with a draw.
    fn tokens_in_a_draw(params: SamplingParams) -> (usize, usize) {
        let spec = JobSpec {
            prompt: (0..100).collect(),
            choices: vec![ChoiceSpec { index: 0, generated: vec![7; 3] }],
            max_tokens: 9,
            stop_ids: Vec::new(),
            tenant: Default::default(),
            decoded_tokens: 0,
            priority: 0,
            root: Namespace::default().root(),
            media: Vec::new(),
            rows: 0..0,
            route: Route::Local,
            donor_tokens: 0,
            max_wait: Duration::ZERO,
        };
        let request = Request {
            id: String::new(),
            traceparent: String::new(),
            received: std::time::Instant::now(),
            spec,
            source: None,
            adapter: None,
            images: Vec::new(),
            grammar: None,
            params: Arc::new(params),
            min_tokens: 0,
            wants: Wants::default(),
        };
        let mut leg = Leg::new(Address { session: SessionId(0), leg: 0 }, request, None);
        leg.start(Vec::new());
        let chunk =
            Chunk { job: JobId(1), choice: Some(0), start: 102, tokens: vec![7], pages: vec![], rows: 0..0, draws: 1 };
        let [Read { pick: Pick::Sample(draw), .. }] = &leg.reads(&chunk).unwrap()[..] else { panic!("no draw") };
        (draw.prompt.len(), draw.generated.len())
    }

    #[test]
    fn a_draw_carries_only_the_tokens_that_its_penalties_read() {
        let plain = SamplingParams::default;
        assert_eq!(tokens_in_a_draw(plain()), (0, 0));
        assert_eq!(tokens_in_a_draw(SamplingParams { presence_penalty: 0.5, ..plain() }), (0, 3));
        assert_eq!(tokens_in_a_draw(SamplingParams { repetition_penalty: 1.1, ..plain() }), (100, 3));
    }
}
