//! Turns final hidden states into the logits of a classification head.

use baton_kernels::{Activation, Storage, View};

use super::ForwardPass;
use crate::Result;
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

const TANH: Activation = Activation::SoftCap(1.0);

/// Every rank holds all of it, since it may have fewer outputs than there are ranks.
pub struct ClassifierHead {
    /// An encoder's head begins with this projection and a tanh.
    pooler: Option<(Linear, ScratchBuffer)>,
    output: Linear,
    logits: ScratchBuffer,
}

impl ClassifierHead {
    pub fn of_decoder(loader: &mut WeightLoader, hidden: usize, labels: usize) -> Result<Self> {
        let output = unquantized(loader, "score", [labels, hidden], false)?;
        loader.refuse_unused(|name| name.starts_with("score."))?;
        Ok(Self { pooler: None, output, logits: loader.buffer(ScratchSlot::Logits, labels) })
    }

    pub fn of_encoder(loader: &mut WeightLoader, names: [String; 2], hidden: usize, labels: usize) -> Result<Self> {
        let pooler = unquantized(loader, &names[0], [hidden, hidden], true)?;
        Ok(Self {
            pooler: Some((pooler, loader.buffer(ScratchSlot::Delta, hidden))),
            output: unquantized(loader, &names[1], [labels, hidden], true)?,
            logits: loader.buffer(ScratchSlot::Logits, labels),
        })
    }

    pub fn run(&self, pass: &mut ForwardPass, mut states: View) -> Result<View> {
        if let Some((pooler, buffer)) = &self.pooler {
            states = pass.project_into(states, pooler, *buffer)?;
            pass.backend.activate(states, TANH, None, states)?;
        }
        pass.project_into(states, &self.output, self.logits)
    }
}

/// `--quantize` would save nothing here, and would move every score.
fn unquantized(loader: &mut WeightLoader, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Result<Linear> {
    let storage = std::mem::replace(&mut loader.storage, Storage::Native);
    let linear = loader.linear(&[ProjectionPart::whole(name.to_owned(), outputs)], inputs, bias);
    loader.storage = storage;
    linear
}
