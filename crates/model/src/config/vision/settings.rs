//! Defines the one description that every vision encoder is translated into.

use baton_kernels::Activation;
use baton_media::Processor;

use crate::config::{ConfigFields, NormStyle, Rope};
use crate::{Result, ensure};

#[derive(Clone, Debug)]
pub struct VisionConfig {
    pub processor: Processor,
    pub encoder: EncoderKind,
    pub hidden: usize,
    pub intermediate: usize,
    /// This many layers run, which may be fewer than the checkpoint has.
    pub layers: usize,
    pub heads: usize,
    pub norm: NormStyle,
    pub activation: Activation,
    pub attention_scale: f32,
    /// Queries and keys turn with their patch's row and column.
    pub rope: Option<Rope>,
    pub windows: Option<EncoderWindows>,
    /// The output of each of these layers is projected too, and added after the decoder's layer of that index.
    pub taps: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum EncoderKind {
    /// LLaVA has a class token and a norm before the layers, and a two-layer projector after them.
    /// LLaVA-NeXT also has an embedding that ends each row of an image.
    Llava { projector_activation: Activation, projector_bias: bool, has_newline: bool },
    /// Yi-VL is a LLaVA with norms in its projector.
    Yi,
    /// Qwen3-ASR convolves a spectrogram of this many bands, with this many channels.
    Audio { bands: usize, channels: usize },
    /// SmolVLM has a norm after the layers, and then projects each square of patches to one token.
    Idefics,
    /// Gemma 3 has a norm after the layers, and then projects the mean of each square of patches.
    Gemma3,
    /// Gemma 4 learns this many positions for each axis. Its small models clip their projections, and its large ones
    /// standardize the pooled patches.
    Gemma4 { positions: usize, clipped: bool, standardized: bool },
    /// Qwen2-VL and Qwen2.5-VL, of which the second has gated feed-forward blocks.
    Qwen2 { gated: bool },
    /// Qwen3-VL and Qwen3.5 stretch a square of learned positions, of this side, over each image.
    Qwen3 { position_side: usize },
}

/// In most layers a patch attends only within its window.
#[derive(Clone, Debug)]
pub struct EncoderWindows {
    /// The side is in patches.
    pub side: usize,
    pub full_layers: Vec<usize>,
}

impl VisionConfig {
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let heads = self.heads;
        ensure!(
            ranks <= heads,
            Unsupported,
            "--tp {ranks} is more than the {} encoder's {heads} attention heads",
            if self.processor.audio().is_some() { "audio" } else { "vision" }
        );
        Ok(())
    }

    /// Reads an encoder's sizes as CLIP spells them.
    pub(super) fn clip(fields: &ConfigFields, processor: Processor, encoder: EncoderKind) -> Result<Self> {
        fields.only("num_channels", 3)?;
        let keys = ["hidden_size", "num_hidden_layers", "num_attention_heads"];
        let (intermediate, norm) = (fields.size("intermediate_size")?, fields.positive("layer_norm_eps")?);
        let activation = fields.activation("hidden_act")?;
        Self::sized(fields, keys, processor, encoder, intermediate, NormStyle::layer(norm), activation)
    }

    /// Describes an encoder with full attention and no rotary encoding. The keys name its width, layers and heads.
    pub(super) fn sized(
        fields: &ConfigFields,
        [hidden_key, layers_key, heads_key]: [&str; 3],
        processor: Processor,
        encoder: EncoderKind,
        intermediate: usize,
        norm: NormStyle,
        activation: Activation,
    ) -> Result<Self> {
        let (hidden, heads) = (fields.size(hidden_key)?, fields.size(heads_key)?);
        if hidden % heads != 0 {
            return Err(fields.invalid(heads_key, &format!("must divide {hidden_key}")));
        }
        Ok(Self {
            processor,
            encoder,
            hidden,
            intermediate,
            layers: fields.size(layers_key)?,
            heads,
            norm,
            activation,
            attention_scale: ((hidden / heads) as f32).powf(-0.5),
            rope: None,
            windows: None,
            taps: Vec::new(),
        })
    }

    pub fn head_dim(&self) -> usize {
        self.hidden / self.heads
    }

    /// Returns how many rows come before the patches'.
    pub fn class_rows(&self) -> usize {
        usize::from(matches!(self.encoder, EncoderKind::Llava { .. } | EncoderKind::Yi))
    }

    /// No tile has more rows than this.
    pub fn most_rows(&self) -> usize {
        self.class_rows() + self.processor.most_tokens() * self.processor.patches().per_token()
    }
}
