//! Connects a block to several residual streams, which lie side by side in a row.
//!
//! Every rank holds the whole of a connection's small matrices, so it needs nothing from other ranks.

use baton_kernels::{Activation, Epilogue, MatrixId, Norm, Storage, StreamBalance, StreamWork, View};

use super::ForwardPass;
use crate::Result;
use crate::config::{DecoderConfig, NormStyle, StreamMixing, StreamsConfig};
use crate::loader::{ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// What reads the streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamReader {
    Mixer,
    FeedForward,
    /// The model's head writes nothing back.
    Head,
}

pub struct StreamConnection {
    count: usize,
    /// This is `None` for a plain mean.
    weigher: Option<StreamWeigher>,
    /// Gated streams have no use for this, since their weigher applies it.
    norm: Norm,
    collapsed: ScratchBuffer,
}

/// Projects the normalized streams to the weights with which a block reads and writes them.
struct StreamWeigher {
    norm: Norm,
    matrix: MatrixId,
    kind: WeigherKind,
    normed: ScratchBuffer,
    /// These last from a block's input to its output.
    weights: ScratchBuffer,
}

enum WeigherKind {
    Balanced(StreamBalance),
    /// The first `rank` weights give the gates through `up`, and the others are for writing.
    Gated {
        rank: usize,
        up: MatrixId,
        gates: ScratchBuffer,
    },
}

/// Loads one of the norms that [`NormNames`](crate::config::NormNames) names.
pub fn load_input_norm(loader: &mut WeightLoader, name: &str, model: &DecoderConfig, style: NormStyle) -> Result<Norm> {
    let Some(StreamsConfig { count, mixing: StreamMixing::Gated { .. } }) = model.streams else {
        return loader.norm(name, model.hidden, style);
    };
    let weight = loader.values(&format!("{name}.weight"), &[count * model.hidden])?;
    loader.norm_of(weight, model.hidden, style)
}

/// Copies the first stream, which has the embeddings, to the others.
pub fn start_streams(pass: &mut ForwardPass, streams: View, hidden: usize) -> Result<()> {
    let count = streams.columns / hidden;
    let stream = |number| streams.head(number, count, hidden);
    Ok((1..count).try_for_each(|number| pass.backend.copy(stream(0), 1.0, stream(number)))?)
}

impl StreamConnection {
    /// `prefix` starts the names of the layer's tensors, or of the model's for its head. `norm` is the reader's own.
    pub fn load(
        loader: &mut WeightLoader,
        prefix: &str,
        model: &DecoderConfig,
        StreamsConfig { count, mixing }: StreamsConfig,
        (reader, norm): (StreamReader, Norm),
    ) -> Result<Self> {
        let (width, writes) = (count * model.hidden, reader != StreamReader::Head);
        let weigher = match mixing {
            StreamMixing::Balanced { has_head: false, .. } if !writes => None,
            StreamMixing::Balanced { rounds, epsilon, .. } => {
                let name = format!("{prefix}{}", ["hc_attn", "hc_ffn", "hc_head"][reader as usize]);
                let parts = &[count, count, count * count][..if writes { 3 } else { 1 }];
                let outputs = parts.iter().sum();
                let matrix =
                    loader.rows_of(&format!("{name}_fn"), [outputs, width], &Vec::from_iter(0..outputs as u32))?;
                let scales = loader.values(&format!("{name}_scale"), &[parts.len()])?;
                let factors = scales.into_iter().zip(parts).flat_map(|(scale, &part)| std::iter::repeat_n(scale, part));
                let parameters = Vec::from_iter(factors.chain(loader.values(&format!("{name}_base"), &[outputs])?));
                let parameters = loader.constant(&parameters)?.reshape(2, outputs);
                let kind = WeigherKind::Balanced(StreamBalance { count, rounds, epsilon, parameters });
                Some((loader.unweighted_norm(width, model.norm)?, matrix, kind, outputs))
            }
            StreamMixing::Gated { rank } => {
                let name = ["attn_hyper_connection", "mlp_hyper_connection", "hyper_connection_mixer"][reader as usize];
                let part = |tensor: &str, outputs| ProjectionPart::whole(format!("{prefix}{name}.{tensor}"), outputs);
                let mut down = vec![part("input_mix_weight_down", rank)];
                down.extend(writes.then(|| part("block_inject_weight", count)));
                let matrix = loader.matrix(&down, width, Storage::Native)?;
                let up = loader.matrix(&[part("input_mix_weight_up", width)], rank, Storage::Native)?;
                let gates = loader.buffer(ScratchSlot::StreamGates, width).bf16();
                Some((norm, matrix, WeigherKind::Gated { rank, up, gates }, down.iter().map(|it| it.outputs).sum()))
            }
        };
        let weigher = weigher.map(|(norm, matrix, kind, outputs)| StreamWeigher {
            norm,
            matrix,
            kind,
            normed: loader.buffer(ScratchSlot::NormedStreams, width).bf16(),
            weights: loader.buffer(ScratchSlot::StreamWeights, outputs),
        });
        Ok(Self { count, weigher, norm, collapsed: loader.buffer(ScratchSlot::StreamGates, model.hidden) })
    }

