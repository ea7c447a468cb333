//! Implements [`Backend`] for one GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kernels::{
    Activation, Attention, Backend, Broadcast, Compression, Convolution, ConvolutionInputs, Epilogue, Error, KeyIndex,
    KeyPooling, KvPlace, Lookup, MatrixId, MatrixImage, MatrixPart, MatrixRecurrence, ModelShapes, NgramTables, Norm,
    PageWork, Result, Rotary, Routing, RowToken, StageOpener, StagedMatrices, Storage, StreamWork, View, require,
};
use baton_kv::{KvMemory, PageId, PageLayout};
use baton_protocol::{OutputSpec, RowOutput};

use crate::VariantFinding;
use crate::buffers::DeviceBuffers;
use crate::compile;
use crate::device::CudaDevice;
use crate::driver::profile::is_profiling;
use crate::driver::{
    Communicator, CublasLt, CudaContext, CudaEvent, CudaModule, DeviceAllocation, Gpu, Hardware, probe,
};
use crate::kernels::Kernels;
use crate::matrices::{HostBands, Matrices};
use crate::ops::attention_plan::AttentionPlan;
use crate::ops::convolution::convolve;
use crate::ops::experts::ExpertState;
use crate::ops::outputs::StepOutputs;
use crate::ops::recurrence::recur;
use crate::ops::{all_gather, all_to_all, attention, compression, dense, index, matmul, ngrams, rows, store, streams};
use crate::pool::GpuPagePool;
use crate::queue::{ComputeQueue, DEPTH, DeviceScratch, FRAMES};
use crate::stage;
use crate::variants::Variants;

/// Raise this when a change to the host code, such as to packing, changes results. Changes to the kernels need nothing,
/// because their sources are hashed.
const ARITHMETIC_VERSION: u32 = 2;
/// The workspace is as large as this many staging buffers.
const WORKSPACE_FACTOR: usize = 8;
/// cuBLASLt's workspace is as large as this many. On a large GPU that is the 32 MiB which NVIDIA recommends for Hopper.
const CUBLAS_WORKSPACE_FACTOR: usize = 2;

#[derive(Clone, Debug)]
pub struct CudaOptions {
    /// An index into [`CudaInstallation::gpus`](crate::CudaInstallation::gpus).
    pub gpu: usize,
    /// The part of the GPU's memory to count as this back end's own, when it reports how much is free.
    pub memory_share: f64,
    /// Where compiled kernels and the self-test's findings are kept.
    pub cache: Option<PathBuf>,
    /// Each staging buffer and list has this size. The default is 1/1024 of the GPU's memory, from 1 to 16 MiB.
    pub staging_bytes: Option<usize>,
    /// Only these [variants](CudaBackend::variants) are used, where `cublaslt` stands for cuBLASLt. By default all may
    /// be.
    pub variants: Option<Vec<String>>,
    /// If this is not set, no step is replayed as a graph.
    pub graphs: bool,
}

impl CudaOptions {
    pub(crate) fn allows(&self, variant: &str) -> bool {
        self.variants.as_ref().is_none_or(|allowed| allowed.iter().any(|name| name == variant))
    }
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            gpu: 0,
            memory_share: 1.0,
            cache: compile::default_cache(),
            staging_bytes: None,
            variants: None,
            graphs: true,
        }
    }
}

/// Checks and chooses the kernels for a model.
pub(crate) type PrepareHook = Arc<dyn Fn(&mut CudaBackend, &ModelShapes) -> Result<()> + Send + Sync>;

pub struct CudaBackend {
    /// The self-test sets this hook. It is not called directly, because it opens back ends of its own.
    pub(crate) on_prepare: Option<PrepareHook>,
    pub(crate) options: CudaOptions,
    pub(crate) gpu: Gpu,
    pub(crate) driver: (u32, u32),
    pub(crate) arithmetic: String,
    pub(crate) findings: Vec<VariantFinding>,
    memory_budget: usize,
    staging_bytes: usize,
    pub(crate) device: CudaDevice,
    pub(crate) matrices: Matrices,
    experts: ExpertState,
    tasks: AttentionPlan,
    outputs: StepOutputs,
    pool: Option<GpuPagePool>,
    group: Option<Arc<Communicator>>,
    /// Each frame has an event that marks the end of its step.
    step_ends: Vec<CudaEvent>,
    completed: usize,
    /// This is true between `begin` and `submit`.
    building: bool,
    expects_repeats: bool,
}

