//! One pipeline from generated ids to what a client sees: bytes, UTF-8, stop strings, reasoning, tool calls. Each stage
//! decides byte by byte or character by character, so the result cannot depend on where tokens begin and end.

mod call;
mod delta;
mod format;
mod marker;
mod reasoning;
mod stops;
mod tool_syntax;
mod tools;

use std::sync::Arc;

pub use self::delta::Delta;
use self::delta::emit;
pub use self::format::{Reasoning, ReasoningFormat, ToolFormat};
use self::reasoning::ReasoningParser;
use self::stops::StopMatcher;
pub use self::stops::StopTable;
pub(crate) use self::tool_syntax::{HERMES_CLOSER, MISTRAL_ARGUMENTS};
use self::tools::ToolParser;
use crate::Tokenizer;

#[derive(Debug, Clone, Default)]
pub struct OutputOptions {
    /// Show special tokens (`skip_special_tokens: false`).
    pub keep_special: bool,
    /// Keep the first token's space even where a SentencePiece decoder would drop it, because a grammar counted it or
    /// the answer continues a message.
    pub keep_first_space: bool,
    pub stops: StopTable,
    /// Leave the stop string in the text.
    pub keep_stop: bool,
    /// A stop string that ends within this many tokens is ordinary text.
    pub min_tokens: usize,
    pub reasoning: Option<Reasoning>,
    /// This is set when the request has tools and `tool_choice` is not `none`.
    pub tools: Option<ToolFormat>,
    /// This is set when the text is either calls of these tools or a JSON answer. Nothing inside such an answer is
    /// taken for a call.
    pub calls_or_json: Option<Arc<[String]>>,
}

/// Turns one choice's ids into deltas. An unstreamed answer is these deltas joined.
pub struct Output {
    tokenizer: Tokenizer,
    keep_special: bool,
    /// Special tokens that the parsers need to see.
    markers: Vec<u32>,
    drop_space: bool,
    /// The start of a character whose end has not come.
    partial: Vec<u8>,
    stops: StopMatcher,
    reasoning: Option<ReasoningParser>,
    tools: Option<ToolParser>,
    min_tokens: usize,
    tokens: usize,
    reasoning_tokens: usize,
}

impl Output {
    /// `prompt` decides whether the first token keeps its leading space: pass the prompt's ids when the text continues
    /// it, and none for a new chat message.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], options: &OutputOptions) -> Self {
        let reasoning_markers = options.reasoning.into_iter().flat_map(|r| [r.format.opener(), r.format.closer()]);
        let tool_markers = options.tools.into_iter().flat_map(|format| format.syntax().markers()).copied();
        let starts_text = prompt.iter().all(|&id| tokenizer.is_special(id));
        Self {
            tokenizer: tokenizer.clone(),
            keep_special: options.keep_special,
            markers: reasoning_markers.chain(tool_markers).filter_map(|name| tokenizer.special_id(name)).collect(),
            drop_space: tokenizer.drops_first_space() && starts_text && !options.keep_first_space,
            partial: Vec::new(),
            stops: StopMatcher::new(&options.stops, options.keep_stop),
            reasoning: options.reasoning.map(ReasoningParser::new),
            tools: options.tools.map(|format| ToolParser::new(format, options.calls_or_json.clone())),
            min_tokens: options.min_tokens,
            tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Appends what `id` releases, which may lengthen the last of `deltas`. Returns the index in `stops` of the stop
    /// string that ended the text; later ids are then ignored. Do not push a stop id unless its text is to be shown.
    pub fn push(&mut self, id: u32, deltas: &mut Vec<Delta>) -> Option<usize> {
        if self.stops.matched().is_none() {
            self.tokens += 1;
            let was_reasoning = self.is_reasoning();
            let shown = self.keep_special || !self.tokenizer.is_special(id) || self.markers.contains(&id);
            let text = if shown { self.decode(id) } else { self.name_if_in_stop(id) };
            let text = self.stops.push(text, shown, self.tokens > self.min_tokens);
            self.parse(text, deltas);
            self.reasoning_tokens += usize::from(was_reasoning || self.is_reasoning());
        }
        self.stops.matched()
    }

    /// Releases what was held back. Call it however the choice ended.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        let mut text = self.stops.finish();
        if !std::mem::take(&mut self.partial).is_empty() && self.stops.matched().is_none() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
        self.parse(text, deltas);
        if let Some(mut reasoning) = self.reasoning.take() {
            let content = reasoning.finish(deltas);
            self.parse(content, deltas);
        }
        if let Some(tools) = &mut self.tools {
            tools.finish(deltas);
        }
    }

    pub fn tool_calls(&self) -> usize {
        self.tools.as_ref().map_or(0, ToolParser::calls)
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn is_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(ReasoningParser::is_inside)
    }

    /// A special token that is not shown still counts towards a stop string that names it.
    fn name_if_in_stop(&self, id: u32) -> String {
        let name = self.tokenizer.token_text(id);
        if self.stops.mention(&name) { name.into_owned() } else { String::new() }
    }

    /// The characters that `id` completes.
    fn decode(&mut self, id: u32) -> String {
        let mut bytes = self.tokenizer.token_bytes(id);
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);
        let last = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let ready = self.partial.len() - if unfinished { last.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..ready]).into_owned();
        self.partial.drain(..ready);
        text
    }

    fn parse(&mut self, mut text: String, deltas: &mut Vec<Delta>) {
        if let Some(reasoning) = &mut self.reasoning {
            text = reasoning.push(&text, deltas);
        }
        match &mut self.tools {
            Some(tools) => text.chars().for_each(|c| tools.push(c, deltas)),
            None => emit(deltas, Delta::Content(text)),
        }
    }
}
