//! Reads a Lark grammar far enough to tell its names, its operators and the patterns of its text apart.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, HirKind};

use crate::Result;
use crate::grammar::refusal::invalid;

/// Matches a comment, a string, a regex, a name, a count or a priority, or else any one character.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let words = [
        r"(?:#|//)[^\n]*",
        r#""(?:\\.|[^"\\\n])*"i?"#,
        r"/(?:\\.|[^/\\\n])+/[imsux]*",
        r"%?[A-Za-z_](?:-?[A-Za-z0-9_])*",
        r"~ *[0-9]+(?: *\.\. *[0-9]+)?|\{[0-9, ]+\}|\.-?[0-9]+",
        r"->|\.\.|[^ \t\r]",
    ];
    Regex::new(&words.join("|")).expect("the pattern is fixed")
});

/// Those of Lark's common terminals that can match a character which JSON escapes. llguidance supplies the others.
const COMMON_WITH_ESCAPES: [(&str, &str); 10] = [
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("WS", r"[ \t\x0c\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("ESCAPED_STRING", r#""(?:\\.|[^"\\\n])*""#),
    ("SH_COMMENT", "#.*"),
    ("CPP_COMMENT", "//.*"),
    ("SQL_COMMENT", "--.*"),
    ("C_COMMENT", r"/\*(?:[^*]|\*+[^*/])*\*+/"),
];

#[derive(Clone)]
pub enum LarkItem<'a> {
    /// The number of a definition.
    Name(usize),
    Pattern(Hir),
    /// A bracket, a bar or a repetition, as it was written.
    Operator(&'a str),
}

/// A rule or a terminal.
pub struct Definition<'a> {
    pub is_terminal: bool,
    pub body: Vec<LarkItem<'a>>,
    /// The common terminal that it stands for, if it has no body.
    pub imported: Option<&'a str>,
}

impl<'a> Definition<'a> {
    fn terminal(body: Vec<LarkItem<'a>>) -> Self {
        Self { is_terminal: true, body, imported: None }
    }

    fn common(name: &'a str) -> Result<Self> {
        Ok(match COMMON_WITH_ESCAPES.iter().find(|(known, _)| *known == name) {
            Some((_, pattern)) => Self::terminal(vec![LarkItem::Pattern(parse_regex(pattern)?)]),
            None => Self { imported: Some(name), ..Self::terminal(Vec::new()) },
        })
    }

    pub fn uses(&self) -> Vec<usize> {
        self.body.iter().filter_map(|item| if let LarkItem::Name(used) = item { Some(*used) } else { None }).collect()
    }
}

pub struct Definitions<'a> {
    pub all: Vec<Definition<'a>>,
    pub start: usize,
    /// The terminal for all that `%ignore` names.
    pub ignored: Option<usize>,
}

/// Where a name gets its meaning.
enum NameSource<'a, 'words> {
    Common(&'a str),
    Words(&'words [&'a str]),
}

impl<'a> Definitions<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let words = words(text);
        let (mut sources, mut ignores) = (Vec::new(), Vec::new());
        for line in words.split(|word| *word == "\n") {
            // These marks only shape Lark's parse tree.
            match line.strip_prefix(&["?"]).or(line.strip_prefix(&["!"])).unwrap_or(line) {
                [] => {}
                ["%import", "common", ".", name] => sources.push((*name, NameSource::Common(name))),
                ["%import", "common", ".", name, "->", alias] => sources.push((*alias, NameSource::Common(name))),
                ["%import", "common", "(", names @ .., ")"] => {
                    sources.extend(names.iter().step_by(2).map(|name| (*name, NameSource::Common(name))));
                }
                ["%ignore", body @ ..] => ignores.push(body),
                [name, ":", body @ ..] if is_name(name) => sources.push((*name, NameSource::Words(body))),
                [name, priority, ":", body @ ..] if is_name(name) && priority.starts_with('.') => {
                    sources.push((*name, NameSource::Words(body)));
                }
                line => {
                    let line = line.join(" ");
                    return Err(invalid(format!("expected a rule, `%ignore` or `%import common`, but found `{line}`")));
                }
            }
        }
        let mut numbers = HashMap::new();
        for (number, (name, _)) in sources.iter().enumerate() {
            if numbers.insert(*name, number).is_some() {
                return Err(invalid(format!("`{name}` is defined twice")));
            }
        }
        let mut all = Vec::new();
        for (name, source) in sources {
            all.push(match source {
                NameSource::Common(common) => Definition::common(common)?,
                NameSource::Words(words) => {
                    let is_terminal = !name.contains(|c: char| c.is_ascii_lowercase());
                    Definition { is_terminal, body: items(words, &numbers)?, imported: None }
                }
            });
        }
        let mut options = Vec::new();
        for words in ignores {
            options.push(without_repetition(items(words, &numbers)?, &all));
        }
        let ignored = (!options.is_empty()).then_some(all.len());
        all.extend(ignored.map(|_| Definition::terminal(options.join(&LarkItem::Operator("|")))));
        Ok(Self { all, start: number_of("start", &numbers)?, ignored })
    }
}

