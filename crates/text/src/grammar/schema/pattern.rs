//! A schema's patterns as regular languages. Those with look-ahead or `\b` become intersections and complements.

use std::collections::HashMap;

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

use super::automaton::{self, FUEL, any_text, compile};
use super::shape::{SizeRange, TextShape};
use super::terms::PatternId;

/// The most work on a schema's patterns, in units of one easy test for emptiness.
pub const MAX_WORK: usize = 10_000;
/// This is somewhat less than llguidance spends on telling two of an object's `patternProperties` apart.
const LIBRARY_FUEL: u64 = 9_000;
/// Alternatives each get a copy of what follows them, so a translation can grow fast.
const MAX_TRANSLATED_PARTS: usize = 2_000;
const WORD: &str = "[0-9A-Za-z_]";
const NOT_WORD: &str = "[^0-9A-Za-z_]";

type Translation = Result<RegexAst, &'static str>;

#[derive(Default)]
pub struct Patterns {
    languages: Vec<RegexAst>,
    ids: HashMap<String, PatternId>,
    matchers: HashMap<PatternId, Regex>,
    work: usize,
}

fn parsing_work(language: &RegexAst) -> usize {
    match language {
        // A Unicode property stands for hundreds of ranges.
        RegexAst::Regex(source) | RegexAst::SearchRegex(source) => {
            source.len() / 200 + source.matches(r"\p").count() + source.matches(r"\P").count()
        }
        _ => 1 + language.get_args().iter().map(parsing_work).sum::<usize>(),
    }
}

impl Patterns {
    /// Adds the language of the strings in which `pattern` is found.
    pub fn search(&mut self, pattern: &str) -> Result<PatternId, String> {
        if let Some(&id) = self.ids.get(pattern) {
            return Ok(id);
        }
        let source = regex_to_lark(&from_javascript(pattern), "dw");
        let mut language = RegexAst::SearchRegex(source.clone());
        self.work += 1 + parsing_work(&language);
        if self.work > MAX_WORK {
            return Err("is too much for a schema with these other patterns".into());
        }
        if RegexBuilder::new().mk(&language).is_err() {
            let tree = Expr::parse_tree(&source).map_err(|error| format!("is not valid: {error}"))?;
            let mut translator = Translator { parts: 0 };
            let translated = translator.search(&tree.expr);
            self.work += translator.parts / 4;
            language = translated.map_err(|what| format!("cannot have {what}"))?;
        }
        let matcher = self.compile(&language).ok_or("is not valid, or is too complex")?;
        self.matchers.insert(self.languages.len(), matcher);
        self.ids.insert(pattern.into(), self.languages.len());
        self.languages.push(language);
        Ok(self.languages.len() - 1)
    }

