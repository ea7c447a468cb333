//! Requests and answers in tokens, over `baton.v1`, where logprobs keep every bit.

use std::time::{Duration, Instant};

use baton_wire::v1::{
    Constraint, FinishReason, GenerateRequest, GenerateResponse, LogprobsOptions, Output, PromptResult, Sampling,
    Timings, TokenLogprobs, Usage, VersionSpan, constraint,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tonic::{Status, Streaming};

use crate::within;

/// Token ids that every test model has. Different seeds share no page.
pub fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..length).map(|_| random.random_range(20..250)).collect()
}

/// A request. It starts out greedy, for exactly 16 tokens, each with its two best logprobs.
#[derive(Clone, Debug)]
pub struct Ask(pub GenerateRequest);

impl Ask {
    pub fn new(token_ids: Vec<u32>) -> Self {
        let sampling =
            Sampling { temperature: Some(0.0), max_tokens: Some(16), ignore_eos: true, ..Default::default() };
        let output = Output { logprobs: Some(LogprobsOptions { top: 2, token_ids: vec![] }), ..Default::default() };
        Self(GenerateRequest { token_ids, sampling: Some(sampling), output: Some(output), ..Default::default() })
    }

    pub fn sampling(mut self, change: impl FnOnce(&mut Sampling)) -> Self {
        change(self.0.sampling.get_or_insert_default());
        self
    }

    pub fn output(mut self, change: impl FnOnce(&mut Output)) -> Self {
        change(self.0.output.get_or_insert_default());
        self
    }

    pub fn tokens(self, count: u32) -> Self {
        self.sampling(|sampling| sampling.max_tokens = Some(count))
    }

    pub fn seeded(self, seed: u64) -> Self {
        self.sampling(|sampling| {
            (sampling.temperature, sampling.top_p, sampling.seed) = (Some(0.9), Some(0.95), Some(seed))
        })
    }

    pub fn penalized(self) -> Self {
        self.sampling(|sampling| {
            sampling.frequency_penalty = Some(0.3);
            sampling.presence_penalty = Some(0.2);
            sampling.repetition_penalty = Some(1.1);
        })
    }

    pub fn choices(self, n: u32) -> Self {
        self.sampling(|sampling| sampling.n = Some(n))
    }

    pub fn until_eos(self) -> Self {
        self.sampling(|sampling| sampling.ignore_eos = false)
    }

    pub fn scoring_prompt(self) -> Self {
        self.output(|output| output.prompt_logprobs = Some(LogprobsOptions::default()))
    }

    pub fn constrained(mut self, kind: constraint::Kind) -> Self {
        self.0.constraint = Some(Constraint { kind: Some(kind), ..Default::default() });
        self.until_eos().output(|output| output.text = true)
    }

    pub fn matching(self, regex: &str) -> Self {
        self.constrained(constraint::Kind::Regex(regex.to_owned()))
    }

    pub fn salted(mut self, salt: &str) -> Self {
        self.0.scheduling.get_or_insert_default().cache_salt = salt.to_owned();
        self
    }

    pub fn priority(mut self, priority: i32) -> Self {
        self.0.scheduling.get_or_insert_default().priority = priority;
        self
    }

    pub fn pinned(mut self, worker_id: &str) -> Self {
        self.0.scheduling.get_or_insert_default().workers.push(worker_id.to_owned());
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub ids: Vec<u32>,
    pub logprobs: Vec<TokenLogprobs>,
    pub routed_experts: Vec<u32>,
    pub text: String,
    pub spans: Vec<VersionSpan>,
    pub finish: FinishReason,
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub choices: Vec<Choice>,
    pub prompt: Option<PromptResult>,
    pub usage: Usage,
    pub timings: Timings,
    /// The model's version, as the latest message named it.
    pub version: String,
}

impl Answer {
    pub fn token_count(&self) -> usize {
        self.choices.iter().map(|choice| choice.ids.len()).sum()
    }

