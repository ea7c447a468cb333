//! Loads one shard of a model, and runs steps through its layers.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kernels::{Backend, ModelShapes, Norm, PageWork, RowToken, SequenceRows, Storage, View};
use baton_kv::KvType;
use baton_protocol::{AdapterId, AdapterInfo, Chunk, RowOutput, Step, TileRows, TileSlice};

use crate::blocks::{
    ClassifierHead, DecoderLayer, ExpertLog, ForwardPass, ImageInputs, LayerInputs, LmHead, PassParts, RotaryTables,
    ShardLinks, StreamConnection, StreamReader, TextEncoder, TokenEmbedding, VisionEncoder, dispatch, expert_copies,
    load_input_norm, start_streams,
};
use crate::config::{DecoderConfig, LayerConfig};
use crate::drafter::{Drafter, ModelParts, Taps};
use crate::load_target::{LoadRecord, LoadTarget};
use crate::loader::{LoadSummary, WeightLoader};
use crate::lora::{LARGEST_RANK, LoraSet, LoraWeights};
use crate::outputs::{OutputOrder, WantedOutputs, with_rows};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::spread::{ExpertWork, HeldExperts, WholeExperts};
use crate::{Checkpoint, Collective, Error, Result, Shard, Slice};

/// Logits are computed for this many rows at a time, which bounds their memory.
const LOGIT_ROWS: usize = 64;

/// The most that one step may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    pub running: usize,
    pub prefill_tokens: usize,
}

impl BatchLimits {
    pub fn tokens(self) -> usize {
        self.running + self.prefill_tokens
    }
}

/// One shard of a model, loaded on a back end. Every call must be given that same back end.
pub struct LoadedModel {
    parts: PassParts,
    adapters: LoraSet,
    stack: LayerStack,
    /// Only the first stage of a model that takes images has the encoder.
    encoder: Option<VisionEncoder>,
    sees_images_whole: bool,
    /// Only the last stage has the drafter.
    drafter: Option<Drafter>,
    /// The sample number of each chunk of the last step, if a chunk of the next may follow it.
    followable: Vec<Option<u32>>,
    record: LoadRecord,
}

/// Decides which part of a checkpoint is loaded, and how.
#[derive(Clone, Copy)]
pub struct LoadPlan {
    pub shard: Shard,
    pub storage: Storage,
    pub kv_type: KvType,
    pub batch: BatchLimits,
    /// Only the vision encoder is loaded, and no step can run.
    pub media_only: bool,
}

/// All of a shard that comes from its checkpoint.
pub struct ModelBlocks {
    stack: LayerStack,
    encoder: Option<VisionEncoder>,
    drafter: Option<Drafter>,
    low_rank: ScratchBuffer,
}

enum LayerStack {
    Decoder(Box<DecoderStack>),
    Encoder(Box<TextEncoder>),
    Absent,
}

/// The decoder's blocks that this stage holds.
struct DecoderStack {
    /// Only the first stage has the embedding.
    embedding: Option<TokenEmbedding>,
    layer_inputs: Option<LayerInputs>,
    layers: Vec<DecoderLayer>,
    /// None of the stage's layers after this one writes to pages.
    last_storing: usize,
    /// Only the last stage has the final norm and the head.
    final_norm: Option<Norm>,
    /// With several residual streams, this makes one of them for the head, and applies the final norm.
    last_connection: Option<StreamConnection>,
    head: Option<LmHead>,
    /// Its logits take the place of the hidden states in the outputs.
    classifier: Option<ClassifierHead>,
    logit_rows: usize,
    taps: Taps,
    expert_log: Option<ExpertLog>,
    images: ImageInputs,
    rotary: RotaryTables,
    residual: ScratchBuffer,
    narrowed: ScratchBuffer,
    /// This is as wide as one residual stream.
    collapsed: ScratchBuffer,
}

