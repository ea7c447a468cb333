//! Describes a layer's feed-forward block, with or without experts.

use baton_kernels::{Activation, Routing};

use super::ConfigFields;
use crate::Result;

#[derive(Clone, Copy, Debug)]
pub struct MlpConfig {
    pub name: &'static str,
    pub projections: Projections,
    pub intermediate: usize,
    pub activation: Activation,
    pub bias: bool,
}

/// What a block's projections are called.
#[derive(Clone, Copy, Debug)]
pub enum Projections {
    Separate {
        gate: &'static str,
        up: &'static str,
        down: &'static str,
    },
    /// One tensor has the gate's outputs, and then the up projection's.
    Fused {
        gate_up: &'static str,
        down: &'static str,
    },
    /// The up projection's outputs are activated themselves.
    Ungated {
        up: &'static str,
        down: &'static str,
    },
}

impl Projections {
    pub const LLAMA: Self = Self::Separate { gate: "gate_proj", up: "up_proj", down: "down_proj" };
    pub const NUMBERED: Self = Self::Separate { gate: "w1", up: "w3", down: "w2" };
    pub const FUSED: Self = Self::Fused { gate_up: "gate_up_proj", down: "down_proj" };
    pub const UNGATED: Self = Self::Ungated { up: "up_proj", down: "down_proj" };

    /// Returns how many outputs of the first projection make one input of the last.
    pub fn sides(self) -> usize {
        if matches!(self, Self::Ungated { .. }) { 1 } else { 2 }
    }

    /// Returns the names of the first and the last projection in a checkpoint that stacks its experts.
    pub fn stacked_names(self) -> [&'static str; 2] {
        match self {
            Self::Separate { .. } => Self::FUSED.stacked_names(),
            Self::Fused { gate_up: first, down } | Self::Ungated { up: first, down } => [first, down],
        }
    }
}

impl MlpConfig {
    /// Reads a Llama's block without biases, whose width is the setting `size_key`.
    pub(super) fn read(fields: &ConfigFields, size_key: &str) -> Result<Self> {
        Ok(Self {
            name: "mlp",
            projections: Projections::LLAMA,
            intermediate: fields.size(size_key)?,
            activation: fields.activation("hidden_act")?,
            bias: false,
        })
    }
}

/// The names in it follow the block's own. An empty name is left out of a tensor's path.
#[derive(Clone, Debug)]
pub struct MoeConfig {
    pub name: &'static str,
    pub count: usize,
    /// An expert's number follows this block's name, unless the checkpoint stacks all experts in one tensor.
    pub expert: MlpConfig,
    /// In a stacked tensor the gate's outputs alternate with the up projection's.
    pub interleaved: bool,
    pub latent: Option<ExpertLatent>,
    pub router: &'static str,
    /// The router adds a bias to its logits.
    pub router_bias: bool,
    /// The logits have this soft cap.
    pub router_cap: Option<f32>,
    /// The routing's rows are tensors, so they are set only when the layer is loaded.
    pub routing: Routing,
    /// These two name those tensors.
    pub selection_bias: Option<&'static str>,
    pub expert_scales: Option<&'static str>,
    pub token_experts: Option<TokenExperts>,
    pub shared: Option<SharedExpert>,
    /// The sum of the routed and the shared experts is multiplied by this.
    pub output_scale: f32,
}

/// A tensor that lists the experts of each token of the vocabulary. The router then only weighs them.
#[derive(Clone, Copy, Debug)]
pub struct TokenExperts {
    pub name: &'static str,
    pub vocab: usize,
}

/// The projections to and from a narrower space in which the routed experts work.
#[derive(Clone, Copy, Debug)]
pub struct ExpertLatent {
    pub width: usize,
    pub first: &'static str,
    pub last: &'static str,
    pub bias: bool,
}

/// An expert that every token visits.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub mlp: MlpConfig,
    /// If set, its output is weighted by a sigmoid of the input.
    pub gated: bool,
    /// If set, its name follows the layer's, beside the block's.
    pub beside: bool,
}

impl SharedExpert {
    pub fn new(mlp: MlpConfig) -> Self {
        Self { mlp, gated: false, beside: false }
    }
}

impl MoeConfig {
    /// Reads a block with softmax routing and no shared expert. `count_keys` are the spellings of the number of experts.
    pub(super) fn read(fields: &ConfigFields, count_keys: [&str; 2], size_key: &str) -> Result<Self> {
        let count = fields.size(fields.spelling(count_keys))?;
        Self::read_with(fields, count, "num_experts_per_tok", MlpConfig::read(fields, size_key)?)
    }

    /// Does the same for `count` experts that are like `expert`.
    pub(super) fn read_with(fields: &ConfigFields, count: usize, top_k_key: &str, expert: MlpConfig) -> Result<Self> {
        let top_k = fields.size(top_k_key)?;
        if top_k > count {
            return Err(fields.invalid(top_k_key, "is more than the number of experts"));
        }
        Ok(Self {
            name: "mlp",
            count,
            expert: MlpConfig { name: "experts", ..expert },
            interleaved: false,
            latent: None,
            router: "gate",
            router_bias: false,
            router_cap: None,
            routing: Routing { normalize: fields.flag("norm_topk_prob")?, ..Routing::softmax(top_k) },
            selection_bias: None,
            expert_scales: None,
            token_experts: None,
            shared: None,
            output_scale: 1.0,
        })
    }

    /// Takes experts only from the best groups. A group's score is the sum of its best `group_score_experts`.
    pub(super) fn limit_to_groups(&mut self, fields: &ConfigFields, group_score_experts: usize) -> Result<()> {
        let (groups, top_groups) = (fields.size("n_group")?, fields.size("topk_group")?);
        let group_size = self.count / groups;
        if !self.count.is_multiple_of(groups) || group_size < group_score_experts {
            return Err(fields.invalid("n_group", "does not divide the experts into groups"));
        }
        if top_groups > groups || top_groups * group_size < self.routing.top_k {
            return Err(fields.invalid("topk_group", "does not fit n_group and num_experts_per_tok"));
        }
        self.routing = Routing { groups, top_groups, group_score_experts, ..self.routing };
        Ok(())
    }
}
