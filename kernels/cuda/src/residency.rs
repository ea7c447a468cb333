//! Which of the arena's pages the device's pool holds, and in which slots.

use baton_kv::PageId;

#[derive(Clone, Copy, Default)]
struct Slot {
    page: Option<PageId>,
    /// One more than the last step that used it.
    busy_until: usize,
    /// Used since the clock hand last passed.
    recent: bool,
}

/// The arena has every completed write, so any slot that no step in flight uses may be given away.
pub(crate) struct Residency {
    slot_of_page: Vec<Option<u32>>,
    slots: Vec<Slot>,
    free: Vec<u32>,
    hand: usize,
    /// Steps before this one have completed.
    completed: usize,
}

impl Residency {
    pub fn new(pages: usize, slots: usize) -> Self {
        let free = (0..slots as u32).rev().collect();
        Self { slot_of_page: vec![None; pages], slots: vec![Slot::default(); slots], free, hand: 0, completed: 0 }
    }

    pub fn pages(&self) -> usize {
        self.slot_of_page.len()
    }

    pub fn complete(&mut self, step: usize) {
        self.completed = step + 1;
    }

    /// The page's slot, if it has one, which it then keeps until the step completes.
    pub fn hold(&mut self, page: PageId, step: usize) -> Option<u32> {
        let slot = self.slot_of_page[page.index()]?;
        self.slots[slot as usize] = Slot { page: Some(page), busy_until: step + 1, recent: true };
        Some(slot)
    }

    /// Holds a slot for a page that has none. Fails if steps in flight hold them all.
    pub fn claim(&mut self, page: PageId, step: usize) -> Option<u32> {
        let slot = self.free.pop().or_else(|| self.evict())?;
        self.slot_of_page[page.index()] = Some(slot);
        self.hold(page, step)
    }

    /// The device's copy is out of date.
    pub fn forget(&mut self, page: PageId) {
        let Some(slot) = self.slot_of_page[page.index()].take() else { return };
        self.slots[slot as usize].page = None;
        if self.slots[slot as usize].busy_until <= self.completed {
            self.free.push(slot);
        }
    }

    /// Forgets the pages of a step that was begun but will not run.
    pub fn abandon(&mut self, step: usize) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if let Some(page) = slot.page.filter(|_| slot.busy_until > step) {
                slot.busy_until = 0;
                self.forget(page);
            }
        }
    }

    /// Only when the free list is empty, so that no slot is handed out twice.
    fn evict(&mut self) -> Option<u32> {
        for _ in 0..2 * self.slots.len() {
            self.hand = (self.hand + 1) % self.slots.len();
            let slot = &mut self.slots[self.hand];
            if slot.busy_until <= self.completed && !std::mem::take(&mut slot.recent) {
                if let Some(page) = slot.page {
                    self.slot_of_page[page.index()] = None;
                }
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
        assert_eq!(residency.hold(PageId(1), 2), second);
    }

    #[test]
    fn an_evicted_or_abandoned_page_has_no_slot() {
        let mut residency = Residency::new(4, 1);
        residency.claim(PageId(0), 0);
        residency.complete(0);
        assert_eq!(residency.claim(PageId(1), 1), Some(0));
        assert_eq!(residency.hold(PageId(0), 1), None);

        residency.abandon(1);
        assert_eq!(residency.hold(PageId(1), 1), None);
        assert_eq!(residency.claim(PageId(2), 1), Some(0));
    }
}