impl ModelBlocks {
    pub fn load<'a>(checkpoint: &'a Checkpoint, target: LoadTarget<'a>, plan: LoadPlan) -> Result<(Self, LoadSummary)> {
        let LoadPlan { shard, storage, kv_type, batch, media_only } = plan;
        let (config, slice) = (checkpoint.config(), checkpoint.slice(shard, kv_type)?);
        let has_packed = target.reads_matrices();
        let mut loader = WeightLoader::new(checkpoint, target, shard, storage)?;
        loader.rows = batch.tokens();
        let taps = checkpoint.drafter().map_or_else(Vec::new, |drafter| drafter.config.taps.clone());
        let (stack, drafter) = if media_only {
            (LayerStack::Absent, None)
        } else if let Some(encoder) = config.text_encoder {
            (LayerStack::Encoder(TextEncoder::load(&mut loader, config, encoder, slice.layers.clone())?.into()), None)
        } else {
            let fed_layers = config.vision.as_ref().map_or(0, |vision| vision.taps.len());
            let images = ImageInputs::new(&mut loader, config.decoder.hidden, fed_layers, slice.layers.start);
            let mut stack = DecoderStack::load(&mut loader, &config.decoder, &slice, batch, taps, images)?;
            if let Some(classifier) = config.classifier.as_ref().filter(|_| shard.is_last_stage()) {
                let labels = classifier.labels.len();
                stack.classifier = Some(ClassifierHead::of_decoder(&mut loader, config.decoder.hidden, labels)?);
            }
            let drafter = match (checkpoint.drafter(), stack.final_norm, stack.head) {
                (Some(files), Some(final_norm), Some(head)) => {
                    let model = ModelParts { config: &config.decoder, embedding: stack.embedding, final_norm, head };
                    // Exports have places of their own, so twice as many sequences can be under way as run in one step.
                    Some(Drafter::load(&mut loader, files, model, &slice, 2 * batch.running)?)
                }
                _ => None,
            };
            (LayerStack::Decoder(stack.into()), drafter)
        };
        let low_rank = loader.buffer(ScratchSlot::LowRank, LARGEST_RANK).bf16();
        let encoder = match &config.vision {
            Some(vision) if shard.is_first_stage() => {
                Some(VisionEncoder::load(&mut loader, vision, config.decoder.hidden, batch.prefill_tokens)?)
            }
            _ => None,
        };
        let slice = if media_only { Slice { layers: 0..0, ..slice } } else { slice };
        let summary = loader.finish(&config.decoder, &slice)?;
        checkpoint.check_read(has_packed)?;
        Ok((Self { stack, encoder, drafter, low_rank }, summary))
    }
}

impl LoadedModel {
    pub fn load(checkpoint: &Checkpoint, backend: &mut dyn Backend, plan: LoadPlan) -> Result<Self> {
        let mut record = LoadRecord { is_gpu: backend.free_memory()?.is_some(), ..LoadRecord::default() };
        let target = LoadTarget::First { backend: &mut *backend, record: &mut record };
        let (ModelBlocks { stack, encoder, drafter, low_rank }, summary) = ModelBlocks::load(checkpoint, target, plan)?;
        backend.prepare(&ModelShapes { step_rows: plan.batch.tokens(), attention: summary.attention })?;
        let own_layers = checkpoint.slice(plan.shard, plan.kv_type)?.layers;
        Ok(Self {
            parts: PassParts {
                links: ShardLinks::new(plan.shard),
                experts: HeldExperts::new(plan.shard.experts, summary.experts),
                scratch: summary.scratch.allocate(backend)?,
                low_rank,
                progress: backend.progress(),
            },
            adapters: LoraSet::new(summary.targets, own_layers, checkpoint.config().decoder.layers.len()),
            stack,
            encoder,
            sees_images_whole: checkpoint.sees_images_whole(),
            drafter,
            followable: Vec::new(),
            record: LoadRecord { scratch: summary.scratch, ..record },
        })
    }

    pub(crate) fn record(&self) -> &LoadRecord {
        &self.record
    }

