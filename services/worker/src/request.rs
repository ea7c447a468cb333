//! A router's order, checked against this worker's model so that nothing in it can fail a step.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_engine::{EngineInfo, LogprobsWanted, Pooler, SamplingParams};
use baton_kv::{MediaSpan, Namespace};
use baton_protocol::{TenantId, TenantWeight};
use baton_sched::{ChoiceSpec, JobSpec, Room, RoomId, Route};
use baton_wire::internal::{self, Adapter, Job, Sampling, Start, WorkerInfo, start};
use bytes::Bytes;

/// The longest wait for pages, whatever the router allows.
const MAX_QUEUE_WAIT: Duration = Duration::from_secs(600);

/// The worker at the other end of a transfer.
#[derive(Clone, Debug)]
pub struct Peer {
    pub id: String,
    pub address: String,
}

/// Equal for the jobs of one client's request, such as the prompts of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestKey {
    pub tenant: TenantId,
    pub number: u64,
}

pub struct Request {
    pub id: String,
    pub key: RequestKey,
    pub traceparent: String,
    /// The engine thread may be in a step then, and take it much later.
    pub received: Instant,
    pub spec: JobSpec,
    /// The exporter of an import, and otherwise the donor.
    pub source: Option<Peer>,
    pub adapter: Option<Adapter>,
    /// A file for each of [`JobSpec::media`].
    pub images: Vec<Bytes>,
    pub grammar: Option<Arc<str>>,
    /// What the repetition penalty counts of the prompt: each of its tokens once. Empty without that penalty.
    pub penalized_prompt: Arc<[u32]>,
    pub params: Arc<SamplingParams>,
    pub min_tokens: usize,
    pub wants: Wants,
}

/// What to report besides tokens.
#[derive(Default)]
pub struct Wants {
    pub output_logprobs: Option<LogprobsWanted>,
    /// With the first row to read; a row scores the token after it.
    pub prompt_logprobs: Option<(usize, LogprobsWanted)>,
    pub entropy: bool,
    pub hidden_states: bool,
    pub embedding: Option<Pooler>,
    pub unnormalized: bool,
    /// The router takes the prompt's readings chunk by chunk.
    pub early_readings: bool,
}

