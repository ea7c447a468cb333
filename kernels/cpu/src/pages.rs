//! Tracks where the current step's KV and recurrent states lie in the memory.

use std::ops::Range;
use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{EntryHeads, Error, KvHeads, KvPlace, PageWork, Result, StatePlace, require};
use baton_kv::{BlockTable, KvMemory, PageAccessError, PageId, PageLayout, PageReadGuard, PageWriteGuard};
use baton_protocol::StateWork;

use crate::cell;

/// A sequence's share of the step.
#[derive(Clone, Copy)]
pub struct SequenceRun {
    pub first_row: usize,
    pub start: usize,
    pub tokens: usize,
    /// Its block tables begin at this index of [`StepPages::tables`].
    table: usize,
}

impl SequenceRun {
    pub fn end(&self) -> usize {
        self.start + self.tokens
    }
}

pub struct StepPages {
    memory: Arc<KvMemory>,
    pub runs: Vec<SequenceRun>,
    /// These are the runs' block tables: one for each of the `groups` attention groups.
    tables: Vec<BlockTable>,
    groups: usize,
    /// Each row's page in each group, and its token within it.
    slots: Vec<(PageId, usize)>,
    /// Where attention is bidirectional, each row sees the positions before this one.
    reaches: Vec<usize>,
    /// Each run has one of these, whose states have at least `state_pages` pages.
    states: Vec<StateWork>,
    state_pages: usize,
    /// These keep transfers and other back ends away from the pages that kernels reach through raw pointers.
    read_guards: Vec<PageReadGuard>,
    write_guards: Vec<PageWriteGuard>,
}

impl StepPages {
    pub fn new(memory: Arc<KvMemory>) -> Result<Self> {
        require!(memory.device().is_none(), "the CPU cannot use pages that are on a GPU");
        let layout = memory.layout();
        if layout.page_tokens != PAGE_TOKENS || layout.key_dim % 2 == 1 {
            let needs = format!("{PAGE_TOKENS} tokens with an even key width");
            return Err(Error::Unsupported(format!("pages must hold {needs}, unlike {layout:?}")));
        }
        require!(layout.key_dim > 0, "keys have no dimensions");
        Ok(Self {
            memory,
            runs: Vec::new(),
            tables: Vec::new(),
            groups: 1,
            slots: Vec::new(),
            reaches: Vec::new(),
            states: Vec::new(),
            state_pages: 0,
            read_guards: Vec::new(),
            write_guards: Vec::new(),
        })
    }

    pub fn layout(&self) -> &PageLayout {
        self.memory.layout()
    }

    pub fn rows(&self) -> usize {
        self.slots.len() / self.groups
    }

    pub fn state(&self, run: usize) -> &StateWork {
        &self.states[run]
    }

    pub fn state_pages(&self) -> usize {
        self.state_pages
    }

    pub fn reach(&self, row: usize) -> usize {
        self.reaches[row]
    }

    pub fn heads(&self, place: KvPlace) -> Result<KvHeads> {
        let heads = place.within(self.layout())?;
        require!(heads.group < self.groups, "no pages for layer {}", place.layer);
        Ok(heads)
    }

    /// Finds entries, of which every run must have all.
    pub fn entries(&self, place: KvPlace, ratio: usize) -> Result<EntryHeads> {
        let heads = EntryHeads::new(place, ratio, self.layout())?;
        require!(heads.kv.group < self.groups, "no pages for layer {}", place.layer);
        let is_whole = self.runs.iter().all(|run| self.first_position(run, heads.kv.group) == 0);
        require!(is_whole, "a row sees entries before its block table");
        Ok(heads)
    }

    pub fn groups(&self) -> usize {
        self.groups
    }

    /// Returns the first position that a run still has in a group.
    pub fn first_position(&self, run: &SequenceRun, group: usize) -> usize {
        self.tables[run.table + group].first * PAGE_TOKENS
    }

    /// Returns the start of the page in which a group has one of a run's positions.
    pub fn page_at(&self, run: &SequenceRun, group: usize, position: usize) -> *mut u8 {
        assert!(group < self.groups && position < run.end());
        self.start(self.tables[run.table + group].page(position / PAGE_TOKENS))
    }

    /// Takes guards on the step's pages, and makes its copies. After an error the step has no rows.
    pub fn begin(&mut self, work: PageWork) -> Result<()> {
        self.end();
        if let Err(error) = self.plan(work).and_then(|()| self.guard(work)) {
            self.end();
            return Err(error);
        }
        for &(from, to) in work.copies {
            // SAFETY: both are whole pages of the memory, on which the step has guards.
            unsafe { std::ptr::copy(self.start(from), self.start(to), self.layout().page_bytes()) };
        }
        Ok(())
    }

    /// Forgets the step's rows, so that no kernel can reach its pages, and drops their guards.
    pub fn end(&mut self) {
        self.runs.clear();
        self.tables.clear();
        self.slots.clear();
        self.reaches.clear();
        self.states.clear();
        self.read_guards.clear();
        self.write_guards.clear();
    }

    fn plan(&mut self, work: PageWork) -> Result<()> {
        self.groups = work.sequences.first().map_or(1, |sequence| sequence.tables.len().max(1));
        self.state_pages = work.state_pages()?;
        for sequence in work.sequences {
            self.states.push(sequence.state.clone());
            (0..self.groups).try_for_each(|group| sequence.used_pages(group).map(drop))?;
            let (tables, start, tokens) = (&sequence.tables[..self.groups], sequence.start, sequence.tokens);
            self.runs.push(SequenceRun { first_row: self.rows(), start, tokens, table: self.tables.len() });
            self.tables.extend_from_slice(tables);
            for (rows, is_bidirectional) in sequence.runs()? {
                let end = rows.end;
                self.reaches.extend(rows.map(|row| start + if is_bidirectional { end } else { row + 1 }));
            }
            for token in start..start + tokens {
                self.slots.extend(tables.iter().map(|table| (table.page(token / PAGE_TOKENS), token % PAGE_TOKENS)));
            }
        }
        Ok(())
    }

