//! Describes a layer's feed-forward block, with or without experts.

use baton_kernels::{Activation, ExpertScoring, Routing};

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
}

impl Projections {
    pub const LLAMA: Self = Self::Separate { gate: "gate_proj", up: "up_proj", down: "down_proj" };
    pub const NUMBERED: Self = Self::Separate { gate: "w1", up: "w3", down: "w2" };
    pub const FUSED: Self = Self::Fused { gate_up: "gate_up_proj", down: "down_proj" };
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

/// The names in it follow the block's own.
#[derive(Clone, Debug)]
pub struct MoeConfig {
    pub name: &'static str,
    pub count: usize,
    /// An expert's number follows this block's name.
    pub expert: MlpConfig,
    pub router: &'static str,
    /// The routing's bias is a tensor, so it is set only when the layer is loaded.
    pub routing: Routing,
    /// This names that tensor.
    pub selection_bias: Option<&'static str>,
    pub shared: Option<SharedExpert>,
}

/// An expert that every token visits.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub mlp: MlpConfig,
    /// If set, its output is weighted by a sigmoid of the input.
    pub gated: bool,
}

impl MoeConfig {
    /// Reads a block with softmax routing and no shared expert. `count_keys` are the spellings of the number of experts.
    pub(super) fn read(fields: &ConfigFields, count_keys: [&str; 2], size_key: &str) -> Result<Self> {
        let (count, top_k) = (fields.size(fields.spelling(count_keys))?, fields.size("num_experts_per_tok")?);
        if top_k > count {
            return Err(fields.invalid("num_experts_per_tok", "is more than the number of experts"));
        }
        let routing = Routing {
            scoring: ExpertScoring::Softmax,
            top_k,
            bias: None,
            groups: 1,
            top_groups: 1,
            group_score_experts: 1,
            normalize: fields.flag("norm_topk_prob")?,
            scale: 1.0,
        };
        let expert = MlpConfig { name: "experts", ..MlpConfig::read(fields, size_key)? };
        Ok(Self { name: "mlp", count, expert, router: "gate", routing, selection_bias: None, shared: None })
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