impl Wants {
    fn rows(&self, prompt: usize) -> Range<usize> {
        let last = prompt.saturating_sub(1);
        let scored_from = self.prompt_logprobs.as_ref().map_or(last, |(from, _)| last.min(*from));
        match (self.hidden_states, &self.embedding) {
            (true, _) => 0..prompt,
            (false, Some(pooler)) => scored_from.min(pooler.positions().start)..prompt,
            (false, None) => scored_from..last,
        }
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

pub fn room_id(bytes: &[u8]) -> Result<RoomId, String> {
    bytes.try_into().map(RoomId).map_err(|_| "a room id has 16 bytes".into())
}

impl Request {
    pub fn new(start: Start, info: &EngineInfo, card: &WorkerInfo) -> Result<Self, String> {
        let mut job = start.job.ok_or("the order has no job")?;
        check(&job, info)?;
        let room = |room: &internal::Room| room_id(&room.id).map(|id| Room { id, tokens: room.tokens as usize });
        let donor_tokens = start.prefix_source.as_ref().map_or(0, |donor| donor.tokens as usize);
        let donor = start.prefix_source.map(|donor| Peer { id: donor.id, address: donor.address });
        let (route, source) = match start.route {
            None => (Route::Local, donor),
            Some(start::Route::Export(export)) => (Route::Export(room(&export)?), donor),
            Some(start::Route::Import(import)) => {
                (Route::Import(room(&import)?), Some(Peer { id: import.peer_id, address: import.peer_address }))
            }
        };

        let wanted = |wanted: internal::LogprobsWanted| LogprobsWanted {
            top: wanted.top.min(info.vocab_size as u32),
            ids: wanted.ids,
        };
        let first_row = job.prompt_logprobs_from.saturating_sub(1) as usize;
        let wants = Wants {
            output_logprobs: job.output_logprobs.map(wanted),
            prompt_logprobs: job.prompt_logprobs.map(|asked| (first_row, wanted(asked))),
            entropy: job.entropy,
            hidden_states: job.hidden_states,
            embedding: job.embedding.then(|| Pooler::new(info.pooling, job.prompt.len())),
            unnormalized: job.unnormalized,
            early_readings: start.takes_prompt_outputs,
        };
        let span = |image: &internal::Image| MediaSpan::new(image.start as usize, image.length as usize, &image.data);
        let media: Vec<MediaSpan> = job.images.iter().map(span).collect();
        let images = job.images.into_iter().map(|image| image.data).collect();
        let params = job.sampling.map_or_else(|| Ok(SamplingParams::default()), params)?;
        let mut penalized_prompt = if params.repetition_penalty == 1.0 { Vec::new() } else { job.prompt.clone() };
        penalized_prompt.sort_unstable();
        penalized_prompt.dedup();
        let namespace = Namespace {
            weights: &info.weights,
            kv_type: info.layout.kv_type.name(),
            arithmetic: &info.arithmetic,
            adapter: job.adapter.as_ref().map_or(&[], |adapter| &adapter.digest),
            salt: &job.cache_salt,
        };
        let grammar = Some(job.grammar).filter(|grammar| !grammar.is_empty());
        if grammar.is_some() {
            // A finished grammar allows nothing else, even if the request ignores the end of sequence.
            job.stop_ids.extend(card.model.iter().flat_map(|model| &model.eos_ids));
        }
        job.stop_ids.sort_unstable();
        job.stop_ids.dedup();
        let queue_wait = Duration::from_millis(start.queue_ms.into());
        let spec = JobSpec {
            rows: wants.rows(job.prompt.len()),
            prompt: job.prompt.into(),
            choices: job
                .choices
                .into_iter()
                .map(|it| ChoiceSpec { index: it.index, generated: it.generated })
                .collect(),
            max_tokens: job.max_tokens as usize,
            stop_ids: job.stop_ids,
            tenant: start
                .tenant
                .map_or_else(TenantWeight::default, |tenant| TenantWeight::named(&tenant.name, tenant.weight)),
            decoded_tokens: start.decoded_tokens as usize,
            priority: job.priority,
            root: namespace.root(),
            media,
            route,
            donor_tokens,
            max_wait: if queue_wait.is_zero() { MAX_QUEUE_WAIT } else { queue_wait.min(MAX_QUEUE_WAIT) },
        };
        Ok(Self {
            id: job.request_id,
            key: RequestKey {
                tenant: spec.tenant.id,
                number: if start.request_key == 0 { rand::random() } else { start.request_key },
            },
            traceparent: start.traceparent,
            received: Instant::now(),
            params: Arc::new(params),
            penalized_prompt: penalized_prompt.into(),
            min_tokens: job.min_tokens as usize,
            adapter: job.adapter,
            grammar: grammar.filter(|_| !matches!(route, Route::Export(_)) && !spec.choices.is_empty()).map(Arc::from),
            spec,
            source,
            images,
            wants,
        })
    }
}

fn check(job: &Job, info: &EngineInfo) -> Result<(), String> {
    let scored = job.output_logprobs.iter().chain(&job.prompt_logprobs).flat_map(|wanted| &wanted.ids);
    let generated = job.choices.iter().flat_map(|choice| &choice.generated);
    if let Some(id) = job.prompt.iter().chain(generated).chain(scored).find(|&&id| id as usize >= info.vocab_size) {
        return Err(format!("token id {id} is outside the vocabulary of {}", info.vocab_size));
    }
    let length = job.prompt.len() + if job.choices.is_empty() { 0 } else { job.max_tokens as usize };
    if length > info.max_length {
        return Err(format!("the prompt and max_tokens add up to {length}; the model takes {}", info.max_length));
    }
    let needs_head = !job.choices.is_empty() || job.prompt_logprobs.is_some();
    require(info.has_head || !needs_head, "this checkpoint has no output head, so it only embeds")?;
    require(info.takes_images || job.images.is_empty(), "this model takes no images")?;
    let inside = |image: &internal::Image| image.start as usize + image.length as usize <= job.prompt.len();
    require(job.images.iter().all(inside), "an image lies past the prompt")
}

fn params(sampling: Sampling) -> Result<SamplingParams, String> {
    let Sampling { temperature, top_k, top_p, min_p, frequency_penalty, presence_penalty, repetition_penalty, .. } =
        sampling;
    let logit_bias: Vec<(u32, f32)> = sampling.logit_bias.iter().map(|entry| (entry.id, entry.bias)).collect();
    let mut numbers = [temperature, frequency_penalty, presence_penalty, repetition_penalty].into_iter();
    let finite = numbers.all(f32::is_finite) && logit_bias.iter().all(|(_, bias)| bias.is_finite());
    let shares = (0.0..=1.0).contains(&top_p) && (0.0..=1.0).contains(&min_p);
    require(finite && shares && temperature >= 0.0 && repetition_penalty > 0.0, "a sampling value is out of range")?;
    let seed = sampling.seed;
    Ok(SamplingParams {
        temperature,
        top_k,
        top_p,
        min_p,
        frequency_penalty,
        presence_penalty,
        repetition_penalty,
        seed,
        logit_bias,
    })
}
