//! The quantized checkpoint formats that can be read.

use baton_kernels::Int4Packing;

use super::Fields;
use crate::Result;

#[derive(Clone, Copy, Debug)]
pub enum Quantization {
    /// Without a group size, all inputs form one group.
    Int4 {
        packing: Int4Packing,
        group_size: Option<usize>,
    },
    Fp8 {
        block_outputs: usize,
        block_inputs: usize,
    },
}

impl Quantization {
    pub(super) fn read(fields: &Fields) -> Result<Self> {
        let lowercase = |key: &str| fields.optional::<String>(key).map(|name| name.map(|name| name.to_lowercase()));
        let packing = match lowercase("quant_method")?.as_deref() {
            Some("awq") => {
                fields.only("zero_point", true)?;
                let key = fields.spelling(["version", "format"]);
                match lowercase(key)?.as_deref() {
                    None | Some("gemm") => Int4Packing::Awq,
                    Some(_) => return Err(fields.unsupported(key)),
                }
            }
            Some("gptq") => {
                fields.unset(&["dynamic", "is_marlin_format"])?;
                fields.only("pack_dtype", "int32")?;
                let key = fields.spelling(["checkpoint_format", "format"]);
                match lowercase(key)?.as_deref() {
                    None | Some("gptq") => Int4Packing::Gptq,
                    Some("gptq_v2") => Int4Packing::GptqV2,
                    Some(_) => return Err(fields.unsupported(key)),
                }
            }
            Some("fp8") => {
                fields.only("fmt", "e4m3")?;
                fields.only("activation_scheme", "dynamic")?;
                return match fields.optional::<[usize; 2]>("weight_block_size")? {
                    Some([block_outputs @ (1..), block_inputs @ (1..)]) => {
                        Ok(Self::Fp8 { block_outputs, block_inputs })
                    }
                    _ => Err(fields.unsupported("weight_block_size")),
                };
            }
            _ => return Err(fields.unsupported("quant_method")),
        };
        fields.only("bits", 4)?;
        let group_size =
            if fields.optional("group_size")? == Some(-1) { None } else { Some(fields.size("group_size")?) };
        Ok(Self::Int4 { packing, group_size })
    }
}
