//! One GPU as a [`Backend`].

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use baton_kernels::{
    Activation, Attention, Backend, Broadcast, Epilogue, Error, MatrixId, MatrixPart, Norm, PageWork, Read, Reading,
    Result, Rotary, Routing, Storage, View,
};
use baton_kv::{Arena, DevicePool};

use crate::buffers::Buffers;
use crate::compile;
use crate::driver::{Communicator, Context, Event, Gpu, Module, probe};
use crate::kernels::Kernels;
use crate::ops::Device;
use crate::ops::attention::Tasks;
use crate::ops::experts::Experts;
use crate::ops::matmul::Matrices;
use crate::ops::reads::Reads;
use crate::pool::Pool;
use crate::queue::{DEPTH, FRAMES, Queue, Scratch};

/// Rises when a change to the host code, such as to packing, changes results. The kernels are hashed.
const ARITHMETIC_VERSION: u32 = 1;
/// The workspace's size, in staging buffers.
const WORKSPACE_FACTOR: usize = 8;

#[derive(Clone, Debug)]
pub struct Options {
    /// An index into [`Probe::gpus`](crate::Probe::gpus).
    pub gpu: usize,
    /// The part of the GPU's memory to count as this back end's own, when it reports how much is free.
    pub memory_share: f64,
    /// Where compiled kernels are kept.
    pub cache: Option<PathBuf>,
    /// The size of each staging buffer and list. By default 1/1024 of the GPU's memory, from 1 to 16 MiB.
    pub staging_bytes: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self { gpu: 0, memory_share: 1.0, cache: compile::default_cache(), staging_bytes: None }
    }
}

pub struct CudaBackend {
    gpu: Gpu,
    ordinal: usize,
    arithmetic: String,
    memory_budget: usize,
    staging_bytes: usize,
    device: Device,
    matrices: Matrices,
    experts: Experts,
    tasks: Tasks,
    reads: Reads,
    pool: Option<Pool>,
    group: Option<Communicator>,
    /// By frame.
    step_ends: Vec<Event>,
    completed: usize,
    /// Between `begin` and `submit`.
    building: bool,
}

impl CudaBackend {
    /// Fails with one line that says what is missing.
    pub fn new(options: &Options) -> Result<Self> {
        let mut found = probe()?;
        let ordinal = options.gpu;
        require!(ordinal < found.gpus.len(), "there is no GPU {ordinal} among {}", found.gpus.len());
        let gpu = found.gpus.swap_remove(ordinal);
        gpu.check()?;
        let context = Context::open(&gpu)?;
        let fingerprint = compile::fingerprint(gpu.capability, found.nvrtc);
        let cubin = compile::cached_cubin(gpu.capability, fingerprint, options.cache.as_deref())?;

        let staging_bytes = options.staging_bytes.unwrap_or((gpu.memory_bytes >> 30).clamp(1, 16) << 20);
        let lists = || Scratch::new(&context, staging_bytes);
        Ok(Self {
            ordinal,
            arithmetic: format!("cuda{ARITHMETIC_VERSION}/sm_{}/{}", gpu.capability, &fingerprint.to_hex()[..12]),
            memory_budget: (gpu.memory_bytes as f64 * options.memory_share) as usize,
            gpu,
            staging_bytes,
            device: Device {
                queue: Queue::new(&context, staging_bytes)?,
                kernels: Kernels::find(&Module::load(&context, &cubin)?)?,
                buffers: Buffers::default(),
                arguments: lists()?,
                workspace: Scratch::new(&context, WORKSPACE_FACTOR * staging_bytes)?,
            },
            matrices: Matrices::default(),
            experts: Experts::new(lists()?),
            tasks: Tasks::new(lists()?),
            reads: Reads::new(&context, staging_bytes)?,
            pool: None,
            group: None,
            step_ends: (0..FRAMES).map(|_| Event::new(&context)).collect::<Result<_>>()?,
            completed: 0,
            building: false,
        })
    }

    /// Waits for all streams, and discards the step being built.
    fn settle(&mut self) -> Result<()> {
        let drained = self.device.queue.drain();
        let abandoned = self.pool.as_mut().map_or(Ok(()), |pool| pool.abandon(&self.device.queue));
        drained.and(abandoned).map(|()| drop(self.reads.take(self.device.queue.step())))
    }
}

/// The pool, with the plan of the step being built.
fn planned(pool: &Option<Pool>, building: bool) -> Result<&Pool> {
    pool.as_ref().filter(|_| building).ok_or_else(|| Error::Invalid("pages are used outside a step".into()))
}

impl Drop for CudaBackend {
    /// Queued work must not outlive the memory it uses. The group goes first, as it may wait for a dead rank.
    fn drop(&mut self) {
        self.group = None;
        let _ = self.settle();
    }
}

impl Backend for CudaBackend {
    fn device(&self) -> String {
        format!("cuda/{}/{}", self.ordinal, self.gpu.name)
    }

    fn arithmetic(&self) -> String {
        self.arithmetic.clone()
    }

    fn depth(&self) -> usize {
        DEPTH
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        // Arguments, experts, tasks and results have a list each. The pool's lists are still to come.
        let (held, to_come) = ((WORKSPACE_FACTOR + 4) * self.staging_bytes, FRAMES * self.staging_bytes);
        let unspent = self.memory_budget.saturating_sub(held + self.matrices.bytes() + self.device.buffers.bytes());
        Ok(Some(self.device.queue.context.free_bytes()?.min(unspent).saturating_sub(to_come)))
    }

    fn load_matrix(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        self.matrices.load(&mut self.device.queue, parts, storage)
    }

