//! Finds the templates among a model's files.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::files::{TEMPLATE_FOLDER, TOKENIZER_CONFIG};
use crate::{Error, Result, TextFiles};

pub(super) const DEFAULT: &str = "default";
pub(super) const WITH_TOOLS: &str = "tool_use";

/// The sources of the templates, by name. `.jinja` files win over a processor's `chat_template.json`, and that over the
/// configurations.
pub(super) fn templates(files: &TextFiles) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for file in ["chat_template.json", "processor_config.json", TOKENIZER_CONFIG] {
        if found.is_empty() {
            let listed = named(&files.json(file)?["chat_template"]);
            found = listed.ok_or_else(|| Error::file(file, "`chat_template` is neither text nor named templates"))?;
        }
    }
    if files.get("chat_template.jinja").is_some() {
        found.clear();
    }
    for (file, _) in files.files() {
        let name = match file.split_once('/') {
            Some((TEMPLATE_FOLDER, name)) => name.trim_end_matches(".jinja"),
            None if file == "chat_template.jinja" => DEFAULT,
            _ => continue,
        };
        found.insert(name.into(), files.text(file)?.unwrap_or_default().into());
    }
    found.retain(|_, source| !source.trim().is_empty());
    Ok(found)
}

fn named(templates: &Value) -> Option<BTreeMap<String, String>> {
    let entry = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    match templates {
        Value::Null => Some(BTreeMap::new()),
        Value::Array(list) => list.iter().map(|item| entry(item["name"].as_str()?, &item["template"])).collect(),
        Value::Object(map) => map.iter().map(|(name, source)| entry(name, source)).collect(),
        source => Some(BTreeMap::from([entry(DEFAULT, source)?])),
    }
}
