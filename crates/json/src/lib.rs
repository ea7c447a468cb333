//! Reads a checkpoint's JSON files as Python writes them and as editors save them.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Python writes these without quotes for the floats that JSON lacks.
const NOT_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];

/// Skips a byte order mark, and reads `NaN` and `Infinity` as strings.
///
/// A JSON5 parser would make them null, and a setting that held one would then pass for absent. As a string it is
/// harmless under a key that nothing reads, and an error that names the key where a number is needed.
pub fn parse<T: DeserializeOwned>(file: &[u8]) -> serde_json::Result<T> {
    let mut rest = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let (mut json, mut in_string) = (Vec::with_capacity(rest.len()), false);
    while let Some(&byte) = rest.first() {
        if !in_string && let Some(word) = NOT_FINITE.into_iter().find(|word| rest.starts_with(word)) {
            json.extend([b"\"", word, b"\""].concat());
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= byte == b'"';
        let (taken, after) = rest.split_at(if byte == b'\\' { rest.len().min(2) } else { 1 });
        json.extend(taken);
        rest = after;
    }
    serde_json::from_slice(&json)
}

/// Given Yi-VL's `config.json`, names the files with the settings of its vision encoder and of its image processor.
///
/// They are published in a folder under `vit/`. Only the folder's own name is taken from the setting, which users
/// replace with paths of their own machines.
pub fn vision_tower_files(config: &Map<String, Value>) -> Option<[String; 2]> {
    let tower = config.get("mm_vision_tower")?.as_str()?;
    let name = std::path::Path::new(tower).file_name()?.to_str()?;
    let files = ["config.json", "preprocessor_config.json"].map(|file| format!("vit/{name}/{file}"));
    (config.get("mm_projector_type")? == "mlp2x_gelu_Norm").then_some(files)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::parse;

    #[test]
    fn floats_that_json_lacks_become_strings_and_text_stays_as_it_is() {
        let file = concat!('\u{feff}', r#"{"a": [NaN, -Infinity, -1], "NaN \" NaN \\": Infinity, "é": "Infinity"}"#);
        let expected = json!({"a": ["NaN", "-Infinity", -1], "NaN \" NaN \\": "Infinity", "é": "Infinity"});
        assert_eq!(parse::<Value>(file.as_bytes()).unwrap(), expected);
        for damaged in ["", "[Infinit]", "[NaNNaN]", "\"\\", "{\"a\": 1"] {
            assert!(parse::<Value>(damaged.as_bytes()).is_err(), "{damaged}");
        }
    }
}
