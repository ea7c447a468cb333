//! Reads the key file.
//!
//! Any part of a mistyped file may be a secret, and serde's errors quote what they find. So the settings are checked
//! here one by one, and an error repeats no value but an entry's name.

use std::collections::{HashMap, HashSet};

use baton_request::{AllowedModels, QuotaLimits};
use serde_norway::{Mapping, Value};

use crate::api_key::ApiKey;

const MAX_ENTRIES: usize = 10_000;
const MAX_NAME_CHARS: usize = 64;
const MAX_LIMIT: f64 = 1e15;
const SETTINGS: [&str; 10] = [
    "name",
    "key",
    "admin",
    "models",
    "requests_per_minute",
    "tokens_per_minute",
    "max_concurrent_requests",
    "min_priority",
    "weight",
    "private_cache",
];

#[derive(Debug, PartialEq)]
pub struct KeyEntry {
    pub name: String,
    /// An entry has several keys while one is being rotated out.
    pub keys: Vec<ApiKey>,
    pub admin: bool,
    pub models: AllowedModels,
    pub limits: QuotaLimits,
    pub min_priority: i32,
    pub weight: f32,
    pub private_cache: bool,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<KeyEntry>, String> {
    let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8 text")?;
    // YAML takes most JSON, but neither surrogate pairs nor a leading tab.
    let document = serde_json::from_str(text).or_else(|_| serde_norway::from_str(text));
    let mut document: Value = document.map_err(|error| syntax_error(&error))?;
    document.apply_merge().map_err(|_| "`<<` must be given an entry, or a list of entries")?;
    let list = match document {
        Value::Sequence(list) if list.len() <= MAX_ENTRIES => list,
        Value::Sequence(_) => return Err(format!("it has more than {MAX_ENTRIES} entries")),
        // This is also how a file looks while it is being rewritten.
        Value::Null => return Err("it is empty; to have no keys, write `[]`".into()),
        _ => return Err("it must be a list of entries, each with `name` and `key`".into()),
    };
    let entries = list.iter().zip(1..).map(|(value, number)| entry(value, number)).collect::<Result<Vec<_>, _>>()?;
    check_unique(&entries)?;
    Ok(entries)
}

fn syntax_error(error: &serde_norway::Error) -> String {
    let words = error.to_string();
    let is_repeated = |setting: &&str| words.contains(&format!("duplicate entry with key \"{setting}\""));
    let cause = match SETTINGS.into_iter().find(is_repeated) {
        Some(setting) => &format!("an entry has `{setting}` twice"),
        None if words.contains("invalid type: integer") => "a number is too long; if it is a key, put it in quotes",
        None if words.contains("more than one document") => "it has several YAML documents; remove the `---` between",
        None if words.contains("control characters") => "it has control characters, or is not UTF-8 text",
        None => "it is not valid YAML or JSON; look for a tab, a wrong indent, or a key that needs quotes",
    };
    match error.location() {
        Some(place) => format!("line {}, column {}: {cause}", place.line(), place.column()),
        None => cause.to_owned(),
    }
}

fn entry(value: &Value, number: usize) -> Result<KeyEntry, String> {
    let unnamed = |cause: String| format!("entry {number}: {cause}");
    let Value::Mapping(settings) = value else { return Err(unnamed("it must have `name` and `key`".into())) };
    let name = required(settings, "name", name).map_err(unnamed)?;
    // Without its `key`, an entry may have the secret in the place of its name.
    let keys = required(settings, "key", keys);
    let named = |cause: String| format!("entry {number} (`{name}`): {cause}");
    let keys = keys.map_err(|cause| if settings.contains_key("key") { named(cause) } else { unnamed(cause) })?;
    if name.parse().is_ok_and(|name| keys.contains(&name)) {
        return Err(unnamed("`name` is shown in logs and metrics, so it cannot be the key".into()));
    }
    with_settings(name.clone(), keys, settings).map_err(named)
}

fn with_settings(name: String, keys: Vec<ApiKey>, settings: &Mapping) -> Result<KeyEntry, String> {
    settings.iter().try_for_each(|(setting, value)| check_known(setting, value))?;
    Ok(KeyEntry {
        name,
        keys,
        admin: optional(settings, "admin", switch)?.unwrap_or(false),
        models: AllowedModels(optional(settings, "models", models)?),
        limits: QuotaLimits {
            requests_per_minute: optional(settings, "requests_per_minute", limit)?,
            tokens_per_minute: optional(settings, "tokens_per_minute", limit)?,
            max_concurrent_requests: optional(settings, "max_concurrent_requests", limit)?,
        },
        min_priority: optional(settings, "min_priority", priority)?.unwrap_or(0),
        weight: optional(settings, "weight", weight)?.unwrap_or(1.0),
        private_cache: optional(settings, "private_cache", switch)?.unwrap_or(false),
    })
}

fn check_known(setting: &Value, value: &Value) -> Result<(), String> {
    // In `{key: old, new}` the second secret is read as a setting with no value.
    let is_word = |text: &str| text.len() <= 32 && text.chars().all(|it| it.is_ascii_alphabetic() || "_-".contains(it));
    let which = match setting.as_str() {
        Some(setting) if SETTINGS.contains(&setting) => return Ok(()),
        Some(setting) if is_word(setting) && !value.is_null() => &format!("`{setting}`"),
        _ => "something that is not shown, since it may be a key,",
    };
    Err(format!("{which} is not a setting; the settings are {}", SETTINGS.join(", ")))
}

fn check_unique(entries: &[KeyEntry]) -> Result<(), String> {
    let (mut names, mut owners) = (HashSet::new(), HashMap::new());
    for KeyEntry { name, keys, .. } in entries {
        if !names.insert(name) {
            return Err(format!("two entries are named `{name}`; to give a name two keys, make `key` a list"));
        }
        if let Some(other) = keys.iter().find_map(|key| owners.insert(key, name).filter(|&other| other != name)) {
            return Err(format!("`{other}` and `{name}` have the same key"));
        }
    }
    Ok(())
}

/// Reads one setting. Its error is a phrase that is put after the setting's name.
type SettingReader<T> = fn(&Value) -> Result<T, &'static str>;

/// A setting with no value is refused, because taking it for an absent one would lift a limit.
fn optional<T>(settings: &Mapping, setting: &str, read: SettingReader<T>) -> Result<Option<T>, String> {
    // YAML reads an unquoted `!key` as a tag on a null, which `is_null` would wrongly call empty.
    let read = |value: &Value| if matches!(value, Value::Null) { Err("is empty") } else { read(value) };
    settings.get(setting).map(read).transpose().map_err(|cause| format!("`{setting}` {cause}"))
}

fn required<T>(settings: &Mapping, setting: &str, read: SettingReader<T>) -> Result<T, String> {
    optional(settings, setting, read)?.ok_or_else(|| format!("`{setting}` is missing"))
}

fn text(value: &Value) -> Result<&str, &'static str> {
    match value {
        Value::String(text) if text.trim().is_empty() => Err("is empty"),
        Value::String(text) if text.trim().contains(char::is_control) => Err("has a line break or a control character"),
        Value::String(text) => Ok(text.trim()),
        Value::Null => Err("is empty"),
        Value::Number(_) => Err("is read as a number; put it in quotes"),
        _ => Err("is not read as text; put it in quotes"),
    }
}