    /// Computes the weights that [`write`](Self::write) needs. [`read`](Self::read) does that too.
    pub fn weigh(&self, pass: &mut ForwardPass, streams: View) -> Result<()> {
        let Some(weigher) = &self.weigher else { return Ok(()) };
        let (normed, weights) =
            (pass.norm(streams, &weigher.norm, weigher.normed)?, pass.view(weigher.weights, streams.rows));
        let scale = if let WeigherKind::Gated { .. } = weigher.kind { (self.count as f32).recip() } else { 1.0 };
        pass.backend.matmul(normed, weigher.matrix, Epilogue { scale, ..Epilogue::STORE }, weights)?;
        if let WeigherKind::Balanced(balance) = weigher.kind {
            pass.backend.mix_streams(&StreamWork::Balance { balance, weights })?;
        }
        Ok(())
    }

    /// Computes the reader's normalized input.
    pub fn read(&self, pass: &mut ForwardPass, streams: View, output: View) -> Result<()> {
        self.weigh(pass, streams)?;
        let view = |buffer| pass.scratch.view(buffer, streams.rows);
        if let Some(&StreamWeigher { kind: WeigherKind::Gated { rank, up, gates }, normed, weights, .. }) =
            self.weigher.as_ref()
        {
            let (low, gates, normed) = (view(weights).columns(0..rank), view(gates), view(normed));
            pass.backend.activate(low, Activation::Silu, None, low)?;
            pass.backend.matmul(low, up, Epilogue::STORE, gates)?;
            pass.backend.activate(gates, Activation::Sigmoid, Some(normed), gates)?;
            return Ok(pass.backend.mix_streams(&StreamWork::Collapse { streams: gates, weights: None, output })?);
        }
        let weights = self.weigher.as_ref().map(|weigher| view(weigher.weights).columns(0..self.count));
        let collapsed = view(self.collapsed);
        pass.backend.mix_streams(&StreamWork::Collapse { streams, weights, output: collapsed })?;
        Ok(pass.backend.norm(collapsed, &self.norm, output)?)
    }

    /// Adds a block's output to the streams.
    pub fn write(&self, pass: &mut ForwardPass, delta: View, streams: View) -> Result<()> {
        let weigher = self.weigher.as_ref().expect("only the head's connection may have no weights");
        let (weights, count) = (pass.view(weigher.weights, streams.rows), self.count);
        let (logits, matrix) = match weigher.kind {
            WeigherKind::Balanced(_) => (count..2 * count, Some(weights.columns(2 * count..weights.columns))),
            WeigherKind::Gated { rank, .. } => (rank..rank + count, None),
        };
        Ok(pass.backend.mix_streams(&StreamWork::Update { delta, logits: weights.columns(logits), matrix, streams })?)
    }
}
