//! Rewrites GBNF, the EBNF of llama.cpp and XGrammar, as Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::quote::quote;
use super::refusal::invalid;
use crate::Result;

#[derive(PartialEq)]
enum GbnfToken {
    Name(String),
    Defines,
    /// An atom or an operator, already in Lark.
    Lark(String),
}

/// Whether the first rule is defined with `::=`.
pub(super) fn is_gbnf(text: &str) -> bool {
    let code: String = text.lines().flat_map(|line| line.split('#').next()).collect();
    code.find(':').is_some_and(|at| code[at..].starts_with("::="))
}

pub(super) fn to_lark(text: &str) -> Result<String> {
    let pieces = scan(text)?;
    let starts: Vec<usize> =
        (1..pieces.len()).filter(|&at| pieces[at] == GbnfToken::Defines).map(|at| at - 1).collect();
    let (mut numbers, mut bodies) = (HashMap::new(), Vec::new());
    for (number, &start) in starts.iter().enumerate() {
        let end = starts.get(number + 1).copied().unwrap_or(pieces.len());
        let (GbnfToken::Name(name), Some(body), 0) = (&pieces[start], pieces.get(start + 2..end), starts[0]) else {
            return Err(invalid("a rule must start with its name and `::=`"));
        };
        if numbers.insert(name.as_str(), number).is_some() {
            return Err(invalid(format!("the rule `{name}` is defined twice")));
        }
        bodies.push(body);
    }
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| invalid(format!("there is no rule `{name}`")));
    let uses = |body: &&[GbnfToken]| {
        body.iter()
            .filter_map(|piece| if let GbnfToken::Name(name) = piece { Some(number(name)) } else { None })
            .collect()
    };
    let regular = regular_rules(&bodies.iter().map(uses).collect::<Result<Vec<_>>>()?);
    // Lark takes upper-case names as terminals, which it compiles to automata: exact, and far faster than parsing.
    let lark_name = |number: usize| format!("{}{number}", if regular[number] { 'T' } else { 'r' });

    let mut lark = format!("start: {}\n", lark_name(number("root")?));
    for (rule, body) in bodies.iter().enumerate() {
        // Each alternative starts with the empty string, as GBNF allows empty ones.
        lark += &format!("{}: \"\"", lark_name(rule));
        for piece in *body {
            lark += &match piece {
                GbnfToken::Name(name) => format!(" {}", lark_name(number(name)?)),
                GbnfToken::Lark(text) if text == "(" || text == "|" => format!(" {text} \"\""),
                GbnfToken::Lark(text) => format!(" {text}"),
                GbnfToken::Defines => return Err(invalid("`::=` must follow a rule's name")),
            };
        }
        lark.push('\n');
    }
    Ok(lark)
}

/// Marks the rules from which no recursion can be reached.
pub(super) fn regular_rules(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        for &rule in used {
            users[rule].push(user);
        }
    }
    let mut unsettled: Vec<usize> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<usize> = (0..uses.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            if unsettled[user] == 0 {
                settled.push(user);
            }
        }
    }
    unsettled.iter().map(|&count| count == 0).collect()
}

fn scan(text: &str) -> Result<Vec<GbnfToken>> {
    let is_name = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let (mut pieces, mut chars) = (Vec::new(), text.chars().peekable());
    while let Some(c) = chars.next() {
        pieces.push(match c {
            '#' => {
                chars.find(|&c| c == '\n');
                continue;
            }
            _ if c.is_whitespace() => continue,
            ':' if chars.next() == Some(':') && chars.next() == Some('=') => GbnfToken::Defines,
            '(' | ')' | '|' | '*' | '+' | '?' => GbnfToken::Lark(c.into()),
            '.' => GbnfToken::Lark("/(?s:.)/".into()),
            '"' | '\'' => GbnfToken::Lark(quote(&delimited(&mut chars, c)?.iter().map(|(c, _)| c).collect::<String>())),
            '[' => GbnfToken::Lark(class(&delimited(&mut chars, ']')?)),
            '{' => {
                let count: String = delimited(&mut chars, '}')?.iter().map(|(c, _)| c).filter(|c| **c != ' ').collect();
                if !count.chars().all(|c| c.is_ascii_digit() || c == ',') {
                    return Err(invalid(format!("`{{{count}}}` is not a number of repetitions")));
                }
                GbnfToken::Lark(format!("{{{}{count}}}", if count.starts_with(',') { "0" } else { "" }))
            }
            _ if is_name(&c) => {
                GbnfToken::Name(std::iter::once(c).chain(std::iter::from_fn(|| chars.next_if(is_name))).collect())
            }
            _ => return Err(invalid(format!("unexpected `{c}`"))),
        });
    }
    Ok(pieces)
}

/// The characters up to `closer`, each with whether it was escaped.
fn delimited(chars: &mut Peekable<Chars>, closer: char) -> Result<Vec<(char, bool)>> {
    let mut inside = Vec::new();
    loop {
        match chars.next().ok_or_else(|| invalid(format!("a closing `{closer}` is missing")))? {
            '\\' => inside.push((escape(chars).ok_or_else(|| invalid("a backslash starts no known escape"))?, true)),
            c if c == closer => return Ok(inside),
            c => inside.push((c, false)),
        }
    }
}

fn escape(chars: &mut Peekable<Chars>) -> Option<char> {
    let digits = match chars.next()? {
        'x' => 2,
        'u' => 4,
        'U' => 8,
        c if c.is_ascii_alphanumeric() => return "nrtfbv0".find(c).map(|at| char::from(b"\n\r\t\x0c\x08\x0b\0"[at])),
        c => return Some(c),
    };
    char::from_u32(u32::from_str_radix(&chars.take(digits).collect::<String>(), 16).ok()?)
}

/// Writes a character class. Its members are written by number, since a regex class gives meaning to more characters
/// than GBNF does.
fn class(members: &[(char, bool)]) -> String {
    let (negation, mut rest) = members.strip_prefix(&[('^', false)]).map_or(("", members), |rest| ("^", rest));
    let mut ranges = String::new();
    while let Some(&(first, _)) = rest.first() {
        let last;
        (last, rest) = match rest {
            [_, ('-', false), (last, _), after @ ..] => (*last, after),
            _ => (first, &rest[1..]),
        };
        ranges += &format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
    }
    format!("/[{negation}{ranges}]/")
}
