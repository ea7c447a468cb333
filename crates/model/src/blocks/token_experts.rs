//! Looks a row's experts up by its token, as DeepSeek-V4's first layers do.
//!
//! The host may not know a token yet, so the table is an embedding on the device. bfloat16 holds only eight bits of a
//! number, so a row has each expert's high byte, in its place, and then each one's low byte.

use baton_kernels::{Floats, Lookup, MatrixPart, Storage, View, Weights};

use super::ForwardPass;
use crate::config::MoeConfig;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, ensure};

pub struct ExpertTable {
    lookup: Lookup,
    bytes: ScratchBuffer,
}

impl ExpertTable {
    /// Gives `None` if the block, whose name is `block`, chooses by its scores.
    pub fn load(loader: &mut WeightLoader, block: &str, config: &MoeConfig) -> Result<Option<Self>> {
        let Some(table) = config.token_experts else { return Ok(None) };
        let (name, top_k, count) = (format!("{block}.{}", table.name), config.routing.top_k, config.count);
        let experts = loader.integers(&name, &[table.vocab, top_k])?;
        ensure!(count <= 1 << u16::BITS, Unsupported, "tensor {name} cannot choose among {count} experts");
        let is_known = |expert: &i64| (0..count as i64).contains(expert);
        ensure!(experts.iter().all(is_known), Malformed, "tensor {name} names an expert that is not among the {count}");
        let rows = experts.chunks(top_k).flat_map(|row| {
            [0xff00, 0xff].into_iter().flat_map(move |mask: i64| row.iter().map(move |expert| (expert & mask) as f32))
        });
        let rows = Vec::from_iter(rows);
        let part = MatrixPart::whole(Weights::Dense(Floats::from_f32(&rows)), table.vocab, 2 * top_k);
        let lookup = Lookup::whole(loader.backend.load_matrix(&[part], Storage::Native)?, table.vocab, 1.0);
        Ok(Some(Self { lookup, bytes: loader.buffer(ScratchSlot::Projected, 2 * top_k) }))
    }

    /// Returns the numbers of the experts of each of the pass's tokens.
    pub fn look_up(&self, pass: &mut ForwardPass) -> Result<View> {
        let bytes = pass.view(self.bytes, pass.tokens.len());
        pass.backend.embed(&self.lookup, &pass.tokens, bytes)?;
        let [high, low] = [0, 1].map(|half| bytes.head(half, 2, bytes.columns / 2));
        pass.backend.add(high, 1.0, low)?;
        Ok(low)
    }
}
