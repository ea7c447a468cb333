//! Carries out one assignment on an engine, as one leg for each choice, and turns the replies into events.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use baton_protocol::{
    AssignmentId, DraftStats, Event, Job, JobChoice, Outcome, Prefilled, PromptOutputs, Route, Token, WorkerKind,
};
use futures::future::{AbortRegistration, Abortable, try_join_all};
use parking_lot::Mutex;
use reqwest::Response;
use serde::ser::{SerializeMap, Serializer};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::api::{EngineApi, EngineFrame, EngineGauges, HandoffPass, LegPurpose, PromptReply};
use crate::cache::CacheMirror;
use crate::frames::LineBuffer;
use crate::http::{EngineFault, EngineHttp, send, whole_body};
use crate::names::{engine_salt, prompt_names};
use crate::rooms::Meeting;
use crate::sequence::ForeignSequence;

/// Work on more tokens or bytes than these would hold up the thread's other streams.
const LARGE_TOKENS: usize = 32 << 10;
const LARGE_BYTES: usize = 256 << 10;
/// The longest wait for what follows a stream's last token, for an abort, and for a sign of life after a broken leg.
const BRIEF_WAIT: Duration = Duration::from_secs(1);
/// A job that only scores still needs one sequence, whose token nobody reads.
static NO_CHOICE: [JobChoice; 1] = [JobChoice { index: 0, generated: Vec::new() }];

/// What a session hears from its tasks.
pub enum SessionNote {
    Event(AssignmentId, Event),
    /// This export's importer has a slot.
    Offered(AssignmentId),
    Gauges(EngineGauges),
    CacheChanged,
    Gone(String),
}

/// What the legs on one engine share.
pub struct EngineAccess {
    pub kind: WorkerKind,
    pub http: EngineHttp,
    pub api: Box<dyn EngineApi>,
    pub vocab_size: u32,
    pub cache: Mutex<CacheMirror>,
}

pub struct ForeignAssignment {
    pub id: AssignmentId,
    pub engine: Arc<EngineAccess>,
    pub notes: mpsc::Sender<SessionNote>,
    pub job: Arc<Job>,
    pub route: Route,
    pub meeting: Option<Arc<Meeting>>,
    pub expected_cached: u32,
    pub traceparent: String,
    pub arrived: Instant,
    pub sent: OnceLock<Instant>,
    pub has_prefilled: AtomicBool,
}

/// Ends a leg on its engine if it is dropped before the engine has.
struct OpenLeg<'a> {
    api: &'a dyn EngineApi,
    id: String,
    is_over: bool,
}

impl Drop for OpenLeg<'_> {
    fn drop(&mut self) {
        if !self.is_over
            && let Some(abort) = self.api.abort(&self.id)
        {
            tokio::spawn(abort.timeout(BRIEF_WAIT).send());
        }
    }
}

impl Drop for ForeignAssignment {
    fn drop(&mut self) {
        if let (Route::Export(..), Some(meeting)) = (&self.route, &self.meeting)
            && !self.has_prefilled.load(Ordering::Relaxed)
        {
            meeting.abandon();
        }
    }
}

impl ForeignAssignment {
    /// Says why the engine cannot be given the job.
    pub fn refusal(&self) -> Option<Outcome> {
        let kind = self.engine.kind;
        let invalid = self.engine.api.refusal(&self.job).map(|reason| Outcome::Invalid(reason.into()));
        invalid.or_else(|| {
            let obstacle = self.sequences().find_map(|sequence| sequence.obstacle_to_replay(kind))?;
            let name = kind.name();
            Some(Outcome::Failed(format!("its engine was lost, and {name} cannot resume an answer under {obstacle}")))
        })
    }

    /// `stops` has an entry for each sequence, by which that one alone is ended.
    pub async fn run(self, stops: Vec<AbortRegistration>) {
        self.sent.get_or_init(Instant::now);
        let result = match self.route {
            Route::Export(..) => self.export().await,
            _ => self.generate(stops).await,
        };
        let outcome = match result {
            Ok(()) => Outcome::Done,
            Err(fault) => self.outcome(fault).await,
        };
        self.emit(Event::Ended(outcome, DraftStats::default())).await;
    }

