//! From what constrains each answer to a compiled grammar.

use std::sync::Arc;

use baton_text::{Constraint, GrammarSpec, SLOW_TOKEN, TriedGrammar};

use super::encode::Encoded;
use super::preparation::Preparation;
use super::prepare::Preparer;
use super::{Grammar, Item, Settings, limits};
use crate::front::{ApiError, require};
use crate::sandbox::{Question, Task};

/// The grammar that an answer follows. Cheap to clone.
#[derive(Clone)]
pub(super) struct Enforced {
    source: Source,
    tried: Arc<TriedGrammar>,
}

#[derive(Clone)]
enum Source {
    /// The grammar in these settings.
    Given(Arc<Settings>),
    /// Made of a conversation's tools.
    Calls(Arc<Grammar>),
}

impl Source {
    fn grammar(&self) -> Option<&Grammar> {
        match self {
            Self::Given(settings) => settings.grammar.as_ref(),
            Self::Calls(grammar) => Some(grammar),
        }
    }
}

impl Enforced {
    pub fn constraint(&self) -> Option<&Constraint> {
        self.source.grammar().map(|grammar| &grammar.spec.constraint)
    }

    /// What workers get for an answer of up to `max_tokens`.
    pub fn compiled(&self, max_tokens: u32) -> Result<String, ApiError> {
        if let Some((most, grammar)) = self.tried.slow_after.zip(self.source.grammar()) {
            require!(
                max_tokens <= most,
                grammar.field,
                "after {most} tokens, following this grammar takes more than {SLOW_TOKEN:?} of processor time for \
                 each; make it smaller or less ambiguous, or ask for no more tokens than that"
            );
        }
        Ok(self.tried.compiled.clone())
    }
}

impl Preparation<'_> {
    /// Gives each prompt that is constrained its grammar. Returns the bytes that these add up to.
    pub(super) async fn compile_all(self, batch: &mut [(Item, Encoded)]) -> Result<usize, ApiError> {
        let (mut previous, mut bytes) = (None::<(&Arc<Settings>, Option<Enforced>)>, 0);
        for (Item { settings, .. }, encoded) in batch {
            encoded.grammar = match previous.take() {
                _ if settings.grammar.is_none() && encoded.calling.is_none() => continue,
                Some((same, grammar)) if Arc::ptr_eq(same, settings) && encoded.parsing.is_none() => grammar,
                _ => Box::pin(self.compile(settings.clone(), encoded)).await?,
            };
            bytes += encoded.grammar.as_ref().map_or(0, |grammar| grammar.tried.compiled.len());
            require_copies_fit(bytes)?;
            previous = Some((settings, encoded.grammar.clone()));
        }
        Ok(bytes)
    }

    async fn compile(self, settings: Arc<Settings>, encoded: &mut Encoded) -> Result<Option<Enforced>, ApiError> {
        let (calling, parsing) = (encoded.calling.take(), encoded.parsing.unwrap_or_default());
        let write = move |preparer: Preparer| {
            let given = settings.grammar.as_ref();
            let calls = calling.zip(parsing.tools).and_then(|(calling, format)| calling.grammar(format, given));
            let source = calls.map_or(Source::Given(settings), |calls| Source::Calls(Arc::new(calls)));
            let Some(Grammar { field, spec }) = source.grammar() else { return Ok(None) };
            preparer.front.tokenizer_for(field, preparer.text)?;
            let spec = GrammarSpec { reasoning: parsing.reasoning, ..spec.clone() };
            let question = Question::new(&Task::Compile { model: preparer.text.id, spec }, None);
            Ok(Some((*field, (question.digest(), question), source)))
        };
        let Some((field, question, source)) = self.run(self.bytes, write).await? else { return Ok(None) };
        Ok(Some(Enforced { source, tried: self.ask_once(&self.front.memos.grammars, field, question).await? }))
    }
}

/// Each prompt of a batch gets its own copy of the grammar, the stops and the biases.
pub(super) fn require_copies_fit(bytes: usize) -> Result<(), ApiError> {
    let limit = limits::COPIED_BYTES >> 20;
    require!(
        bytes <= limits::COPIED_BYTES,
        "prompt",
        "too many prompts for constraints this large: their copies pass {limit} MiB"
    );
    Ok(())
}
