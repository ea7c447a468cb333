//! One choice of an answer: its tokens, and the text, reasoning and tool calls that they become, in order.

use std::borrow::Cow;
use std::sync::Arc;

use baton_protocol::{Finish, Logprobs, Token};
use baton_text::{Delta, Output, OutputOptions, Tokenizer, ToolFormat};
use rand::distr::{Alphanumeric, SampleString};
use schemars::JsonSchema;
use serde::Serialize;

use super::format::Parsing;
use crate::conversation::ReasoningText;
use crate::sampling::SamplingOptions;

/// What the choices of a prompt need of its settings. The rest of the settings is freed.
pub(super) struct ChoiceRules {
    /// `None` if no text is made.
    text: Option<OutputOptions>,
    continued_token: Option<u32>,
    /// The request's own stop ids, without the model's.
    stop_ids: Vec<u32>,
}

impl ChoiceRules {
    pub fn new(sampling: &SamplingOptions, text: Option<OutputOptions>, continued_token: Option<u32>) -> Self {
        Self { text, continued_token, stop_ids: sampling.stop_token_ids.clone().unwrap_or_default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishCause {
    /// One of the model's own stop ids was sampled, which is also how a grammar ends.
    EndOfSequence(u32),
    StopToken(u32),
    StopText(String),
    Length,
    Abort,
}

/// The tokens from `start` up to but not including `end` come from this version of the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct VersionSpan {
    pub version: Arc<str>,
    pub start: u32,
    pub end: u32,
}

/// What a choice has produced. An incremental stream clears it after each event and a whole reply never does, so the
/// two always agree.
#[derive(Debug, Default)]
pub struct ChoiceOutput {
    pub ids: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    pub entropy: Vec<f32>,
    pub hidden_states: Vec<Vec<f32>>,
    /// Text, reasoning and tool calls, in the order in which the model wrote them. Neighbours of one kind are joined.
    pub deltas: Vec<Delta>,
}

impl ChoiceOutput {
    /// Joins the text outside reasoning and calls, for dialects that do not show its order among them.
    pub fn text(&self) -> Cow<'_, str> {
        self.join(|delta| if let Delta::Content(text) = delta { Some(text) } else { None })
    }

    pub fn reasoning(&self) -> Cow<'_, str> {
        self.join(|delta| if let Delta::Reasoning(text) = delta { Some(text) } else { None })
    }

    /// Copies nothing if there is only one piece, which is the usual case.
    fn join(&self, pick: impl Fn(&Delta) -> Option<&String>) -> Cow<'_, str> {
        let mut joined = Cow::Borrowed("");
        for piece in self.deltas.iter().filter_map(pick) {
            joined += piece.as_str();
        }
        joined
    }

    fn append(&mut self, delta: Delta) {
        match (self.deltas.last_mut(), delta) {
            (Some(Delta::Content(last)), Delta::Content(text))
            | (Some(Delta::Reasoning(last)), Delta::Reasoning(text))
            | (Some(Delta::ToolArguments { text: last, .. }), Delta::ToolArguments { text, .. }) => {
                last.push_str(&text)
            }
            (_, delta) => self.deltas.push(delta),
        }
    }

    /// Keeps the buffers for the next token.
    pub(super) fn clear(&mut self) {
        self.ids.clear();
        self.logprobs.clear();
        self.entropy.clear();
        self.hidden_states.clear();
        self.deltas.clear();
    }
}

#[derive(Default)]
pub struct AnswerChoice {
    pub produced: ChoiceOutput,
    /// Counts all its tokens so far, including those that were cleared from `produced`.
    pub generated: u32,
    /// These cover all of its `generated` tokens. Only a trainer's update gives a choice more than one.
    pub spans: Vec<VersionSpan>,
    pub finish: Option<FinishCause>,
    /// Those of each position that a token was sampled from. A stream keeps them for the event that ends the choice.
    pub routed_experts: Vec<u16>,
    /// Whether a stream has sent an event of this choice.
    pub announced: bool,
    /// The id of each tool call so far, by the `index` of its deltas.
    pub call_ids: Vec<String>,
    /// Made at the first token, so that a request with thousands of choices does not build them all at once.
    pipeline: Option<Output>,
    /// What the pipeline has made of the latest token. It is kept between tokens only for its buffer.
    new_deltas: Vec<Delta>,
    parsing: Parsing,
}

