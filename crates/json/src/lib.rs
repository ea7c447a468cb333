//! Reads a checkpoint's JSON files as Python writes them and as editors save them.

use serde::de::DeserializeOwned;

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
