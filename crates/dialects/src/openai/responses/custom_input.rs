//! A custom tool's input, which the model reads and writes as the one string among a call's arguments.

use baton_text::INPUT_PARAMETER;
use serde_json::json;

const ESCAPE_BYTES: usize = r"\n".len();
const UNICODE_ESCAPE_BYTES: usize = r"\u0000".len();

/// Spaces the arguments as models do, for a template that shows them as they are.
pub fn arguments(input: &str) -> String {
    format!("{{\"{INPUT_PARAMETER}\": {}}}", json!(input))
}

/// Decodes the input in `arguments`, which may be unfinished, past the `read` bytes that an earlier call has decoded.
/// Returns the text, and the bytes that have now been read.
pub fn decode(arguments: &str, read: usize) -> (String, usize) {
    // A grammar has made sure of the one key, so the third quote opens its value.
    let Some((opening, _)) = arguments.match_indices('"').nth(2) else { return (String::new(), 0) };
    let (mut text, mut rest) = (String::new(), &arguments[read.max(opening + 1)..]);
    loop {
        let (plain, after) = rest.split_at(rest.find(['"', '\\']).unwrap_or(rest.len()));
        text += plain;
        let Some(escape) = first_escape(after) else { return (text, arguments.len() - after.len()) };
        text += &serde_json::from_str(&format!("\"{escape}\"")).unwrap_or(char::REPLACEMENT_CHARACTER.to_string());
        rest = &after[escape.len()..];
    }
}

/// Gives the escape with which `text` starts, if it is whole. Two halves of a surrogate pair are one escape.
fn first_escape(text: &str) -> Option<&str> {
    let length = match text.as_bytes() {
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _, after @ ..] => match after {
            [] | [b'\\'] | [b'\\', b'u', ..] => 2 * UNICODE_ESCAPE_BYTES,
            _ => UNICODE_ESCAPE_BYTES,
        },
        [b'\\', b'u', ..] => UNICODE_ESCAPE_BYTES,
        [b'\\', ..] => ESCAPE_BYTES,
        _ => return None,
    };
    text.get(..length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_the_same_wherever_its_arguments_are_cut() {
        let whole = r#"{ "input" : "a\"b\\\né\u0007\ud83d\ude00 \ud83dx\\"}"#;
        let expected = "a\"b\\\né\u{7}😀 \u{fffd}x\\";
        for (cut, _) in whole.char_indices() {
            let (first, read) = decode(&whole[..cut], 0);
            assert_eq!(first + &decode(whole, read).0, expected, "cut at {cut}");
        }
        assert_eq!(decode(&arguments(expected), 0).0, expected);
    }
}
