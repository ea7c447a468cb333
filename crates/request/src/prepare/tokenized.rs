//! The one form that a prompt has between its request and its job. Each step of preparation fills in some of it.

use std::sync::Arc;

use baton_protocol::{Media, ThinkingBudget};
use baton_text::{Constraint, ResponseStart, SLOW_TOKEN, StopRegexes, ToolTypes, TriedGrammar};

use super::tools::AllowedCalls;
use crate::answer::Parsing;
use crate::error::ApiError;
use crate::request::{GenerationSettings, RequestItem, RequestedGrammar};
use crate::require;

#[derive(Default)]
pub struct TokenizedPrompt {
    /// The item that this came from. Its `prompt` has been taken, and its media include a conversation's.
    pub item: RequestItem,
    pub place: BatchPlace,
    /// The prompt as it was sent or rendered, unless it came as ids.
    pub text: Option<String>,
    /// Of a pair, `text` is the query and then the document, which starts at this byte.
    pub document_start: Option<usize>,
    /// The position from which a pair's tokens have type 1.
    pub second_segment: Option<u32>,
    /// Each image, clip of audio and tile of a video is still a single token here.
    pub ids: Vec<u32>,
    /// The width and height of each image.
    pub image_sizes: Vec<(u32, u32)>,
    /// The tiles of all its videos, in order.
    pub tiles: Vec<VideoTile>,
    /// `None` unless the prompt is a conversation.
    pub parsing: Option<Parsing>,
    /// The tools that the answer may call, until they are compiled into `grammar`.
    pub calls: Option<AllowedCalls>,
    pub tool_types: ToolTypes,
    /// This is set if the model's response template is to parse the answer.
    pub response: Option<ResponseStart>,
    pub grammar: Option<CheckedGrammar>,
    /// The tokens of each spelling of each bad word.
    pub bad_words: Arc<[Vec<u32>]>,
    pub stop_regexes: Option<Arc<StopRegexes>>,
    pub thinking_budget: Option<ThinkingBudget>,
}

pub struct VideoTile {
    /// It has its length already, and gets its start when the prompt is expanded.
    pub media: Media,
    pub placeholder: u32,
    /// This many images come before it, which tells the two apart where they have one placeholder.
    pub images_before: usize,
}

/// Where a prompt stands in the request as it was sent, for its errors.
#[derive(Clone, Copy, Default)]
pub struct BatchPlace {
    pub index: usize,
    pub count: usize,
    /// It is the query of the pair at `index`, embedded by itself.
    pub is_query: bool,
}

impl BatchPlace {
    pub fn blame(self, error: ApiError) -> ApiError {
        if self.is_query { error.at("query") } else { error.in_batch(self.index, self.count) }
    }
}

/// The grammar that an answer follows, which the sandbox has compiled and tried out. It is cheap to clone.
#[derive(Clone)]
pub struct CheckedGrammar {
    pub origin: GrammarOrigin,
    pub tried: Arc<TriedGrammar>,
}

#[derive(Clone)]
pub enum GrammarOrigin {
    /// The request gave the grammar in these settings.
    Given(Arc<GenerationSettings>),
    /// The grammar was made from a conversation's tools.
    Calls(Arc<RequestedGrammar>),
}

impl GrammarOrigin {
    pub fn grammar(&self) -> Option<&RequestedGrammar> {
        match self {
            Self::Given(settings) => settings.grammar.as_ref(),
            Self::Calls(grammar) => Some(grammar),
        }
    }
}

impl CheckedGrammar {
    pub fn constraint(&self) -> Option<&Constraint> {
        self.origin.grammar().map(|grammar| &grammar.spec.constraint)
    }

    /// Gives the grammar as workers take it, unless it would become too slow within `max_tokens`.
    pub fn for_job(&self, max_tokens: u32) -> Result<Arc<str>, ApiError> {
        if let (Some(most), Some(grammar)) = (self.tried.slow_after, self.origin.grammar()) {
            require!(
                max_tokens <= most,
                grammar.field,
                "after {most} tokens, following this grammar takes more than {SLOW_TOKEN:?} of processor time for \
                 each; make it smaller or less ambiguous, or ask for no more tokens than that"
            );
        }
        Ok(self.tried.compiled.as_str().into())
    }
}