    fn guard(&mut self, PageWork { copies, sequences, .. }: PageWork) -> Result<()> {
        // Threads store rows side by side, so two rows in one place would be a data race.
        let mut slots = self.slots.clone();
        slots.sort_unstable();
        require!(slots.windows(2).all(|pair| pair[0] != pair[1]), "two rows of a step write the same token of a page");

        let mut written: Vec<_> = slots.iter().map(|&(page, _)| page).chain(copies.iter().map(|&(_, to)| to)).collect();
        written.extend(self.states.iter().flat_map(|state| &state.saves).flat_map(|save| &save.pages));
        written.sort_unstable();
        written.dedup();
        let refused = |error: PageAccessError| Error::Invalid(error.to_string());
        for &page in &written {
            self.write_guards.push(self.memory.write(page).map_err(refused)?);
        }
        let tables =
            sequences.iter().flat_map(|sequence| (0..self.groups).flat_map(|group| sequence.used_pages(group)));
        let states = self.states.iter().flat_map(|state| &state.from);
        for page in tables.flatten().chain(states).chain(copies.iter().map(|(from, _)| from)) {
            if written.binary_search(page).is_err() {
                self.read_guards.push(self.memory.read(*page).map_err(refused)?);
            }
        }
        Ok(())
    }

    fn start(&self, page: PageId) -> *mut u8 {
        // SAFETY: the step holds a guard on every page that its kernels reach.
        unsafe { self.memory.base() }.wrapping_add(page.index() * self.layout().page_bytes())
    }

    fn tiles(&self, page: PageId, slot: usize, head: usize) -> *mut u8 {
        let layout = self.layout();
        assert!(slot < layout.layers && head < layout.kv_heads);
        self.start(page).wrapping_add(layout.head_range(slot, head).start)
    }

    /// Returns the key tile, then the value tile, of one head in each of a run's pages from `first_page` on. A page
    /// that has left the window, and that no row sees, stands as the first that has not.
    pub fn tiles_from(
        &self,
        run: &SequenceRun,
        first_page: usize,
        heads: &KvHeads,
        head: usize,
    ) -> impl Iterator<Item = *const u8> {
        assert!(head < heads.layout.kv_heads);
        let (table, offset) = (&self.tables[run.table + heads.group], heads.start(head));
        let pages = (first_page..run.end().div_ceil(PAGE_TOKENS)).map(|number| table.page(number.max(table.first)));
        pages.map(move |page| self.start(page).wrapping_add(offset).cast_const())
    }

    /// Reads one head of a layer's state from pages that the step starts from. Without pages the state is zero.
    #[inline(always)]
    pub fn load_state(&self, pages: &[PageId], place: StatePlace, head: usize, state: &mut [f32]) {
        if pages.is_empty() {
            return state.fill(0.0);
        }
        for (page, byte, floats) in place.pieces(self.layout(), state.len()) {
            let (from, to) = (self.tiles(pages[page], place.slot, head).wrapping_add(byte), &mut state[floats]);
            // SAFETY: the piece lies within the head's cell of a guarded page, and only its own reader may save to it.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr().cast(), size_of_val(to)) };
        }
    }

    /// Writes one head of a layer's state.
    ///
    /// # Safety
    /// The pages must be those of one of the step's saves, and no other thread may use these floats of them.
    #[inline(always)]
    pub unsafe fn save_state(&self, pages: &[PageId], place: StatePlace, head: usize, state: &[f32]) {
        for (page, byte, floats) in place.pieces(self.layout(), state.len()) {
            let (from, to) = (&state[floats], self.tiles(pages[page], place.slot, head).wrapping_add(byte));
            // SAFETY: the piece lies within the head's cell of a page on which the step has a write guard.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr().cast(), size_of_val(from)) };
        }
    }

    /// Finds a head's `floats` in two of the step's states. Each piece has its address in both, and its range of the floats.
    #[inline(always)]
    pub fn state_pieces(
        &self,
        [from, to]: [&[PageId]; 2],
        place: StatePlace,
        head: usize,
        floats: usize,
    ) -> impl Iterator<Item = (*const f32, *mut f32, Range<usize>)> + Clone {
        place.pieces(self.layout(), floats).map(move |(page, byte, floats)| {
            let address = |state: &[PageId]| self.tiles(state[page], place.slot, head).wrapping_add(byte).cast::<f32>();
            (address(from).cast_const(), address(to), floats)
        })
    }

    /// Stores all heads of one row. `values` is empty for MLA.
    #[inline(always)]
    pub fn store(&self, row: usize, heads: &KvHeads, keys: &[f32], values: &[f32]) {
        let PageLayout { kv_heads, key_dim, value_dim, kv_type, .. } = heads.layout;
        let (page, token) = self.slots[row * self.groups + heads.group];
        for head in 0..kv_heads {
            let (key, value) = (&keys[head * key_dim..][..key_dim], &values[head * value_dim..][..value_dim]);
            // SAFETY: the step has a write guard on the page, and only this row writes this token.
            unsafe { cell::store(self.start(page).wrapping_add(heads.start(head)), kv_type, token, key, value) };
        }
    }
}
