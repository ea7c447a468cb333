//! One pipeline from generated ids to what a client sees: bytes, UTF-8, stop strings, reasoning, tool calls. Each stage
//! decides byte by byte or character by character, so the result cannot depend on where tokens begin and end.

pub(crate) mod calls;
mod channels;
mod delta;
mod marked;
mod marker;
mod names;
mod parser;
mod reasoning;
pub(crate) mod reasoning_format;
mod reasoning_table;
mod response;
mod stop_regexes;
mod stops;

use std::sync::Arc;

use self::calls::ToolParser;
pub use self::calls::{ToolFormat, ToolTypes};
use self::channels::ChannelParser;
pub use self::delta::Delta;
use self::delta::emit;
use self::marked::MarkedParser;
use self::parser::AnswerParser;
use self::reasoning_format::CHANNEL_MARKS;
pub use self::reasoning_format::{Reasoning, ReasoningFormat};
pub use self::reasoning_table::{ReasoningRow, ReasoningTable};
use self::response::RegionParser;
pub use self::response::{ResponseStart, ResponseTemplate};
pub use self::stop_regexes::StopRegexes;
use self::stops::StopMatcher;
pub use self::stops::StopTable;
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
    /// The types of the tools' parameters, for formats that write strings without quotes.
    pub tool_types: ToolTypes,
    /// The checkpoint's own description of its answers, which then takes the place of both formats.
    pub response: Option<ResponseStart>,
}

impl OutputOptions {
    /// Returns the parser, and texts that hold every mark which it looks for.
    fn parser(&self) -> (Box<dyn AnswerParser>, Vec<&'static str>) {
        if let Some(start) = &self.response {
            return (Box::new(RegionParser::new(start, self.tools.map(|_| self.tool_types.clone()))), Vec::new());
        }
        let tools = self.tools.map(|format| ToolParser::new(format, &self.tool_types, self.calls_or_json.clone()));
        let mut marks = self.tools.map(ToolFormat::marks).unwrap_or_default();
        let format = self.reasoning.map(|it| it.format).or(self.tools.and_then(ToolFormat::reasoning));
        if format.is_some_and(ReasoningFormat::has_channels) {
            marks.extend(CHANNEL_MARKS);
            return (Box::new(ChannelParser::new(self.reasoning.is_some(), tools)), marks);
        }
        marks.extend(format.into_iter().flat_map(|format| [format.opener(), format.closer()]));
        (Box::new(MarkedParser::new(self.reasoning, tools)), marks)
    }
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
    parser: Box<dyn AnswerParser>,
    min_tokens: usize,
    tokens: usize,
    reasoning_tokens: usize,
}

impl Output {
    /// `prompt` decides whether the first token keeps its leading space: pass the prompt's ids when the text continues
    /// it, and none for a new chat message.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], options: &OutputOptions) -> Self {
        let (parser, marks) = options.parser();
        let starts_text = prompt.iter().all(|&id| tokenizer.is_special(id));
        Self {
            tokenizer: tokenizer.clone(),
            // Any special token may be part of a response template's patterns.
            keep_special: options.keep_special || options.response.is_some(),
            markers: marks.iter().flat_map(|mark| tokenizer.specials_in(mark)).map(|(.., id)| id).collect(),
            drop_space: tokenizer.drops_first_space() && starts_text && !options.keep_first_space,
            partial: Vec::new(),
            stops: StopMatcher::new(&options.stops, options.keep_stop),
            parser,
            min_tokens: options.min_tokens,
            tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// Appends what `id` releases, which may lengthen the last of `deltas`. Returns the index in `stops` of the stop
    /// that ended the text; later ids are then ignored. Do not push a stop id unless its text is to be shown.
    pub fn push(&mut self, id: u32, deltas: &mut Vec<Delta>) -> Option<usize> {
        if self.stops.matched().is_none() {
            self.tokens += 1;
            let was_reasoning = self.parser.is_reasoning();
            let shown = self.keep_special || !self.tokenizer.is_special(id) || self.markers.contains(&id);
            let text = if shown { self.decode(id) } else { self.name_if_in_stop(id) };
            let text = self.stops.push(text, shown, self.tokens > self.min_tokens);
            self.parser.push(&text, deltas);
            self.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        }
        self.stops.matched()
    }

    /// Tells of the stop id that ends the answer and is not to be shown. It may be part of a closing mark.
    pub fn stop_at(&mut self, id: u32) {
        self.parser.expect_end(&self.tokenizer.token_text(id));
    }

    /// Releases what was held back. Call it however the choice ended.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        let mut text = self.stops.finish();
        if !std::mem::take(&mut self.partial).is_empty() && self.stops.matched().is_none() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
        self.parser.push(&text, deltas);
        self.parser.finish(deltas);
    }

    pub fn tool_calls(&self) -> usize {
        self.parser.calls()
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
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
}