    /// Adds the language of exactly these strings.
    pub fn listing<'a>(&mut self, strings: impl Iterator<Item = &'a str>) -> PatternId {
        let options: Vec<String> = strings.map(regex_syntax::escape).collect();
        let source = format!("^(?:{})$", options.join("|"));
        *self.ids.entry(source.clone()).or_insert_with(|| {
            self.languages.push(RegexAst::SearchRegex(source));
            self.languages.len() - 1
        })
    }

    pub fn matches(&mut self, id: PatternId, text: &str) -> bool {
        if !self.matchers.contains_key(&id) {
            self.matchers.extend(compile(&self.languages[id]).map(|matcher| (id, matcher)));
        }
        self.matchers.get_mut(&id).is_some_and(|matcher| matcher.is_match(text))
    }

    /// The strings that match the pattern, or those that do not.
    pub fn side(&self, id: PatternId, matching: bool) -> RegexAst {
        let language = self.languages[id].clone();
        if matching { language } else { not(language) }
    }

    /// The language of a text shape, leaving out its formats.
    pub fn of(&self, text: &TextShape) -> RegexAst {
        let SizeRange { min, max } = text.size;
        let max = u32::try_from(max).map(|max| max.to_string()).unwrap_or_default();
        let sized = (text.size != SizeRange::default()).then(|| RegexAst::Regex(format!("(?s:.{{{min},{max}}})")));
        let sides = text.patterns.iter().map(|&(id, matching)| self.side(id, matching));
        let mut parts: Vec<_> = sides.chain(sized).collect();
        if parts.len() > 1 { RegexAst::And(parts) } else { parts.pop().unwrap_or_else(any_text) }
    }

    /// Narrows a text shape by one more pattern that it must match or must not. Returns `None` if no string is left.
    pub fn narrow(&mut self, mut text: TextShape, pattern: PatternId, matching: bool) -> Option<TextShape> {
        if text.patterns.contains(&(pattern, matching)) {
            return Some(text);
        }
        let is_first = text == TextShape::default();
        let mut is_empty_with = |matching| {
            let language = RegexAst::And(vec![self.of(&text), self.side(pattern, matching)]);
            self.is_empty(&language)
        };
        if !(is_first && matching) {
            if is_empty_with(matching) {
                return None;
            } else if is_empty_with(!matching) {
                return Some(text);
            }
        }
        text.patterns.push((pattern, matching));
        Some(text)
    }

    /// Whether a language is empty. Returns false if that is too hard to tell.
    pub fn is_empty(&mut self, language: &RegexAst) -> bool {
        self.compile(&RegexAst::And(vec![any_text(), language.clone()])).is_some_and(|mut regex| regex.always_empty())
    }

    fn compile(&mut self, language: &RegexAst) -> Option<Regex> {
        let compiled = compile(language);
        self.work += parsing_work(language) + compiled.as_ref().map_or(FUEL, Regex::cost) as usize / 1_000;
        compiled
    }

    /// Whether llguidance will see that no string has both of two written patterns in it.
    pub fn are_plainly_apart(&mut self, first: &str, second: &str) -> bool {
        self.work += 1 + (first.len() + second.len()) / 1_000;
        let mut builder = RegexBuilder::new();
        let both = builder.mk(&RegexAst::And([first, second].map(|it| RegexAst::SearchRegex(it.into())).into()));
        both.and_then(|both| builder.into_regex_limited(both, LIBRARY_FUEL)).is_ok_and(|mut both| both.always_empty())
    }

    /// A pattern in llguidance's syntax that is found in just the strings of the language.
    pub fn write(&mut self, language: &RegexAst) -> Option<String> {
        match language {
            RegexAst::SearchRegex(source) => Some(source.clone()),
            _ => {
                let source = format!("^(?:{})$", automaton::to_regex(language, &mut self.work)?);
                regex_syntax::parse(&source).is_ok().then_some(source)
            }
        }
    }

    pub fn work(&self) -> usize {
        self.work
    }
}

/// Escapes what is plain text in JavaScript and has a meaning in Rust.
fn from_javascript(pattern: &str) -> String {
    let (mut source, mut chars, mut in_class) = (String::new(), pattern.chars().peekable(), false);
    while let Some(c) = chars.next() {
        match c {
            '\\' if let Some(bracket) = chars.next_if(|next| "<>".contains(*next)) => source.push(bracket),
            '\\' => source.extend([c].into_iter().chain(chars.next())),
            // A class such as `[:alpha:]` keeps the meaning that it has in Rust.
            '[' if in_class && chars.peek() == Some(&':') && chars.clone().nth(1).is_some_and(char::is_alphabetic) => {
                source.extend([c].into_iter().chain(chars.by_ref().take_while(|c| *c != ']')).chain([']']));
            }
            '[' | '&' | '~' if in_class => source.extend(['\\', c]),
            _ => {
                in_class = c == '[' || in_class && c != ']';
                source.push(c);
            }
        }
    }
    source
}

fn not(language: RegexAst) -> RegexAst {
    RegexAst::Not(Box::new(language))
}

fn both(first: RegexAst, second: RegexAst) -> RegexAst {
    match (first, second) {
        (RegexAst::NoMatch, _) | (_, RegexAst::NoMatch) => RegexAst::NoMatch,
        (first, second) => RegexAst::And(vec![first, second]),
    }
}

fn either(mut options: Vec<RegexAst>) -> RegexAst {
    options.retain(|option| !matches!(option, RegexAst::NoMatch));
    if options.len() > 1 { RegexAst::Or(options) } else { options.pop().unwrap_or(RegexAst::NoMatch) }
}

fn then(source: String, rest: RegexAst) -> RegexAst {
    match rest {
        RegexAst::NoMatch => rest,
        _ => RegexAst::Concat(vec![RegexAst::Regex(source), rest]),
    }
}

/// What is known of the character before a place in the pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Before {
    Nothing,
    Word,
    Other,
    Unknown,
}

