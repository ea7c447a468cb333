//! Lists the recurrent states that a step reads and saves, in the form that `device/states.cuh` describes.

use std::cell::Cell;

use baton_kernels::{PageWork, Result, require};
use baton_kv::PageId;

use crate::driver::DeviceAddress;
use crate::queue::ComputeQueue;

const NONE: u32 = u32::MAX;
/// A decoding sequence saves its own state, and now and then a snapshot.
const DECODE_SAVES: usize = 2;

#[derive(Default)]
pub(crate) struct DeviceStates {
    /// Every state has at least this many pages.
    pub pages: usize,
    /// The list has this many pages of each state.
    pub listed: usize,
    /// This many sequences have rows.
    pub chunks: usize,
    words: Vec<u32>,
    /// The list goes to the device when the step's first recurrent layer asks for it.
    address: Cell<Option<DeviceAddress>>,
}

impl DeviceStates {
    pub fn new(work: PageWork, pool_pages: usize) -> Result<Self> {
        let pages = work.state_pages()?;
        if pages == 0 {
            return Ok(Self::default());
        }
        // A step that names no state needs room only to say so.
        let listed = if pages == usize::MAX { 1 } else { pages };
        let rows: usize = work.sequences.iter().map(|sequence| sequence.tokens).sum();
        let sequences = work.sequences.iter().filter(|sequence| sequence.tokens > 0);
        let chunks = sequences.clone().count();
        let (mut words, mut first_rows, mut records) = (Vec::with_capacity(2 * rows), Vec::new(), Vec::new());
        let add_state = |records: &mut Vec<u32>, state: &[PageId]| {
            records.extend((0..listed).map(|index| state.get(index).map_or(NONE, |page| page.0)));
        };
        for sequence in sequences {
            for page in sequence.state.pages() {
                require!(page.index() < pool_pages, "page {} is outside the pool of {pool_pages}", page.0);
            }
            let (tokens, record) = (sequence.tokens as u32, (2 * rows + chunks + records.len()) as u32);
            first_rows.push(words.len() as u32 / 2);
            words.extend((0..tokens).flat_map(|token| [token, record]));
            records.extend([tokens, sequence.state.saves.len() as u32]);
            add_state(&mut records, &sequence.state.from);
            for save in &sequence.state.saves {
                records.push(save.tokens as u32);
                add_state(&mut records, &save.pages);
            }
        }
        // Decode steps with equally many rows get lists of one size, and so can share a graph.
        let usual = chunks * (2 + listed + DECODE_SAVES * (1 + listed));
        records.resize(records.len().next_multiple_of(usual.max(1)), 0);
        words.append(&mut first_rows);
        words.append(&mut records);
        Ok(Self { pages, listed, chunks, words, address: Cell::new(None) })
    }

    pub fn address(&self, queue: &mut ComputeQueue) -> Result<DeviceAddress> {
        let address = self.address.get().map_or_else(|| queue.keep(&self.words), Ok)?;
        self.address.set(Some(address));
        Ok(address)
    }
}
