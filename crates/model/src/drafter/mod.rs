//! Runs a drafter beside the model: its KV is stored during each step, and its chain of drafts follows the step.
//!
//! A drafter's row pairs a token with the model's state at the position before it. The row's KV lies at the token's
//! position, in one more slot of the model's pages, so a page depends on no later token. Position 0 has no pair, and
//! attention skips it. `docs/develop/drafters.md` gives the reasons.

mod chain;
mod network;
mod states;
mod taps;

use std::cmp::Reverse;

use baton_kernels::{PageWork, RowToken, SequenceRows, View};
use baton_protocol::{OutputSpec, RowOutput, Step};

pub use network::ModelParts;
pub use taps::Taps;

use self::chain::Chain;
use self::network::DrafterNetwork;
use self::states::DrafterStates;
use crate::blocks::{ForwardPass, TokenPosition};
use crate::drafter_files::DrafterFiles;
use crate::loader::WeightLoader;
use crate::outputs::with_rows;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

/// Links are not padded, so each size would take a graph of its own. Only small ones are bound by their launches.
const MOST_REPLAYED_ROWS: usize = 16;

pub struct Drafter {
    network: DrafterNetwork,
    states: DrafterStates,
    /// The model's id for each of the drafter's, unless they are the same.
    token_ids: Option<Vec<u32>>,
    residual: ScratchBuffer,
}

impl Drafter {
    /// `slice` is the model's on its last stage, and states are kept for up to `sequences` sequences.
    pub fn load<'a>(
        loader: &mut WeightLoader<'a>,
        files: &'a DrafterFiles,
        model: ModelParts,
        slice: &Slice,
        sequences: usize,
    ) -> Result<Self> {
        let (layer, slice) = slice.of_drafter(&files.config.layer, loader.shard)?;
        Ok(Self {
            network: loader.without_adapters(|loader| DrafterNetwork::load(loader, files, model, &layer, &slice))?,
            states: DrafterStates::new(loader, layer.hidden, sequences),
            token_ids: files.token_ids.clone(),
            residual: loader.buffer(ScratchSlot::Residual, layer.hidden),
        })
    }

    /// Goes on with the weights of `next`, and keeps the sequences' states.
    pub fn take_weights(&mut self, next: Self) {
        self.network = next.network;
    }

    /// Stores the drafter's KV for a step's rows, as if it were one more layer. No row needs more than that.
    pub fn store(&self, pass: &mut ForwardPass, step: &Step, tokens: &[RowToken], taps: View) -> Result<()> {
        let (states, residual) = (self.states.of_step(pass, taps.rows), pass.view(self.residual, taps.rows));
        self.network.read_taps(pass, taps, states)?;
        self.states.previous(pass, step, residual)?;
        let positions = TokenPosition::of_step(step);
        self.network.store(pass, &self.network.embeddings.of_model_ids, tokens, &positions, residual).map(drop)
    }

    /// Takes the outputs of the step that was stored last, and adds the drafts that its chunks ask for.
    pub fn draft(&mut self, pass: &mut ForwardPass, step: &Step, outputs: &mut [Vec<RowOutput>]) -> Result<()> {
        if step.chunks.is_empty() {
            return Ok(());
        }
        let chains = with_rows(step).zip(&*outputs).map(|((chunk, row), outputs)| (Chain::new(chunk, outputs), row));
        let mut chains: Vec<_> = chains.enumerate().collect();
        // The longest go first, so that each link's rows are the leading rows of the link before.
        chains.sort_by_key(|(_, (chain, _))| Reverse(chain.length()));
        let latest = chains
            .iter()
            .map(|(_, (chain, first_row))| ((chain.chunk.sequence, chain.position()), first_row + chain.accepted - 1));
        let states = self.states.keep(pass, &latest.collect::<Vec<_>>())?;

        let drafting = chains.into_iter().take(states.rows).filter(|(_, (chain, _))| chain.length() > 0);
        let (owners, chains): (Vec<usize>, Vec<Chain>) = drafting.map(|(owner, (chain, _))| (owner, chain)).unzip();
        if chains.is_empty() {
            return Ok(());
        }
        pass.backend.copy(states.rows(0..chains.len()), 1.0, pass.view(self.residual, chains.len()))?;
        // The host reads a link's tokens only once the next links are queued, as far as the back end allows.
        let (links, mut submitted) = (chains[0].length(), 0);
        for completed in 0..links {
            while submitted < links.min(completed + pass.backend.depth()) {
                self.submit_link(pass, &chains, submitted)?;
                submitted += 1;
            }
            let starts = chains.iter().flat_map(|chain| &chain.start);
            for ((mut draft, start), &owner) in pass.backend.complete()?.into_iter().zip(starts).zip(&owners) {
                self.translate(&mut draft);
                outputs[owner][start.output].draft.push(draft);
            }
        }
        Ok(())
    }

    /// Submits a step of the back end, with one row for each chain that has this link.
    fn submit_link(&self, pass: &mut ForwardPass, chains: &[Chain], link: usize) -> Result<()> {
        let specs: Vec<OutputSpec> = chains.iter().map_while(|chain| chain.spec(link)).collect();
        let sequences = chains[..specs.len()].iter().map(|chain| SequenceRows {
            sequence: chain.chunk.sequence,
            ..SequenceRows::new(chain.position() + link, 1, &chain.chunk.tables)
        });
        let sequences: Vec<_> = sequences.collect();
        pass.backend.expect_repeats(sequences.len() <= MOST_REPLAYED_ROWS && pass.links.shard.experts.is_none());
        pass.backend.begin(PageWork { sequences: &sequences, ..PageWork::default() })?;

        let residual = pass.view(self.residual, specs.len());
        let position = |chain: &Chain| TokenPosition::new(chain.position() + link, &chain.chunk.grids);
        let positions: Vec<_> = chains[..specs.len()].iter().map(position).collect();
        let embeddings = &self.network.embeddings;
        let (embedding, tokens): (_, Vec<_>) = if link == 0 {
            let starts = chains.iter().flat_map(|chain| &chain.start);
            (&embeddings.of_model_ids, starts.map(|start| RowToken::Known(start.token)).collect())
        } else {
            (&embeddings.of_own_ids, (0..specs.len() as u32).map(RowToken::Sampled).collect())
        };
        let queries = self.network.store(pass, embedding, &tokens, &positions, residual)?;
        let normed = self.network.finish(pass, queries, residual)?;
        let head = &self.network.head;
        for (first, specs) in (0..).step_by(head.rows).zip(specs.chunks(head.rows)) {
            let normed = normed.rows(first..first + specs.len());
            let logits = head.run(pass, normed)?;
            pass.backend.compute_outputs(Some(logits), normed, &specs.iter().enumerate().collect::<Vec<_>>())?;
        }
        Ok(pass.backend.submit()?)
    }

    /// Replaces the drafter's ids with the model's.
    fn translate(&self, draft: &mut RowOutput) {
        let Some(ids) = &self.token_ids else { return };
        let listed = draft.logprobs.iter_mut().flat_map(|logprobs| &mut logprobs.top).map(|(id, _)| id);
        listed.chain([&mut draft.token]).for_each(|id| *id = ids[*id as usize]);
    }
}
