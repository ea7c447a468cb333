//! The machine under a worker, as its engine and the transport see it.

use std::time::Duration;

use baton_kv::PageId;

/// The KV of one position.
#[derive(Clone, Copy, Debug, Default)]
pub struct ToyKv {
    pub hash: u64,
    /// One bit for each arithmetic that had a part in it.
    pub arithmetics: u8,
}

pub struct SimHost {
    pub is_alive: bool,
    pub frozen_until: Duration,
    pub arithmetic: u8,
    /// This is empty when answers are not checked.
    memory: Vec<ToyKv>,
    page_tokens: usize,
}

impl SimHost {
    pub fn new(pages: usize, page_tokens: usize, arithmetic: u8) -> Self {
        let memory = vec![ToyKv::default(); pages * page_tokens];
        Self { is_alive: true, frozen_until: Duration::ZERO, arithmetic, memory, page_tokens }
    }

    pub fn has_memory(&self) -> bool {
        !self.memory.is_empty()
    }

    pub fn read(&self, page: PageId) -> Vec<ToyKv> {
        self.memory.chunks(self.page_tokens).nth(page.index()).unwrap_or_default().to_vec()
    }

    pub fn write(&mut self, page: PageId, contents: &[ToyKv]) {
        if let Some(slot) = self.memory.chunks_mut(self.page_tokens).nth(page.index()) {
            slot.copy_from_slice(contents);
        }
    }

    /// The KV at a position of the sequence that has this block table.
    pub fn at(&mut self, table: &[PageId], position: usize) -> &mut ToyKv {
        &mut self.memory[table[position / self.page_tokens].index() * self.page_tokens + position % self.page_tokens]
    }
}
