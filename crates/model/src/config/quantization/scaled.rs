//! Describes the checkpoints whose tensors show each projection's format: FP8, FP4, or compressed-tensors' integers.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

use crate::Result;
use crate::config::ConfigFields;

/// This holds only what the tensors cannot show by themselves.
#[derive(Clone, Copy, Debug)]
pub struct ScaledFormats {
    /// The outputs and inputs of a block that has one scale.
    pub block: Option<[usize; 2]>,
    /// Every projection of 4-bit integers must have zero points.
    pub has_zeros: bool,
    /// Each of them must say which group an input is in.
    pub scattered: bool,
    /// A weight of the narrowest format takes this many bits in memory.
    pub bits: f64,
}

impl ScaledFormats {
    pub const DENSE: Self = Self { block: None, has_zeros: false, scattered: false, bits: 16.0 };
    pub const FP4: Self = Self { bits: 4.625, ..Self::DENSE };

    pub fn bytes(block: Option<[usize; 2]>) -> Self {
        Self { block, bits: bits_with_scales(8, block.map(|[_, inputs]| inputs)), ..Self::DENSE }
    }

    /// Describes a checkpoint that has projections of both kinds. Of their integers it demands nothing.
    pub fn beside(self, other: Self) -> Self {
        Self { block: self.block.or(other.block), bits: self.bits.min(other.bits), ..Self::DENSE }
    }
}

/// Back ends keep a float32 for each output and group of inputs.
pub fn bits_with_scales(bits: u8, group_size: Option<usize>) -> f64 {
    f64::from(bits) + group_size.map_or(0.0, |inputs| 32.0 / inputs as f64)
}

pub fn block_size(fields: &ConfigFields, key: &str) -> Result<Option<[usize; 2]>> {
    match fields.optional::<[usize; 2]>(key)? {
        Some([0, _] | [_, 0]) => Err(fields.unsupported(key)),
        block => Ok(block),
    }
}

pub fn lowercase(fields: &ConfigFields, key: &str) -> Result<Option<String>> {
    Ok(fields.optional::<String>(key)?.map(|name| name.to_lowercase()))
}

/// Refuses every setting that is not among the `known`, which spaces separate.
pub fn refuse_unknown(fields: &ConfigFields, known: &str) -> Result<()> {
    fields.unset_except(|key| known.split_whitespace().any(|known| known == key))
}

/// Returns the sections within a section, whatever their names.
pub fn subsections(fields: &ConfigFields, key: &str) -> Result<Vec<ConfigFields>> {
    let Some(section) = fields.section(key)? else { return Ok(Vec::new()) };
    let names: BTreeMap<String, IgnoredAny> = fields.required(key)?;
    names.keys().map(|name| section.required_section(name)).collect()
}
