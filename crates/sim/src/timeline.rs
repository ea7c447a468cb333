//! The clock, and the events to come.

use std::collections::BTreeMap;
use std::time::Duration;

pub struct Timeline<Event> {
    now: Duration,
    /// Events at one time keep the order in which they were added.
    events: BTreeMap<(Duration, u64), Event>,
    added: u64,
}

impl<Event> Timeline<Event> {
    pub fn new() -> Self {
        Self { now: Duration::ZERO, events: BTreeMap::new(), added: 0 }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn at(&mut self, time: Duration, event: Event) {
        self.added += 1;
        self.events.insert((time.max(self.now), self.added), event);
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.at(self.now + delay, event);
    }

    /// Jumps to the next event.
    pub fn advance(&mut self) -> Option<Event> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        Some(event)
    }
}
