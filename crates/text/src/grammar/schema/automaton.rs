//! Writes a language as a plain regex. A schema's patterns can express neither intersection nor complement, so those
//! go by way of an automaton, whose states are then removed one by one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};

/// The effort allowed for deciding whether a language is empty, which is a few milliseconds.
pub const FUEL: u64 = 50_000;

const MAX_STATES: usize = 2_000;
const MAX_COST: u64 = 1_000_000;
const MAX_REGEX_BYTES: usize = 48 << 10;
const FIRST_SURROGATE: u32 = 0xD800;
const AFTER_SURROGATES: u32 = 0xE000;

/// Returns `None` if the regex would be too large.
pub fn to_regex(language: &RegexAst, work: &mut usize) -> Option<String> {
    let mut join = |parts: &[RegexAst], separator| {
        Some(parts.iter().map(|part| to_regex(part, work)).collect::<Option<Vec<_>>>()?.join(separator))
    };
    match language {
        RegexAst::EmptyString => Some(String::new()),
        RegexAst::Regex(source) => Some(source.clone()),
        RegexAst::Concat(parts) => join(parts, ""),
        RegexAst::Or(options) => Some(format!("(?:{})", join(options, "|")?)),
        _ => Automaton::new(language, work)?.into_regex(),
    }
}

/// Collects the characters at which some class of the language starts or stops.
fn find_edges(language: &RegexAst, edges: &mut BTreeSet<u32>) -> Option<()> {
    fn visit(hir: &Hir, edges: &mut BTreeSet<u32>) {
        let mut add = |first: u32, last: u32| edges.extend([first, last + 1]);
        match hir.kind() {
            HirKind::Literal(text) => String::from_utf8_lossy(&text.0).chars().for_each(|c| add(c.into(), c.into())),
            HirKind::Class(Class::Unicode(class)) => {
                class.iter().for_each(|it| add(it.start().into(), it.end().into()))
            }
            HirKind::Class(Class::Bytes(class)) => class.iter().for_each(|it| add(it.start().into(), it.end().into())),
            other => other.subs().iter().for_each(|part| visit(part, edges)),
        }
    }
    if let RegexAst::Regex(source) | RegexAst::SearchRegex(source) = language {
        visit(&regex_syntax::parse(source).ok()?, edges);
    }
    language.get_args().iter().try_for_each(|part| find_edges(part, edges))
}

/// An automaton whose edges are regexes, written so that any two can be joined without brackets.
#[derive(Default)]
struct Automaton {
    targets: Vec<BTreeMap<usize, String>>,
    sources: Vec<BTreeSet<usize>>,
}

const START: usize = 0;
const END: usize = 1;

impl Automaton {
    fn new(language: &RegexAst, work: &mut usize) -> Option<Self> {
        let mut edges = BTreeSet::from([0, FIRST_SURROGATE, AFTER_SURROGATES, u32::from(char::MAX) + 1]);
        find_edges(language, &mut edges)?;
        // The language cannot tell the characters of one run apart.
        let runs: Vec<(char, char)> = (edges.iter().zip(edges.iter().skip(1)))
            .filter_map(|(&first, &after)| char::from_u32(first).zip(char::from_u32(after - 1)))
            .collect();
        let mut regex = compile(&RegexAst::And(vec![any_text(), language.clone()]))?;
        let mut states = vec![regex.initial_state()];
        let mut numbers = HashMap::from([(states[0], 2)]);
        let mut automaton = Self::default();
        automaton.connect(START, 2, String::new());
        let mut done = 0;
        while let Some(&state) = states.get(done).filter(|state| !state.is_dead()) {
            let (number, cost) = (done + 2, regex.cost());
            let mut classes = BTreeMap::<usize, Vec<(char, char)>>::new();
            for &(first, last) in &runs {
                let next = regex.transition_bytes(state, first.encode_utf8(&mut [0; 4]).as_bytes());
                if !next.is_dead() {
                    let target = *numbers.entry(next).or_insert_with(|| {
                        states.push(next);
                        states.len() + 1
                    });
                    classes.entry(target).or_default().push((first, last));
                }
            }
            for (target, runs) in classes {
                automaton.connect(number, target, class(&runs));
            }
            if regex.is_accepting(state) {
                automaton.connect(number, END, String::new());
            }
            done += 1;
            *work += usize::from(done % 8 == 0) + (regex.cost() - cost) as usize / 1_000;
            if states.len() > MAX_STATES || regex.cost() > MAX_COST {
                return None;
            }
        }
        Some(automaton)
    }

