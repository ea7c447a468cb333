//! Follows a grammar, token by token.

use std::sync::Arc;

use llguidance::{CancellationHandle, TokenParser};
use parking_lot::Mutex;

use super::refusal::{MAX_GRAMMAR_BYTES, invalid};
use crate::Result;

/// The parser works out all the text that is forced, and keeps a state for each byte. Any literal fits.
const MAX_FORCED_BYTES: usize = MAX_GRAMMAR_BYTES;

/// Follows one choice through a grammar. Its state is a function of the tokens accepted.
///
/// Clones share a lexer, and take turns with it.
#[derive(Clone)]
pub struct Matcher {
    parser: llguidance::Matcher,
    words: usize,
    interrupt: Option<Interrupt>,
}

/// What a grammar allows in one step.
#[derive(Debug, Default)]
pub struct Lookahead {
    /// Tokens that may come next, in order. They are not accepted yet.
    pub draft: Vec<u32>,
    /// The mask before the draft, and the one after each of its tokens.
    pub masks: Vec<Vec<u32>>,
}

/// Stops a family of matchers from another thread, in the middle of a mask and for good. They must run one at a time.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<Mutex<Interruption>>);

#[derive(Default)]
struct Interruption {
    is_raised: bool,
    /// The handle of the matcher that ran last. The library gives each clone a handle of its own.
    running: Option<CancellationHandle>,
}

impl Interrupt {
    pub fn raise(&self) {
        let mut state = self.0.lock();
        state.is_raised = true;
        if let Some(running) = &state.running {
            running.cancel();
        }
    }

    pub fn is_raised(&self) -> bool {
        self.0.lock().is_raised
    }
}

impl Matcher {
    pub(super) fn new(parser: TokenParser, vocab_size: usize) -> Self {
        Self { parser: llguidance::Matcher::new(Ok(parser)), words: vocab_size.div_ceil(32), interrupt: None }
    }

    /// Makes a copy with a lexer of its own. `interrupt` stops that copy and its clones.
    pub fn detach(&self, interrupt: &Interrupt) -> Self {
        let parser = self.parser.deep_clone().into_cancellable();
        Self { parser, words: self.words, interrupt: Some(interrupt.clone()) }
    }

    /// The allowed tokens: bit `id % 32` of word `id / 32` is set if `id` may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        self.next().map(|(_, mask)| mask)
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.heed_interrupt()?;
        let ends = || self.parser.tok_env().is_ok_and(|env| env.tok_trie().eos_tokens().contains(&token));
        if self.is_finished() && ends() { Ok(()) } else { self.parser.consume_token(token).map_err(invalid) }
    }

    /// Drafts up to `most` tokens: those that the grammar forces, and otherwise as many leading `proposed` ones as it
    /// allows.
    pub fn look_ahead(&mut self, proposed: &[u32], most: usize) -> Result<Lookahead> {
        let (mut forced, mask) = self.next()?;
        let is_forcing = forced.is_some();
        let mut found = Lookahead { draft: Vec::new(), masks: vec![mask] };
        let mut ahead: Option<Self> = None;
        // The library tokenizes forced text as a whole, but a mask looks back only one token. Going step by step gives
        // what a replay without forcing would.
        for place in 0..most {
            let mask = &found.masks[place];
            let allowed = |id: &u32| mask.get(*id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1);
            let token = if is_forcing { forced } else { proposed.get(place).copied() };
            let Some(token) = token.filter(allowed) else { break };
            let ahead = ahead.get_or_insert_with(|| self.clone());
            // A failure counts only if the answer really gets there.
            let Ok((then_forced, mask)) = ahead.accept(token).and_then(|()| ahead.next()) else { break };
            forced = then_forced;
            found.draft.push(token);
            found.masks.push(mask);
        }
        Ok(found)
    }

    /// Whether nothing but an end-of-sequence token could follow.
    pub fn is_finished(&self) -> bool {
        self.parser.is_stopped() && !self.parser.is_error()
    }

    /// The token that is forced, if one is, and the mask.
    fn next(&mut self) -> Result<(Option<u32>, Vec<u32>)> {
        self.heed_interrupt()?;
        let forced = if self.parser.is_stopped() { None } else { self.parser.compute_ff_tokens().first().copied() };
        if forced.is_some() && self.parser.compute_ff_bytes().len() > MAX_FORCED_BYTES {
            return Err(invalid(format!("it forces more than {MAX_FORCED_BYTES} bytes in a row")));
        }
        let mut mask = self.parser.compute_mask_or_eos().map_err(invalid)?.as_slice().to_vec();
        mask.resize(self.words, 0);
        // An empty mask would have the sampler take a token outside the grammar.
        if self.is_finished() && mask.iter().all(|&word| word == 0) {
            return Err(invalid(
                "the answer is complete, but this model has no stop id to end it with; \
                 give it an `eos_token_id` with --override-generation-config",
            ));
        }
        Ok((forced, mask))
    }

    fn heed_interrupt(&self) -> Result<()> {
        let Some(mut state) = self.interrupt.as_ref().map(|interrupt| interrupt.0.lock()) else { return Ok(()) };
        state.running = self.parser.cancellation_handle();
        if state.is_raised { Err(invalid("it was interrupted")) } else { Ok(()) }
    }
}
