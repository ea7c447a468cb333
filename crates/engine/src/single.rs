//! Implements the engine for one device, which holds a whole model or one shard of it.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kernels::{Backend, Storage};
use baton_kv::{KvMemory, WholePages};
use baton_model::{
    BatchLimits, Checkpoint, Collective, Error, LoadPlan, LoadedModel, ModelRecipe, OutputOrder, Result, Shard, ensure,
};
use baton_protocol::{AdapterId, AdapterInfo, Chunk, MemoryParts, Pick, RowOutput, Step, TileRows, TileSlice};
use baton_transport::{EventCallback, JoinedTransport, StartError, TransportConfig};

use crate::checked_tables::CheckedTables;
use crate::device;
use crate::engine::{Engine, EngineInfo, WeightUpdater, check_idle, check_resident};
use crate::expert_meter::ExpertMeter;
use crate::options::{EngineOptions, Quantize};
use crate::padding::Padding;
use crate::sizing::{batch_limits, pool_size};
use crate::updater::DeviceUpdater;

/// Loads the whole model on one device.
pub fn load(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Box<dyn Engine>> {
    Ok(Box::new(DeviceEngine::load(checkpoint, options, Shard::WHOLE, None)?))
}

/// Loads one member's slice of the model. Its memory has the layout of [`Checkpoint::slice`].
pub fn load_shard(
    checkpoint: &Checkpoint,
    options: &EngineOptions,
    shard: Shard,
    collective: Box<dyn Collective>,
) -> Result<Box<dyn Engine>> {
    Ok(Box::new(DeviceEngine::load(checkpoint, options, shard, Some(collective))?))
}

struct DeviceEngine {
    info: EngineInfo,
    backend: Box<dyn Backend>,
    memory: Arc<KvMemory>,
    model: LoadedModel,
    tables: CheckedTables,
    padding: Option<Padding>,
    /// Each step in flight is kept without its padding.
    in_flight: VecDeque<(OutputOrder, Step)>,
    is_pipelined: bool,
    updater: Arc<DeviceUpdater>,
    released: MemoryParts,
    expert_meter: ExpertMeter,
}

impl DeviceEngine {
    fn load(
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        shard: Shard,
        collective: Option<Box<dyn Collective>>,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let slice = checkpoint.slice(shard, options.kv_type)?;
        let max_length = config.max_length(options.max_length)?;
        let has_work = config.vision.is_some() || !options.media_only;
        ensure!(has_work, Unsupported, "an encoder needs a model that takes images, video or audio");
        if let Some(long) = config.decoder.long_rope().filter(|_| options.max_length.is_none() && shard.rank == 0) {
            tracing::info!("the context is {max_length} tokens; --max-model-len can raise it to {}", long.length);
        }

        let device::OpenedDevice { mut backend, gpu_bytes, warning } = device::open(checkpoint, shard, options)?;
        let batch = batch_limits(options, gpu_bytes);
        ensure!(batch.running > 0, Unsupported, "a step must hold at least one sequence");
        let storage = options.quantize.map_or(Storage::Native, |Quantize::Int8| Storage::Int8);
        // An encoder's prompt cannot be cut, so the last one of a step may run past the budget.
        let is_encoder = config.text_encoder.is_some();
        let step = BatchLimits { prefill_tokens: batch.prefill_tokens + usize::from(is_encoder) * max_length, ..batch };
        let plan = LoadPlan { shard, storage, kv_type: options.kv_type, batch: step, media_only: options.media_only };
        let mut model = LoadedModel::load(checkpoint, backend.as_mut(), plan)?;
        let weights = backend.finish_weights(&|| checkpoint.fingerprint().to_owned())?;
        model.allocate_spares(backend.as_mut())?;

        // The link takes device memory, so it is made before the page pool is sized.
        if let Some(collective) = collective {
            model.link(backend.as_mut(), collective)?;
        }

        let whole = checkpoint.slice(Shard::WHOLE, options.kv_type)?.layout;
        let running_pages = batch.running.saturating_mul(slice.cache.groups.least_pages(max_length));
        let pages = if is_encoder || options.media_only {
            // Nothing uses this page, but a pool cannot be empty.
            1
        } else {
            pool_size(options, slice.cache.groups, &whole, &slice.layout, backend.free_memory()?, running_pages)?
        };
        let memory = backend.attach(slice.layout, pages)?;
        // The members of a group must agree on a step's rows, whatever the flags of each.
        let null_page = backend.null_page().filter(|_| !is_encoder && (options.cuda_graphs || shard != Shard::WHOLE));
        // With whole experts the host waits in every layer, so no graph is replayed, and filling would only add load.
        let null_page = null_page.filter(|_| shard.experts.is_none());
        let padding = null_page.map(|page| Padding::new(page, slice.cache.groups.attention(), batch.running));

        let drafter = checkpoint.drafter_info();
        let info = EngineInfo {
            layout: slice.layout,
            groups: slice.cache.groups,
            pages,
            device: backend.device(),
            warning,
            arithmetic: backend.arithmetic() + if options.quantize.is_some() { "/int8" } else { "" },
            weights,
            model_type: config.model_type.clone(),
            architectures: config.architectures.clone(),
            vocab_size: config.decoder.vocab,
            hidden_size: config.decoder.hidden,
            max_length,
            max_running: batch.running,
            max_prefill_tokens: batch.prefill_tokens,
            max_step_tokens: step.tokens(),
            pooling: config.embedding.pooling,
            unnormalized: config.embedding.unnormalized,
            task: config.task(),
            is_encoder,
            takes_images: config.vision.is_some(),
            experts: config.decoder.expert_shape(),
            // A chain of drafts starts from its step's outputs, and needs the step's states until then.
            depth: if drafter.is_some() { 1 } else { backend.depth() },
            stages: 1,
            drafter,
        };
        let recipe = ModelRecipe::new(checkpoint, &model, plan);
        Ok(Self {
            updater: Arc::new(DeviceUpdater::new(recipe, backend.stage_opener(), shard, options.clone())),
            released: MemoryParts::NONE,
            expert_meter: ExpertMeter::default(),
            info,
            backend,
            memory,
            model,
            tables: CheckedTables::default(),
            padding,
            in_flight: VecDeque::new(),
            is_pipelined: shard.stages > 1,
        })
    }

    fn record_expert_work(&self) {
        if let Some(work) = self.model.expert_work() {
            self.expert_meter.record(0, work);
        }
    }

    /// The result depends only on the step, so that the members of a group all take it or all refuse it.
    fn check(&mut self, step: &Step) -> Result<()> {
        let EngineInfo { pages, max_step_tokens, depth, .. } = self.info;
        ensure!(self.in_flight.len() < depth, BadStep, "{depth} steps are already in flight");
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        ensure!(tokens <= max_step_tokens, BadStep, "a step of {tokens} tokens is over the limit of {max_step_tokens}");
        let copied = step.copies.iter().flat_map(|(from, to)| [from, to]);
        self.tables.check(step, pages)?;
        let states = step.chunks.iter().flat_map(|chunk| chunk.state.pages());
        for page in states.chain(copied) {
            ensure!(page.index() < pages, BadStep, "page {} is outside the pool of {pages}", page.0);
        }
        step.chunks.iter().try_for_each(|chunk| self.check_chunk(chunk))
    }

    fn check_tables(&self, chunk: &Chunk, pages: usize) -> Result<()> {
        let (groups, Chunk { start, tables, state, .. }) = (&self.info.groups, chunk);
        ensure!(tables.len() == groups.attention(), BadStep, "a chunk needs a table for each attention group");
        for (group, table) in tables.iter().enumerate() {
            ensure!(pages <= table.range().end, BadStep, "{} tokens need more pages", start + chunk.tokens.len());
            let first = groups.first_needed(group, start / groups.page_tokens());
            ensure!(table.first <= first, BadStep, "a block table lacks page {first}, which is in the window");
        }
        let (size, rows) = (groups.state_pages(), 1..=chunk.tokens.len());
        let saves_fit = state.saves.iter().all(|save| save.pages.len() == size && rows.contains(&save.tokens));
        let is_whole = state.from.len() == if *start == 0 { 0 } else { size };
        let is_sorted = state.saves.is_sorted_by_key(|save| save.tokens);
        ensure!(is_whole && saves_fit && is_sorted, BadStep, "a chunk's recurrent states do not fit it");
        Ok(())
    }

    fn check_follower(&self, chunk: &Chunk, earlier: usize) -> Result<()> {
        ensure!(!self.is_pipelined, BadStep, "a chunk cannot follow another in a pipeline");
        ensure!(chunk.tokens.len() == 1, BadStep, "a chunk that follows another has one token");
        ensure!(self.model.can_follow(earlier), BadStep, "chunk {earlier} of the step before has no single sample");
        let counts_tokens = |pick: &Pick| matches!(pick, Pick::Sample(it) if it.params.needs_generated_tokens());
        let has_penalties = chunk.outputs.iter().any(|spec| counts_tokens(&spec.pick));
        ensure!(!has_penalties, BadStep, "penalties cannot count a token that the host does not know yet");
        Ok(())
    }

    fn check_chunk(&self, chunk: &Chunk) -> Result<()> {
        let EngineInfo { layout, vocab_size, max_length, is_encoder, .. } = self.info;
        let has_head = self.info.has_head();
        let end = chunk.start.saturating_add(chunk.tokens.len());
        ensure!(!chunk.tokens.is_empty(), BadStep, "a chunk has no tokens");
        ensure!(end <= max_length, BadStep, "a sequence of {end} tokens is over the limit of {max_length}");
        if is_encoder {
            ensure!(chunk.start == 0, BadStep, "an encoder takes only whole prompts");
        } else {
            self.check_tables(chunk, layout.pages_for(end))?;
        }
        chunk.follows.map_or(Ok(()), |earlier| self.check_follower(chunk, earlier))?;
        self.model.check_images(chunk)?;
        if let Some(id) = chunk.adapter {
            ensure!(self.model.has_adapter(id), BadStep, "adapter {} is not loaded", id.0);
        }
        let known = |id: &u32| {
            ensure!((*id as usize) < vocab_size, BadStep, "token id {id} is outside the vocabulary of {vocab_size}");
            Ok(())
        };
        chunk.tokens.iter().try_for_each(known)?;
        for spec in &chunk.outputs {
            ensure!(spec.row < chunk.tokens.len(), BadStep, "an output names row {}, past its chunk", spec.row);
            ensure!(has_head || !spec.needs_logits(), BadStep, "this model has no output head: it only embeds");
            ensure!(self.info.experts.is_some() || !spec.routed_experts, BadStep, "this model has no experts");
            if let Pick::Given(id) | Pick::GivenUnder(id, _) = &spec.pick {
                known(id)?;
            }
            spec.logprobs.iter().flat_map(|wanted| &wanted.ids).try_for_each(known)?;
        }
        Ok(())
    }
}

impl Engine for DeviceEngine {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn memory(&self) -> Option<Arc<KvMemory>> {
        Some(self.memory.clone())
    }

    fn whole_pages(&self) -> Arc<dyn WholePages> {
        Arc::new(self.memory.clone())
    }

    fn start_transport(
        &self,
        config: TransportConfig,
        on_event: EventCallback,
    ) -> std::result::Result<JoinedTransport, StartError> {
        JoinedTransport::local(config, self.memory.clone(), on_event)
    }

    fn progress(&self) -> Arc<AtomicU64> {
        self.model.progress()
    }

    fn expert_meter(&self) -> ExpertMeter {
        self.record_expert_work();
        self.expert_meter.clone()
    }

    fn submit(&mut self, mut step: Step) -> Result<()> {
        // Without its weights a rank cannot serve the others either, and a group gives none of them a step.
        check_resident(self.released)?;
        if let Err(refusal) = self.check(&step) {
            return self.model.skip_step(self.backend.as_mut()).and(Err(refusal));
        }
        let chunks = step.chunks.len();
        self.backend.expect_repeats(self.padding.as_ref().is_some_and(|padding| padding.pad(&mut step)));
        let order = self.model.run(self.backend.as_mut(), &step)?;
        step.chunks.truncate(chunks);
        self.in_flight.push_back((order, step));
        Ok(())
    }

    fn complete(&mut self) -> Result<Vec<Vec<RowOutput>>> {
        let (order, step) = self.in_flight.pop_front().ok_or_else(|| Error::BadStep("no step is in flight".into()))?;
        let mut outputs = order.arrange(self.backend.complete()?);
        outputs.truncate(step.chunks.len());
        self.model.draft(self.backend.as_mut(), &step, &mut outputs)?;
        self.record_expert_work();
        Ok(outputs)
    }

    fn encode(&mut self, slice: TileSlice) -> Result<Option<TileRows>> {
        ensure!(self.info.takes_images, BadStep, "this model takes no images");
        check_resident(self.released)?;
        self.model.encode(self.backend.as_mut(), &slice)
    }

    fn load_adapter(&mut self, folder: &Path) -> Result<AdapterInfo> {
        self.model.load_adapter(self.backend.as_mut(), folder)
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.model.unload_adapter(self.backend.as_mut(), id);
    }

    fn weight_updater(&self) -> Arc<dyn WeightUpdater> {
        self.updater.clone()
    }

    fn commit_weights(&mut self, fingerprint: &str) -> Result<()> {
        check_idle(self.in_flight.len())?;
        self.updater.take(fingerprint)?.replace(&mut self.model, self.backend.as_mut())?;
        self.info.weights = fingerprint.into();
        Ok(())
    }

    fn release_memory(&mut self, parts: MemoryParts) -> Result<()> {
        if parts == MemoryParts::NONE {
            return Ok(());
        }
        check_idle(self.in_flight.len())?;
        // This comes before all that can fail on one rank alone, so that the ranks still agree on where experts lie.
        if parts.weights {
            self.model.forget_copies();
        }
        self.backend.forget_addresses()?;
        if parts.kv {
            self.memory.release().map_err(|error| Error::BadStep(format!("cannot release the KV memory: {error}")))?;
            self.released.kv = true;
        }
        if parts.weights {
            self.backend.release_matrices(&self.model.progress())?;
            self.model.free_spares(self.backend.as_mut());
            self.released.weights = true;
        }
        Ok(())
    }

    fn resume_memory(&mut self, parts: MemoryParts) -> Result<()> {
        if parts.weights {
            self.backend.resume_matrices(&self.model.progress())?;
            self.model.allocate_spares(self.backend.as_mut())?;
            self.released.weights = false;
        }
        if parts.kv {
            self.memory.resume().map_err(|error| Error::BadStep(format!("cannot resume the KV memory: {error}")))?;
            self.released.kv = false;
        }
        Ok(())
    }

    fn released(&self) -> MemoryParts {
        self.released
    }
}
