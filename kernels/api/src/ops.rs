//! Defines the settings of the operations in [`Backend`](crate::Backend).

use baton_kv::KvType;

use crate::{ChosenKeys, Entries, EntryHeads, EntryReach, KvHeads, KvPlace, Result, View, require};

/// Says how a product reaches its output: `output = (product + bias) * scale`, plus the old output if `accumulate`.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// The bias is one row, as wide as the output.
    pub bias: Option<View>,
    pub scale: f32,
    pub accumulate: bool,
}

impl Epilogue {
    pub const STORE: Self = Self { bias: None, scale: 1.0, accumulate: false };
    pub const ADD: Self = Self { accumulate: true, ..Self::STORE };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// This is the exact form, with `erf`.
    Gelu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
    Sigmoid,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    /// Limits `x` to a range, whose ends may be infinite.
    Clamp {
        least: f32,
        most: f32,
    },
    /// `max(x, 0)` squared.
    ReluSquared,
    /// gpt-oss's gate: `x * sigmoid(slope * x)`, with `x` at most `limit`. The value that it gates is first clamped to
    /// `±limit`, and raised by 1.
    ClampedSwiglu {
        slope: f32,
        limit: f32,
    },
    /// SiLU of `x`, which is at most this limit. The value that it gates is first clamped to `±limit`.
    ClampedSilu(f32),
}

/// Rotates dimensions `start..start + table.columns` of every head.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    /// The table has a row for each row of the step, with the cosine of each pair's angle and then the sine of each.
    pub table: View,
    pub start: usize,
    /// If set, a pair is two neighbouring dimensions. Otherwise pair `i` is dimension `i` of each half of the rotated
    /// range.
    pub interleaved: bool,
}

impl Rotary {
    /// Checks that a view is made of heads that have the rotated dimensions.
    pub fn check(&self, heads: View, head_dim: usize) -> Result<()> {
        let Self { table, start, .. } = *self;
        require!(head_dim > 0 && heads.columns.is_multiple_of(head_dim), "{heads:?} has no heads of {head_dim}");
        let fits = table.columns.is_multiple_of(2) && start + table.columns <= head_dim;
        require!(fits, "cannot rotate {} dimensions from {start} of {head_dim}", table.columns);
        Ok(())
    }
}

/// Causal attention over a layer's pages. Query head `h` reads KV head `h / group`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub place: KvPlace,
    /// This many query heads share each KV head.
    pub group: usize,
    pub scale: f32,
    /// A query sees this many keys up to its own, that one included.
    pub window: Option<usize>,
    /// No query sees this many keys at the start of its sequence, except its own.
    pub skipped_keys: usize,
    /// The cap is applied after the scale.
    pub soft_cap: Option<f32>,
    /// A later query than this has its scores multiplied, after the cap, by the logarithm of its position to this base.
    /// It needs a cap, since without one the queries themselves can be scaled.
    pub growth_start: Option<usize>,
    /// This row has a logit for each query head, which joins the softmax unscaled and has no value.
    pub sinks: Option<View>,
    /// If set, a row also sees the later ones of its [bidirectional range](crate::SequenceRows::bidirectional).
    pub bidirectional: bool,
    /// With this, a row sees only the keys that an index chose.
    pub chosen: Option<ChosenKeys>,
    /// A row sees these too, before the tokens of its window.
    pub entries: Option<Entries>,
}

impl Attention {
    /// Makes attention in which a query sees all keys up to its own.
    pub const fn new(place: KvPlace, group: usize, scale: f32) -> Self {
        Self {
            place,
            group,
            scale,
            window: None,
            skipped_keys: 0,
            soft_cap: None,
            growth_start: None,
            sinks: None,
            bidirectional: false,
            chosen: None,
            entries: None,
        }
    }

    /// Returns the factor for the capped scores of the query at `position`.
    #[inline]
    pub fn growth(&self, position: usize) -> f32 {
        self.growth_start
            .filter(|&start| position > start)
            .map_or(1.0, |start| (position as f64).log(start as f64) as f32)
    }

