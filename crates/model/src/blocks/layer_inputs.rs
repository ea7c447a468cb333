//! Implements per-layer embeddings. The first stage computes every layer's input for a step's tokens, and each layer
//! gates its own into the residual stream.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use baton_kernels::{Activation, Epilogue, MatrixId, Norm, RowToken, Storage, View};

use super::vocabulary::TokenEmbedding;
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, LayerInputsConfig};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

pub struct LayerInputs {
    /// Only the first stage has these weights.
    source: Option<InputSource>,
    /// A row has the inputs of all the model's layers, side by side.
    inputs: ScratchBuffer,
    /// These are the columns of this stage's layers.
    own: Range<usize>,
    narrowed: ScratchBuffer,
}

/// An input is the sum of a token's row in a table of its own, and a projection of its embedding.
struct InputSource {
    table: TokenEmbedding,
    image_token: u32,
    projection: MatrixId,
    norm: Norm,
    projected: ScratchBuffer,
}

fn all_inputs(loader: &mut WeightLoader, model: &DecoderConfig, width: usize) -> ScratchBuffer {
    loader.buffer(ScratchSlot::LayerInputs, model.layers.len() * width)
}

impl LayerInputs {
    pub fn load(
        loader: &mut WeightLoader,
        model: &DecoderConfig,
        config: LayerInputsConfig,
        slice: &Slice,
    ) -> Result<Self> {
        let source = loader.shard.is_first_stage().then(|| InputSource::load(loader, model, config));
        Ok(Self {
            source: source.transpose()?,
            inputs: all_inputs(loader, model, config.width),
            own: slice.layers.start * config.width..slice.layers.end * config.width,
            narrowed: loader.buffer(ScratchSlot::Small, config.width),
        })
    }

    /// Computes the inputs from the tokens and their embeddings, or takes them from the stage before.
    pub fn begin(
        &self,
        pass: &mut ForwardPass,
        tokens: &[RowToken],
        image_rows: &[Range<usize>],
        embedded: View,
    ) -> Result<()> {
        let inputs = pass.view(self.inputs, tokens.len());
        match &self.source {
            Some(source) => source.run(pass, tokens, image_rows, embedded, inputs),
            None => pass.links.receive(pass.backend, inputs.columns(self.own.start..inputs.columns)),
        }
    }

    /// Sends the next stage the inputs of all later layers.
    pub fn send(&self, pass: &mut ForwardPass, rows: usize) -> Result<()> {
        let inputs = pass.view(self.inputs, rows);
        pass.links.send(pass.backend, inputs.columns(self.own.end..inputs.columns))
    }

    /// Moves the last layer's inputs for the rows that are `kept` to the front.
    pub fn narrow_last(&self, pass: &mut ForwardPass, rows: usize, kept: &[u32]) -> Result<()> {
        let (inputs, narrowed) = (pass.view(self.inputs, rows), pass.view(self.narrowed, kept.len()));
        let last = inputs.columns(inputs.columns - narrowed.columns..inputs.columns);
        pass.backend.gather(last, kept, narrowed)?;
        Ok(pass.backend.copy(narrowed, 1.0, last.rows(0..kept.len()))?)
    }
}

impl InputSource {
    fn load(loader: &mut WeightLoader, model: &DecoderConfig, config: LayerInputsConfig) -> Result<Self> {
        let (prefix, columns) = (loader.prefix, model.layers.len() * config.width);
        let table = [loader.share(format!("{prefix}embed_tokens_per_layer"), model.vocab)?];
        let table = loader.matrix(&table, columns, Storage::Native)?;
        let projection = [loader.share(format!("{prefix}per_layer_model_projection"), columns)?];
        Ok(Self {
            table: TokenEmbedding::new(loader, table, [model.vocab, columns], (config.width as f32).sqrt()),
            image_token: config.image_token,
            projection: loader.matrix(&projection, model.hidden, loader.storage)?,
            norm: loader.norm(&format!("{prefix}per_layer_projection_norm"), config.width, model.norm)?,
            projected: loader.buffer(ScratchSlot::Projected, columns),
        })
    }

    fn run(
        &self,
        pass: &mut ForwardPass,
        tokens: &[RowToken],
        image_rows: &[Range<usize>],
        embedded: View,
        inputs: View,
    ) -> Result<()> {
        let mut tokens = tokens.to_vec();
        for rows in image_rows {
            tokens[rows.clone()].fill(RowToken::Known(self.image_token));
        }
        self.table.run(pass, &tokens, inputs)?;
        let projected = pass.view(self.projected, inputs.rows);
        let scaled = Epilogue { scale: (embedded.columns as f32).powf(-0.5), ..Epilogue::STORE };
        pass.backend.matmul(embedded, self.projection, scaled, pass.own(projected))?;
        pass.gather_shares(projected)?;
        pass.backend.add_normalized(projected, &self.norm, inputs, None)?;
        Ok(pass.backend.copy(inputs, FRAC_1_SQRT_2, inputs)?)
    }
}

/// The block with which one layer takes its input.
pub struct LayerInputBlock {
    gate: Linear,
    activation: Activation,
    projection: Linear,
    pub output_norm: Norm,
    inputs: ScratchBuffer,
    columns: Range<usize>,
    projected: ScratchBuffer,
    activated: ScratchBuffer,
}

impl LayerInputBlock {
    pub fn load(
        loader: &mut WeightLoader,
        layer: &str,
        model: &DecoderConfig,
        LayerInputsConfig { width, activation, .. }: LayerInputsConfig,
        index: usize,
    ) -> Result<Self> {
        let gate = loader.shared_linear(format!("{layer}.per_layer_input_gate"), model.hidden, width, false)?;
        Ok(Self {
            gate,
            activation,
            projection: loader.shared_linear(format!("{layer}.per_layer_projection"), width, model.hidden, false)?,
            output_norm: loader.norm(&format!("{layer}.post_per_layer_input_norm"), model.hidden, model.norm)?,
            inputs: all_inputs(loader, model, width),
            columns: index * width..(index + 1) * width,
            projected: loader.buffer(ScratchSlot::Projected, gate.outputs),
            activated: loader.buffer(ScratchSlot::Activated, width).bf16(),
        })
    }

    pub fn run(&self, pass: &mut ForwardPass, residual: View, mode: WriteMode, output: View) -> Result<()> {
        let gate = pass.project_into(residual, &self.gate, self.projected)?;
        let input = pass.view(self.inputs, residual.rows).columns(self.columns.clone());
        let activated = pass.view(self.activated, residual.rows);
        pass.backend.activate(gate, self.activation, Some(pass.own(input)), pass.own(activated))?;
        pass.gather_shares(activated)?;
        pass.project_shared(activated, &self.projection, mode, output)
    }
}
