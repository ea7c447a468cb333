//! An assignment, checked against this worker's model so that nothing in it can fail a step.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{MediaSpan, Namespace, PageName};
use baton_protocol::{
    Assignment, ImageGrid, Job, JobChoice, Media, Pooler, Pooling, Route, TenantWeight, ThinkingProgress,
};

use crate::timeouts;
use crate::whole_images::{ImageRuns, WholeImages};

/// What checking a job needs to know of the worker's model.
#[derive(Clone, Debug, Default)]
pub struct WorkerModel {
    pub vocab_size: usize,
    pub max_length: usize,
    /// The longest sequence that the pool can hold.
    pub kv_tokens: usize,
    pub has_head: bool,
    /// Its steps give a classification head's logits in place of hidden states.
    pub classifies: bool,
    /// It attends in both directions, so a prompt runs whole in one step, and has no KV.
    pub is_encoder: bool,
    pub takes_images: bool,
    pub has_experts: bool,
    /// This is set if the tokens of an image attend to each other in both directions.
    pub whole_images: Option<WholeImages>,
    pub pooling: Pooling,
    pub eos_ids: Vec<u32>,
    /// With `kv_type` and `arithmetic`, this decides the bytes of a page, and so its name. The weights that a core is
    /// given later take its place.
    pub weights: String,
    pub kv_type: String,
    pub arithmetic: String,
}

/// The part of a job that never changes on this worker.
#[derive(Debug)]
pub struct JobSpec {
    pub assignment: Assignment,
    pub tenant: TenantWeight,
    /// The parent of the first page's name, under the model's weights.
    pub root: PageName,
    kv_type: String,
    arithmetic: String,
    /// One span for each of the job's media items.
    pub media: Vec<MediaSpan>,
    pub(crate) grids: Vec<ImageGrid>,
    /// The images that no chunk may end inside.
    pub(crate) whole_images: ImageRuns,
    /// Each token of the prompt once, for the repetition penalty. It is empty without that penalty.
    pub(crate) penalized_prompt: Arc<[u32]>,
    /// For each choice, how far its earlier attempts have come under the thinking budget.
    pub(crate) thinking: Vec<ThinkingProgress>,
    pub(crate) pooling: Pooling,
    pub(crate) is_encoder: bool,
}

impl JobSpec {
    /// This work grows with the job, so a shell does it away from the thread that runs the steps.
    pub fn check(mut assignment: Assignment, model: &WorkerModel) -> Result<Self, String> {
        check_against_model(&assignment.job, model)?;
        let is_local = matches!(assignment.route, Route::Local);
        require(is_local || !model.is_encoder, "an encoder has no KV to hand over")?;
        let whole = model.whole_images.filter(|_| !assignment.job.media.is_empty());
        check_shape(&assignment.job, &assignment.route, whole.map_or(model.kv_tokens, |whole| whole.kv_tokens))?;
        let whole_images = whole.map(|whole| whole.find(&assignment.job, &assignment.route)).transpose()?;
        let job = &mut assignment.job;
        for wanted in job.output_logprobs.iter_mut().chain(&mut job.prompt_logprobs) {
            wanted.top = wanted.top.min(model.vocab_size as u32);
        }
        if matches!(assignment.route, Route::Export(..)) || job.choices.is_empty() {
            job.grammar = None;
        }
        if job.grammar.is_some() {
            // A finished grammar allows nothing else, even if the request ignores the end of sequence.
            job.stop_ids.extend(&model.eos_ids);
        }
        job.stop_ids.sort_unstable();
        job.stop_ids.dedup();

        let before_answer = &job.prompt[..answer_start(job)];
        let mut penalized_prompt =
            if job.sampling.repetition_penalty == 1.0 { Vec::new() } else { before_answer.to_vec() };
        penalized_prompt.sort_unstable();
        penalized_prompt.dedup();
        let progress = |choice: &JobChoice| Some(job.thinking_budget.as_ref()?.progress_after(&choice.generated));
        let grid = |image: &Media| {
            image.grid.map(|(columns, rows)| ImageGrid { start: image.start, columns, rows, time: image.time })
        };
        Ok(Self {
            tenant: assignment.tenant.weighted(),
            root: root(job, &model.weights, &model.kv_type, &model.arithmetic),
            kv_type: model.kv_type.clone(),
            arithmetic: model.arithmetic.clone(),
            media: job.media.iter().map(Media::span).collect(),
            grids: job.media.iter().filter_map(grid).collect(),
            whole_images: whole_images.unwrap_or_default(),
            penalized_prompt: penalized_prompt.into(),
            thinking: job.choices.iter().map(|choice| progress(choice).unwrap_or_default()).collect(),
            pooling: model.pooling,
            is_encoder: model.is_encoder,
            assignment,
        })
    }

    pub fn job(&self) -> &Job {
        &self.assignment.job
    }

    pub fn route(&self) -> &Route {
        &self.assignment.route
    }

    /// The parent of the first page's name, under the weights with this digest.
    pub(crate) fn root_under(&self, weights: &str) -> PageName {
        root(self.job(), weights, &self.kv_type, &self.arithmetic)
    }

    pub(crate) fn queue_timeout(&self) -> Duration {
        match self.assignment.queue_timeout {
            Duration::ZERO => timeouts::MAX_QUEUE_WAIT,
            timeout => timeout.min(timeouts::MAX_QUEUE_WAIT),
        }
    }

