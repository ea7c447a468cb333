//! Holds the device's KV pages, and works out where a step's tokens lie in them.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{EntryHeads, Error, KvHeads, KvPlace, PageWork, Result, SequenceRows, StatePlace, require};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use bytemuck::{Pod, Zeroable};

use crate::device::CudaDevice;
use crate::driver::DeviceAddress;
use crate::page_memory::PoolMemory;
use crate::queue::ComputeQueue;
use crate::states::DeviceStates;
use crate::tables::DeviceTables;

/// A row's place must fit in 32 bits, also in the null page.
const MOST_PAGES: usize = (1 << 32) / PAGE_TOKENS - 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuLayer {
    data: DeviceAddress,
    page_stride: u64,
    pub key_dim: u32,
    pub value_dim: u32,
    head_stride: u32,
    is_fp8: u32,
    cell_heads: u32,
    gap: u32,
}

impl GpuLayer {
    pub fn new(pages: DeviceAddress, layout: &PageLayout, slot: usize) -> Self {
        Self {
            data: pages + slot * layout.layer_bytes(),
            page_stride: layout.page_bytes() as u64,
            key_dim: layout.key_dim as u32,
            value_dim: layout.value_dim as u32,
            head_stride: layout.head_bytes() as u32,
            is_fp8: (layout.kv_type == KvType::Fp8).into(),
            cell_heads: 1,
            gap: 0,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuStates {
    slot: GpuLayer,
    offset: u32,
    pages: u32,
}

/// One sequence's share of a step.
#[derive(Clone, Copy)]
pub(crate) struct GpuRun {
    pub first_row: usize,
    pub start: usize,
    pub tokens: usize,
    /// Its page number 0 has this index among the block tables.
    pub block_table: u32,
}

impl GpuRun {
    pub fn part(self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, start: self.start + rows.start, tokens: rows.len(), ..self }
    }
}

/// Where a step's tokens lie in one attention group.
pub(crate) struct GroupPlan {
    pub runs: Vec<GpuRun>,
    /// If the step has bidirectional ranges, these are its runs again, cut there: the causal pieces, and then the ranges.
    pub pieces: Option<[Vec<GpuRun>; 2]>,
    /// Each row's place is its page times 16, plus its token in the page.
    pub places: DeviceAddress,
    /// A wider window would reach before the first page of some table.
    pub widest_window: usize,
}

pub(crate) struct GpuPagePool {
    pub layout: PageLayout,
    /// The step being built has this many rows.
    pub rows: usize,
    /// This page follows the others. Rows that only fill a step up write to it, so no sequence may have it.
    pub null_page: PageId,
    pub states: DeviceStates,
    groups: Vec<GroupPlan>,
    memory: Arc<PoolMemory>,
    tables: DeviceTables,
}

impl GpuPagePool {
    pub fn new(device: &mut CudaDevice, layout: PageLayout, pages: usize, staging_bytes: usize) -> Result<Self> {
        let even = layout.key_dim > 0 && layout.key_dim.is_multiple_of(2) && layout.value_dim.is_multiple_of(2);
        if layout.page_tokens != PAGE_TOKENS || !even || layout.page_bytes() == 0 {
            return Err(Error::Unsupported(format!("the CUDA kernels cannot use pages of {layout:?}")));
        }
        require!(pages <= MOST_PAGES, "a GPU's pool has {MOST_PAGES} pages at most, not {pages}");
        Ok(Self {
            layout,
            rows: 0,
            null_page: PageId(pages as u32),
            states: DeviceStates::default(),
            groups: Vec::new(),
            tables: DeviceTables::new(&device.queue.context, staging_bytes, pages + 1)?,
            memory: Arc::new(PoolMemory::new(device, pages, layout.page_bytes(), staging_bytes)?),
        })
    }

    pub fn shared(&self) -> KvMemory {
        KvMemory::on_device(self.layout, self.memory.clone())
    }

    pub fn block_tables(&self) -> DeviceAddress {
        self.tables.address()
    }

    /// Returns where a layer's heads lie in every page, and the step's plan for the layer's group.
    pub fn layer(&self, place: KvPlace) -> Result<(KvHeads, GpuLayer, &GroupPlan)> {
        self.find(place, place.within(&self.layout)?)
    }

    /// Does the same for entries, of which every sequence must have all.
    pub fn entries(&self, place: KvPlace, ratio: usize) -> Result<(EntryHeads, GpuLayer, &GroupPlan)> {
        let heads = EntryHeads::new(place, ratio, &self.layout)?;
        let (_, layer, group) = self.find(place, heads.kv)?;
        require!(group.widest_window == usize::MAX, "a row sees entries before its block table");
        Ok((heads, layer, group))
    }

    pub fn groups(&self) -> &[GroupPlan] {
        &self.groups
    }

    fn find(&self, place: KvPlace, heads: KvHeads) -> Result<(KvHeads, GpuLayer, &GroupPlan)> {
        require!(heads.group < self.groups.len(), "the step has no pages for layer {}", place.layer);
        require!(heads.layout.value_dim.is_multiple_of(2), "the CUDA kernels cannot use heads of {place:?}");
        let layer = GpuLayer {
            page_stride: self.layout.page_bytes() as u64,
            cell_heads: heads.per_cell as u32,
            gap: heads.gap as u32,
            ..GpuLayer::new(self.memory.address() + heads.start(0), &heads.layout, 0)
        };
        Ok((heads, layer, &self.groups[heads.group]))
    }

    pub fn slot(&self, slot: usize) -> GpuLayer {
        GpuLayer::new(self.memory.address(), &self.layout, slot)
    }

    pub fn layer_states(&self, place: StatePlace) -> GpuStates {
        GpuStates { slot: self.slot(place.slot), offset: place.offset as u32, pages: self.states.listed as u32 }
    }

    fn page(&self, page: PageId) -> Result<DeviceAddress> {
        require!(page < self.null_page, "page {} is outside the pool of {}", page.0, self.null_page.0);
        Ok(self.memory.address() + page.index() * self.layout.page_bytes())
    }

    /// Queues the part of a step that differs too much between steps for a graph: its copies, and the changes to its
    /// block tables. Returns the tables' origins, for [`plan`](Self::plan).
    pub fn update(&mut self, device: &mut CudaDevice, work: PageWork) -> Result<Vec<u32>> {
        self.rows = 0;
        self.groups.clear();
        self.states = DeviceStates::new(work, self.null_page.index())?;
        for &(from, to) in work.copies.iter().filter(|(from, to)| from != to) {
            device.queue.copy(self.page(from)?, self.page(to)?, self.layout.page_bytes())?;
        }
        self.tables.update(device, work.sequences)
    }

    pub fn plan(&mut self, queue: &mut ComputeQueue, sequences: &[SequenceRows], origins: &[u32]) -> Result<()> {
        let groups = sequences.first().map_or(0, |sequence| sequence.tables.len());
        require!(sequences.iter().all(|it| it.tables.len() == groups), "the sequences differ in their cache groups");
        let has_ranges = sequences.iter().any(|sequence| !sequence.bidirectional.is_empty());
        for group in 0..groups {
            let (mut runs, mut places, mut widest_window) = (Vec::new(), Vec::new(), usize::MAX);
            let mut pieces = has_ranges.then(<[Vec<GpuRun>; 2]>::default);
            for (index, sequence) in sequences.iter().enumerate().filter(|(_, sequence)| sequence.tokens > 0) {
                sequence.used_pages(group)?;
                let (table, SequenceRows { start, tokens, .. }) = (&sequence.tables[group], *sequence);
                let run =
                    GpuRun { first_row: places.len(), start, tokens, block_table: origins[index * groups + group] };
                runs.push(run);
                if let Some(pieces) = &mut pieces {
                    for (rows, is_bidirectional) in sequence.runs()? {
                        pieces[usize::from(is_bidirectional)].push(run.part(rows));
                    }
                }
                let place = |at: usize| table.page(at / PAGE_TOKENS).0 * PAGE_TOKENS as u32 + (at % PAGE_TOKENS) as u32;
                places.extend((start..start + tokens).map(place));
                if table.first > 0 {
                    widest_window = widest_window.min(start + 1 - table.first * PAGE_TOKENS);
                }
            }
            self.rows = places.len();
            self.groups.push(GroupPlan { runs, pieces, places: queue.keep(&places)?, widest_window });
        }
        Ok(())
    }
}