    fn free_matrix(&mut self, matrix: MatrixId) {
        self.matrices.free(&mut self.device.queue, matrix);
    }

    fn allocate(&mut self, rows: usize, columns: usize) -> Result<View> {
        self.device.buffers.allocate(&self.device.queue, rows, columns)
    }

    fn attach(&mut self, arena: Arc<Arena>, resident_pages: usize) -> Result<()> {
        // This also keeps the copies of the weights out of the first step.
        self.settle()?;
        self.pool = None;
        self.pool = Some(Pool::new(&self.device.queue, arena, resident_pages, self.staging_bytes)?);
        Ok(())
    }

    fn device_pool(&self) -> Option<Arc<dyn DevicePool>> {
        self.pool.as_ref().map(Pool::shared)
    }

    fn begin(&mut self, work: PageWork) -> Result<()> {
        if self.building {
            self.settle()?;
        }
        require!(self.device.queue.step() - self.completed < DEPTH, "{DEPTH} steps are already in flight");
        self.building = true;
        self.tasks.clear();
        match &mut self.pool {
            Some(pool) => pool.begin(&mut self.device.queue, work),
            None if work.sequences.is_empty() && work.copies.is_empty() => Ok(()),
            None => Err(Error::Invalid("no pages are attached".into())),
        }
    }

    fn submit(&mut self) -> Result<()> {
        if !self.building {
            self.begin(PageWork::default())?;
        }
        let queue = &mut self.device.queue;
        let end = &self.step_ends[queue.frame()];
        self.pool.as_ref().map_or_else(|| queue.stream.record(end), |pool| pool.record_end(queue, end))?;
        queue.next_step();
        self.building = false;
        Ok(())
    }

    fn complete(&mut self) -> Result<Vec<Reading>> {
        let step = self.completed;
        require!(step < self.device.queue.step(), "no step is in flight");
        self.step_ends[step % FRAMES].synchronize()?;
        self.completed += 1;
        self.pool.iter_mut().for_each(|pool| pool.complete(step));
        Ok(self.reads.take(step))
    }

    fn write(&mut self, values: &[f32], output: View) -> Result<()> {
        self.device.write(values, output)
    }

    fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()> {
        self.device.fetch(input, values)
    }

    fn copy(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        self.device.move_rows((input, None), (output, None), scale, false)
    }

    fn add(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        self.device.move_rows((input, None), (output, None), scale, true)
    }

    fn scale_rows(&mut self, input: View, output: View) -> Result<()> {
        self.device.scale_rows(input, output)
    }

    fn gather(&mut self, input: View, rows: &[u32], output: View) -> Result<()> {
        self.device.move_rows((input, Some(rows)), (output, None), 1.0, false)
    }

    fn scatter_add(&mut self, input: View, rows: &[u32], scale: f32, output: View) -> Result<()> {
        self.device.move_rows((input, None), (output, Some(rows)), scale, true)
    }

    fn embed(&mut self, table: MatrixId, ids: &[u32], scale: f32, output: View) -> Result<()> {
        self.device.embed(self.matrices.get(table)?, ids, scale, output)
    }

    fn norm(&mut self, input: View, norm: &Norm, output: View) -> Result<()> {
        self.device.norm(input, norm, output)
    }

    fn matmul(&mut self, input: View, matrix: MatrixId, epilogue: Epilogue, output: View) -> Result<()> {
        self.device.matmul(input, self.matrices.get(matrix)?, epilogue, output)
    }

    fn activate(&mut self, input: View, activation: Activation, up: Option<View>, output: View) -> Result<()> {
        self.device.activate(input, activation, up, output)
    }

    fn rotate_and_store(
        &mut self,
        layer: usize,
        rotary: Option<Rotary>,
        queries: View,
        keys: View,
        values: Option<View>,
    ) -> Result<()> {
        self.device.rotate_and_store(planned(&self.pool, self.building)?, layer, rotary, [queries, keys], values)
    }

    fn attend(&mut self, queries: View, attention: &Attention, output: View) -> Result<()> {
        self.tasks.attend(&mut self.device, planned(&self.pool, self.building)?, queries, attention, output)
    }

    fn attend_all(&mut self, qkv: [View; 3], heads: usize, scale: f32, output: View) -> Result<()> {
        self.device.attend_all(qkv, heads, scale, output)
    }

    fn route(&mut self, logits: View, routing: &Routing) -> Result<()> {
        self.experts.route(&mut self.device, logits, routing)
    }

    fn expert_matmul(&mut self, input: View, experts: &[MatrixId], output: View) -> Result<()> {
        let experts = experts.iter().map(|&expert| self.matrices.get(expert)).collect::<Result<Vec<_>>>()?;
        self.experts.matmul(&mut self.device, input, &experts, output)
    }

    fn mix_experts(&mut self, input: View, output: View) -> Result<()> {
        self.experts.mix(&self.device, input, output)
    }

    fn read(&mut self, logits: Option<View>, hidden: View, reads: &[(usize, &Read)]) -> Result<()> {
        self.reads.read(&mut self.device, logits, hidden, reads)
    }

    fn join(&mut self, rank: usize, ranks: usize, broadcast: Broadcast) -> Result<bool> {
        self.group = Some(Communicator::join(&self.device.queue.context, rank, ranks, broadcast)?);
        Ok(true)
    }

    fn all_gather(&mut self, view: View, parts: &[Range<usize>]) -> Result<()> {
        let group = self.group.as_ref().ok_or_else(|| Error::Invalid("this GPU has joined no group".into()))?;
        self.device.all_gather(group, view, parts)
    }
}