impl CudaBackend {
    /// Opens the GPU with no self-test. An error says in one line what is missing.
    pub fn new(options: &CudaOptions) -> Result<Self> {
        let mut found = probe()?;
        let ordinal = options.gpu;
        require!(ordinal < found.gpus.len(), "there is no GPU {ordinal} among {}", found.gpus.len());
        let gpu = found.gpus.swap_remove(ordinal);
        gpu.check()?;
        let context = CudaContext::open(&gpu)?;
        let (hardware, fingerprint) = (Hardware::of(&context)?, compile::fingerprint(gpu.capability)?);
        let units = compile::cached(gpu.capability, options.cache.as_deref())?;
        let modules = units.iter().map(|unit| Ok((unit.name, CudaModule::load(&context, &unit.cubin)?)));
        let modules = modules.collect::<Result<HashMap<_, _>>>()?;
        let mut variants = Variants::find(|unit| &modules[unit], &hardware)?;
        variants.retain(|name| options.allows(name));

        let staging_bytes = options.staging_bytes.unwrap_or((gpu.memory_bytes >> 30).clamp(1, 16) << 20);
        let lists = || DeviceScratch::new(&context, staging_bytes);
        let queue = ComputeQueue::new(&context, staging_bytes)?;
        // A count for each 2 KiB of the workspace is more than its partial results can need.
        let arrivals = DeviceAllocation::new(&context, WORKSPACE_FACTOR * staging_bytes / 512, "attention")?;
        queue.fill(arrivals.address(), arrivals.bytes(), 0)?;
        let outputs = StepOutputs::new(&queue, staging_bytes)?;
        Ok(Self {
            on_prepare: None,
            options: options.clone(),
            driver: found.driver,
            findings: Vec::new(),
            arithmetic: format!("cuda{ARITHMETIC_VERSION}/sm_{}/{}", gpu.capability, &fingerprint.to_hex()[..12]),
            memory_budget: (gpu.memory_bytes as f64 * options.memory_share) as usize,
            gpu,
            staging_bytes,
            device: CudaDevice {
                queue,
                kernels: Kernels::find(&modules["basic"])?,
                variants,
                hardware,
                cublas: None,
                arrivals,
                buffers: DeviceBuffers::default(),
                arguments: lists()?,
                workspace: DeviceScratch::new(&context, WORKSPACE_FACTOR * staging_bytes)?,
            },
            matrices: Matrices::default(),
            experts: ExpertState::new(lists()?),
            tasks: AttentionPlan::default(),
            outputs,
            pool: None,
            group: None,
            step_ends: (0..FRAMES).map(|_| CudaEvent::new(&context)).collect::<Result<_>>()?,
            completed: 0,
            building: false,
            expects_repeats: false,
        })
    }

    /// Returns the names of the fast kernels that may be used.
    pub fn variants(&self) -> Vec<&'static str> {
        self.device.variants.names().collect()
    }

    /// Returns what the self-test found for the subjects of the last [`prepare`](Backend::prepare).
    pub fn findings(&self) -> &[VariantFinding] {
        &self.findings
    }

    pub(crate) fn open_cublas(&mut self) -> Result<()> {
        let bytes = CUBLAS_WORKSPACE_FACTOR * self.staging_bytes;
        if self.device.cublas.is_none() {
            self.device.cublas = Some(Arc::new(CublasLt::open(&self.device.queue.context, bytes)?));
        }
        Ok(())
    }

    /// Waits for the compute stream, and discards the step being built.
    fn settle(&mut self) -> Result<()> {
        self.building = false;
        self.device.queue.discard();
        self.device.queue.drain().map(|()| drop(self.outputs.take(self.device.queue.step())))
    }
}

/// Returns the page pool, which has a plan only while a step is being built.
fn planned(pool: &Option<GpuPagePool>, building: bool) -> Result<&GpuPagePool> {
    match pool {
        Some(pool) if building => Ok(pool),
        _ => Err(Error::Invalid("pages are used outside a step".into())),
    }
}

impl Drop for CudaBackend {
    /// Queued work must not outlive the memory it uses. The group goes before the wait, as it may wait for a dead
    /// rank, and its graphs before it, as NCCL waits for them.
    fn drop(&mut self) {
        self.device.queue.discard();
        self.device.queue.forget_graphs();
        self.group = None;
        let _ = self.settle();
    }
}