    /// Some weights are numbers in the blocks themselves, so the blocks change with the back end's matrices.
    pub(crate) fn take_weights(&mut self, next: ModelBlocks, experts: Vec<WholeExperts>) {
        self.parts.experts.take_weights(experts);
        self.stack = next.stack;
        if let Some((encoder, next)) = self.encoder.as_mut().zip(next.encoder) {
            encoder.take_weights(next);
        }
        if let Some((drafter, next)) = self.drafter.as_mut().zip(next.drafter) {
            drafter.take_weights(next);
        }
    }

    /// Connects this shard to the rest of its group. It blocks until every rank of the stage has called it.
    pub fn link(&mut self, backend: &mut dyn Backend, collective: Box<dyn Collective>) -> Result<()> {
        self.parts.links.link(backend, collective)
    }

    pub fn load_adapter(&mut self, backend: &mut dyn Backend, folder: &Path) -> Result<AdapterInfo> {
        self.adapters.load(backend, folder)
    }

    pub fn unload_adapter(&mut self, backend: &mut dyn Backend, id: AdapterId) {
        self.adapters.unload(backend, id);
    }

    pub fn has_adapter(&self, id: AdapterId) -> bool {
        self.adapters.get(id).is_some()
    }

    /// Tells whether a chunk of the next step may take its token from this chunk of the last.
    pub fn can_follow(&self, chunk: usize) -> bool {
        self.followable.get(chunk).is_some_and(Option::is_some)
    }

    /// Notes that a step was refused, so that the next cannot follow the one before that. Ranks that were given other
    /// steps still need this one's experts, as they would if it were idle.
    pub fn skip_step(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.followable.clear();
        let Self { parts, drafter, .. } = self;
        if !parts.links.shard.has_own_rows() {
            return Ok(());
        }
        let mut pass = parts.pass(backend);
        finish_experts(&mut pass)?;
        if drafter.is_some() { dispatch::serve_others(&mut pass) } else { Ok(()) }
    }

    /// Allocates the room for copies of experts. Call it once the weights are finished, and after they are resumed.
    pub fn allocate_spares(&mut self, backend: &mut dyn Backend) -> Result<()> {
        expert_copies::allocate_spares(backend, &mut self.parts.experts)
    }

    /// Stops using copies of experts. Every rank of the stage must call this between the same two steps.
    pub fn forget_copies(&mut self) {
        self.parts.experts.forget_copies();
    }

    /// The copies must have been forgotten.
    pub fn free_spares(&mut self, backend: &mut dyn Backend) {
        expert_copies::free_spares(backend, &mut self.parts.experts);
    }

    /// Returns `None` unless the shard's group holds whole experts.
    pub fn expert_work(&self) -> Option<ExpertWork> {
        self.parts.links.shard.experts.map(|_| self.parts.experts.work())
    }

    fn row_tokens(&self, step: &Step) -> Vec<RowToken> {
        let mut tokens = Vec::with_capacity(step.chunks.len());
        for chunk in &step.chunks {
            match chunk.follows.and_then(|earlier| self.followable[earlier]) {
                Some(number) => tokens.push(RowToken::Sampled(number)),
                None => tokens.extend(chunk.tokens.iter().copied().map(RowToken::Known)),
            }
        }
        tokens
    }

    pub fn progress(&self) -> Arc<AtomicU64> {
        self.parts.progress.clone()
    }

    pub fn check_images(&self, chunk: &Chunk) -> Result<()> {
        match &self.stack {
            LayerStack::Decoder(stack) => stack.images.check(chunk),
            LayerStack::Absent => Err(Error::BadStep("an encoder of media runs no step".into())),
            LayerStack::Encoder(_) if chunk.images.is_empty() => Ok(()),
            LayerStack::Encoder(_) => Err(Error::BadStep("this model takes no images".into())),
        }
    }

