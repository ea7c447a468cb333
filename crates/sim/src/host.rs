//! The machine under a worker, as its engine and the transport see it.

use std::time::Duration;

use baton_kv::{BlockTable, PageId};

/// The KV of one position, or a page's share of a recurrent state.
#[derive(Clone, Copy, Debug, Default)]
pub struct ToyKv {
    pub hash: u64,
    /// The model's state before the position, from which a window goes on.
    pub before: u64,
    /// One bit for each arithmetic that had a part in it.
    pub arithmetics: u8,
    /// One bit for each number of weights that had a part in it.
    pub weights: u32,
}

pub struct SimHost {
    pub is_alive: bool,
    pub frozen_until: Duration,
    pub arithmetic: u8,
    /// This is empty when answers are not checked.
    memory: Vec<ToyKv>,
    is_released: bool,
    page_tokens: usize,
}

impl SimHost {
    pub fn new(pages: usize, page_tokens: usize, arithmetic: u8) -> Self {
        let memory = vec![ToyKv::default(); pages * page_tokens];
        Self { is_alive: true, frozen_until: Duration::ZERO, arithmetic, memory, is_released: false, page_tokens }
    }

    pub fn has_memory(&self) -> bool {
        !self.memory.is_empty()
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Memory that is released loses its contents.
    pub fn set_released(&mut self, is_released: bool) {
        if is_released {
            self.memory.fill(ToyKv::default());
        }
        self.is_released = is_released;
    }

    pub fn read(&self, page: PageId) -> Vec<ToyKv> {
        assert!(!self.is_released, "a page was read while its memory was released");
        self.memory.chunks(self.page_tokens).nth(page.index()).unwrap_or_default().to_vec()
    }

    pub fn write(&mut self, page: PageId, contents: &[ToyKv]) {
        assert!(!self.is_released, "a page was written while its memory was released");
        if let Some(slot) = self.memory.chunks_mut(self.page_tokens).nth(page.index()) {
            slot.copy_from_slice(contents);
        }
    }

    /// The KV at a position of the sequence that has this block table.
    pub fn at(&mut self, table: &BlockTable, position: usize) -> &mut ToyKv {
        let page = table.page(position / self.page_tokens);
        &mut self.memory[page.index() * self.page_tokens + position % self.page_tokens]
    }

    /// What a page holds of a recurrent state.
    pub fn state(&mut self, page: PageId) -> &mut ToyKv {
        &mut self.memory[page.index() * self.page_tokens]
    }
}
