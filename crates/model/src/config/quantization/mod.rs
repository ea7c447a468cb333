//! Reads the settings of quantized checkpoints, and refuses the formats that cannot be run.

mod compressed_tensors;
mod model_opt;
mod scaled;

use std::collections::BTreeMap;
use std::path::Path;

use baton_kernels::Int4Packing;
pub use scaled::ScaledFormats;
use scaled::{bits_with_scales, block_size, lowercase};
use serde_json::{Value, json};

use super::ConfigFields;
use crate::Result;

/// These settings can be ignored. They are listed as AutoAWQ, AutoGPTQ, GPTQModel and transformers spell them. Any that
/// is neither here nor read below is refused: GPTQModel's `rotation`, for one, changes the arithmetic and leaves no
/// other trace.
const HARMLESS_SETTINGS: [&str; 4] = [
    // These say how the weights were calibrated.
    "act_group_aware batch_size cache_block_outputs damp_auto_increment damp_percent dataset meta method \
     model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block pack_impl pad_token_id \
     static_groups tokenizer true_sequential",
    // AutoRound's calibration settings follow. What it says of activations counts only if `act_bits` does.
    "act_data_type act_dynamic act_group_size act_sym amp autoround_version enable_minmax_tuning \
     enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters low_cpu_mem_usage \
     low_gpu_mem_usage lr minmax_lr nsamples provider scale_dtype seqlen",
    // These say which kernels another library should use.
    "dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse \
     use_cuda_fp16 use_exllama",
    // The tensors show these by themselves.
    "block_name_to_quantize ignored_layers lm_head modules_in_block_to_quantize modules_to_convert \
     modules_to_not_convert scale_fmt sym to_quant_block_names zero_point",
];

#[derive(Clone, Copy, Debug)]
pub enum Quantization {
    Int4 {
        packing: Int4Packing,
        /// Without a group size, all inputs form one group.
        group_size: Option<usize>,
        /// A group's inputs need not be neighbours, so `g_idx` must be there.
        scattered: bool,
    },
    /// These are symmetric 4-bit weights in the order of Marlin's kernel.
    Marlin {
        group_size: Option<usize>,
    },
    Scaled(ScaledFormats),
}

impl Quantization {
    pub(super) fn read(fields: &ConfigFields) -> Result<Self> {
        let (quantization, understood) = match lowercase(fields, "quant_method")?.as_deref() {
            Some("awq" | "gptq" | "marlin") if is_marlin(fields)? => (marlin(fields)?, INT4_SETTINGS),
            Some("awq") => (int4(fields, &[("gemm", Int4Packing::Awq)])?, INT4_SETTINGS),
            Some("gptq") => {
                (int4(fields, &[("gptq", Int4Packing::Gptq), ("gptq_v2", Int4Packing::GptqV2)])?, INT4_SETTINGS)
            }
            Some("fp8") => (Self::Scaled(fp8(fields, [128, 128])?), FP8_SETTINGS),
            Some("mxfp8") => (Self::Scaled(fp8(fields, [1, 32])?), FP8_SETTINGS),
            Some("mxfp4") => (Self::Scaled(ScaledFormats::FP4), ""),
            Some("compressed-tensors") => return compressed_tensors::read(fields).map(Self::Scaled),
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => return model_opt::read(fields).map(Self::Scaled),
            None if fields.has("quant_algo") || fields.has("quantization") => {
                return model_opt::read(fields).map(Self::Scaled);
            }
            _ => return Err(fields.unsupported("quant_method")),
        };
        let known =
            || HARMLESS_SETTINGS.into_iter().chain(["quant_method", understood]).flat_map(str::split_whitespace);
        fields.unset_except(|key| key.starts_with("calibration_") || known().any(|known| known == key))?;
        Ok(quantization)
    }

    /// Reads the file in which ModelOpt keeps its settings, and adds them to the `canonical` text. Its newer versions
    /// repeat them in `config.json`.
    pub(super) fn read_beside(folder: &Path, canonical: &mut String) -> Result<Option<Self>> {
        let Some(fields) = ConfigFields::read_optional(folder, "hf_quant_config.json")? else { return Ok(None) };
        let formats = model_opt::read(&fields)?;
        canonical.push_str(&fields.canonical());
        Ok(Some(Self::Scaled(formats)))
    }

