//! `--config FILE`: flags in a YAML file, as vLLM and SGLang take them.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_norway::{Deserializer, Mapping, Value};

/// A flag's name without its dashes, and its value unless it is a switch.
pub type Setting = (String, Option<String>);

pub fn read(path: &Path) -> Result<Vec<Setting>> {
    let settings = std::fs::read_to_string(path).map_err(anyhow::Error::from).and_then(|text| parse(&text));
    settings.with_context(|| format!("cannot read --config {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Setting>> {
    let text = text.trim_start_matches('\u{feff}');
    let Some(shapes) = serde_norway::from_str::<Option<Mapping>>(text)? else { return Ok(Vec::new()) };
    Ok(Deserializer::from_str(text).deserialize_map(AsWritten(shapes))?)
}

/// A second pass over a file whose shapes are known. It keeps numbers as text, or `revision: 1.10` would become 1.1.
struct AsWritten(Mapping);

impl<'de> Visitor<'de> for AsWritten {
    type Value = Vec<Setting>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("flags and their values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut settings = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let value = match self.0.get(&key) {
                Some(Value::Null | Value::Bool(false)) => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
                Some(Value::Bool(true)) => map.next_value::<IgnoredAny>().map(|_| None)?,
                Some(Value::Sequence(_)) => Some(map.next_value::<Vec<String>>()?.join(",")),
                Some(Value::Mapping(_)) => Some(map.next_value::<serde_json::Value>()?.to_string()),
                _ => Some(map.next_value()?),
            };
            settings.push((key.trim_start_matches('-').replace('_', "-"), value));
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_reach_their_flags_as_they_were_written() {
        let text = "\u{feff}# Ours\r\nrevision: 1.10\r\nkv_tokens: 64\r\nbalance: true\r\ntokens-only: false\r\nport:\r\n\
                    adapters: [a=x, b=y]\r\nkwargs:\r\n  think: false\r\n";
        let expected = [
            ("revision", Some("1.10")),
            ("kv-tokens", Some("64")),
            ("balance", None),
            ("adapters", Some("a=x,b=y")),
            ("kwargs", Some(r#"{"think":false}"#)),
        ];
        assert_eq!(parse(text).unwrap(), expected.map(|(name, value)| (name.into(), value.map(String::from))));
        assert_eq!(parse(r#"{"tp": 2}"#).unwrap(), [("tp".into(), Some("2".into()))]);
        assert_eq!(parse("# Nothing yet\n").unwrap(), []);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [("tp: 1\ntp: 2", "duplicate"), ("tp: 1\n\tpp: 2", "line 2"), ("- tp", "expected a")] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}