    pub fn encode(&mut self, backend: &mut dyn Backend, slice: &TileSlice) -> Result<Option<TileRows>> {
        let Self { encoder: Some(encoder), parts, .. } = self else {
            return Ok(None);
        };
        encoder.encode(&mut parts.pass(backend), slice)
    }

    /// Submits a checked step to the back end.
    pub fn run(&mut self, backend: &mut dyn Backend, step: &Step) -> Result<OutputOrder> {
        let tokens = self.row_tokens(step);
        let Self { parts, adapters, .. } = self;
        let mut pass = parts.pass(backend);
        let whole_images = |chunk| match &self.stack {
            LayerStack::Decoder(stack) if self.sees_images_whole => stack.images.rows(chunk, 0),
            _ => Vec::new(),
        };
        let whole_images = Vec::from_iter(step.chunks.iter().map(whole_images));
        let sequences = step.chunks.iter().zip(&whole_images).map(|(chunk, bidirectional)| SequenceRows {
            sequence: chunk.sequence,
            start: chunk.start,
            tokens: chunk.tokens.len(),
            tables: &chunk.tables,
            state: &chunk.state,
            bidirectional,
        });
        // An encoder's rows have no pages.
        let sequences: Vec<_> = sequences.filter(|_| matches!(self.stack, LayerStack::Decoder(_))).collect();
        pass.backend.begin(PageWork { copies: &step.copies, sequences: &sequences })?;
        let wanted = WantedOutputs::new(step, pass.links.shard);
        match &self.stack {
            _ if step.chunks.is_empty() => {}
            LayerStack::Absent => {}
            LayerStack::Encoder(encoder) => encoder.run(&mut pass, step, &tokens, &wanted)?,
            LayerStack::Decoder(stack) => {
                stack.run(&mut pass, step, &tokens, adapters, &wanted)?;
                if let Some(drafter) = &self.drafter {
                    pass.adapted.clear();
                    let taps = stack.taps.all(&pass, tokens.len());
                    drafter.store(&mut pass, step, &tokens, taps)?;
                }
            }
        }
        finish_experts(&mut pass)?;
        pass.backend.submit()?;
        // A drafter's samples take the place of the step's on the device.
        self.followable = if self.drafter.is_some() { Vec::new() } else { wanted.sample_numbers(step.chunks.len()) };
        Ok(wanted.order(step.chunks.len()))
    }

    /// Adds drafts to a step's outputs, if this shard has a drafter. No other step may have been submitted since.
    pub fn draft(&mut self, backend: &mut dyn Backend, step: &Step, outputs: &mut [Vec<RowOutput>]) -> Result<()> {
        let Self { drafter: Some(drafter), parts, .. } = self else {
            return Ok(());
        };
        let mut pass = parts.pass(backend);
        drafter.draft(&mut pass, step, outputs)?;
        if pass.links.shard.has_own_rows() {
            // Other ranks may have longer chains. This is a step of the back end, so that a CPU gives its cores back.
            pass.backend.begin(PageWork::default())?;
            dispatch::serve_others(&mut pass)?;
            pass.backend.submit()?;
            pass.backend.complete()?;
        }
        Ok(())
    }
}

/// Ends a step as far as whole experts go.
fn finish_experts(pass: &mut ForwardPass) -> Result<()> {
    dispatch::serve_others(pass)?;
    expert_copies::advance(pass.backend, pass.links, pass.experts)
}

