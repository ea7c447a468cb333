//! Estimates what a JSON text will take in memory, so that a request can pay before the text is parsed.

use serde_json::Value;

use crate::error::ApiError;
use crate::memory::Charge;
use crate::require;

/// A parsed array or object starts with capacity for a few values, and an object also with a hash table.
const CONTAINER_BYTES: usize = 400;
/// Each further value takes this much with its key, in a list that has grown by doubling.
const VALUE_BYTES: usize = 160;

/// The counts that decide what parsing a JSON text costs.
#[derive(Default)]
pub struct JsonShape {
    pub depth: usize,
    containers: usize,
    commas: usize,
}

impl JsonShape {
    pub fn of(text: &[u8]) -> Self {
        let (mut shape, mut depth) = (Self::default(), 0_usize);
        let mut bytes = text.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => {
                    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                        bytes.next();
                    }
                }
                b'[' | b'{' => {
                    depth += 1;
                    shape.containers += 1;
                    shape.depth = shape.depth.max(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.commas += 1,
                _ => {}
            }
        }
        shape
    }

    pub fn values(&self) -> usize {
        self.containers + self.commas
    }

    /// Estimates the most that its values can take once parsed, besides the text of their strings.
    pub fn parsed_bytes(&self) -> usize {
        self.containers * CONTAINER_BYTES + self.commas * VALUE_BYTES
    }
}

/// Parses JSON that came inside a string, as schemas do in some dialects.
pub fn json_text(field: &str, text: &str, memory: &Charge) -> Result<Value, ApiError> {
    let limit = baton_text::MAX_GRAMMAR_BYTES;
    require!(text.len() <= limit, field, "is larger than {limit} bytes");
    memory.add(text.len() + JsonShape::of(text.as_bytes()).parsed_bytes())?;
    serde_json::from_str(text).map_err(|error| ApiError::invalid(field, format_args!("is not valid JSON: {error}")))
}