    fn sequences(&self) -> impl Iterator<Item = ForeignSequence<'_>> + Send {
        let choices = if self.job.choices.is_empty() { &NO_CHOICE[..] } else { &self.job.choices };
        choices.iter().map(|choice| ForeignSequence { job: &self.job, choice })
    }

    async fn export(&self) -> Result<(), EngineFault> {
        let mut legs = Vec::new();
        for sequence in self.sequences() {
            legs.push(self.export_one(sequence, legs.is_empty() && self.job.prompt_logprobs.is_some()));
        }
        // Later choices find cached what the first has computed.
        let whole = try_join_all(legs).await?.into_iter().reduce(|first, other| PromptReply {
            cached_tokens: first.cached_tokens.min(other.cached_tokens),
            ..first
        });
        self.prefilled(whole.unwrap_or_default()).await;
        Ok(())
    }

    async fn export_one(&self, sequence: ForeignSequence<'_>, scores: bool) -> Result<PromptReply, EngineFault> {
        let (meeting, choice) = (self.meeting.as_ref().expect("an export has a room"), sequence.choice.index);
        let ahead = self.engine.api.pass_ahead();
        let own_pass = ahead.as_ref().map(|pass| HandoffPass(pass.0.clone()));
        let needs_ticket = ahead.map(|pass| meeting.give(choice, pass)).is_none();
        let mut reply = self.prompt_leg(sequence, LegPurpose::Prompt { exports: true, scores }, own_pass).await?;
        meeting.mark_exported();
        if needs_ticket {
            meeting.give(choice, reply.pass.take().ok_or_else(|| EngineFault::refused(500, "it gave no ticket"))?);
        }
        Ok(reply)
    }

    async fn generate(&self, stops: Vec<AbortRegistration>) -> Result<(), EngineFault> {
        let scores = self.job.prompt_logprobs.is_some();
        if self.meeting.is_none() && (scores || self.job.choices.is_empty()) {
            // A stream of vLLM's has no place for the prompt's scores.
            let sequence = ForeignSequence { job: &self.job, choice: &NO_CHOICE[0] };
            let reply = self.prompt_leg(sequence, LegPurpose::Prompt { exports: false, scores }, None).await?;
            self.prefilled(reply).await;
            if self.job.choices.is_empty() {
                return Ok(());
            }
        }
        let mut legs = Vec::new();
        for (sequence, stop) in self.sequences().zip(stops) {
            legs.push(async move { Abortable::new(self.stream_leg(sequence), stop).await.unwrap_or(Ok(None)) });
        }
        let counts = tokio::select! {
            biased;
            counts = try_join_all(legs) => counts?,
            true = self.has_lost_its_export() => {
                return Err(EngineFault::refused(500, "the prefill server failed before it had handed over every choice"));
            }
        };
        // `None` is the least, so there is a count only if every leg has given one.
        if let Some(cached_tokens) = counts.into_iter().min().flatten()
            && self.meeting.is_none()
            && !scores
        {
            self.emit(Event::Prefilled(Box::new(Prefilled { cached_tokens, ..Prefilled::default() }))).await;
        }
        Ok(())
    }

    async fn has_lost_its_export(&self) -> bool {
        let Some(meeting) = &self.meeting else { return false };
        meeting.is_left_half_done(self.job.choices.len().max(1)).await
    }

    async fn prompt_leg(
        &self,
        sequence: ForeignSequence<'_>,
        purpose: LegPurpose,
        pass: Option<HandoffPass>,
    ) -> Result<PromptReply, EngineFault> {
        let (mut leg, response) = self.open(sequence, purpose, pass).await?;
        let reply = whole_body(response).await?;
        leg.is_over = true;
        let scores = matches!(purpose, LegPurpose::Prompt { scores: true, .. });
        let (engine, job) = (self.engine.clone(), self.job.clone());
        aside(reply.len() > LARGE_BYTES, move || engine.api.read_prompt(&reply, &job, scores)).await
    }

    /// Gives the engine's count of cached tokens, if the prompt was reported with an estimate in its place.
    async fn stream_leg(&self, sequence: ForeignSequence<'_>) -> Result<Option<u32>, EngineFault> {
        let (choice, is_alone, mut pass) = (sequence.choice.index, self.job.choices.len() <= 1, None);
        if let Some(meeting) = &self.meeting {
            pass = Some(meeting.take(choice).await);
        }
        let (mut leg, mut response) = self.open(sequence, LegPurpose::Stream, pass).await?;
        let (mut lines, mut frame, mut count) = (LineBuffer::default(), EngineFrame::default(), 0);
        loop {
            if !self.next_frame(&mut response, &mut lines, &mut frame).await? {
                return Err(EngineFault::Broken("its stream ended before the answer did".into()));
            }
            let is_scored = self.job.output_logprobs.is_none() || frame.logprobs.len() == frame.tokens.len();
            if !is_scored || frame.tokens.iter().any(|&id| id >= self.engine.vocab_size) {
                return Err(EngineFault::Broken("its tokens lack logprobs, or are not those of --tokenizer".into()));
            }
            if count == 0 && !frame.tokens.is_empty() {
                // One choice of several may have found cached what another has just computed.
                let cached_tokens = frame.cached_tokens.filter(|_| is_alone).unwrap_or(self.expected_cached);
                self.prefilled(PromptReply { cached_tokens, ..PromptReply::default() }).await;
                if let Some(meeting) = &self.meeting {
                    meeting.mark_imported();
                }
            }
            let (mut logprobs, mut finish) = (std::mem::take(&mut frame.logprobs).into_iter(), None);
            for (place, &id) in frame.tokens.iter().enumerate() {
                count += 1;
                finish = sequence.finish_at(id, count).or(frame.finish.filter(|_| place + 1 == frame.tokens.len()));
                if !self.job.choices.is_empty() {
                    let logprobs = logprobs.next().map(Box::new);
                    self.emit(Event::Token(Token { choice, id, finish, logprobs, ..Token::default() })).await;
                }
                if finish.is_some() {
                    break;
                }
            }
            match (finish, frame.finish) {
                (None, None) => {}
                (None, Some(_)) => return Err(EngineFault::refused(500, "it ended the answer without a token")),
                (Some(_), None) => return Ok(None),
                (Some(_), Some(_)) => break,
            }
        }
        leg.is_over = true;
        // The usage may follow, and only a connection that is read to its end can be used again.
        let was_counted = is_alone && frame.cached_tokens.is_some();
        let rest = async { while self.next_frame(&mut response, &mut lines, &mut frame).await == Ok(true) {} };
        let _ = timeout(BRIEF_WAIT, rest).await;
        Ok(frame.cached_tokens.filter(|_| !was_counted))
    }

    /// Gives false at the stream's end.
    async fn next_frame(
        &self,
        response: &mut Response,
        lines: &mut LineBuffer,
        frame: &mut EngineFrame,
    ) -> Result<bool, EngineFault> {
        frame.tokens.clear();
        loop {
            while let Some(line) = lines.next_line() {
                if let Some(json) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii).filter(|it| *it != b"[DONE]") {
                    return self.engine.api.read_frame(json, &self.job, frame).map(|()| true);
                }
            }
            let Some(piece) = response.chunk().await? else { return Ok(false) };
            if !lines.push(&piece) {
                return Err(EngineFault::unreadable());
            }
        }
    }

    async fn open(
        &self,
        sequence: ForeignSequence<'_>,
        purpose: LegPurpose,
        pass: Option<HandoffPass>,
    ) -> Result<(OpenLeg<'_>, Response), EngineFault> {
        let (api, id) = (&*self.engine.api, format!("{:032x}", rand::random::<u128>()));
        let Value::Object(mut fields) = api.fields(sequence, purpose, &id) else {
            unreachable!("fields are an object")
        };
        fields.extend(pass.into_iter().flat_map(|pass| pass.0));
        fields
            .extend(engine_salt(self.engine.kind, &self.job.cache_salt).map(|salt| ("cache_salt".into(), salt.into())));
        let ((path, tokens_field), tokens) = (api.token_route(), sequence.tokens());
        let body = aside(tokens.len() > LARGE_TOKENS, move || {
            let mut writer = serde_json::Serializer::new(Vec::with_capacity(7 * tokens.len() + 1024));
            let mut object = writer.serialize_map(None)?;
            object.serialize_entry(tokens_field, &tokens)?;
            fields.iter().try_for_each(|(name, value)| object.serialize_entry(name, value))?;
            object.end().map(|()| writer.into_inner())
        });
        let mut request = self.engine.http.post(path, body.await?);
        if !self.traceparent.is_empty() {
            request = request.header("traceparent", &self.traceparent);
        }
        let leg = OpenLeg { api, id, is_over: false };
        Ok((leg, send(request).await?))
    }

    /// Reports the prompt, unless another leg has.
    async fn prefilled(&self, reply: PromptReply) {
        if self.has_prefilled.swap(true, Ordering::Relaxed) {
            return;
        }
        let sent = *self.sent.get_or_init(Instant::now);
        let mut prefilled = Prefilled { queue: sent - self.arrived, ..Prefilled::default() };
        if let (Route::Import(..), Some(meeting)) = (&self.route, &self.meeting) {
            prefilled.transfer = meeting.exported().map_or(Duration::ZERO, |exported| exported.elapsed());
        } else {
            prefilled.prefill = sent.elapsed();
            prefilled.cached_tokens = reply.cached_tokens.min(self.job.prompt.len() as u32);
            prefilled.outputs = PromptOutputs { logprobs: reply.logprobs, ..PromptOutputs::default() };
        }
        if !self.engine.cache.lock().is_exact() {
            let (kind, job) = (self.engine.kind, self.job.clone());
            let names = move || prompt_names(kind, &job.cache_salt, &job.prompt);
            let names = aside(self.job.prompt.len() > LARGE_TOKENS, names).await;
            self.engine.cache.lock().remember(&names);
        }
        self.emit(Event::Prefilled(Box::new(prefilled))).await;
    }

    async fn outcome(&self, fault: EngineFault) -> Outcome {
        let name = self.engine.kind.name();
        let is_handing_off = self.meeting.as_ref().is_some_and(|meeting| {
            !self.has_prefilled.load(Ordering::Relaxed) || meeting.imported() < self.job.choices.len()
        });
        match &fault {
            EngineFault::Refused { status: 400 | 413 | 422, reason } => Outcome::Invalid(format!("{name}: {reason}")),
            EngineFault::Refused { status: 429 | 503, .. } => Outcome::Overloaded(format!("{name}: {fault}")),
            EngineFault::Refused { .. } if is_handing_off => Outcome::RoomFailed(format!("{name}: {fault}")),
            _ => {
                // If the engine has died, it must leave at once, or the next jobs would be sent to it too.
                if let Ok(Err(fault)) = timeout(BRIEF_WAIT, self.engine.api.gauges()).await
                    && is_fatal(&fault)
                {
                    let _ = self.notes.send(SessionNote::Gone(fault.to_string())).await;
                }
                Outcome::Failed(format!("{name}: {fault}"))
            }
        }
    }

    async fn emit(&self, event: Event) {
        // The session ends this task when it ends itself.
        let _ = self.notes.send(SessionNote::Event(self.id, event)).await;
    }
}

/// Whether this answer to a question about its load shows that an engine serves no more. Any other error may pass, so
/// it only counts as silence.
pub fn is_fatal(fault: &EngineFault) -> bool {
    matches!(fault, EngineFault::Gone(_) | EngineFault::Refused { status: 503, .. })
}

async fn aside<T: Send + 'static>(is_large: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_large { spawn_blocking(work).await.expect("the work does not panic") } else { work() }
}
