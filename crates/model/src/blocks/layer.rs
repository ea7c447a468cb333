//! Runs one decoder layer. It has three parts (store, mix and finish), because in the last layer a row that gives no
//! output needs only the first.

use baton_kernels::{Norm, View};

use super::dense_and_moe::DenseAndMoe;
use super::layer_inputs::LayerInputBlock;
use super::mixer::Mixer;
use super::mlp::Mlp;
use super::moe::MoeBlock;
use super::ngrams::NgramBlock;
use super::rotary::RowPositions;
use super::{ForwardPass, StreamConnection, StreamReader, WriteMode, load_input_norm};
use crate::config::{DecoderConfig, FeedForwardConfig, LayerConfig, Residual};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

enum FeedForward {
    Dense(Mlp),
    Moe(Box<MoeBlock>),
    Both(Box<DenseAndMoe>),
}

impl FeedForward {
    fn run(&self, pass: &mut ForwardPass, residual: View, normed: View, mode: WriteMode, output: View) -> Result<()> {
        match self {
            Self::Dense(block) => block.run(pass, normed, mode, output),
            Self::Moe(block) => block.run(pass, normed, mode, output),
            Self::Both(blocks) => blocks.run(pass, residual, normed, output),
        }
    }
}

pub struct DecoderLayer {
    ngrams: Option<Box<NgramBlock>>,
    input_norm: Norm,
    mixer: Option<Mixer>,
    after_attention: Option<Norm>,
    /// This is `None` if the feed-forward block takes the same input as attention.
    before_mlp: Option<Norm>,
    feed_forward: Option<FeedForward>,
    after_mlp: Option<Norm>,
    layer_input: Option<LayerInputBlock>,
    /// With several residual streams, these connect the mixer and the feed-forward block to them.
    connections: Option<Box<[StreamConnection; 2]>>,
    residual_scale: f32,
    /// The layer ends by multiplying the residual stream by this.
    scalar: Option<f32>,
    normed: ScratchBuffer,
    delta: ScratchBuffer,
}

impl DecoderLayer {
    pub fn load(loader: &mut WeightLoader, model: &DecoderConfig, slice: &Slice, index: usize) -> Result<Self> {
        Self::load_named(loader, &format!("{}{}.{index}", loader.prefix, model.layers_name), model, slice, index)
    }

    /// Loads layer `index` from the tensors whose names begin with `name`.
    pub fn load_named(
        loader: &mut WeightLoader,
        name: &str,
        model: &DecoderConfig,
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let after_block = model.after_block_norm.unwrap_or(model.norm);
        let norms = match model.residual {
            Residual::Sequential => [None, Some((model.names.mlp_norm, model.norm)), None],
            Residual::Parallel => [None; 3],
            Residual::Sandwich { after_attention, before_mlp, after_mlp } => {
                [(after_attention, after_block), (before_mlp, model.norm), (after_mlp, after_block)].map(Some)
            }
        };
        let mut norm =
            |(norm_name, style): (&str, _)| load_input_norm(loader, &format!("{name}.{norm_name}"), model, style);
        let input_norm = norm((model.names.input_norm, model.norm))?;
        let [after_attention, before_mlp, after_mlp] = norms.map(|named| named.map(&mut norm).transpose());
        let (before_mlp, mut connections) = (before_mlp?, None);
        if let Some((streams, mlp_norm)) = model.streams.zip(before_mlp) {
            let mut connect = |reader| StreamConnection::load(loader, &format!("{name}."), model, streams, reader);
            let mixer = connect((StreamReader::Mixer, input_norm))?;
            connections = Some(Box::new([mixer, connect((StreamReader::FeedForward, mlp_norm))?]));
        }
        let scalar = model.layer_scalars.then(|| loader.values(&format!("{name}.layer_scalar"), &[1])).transpose()?;
        let layer_input = model.layer_inputs.map(|config| LayerInputBlock::load(loader, name, model, config, index));
        let LayerConfig { mixer, feed_forward } = &model.layers[index];
        Ok(Self {
            ngrams: NgramBlock::load(loader, name, model, slice, index)?.map(Box::new),
            input_norm,
            mixer: mixer.as_ref().map(|mixer| Mixer::load(loader, name, model, mixer, slice, index)).transpose()?,
            after_attention: after_attention?,
            before_mlp,
            feed_forward: match feed_forward {
                Some(FeedForwardConfig::Dense(mlp)) => {
                    Some(FeedForward::Dense(Mlp::gated(loader, name, model.hidden, mlp)?))
                }
                Some(FeedForwardConfig::Moe(experts)) => {
                    Some(FeedForward::Moe(MoeBlock::load(loader, name, model.hidden, experts)?.into()))
                }
                Some(FeedForwardConfig::DenseAndMoe(mlp, experts)) => {
                    Some(FeedForward::Both(DenseAndMoe::load(loader, name, model, mlp, experts)?.into()))
                }
                None => None,
            },
            after_mlp: after_mlp?,
            layer_input: layer_input.transpose()?,
            connections,
            residual_scale: model.residual_scale,
            scalar: scalar.map(|values| values[0]),
            normed: loader.buffer(ScratchSlot::Normed, model.hidden).bf16(),
            delta: loader.buffer(ScratchSlot::Delta, model.hidden),
        })
    }

    /// Computes the first layer's input. The other layers get theirs from the layer before.
    pub fn normalize(&self, pass: &mut ForwardPass, residual: View) -> Result<View> {
        let Some(connections) = &self.connections else { return pass.norm(residual, &self.input_norm, self.normed) };
        let normed = pass.view(self.normed, residual.rows);
        connections[0].read(pass, residual, normed).map(|()| normed)
    }

