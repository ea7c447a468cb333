//! Parsing request bodies, and the lenient JSON shapes that the dialects share.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, Error, IgnoredAny, IntoDeserializer, SeqAccess, Unexpected, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use serde_path_to_error::Track;

use crate::front::{ApiError, Kind, MAX_REASON_BYTES, require};
use crate::memory::Charge;
use crate::request::{JsonShape, Lenient, OneOrMany, Prompt, limits, whole_number};

/// An unknown name may be as long as the body. While its place is found, errors and paths hold this many copies of it.
const QUOTED_COPIES: usize = 6;

/// A JSON object whose nesting and number of values are within the limits.
#[derive(Clone, Copy)]
pub struct Document<'a> {
    text: &'a str,
    /// Has paid for the values of the text, though not for JSON inside its strings.
    pub memory: &'a Charge,
}

impl<'a> Document<'a> {
    pub fn new(body: &'a mut [u8], memory: &'a Charge) -> Result<Self, ApiError> {
        replace_lone_surrogates(body);
        let invalid = |reason| ApiError::new(Kind::Invalid, reason);
        // Tools on Windows start UTF-8 with a byte order mark.
        let text = str::from_utf8(body).map_err(|_| invalid("the body is not UTF-8"))?.trim_start_matches('\u{feff}');
        if !text.trim_start().starts_with('{') {
            return Err(invalid("the body must be a JSON object"));
        }
        let shape = JsonShape::of(text.as_bytes());
        if shape.depth > limits::JSON_DEPTH {
            return Err(ApiError::new(Kind::Invalid, format!("the body nests deeper than {}", limits::JSON_DEPTH)));
        }
        if shape.values() > limits::JSON_VALUES {
            return Err(ApiError::new(Kind::TooLarge, format!("the body has over {} values", limits::JSON_VALUES)));
        }
        memory.add(text.len() + shape.parsed_bytes())?;
        Ok(Self { text, memory })
    }

    /// An object inside a document.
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
                return ApiError::new(Kind::Invalid, format_args!("the body is not valid JSON: {error}"));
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
        (".", None) => ApiError::new(Kind::Invalid, reason),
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

/// A text, a list of token ids, or a list of either.
#[derive(Clone, Debug)]
pub struct Prompts(pub OneOrMany<Prompt>);

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.deserialize_any(PromptVisitor { may_be_batch: true })? {
            PromptPart::Id(_) => Err(D::Error::custom("expected a text, a list of token ids, or a list of either")),
            PromptPart::Prompt(prompt) => Ok(Self(OneOrMany::One(prompt))),
            PromptPart::Batch(prompts) => Ok(Self(OneOrMany::Many(prompts))),
        }
    }
}

enum PromptPart {
    Id(u32),
    Prompt(Prompt),
    Batch(Vec<Prompt>),
}

struct PromptVisitor {
    may_be_batch: bool,
}

impl<'de> Deserialize<'de> for PromptPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PromptVisitor { may_be_batch: false })
    }
}

impl<'de> Visitor<'de> for PromptVisitor {
    type Value = PromptPart;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a text or token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<PromptPart, E> {
        u32::deserialize(id.into_deserializer()).map(PromptPart::Id)
    }

    fn visit_f64<E: Error>(self, id: f64) -> Result<PromptPart, E> {
        let id = whole_number(id).ok_or_else(|| E::invalid_type(Unexpected::Float(id), &self))?;
        u32::deserialize(id.into_deserializer()).map(PromptPart::Id)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<PromptPart, E> {
        Ok(PromptPart::Prompt(Prompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<PromptPart, A::Error> {
        let (mut ids, mut prompts) = (Vec::new(), Vec::new());
        while let Some(item) = items.next_element()? {
            match item {
                PromptPart::Id(id) if prompts.is_empty() => ids.push(id),
                PromptPart::Prompt(prompt) if self.may_be_batch && ids.is_empty() => prompts.push(prompt),
                _ => return Err(A::Error::custom("a list must hold only token ids or only prompts")),
            }
        }
        Ok(if prompts.is_empty() { PromptPart::Prompt(Prompt::Tokens(ids)) } else { PromptPart::Batch(prompts) })
    }
}

impl JsonSchema for Prompts {
    fn schema_name() -> Cow<'static, str> {
        "Prompts".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let texts = generator.subschema_for::<OneOrMany<String>>();
        let ids = generator.subschema_for::<OneOrMany<Vec<u32>>>();
        json_schema!({ "description": "A text, a list of token ids, or a list of either.", "anyOf": [texts, ids] })
    }
}

/// An option that we lack and that would change the answer: only a value that leaves it off is accepted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refused;

impl<'de> Deserialize<'de> for Refused {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        fn is_off(value: &Value) -> bool {
            match value {
                Value::Null | Value::Bool(false) => true,
                Value::String(text) => text.is_empty(),
                Value::Array(items) => items.iter().all(is_off),
                Value::Object(fields) => fields.is_empty(),
                Value::Bool(true) | Value::Number(_) => false,
            }
        }
        if is_off(&Value::deserialize(deserializer)?) { Ok(Self) } else { Err(D::Error::custom("is not supported")) }
    }
}

/// Declares a struct that only refuses the fields it names.
macro_rules! refuse_fields {
    ($(#[$attribute:meta])* $name:ident: $($field:ident),+ $(,)?) => {
        $(#[$attribute])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, expecting = "an object")]
        #[allow(dead_code, reason = "parsing a field is what refuses it")]
        pub struct $name {
            $($field: $crate::http::json::Refused),+
        }
    };
}
pub(crate) use refuse_fields;
