//! Checks the rule that a real worker's page guards enforce: a page that is being written has no other user.

use std::collections::{BTreeMap, VecDeque};

use baton_kv::{PageId, PageName};
use baton_protocol::Step;
use baton_sched::{TransferId, WorkerAction, WorkerInput};

/// The pages of each transfer that has not been answered yet.
#[derive(Default)]
pub struct PageUsers {
    readers: BTreeMap<TransferId, Vec<PageId>>,
    writers: BTreeMap<TransferId, Vec<PageId>>,
    /// The pages of each step in flight.
    steps: VecDeque<Vec<PageId>>,
}

impl PageUsers {
    pub fn note_action(&mut self, action: &WorkerAction) {
        let unnamed = |pages: &[(PageName, PageId)]| pages.iter().map(|&(_, page)| page).collect();
        match action {
            WorkerAction::Receive { transfer, pages, .. } => self.begin_writing(*transfer, pages.clone()),
            WorkerAction::Send { transfer, pages } => self.begin_reading(*transfer, pages.clone()),
            WorkerAction::Load { transfer, pages, .. } => self.begin_writing(*transfer, unnamed(pages)),
            WorkerAction::Save { transfer, pages } => self.begin_reading(*transfer, unnamed(pages)),
            WorkerAction::Copy { transfer, pages } => {
                let (sources, targets) = pages.iter().copied().unzip();
                self.begin_reading(*transfer, sources);
                self.begin_writing(*transfer, targets);
            }
            _ => {}
        }
    }

    fn begin_writing(&mut self, transfer: TransferId, pages: Vec<PageId>) {
        self.check_write(&pages);
        let is_in_step = self.steps.iter().flatten().any(|page| pages.contains(page));
        assert!(!is_in_step, "a page was offered while a step could still use it");
        self.writers.insert(transfer, pages);
    }

    fn begin_reading(&mut self, transfer: TransferId, pages: Vec<PageId>) {
        self.check_read(&pages);
        self.readers.entry(transfer).or_default().extend(pages);
    }

    pub fn note_input(&mut self, input: &WorkerInput) {
        match input {
            WorkerInput::Received(transfer, _) => self.writers.remove(transfer),
            WorkerInput::Sent(transfer, ..) | WorkerInput::Saved(transfer, _) => self.readers.remove(transfer),
            WorkerInput::Copied(transfer, _) => self.readers.remove(transfer).and(self.writers.remove(transfer)),
            _ => None,
        };
    }

    pub fn begin_step(&mut self, step: &Step, page_tokens: usize) {
        let (mut read, mut written): (Vec<PageId>, Vec<PageId>) = step.copies.iter().copied().unzip();
        for chunk in &step.chunks {
            for table in &chunk.tables {
                let (earlier, own) = table.pages.split_at(chunk.start / page_tokens - table.first);
                read.extend(earlier);
                written.extend(own);
            }
            read.extend(&chunk.state.from);
            written.extend(chunk.state.saves.iter().flat_map(|save| &save.pages));
        }
        self.check_read(&read);
        self.check_write(&written);
        self.steps.push_back([read, written].concat());
    }

    pub fn end_step(&mut self) {
        self.steps.pop_front();
    }

    fn check_read(&self, pages: &[PageId]) {
        let is_written = self.writers.values().flatten().any(|page| pages.contains(page));
        assert!(!is_written, "a page was used while a transfer could still write it");
    }

    fn check_write(&self, pages: &[PageId]) {
        self.check_read(pages);
        let is_read = self.readers.values().flatten().any(|page| pages.contains(page));
        assert!(!is_read, "a page was written while a transfer could still read it");
    }
}
