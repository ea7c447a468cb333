//! Finds the literals and patterns that open and close regions, in text that is still growing.

use std::cmp::Reverse;
use std::ops::Range;

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::primitives::StateID;
use regex_automata::util::start;
use regex_automata::{Anchored, Input, meta};
use serde_json::{Map, Value};

/// A match may be this long. That bounds the text that is held back, and how often a byte is read.
const MAX_MATCH_BYTES: usize = 4 << 10;
const MAX_AUTOMATON_BYTES: usize = 8 << 20;

pub(super) struct Anchor {
    automaton: dense::DFA<Vec<u32>>,
    pub regex: meta::Regex,
}

/// Rewrites what Python's patterns spell in another way. A word boundary counts only ASCII letters, since no automaton
/// can look back over a whole character.
pub(crate) fn from_python(pattern: &str) -> String {
    let (mut source, mut chars) = (String::from("(?s)"), pattern.chars());
    while let Some(c) = chars.next() {
        match (c, if c == '\\' { chars.next() } else { None }) {
            (_, Some('Z')) => source += r"\z",
            (_, Some('b')) => source += r"(?-u:\b)",
            (_, Some(group @ '1'..='9')) => source += &format!(r"\k<{group}>"),
            (_, Some(bracket @ ('<' | '>'))) => source.push(bracket),
            (c, escaped) => source.extend([c].into_iter().chain(escaped)),
        }
    }
    source
}

impl Anchor {
    /// Reads `key`, which has one literal or a list of them, or else the pattern in `key_pattern`.
    pub fn read(settings: &Value, key: &str) -> Result<Option<Self>, String> {
        let pattern_key = format!("{key}_pattern");
        let source = match (&settings[key], &settings[&pattern_key]) {
            (Value::Null, Value::Null) => return Ok(None),
            (Value::Null, Value::String(pattern)) => from_python(pattern),
            (given, Value::Null) => {
                let listed = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
                let literals: Option<Vec<_>> =
                    listed.iter().map(|it| it.as_str().filter(|it| !it.is_empty())).collect();
                let mut literals = literals.filter(|all| !all.is_empty()).ok_or(format!("`{key}` must have text"))?;
                literals.sort_by_key(|literal| Reverse(literal.len()));
                literals.into_iter().map(regex_syntax::escape).collect::<Vec<_>>().join("|")
            }
            _ => return Err(format!("give either `{key}`, or a string as `{pattern_key}`")),
        };
        let unsupported = |reason: &str| format!("`{pattern_key}` cannot be followed in a stream: {reason}");
        regex_syntax::parse(&source)
            .map_err(|error| unsupported(error.to_string().lines().last().unwrap_or_default()))?;
        let limit = Some(MAX_AUTOMATON_BYTES);
        let config =
            dense::Config::new().start_kind(StartKind::Anchored).dfa_size_limit(limit).determinize_size_limit(limit);
        let automaton = dense::Builder::new().configure(config).build(&source);
        Ok(Some(Self {
            automaton: automaton.map_err(|error| unsupported(&error.to_string()))?,
            regex: meta::Regex::new(&source).map_err(|error| unsupported(&error.to_string()))?,
        }))
    }

    /// The named groups of a match.
    pub fn groups(&self, text: &str, span: Range<usize>) -> Map<String, Value> {
        let mut found = self.regex.create_captures();
        self.regex.search_captures(&Input::new(text).span(span).anchored(Anchored::Yes), &mut found);
        let names = found.group_info().all_names().filter_map(|(.., name)| name);
        names.filter_map(|name| Some((name.into(), text.get(found.get_group_by_name(name)?.range())?.into()))).collect()
    }
}

pub(super) struct AnchorMatch {
    pub span: Range<usize>,
    /// The index among the anchors that were watched.
    pub anchor: usize,
}

/// A match that has begun, and may yet succeed or grow.
struct OpenMatch {
    start: usize,
    anchor: usize,
    state: StateID,
}

/// Finds the match that starts first. Of those the longest wins, and then the first of the anchors.
#[derive(Default)]
pub(super) struct AnchorSearch {
    at: usize,
    /// These are in the order of their starts.
    open: Vec<OpenMatch>,
    best: Option<AnchorMatch>,
    /// Where the last empty match was. Another one there would make no progress.
    empty_at: Option<usize>,
}

impl AnchorSearch {
    /// Reads on in `text`, and returns a match once no later text can change it. The next search starts at its end.
    pub fn run(&mut self, anchors: &[&Anchor], text: &str, has_ended: bool) -> Option<AnchorMatch> {
        while self.at < text.len() + usize::from(has_ended) && (self.best.is_none() || !self.open.is_empty()) {
            self.step(anchors, text);
        }
        let found = self.best.take_if(|_| self.open.is_empty())?;
        self.at = found.span.end;
        self.empty_at = found.span.is_empty().then_some(self.at);
        Some(found)
    }

    /// The text before this is part of no match.
    pub fn held_from(&self) -> usize {
        let starts =
            self.open.first().map(|open| open.start).into_iter().chain(self.best.as_ref().map(|it| it.span.start));
        starts.min().unwrap_or(self.at)
    }

    fn step(&mut self, anchors: &[&Anchor], text: &str) {
        let (at, byte) = (self.at, text.as_bytes().get(self.at));
        if self.best.is_none() && text.is_char_boundary(at) {
            let before = at.checked_sub(1).map(|before| text.as_bytes()[before]);
            let config = start::Config::new().anchored(Anchored::Yes).look_behind(before);
            let begun = anchors.iter().enumerate().filter_map(|(anchor, Anchor { automaton, .. })| {
                Some(OpenMatch { start: at, anchor, state: automaton.start_state(&config).ok()? })
            });
            self.open.extend(begun);
        }
        let rank = |found: &AnchorMatch| (found.span.start, Reverse(found.span.end), found.anchor);
        let mut reached = Vec::new();
        self.open.retain_mut(|open| {
            let automaton = &anchors[open.anchor].automaton;
            open.state = byte
                .map_or_else(|| automaton.next_eoi_state(open.state), |&byte| automaton.next_state(open.state, byte));
            // An automaton reports a match one byte after its end.
            let found = AnchorMatch { span: open.start..at, anchor: open.anchor };
            if automaton.is_match_state(open.state)
                && !(found.span.is_empty() && self.empty_at == Some(at))
                && self.best.as_ref().is_none_or(|best| rank(&found) < rank(best))
            {
                self.best = Some(found);
            }
            // Of two in the same state, the later one can never win.
            let is_alive = byte.is_some()
                && !automaton.is_dead_state(open.state)
                && at - open.start < MAX_MATCH_BYTES
                && self.best.as_ref().is_none_or(|best| open.start <= best.span.start)
                && !reached.contains(&(open.anchor, open.state));
            if is_alive {
                reached.push((open.anchor, open.state));
            }
            is_alive
        });
        self.at += 1;
    }
}
