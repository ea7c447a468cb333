//! Finds stop regexes in text that arrives a character at a time, with a bounded amount of work for each.
//!
//! The library's searches need the whole text and do not say where an unfinished match began, so this walks its
//! automaton itself.

use std::sync::Arc;

use regex_automata::nfa::thompson::{self, NFA, State, WhichCaptures};
use regex_automata::util::look::Look;
use regex_automata::util::primitives::StateID;
use regex_syntax::hir::{Hir, HirKind};

use super::response::from_python;

/// Of a longer match, only this many bytes at its end are held back and cut off.
const MAX_HELD_BYTES: usize = 1024;
/// The most parts that the patterns may have with their repetitions written out. It bounds the work for a character.
const MAX_PARTS: usize = 2048;
const MAX_AUTOMATON_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub struct StopRegexes {
    patterns: Vec<String>,
    automaton: NFA,
    parts: usize,
}

impl StopRegexes {
    /// Compiles patterns in Python's spelling. The error says what is wrong with them.
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        let parse = |(index, pattern): (usize, &String)| {
            let source = from_python(&format!("(?-s){pattern}")).replace(r"(?-u:\b)", r"\b");
            let parsed = regex_syntax::parse(&source).map_err(|error| {
                let error = error.to_string();
                format!("pattern {index}: {}", error.lines().last().unwrap_or_default().trim_start_matches("error: "))
            })?;
            if parsed.properties().minimum_len() == Some(0) {
                return Err(format!("pattern {index} matches the empty text, so it would stop every answer at once"));
            }
            Ok(parsed)
        };
        let parsed = patterns.iter().enumerate().map(parse).collect::<Result<Vec<_>, String>>()?;
        let parts = parsed.iter().map(count_parts).fold(0, usize::saturating_add);
        if parts > MAX_PARTS {
            return Err(format!("with their repetitions written out, the patterns have more than {MAX_PARTS} parts"));
        }
        let config =
            thompson::Config::new().which_captures(WhichCaptures::None).nfa_size_limit(Some(MAX_AUTOMATON_BYTES));
        let automaton = thompson::Compiler::new().configure(config).build_many_from_hir(&parsed);
        let automaton = automaton.map_err(|error| format!("the patterns are too large: {error}"))?;
        Ok(Self { patterns: patterns.to_vec(), automaton, parts })
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }

    pub fn bytes(&self) -> usize {
        self.automaton.memory_usage() + self.patterns.iter().map(String::len).sum::<usize>()
    }

    /// The most that one choice holds in order to search for them.
    pub(super) fn bytes_for_each_choice(&self) -> usize {
        let lists = 6 * self.parts * size_of::<PartialMatch>();
        self.automaton.states().len() / 8 + lists + 2 * MAX_HELD_BYTES * size_of::<(char, bool)>()
    }
}

fn count_parts(part: &Hir) -> usize {
    let inner = part.kind().subs().iter().map(count_parts).fold(1, usize::saturating_add);
    match part.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Repetition(repeated) => inner.saturating_mul(repeated.max.unwrap_or(repeated.min).max(1) as usize),
        _ => inner,
    }
}

/// A match that has begun, or has been completed.
#[derive(Clone, Copy)]
struct PartialMatch {
    state: StateID,
    bytes: usize,
}

pub(super) struct RegexMatch {
    pub pattern: usize,
    /// How many of the text's last bytes it covers.
    pub bytes: usize,
}

/// One choice's search.
pub(super) struct RegexSearch {
    regexes: Arc<StopRegexes>,
    /// The matches that the last byte has continued, longest first.
    open: Vec<PartialMatch>,
    /// The same, moved on to the states that read a byte.
    ready: Vec<PartialMatch>,
    /// One bit for each state that `ready` has been through.
    seen: Vec<u64>,
    pending: Vec<StateID>,
    last: Option<char>,
}

impl RegexSearch {
    pub fn new(regexes: Arc<StopRegexes>) -> Self {
        let seen = vec![0; regexes.automaton.states().len().div_ceil(64)];
        Self { regexes, open: Vec::new(), ready: Vec::new(), seen, pending: Vec::new(), last: None }
    }

    /// How many of the text's last bytes could be the start of a match.
    pub fn open_bytes(&self) -> usize {
        self.open.first().map_or(0, |longest| longest.bytes.min(MAX_HELD_BYTES))
    }

    /// Reads `c`. Gives the longest match that ended before it, which may have needed it for a boundary such as `\b`,
    /// and the longest that ends with it whatever follows.
    pub fn push(&mut self, c: char) -> [Option<RegexMatch>; 2] {
        let mut pair = [0; 8];
        let at = self.last.replace(c).map_or(0, |last| last.encode_utf8(&mut pair).len());
        let end = at + c.encode_utf8(&mut pair[at..]).len();
        let automaton = self.regexes.automaton.clone();
        let holds = |look, at| automaton.look_matcher().matches(look, &pair[..end], at);

        self.open.push(PartialMatch { state: automaton.start_anchored(), bytes: 0 });
        let before = self.spread(|look| holds(look, at));
        for (index, &byte) in pair[at..end].iter().enumerate() {
            if index > 0 {
                self.spread(|_| false);
            }
            self.open.clear();
            self.open.extend(self.ready.iter().filter_map(|partial| {
                let state = match automaton.state(partial.state) {
                    State::ByteRange { trans } => trans.matches_byte(byte).then_some(trans.next),
                    State::Sparse(transitions) => transitions.matches_byte(byte),
                    State::Dense(transitions) => transitions.matches_byte(byte),
                    _ => None,
                };
                Some(PartialMatch { state: state?, bytes: partial.bytes + 1 })
            }));
        }
        // The text so far is all that there is, so `$` holds after every character.
        let with = self.spread(|look| look == Look::End || look == Look::StartLF && holds(look, end));
        [before, with]
    }

    /// Fills `ready` from `open`, and gives the longest match that is complete.
    fn spread(&mut self, holds: impl Fn(Look) -> bool) -> Option<RegexMatch> {
        self.ready.clear();
        if self.open.is_empty() {
            return None;
        }
        self.seen.fill(0);
        let mut found = None;
        for &PartialMatch { state, bytes } in &self.open {
            self.pending.push(state);
            while let Some(state) = self.pending.pop() {
                let (word, bit) = (&mut self.seen[state.as_usize() / 64], 1 << (state.as_usize() % 64));
                if *word & bit != 0 {
                    continue;
                }
                *word |= bit;
                match self.regexes.automaton.state(state) {
                    State::Union { alternates } => self.pending.extend(alternates.iter().rev()),
                    State::BinaryUnion { alt1, alt2 } => self.pending.extend([alt2, alt1]),
                    State::Capture { next, .. } => self.pending.push(*next),
                    State::Look { look, next } => self.pending.extend(holds(*look).then_some(*next)),
                    State::Match { pattern_id } => {
                        let (pattern, bytes) = (pattern_id.as_usize(), bytes.min(MAX_HELD_BYTES));
                        found.get_or_insert(RegexMatch { pattern, bytes });
                    }
                    _ => self.ready.push(PartialMatch { state, bytes }),
                }
            }
        }
        found
    }
}