    pub(crate) fn pooler(&self) -> Option<Pooler> {
        self.job().embedding.then(|| Pooler::new(self.pooling, &self.job().prompt))
    }

    /// The first prompt position whose logits are wanted. Each position scores the token after it.
    pub(crate) fn first_scored_row(&self) -> Option<usize> {
        let job = self.job();
        job.prompt_logprobs.as_ref().map(|_| job.prompt_logprobs_from.saturating_sub(1) as usize)
    }

    /// The prompt positions whose outputs this worker must give. They are run even if their pages are cached.
    pub(crate) fn wanted_rows(&self) -> Range<usize> {
        let length = self.job().prompt.len();
        let first = self.first_scored_row().unwrap_or(usize::MAX).min(self.job().routed_prompt().start);
        let rows = match self.pooler() {
            _ if self.job().hidden_states => 0..length,
            Some(pooler) => first.min(pooler.positions().start)..length,
            None => first..length - 1,
        };
        match self.route() {
            Route::Local => rows,
            Route::Export(room, _) => rows.start..rows.end.min(room.tokens),
            Route::Import(room, _) => rows.start.max(room.tokens)..rows.end,
        }
    }
}

fn root(job: &Job, weights: &str, kv_type: &str, arithmetic: &str) -> PageName {
    let adapter = job.adapter.as_ref().map_or(&[][..], |adapter| &adapter.digest);
    Namespace { weights, kv_type, arithmetic, adapter, salt: &job.cache_salt }.root()
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Where the tokens begin that penalties count as generated.
pub(crate) fn answer_start(job: &Job) -> usize {
    if job.scales_prompt_logprobs { job.prompt.len().min(job.prompt_logprobs_from as usize) } else { job.prompt.len() }
}

/// The longest that one of the job's sequences can become.
fn final_length(job: &Job) -> usize {
    job.prompt.len() + if job.choices.is_empty() { 0 } else { job.max_tokens as usize }
}

fn check_against_model(job: &Job, model: &WorkerModel) -> Result<(), String> {
    let scored = job.output_logprobs.iter().chain(&job.prompt_logprobs).flat_map(|wanted| &wanted.ids);
    let generated = job.choices.iter().flat_map(|choice| &choice.generated);
    if let Some(id) = job.prompt.iter().chain(generated).chain(scored).find(|&&id| id as usize >= model.vocab_size) {
        return Err(format!("token id {id} is outside the vocabulary of {}", model.vocab_size));
    }
    let length = final_length(job);
    if length > model.max_length {
        return Err(format!("the prompt and max_tokens add up to {length}; the model takes {}", model.max_length));
    }
    let needs_head = !job.choices.is_empty() || job.prompt_logprobs.is_some();
    require(model.has_head || !needs_head, "this checkpoint has no output head, so it only embeds")?;
    let wants_states = job.hidden_states || job.embedding && !job.unnormalized;
    require(!model.classifies || !wants_states, "this checkpoint only classifies")?;
    require(model.has_experts || job.routed_experts_from.is_none(), "this model has no routed experts")?;
    require(model.takes_images || job.media.is_empty(), "this model takes no images")?;
    let is_inside = |image: &Media| image.start as usize + image.length as usize <= job.prompt.len();
    require(job.media.iter().all(is_inside), "an image lies past the prompt")?;
    let holds_grid = |image: &Media| {
        image.grid.is_none_or(|(columns, rows)| (1..=image.length).contains(&columns.saturating_mul(rows)))
    };
    require(job.media.iter().all(holds_grid), "an image's grid does not fit its tokens")?;
    let follows = |pair: &[Media]| pair[0].start + pair[0].length <= pair[1].start;
    require(job.media.windows(2).all(follows), "the images overlap, or are out of order")?;
    let budget_fits = job.thinking_budget.as_ref().is_none_or(|budget| budget.is_well_formed(model.vocab_size));
    require(budget_fits, "the thinking budget names a state or a token that does not exist")?;
    require(job.sampling.is_in_range(), "a sampling value is out of range")
}

fn check_shape(job: &Job, route: &Route, kv_tokens: usize) -> Result<(), String> {
    let mut indexes: Vec<u32> = job.choices.iter().map(|choice| choice.index).collect();
    indexes.sort_unstable();
    require(!job.prompt.is_empty(), "the prompt is empty")?;
    require(indexes.windows(2).all(|pair| pair[0] != pair[1]), "two choices have one index")?;
    let is_unfinished = job.choices.iter().all(|choice| choice.generated.len() < job.max_tokens as usize);
    require(is_unfinished, "a choice has already reached max_tokens")?;

    // A room carries only tokens that all choices share.
    let shared_tokens = job.prompt.len() + if let [only] = &job.choices[..] { only.generated.len() } else { 0 };
    if let Route::Export(room, _) | Route::Import(room, _) = route {
        let fits = (1..shared_tokens).contains(&room.tokens);
        require(fits, "the room must carry at least one token and leave at least one")?;
    }
    let longest = if let Route::Export(room, _) = route { room.tokens } else { final_length(job) };
    if longest > kv_tokens {
        return Err(format!("it needs KV for {longest} tokens, and this worker holds {kv_tokens}"));
    }
    Ok(())
}
