//! Reads the settings of compressed-tensors, the format of llm-compressor.
//!
//! Its lists of targets are not needed, since the tensors show what is quantized. What it says of activations and KV is
//! ignored, since Baton does not round them.

use serde_json::Value;

use super::scaled::{ScaledFormats, bits_with_scales, block_size, lowercase, refuse_unknown, subsections};
use crate::Result;
use crate::config::ConfigFields;

const FORMATS: &str = "dense float-quantized int-quantized mixed-precision mxfp4-pack-quantized mxfp8-quantized \
                       naive-quantized nvfp4-pack-quantized pack-quantized";
const SETTINGS: &str = "config_groups format global_compression_ratio ignore kv_cache_scheme quant_method \
                        quantization_status sparsity_config version";
const GROUP_SETTINGS: &str = "format input_activations output_activations targets weights";
const WEIGHT_SETTINGS: &str = "actorder block_structure group_size num_bits observer observer_kwargs scale_dtype strategy \
                               symmetric type zp_dtype";

pub fn read(fields: &ConfigFields) -> Result<ScaledFormats> {
    refuse_unknown(fields, SETTINGS)?;
    check_format(fields)?;
    // Pruned weights that are stored with their zeros are like any others.
    fields.section("sparsity_config")?.map_or(Ok(()), |sparsity| sparsity.only("format", "dense"))?;
    let (mut all, mut nibbles) = (ScaledFormats::DENSE, Vec::new());
    for group in subsections(fields, "config_groups")? {
        refuse_unknown(&group, GROUP_SETTINGS)?;
        check_format(&group)?;
        let Some(weights) = group.section("weights")? else { continue };
        let (formats, is_int4) = read_weights(&weights)?;
        if formats.block.zip(all.block).is_some_and(|(own, earlier)| own != earlier) {
            return Err(weights.unsupported("block_structure"));
        }
        all = all.beside(formats);
        nibbles.extend(is_int4.then_some(formats));
    }
    let always = |holds: fn(&ScaledFormats) -> bool| !nibbles.is_empty() && nibbles.iter().all(holds);
    Ok(ScaledFormats { has_zeros: always(|it| it.has_zeros), scattered: always(|it| it.scattered), ..all })
}

fn check_format(fields: &ConfigFields) -> Result<()> {
    let is_known =
        lowercase(fields, "format")?.is_none_or(|name| FORMATS.split_whitespace().any(|known| known == name));
    if is_known { Ok(()) } else { Err(fields.unsupported("format")) }
}

/// Returns one group's format, and whether it is of 4-bit integers.
fn read_weights(weights: &ConfigFields) -> Result<(ScaledFormats, bool)> {
    refuse_unknown(weights, WEIGHT_SETTINGS)?;
    let is_float = match lowercase(weights, "type")?.as_deref() {
        None | Some("int") => false,
        Some("float") => true,
        Some(_) => return Err(weights.unsupported("type")),
    };
    let bits = match weights.optional::<u8>("num_bits")?.unwrap_or(8) {
        bits @ (4 | 8) => bits,
        _ => return Err(weights.unsupported("num_bits")),
    };
    let is_int4 = bits == 4 && !is_float;
    let has_groups = weights.optional::<i64>("group_size")? != Some(-1);
    let group_size = if has_groups { weights.optional_size("group_size")? } else { None };
    match lowercase(weights, "strategy")?.as_deref() {
        None | Some("group" | "channel") => {}
        Some("tensor_group") if is_float && bits == 4 => {}
        Some("tensor" | "block") if bits == 8 => {}
        Some(_) => return Err(weights.unsupported("strategy")),
    }
    // The other orders only say in which order the weights were rounded.
    let scattered = match weights.optional::<Value>("actorder")?.unwrap_or(false.into()) {
        Value::Bool(scattered) => scattered,
        order if order == "group" || order == "dynamic" => true,
        order if order == "weight" || order == "static" => false,
        _ => return Err(weights.unsupported("actorder")),
    };
    let has_zeros = weights.optional("symmetric")? == Some(false);
    if !is_int4 && (has_zeros || scattered) {
        return Err(weights.unsupported(if has_zeros { "symmetric" } else { "actorder" }));
    }
    let grouped =
        ScaledFormats { has_zeros, scattered, bits: bits_with_scales(bits, group_size), ..ScaledFormats::DENSE };
    let formats = match (bits, block_size(weights, "block_structure")?) {
        (4, _) if is_float && !matches!(group_size, Some(16 | 32)) => return Err(weights.unsupported("group_size")),
        (4, _) if is_float => ScaledFormats::FP4,
        (8, block @ Some(_)) => ScaledFormats::bytes(block),
        _ => grouped,
    };
    Ok((formats, is_int4))
}