impl Backend for CudaBackend {
    fn device(&self) -> String {
        format!("cuda/{}/{}", self.options.gpu, self.gpu.name)
    }

    fn arithmetic(&self) -> String {
        self.arithmetic.clone()
    }

    fn depth(&self) -> usize {
        DEPTH
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        // Arguments, experts, a step's lists and results have a buffer each. The block tables' is not allocated yet.
        let (held, to_come) = ((WORKSPACE_FACTOR + 4) * self.staging_bytes, self.staging_bytes);
        let unspent = self.memory_budget.saturating_sub(held + self.matrices.bytes() + self.device.buffers.bytes());
        Ok(Some(self.device.queue.context.free_bytes()?.min(unspent).saturating_sub(to_come)))
    }

    fn load_matrix(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        self.matrices.load(&mut self.device.queue, parts, storage)
    }

    fn finish_weights(&mut self, fingerprint: &dyn Fn() -> String) -> Result<String> {
        self.matrices.finish_model();
        Ok(fingerprint())
    }

    fn stage_opener(&self) -> StageOpener {
        stage::opener(&self.matrices)
    }

    fn replace_matrices(&mut self, staged: StagedMatrices, progress: &AtomicU64) -> Result<()> {
        let bands = staged.downcast::<HostBands>().map_err(|_| Error::Invalid("no GPU staged the matrices".into()))?;
        self.matrices.replace(&mut self.device.queue, *bands, progress)
    }

    fn release_matrices(&mut self, progress: &AtomicU64) -> Result<()> {
        self.matrices.release(&mut self.device.queue, progress)
    }

    fn resume_matrices(&mut self, progress: &AtomicU64) -> Result<()> {
        self.matrices.resume(&mut self.device.queue, progress)
    }

    /// One rank might get its old addresses back and replay a graph, while another could not. NCCL forbids that.
    fn forget_addresses(&mut self) -> Result<()> {
        self.settle()?;
        self.device.queue.forget_graphs();
        Ok(())
    }

    fn free_matrix(&mut self, matrix: MatrixId) {
        self.matrices.free(&mut self.device.queue, matrix);
    }

    fn blank_like(&mut self, matrix: MatrixId) -> Result<MatrixId> {
        self.matrices.blank_like(&self.device.queue.context, matrix)
    }

    fn matrix_image(&self, matrix: MatrixId) -> Result<MatrixImage> {
        Ok(self.matrices.get(matrix)?.image())
    }

    fn read_image(&mut self, matrix: MatrixId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let stretches = self.matrices.get(matrix)?.locate(offset, bytes.len())?;
        stretches
            .into_iter()
            .try_for_each(|(address, stretch)| self.device.queue.download(address, &mut bytes[stretch]))
    }

    fn write_image(&mut self, matrix: MatrixId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.matrices.write_image(&mut self.device.queue, matrix, offset, bytes)
    }

    fn allocate(&mut self, rows: usize, columns: usize) -> Result<View> {
        self.device.buffers.allocate(&self.device.queue, rows, columns)
    }

    fn prepare(&mut self, shapes: &ModelShapes) -> Result<()> {
        self.forget_addresses()?;
        self.on_prepare.clone().map_or(Ok(()), |self_test| self_test(self, shapes))
    }

    fn attach(&mut self, layout: PageLayout, pages: usize) -> Result<Arc<KvMemory>> {
        // This also keeps the copies of the weights out of the first step.
        self.settle()?;
        self.pool = None;
        let pool = GpuPagePool::new(&mut self.device, layout, pages, self.staging_bytes)?;
        Ok(Arc::new(self.pool.insert(pool).shared()))
    }

    fn null_page(&self) -> Option<PageId> {
        self.pool.as_ref().map(|pool| pool.null_page)
    }

    fn expect_repeats(&mut self, repeats: bool) {
        self.expects_repeats = repeats;
    }

    fn begin(&mut self, work: PageWork) -> Result<()> {
        if self.building {
            self.settle()?;
        }
        require!(self.device.queue.step() - self.completed < DEPTH, "{DEPTH} steps are already in flight");
        self.building = true;
        self.tasks.clear();
        self.device.queue.begin_step();
        let Some(pool) = &mut self.pool else {
            require!(work.sequences.is_empty() && work.copies.is_empty(), "no pages are attached");
            return Ok(());
        };
        let origins = pool.update(&mut self.device, work)?;
        if self.expects_repeats && self.options.graphs && !is_profiling() {
            self.device.queue.record();
        }
        pool.plan(&mut self.device.queue, work.sequences, &origins)
    }

