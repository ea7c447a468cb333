//! Lists the families whose makers spell `config.json` in a way of their own, or end answers only in their Python code.

use super::{chatglm, dbrx, grok, qwen1};
use crate::Result;
use crate::config::ConfigFields;

pub struct OwnSpelling {
    model_type: &'static str,
    /// These generate text, whatever they are called and whichever `model_type` stands beside them.
    architectures: &'static [&'static str],
    /// This adds the settings under the keys that a Llama has.
    respell: fn(&ConfigFields) -> Result<ConfigFields>,
    /// These special tokens end an answer, if the tokenizer has them.
    pub turn_ends: &'static [&'static str],
}

const OWN_SPELLINGS: &[OwnSpelling] = &[
    OwnSpelling {
        model_type: "chatglm",
        architectures: &["ChatGLMModel", "ChatGLMForConditionalGeneration"],
        respell: chatglm::respell,
        turn_ends: &["<|user|>", "<|observation|>"],
    },
    OwnSpelling { model_type: "dbrx", architectures: &[], respell: dbrx::respell, turn_ends: &["<|im_end|>"] },
    OwnSpelling {
        model_type: "ernie4_5",
        architectures: &["Ernie4_5_ForCausalLM"],
        respell: |fields| Ok(fields.clone()),
        turn_ends: &[],
    },
    // Grok 2 gives its type as `git`, which is another model's.
    OwnSpelling {
        model_type: "grok-1",
        architectures: &["Grok1ForCausalLM", "Grok1ModelForCausalLM"],
        respell: grok::respell,
        turn_ends: &["[EOS]", "<|eos|>", "<|separator|>"],
    },
    OwnSpelling {
        model_type: "qwen",
        architectures: &["QWenLMHeadModel"],
        respell: qwen1::respell,
        turn_ends: &["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    },
];

impl OwnSpelling {
    pub fn find(model_type: &str, architectures: &[String]) -> Option<&'static Self> {
        OWN_SPELLINGS
            .iter()
            .find(|own| own.model_type == model_type || architectures.iter().any(|name| own.names(name)))
    }

    fn names(&self, architecture: &str) -> bool {
        self.architectures.contains(&architecture)
    }

    /// Returns the settings as the family reads them, and the architectures that it has yet to check.
    pub fn apply(&self, fields: &ConfigFields, architectures: &[String]) -> Result<(ConfigFields, Vec<String>)> {
        let others = architectures.iter().filter(|name| !self.names(name)).cloned().collect();
        Ok(((self.respell)(fields)?.with("model_type", self.model_type), others))
    }
}
