//! Turns the text of a region into a value.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};
use serde_json::{Map, Value};

use super::anchor::from_python;
use crate::output::calls::literal;

/// The first alternative steps over strings, so that nothing in them is taken for a key.
static BARE_KEY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:\\.|[^"\\])*"|([{,]\s*)(\w+)(\s*:)"#).expect("the pattern is valid"));

pub(super) struct ContentParser {
    pub kind: ContentKind,
    pub strips: bool,
    /// The parser of each value, for the kinds that read keys and values.
    values: Option<Box<ContentParser>>,
}

pub(super) enum ContentKind {
    Text,
    Integer,
    Float,
    Boolean,
    Json { has_bare_keys: bool, quotes: Vec<(String, String)>, allows_text: bool },
    Tags { pattern: Regex, merges: bool, by_group: Option<(String, BTreeMap<String, ContentParser>)> },
    Lines { line_end: String, key_end: String },
    PythonCalls,
}

impl ContentParser {
    pub fn read(name: &Value, settings: &Value) -> Result<Self, String> {
        let nested = |parser: &Value| Self::read(&parser["name"], &parser["args"]);
        let text = |key: &str, default: &str| settings[key].as_str().unwrap_or(default).to_owned();
        let kind = match name.as_str().or(name.is_null().then_some("text")) {
            Some("text") => ContentKind::Text,
            Some("int") => ContentKind::Integer,
            Some("float") => ContentKind::Float,
            Some("bool") => ContentKind::Boolean,
            Some("json") => {
                let quotes = serde_json::from_value::<Option<Vec<(String, String)>>>(settings["string_delims"].clone());
                let quotes = quotes.ok().map(Option::unwrap_or_default);
                ContentKind::Json {
                    has_bare_keys: settings["unquoted_keys"] == true,
                    quotes: (quotes
                        .filter(|all| all.iter().all(|(open, close)| !open.is_empty() && !close.is_empty())))
                    .ok_or("`string_delims` must be pairs of marks")?,
                    allows_text: settings["allow_non_json"] == true,
                }
            }
            Some("xml-inline") => {
                let pattern = Regex::new(&from_python(&text("tag_pattern", "")).replace(r"(?-u:\b)", r"\b"));
                let pattern = pattern.map_err(|error| format!("`tag_pattern`: {error}"))?;
                let has_group = |name: &str| pattern.capture_names().any(|known| known == Some(name));
                let by = &settings["value_parser_by"];
                let by_group = match (by["group"].as_str(), by["parsers"].as_object()) {
                    _ if !has_group("key") => return Err("`tag_pattern` must have a group named `key`".into()),
                    _ if by.is_null() => None,
                    (Some(group), Some(parsers)) if has_group(group) => {
                        let parsers = parsers.iter().map(|(text, parser)| Ok((text.clone(), nested(parser)?)));
                        Some((group.into(), parsers.collect::<Result<_, String>>()?))
                    }
                    _ => return Err("`value_parser_by` must have `parsers`, and a `group` of the pattern".into()),
                };
                ContentKind::Tags { pattern, merges: settings["merge_duplicates"] == true, by_group }
            }
            Some("kv-lines") => ContentKind::Lines { line_end: text("line_sep", "\n"), key_end: text("kv_sep", ":") },
            Some("python-call-list") => ContentKind::PythonCalls,
            _ => return Err(format!("the content parser {name} is unknown")),
        };
        let values = Some(&settings["value_parser"]).filter(|parser| !parser.is_null()).map(nested).transpose()?;
        Ok(Self { kind, strips: settings["strip"] != false, values: values.map(Box::new) })
    }

    pub fn parse(&self, text: &str) -> Option<Value> {
        let value = |parser: Option<&Self>, text: &str| parser.map_or(Some(text.into()), |parser| parser.parse(text));
        match &self.kind {
            ContentKind::Text => Some(self.strip(text).into()),
            ContentKind::Integer => text.trim().parse::<i64>().ok().map(Value::from),
            ContentKind::Float => text.trim().parse::<f64>().ok().map(Value::from),
            ContentKind::Boolean => Some(matches!(&*self.strip(text).to_lowercase(), "true" | "1").into()),
            ContentKind::Json { has_bare_keys, quotes, allows_text } => {
                let mut json = with_json_strings(text, quotes);
                if *has_bare_keys {
                    let quote = |found: &Captures| match found.get(2) {
                        Some(key) => format!("{}\"{}\"{}", &found[1], key.as_str(), &found[3]),
                        None => found[0].into(),
                    };
                    json = BARE_KEY.try_replacen(&json, 0, quote).ok()?.into_owned();
                }
                serde_json::from_str(&json).ok().or_else(|| allows_text.then(|| self.strip(text).into()))
            }
            ContentKind::Tags { pattern, merges, by_group } => {
                let (mut members, mut merged) = (Map::new(), HashSet::new());
                for found in pattern.captures_iter(text) {
                    let found = found.ok()?;
                    let group = |name: &str| found.name(name).map(|group| group.as_str());
                    let chosen = by_group.as_ref().and_then(|(name, parsers)| parsers.get(group(name)?));
                    let key = group("key")?;
                    let member = value(chosen.or(self.values.as_deref()), group("value").unwrap_or_default())?;
                    match members.get_mut(key) {
                        Some(earlier) if *merges && merged.insert(key) => {
                            *earlier = vec![earlier.take(), member].into()
                        }
                        Some(Value::Array(earlier)) if *merges => earlier.push(member),
                        _ => _ = members.insert(key.into(), member),
                    }
                }
                Some(members.into())
            }
            ContentKind::Lines { line_end, key_end } => {
                let pairs = text.split(line_end).filter_map(|line| self.strip(line).split_once(key_end));
                let member =
                    |(key, text)| Some((self.strip(key).to_owned(), value(self.values.as_deref(), self.strip(text))?));
                pairs.map(member).collect::<Option<Map<_, _>>>().map(Value::from)
            }
            ContentKind::PythonCalls => serde_json::from_str(&literal::call_list(text)?).ok(),
        }
    }

    fn strip<'a>(&self, text: &'a str) -> &'a str {
        if self.strips { text.trim() } else { text }
    }
}

/// Rewrites the strings that stand between a model's own quotes as JSON's.
fn with_json_strings(mut rest: &str, quotes: &[(String, String)]) -> String {
    let mut json = String::new();
    while let Some(c) = rest.chars().next() {
        let Some((inside, close)) = quotes.iter().find_map(|(open, close)| Some((rest.strip_prefix(open)?, close)))
        else {
            json.push(c);
            rest = &rest[c.len_utf8()..];
            continue;
        };
        let Some((text, after)) = inside.split_once(close) else { break };
        json += &Value::from(text).to_string();
        rest = after;
    }
    json + rest
}
