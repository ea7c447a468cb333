//! Routed experts as SGLang and vLLM ask for them and write them: an array of positions by layers by top-k, in base64.

use std::borrow::Cow;
use std::fmt::{self, Display};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use baton_protocol::ExpertShape;
use baton_request::{Answer, ApiError, ChoiceUpdate, ExpertsWanted, OutputsWanted, require};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize, Serializer};

/// So many bytes are encoded at a time. A multiple of three needs no padding.
const ENCODED_BYTES: usize = 3 << 10;
/// NumPy wants the data of a file to begin at a multiple of this.
const NPY_ALIGNMENT: usize = 64;

#[derive(Deserialize, JsonSchema)]
pub struct ExpertFields {
    /// Report the experts that each token went through.
    return_routed_experts: Option<bool>,
    /// Leave out the routed experts of the positions before this one, whose pages may then come from a cache.
    routed_experts_start_len: Option<u32>,
    /// vLLM's name for `routed_experts_start_len`.
    routed_experts_prompt_start: Option<u32>,
}

impl ExpertFields {
    /// `otherwise` holds unless the request itself says whether it wants them.
    pub fn apply(&self, outputs: &mut OutputsWanted, otherwise: ExpertsWanted) -> Result<(), ApiError> {
        outputs.routed_experts = match self.return_routed_experts {
            Some(true) => ExpertsWanted::Requested,
            Some(false) => ExpertsWanted::Unwanted,
            None => otherwise,
        };
        let (sglang, vllm) = (self.routed_experts_start_len, self.routed_experts_prompt_start);
        let agree = sglang.zip(vllm).is_none_or(|(sglang, vllm)| sglang == vllm);
        require!(agree, "routed_experts_prompt_start", "differs from `routed_experts_start_len`");
        outputs.routed_experts_from = sglang.or(vllm).unwrap_or(0);
        Ok(())
    }
}

/// The routed experts of a prompt and one of its choices. They are encoded while they are written, in fixed memory.
pub struct EncodedExperts<'a> {
    header: Vec<u8>,
    number_bytes: usize,
    parts: [&'a [u16]; 2],
}

impl<'a> EncodedExperts<'a> {
    /// Gives bare int32 values, once the choice has ended.
    pub fn for_sglang(answer: &'a Answer, update: ChoiceUpdate) -> Option<Self> {
        let (prompt, choice) = (&answer.prompts[update.prompt], answer.choice(update));
        (prompt.outputs.routed_experts.are_given() && choice.finish.is_some()).then(|| Self {
            header: Vec::new(),
            number_bytes: size_of::<i32>(),
            parts: [&prompt.result.routed_experts, &choice.routed_experts],
        })
    }

    /// Gives a `.npy` file of the smallest unsigned type that can number the experts, once the choice has ended.
    pub fn for_vllm(answer: &'a Answer, update: ChoiceUpdate) -> Option<Self> {
        let (parts, shape) = (Self::for_sglang(answer, update)?.parts, answer.model.info.experts?);
        let number_bytes = if shape.count <= 1 << u8::BITS { 1 } else { 2 };
        let positions = (parts[0].len() + parts[1].len()) / shape.width().max(1);
        Some(Self { header: npy_header(positions, shape, number_bytes), number_bytes, parts })
    }
}

fn npy_header(positions: usize, ExpertShape { layers, top_k, .. }: ExpertShape, number_bytes: usize) -> Vec<u8> {
    const MAGIC_AND_VERSION: &[u8] = b"\x93NUMPY\x01\x00";
    let fields =
        format!("{{'descr': '<u{number_bytes}', 'fortran_order': False, 'shape': ({positions}, {layers}, {top_k})}}");
    let start = MAGIC_AND_VERSION.len() + size_of::<u16>();
    let length = (start + fields.len() + 1).next_multiple_of(NPY_ALIGNMENT) - start;
    let padded = format!("{fields:width$}\n", width = length - 1);
    [MAGIC_AND_VERSION, &(length as u16).to_le_bytes()[..], padded.as_bytes()].concat()
}

impl Display for EncodedExperts<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut bytes = self.header.clone();
        for &number in self.parts.into_iter().flatten() {
            bytes.extend_from_slice(&u32::from(number).to_le_bytes()[..self.number_bytes]);
            if bytes.len() >= ENCODED_BYTES {
                Base64Display::new(&bytes[..ENCODED_BYTES], &BASE64_STANDARD).fmt(formatter)?;
                bytes.drain(..ENCODED_BYTES);
            }
        }
        Base64Display::new(&bytes, &BASE64_STANDARD).fmt(formatter)
    }
}

impl Serialize for EncodedExperts<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl JsonSchema for EncodedExperts<'_> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

/// What SGLang adds to OpenAI's replies.
#[derive(Serialize, JsonSchema)]
pub struct SglangExtension<'a> {
    /// Those of the first choice, as base64 of int32 values.
    routed_experts: EncodedExperts<'a>,
}

impl<'a> SglangExtension<'a> {
    /// Gives it for a complete answer, if the request asked in SGLang's way.
    pub fn of(answer: &'a Answer) -> Option<Self> {
        let is_due = answer.is_complete() && answer.prompts[0].outputs.routed_experts == ExpertsWanted::Requested;
        let routed_experts = EncodedExperts::for_sglang(answer, ChoiceUpdate { prompt: 0, choice: 0 })?;
        is_due.then_some(Self { routed_experts })
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;

    use super::*;

    #[test]
    fn a_file_longer_than_one_piece_decodes_to_its_header_and_numbers() {
        let numbers: Vec<u16> = (0..6006).collect();
        let header = npy_header(1001, ExpertShape { layers: 3, top_k: 2, count: 6006 }, 2);
        let encoded = EncodedExperts { header, number_bytes: 2, parts: [&numbers[..600], &numbers[600..]] };
        let file = BASE64_STANDARD.decode(encoded.to_string()).unwrap();
        let (header, data) = file.split_at(10 + usize::from(u16::from_le_bytes([file[8], file[9]])));
        let fields = str::from_utf8(&header[10..]).unwrap();
        assert_eq!(fields.trim_end(), "{'descr': '<u2', 'fortran_order': False, 'shape': (1001, 3, 2)}");
        assert!(fields.ends_with('\n') && header.len().is_multiple_of(NPY_ALIGNMENT));
        assert!(data.iter().copied().eq(numbers.iter().flat_map(|number| number.to_le_bytes())));
    }
}