    fn submit(&mut self) -> Result<()> {
        if !self.building {
            self.begin(PageWork::default())?;
        }
        let queue = &mut self.device.queue;
        let end = &self.step_ends[queue.frame()];
        queue.stream()?.record(end)?;
        queue.next_step();
        self.building = false;
        Ok(())
    }

    fn complete(&mut self) -> Result<Vec<RowOutput>> {
        let step = self.completed;
        require!(step < self.device.queue.step(), "no step is in flight");
        self.step_ends[step % FRAMES].synchronize()?;
        self.completed += 1;
        Ok(self.outputs.take(step))
    }

    fn write(&mut self, values: &[f32], output: View) -> Result<()> {
        rows::write(&mut self.device, values, output)
    }

    fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()> {
        rows::fetch(&mut self.device, input, values)
    }

    fn copy(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        rows::combine(&self.device, input, Epilogue { scale, ..Epilogue::STORE }, output)
    }

    fn add(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        rows::combine(&self.device, input, Epilogue { scale, ..Epilogue::ADD }, output)
    }

    fn scale_rows(&mut self, input: View, output: View) -> Result<()> {
        rows::scale_rows(&self.device, input, output)
    }

    fn gather(&mut self, input: View, rows: &[u32], output: View) -> Result<()> {
        rows::gather(&mut self.device, input, rows, output)
    }

    fn embed(&mut self, lookup: &Lookup, tokens: &[RowToken], output: View) -> Result<()> {
        let table = self.matrices.get(lookup.table)?;
        matmul::embed(&mut self.device, table, lookup, tokens, self.outputs.sampled(), output)
    }

    fn norm(&mut self, input: View, norm: &Norm, output: View) -> Result<()> {
        rows::norm(&self.device, input, norm, output)
    }

    fn add_normalized(&mut self, delta: View, norm: &Norm, residual: View, next: Option<(&Norm, View)>) -> Result<()> {
        rows::add_normalized(&self.device, delta, norm, residual, next)
    }

    fn mix_streams(&mut self, work: &StreamWork) -> Result<()> {
        streams::mix_streams(&self.device, work)
    }

    fn head_matmul(&mut self, input: View, heads: &[MatrixId], shape: [usize; 2], output: View) -> Result<()> {
        matmul::head_matmul(&mut self.device, input, &self.matrices.get_all(heads)?, shape, output)
    }

    fn gated_matmul(
        &mut self,
        input: View,
        matrix: MatrixId,
        activation: Activation,
        projected: View,
        output: View,
    ) -> Result<()> {
        dense::gated_matmul(&mut self.device, input, self.matrices.get(matrix)?, activation, projected, output)
    }

    fn matmul(&mut self, input: View, matrix: MatrixId, epilogue: Epilogue, output: View) -> Result<()> {
        dense::matmul(&mut self.device, input, self.matrices.get(matrix)?, epilogue, output)
    }

    fn activate(&mut self, input: View, activation: Activation, up: Option<View>, output: View) -> Result<()> {
        rows::activate(&self.device, input, activation, up, output)
    }

    fn rotate(&mut self, heads: View, head_dim: usize, rotary: Rotary) -> Result<()> {
        store::rotate(&self.device, heads, head_dim, rotary)
    }

    fn rotate_and_store(
        &mut self,
        place: KvPlace,
        rotary: Option<Rotary>,
        queries: View,
        keys: View,
        values: Option<View>,
    ) -> Result<()> {
        let pool = planned(&self.pool, self.building)?;
        store::rotate_and_store(&self.device, pool, place, None, rotary, [queries, keys], values)
    }

    fn norm_and_store(&mut self, place: KvPlace, norms: &[Norm; 2], rotary: Rotary, qkv: [View; 3]) -> Result<()> {
        let pool = planned(&self.pool, self.building)?;
        store::rotate_and_store(&self.device, pool, place, Some(norms), Some(rotary), [qkv[0], qkv[1]], Some(qkv[2]))
    }

    fn compress(&mut self, tails: View, settings: &Compression, output: View) -> Result<()> {
        compression::compress(&mut self.device, planned(&self.pool, self.building)?, tails, settings, output)
    }