    /// The first difference in anything that must not depend on how a request was served.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        for (index, (ours, theirs)) in self.choices.iter().zip(&expected.choices).enumerate() {
            let at =
                |choice: &Choice, position| (choice.ids.get(position).copied(), choice.logprobs.get(position).cloned());
            let mut positions = 0..ours.ids.len().max(theirs.ids.len());
            if let Some(position) = positions.find(|&position| at(ours, position) != at(theirs, position)) {
                let (ours, theirs) = (at(ours, position), at(theirs, position));
                return Some(format!("choice {index}, token {position}: {ours:?}, expected {theirs:?}"));
            }
        }
        let rest = |answer: &Self| {
            let ends: Vec<_> = answer
                .choices
                .iter()
                .map(|choice| (choice.text.clone(), choice.finish, choice.routed_experts.clone()))
                .collect();
            (ends, answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.prompt.clone())
        };
        (rest(self) != rest(expected)).then(|| format!("{:?}, expected {:?}", rest(self), rest(expected)))
    }

    #[track_caller]
    pub fn assert_same(&self, expected: &Self) {
        assert_eq!(self.difference(expected), None);
    }

    #[track_caller]
    pub fn assert_all_same(answers: &[Self], expected: &[Self]) {
        assert_eq!(answers.len(), expected.len());
        for (index, (answer, expected)) in answers.iter().zip(expected).enumerate() {
            assert_eq!(answer.difference(expected), None, "in request {index}");
        }
    }

    fn add(&mut self, message: GenerateResponse) {
        let index = message.index as usize;
        if self.choices.len() <= index {
            self.choices.resize_with(index + 1, Choice::default);
        }
        let choice = &mut self.choices[index];
        let is_finished = choice.finish != FinishReason::Unspecified;
        assert!(!is_finished || message.token_ids.is_empty(), "choice {index} went on after its end");
        if message.finish_reason() != FinishReason::Unspecified {
            assert!(!is_finished, "choice {index} ended twice");
            choice.finish = message.finish_reason();
        }
        choice.ids.extend(message.token_ids);
        choice.logprobs.extend(message.logprobs);
        choice.routed_experts.extend(message.routed_experts);
        choice.spans.extend(message.weight_versions);
        choice.text.push_str(&message.text);
        self.version = message.weight_version;
        self.prompt = message.prompt.or(self.prompt.take());
        self.usage = message.usage.unwrap_or(self.usage);
        self.timings = message.timings.unwrap_or(self.timings);
    }
}

/// An answer on its way. Dropping it hangs up.
pub struct Stream {
    messages: Streaming<GenerateResponse>,
    pub so_far: Answer,
}

impl Stream {
    pub(crate) fn new(messages: Streaming<GenerateResponse>) -> Self {
        Self { messages, so_far: Answer::default() }
    }

    /// Takes in one message. False at the end.
    pub async fn advance(&mut self) -> Result<bool, Status> {
        let message = within("a token", self.messages.message()).await?;
        Ok(message.map(|message| self.so_far.add(message)).is_some())
    }

    /// Reads until the answer has `count` tokens.
    pub async fn read(&mut self, count: usize) {
        while self.so_far.token_count() < count {
            assert!(self.advance().await.unwrap(), "the answer ended after {} tokens", self.so_far.token_count());
        }
    }

    /// Reads to the end, and gives the longest wait for a message.
    pub async fn longest_gap(&mut self, since: Instant) -> Duration {
        let (mut last, mut longest) = (since, Duration::ZERO);
        while self.advance().await.unwrap() {
            (last, longest) = (Instant::now(), longest.max(last.elapsed()));
        }
        longest
    }

    pub async fn try_finish(mut self) -> Result<Answer, Status> {
        while self.advance().await? {}
        Ok(self.so_far)
    }

    pub async fn finish(self) -> Answer {
        self.try_finish().await.unwrap()
    }
}
