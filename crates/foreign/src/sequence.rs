//! One choice of a job, as an engine is asked for it. To the engine, what earlier attempts generated is prompt.

use std::collections::BTreeMap;

use baton_protocol::{Finish, ForeignGrammar, Job, JobChoice, WorkerKind};
use serde_json::{Value, json};

/// vLLM takes no more biases than this.
const MAX_BIASES: usize = 1024;

#[derive(Clone, Copy)]
pub struct ForeignSequence<'a> {
    pub job: &'a Job,
    pub choice: &'a JobChoice,
}

impl<'a> ForeignSequence<'a> {
    pub fn tokens(&self) -> Vec<u32> {
        [&*self.job.prompt, &self.choice.generated].concat()
    }

    /// A job that only scores asks for one token too, since vLLM takes no fewer.
    pub fn max_tokens(&self) -> u32 {
        self.job.max_tokens.saturating_sub(self.choice.generated.len() as u32).max(1)
    }

    pub fn min_tokens(&self) -> u32 {
        self.job.min_tokens.saturating_sub(self.choice.generated.len() as u32).min(self.max_tokens())
    }

    pub fn grammar(&self) -> Option<&'a ForeignGrammar> {
        self.job.foreign.as_ref()?.grammar.as_ref()
    }

    /// Each choice is a request of its own, so it needs a seed of its own. The first keeps the caller's.
    pub fn seed(&self) -> Option<u64> {
        let has_seed = self.job.foreign.as_ref().is_some_and(|terms| terms.has_seed);
        let seed = self.job.sampling.seed ^ u64::from(self.choice.index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (has_seed && self.job.sampling.temperature > 0.0).then_some(seed & (u64::MAX >> 1))
    }

    /// Gives the sampling options that both kinds spell alike. All are stated, so that no engine's default applies.
    pub fn sampling(&self) -> Value {
        let params = &*self.job.sampling;
        let mut sampling = json!({
            "temperature": params.temperature,
            "top_k": if params.top_k == 0 { -1 } else { i64::from(params.top_k) },
            "top_p": params.top_p,
            "min_p": params.min_p,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "repetition_penalty": params.repetition_penalty,
            "stop_token_ids": self.job.stop_ids,
        });
        let biases = self.biases();
        if !biases.is_empty() {
            sampling["logit_bias"] = json!(biases);
        }
        sampling
    }

    /// An engine's frequency penalty does not count replayed tokens, so their part of it goes into the biases.
    fn biases(&self) -> BTreeMap<u32, f32> {
        let params = &*self.job.sampling;
        let mut biases = BTreeMap::from_iter(params.logit_bias.iter().copied());
        if params.frequency_penalty != 0.0 {
            for &id in &self.choice.generated {
                *biases.entry(id).or_default() -= params.frequency_penalty;
            }
        }
        biases
    }

    /// Names the option under which an engine would go on wrongly from the replayed tokens.
    pub fn obstacle_to_replay(&self, kind: WorkerKind) -> Option<&'static str> {
        let params = &*self.job.sampling;
        let repeats = params.repetition_penalty != 1.0;
        // The repetition penalty scales a bias, but not the frequency penalty that the bias stands for.
        let loses_counts = || params.frequency_penalty != 0.0 && (repeats || self.biases().len() > MAX_BIASES);
        match () {
            () if self.choice.generated.is_empty() => None,
            () if self.job.grammar.is_some() => Some("a grammar that has begun"),
            () if params.presence_penalty != 0.0 => Some("presence_penalty"),
            // Only vLLM counts the prompt for this penalty.
            () if repeats && kind == WorkerKind::Sglang => Some("repetition_penalty"),
            () => loses_counts().then_some("frequency_penalty"),
        }
    }

    /// Whether the job's own rules end the choice at `id`, which is the `count`th token of this attempt.
    pub fn finish_at(&self, id: u32, count: u32) -> Option<Finish> {
        if count > self.min_tokens() && self.job.stop_ids.contains(&id) {
            return Some(Finish::Stop);
        }
        (count >= self.max_tokens()).then_some(Finish::Length)
    }
}