    fn store_entries(&mut self, keys: View, place: KvPlace, ratio: usize) -> Result<()> {
        compression::store_entries(&mut self.device, planned(&self.pool, self.building)?, keys, place, ratio)
    }

    fn pool_keys(&mut self, pooling: &KeyPooling, keys: View) -> Result<()> {
        index::pool_keys(&mut self.device, planned(&self.pool, self.building)?, pooling, keys)
    }

    fn choose_keys(&mut self, queries: View, index: &KeyIndex) -> Result<()> {
        index::choose_keys(&mut self.device, planned(&self.pool, self.building)?, queries, index)
    }

    fn attend(&mut self, queries: View, attention: &Attention, output: View) -> Result<()> {
        self.tasks.attend(&mut self.device, planned(&self.pool, self.building)?, queries, attention, output)
    }

    fn attend_all(&mut self, qkv: [View; 3], heads: usize, scale: f32, output: View) -> Result<()> {
        attention::attend_all(&mut self.device, qkv, heads, scale, output)
    }

    fn convolve(&mut self, inputs: ConvolutionInputs, convolution: &Convolution, output: View) -> Result<()> {
        convolve(&mut self.device, planned(&self.pool, self.building)?, inputs, convolution, output)
    }

    fn recur(&mut self, inputs: View, controls: View, recurrence: &MatrixRecurrence, output: View) -> Result<()> {
        recur(&mut self.device, planned(&self.pool, self.building)?, [inputs, controls], recurrence, output)
    }

    fn embed_ngrams(&mut self, tables: &NgramTables, tokens: &[RowToken], output: View) -> Result<()> {
        let (pool, sampled) = (planned(&self.pool, self.building)?, self.outputs.sampled());
        ngrams::embed_ngrams(&mut self.device, (pool, &self.matrices), (tokens, sampled), tables, output)
    }

    fn route(&mut self, logits: View, routing: &Routing) -> Result<()> {
        self.experts.route(&mut self.device, logits, routing)
    }

    fn assign_experts(&mut self, chosen: &[u32], experts: usize) -> Result<()> {
        self.experts.assign(&mut self.device, chosen, experts)
    }

    fn list_experts(&mut self, output: View) -> Result<()> {
        self.experts.list(&self.device, output)
    }

    fn expert_matmul(&mut self, input: View, experts: &[MatrixId], bias: Option<View>, output: View) -> Result<()> {
        self.experts.matmul(&mut self.device, input, &self.matrices.get_all(experts)?, bias, output)
    }

    fn mix_experts(&mut self, input: View, output: View) -> Result<()> {
        self.experts.mix(&self.device, input, output)
    }

    fn compute_outputs(&mut self, logits: Option<View>, hidden: View, specs: &[(usize, &OutputSpec)]) -> Result<()> {
        self.outputs.compute(&mut self.device, logits, hidden, specs)
    }

    /// NCCL too tells GPUs apart by their host and their PCI address.
    fn gpu_identity(&self) -> Option<String> {
        let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Some(format!("{host}{:?}", self.device.hardware.pci_address))
    }

    fn join(&mut self, rank: usize, ranks: usize, broadcast: Broadcast) -> Result<bool> {
        let group = Communicator::join(&self.device.queue.context, rank, ranks, broadcast)?;
        // The ranks must capture the same steps, but buffers of other sizes would grow and move at other times.
        let setting = if self.options.graphs { self.staging_bytes as u64 } else { 0 };
        if !all_gather::all_agree(&mut self.device, &group, setting)? && std::mem::take(&mut self.options.graphs) {
            tracing::warn!("no CUDA graphs are used, since the ranks differ in GPU memory or --no-cuda-graphs");
        }
        self.group = Some(Arc::new(group));
        Ok(true)
    }

    fn all_gather(&mut self, view: View, parts: &[Range<usize>]) -> Result<()> {
        let group = self.group.as_ref().ok_or_else(|| Error::Invalid("this GPU has joined no group".into()))?;
        all_gather::all_gather(&mut self.device, group, view, parts)
    }

    fn all_to_all(&mut self, sent: &[View], received: &[View]) -> Result<()> {
        let group = self.group.as_ref().ok_or_else(|| Error::Invalid("this GPU has joined no group".into()))?;
        all_to_all::all_to_all(&mut self.device, group, sent, received)
    }
}
