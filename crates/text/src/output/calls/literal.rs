//! Turns Python's literals into JSON, and Gemma's, which differ in their quotes. Nothing is evaluated.

use serde::de::IgnoredAny;

use super::json::quoted;
use super::reader::{ArgumentReader, CallProgress};
use super::syntax::GEMMA_QUOTE;

pub(super) const MAX_DEPTH: usize = 100;

/// Whether a name in a Python call may have this character. Tools have hyphens and dots in their names.
pub(crate) fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || "_-.".contains(c)
}

pub(super) fn value(text: &str) -> Option<String> {
    LiteralReader::read_all(text, |reader| reader.value(0))
}

/// Turns `[f(a=1), …]` into `[{"name": "f", "arguments": {"a": 1}}, …]`.
pub(crate) fn call_list(text: &str) -> Option<String> {
    LiteralReader::read_all(text, |reader| {
        reader.take("[")?;
        reader.items("]", ['[', ']'], |reader| {
            let name = reader.word()?;
            reader.json += &format!("{{\"name\": {}, \"arguments\": ", quoted(name));
            reader.take("(")?;
            reader.members("=", ")", 0)?;
            reader.json.push('}');
            Some(())
        })
    })
}

/// Holds a call's arguments until the bracket that closes them.
pub(super) struct LiteralArguments {
    brackets: [char; 2],
    text: String,
    depth: usize,
    /// The character that began the string in which the text ends.
    quote: Option<char>,
    escaped: bool,
}

impl LiteralArguments {
    pub fn python() -> Self {
        Self { brackets: ['(', ')'], text: String::new(), depth: 1, quote: None, escaped: false }
    }

    pub fn gemma() -> Self {
        Self { brackets: ['{', '}'], ..Self::python() }
    }
}

impl ArgumentReader for LiteralArguments {
    fn read(&mut self, c: char, json: &mut String) -> CallProgress {
        self.text.push(c);
        let is_python = self.brackets[0] == '(';
        let is_quote = if is_python { c == '"' || c == '\'' } else { self.text.ends_with(GEMMA_QUOTE) };
        match self.quote {
            Some(_) if self.escaped => self.escaped = false,
            Some(quote) if is_quote && quote == c => self.quote = None,
            Some(_) => self.escaped = is_python && c == '\\',
            None if is_quote => self.quote = Some(c),
            None if c == self.brackets[0] => self.depth += 1,
            None if c == self.brackets[1] => self.depth -= 1,
            None => {}
        }
        if self.depth > 0 {
            return CallProgress::More;
        }
        let (assign, close) = if is_python { ("=", ")") } else { (":", "}") };
        match LiteralReader::read_all(&self.text, |reader| reader.members(assign, close, 0)) {
            Some(object) => {
                *json = object;
                CallProgress::Done
            }
            None => CallProgress::Broken,
        }
    }
}

struct LiteralReader<'a> {
    rest: &'a str,
    json: String,
}

impl<'a> LiteralReader<'a> {
    fn read_all(text: &'a str, read: impl FnOnce(&mut Self) -> Option<()>) -> Option<String> {
        let mut reader = Self { rest: text, json: String::new() };
        read(&mut reader)?;
        reader.rest.trim().is_empty().then_some(reader.json)
    }

    fn take(&mut self, mark: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(mark)?;
        Some(())
    }

    /// Reads a name, a number or a constant.
    fn word(&mut self) -> Option<&'a str> {
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) = rest.split_at(rest.find(|c| !is_name_char(c) && c != '+').unwrap_or(rest.len()));
        (!word.is_empty()).then_some(word)
    }

    /// Reads items up to `close`, and writes them between `brackets`. A comma may follow the last.
    fn items(&mut self, close: &str, brackets: [char; 2], item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.json.push(brackets[0]);
        let mut separator = "";
        while self.take(close).is_none() {
            self.json += std::mem::replace(&mut separator, ", ");
            item(self)?;
            if self.take(",").is_none() {
                self.take(close)?;
                break;
            }
        }
        self.json.push(brackets[1]);
        Some(())
    }

    fn members(&mut self, assign: &str, close: &str, depth: usize) -> Option<()> {
        self.items(close, ['{', '}'], |reader| {
            let key = match reader.string() {
                Some(key) => key,
                None if assign == "=" => reader.word()?.into(),
                None => {
                    let key;
                    (key, reader.rest) = reader.rest.split_at(reader.rest.find([':', ',', '{', '}'])?);
                    key.trim().into()
                }
            };
            reader.json += &(quoted(&key) + ": ");
            reader.take(assign)?;
            reader.value(depth)
        })
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        if depth == MAX_DEPTH {
            return None;
        } else if self.take("{").is_some() {
            return self.members(":", "}", depth + 1);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.take(open).is_some() {
                return self.items(close, ['[', ']'], |reader| reader.value(depth + 1));
            }
        }
        if let Some(text) = self.string() {
            self.json += &quoted(&text);
            return Some(());
        }
        let word = match self.word()? {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
        self.json += word;
        serde_json::from_str::<IgnoredAny>(word).ok().map(drop)
    }

    /// Takes nothing unless a whole string comes next.
    fn string(&mut self) -> Option<String> {
        let rest = self.rest.trim_start();
        if let Some(inside) = rest.strip_prefix(GEMMA_QUOTE) {
            let text;
            (text, self.rest) = inside.split_once(GEMMA_QUOTE)?;
            return Some(text.into());
        }
        let quote = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| rest.starts_with(quote))?;
        let (mut chars, mut units) = (rest[quote.len()..].chars(), Vec::new());
        while !chars.as_str().starts_with(quote) {
            let c = match chars.next()? {
                '\\' => match chars.next()? {
                    c @ ('\\' | '\'' | '"' | '/') => c,
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'b' => '\u{8}',
                    'f' => '\u{c}',
                    kind @ ('x' | 'u') => {
                        let (digits, after) = chars.as_str().split_at_checked(if kind == 'x' { 2 } else { 4 })?;
                        units.push(u16::from_str_radix(digits, 16).ok()?);
                        chars = after.chars();
                        continue;
                    }
                    // Python keeps the backslash of an escape that it does not know.
                    other => {
                        units.push(u16::from(b'\\'));
                        other
                    }
                },
                c => c,
            };
            units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
        }
        self.rest = &chars.as_str()[quote.len()..];
        Some(String::from_utf16_lossy(&units))
    }
}
