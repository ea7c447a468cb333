//! Refuses the options of other servers that Baton lacks, since ignoring them would change the answer.

use serde::Deserialize;
use serde::de::{Deserializer, Error};
use serde_json::Value;

/// An option that we lack and that would change the answer: only a value that leaves it off is accepted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unsupported;

impl<'de> Deserialize<'de> for Unsupported {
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
            $($field: $crate::json::Unsupported),+
        }
    };
}
pub(crate) use refuse_fields;
