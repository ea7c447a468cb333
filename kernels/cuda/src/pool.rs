//! Keeps KV pages on the device, as a write-through cache of the host's arena.
//!
//! Pages come in on one stream before a step computes, and what it writes goes out on another, a quarter of the layers
//! at a time, while the later layers compute.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Error, PageWork, Result, require};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use bytemuck::{Pod, Zeroable, cast_slice};

use crate::driver::{CudaEvent, CudaStream, DeviceAddress, LaunchShape};
use crate::kernels::{Kernels, parameters};
use crate::queue::{ComputeQueue, DeviceScratch, FRAMES};
use crate::slots::PoolMemory;

/// A step writes its pages to the arena in this many launches. A model with under two layers for each uses only one.
const WRITE_BACKS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuLayer {
    data: DeviceAddress,
    page_stride: u64,
    pub key_dim: u32,
    pub value_dim: u32,
    head_stride: u32,
    is_fp8: u32,
}

impl GpuLayer {
    pub fn new(pages: DeviceAddress, layout: &PageLayout, layer: usize) -> Self {
        Self {
            data: pages + layer * layout.layer_bytes(),
            page_stride: layout.page_bytes() as u64,
            key_dim: layout.key_dim as u32,
            value_dim: layout.value_dim as u32,
            head_stride: layout.head_bytes() as u32,
            is_fp8: (layout.kv_type == KvType::Fp8).into(),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuWritten {
    pool_page: u32,
    arena_page: u32,
    first: u32,
    end: u32,
}

/// How much of a page a step writes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Writes {
    Nothing,
    Part,
    All,
}

/// One sequence's share of a step.
#[derive(Clone, Copy)]
pub(crate) struct GpuRun {
    pub first_row: usize,
    pub start: usize,
    pub tokens: usize,
    /// Its block table starts at this index of [`PagePlan::block_tables`].
    pub block_table: usize,
}

/// Where a step's tokens lie in the pool.
#[derive(Default)]
pub(crate) struct PagePlan {
    pub runs: Vec<GpuRun>,
    pub rows: usize,
    pub block_tables: DeviceAddress,
    /// Each row's place is its slot times 16, plus its token in the page.
    pub places: DeviceAddress,
    written: DeviceAddress,
    written_pages: usize,
    /// These layers' new tokens have not been sent to the arena yet.
    unsent: Range<usize>,
}

pub(crate) struct GpuPagePool {
    pub layout: PageLayout,
    pub plan: PagePlan,
    slots: Arc<PoolMemory>,
    inbound: CudaStream,
    outbound: CudaStream,
    handover: CudaEvent,
    /// Each frame has its own lists, because the outbound stream still reads a step's lists while the next step
    /// computes.
    lists: Vec<DeviceScratch>,
}

impl GpuPagePool {
    pub fn new(queue: &ComputeQueue, arena: Arc<KvMemory>, slots: usize, list_bytes: usize) -> Result<Self> {
        let (layout, context) = (*arena.layout(), &queue.context);
        let even = layout.key_dim > 0 && layout.key_dim % 2 == 0 && layout.value_dim % 2 == 0;
        if layout.page_tokens != PAGE_TOKENS || !even {
            return Err(Error::Unsupported(format!("the CUDA kernels cannot use pages of {layout:?}")));
        }
        Ok(Self {
            layout,
            plan: PagePlan::default(),
            lists: (0..FRAMES).map(|_| DeviceScratch::new(context, list_bytes)).collect::<Result<_>>()?,
            slots: Arc::new(PoolMemory::new(context, arena, slots)?),
            inbound: CudaStream::new(context)?,
            outbound: CudaStream::new(context)?,
            handover: CudaEvent::new(context)?,
        })
    }

    pub fn layer(&self, layer: usize) -> Result<GpuLayer> {
        require!(layer < self.layout.layers, "there is no layer {layer} among {}", self.layout.layers);
        Ok(GpuLayer::new(self.slots.address(0), &self.layout, layer))
    }

    /// Holds the page's slot for the step. A page that had none is fetched, unless all of it will be overwritten.
    fn slot(&self, page: PageId, step: usize, writes: Writes) -> Result<u32> {
        self.slots.arena.ensure_pinned(page)?;
        let mut residency = self.slots.residency.lock();
        if let Some(slot) = residency.hold(page, step, writes != Writes::Nothing) {
            return Ok(slot);
        }
        let full = || Error::Invalid("the steps in flight use more pages than the GPU's pool holds".into());
        let slot = residency.claim(page, step).ok_or_else(full)?;
        if writes != Writes::All {
            self.slots.arena.upload(page, self.slots.address(slot), &self.inbound)?;
        }
        Ok(slot)
    }

    /// Checks the work, and keeps the step's resident pages from being evicted for its other pages.
    fn hold_resident(&mut self, work: PageWork, step: usize) -> Result<()> {
        let mut residency = self.slots.residency.lock();
        let pages = residency.pages();
        let tables = work.sequences.iter().map(|sequence| sequence.used_pages(0)).collect::<Result<Vec<_>>>()?;
        let used = || tables.iter().copied().flatten().chain(work.copies.iter().flat_map(|(from, to)| [from, to]));
        for page in used().chain(work.arrived) {
            require!(page.index() < pages, "page {} is outside the arena of {pages}", page.0);
        }
        work.arrived.iter().for_each(|&page| residency.arrived(page));
        for &page in used() {
            residency.hold(page, step, false);
        }
        Ok(())
    }

    pub fn begin(&mut self, queue: &mut ComputeQueue, work: PageWork) -> Result<()> {
        let step = queue.step();
        self.hold_resident(work, step)?;
        let mut copies = Vec::new();
        for &(from, to) in work.copies.iter().filter(|(from, to)| from != to) {
            copies.push((self.slot(from, step, Writes::Nothing)?, self.slot(to, step, Writes::All)?, to));
        }
        self.plan(queue, work)?;
        queue.stream.follow(&self.inbound, &self.handover)?;

        for (from, to, page) in copies {
            queue.stream.copy(self.slots.address(from), self.slots.address(to), self.layout.page_bytes())?;
            self.outbound.follow(&queue.stream, &self.handover)?;
            self.slots.arena.download(self.slots.address(to), page, &self.outbound)?;
        }
        Ok(())
    }

    fn plan(&mut self, queue: &mut ComputeQueue, work: PageWork) -> Result<()> {
        let (mut runs, mut tables, mut places, mut written) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for sequence in work.sequences.iter().filter(|sequence| sequence.tokens > 0) {
            let (start, tokens) = (sequence.start, sequence.tokens);
            runs.push(GpuRun { first_row: places.len(), start, tokens, block_table: tables.len() });
            for (index, &page) in sequence.used_pages(0)?.iter().enumerate() {
                let within = |position: usize| position.saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS) as u32;
                let (first, end) = (within(start), within(start + tokens));
                let writes = match (end - first) as usize {
                    0 => Writes::Nothing,
                    PAGE_TOKENS => Writes::All,
                    _ => Writes::Part,
                };
                let slot = self.slot(page, queue.step(), writes)?;
                tables.push(slot);
                if first < end {
                    places.extend((first..end).map(|token| slot * PAGE_TOKENS as u32 + token));
                    written.push(GpuWritten { pool_page: slot, arena_page: page.0, first, end });
                }
            }
        }
        let (rows, written_pages) = (places.len(), written.len());
        let lists = [cast_slice(&tables), cast_slice(&places), cast_slice(&written)];
        let [block_tables, places, written] = self.lists[queue.frame()].stage(queue, lists)?;
        self.plan = PagePlan { runs, rows, block_tables, places, written, written_pages, unsent: 0..0 };
        Ok(())
    }

    /// Notes that the step's tokens have been stored in a layer, and sends them to the arena when enough have gathered.
    pub fn stored(&mut self, queue: &ComputeQueue, kernels: &Kernels, layer: usize) -> Result<()> {
        if self.plan.unsent.end != layer {
            self.write_back(queue, kernels)?;
            self.plan.unsent.start = layer;
        }
        self.plan.unsent.end = layer + 1;
        let layers = self.layout.layers;
        let pieces = if layers < 2 * WRITE_BACKS { 1 } else { WRITE_BACKS };
        let ends_piece = (layer + 1) * pieces / layers > layer * pieces / layers;
        if ends_piece { self.write_back(queue, kernels) } else { Ok(()) }
    }

    fn write_back(&mut self, queue: &ComputeQueue, kernels: &Kernels) -> Result<()> {
        let layers = self.plan.unsent.clone();
        if layers.is_empty() {
            return Ok(());
        }
        self.plan.unsent.start = layers.end;
        let arena = GpuLayer::new(self.slots.arena.address(), &self.layout, layers.start);
        let heads = layers.len() * self.layout.kv_heads;
        let shape = LaunchShape::looping([self.plan.written_pages, heads], self.layout.head_bytes() / 8);
        self.outbound.follow(&queue.stream, &self.handover)?;
        let parameters = parameters![self.layer(layers.start)?, arena, self.plan.written];
        kernels.write_back.launch(&self.outbound, shape, parameters)
    }

    /// Records the moment at which the step has been computed, and its pages are in the arena.
    pub fn record_end(&mut self, queue: &ComputeQueue, kernels: &Kernels, end: &CudaEvent) -> Result<()> {
        self.write_back(queue, kernels)?;
        self.outbound.follow(&queue.stream, &self.handover)?;
        self.outbound.record(end)
    }

    pub fn complete(&mut self, step: usize) {
        self.slots.residency.lock().complete(step);
    }

    /// Waits until nothing touches the arena, and forgets the pages of the step being built.
    pub fn abandon(&mut self, queue: &ComputeQueue) -> Result<()> {
        self.plan = PagePlan::default();
        let quiet = self.inbound.synchronize().and(self.outbound.synchronize());
        // The slots are freed only now, because a transfer may take a freed slot at once.
        self.slots.residency.lock().abandon(queue.step());
        quiet
    }
}