impl DecoderStack {
    fn load(
        loader: &mut WeightLoader,
        model: &DecoderConfig,
        slice: &Slice,
        batch: BatchLimits,
        taps: Vec<usize>,
        images: ImageInputs,
    ) -> Result<Self> {
        // On a GPU, reading the head's weights costs more than 64 rows' products, so a decode step does it once.
        let is_gpu = loader.backend.is_gpu();
        let logit_rows = LOGIT_ROWS.max(if is_gpu { batch.running } else { 0 }).min(batch.tokens());
        // The largest tensors go first, while little else is in memory.
        let (mut embedding, mut head, mut final_norm) = (None, None, None);
        if loader.shard.is_first_stage() {
            embedding = Some(TokenEmbedding::load(loader, model)?);
        }
        if loader.shard.is_last_stage() && model.has_head {
            head = Some(LmHead::load(loader, model, embedding.as_ref(), logit_rows)?);
        }
        let layer_inputs =
            model.layer_inputs.map(|config| LayerInputs::load(loader, model, config, slice)).transpose()?;
        let layers =
            slice.layers.clone().map(|index| DecoderLayer::load(loader, model, slice, index)).collect::<Result<_>>()?;
        if loader.shard.is_last_stage() {
            let name = format!("{}{}", loader.prefix, model.names.final_norm);
            final_norm = Some(load_input_norm(loader, &name, model, model.final_norm.unwrap_or(model.norm))?);
        }
        let prefix = loader.prefix;
        let connect =
            |(streams, norm)| StreamConnection::load(loader, prefix, model, streams, (StreamReader::Head, norm));
        let last_connection = model.streams.zip(final_norm).map(connect).transpose()?;
        Ok(Self {
            embedding,
            layer_inputs,
            layers,
            last_storing: model.layers[slice.layers.clone()].iter().rposition(LayerConfig::stores).unwrap_or(0),
            final_norm,
            last_connection,
            head,
            classifier: None,
            logit_rows,
            taps: Taps::new(loader, taps, slice.layers.clone(), model.hidden),
            expert_log: ExpertLog::new(loader, model, slice.layers.clone()),
            images,
            rotary: RotaryTables::new(loader, &model.layers[slice.layers.clone()]),
            residual: loader.buffer(ScratchSlot::Residual, model.residual_width()),
            narrowed: loader.buffer(ScratchSlot::Narrowed, model.residual_width()),
            collapsed: loader.buffer(ScratchSlot::Delta, model.hidden),
        })
    }