/// Splits a grammar into words, with a new line after each statement. A line that starts with a bar goes on with one.
fn words(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in WORD.find_iter(text).map(|found| &text[found.range()]) {
        while word == "|" && words.last() == Some(&"\n") {
            words.pop();
        }
        if !word.starts_with('#') && !word.starts_with("//") {
            words.push(word);
        }
    }
    words
}

fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

fn number_of(name: &str, numbers: &HashMap<&str, usize>) -> Result<usize> {
    numbers.get(name).copied().ok_or_else(|| invalid(format!("`{name}` is not defined")))
}

fn items<'a>(mut words: &[&'a str], numbers: &HashMap<&str, usize>) -> Result<Vec<LarkItem<'a>>> {
    let mut items = Vec::new();
    loop {
        words = match words {
            [] => return Ok(items),
            ["->", _, rest @ ..] => rest,
            [first, "..", last, rest @ ..] => {
                let [first, last] = [string(first)?, string(last)?].map(|end| regex_syntax::escape(&end));
                items.push(LarkItem::Pattern(parse_regex(&format!("[{first}-{last}]"))?));
                rest
            }
            [word, rest @ ..] => {
                items.push(item(word, numbers)?);
                rest
            }
        };
    }
}

fn item<'a>(word: &'a str, numbers: &HashMap<&str, usize>) -> Result<LarkItem<'a>> {
    let (pattern, flags) = match word.as_bytes() {
        [b'(' | b')' | b'[' | b']' | b'|' | b'*' | b'+' | b'?'] | [b'~' | b'{', _, ..] => {
            return Ok(LarkItem::Operator(word));
        }
        [b'"', .., b'i'] => (regex_syntax::escape(&string(&word[..word.len() - 1])?), "i"),
        [b'"', _, ..] => (regex_syntax::escape(&string(word)?), ""),
        [b'/', _, ..] => word[1..].rsplit_once('/').map(|(body, flags)| (body.to_owned(), flags)).unwrap_or_default(),
        _ if is_name(word) => return number_of(word, numbers).map(LarkItem::Name),
        _ => return Err(invalid(format!("`{word}` is not supported in a tool's grammar"))),
    };
    parse_regex(&format!("(?{flags}:{pattern})")).map(LarkItem::Pattern)
}

fn string(word: &str) -> Result<String> {
    serde_json::from_str(word).map_err(|_| invalid(format!("`{word}` is not a string with JSON's escapes")))
}

pub fn parse_regex(pattern: &str) -> Result<Hir> {
    regex_syntax::parse(pattern).map_err(invalid)
}

/// Has an ignored run of whitespace matched one character at a time, which comes to the same. As a run, it would claim
/// the backslash of whatever escape comes next.
fn without_repetition<'a>(ignored: Vec<LarkItem<'a>>, all: &[Definition<'a>]) -> Vec<LarkItem<'a>> {
    let body = if let [LarkItem::Name(used)] = ignored[..] { &all[used].body } else { &ignored };
    if let [LarkItem::Pattern(pattern)] = &body[..]
        && let HirKind::Repetition(run) = pattern.kind()
        && run.min <= 1
    {
        return vec![LarkItem::Pattern((*run.sub).clone())];
    }
    ignored
}
