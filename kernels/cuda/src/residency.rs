//! Tracks which of the arena's pages the device holds, and in which slots.

use baton_kv::PageId;

#[derive(Clone, Copy, Default)]
struct SlotState {
    page: Option<PageId>,
    /// This is one more than the last step that used the slot.
    busy_until: usize,
    /// This is one more than the last step that filled the slot or wrote to it.
    changing_until: usize,
    /// This many transfers are reading or writing the slot.
    pins: u32,
    /// A transfer wrote the page here, and no step has yet been told that it arrived.
    delivered: bool,
    /// The slot has been used since the clock hand last passed it.
    recent: bool,
}

/// The arena has every completed write, so any slot that no step in flight and no transfer uses may be given away.
pub(crate) struct Residency {
    slot_of_page: Vec<Option<u32>>,
    slots: Vec<SlotState>,
    free: Vec<u32>,
    hand: usize,
    /// Steps before this one have completed.
    completed: usize,
}

impl Residency {
    pub fn new(pages: usize, slots: usize) -> Self {
        let free = (0..slots as u32).rev().collect();
        Self { slot_of_page: vec![None; pages], slots: vec![SlotState::default(); slots], free, hand: 0, completed: 0 }
    }

    pub fn pages(&self) -> usize {
        self.slot_of_page.len()
    }

    pub fn complete(&mut self, step: usize) {
        self.completed = step + 1;
    }

    /// Returns the page's slot, if it has one, which it then keeps until the step completes.
    pub fn hold(&mut self, page: PageId, step: usize, writes: bool) -> Option<u32> {
        let number = self.slot_of_page[page.index()]?;
        let slot = &mut self.slots[number as usize];
        (slot.busy_until, slot.recent) = (step + 1, true);
        if writes {
            slot.changing_until = step + 1;
        }
        Some(number)
    }

    /// Holds a slot for a page that has none. Fails if steps in flight and transfers hold them all.
    pub fn claim(&mut self, page: PageId, step: usize) -> Option<u32> {
        let slot = self.take()?;
        self.assign(page, slot);
        self.hold(page, step, true)
    }

    /// Notes that a page was written from outside. That makes the device's copy stale, unless a transfer delivered the
    /// page here.
    pub fn arrived(&mut self, page: PageId) {
        let Some(slot) = self.slot_of_page[page.index()] else { return };
        if !std::mem::take(&mut self.slots[slot as usize].delivered) {
            self.forget(page);
        }
    }

    /// Drops the device's copy of a page, which is out of date.
    pub fn forget(&mut self, page: PageId) {
        let Some(slot) = self.slot_of_page.get_mut(page.index()).and_then(Option::take) else { return };
        self.slots[slot as usize].page = None;
        self.free_if_unused(slot);
    }

    /// Forgets the pages of a step that was begun but will not run.
    pub fn abandon(&mut self, step: usize) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if let Some(page) = slot.page
                && slot.busy_until > step
            {
                slot.busy_until = 0;
                self.forget(page);
            }
        }
    }

    fn assign(&mut self, page: PageId, slot: u32) {
        self.slot_of_page[page.index()] = Some(slot);
        self.slots[slot as usize] = SlotState { page: Some(page), recent: true, ..SlotState::default() };
    }

    /// An empty slot that a step still uses is left for the clock hand to find.
    fn free_if_unused(&mut self, number: u32) {
        let slot = &self.slots[number as usize];
        if slot.page.is_none() && slot.pins == 0 && slot.busy_until <= self.completed {
            self.free.push(number);
        }
    }

    /// Evicts only when the free list is empty, so that no slot is handed out twice.
    fn take(&mut self) -> Option<u32> {
        let slot = self.free.pop().or_else(|| self.next_victim())?;
        if let Some(page) = std::mem::take(&mut self.slots[slot as usize]).page {
            self.slot_of_page[page.index()] = None;
        }
        Some(slot)
    }

    fn next_victim(&mut self) -> Option<u32> {
        for _ in 0..2 * self.slots.len() {
            self.hand = (self.hand + 1) % self.slots.len();
            let slot = &mut self.slots[self.hand];
            if slot.busy_until <= self.completed && slot.pins == 0 && !std::mem::take(&mut slot.recent) {
                return Some(self.hand as u32);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_reused_only_after_its_step_completes() {
        let mut residency = Residency::new(4, 2);
        let first = residency.claim(PageId(0), 0);
        let second = residency.claim(PageId(1), 1);
        assert_ne!(first, second);
        residency.forget(PageId(0));
        assert_eq!(residency.claim(PageId(2), 1), None);

        residency.complete(0);
        assert_eq!(residency.claim(PageId(2), 2), first);
        assert_eq!(residency.hold(PageId(1), 2, false), second);
    }

    #[test]
    fn an_evicted_or_abandoned_page_has_no_slot() {
        let mut residency = Residency::new(4, 1);
        residency.claim(PageId(0), 0);
        residency.complete(0);
        assert_eq!(residency.claim(PageId(1), 1), Some(0));
        assert_eq!(residency.hold(PageId(0), 1, false), None);

        residency.abandon(1);
        assert_eq!(residency.hold(PageId(1), 1, false), None);
        assert_eq!(residency.claim(PageId(2), 1), Some(0));
    }
}