fn texts(value: &Value) -> Result<Vec<&str>, &'static str> {
    value.as_sequence().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(text).collect()
}

fn name(value: &Value) -> Result<String, &'static str> {
    let name = text(value)?;
    // Round brackets mark the router's own names, and end a name in a private cache's salt.
    let is_valid = name.chars().count() <= MAX_NAME_CHARS && !name.contains(['(', ')']);
    is_valid.then(|| name.to_owned()).ok_or("must have at most 64 characters, and no round brackets")
}

fn keys(value: &Value) -> Result<Vec<ApiKey>, &'static str> {
    let keys: Vec<ApiKey> = texts(value)?.into_iter().map(str::parse).collect::<Result<_, _>>()?;
    if keys.is_empty() { Err("is empty") } else { Ok(keys) }
}

fn models(value: &Value) -> Result<Vec<String>, &'static str> {
    let names = texts(value)?;
    if names.iter().any(|name| name.strip_suffix(":*").unwrap_or(name).contains(['*', ','])) {
        return Err("must be a list of names, with no pattern but `MODEL:*`; leave it out to allow every model");
    }
    Ok(names.into_iter().map(String::from).collect())
}

fn switch(value: &Value) -> Result<bool, &'static str> {
    value.as_bool().ok_or("must be true or false")
}

/// Reads a whole number in any notation, since Helm writes a million as `1e+06`.
fn whole(value: &Value, least: f64, most: f64) -> Option<f64> {
    value.as_f64().filter(|number| number.fract() == 0.0 && (least..=most).contains(number))
}

fn limit(value: &Value) -> Result<u64, &'static str> {
    let limit = whole(value, 1.0, MAX_LIMIT).map(|limit| limit as u64);
    limit.ok_or("must be a whole number from 1 to 10^15, with no quotes or separators; leave it out for no limit")
}