    /// Checks entries against the window, which has the heads `kv`, in a step of `rows` rows.
    pub fn check_entries(&self, entries: Entries, kv: &KvHeads, heads: &EntryHeads, rows: usize) -> Result<EntryReach> {
        let is_plain = self.skipped_keys == 0 && !self.bidirectional && self.chosen.is_none();
        require!(is_plain && self.window.is_some(), "entries need a window, and no other limit on its keys");
        require!(self.growth_start.is_none(), "scores cannot grow beside entries");
        require!(kv.layout == heads.kv.layout, "{entries:?} are not like the keys of their window");
        let fits = entries.chosen.is_none_or(|it| it.rows == rows && it.columns > 0 && !it.is_bf16);
        require!(fits, "{entries:?} does not fit {rows} rows");
        let top = entries.chosen.map_or(usize::MAX, |chosen| chosen.columns);
        Ok(EntryReach { ratio: entries.ratio, top, window: self.window.unwrap_or(0) })
    }

    /// Checks that the settings go together, and any chosen keys against a step of `rows` rows.
    pub fn check_chosen(&self, kv: &KvHeads, rows: usize) -> Result<()> {
        let can_grow = |start| start > 1 && self.soft_cap.is_some() && self.chosen.is_none();
        require!(self.growth_start.is_none_or(can_grow), "scores grow only from position 2, with a cap and no index");
        let Some(chosen) = self.chosen else { return Ok(()) };
        let is_plain = self.window.is_none() && self.skipped_keys == 0 && !self.bidirectional;
        require!(is_plain, "chosen keys cannot be combined with a window, skipped keys or bidirectional ranges");
        chosen.check(kv, rows)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertScoring {
    Softmax,
    Sigmoid,
    /// `sqrt(ln(1 + exp(x)))`.
    SqrtSoftplus,
}

/// How router logits become a choice of experts. Ties go to the lowest index.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub scoring: ExpertScoring,
    pub top_k: usize,
    /// This row is added to the scores for choosing experts, but not for weighting them.
    pub bias: Option<View>,
    /// Experts form this many equal groups (1 for no limit) and come only from the best `top_groups`.
    pub groups: usize,
    pub top_groups: usize,
    /// A group's score is the sum of this many of its best experts' scores: 1 in DeepSeek-V2, and 2 in V3.
    pub group_score_experts: usize,
    /// If set, the chosen weights are divided by their sum before `scale` is applied.
    pub normalize: bool,
    pub scale: f32,
    /// This row has a last factor for each expert's weight.
    pub expert_scales: Option<View>,
    /// This has the numbers of each row's experts, in `top_k` columns. The scores then only weigh them.
    pub fixed: Option<View>,
}

impl Routing {
    /// Takes the `top_k` best of all experts, weighted by the softmax of the logits.
    pub const fn softmax(top_k: usize) -> Self {
        Self {
            scoring: ExpertScoring::Softmax,
            top_k,
            bias: None,
            groups: 1,
            top_groups: 1,
            group_score_experts: 1,
            normalize: false,
            scale: 1.0,
            expert_scales: None,
            fixed: None,
        }
    }
}

/// The sizes that decide which attention kernel can serve a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HeadShape {
    pub key_dim: usize,
    /// This is 0 for MLA, whose keys also serve as values.
    pub value_dim: usize,
    pub output_dim: usize,
    /// This many query heads share each KV head.
    pub group: usize,
    pub kv_type: KvType,
}

impl HeadShape {
    /// An encoder's keys and values are not cached, so the KV type does not apply to them.
    pub fn of_encoder(dim: usize) -> Self {
        Self { key_dim: dim, value_dim: dim, output_dim: dim, group: 1, kv_type: KvType::Bf16 }
    }
}

/// What a model will ask of its back end, besides products with the matrices that it has loaded.
#[derive(Clone, Debug, Default)]
pub struct ModelShapes {
    /// No step has more rows than this.
    pub step_rows: usize,
    pub attention: Vec<HeadShape>,
}