    fn connect(&mut self, from: usize, to: usize, regex: String) {
        let states = self.targets.len().max(from.max(to) + 1);
        self.targets.resize_with(states, BTreeMap::new);
        self.sources.resize_with(states, BTreeSet::new);
        self.sources[to].insert(from);
        let old = self.targets[from].remove(&to);
        self.targets[from].insert(to, old.map_or_else(|| regex.clone(), |old| format!("(?:{old}|{regex})")));
    }

    fn into_regex(mut self) -> Option<String> {
        let mut left: BTreeSet<usize> = (2..self.targets.len()).collect();
        let mut written = 0;
        // Taking first the state whose removal adds the least text keeps the result short.
        while let Some(&state) = left.iter().rev().min_by_key(|&&state| self.growth(state)) {
            left.remove(&state);
            let repeated = self.targets[state].remove(&state).map(|it| format!("(?:{it})*")).unwrap_or_default();
            let (sources, targets) =
                (std::mem::take(&mut self.sources[state]), std::mem::take(&mut self.targets[state]));
            for &to in targets.keys() {
                self.sources[to].remove(&state);
            }
            for from in sources.into_iter().filter(|&from| from != state) {
                let entry = self.targets[from].remove(&state)?;
                for (&to, exit) in &targets {
                    self.connect(from, to, format!("{entry}{repeated}{exit}"));
                    let bytes = self.targets[from][&to].len();
                    written += bytes;
                    if bytes > MAX_REGEX_BYTES || written > 64 * MAX_REGEX_BYTES {
                        return None;
                    }
                }
            }
        }
        Some(self.targets[START].remove(&END).unwrap_or_else(|| "[a&&b]".into()))
    }

    fn growth(&self, state: usize) -> usize {
        let entries = self.sources[state].iter().filter(|&&from| from != state);
        let exits = self.targets[state].iter().filter(|(to, _)| **to != state);
        let (entry_count, exit_count) = (entries.clone().count(), exits.clone().count());
        let entry_bytes: usize = entries.map(|&from| self.targets[from][&state].len()).sum();
        let exit_bytes: usize = exits.map(|(_, regex)| regex.len()).sum();
        let loop_bytes = self.targets[state].get(&state).map_or(0, String::len);
        entry_bytes * exit_count.saturating_sub(1)
            + exit_bytes * entry_count.saturating_sub(1)
            + loop_bytes * (entry_count * exit_count).saturating_sub(1)
    }
}

/// The class of these runs of characters, or the negation of the others if that is shorter.
fn class(runs: &[(char, char)]) -> String {
    use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
    let spell = |class: &ClassUnicode| {
        let mut text = String::new();
        for range in class.iter() {
            let ends = if range.start() == range.end() { &[range.start()][..] } else { &[range.start(), range.end()] };
            for (index, &c) in ends.iter().enumerate() {
                text += if index > 0 { "-" } else { "" };
                _ = if c.is_ascii_alphanumeric() { write!(text, "{c}") } else { write!(text, r"\x{{{:x}}}", c as u32) };
            }
        }
        text
    };
    let mut ranges: Vec<_> = runs.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)).collect();
    // The library joins ranges across the surrogates only if one spans them.
    if runs.windows(2).any(|pair| (pair[0].1, pair[1].0) == ('\u{D7FF}', '\u{E000}')) {
        ranges.push(ClassUnicodeRange::new('\u{D7FF}', '\u{E000}'));
    }
    let mut class = ClassUnicode::new(ranges);
    let members = spell(&class);
    let is_single = class.literal().is_some();
    class.negate();
    match spell(&class) {
        _ if is_single => members,
        others if others.is_empty() => "(?s:.)".into(),
        others if others.len() < members.len() => format!("[^{others}]"),
        _ => format!("[{members}]"),
    }
}

pub fn any_text() -> RegexAst {
    RegexAst::Regex("(?s:.*)".into())
}

pub fn compile(language: &RegexAst) -> Option<Regex> {
    let mut builder = RegexBuilder::new();
    let expression = builder.mk(language).ok()?;
    builder.into_regex_limited(expression, FUEL).ok()
}