    /// Adds what the layer's n-gram tables have for the rows, if it has any, and returns its input as that is then.
    pub fn add_ngrams(&self, pass: &mut ForwardPass, residual: View, normed: View) -> Result<View> {
        let Some(ngrams) = &self.ngrams else { return Ok(normed) };
        ngrams.run(pass, residual)?;
        self.normalize(pass, residual)
    }

    /// Prepares [`finish`](Self::finish) for a residual stream that has lost rows since the layer's input was computed.
    pub fn narrow(&self, pass: &mut ForwardPass, residual: View) -> Result<()> {
        self.connections.as_ref().map_or(Ok(()), |connections| connections[0].weigh(pass, residual))
    }

    /// Writes the rows' KV or state to their pages, and returns the input of [`mix`](Self::mix).
    pub fn store(&self, pass: &mut ForwardPass, normed: View, positions: Option<RowPositions>) -> Result<View> {
        pass.note_progress();
        self.mixer.as_ref().map_or(Ok(normed), |mixer| mixer.store(pass, normed, positions))
    }

    /// Returns the mixer's outputs, for every row or just for some.
    pub fn mix(&self, pass: &mut ForwardPass, stored: View, only: Option<&[u32]>) -> Result<View> {
        self.mixer.as_ref().map_or(Ok(stored), |mixer| mixer.mix(pass, stored, only))
    }

    /// Adds the mixer's and the feed-forward block's results to the residual stream, and returns the input of `next`.
    pub fn finish(&self, pass: &mut ForwardPass, mixed: View, residual: View, next: Option<&Self>) -> Result<View> {
        let normed = pass.view(self.normed, residual.rows);
        if let Some(connections) = &self.connections {
            self.add_to_streams(pass, connections, mixed, residual)?;
            return next.map_or(Ok(normed), |next| next.normalize(pass, residual));
        }
        let next_norm = next.map(|layer| &layer.input_norm);
        if self.layer_input.is_none() && self.scalar.is_none() {
            return self.add_blocks(pass, mixed, residual, next_norm).map(|()| normed);
        }
        self.add_blocks(pass, mixed, residual, None)?;
        if let Some(input) = &self.layer_input {
            let block = |pass: &mut ForwardPass, mode, output| input.run(pass, residual, mode, output);
            self.add_block(pass, block, Some(input.output_norm), residual, None)?;
        }
        if let Some(scalar) = self.scalar {
            pass.backend.copy(residual, scalar, residual)?;
        }
        next_norm.map_or(Ok(normed), |norm| pass.norm(residual, norm, self.normed))
    }

    fn add_to_streams(
        &self,
        pass: &mut ForwardPass,
        [of_mixer, of_feed_forward]: &[StreamConnection; 2],
        mixed: View,
        streams: View,
    ) -> Result<()> {
        let (normed, delta) = (pass.view(self.normed, streams.rows), pass.view(self.delta, streams.rows));
        if let Some(mixer) = &self.mixer {
            mixer.project(pass, mixed, WriteMode::Replace, delta)?;
            of_mixer.write(pass, delta, streams)?;
        }
        if let Some(feed_forward) = &self.feed_forward {
            of_feed_forward.read(pass, streams, normed)?;
            feed_forward.run(pass, streams, normed, WriteMode::Replace, delta)?;
            of_feed_forward.write(pass, delta, streams)?;
        }
        Ok(())
    }

    fn add_blocks(&self, pass: &mut ForwardPass, mixed: View, residual: View, next_norm: Option<&Norm>) -> Result<()> {
        let normed = pass.view(self.normed, residual.rows);
        if self.before_mlp.is_none() && self.feed_forward.is_some() {
            // The mixer read this too, but the rows may have been narrowed since.
            self.normalize(pass, residual)?;
        }
        if let Some(mixer) = &self.mixer {
            let block = |pass: &mut ForwardPass, mode, output| mixer.project(pass, mixed, mode, output);
            let next_norm = if self.feed_forward.is_some() { self.before_mlp.as_ref() } else { next_norm };
            self.add_block(pass, block, self.after_attention, residual, next_norm)?;
        }
        if let Some(feed_forward) = &self.feed_forward {
            let block = |pass: &mut ForwardPass, mode, output| feed_forward.run(pass, residual, normed, mode, output);
            self.add_block(pass, block, self.after_mlp, residual, next_norm)?;
        }
        Ok(())
    }

    /// Adds a block's output to the residual stream, and normalizes that for the next block, which a GPU can fuse.
    fn add_block(
        &self,
        pass: &mut ForwardPass,
        block: impl FnOnce(&mut ForwardPass, WriteMode, View) -> Result<()>,
        norm: Option<Norm>,
        residual: View,
        next_norm: Option<&Norm>,
    ) -> Result<()> {
        let next = next_norm.map(|norm| (norm, pass.view(self.normed, residual.rows)));
        let Some(norm) = norm else {
            block(pass, WriteMode::Add(self.residual_scale), residual)?;
            return Ok(next.map_or(Ok(()), |(norm, normed)| pass.backend.norm(residual, norm, normed))?);
        };
        let delta = pass.view(self.delta, residual.rows);
        block(pass, WriteMode::Replace, delta)?;
        Ok(pass.backend.add_normalized(delta, &norm, residual, next)?)
    }
}
