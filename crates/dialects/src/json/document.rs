//! A request's JSON body, from which each dialect reads its groups of fields.

use baton_request::{ApiError, Charge, ErrorKind, JsonShape, Lenient, MAX_REASON_BYTES, limits, require};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_path_to_error::Track;

/// An unknown field's name may be as long as the body. While an error is traced to its field, this many copies of the
/// name can exist.
const QUOTED_COPIES: usize = 6;

/// A JSON object whose nesting and number of values are within the limits.
#[derive(Clone, Copy)]
pub struct JsonDocument<'a> {
    text: &'a str,
    /// The request's charge. It has paid for the document's values, but not for any JSON inside its strings.
    pub memory: &'a Charge,
}

impl<'a> JsonDocument<'a> {
    pub fn new(body: &'a mut [u8], memory: &'a Charge) -> Result<Self, ApiError> {
        replace_lone_surrogates(body);
        let invalid = |reason| ApiError::new(ErrorKind::Invalid, reason);
        // Tools on Windows start UTF-8 with a byte order mark.
        let text = str::from_utf8(body).map_err(|_| invalid("the body is not UTF-8"))?.trim_start_matches('\u{feff}');
        if !text.trim_start().starts_with('{') {
            return Err(invalid("the body must be a JSON object"));
        }
        let shape = JsonShape::of(text.as_bytes());
        if shape.depth > limits::JSON_DEPTH {
            return Err(ApiError::new(
                ErrorKind::Invalid,
                format!("the body nests deeper than {}", limits::JSON_DEPTH),
            ));
        }
        if shape.values() > limits::JSON_VALUES {
            return Err(ApiError::new(
                ErrorKind::TooLarge,
                format!("the body has over {} values", limits::JSON_VALUES),
            ));
        }
        memory.add(text.len() + shape.parsed_bytes())?;
        Ok(Self { text, memory })
    }

    /// Tells whether the word occurs anywhere in the text, as it does if a field has it for a name.
    pub fn mentions(self, word: &str) -> bool {
        self.text.contains(word)
    }

    /// Treats an object inside this document as a document of its own.
    pub fn nested(self, field: &str, value: &'a RawValue) -> Result<Self, ApiError> {
        require!(value.get().starts_with('{'), field, "must be an object");
        Ok(Self { text: value.get(), ..self })
    }

    /// Reads the fields that `T` knows. Reading a document once for each group of fields is faster than
    /// `#[serde(flatten)]`, and keeps the path of a bad value.
    pub fn read<T: DeserializeOwned>(self) -> Result<T, ApiError> {
        let mut json = serde_json::Deserializer::from_str(self.text);
        T::deserialize(Lenient(&mut json)).and_then(|fields| json.end().map(|()| fields)).map_err(|error| {
            // A number that is too large for its field counts as a syntax error, although the JSON is sound.
            if let Err(error) = serde_json::from_str::<IgnoredAny>(self.text) {
                return ApiError::new(ErrorKind::Invalid, format_args!("the body is not valid JSON: {error}"));
            }
            if let Err(shortage) = self.memory.add(QUOTED_COPIES * self.text.len()) {
                return shortage.into();
            }
            let (mut json, mut track) = (serde_json::Deserializer::from_str(self.text), Track::new());
            let _ = T::deserialize(Lenient(serde_path_to_error::Deserializer::new(&mut json, &mut track)));
            name_field(track.path().to_string(), &error)
        })
    }
}

fn name_field(path: String, error: &serde_json::Error) -> ApiError {
    let message = error.to_string();
    let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason);
    let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
    let reason = &*match reason.rsplit_once(", expected ") {
        Some((found, "u32")) => format!("{found}, expected a whole number from 0 to {}", u32::MAX),
        Some((found, "i32")) => format!("{found}, expected a whole number that fits in 32 bits"),
        Some((found, "i64" | "i128")) => format!("{found}, expected a whole number that fits in 64 bits"),
        Some((found, "f32")) => format!("{found}, expected a number"),
        _ => reason.to_owned(),
    };
    let missing = reason.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
    match (path.as_str(), missing) {
        (".", Some(name)) => ApiError::invalid(name, "is required"),
        (_, Some(name)) => ApiError::invalid(format!("{path}.{name}"), "is required"),
        (".", None) => ApiError::new(ErrorKind::Invalid, reason),
        (_, None) => ApiError::invalid(path, reason),
    }
}

/// JavaScript writes half a surrogate pair when it cuts a text inside an emoji. A conversation keeps that text, so a
/// refusal would end it for good. The half becomes U+FFFD, as it does wherever JavaScript itself encodes UTF-8.
fn replace_lone_surrogates(body: &mut [u8]) {
    const REPLACEMENT: &[u8] = br"\ufffd";
    let unit_at = |body: &[u8], start: usize| {
        let digits = body.get(start..start + REPLACEMENT.len())?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut start = 0;
    while let Some(distance) = body.get(start..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        start += distance;
        let end = start + REPLACEMENT.len();
        start = match unit_at(body, start) {
            Some(0xd800..=0xdbff) if matches!(unit_at(body, end), Some(0xdc00..=0xdfff)) => end + REPLACEMENT.len(),
            Some(0xd800..=0xdfff) => {
                body[start..end].copy_from_slice(REPLACEMENT);
                end
            }
            _ => start + 2,
        };
    }
}
