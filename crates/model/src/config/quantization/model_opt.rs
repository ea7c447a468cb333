//! Reads the settings of NVIDIA's ModelOpt, as `hf_quant_config.json` or `config.json` has them.

use super::scaled::{ScaledFormats, lowercase, refuse_unknown, subsections};
use crate::Result;
use crate::config::ConfigFields;

/// All but the algorithms only repeat what the tensors show, or say how to round KV, which Baton does not do by them.
const SETTINGS: &str = "config_groups exclude_modules group_size ignore kv_cache_quant_algo kv_cache_scheme producer \
                        quant_algo quant_library quant_method quantization quantized_layers";

pub fn read(fields: &ConfigFields) -> Result<ScaledFormats> {
    refuse_unknown(fields, SETTINGS)?;
    let inner = fields.section("quantization")?;
    let settings = inner.as_ref().unwrap_or(fields);
    let mut formats = read_algorithm(settings)?;
    for layer in subsections(settings, "quantized_layers")? {
        formats = formats.beside(read_algorithm(&layer)?);
    }
    Ok(formats)
}

/// The algorithms that are left out also scale a projection's inputs, or have a layout of their own.
fn read_algorithm(fields: &ConfigFields) -> Result<ScaledFormats> {
    let formats = match lowercase(fields, "quant_algo")?.as_deref() {
        None | Some("mixed_precision") => ScaledFormats::DENSE,
        Some("fp8" | "fp8_per_channel_per_token") => ScaledFormats::bytes(None),
        Some("fp8_pb_wo") => ScaledFormats::bytes(Some([128, 128])),
        // The shape of its scales shows its blocks.
        Some("mxfp8") => ScaledFormats { block: None, ..ScaledFormats::bytes(Some([1, 32])) },
        Some("nvfp4" | "w4a16_nvfp4") => fields.only("group_size", 16).map(|()| ScaledFormats::FP4)?,
        Some(_) => return Err(fields.unsupported("quant_algo")),
    };
    refuse_unknown(fields, SETTINGS).map(|()| formats)
}
