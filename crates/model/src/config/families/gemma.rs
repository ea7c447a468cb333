//! Describes the Gemma families.

use baton_kernels::Activation;

use super::DecoderFamily;
use super::settings::{attention_bias, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, Residual};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "gemma",
        class: "Gemma",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_act": "gelu_pytorch_tanh"}"#,
        describe: gemma,
    },
    DecoderFamily {
        model_type: "gemma2",
        class: "Gemma2",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh",
                      "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50,
                      "final_logit_softcapping": 30}"#,
        describe: gemma2,
    },
];

fn gemma(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm.offset = 1.0;
    model.embedding_scale = (model.hidden as f32).sqrt();
    // The first releases say "gelu" and were trained with the tanh form.
    if fields.activation("hidden_act")? == Activation::Gelu {
        model.each_mlp(|_, mlp| mlp.activation = Activation::GeluTanh);
    }
    attention_bias(fields, model)
}

fn gemma2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    gemma(fields, model)?;
    let activation = fields.activation("hidden_activation")?;
    model.each_mlp(|_, mlp| mlp.activation = activation);
    model.residual = Residual::Sandwich {
        after_attention: "post_attention_layernorm",
        before_mlp: "pre_feedforward_layernorm",
        after_mlp: "post_feedforward_layernorm",
    };
    let scale = fields.positive("query_pre_attn_scalar")?.powf(-0.5);
    let soft_cap = fields.optional_positive("attn_logit_softcapping")?;
    model.each_attention(|_, attention| (attention.scale, attention.soft_cap) = (scale, soft_cap));
    model.logit_cap = fields.optional_positive("final_logit_softcapping")?;
    slide(fields, model, |layer| layer % 2 == 0)
}