impl AnswerChoice {
    pub(super) fn new(parsing: Parsing) -> Self {
        Self { parsing, ..Self::default() }
    }

    pub fn has_tool_calls(&self) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.tool_calls() > 0)
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.pipeline.as_ref().map_or(0, |pipeline| pipeline.reasoning_tokens() as u32)
    }

    /// Tells whether its text is taken apart into content, reasoning and calls.
    pub fn is_parsed(&self) -> bool {
        self.parsing.tools.is_some() || self.parsing.reasoning.is_some() || self.parsing.has_response_template
    }

    /// Counts the next token under `version`.
    pub(super) fn extend_spans(&mut self, version: &Arc<str>) {
        let (start, end) = (self.generated, self.generated + 1);
        match self.spans.last_mut() {
            Some(last) if last.version == *version => last.end = end,
            _ => self.spans.push(VersionSpan { version: version.clone(), start, end }),
        }
    }

    pub(super) fn accept(&mut self, token: Token, rules: &ChoiceRules, tokenizer: Option<&Tokenizer>) {
        let Token { id, finish, logprobs, entropy, hidden_state, routed_experts, .. } = token;
        self.generated += 1;
        self.produced.ids.push(id);
        self.produced.logprobs.extend(logprobs.map(|logprobs| *logprobs));
        self.produced.entropy.extend(entropy);
        self.produced.hidden_states.extend(hidden_state);
        self.routed_experts.extend(routed_experts);

        let mut stop_text = None;
        if let (Some(options), Some(tokenizer)) = (&rules.text, tokenizer)
            && (finish != Some(Finish::Stop) || options.keep_stop)
        {
            let new_pipeline = || Output::new(tokenizer, rules.continued_token.as_slice(), options);
            let stop = self.pipeline.get_or_insert_with(new_pipeline).push(id, &mut self.new_deltas);
            stop_text = stop.and_then(|index| options.stops.stops().nth(index));
            self.keep_new_deltas();
        } else if let Some(pipeline) = &mut self.pipeline {
            pipeline.stop_at(id);
        }
        match (stop_text, finish) {
            (Some(text), _) => self.end(FinishCause::StopText(text.to_owned())),
            (None, Some(Finish::Stop)) if rules.stop_ids.contains(&id) => self.end(FinishCause::StopToken(id)),
            (None, Some(Finish::Stop)) => self.end(FinishCause::EndOfSequence(id)),
            (None, Some(Finish::Length)) => self.end(FinishCause::Length),
            (None, None) => {}
        }
    }

    pub(super) fn end(&mut self, finish: FinishCause) {
        if let Some(pipeline) = &mut self.pipeline {
            pipeline.finish(&mut self.new_deltas);
            self.keep_new_deltas();
        }
        self.finish = Some(finish);
    }

    /// Moves the pipeline's new deltas to `produced`. It drops what the request does not want, and gives each call an
    /// id.
    fn keep_new_deltas(&mut self) {
        for delta in self.new_deltas.drain(..) {
            match delta {
                Delta::Reasoning(_) if self.parsing.reasoning_text == ReasoningText::Dropped => continue,
                Delta::Reasoning(text) if self.parsing.reasoning_text == ReasoningText::InContent => {
                    self.produced.append(Delta::Content(text));
                    continue;
                }
                Delta::ToolCall { index: 1.., .. } | Delta::ToolArguments { index: 1.., .. }
                    if !self.parsing.parallel_tool_calls =>
                {
                    continue;
                }
                Delta::ToolCall { .. } => self.call_ids.push(call_id(self.parsing.tools)),
                _ => {}
            }
            self.produced.append(delta);
        }
    }
}

fn call_id(format: Option<ToolFormat>) -> String {
    match format {
        // Mistral's templates refuse any other form when the call comes back in a later turn.
        Some(ToolFormat::Mistral) => Alphanumeric.sample_string(&mut rand::rng(), 9),
        _ => format!("call_{:016x}", rand::random::<u64>()),
    }
}
