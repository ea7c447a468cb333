//! Computes the rotary position encoding, and the ways to stretch it over longer contexts.

use std::f32::consts::TAU;

use super::ConfigFields;
use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Each pair of dimensions turns by this many radians for each position.
    frequencies: Vec<f32>,
    /// The cosines and sines are multiplied by this.
    amplitude: f32,
    /// Pairs are neighbouring dimensions, not the two halves of a head.
    pub interleaved: bool,
    /// YaRN stretches the context to this length, which configurations often leave unstated. It is 0 without YaRN.
    pub stretched_length: usize,
    /// Under YaRN, DeepSeek multiplies attention scores by this.
    pub score_correction: f32,
    pub query_growth: Option<QueryGrowth>,
    /// Under M-RoPE each pair turns with a token's time (0), row (1) or column (2). Otherwise this is empty.
    pub axes: Vec<usize>,
    pub long: Option<LongRope>,
}

/// LongRoPE has other frequencies for a sequence that has outgrown the original context, at all of its positions.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    frequencies: Vec<f32>,
    pub original_length: usize,
    pub length: usize,
}

/// Mistral lengthens queries a little more with each multiple of the original context that lies before them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    strength: f32,
    context: usize,
}

impl QueryGrowth {
    pub fn scale(self, position: usize) -> f32 {
        1.0 + self.strength * ((1 + position / self.context) as f32).ln()
    }
}

impl Rope {
    fn plain(theta: f32, dims: usize) -> Self {
        Self {
            frequencies: (0..dims / 2).map(|pair| 1.0 / theta.powf(2.0 * pair as f32 / dims as f32)).collect(),
            amplitude: 1.0,
            interleaved: false,
            stretched_length: 0,
            score_correction: 1.0,
            query_growth: None,
            axes: Vec::new(),
            long: None,
        }
    }

    /// Turns the first half of a head's pairs with a patch's row, and the second with its column.
    pub(super) fn axial(theta: f32, head_dim: usize) -> Self {
        let half = Self::plain(theta, head_dim / 2);
        let axes = [1, 2].iter().flat_map(|&axis| half.frequencies.iter().map(move |_| axis)).collect();
        Self { frequencies: half.frequencies.repeat(2), axes, ..half }
    }

    /// Reads `rope_scaling` beside `rope_theta`, or the `rope_parameters` that replaced them.
    pub(super) fn read(fields: &ConfigFields, head_dim: usize) -> Result<Self> {
        let section = fields.section(fields.spelling(["rope_scaling", "rope_parameters"]))?;
        let newer = fields.section("rope_parameters")?;
        let setting = |key: &str| {
            for source in section.iter().chain(&newer) {
                if let Some(value) = source.optional_positive(key)? {
                    return Ok(value);
                }
            }
            fields.positive(key)
        };
        let theta = setting("rope_theta")?;
        // MLA and MiniMax count the dimensions that rotate, and a factor beside that count only repeats it.
        let is_minimax = fields.optional::<String>("model_type")?.is_some_and(|name| name.starts_with("minimax"));
        let counted = fields.optional_size(if is_minimax { "rotary_dim" } else { "qk_rope_head_dim" })?;
        let dims = counted.unwrap_or((head_dim as f64 * f64::from(setting("partial_rotary_factor")?) + 1e-4) as usize);
        if dims == 0 || dims > head_dim || !dims.is_multiple_of(2) || !head_dim.is_multiple_of(2) {
            return Err(fields.invalid("head_dim", &format!("is {head_dim}, and {dims} of it cannot rotate in pairs")));
        }
        let mut rope = Self::plain(theta, dims);
        let Some(scaling) = section else { return Ok(rope) };
        scaling.unset(&["full_attention", "sliding_attention"])?;
        if let Some(strength) = scaling.optional::<f32>("llama_4_scaling_beta")?.filter(|strength| *strength != 0.0) {
            let context = scaling.size("original_max_position_embeddings")?;
            rope.query_growth = Some(QueryGrowth { strength, context });
        }
        let type_key = scaling.spelling(["rope_type", "type"]);
        match scaling.optional::<String>(type_key)?.as_deref() {
            // M-RoPE differs from the plain encoding only in a prompt with images.
            None | Some("default" | "mrope") => {}
            Some("linear") => rope.slow_down(scaling.positive("factor")?, |_, _| 1.0),
            Some("longrope" | "su") => rope.long_rope(fields, &scaling)?,
            Some("proportional") => rope.proportional(&scaling, theta, head_dim)?,
            Some("llama3") => rope.llama3(&scaling)?,
            Some("yarn") => rope.yarn(&scaling, theta, fields.size("max_position_embeddings")?)?,
            Some(_) => return Err(scaling.unsupported(type_key)),
        }
        Ok(rope)
    }