/// The expression's source, unless it has look-around, assertions or other parts that are not plain matching.
fn plain(expression: &Expr) -> Option<String> {
    fn is_plain(expression: &Expr) -> bool {
        match expression {
            Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
            Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().all(is_plain),
            Expr::Group(inner) | Expr::Repeat { child: inner, .. } => is_plain(inner),
            _ => false,
        }
    }
    is_plain(expression).then(|| {
        let mut source = String::new();
        expression.to_str(&mut source, 2);
        source
    })
}

/// What is known of the last character once `expression` has matched.
fn after(expression: &Expr, before: Before) -> Before {
    let source = match expression {
        Expr::Assertion(_) | Expr::LookAround(..) => return before,
        _ if let Some(source) = plain(expression) => source,
        _ => return Before::Unknown,
    };
    let ends_with = |class: &str, known: Before| {
        let empty = if before == known { "?" } else { "" };
        RegexBuilder::new().is_contained_in(&source, &format!("(?:(?s:.*){class}){empty}"), FUEL).unwrap_or(false)
    };
    let found = [(WORD, Before::Word), (NOT_WORD, Before::Other)].into_iter().find(|&(class, it)| ends_with(class, it));
    found.map_or(Before::Unknown, |(_, known)| known)
}

struct Translator {
    parts: usize,
}

impl Translator {
    fn search(&mut self, pattern: &Expr) -> Translation {
        let mut options = vec![self.rest(pattern, Before::Nothing, &any_text())?];
        for (class, before) in [(WORD, Before::Word), (NOT_WORD, Before::Other)] {
            options.push(then(format!("(?s:.*){class}"), self.rest(pattern, before, &any_text())?));
        }
        Ok(either(options))
    }

    /// What the rest of a string may be where `expression` starts, given what it may be where that ends.
    fn rest(&mut self, expression: &Expr, before: Before, next: &RegexAst) -> Translation {
        fn size(language: &RegexAst) -> usize {
            1 + language.get_args().iter().map(size).sum::<usize>()
        }
        self.parts += 1;
        if self.parts + size(next) > MAX_TRANSLATED_PARTS {
            return Err("this many parts beside look-ahead or `\\b`");
        }
        let word_follows = || then(WORD.into(), any_text());
        Ok(match expression {
            _ if let Some(source) = plain(expression) => then(source, next.clone()),
            Expr::Concat(parts) => {
                let befores = parts
                    .iter()
                    .take(MAX_TRANSLATED_PARTS)
                    .scan(before, |before, part| Some(std::mem::replace(before, after(part, *before))));
                let mut befores: Vec<Before> = befores.collect();
                befores.resize(parts.len(), Before::Unknown);
                let mut parts = parts.iter().zip(befores).rev();
                parts.try_fold(next.clone(), |next, (part, before)| self.rest(part, before, &next))?
            }
            Expr::Alt(options) => {
                either(options.iter().map(|option| self.rest(option, before, next)).collect::<Result<_, _>>()?)
            }
            Expr::Group(inner) => self.rest(inner, before, next)?,
            Expr::Repeat { child, lo: 0, hi: 1, .. } => either(vec![self.rest(child, before, next)?, next.clone()]),
            Expr::Repeat { .. } => return Err("look-ahead, `\\b`, `^` or `$` inside a repetition"),
            Expr::LookAround(inner, LookAround::LookAhead) => {
                both(self.rest(inner, before, &any_text())?, next.clone())
            }
            Expr::LookAround(inner, LookAround::LookAheadNeg) => {
                both(not(self.rest(inner, before, &any_text())?), next.clone())
            }
            Expr::LookAround(..) => return Err("look-behind"),
            Expr::Assertion(Assertion::EndText) => match compile(next).ok_or("these parts")?.is_match("") {
                true => RegexAst::EmptyString,
                false => RegexAst::NoMatch,
            },
            Expr::Assertion(_) if before == Before::Unknown => {
                return Err("`\\b` or `^` after text that varies so much");
            }
            Expr::Assertion(Assertion::StartText) if before == Before::Nothing => next.clone(),
            Expr::Assertion(Assertion::StartText) => RegexAst::NoMatch,
            Expr::Assertion(kind @ (Assertion::WordBoundary | Assertion::NotWordBoundary)) => {
                let needs_word = (before == Before::Word) != (*kind == Assertion::WordBoundary);
                both(if needs_word { word_follows() } else { not(word_follows()) }, next.clone())
            }
            _ => return Err("back references, or other parts that are not regular"),
        })
    }
}