    fn run<'a>(
        &self,
        pass: &mut ForwardPass<'a>,
        step: &Step,
        tokens: &[RowToken],
        adapters: &'a LoraSet,
        wanted: &WantedOutputs,
    ) -> Result<()> {
        let row_adapters = step.chunks.iter().flat_map(|chunk| chunk.tokens.iter().map(|_| chunk.adapter));
        let row_adapters: Vec<_> = row_adapters.collect();
        pass.adapted = adapted_runs(&row_adapters, adapters);
        pass.tokens = tokens.to_vec();

        let expert_log = self.expert_log.as_ref().filter(|_| wanted.has_experts);
        let mut residual = pass.view(self.residual, tokens.len());
        match &self.embedding {
            Some(embedding) => {
                let embedded = residual.columns(0..self.collapsed.columns);
                embedding.run(pass, tokens, embedded)?;
                self.images.replace(pass, step, embedded)?;
                start_streams(pass, residual, embedded.columns)?;
            }
            None => {
                pass.links.receive(pass.backend, residual)?;
                self.taps.receive(pass, residual.rows)?;
                expert_log.map_or(Ok(()), |log| log.receive(pass, residual.rows))?;
            }
        }
        if let Some(inputs) = &self.layer_inputs {
            let image_rows = with_rows(step).flat_map(|(chunk, first_row)| self.images.rows(chunk, first_row));
            inputs.begin(pass, tokens, &Vec::from_iter(image_rows), residual)?;
        }
        let positions = self.rotary.write_step(pass, step)?;

        let mut normed = self.layers[0].normalize(pass, residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            self.taps.take(pass, index, residual)?;
            normed = layer.add_ngrams(pass, residual, normed)?;
            let stored = layer.store(pass, normed, positions[index])?;
            // Once the last KV or state is stored, only the rows that give outputs matter.
            let is_tapped = self.taps.has_after(index) || expert_log.is_some();
            if self.final_norm.is_some() && index >= self.last_storing && !is_tapped && wanted.rows.is_empty() {
                return Ok(());
            }
            let is_last = self.final_norm.is_some() && index + 1 == self.layers.len() && !is_tapped;
            let only = (is_last && wanted.rows.len() < residual.rows).then_some(wanted.rows.as_slice());
            if let Some(rows) = only {
                if let Some(inputs) = &self.layer_inputs {
                    inputs.narrow_last(pass, residual.rows, rows)?;
                }
                let narrowed = pass.view(self.narrowed, rows.len());
                pass.backend.gather(residual, rows, narrowed)?;
                residual = narrowed;
                layer.narrow(pass, residual)?;
                let kept: Vec<_> = rows.iter().map(|row| row_adapters[*row as usize]).collect();
                pass.adapted = adapted_runs(&kept, adapters);
                pass.tokens = rows.iter().map(|row| tokens[*row as usize]).collect();
            }
            let mixed = layer.mix(pass, stored, only)?;
            normed = layer.finish(pass, mixed, residual, self.layers.get(index + 1))?;
            expert_log.map_or(Ok(()), |log| log.take(pass, index, residual.rows))?;
            if self.images.add(pass, step, index, residual)?
                && let Some(next) = self.layers.get(index + 1)
            {
                normed = next.normalize(pass, residual)?;
            }
        }

        let Some(final_norm) = &self.final_norm else {
            pass.links.send(pass.backend, residual)?;
            self.taps.send(pass, residual.rows)?;
            expert_log.map_or(Ok(()), |log| log.send(pass, residual.rows))?;
            return self.layer_inputs.as_ref().map_or(Ok(()), |inputs| inputs.send(pass, residual.rows));
        };
        self.taps.take(pass, self.layers.len(), residual)?;
        if wanted.rows.is_empty() {
            return Ok(());
        }
        if wanted.rows.len() < residual.rows {
            let narrowed = pass.view(self.narrowed, wanted.rows.len());
            pass.backend.gather(residual, &wanted.rows, narrowed)?;
            residual = narrowed;
        }
        match &self.last_connection {
            Some(connection) => {
                let collapsed = pass.view(self.collapsed, residual.rows);
                connection.read(pass, residual, collapsed)?;
                residual = collapsed;
            }
            None => pass.backend.norm(residual, final_norm, residual)?,
        }
        if let Some(classifier) = &self.classifier {
            pass.adapted.clear();
            residual = classifier.run(pass, residual)?;
        }
        self.compute_outputs(pass, residual, wanted)?;
        expert_log.map_or(Ok(()), |log| log.output(pass, tokens.len(), wanted.expert_rows()))
    }

    /// `hidden` has a row for each of `wanted.rows`.
    fn compute_outputs(&self, pass: &mut ForwardPass, hidden: View, wanted: &WantedOutputs) -> Result<()> {
        for batch in wanted.by_row.chunk_by(|a, b| a.row / self.logit_rows == b.row / self.logit_rows) {
            pass.note_progress();
            let first = batch[0].row;
            let hidden = hidden.rows(first..batch[batch.len() - 1].row + 1);
            let needs_logits = batch.iter().any(|output| output.spec.needs_logits());
            let logits = match &self.head {
                Some(head) if needs_logits => Some(head.run(pass, hidden)?),
                _ => None,
            };
            let batch: Vec<_> = batch.iter().map(|output| (output.row - first, output.spec)).collect();
            pass.backend.compute_outputs(logits, hidden, &batch)?;
        }
        Ok(())
    }
}

/// Groups consecutive rows that have the same adapter, and leaves out those that have none.
fn adapted_runs<'a>(rows: &[Option<AdapterId>], adapters: &'a LoraSet) -> Vec<(Range<usize>, &'a LoraWeights)> {
    let mut end = 0;
    let runs = rows.chunk_by(|a, b| a == b).filter_map(|run| {
        end += run.len();
        Some((end - run.len()..end, adapters.get(run[0]?)?))
    });
    runs.collect()
}