    /// Moves each frequency some of the way, from 0 to 1, towards being `factor` times slower.
    fn slow_down(&mut self, factor: f32, how_far: impl Fn(f32, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = how_far(pair as f32, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * share + *frequency * (1.0 - share);
        }
    }

    fn long_rope(&mut self, fields: &ConfigFields, scaling: &ConfigFields) -> Result<()> {
        scaling.unset(&["short_mscale", "long_mscale"])?;
        let slowed = |key: &str| {
            let factors: Vec<f32> = scaling.required(key)?;
            if factors.len() != self.frequencies.len() || !factors.iter().all(|factor| factor.is_normal()) {
                return Err(scaling.invalid(key, &format!("must have {} numbers besides 0", self.frequencies.len())));
            }
            Ok(Vec::from_iter(self.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor)))
        };
        let (short, frequencies) = (slowed("short_factor")?, slowed("long_factor")?);
        let (key, length) = ("original_max_position_embeddings", fields.size("max_position_embeddings")?);
        let original_length = fields.optional_size(key)?.map_or_else(|| scaling.size(key), Ok)?;
        let factor = scaling.optional_positive("factor")?.unwrap_or(length as f32 / original_length as f32);
        let usual = (1.0 + factor.max(1.0).ln() / (original_length.max(2) as f32).ln()).sqrt();
        self.amplitude = scaling.optional_positive("attention_factor")?.unwrap_or(usual);
        self.frequencies = short;
        self.long = (length > original_length).then_some(LongRope { frequencies, original_length, length });
        Ok(())
    }

    /// Takes LongRoPE's frequencies for long sequences.
    pub fn lengthen(&mut self) {
        if let Some(long) = self.long.take() {
            self.frequencies = long.frequencies;
        }
    }

    /// Pairs span the whole head, and have the frequencies that they would if all of them turned. The rest stand still.
    fn proportional(&mut self, scaling: &ConfigFields, theta: f32, head_dim: usize) -> Result<()> {
        let (turning, factor) = (self.frequencies.len(), scaling.optional_positive("factor")?.unwrap_or(1.0));
        let frequency = |pair: usize| 1.0 / theta.powf(2.0 * pair as f32 / head_dim as f32) / factor;
        self.frequencies = (0..turning).map(frequency).collect();
        self.frequencies.resize(head_dim / 2, 0.0);
        Ok(())
    }

    fn llama3(&mut self, scaling: &ConfigFields) -> Result<()> {
        let (low, high) = (scaling.positive("low_freq_factor")?, scaling.positive("high_freq_factor")?);
        let context = scaling.size("original_max_position_embeddings")? as f32;
        let width = (high - low).max(f32::MIN_POSITIVE);
        self.slow_down(scaling.positive("factor")?, |_, frequency| (high - context * frequency / TAU) / width);
        Ok(())
    }

    fn yarn(&mut self, scaling: &ConfigFields, theta: f32, max_length: usize) -> Result<()> {
        let context = scaling.optional_size("original_max_position_embeddings")?.unwrap_or(max_length) as f32;
        let factor = scaling.optional_positive("factor")?.unwrap_or(max_length as f32 / context);
        let nonzero = |key: &str| scaling.optional::<f32>(key).map(|value| value.filter(|value| *value != 0.0));

        // Pairs that turn more than `beta_fast` times in the original context stay; those under `beta_slow` slow fully.
        let dims = self.dims() as f32;
        let pair_with_turns = |turns: f32| dims * (context / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut first = pair_with_turns(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with_turns(nonzero("beta_slow")?.unwrap_or(1.0));
        if scaling.optional("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(dims - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        self.slow_down(factor, |pair, _| (pair - first) / width);

        let gain = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
        let all_dims = nonzero("mscale_all_dim")?;
        self.amplitude = match (scaling.optional_positive("attention_factor")?, nonzero("mscale")?, all_dims) {
            (Some(stated), ..) => stated,
            (None, Some(rotated), Some(all)) => gain(rotated) / gain(all),
            _ => gain(1.0),
        };
        self.score_correction = all_dims.map_or(1.0, |all| gain(all).powi(2));
        self.stretched_length = (context * factor).min(u32::MAX as f32) as usize;
        Ok(())
    }

    /// Returns how many dimensions of a head rotate.
    pub fn dims(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Returns a row for each position: each pair's cosine, then each pair's sine.
    pub fn table(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let mut table = Vec::new();
        for position in positions {
            let start = table.len();
            table.resize(start + self.dims(), 0.0);
            let (cosines, sines) = table[start..].split_at_mut(self.frequencies.len());
            for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
                // Models were trained on angles rounded to 32 bits.
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (*cosine, *sine) = (cos as f32 * self.amplitude, sin as f32 * self.amplitude);
            }
        }
        table
    }
}
