//! `--config FILE`: flags in a YAML file, as vLLM and SGLang take them.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::{Arg, Command};
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_norway::{Deserializer, Mapping, Value};

/// A flag's name without its dashes, and its value unless it is a switch.
pub type FlagSetting = (String, Option<String>);

#[derive(Debug, PartialEq, Eq)]
enum ConfigValue {
    Switch(bool),
    Text(String),
    List(Vec<String>),
}

/// Returns the file's flags. Two things cannot be said as flags, so it changes `running` for them: the model, and
/// switches that are off.
pub fn apply(path: &Path, running: &mut Command) -> Result<Vec<FlagSetting>> {
    let entries = std::fs::read_to_string(path).map_err(anyhow::Error::from).and_then(|text| parse(&text));
    let mut settings = Vec::new();
    for (name, entry) in entries.with_context(|| format!("cannot read --config {}", path.display()))? {
        let ours = running.get_arguments().find(|arg| arg.get_long().unwrap_or(arg.get_id().as_str()) == name).cloned();
        match (entry, ours) {
            (ConfigValue::Text(model), Some(arg)) if arg.is_positional() => {
                let with_model = |arg: Arg| arg.required(false).env(None).default_value(model);
                *running = running.clone().mut_arg(arg.get_id(), with_model);
            }
            (ConfigValue::Switch(false), Some(arg)) => {
                *running = running.clone().mut_arg(arg.get_id(), |arg| arg.env(None))
            }
            (ConfigValue::Switch(false), None) => {}
            (ConfigValue::Switch(true), _) => settings.push((name, None)),
            (ConfigValue::List(values), Some(arg)) if values.len() > 1 && arg.get_value_delimiter().is_none() => {
                bail!("`{name}` in {} takes one value, not a list", path.display())
            }
            (ConfigValue::List(values), _) => settings.push((name, Some(values.join(",")))),
            (ConfigValue::Text(value), _) => settings.push((name, Some(value))),
        }
    }
    Ok(settings)
}

fn parse(text: &str) -> Result<Vec<(String, ConfigValue)>> {
    let text = text.trim_start_matches('\u{feff}');
    let Some(shapes) = serde_norway::from_str::<Option<Mapping>>(text)? else { return Ok(Vec::new()) };
    Ok(Deserializer::from_str(text).deserialize_map(AsWritten(shapes))?)
}

/// A second pass over a file whose shapes are known. It keeps numbers as text, or `revision: 1.10` would become 1.1.
struct AsWritten(Mapping);

impl<'de> Visitor<'de> for AsWritten {
    type Value = Vec<(String, ConfigValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("flags and their values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let entry = match self.0.get(&key) {
                Some(Value::Null) => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
                Some(Value::Bool(_)) => ConfigValue::Switch(map.next_value()?),
                Some(Value::Sequence(items)) if !items.iter().any(Value::is_mapping) => {
                    ConfigValue::List(map.next_value()?)
                }
                Some(Value::Sequence(_) | Value::Mapping(_)) => {
                    ConfigValue::Text(map.next_value::<serde_json::Value>()?.to_string())
                }
                _ => ConfigValue::Text(map.next_value()?),
            };
            entries.push((key.trim_start_matches('-').replace('_', "-"), entry));
        }
        Ok(entries)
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
            ("revision", ConfigValue::Text("1.10".into())),
            ("kv-tokens", ConfigValue::Text("64".into())),
            ("balance", ConfigValue::Switch(true)),
            ("tokens-only", ConfigValue::Switch(false)),
            ("adapters", ConfigValue::List(vec!["a=x".into(), "b=y".into()])),
            ("kwargs", ConfigValue::Text(r#"{"think":false}"#.into())),
        ];
        assert_eq!(parse(text).unwrap(), expected.map(|(name, entry)| (name.into(), entry)));
        assert_eq!(parse(r#"{"tp": [{"a": 2}]}"#).unwrap(), [("tp".into(), ConfigValue::Text(r#"[{"a":2}]"#.into()))]);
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
