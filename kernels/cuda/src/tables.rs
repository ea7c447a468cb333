//! Keeps the sequences' block tables on the device from step to step, and sends only the entries that changed.

use std::sync::Arc;

use baton_kernels::{Result, SequenceRows, require};
use baton_kv::BlockTable;
use bytemuck::cast_slice;
use rustc_hash::FxHashMap;

use crate::device::CudaDevice;
use crate::driver::{CudaContext, DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::queue::DeviceScratch;

const ENTRY_BYTES: usize = size_of::<u32>();
/// A table has room to grow by a quarter, and at least by this many pages, before it has to move.
const LEAST_SPARE_PAGES: usize = 64;

struct KeptTable {
    /// The device has these entries.
    table: BlockTable,
    /// Its place has room for the pages with numbers below this.
    room: usize,
    /// Page number 0 would lie at this index. For a window that may be below zero, and wraps as the kernels' sum does.
    origin: u32,
    /// The last step that used it.
    step: usize,
}

/// Tables lie one after another in one buffer. Nothing says when a sequence has ended, so all are dropped once the
/// buffer is full, and those still in use are sent again.
pub(crate) struct DeviceTables {
    memory: DeviceScratch,
    used: usize,
    /// The key is a sequence and an attention group.
    kept: FxHashMap<((u64, u32), usize), KeptTable>,
    /// The entries to send, each as an index and a page.
    changes: Vec<[u32; 2]>,
    pool_pages: usize,
}

fn room_for(table: &BlockTable) -> usize {
    table.pages.len() + LEAST_SPARE_PAGES.max(table.pages.len() / 4)
}

impl DeviceTables {
    pub fn new(context: &Arc<CudaContext>, bytes: usize, pool_pages: usize) -> Result<Self> {
        let memory = DeviceScratch::new(context, bytes)?;
        Ok(Self { memory, used: 0, kept: FxHashMap::default(), changes: Vec::new(), pool_pages })
    }

    pub fn address(&self) -> DeviceAddress {
        self.memory.address()
    }

    /// Brings the device's tables up to date, and returns the origin of each, sequence after sequence.
    pub fn update(&mut self, device: &mut CudaDevice, sequences: &[SequenceRows]) -> Result<Vec<u32>> {
        self.send(device, sequences).inspect_err(|_| self.clear())
    }

    fn clear(&mut self) {
        self.kept.clear();
        self.changes.clear();
        self.used = 0;
    }

    fn send(&mut self, device: &mut CudaDevice, sequences: &[SequenceRows]) -> Result<Vec<u32>> {
        let tables = || {
            let numbered = sequences.iter().map(|rows| (rows.sequence, rows.tables.iter().enumerate()));
            numbered.flat_map(|(sequence, tables)| tables.map(move |(group, table)| ((sequence, group), table)))
        };
        let origins = loop {
            let step = device.queue.step();
            if let Some(origins) = tables().map(|(key, table)| self.place(key, table, step)).collect() {
                break origins;
            }
            self.clear();
            // Half of the buffer stays free, so that it does not fill again at once.
            let needed: usize = tables().map(|(_, table)| room_for(table)).sum();
            self.memory.reserve(&mut device.queue, 2 * needed * ENTRY_BYTES)?;
        };
        let highest = self.changes.iter().map(|&[_, page]| page).max().unwrap_or(0);
        require!((highest as usize) < self.pool_pages, "page {highest} is outside the pool");

        let [changes] = device.arguments.stage(&mut device.queue, [cast_slice(&self.changes)])?;
        let (count, parameters) = (self.changes.len(), parameters![self.address(), changes]);
        self.changes.clear();
        device.queue.launch(&device.kernels.set_entries, LaunchShape::threads(count), parameters.with(count as u32))?;
        Ok(origins)
    }

    /// Returns the table's origin, or nothing if the buffer is full.
    fn place(&mut self, key: ((u64, u32), usize), table: &BlockTable, step: usize) -> Option<u32> {
        let numbers = table.range();
        let (room, origin, first_changed) = match self.kept.get_mut(&key) {
            Some(kept) if kept.table.is_same(table) => {
                kept.step = step;
                return Some(kept.origin);
            }
            // Two chunks of one step may give the same sequence, and the first of them still needs its table.
            Some(kept) if kept.step != step && kept.table.first <= table.first && numbers.end <= kept.room => {
                let old = kept.table.pages.iter().skip(table.first - kept.table.first);
                let unchanged = old.zip(table.pages.iter()).take_while(|(old, new)| old == new).count();
                (kept.room, kept.origin, table.first + unchanged)
            }
            _ => {
                let (index, size) = (self.used, room_for(table));
                if (index + size) * ENTRY_BYTES > self.memory.bytes() {
                    return None;
                }
                self.used += size;
                (table.first + size, index.wrapping_sub(table.first) as u32, table.first)
            }
        };
        let entry = |number: usize| [origin.wrapping_add(number as u32), table.page(number).0];
        self.changes.extend((first_changed..numbers.end).map(entry));
        self.kept.insert(key, KeptTable { table: table.clone(), room, origin, step });
        Some(origin)
    }
}