    /// Returns about how many bits a quantized weight takes in memory, with its scales. If formats are mixed, this is
    /// the narrowest, which is usually that of the experts.
    pub fn bits_per_weight(&self) -> f64 {
        match *self {
            Self::Int4 { group_size, .. } | Self::Marlin { group_size } => bits_with_scales(4, group_size),
            Self::Scaled(formats) => formats.bits,
        }
    }
}

const INT4_SETTINGS: &str = "act_bits backend bits checkpoint_format data_type desc_act dynamic format group_size is_marlin_format \
     pack_dtype version";

const FORMAT_KEYS: [&str; 3] = ["checkpoint_format", "format", "version"];

fn is_marlin(fields: &ConfigFields) -> Result<bool> {
    let mut is_named = fields.flag("is_marlin_format")?;
    for key in FORMAT_KEYS.into_iter().chain(["quant_method"]) {
        is_named |= lowercase(fields, key)?.as_deref() == Some("marlin");
    }
    Ok(is_named)
}

/// Marlin's packing has no room for zero points, or for the group of each input.
fn marlin(fields: &ConfigFields) -> Result<Quantization> {
    fields.only("sym", true)?;
    fields.unset(&["zero_point"])?;
    match int4(fields, &[("marlin", Int4Packing::Rows)])? {
        Quantization::Int4 { group_size, scattered, .. } if !scattered || group_size.is_none() => {
            Ok(Quantization::Marlin { group_size })
        }
        _ => Err(fields.unsupported("desc_act")),
    }
}

/// `formats` are the method's layouts by name, the usual one first.
fn int4(fields: &ConfigFields, formats: &[(&str, Int4Packing)]) -> Result<Quantization> {
    fields.only("bits", 4)?;
    fields.only("act_bits", 16)?;
    fields.only("data_type", "int")?;
    fields.only("pack_dtype", "int32")?;
    let mut named = None;
    for key in FORMAT_KEYS {
        if let Some(name) = lowercase(fields, key)? {
            let format = formats.iter().find(|format| format.0 == name);
            let agreeing = format.filter(|format| named.is_none_or(|earlier| earlier == format.1));
            named = Some(agreeing.ok_or_else(|| fields.unsupported(key))?.1);
        }
    }
    // Other back ends are only a choice of kernel. This one has a layout of its own.
    if lowercase(fields, "backend")?.as_deref() == Some("llm-awq") {
        return Err(fields.unsupported("backend"));
    }
    // A rule that begins with a minus leaves modules dense, which their tensors show. Others may change their settings.
    let rules: BTreeMap<String, Value> = fields.optional("dynamic")?.unwrap_or_default();
    if !rules.iter().all(|(rule, changes)| rule.starts_with("-:") || *changes == json!({})) {
        return Err(fields.unsupported("dynamic"));
    }
    Ok(Quantization::Int4 {
        packing: named.unwrap_or(formats[0].1),
        group_size: if fields.optional("group_size")? == Some(-1) { None } else { Some(fields.size("group_size")?) },
        scattered: fields.flag("desc_act")? && formats[0].1 != Int4Packing::Awq,
    })
}

const FP8_SETTINGS: &str = "activation_scheme expert_dtype fmt weight_block_size";

/// `usual_block` applies if the key for it is absent. Null stands for a scale for each tensor.
fn fp8(fields: &ConfigFields, usual_block: [usize; 2]) -> Result<ScaledFormats> {
    fields.only("fmt", "e4m3").or_else(|_| fields.only("fmt", "float8_e4m3fn"))?;
    fields.only("activation_scheme", "dynamic").or_else(|_| fields.only("activation_scheme", "static"))?;
    fields.only("expert_dtype", "fp8").or_else(|_| fields.only("expert_dtype", "fp4"))?;
    let key = "weight_block_size";
    let formats = ScaledFormats::bytes(if fields.has(key) { block_size(fields, key)? } else { Some(usual_block) });
    let has_fp4 = lowercase(fields, "expert_dtype")?.as_deref() == Some("fp4");
    Ok(if has_fp4 { formats.beside(ScaledFormats::FP4) } else { formats })
}
