//! One choice of an answer: its tokens, and the text, reasoning and tool calls that they become.

use baton_protocol::{Logprobs, Token};
use baton_text::{Delta, Output, StopTable, ToolFormat};
use rand::distr::{Alphanumeric, SampleString};

use crate::request::{Parsing, ReasoningText, Sampling};

/// What the choices of a prompt need to know about its stops. The request's other settings are freed.
pub(super) struct Stopping {
    texts: StopTable,
    ids: Vec<u32>,
    is_shown: bool,
}

impl Stopping {
    pub fn new(sampling: &Sampling, texts: StopTable) -> Self {
        let ids = sampling.stop_token_ids.clone().unwrap_or_default();
        Self { texts, ids, is_shown: sampling.include_stop_str_in_output == Some(true) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// One of the model's own stop ids, which also ends a grammar.
    EndOfSequence(u32),
    StopToken(u32),
    StopText(String),
    Length,
    Abort,
}

/// What a choice has produced. A stream clears it after each event, and a whole reply never does, so the two agree.
#[derive(Debug, Default)]
pub struct Produced {
    pub ids: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    pub entropy: Vec<f32>,
    pub hidden_states: Vec<Vec<f32>>,
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
}

#[derive(Debug)]
pub struct ToolCall {
    pub index: usize,
    /// The call's id and its function's name. `None` if an earlier event began it.
    pub head: Option<(String, String)>,
    pub arguments: String,
}

impl Produced {
    /// Keeps the buffers for the next token.
    pub(super) fn clear(&mut self) {
        self.ids.clear();
        self.logprobs.clear();
        self.entropy.clear();
        self.hidden_states.clear();
        self.text.clear();
        self.reasoning.clear();
        self.calls.clear();
    }

    fn absorb(&mut self, delta: Delta, parsing: &Parsing) {
        match delta {
            Delta::Content(text) => self.text += &text,
            Delta::Reasoning(_) if parsing.reasoning_text == ReasoningText::Dropped => {}
            Delta::Reasoning(text) => self.reasoning += &text,
            Delta::ToolCall { index: 1.., .. } | Delta::ToolArguments { index: 1.., .. }
                if !parsing.parallel_tool_calls => {}
            Delta::ToolCall { index, name } => {
                self.calls.push(ToolCall {
                    index,
                    head: Some((call_id(parsing.tools), name)),
                    arguments: String::new(),
                });
            }
            Delta::ToolArguments { index, text } => match self.calls.last_mut() {
                Some(call) if call.index == index => call.arguments += &text,
                _ => self.calls.push(ToolCall { index, head: None, arguments: text }),
            },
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

#[derive(Default)]
pub struct Choice {
    pub produced: Produced,
    /// All its tokens so far, cleared or not.
    pub generated: u32,
    pub finish: Option<Finish>,
    /// Where the next token starts in the choice's text, in characters, for the dialect that reports it.
    pub text_offset: usize,
    /// Whether an event of it has been sent.
    pub announced: bool,
    pub(super) pipeline: Option<Output>,
    parsing: Parsing,
    deltas: Vec<Delta>,
}

impl Choice {
    pub(super) fn new(parsing: Parsing) -> Self {
        Self { parsing, ..Self::default() }
    }

    pub fn has_tool_calls(&self) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.tool_calls() > 0)
    }

    pub fn reasoning_tokens(&self) -> u32 {
        self.pipeline.as_ref().map_or(0, |pipeline| pipeline.reasoning_tokens() as u32)
    }

    /// Whether its text is taken apart into content, reasoning and calls.
    pub fn is_parsed(&self) -> bool {
        self.parsing.tools.is_some() || self.parsing.reasoning.is_some()
    }

    pub(super) fn accept(&mut self, token: Token, stopping: &Stopping) {
        let (id, ends) = (token.id, token.finish);
        self.generated += 1;
        self.produced.ids.push(id);
        self.produced.logprobs.extend(token.logprobs.map(|logprobs| *logprobs));
        self.produced.entropy.extend(token.entropy);
        self.produced.hidden_states.extend(token.hidden_state);

        let shown = ends != Some(baton_protocol::Finish::Stop) || stopping.is_shown;
        let pipeline = self.pipeline.as_mut().filter(|_| shown);
        let stop = pipeline.and_then(|pipeline| pipeline.push(id, &mut self.deltas));
        let stop = stop.and_then(|index| stopping.texts.stops().nth(index));
        match (stop, ends) {
            (Some(stop), _) => self.end(Finish::StopText(stop.to_owned())),
            (None, Some(baton_protocol::Finish::Stop)) if stopping.ids.contains(&id) => self.end(Finish::StopToken(id)),
            (None, Some(baton_protocol::Finish::Stop)) => self.end(Finish::EndOfSequence(id)),
            (None, Some(baton_protocol::Finish::Length)) => self.end(Finish::Length),
            (None, None) => self.absorb_deltas(),
        }
    }

    pub(super) fn end(&mut self, finish: Finish) {
        if let Some(pipeline) = &mut self.pipeline {
            pipeline.finish(&mut self.deltas);
        }
        self.absorb_deltas();
        self.finish = Some(finish);
    }

    fn absorb_deltas(&mut self) {
        for delta in self.deltas.drain(..) {
            self.produced.absorb(delta, &self.parsing);
        }
    }
}