fn priority(value: &Value) -> Result<i32, &'static str> {
    let priority = whole(value, i32::MIN.into(), i32::MAX.into()).map(|priority| priority as i32);
    priority.ok_or("must be a whole number that fits in 32 bits")
}

fn weight(value: &Value) -> Result<f32, &'static str> {
    let weight = value.as_f64().filter(|weight| (0.001..=1000.0).contains(weight));
    weight.map(|weight| weight as f32).ok_or("must be a number from 0.001 to 1000")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yaml_and_json_give_the_same_entries_however_they_were_saved() {
        let yaml = "---\r\n# Teams\r\n- &team\r\n  name: a\r\n  key: [old, \"new\\n\"]  \r\n  models: m\r\n  \
                    tokens_per_minute: 1e+06\r\n  weight: 2\r\n\r\n- <<: *team\r\n  name: b\r\n  key: '0123'\r\n  admin: true";
        let json = "[\n\t{\n\t\t\"name\":\"a\", \"key\":[\"old\",\"new\"], \"models\":[\"m\"],\n\
                    \t\t\"tokens_per_minute\":1000000, \"weight\":2.0\n\t},\n\t{\"name\":\"b\", \"key\":\"0123\", \
                    \"models\":[\"m\"], \"tokens_per_minute\":1000000, \"weight\":2, \"admin\":true}\n]\n";
        let entries = parse(yaml.as_bytes()).unwrap();
        assert_eq!(entries, parse(json.as_bytes()).unwrap());
        assert_eq!(
            parse(b"\t[{\"name\": \"\\ud83d\\ude00\", \"key\": \"a\", \"weight\": 0.5}]").unwrap()[0].name,
            "\u{1f600}"
        );
        assert_eq!(entries[0].keys, ["old", "new"].map(|secret| secret.parse().unwrap()));
        assert_eq!((entries[1].limits.tokens_per_minute, entries[1].weight), (Some(1_000_000), 2.0));
        assert_eq!(parse(b"[]").unwrap(), []);
    }

    #[test]
    fn a_mistake_is_named_and_no_secret_is() {
        for (text, named) in [
            ("", "it is empty"),
            ("sesame", "a list of entries"),
            ("sesame: a", "a list of entries"),
            ("- sesame", "entry 1: it must have"),
            ("- {name: sesame}", "entry 1: `key` is missing"),
            ("- {sesame: a}", "entry 1: `name` is missing"),
            ("- {name: sesame, key: sesame}", "cannot be the key"),
            ("- {name: (probe), key: sesame}", "`name` must have"),
            ("- {name: a, key: }", "entry 1 (`a`): `key` is empty"),
            ("- {name: a, key: [sesame, ' ']}", "`key` is empty"),
            ("- {name: a, key: []}", "`key` is empty"),
            ("- {name: a, key: 7357}", "(`a`): `key` is read as a number"),
            ("- {name: a, key: 7357e10}", "read as a number"),
            ("- {name: a, key: 735773577357735773577357735773}", "put it in quotes"),
            ("- {name: a, key: !sesame }", "put it in quotes"),
            ("- {name: a, key: *sesame }", "line 1"),
            ("- {name: a, key: \"ses\\name\"}", "line break"),
            ("- {name: a, key: old, sesame}", "not shown"),
            ("- {name: a, key: sesame, key: b}", "`key` twice"),
            ("- {sesame: 1, sesame: 2}", "not valid"),
            ("- name: a\n\tkey: sesame", "line 2"),
            ("- {name: a, key: b, rpm: sesame}", "`rpm` is not a setting"),
            ("- {name: a, key: b, admin: sesame}", "`admin` must be true or false"),
            ("- {name: a, key: b, models: }", "`models` is empty"),
            ("- {name: a, key: b, models: ['*']}", "leave it out"),
            ("- {name: a, key: b, weight: .nan}", "`weight` must be"),
            ("- {name: a, key: b, tokens_per_minute: 0}", "`tokens_per_minute` must be"),
            ("- {name: a, key: b, min_priority: 0.5}", "`min_priority` must be"),
            ("[{name: a, key: sesame}, {name: a, key: b}]", "two entries are named `a`"),
            ("[{name: a, key: sesame}, {name: b, key: [c, sesame]}]", "`a` and `b` have the same key"),
            ("[]\n---\n- sesame", "several YAML documents"),
        ] {
            let error = parse(text.as_bytes()).unwrap_err();
            assert!(error.contains(named) && !error.contains("sesame") && !error.contains("7357"), "{text}: {error}");
        }
        assert!(parse(b"\xff\xfe[\0]\0").unwrap_err().contains("UTF-8"));
    }
}
