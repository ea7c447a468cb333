//! Where the export and the import of one attempt meet. Both run in this router, on their own engines' sessions.

use std::sync::{Arc, Weak};
use std::time::Instant;

use baton_protocol::RoomId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use crate::api::HandoffPass;

#[derive(Default)]
pub struct Meetings(Mutex<FxHashMap<RoomId, Weak<Meeting>>>);

impl Meetings {
    /// The meeting lasts while either side holds it.
    pub fn enter(self: &Arc<Self>, room: RoomId) -> Arc<Meeting> {
        let mut meetings = self.0.lock();
        meetings.get(&room).and_then(Weak::upgrade).unwrap_or_else(|| {
            let meeting = Arc::new(Meeting { room, meetings: self.clone(), state: watch::Sender::default() });
            meetings.insert(room, Arc::downgrade(&meeting));
            meeting
        })
    }
}

#[derive(Default)]
struct MeetingState {
    is_importer_ready: bool,
    /// Each choice has a handoff of its own.
    passes: FxHashMap<u32, HandoffPass>,
    exported: Option<Instant>,
    /// The export has ended without handing over every choice.
    is_abandoned: bool,
    /// The choices that have their first token from the decode server.
    imported: usize,
}

/// If one side fails, the router's core cancels the other. [`Meeting::is_left_half_done`] covers the one exception.
pub struct Meeting {
    room: RoomId,
    meetings: Arc<Meetings>,
    state: watch::Sender<MeetingState>,
}

impl Meeting {
    /// The import has a slot. No prompt is computed before that, since a ticket soon expires.
    pub fn admit_importer(&self) {
        self.state.send_modify(|state| state.is_importer_ready = true);
    }

    pub async fn importer_ready(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.is_importer_ready).await;
    }

    pub fn give(&self, choice: u32, pass: HandoffPass) {
        self.state.send_modify(|state| drop(state.passes.insert(choice, pass)));
    }

    pub async fn take(&self, choice: u32) -> HandoffPass {
        let mut changes = self.state.subscribe();
        loop {
            let mut pass = None;
            self.state.send_if_modified(|state| {
                pass = state.passes.remove(&choice);
                false
            });
            if let Some(pass) = pass {
                return pass;
            }
            let _ = changes.changed().await;
        }
    }

    /// Notes that the prefill server has computed the prompt.
    pub fn mark_exported(&self) {
        self.state.send_modify(|state| state.exported = state.exported.or(Some(Instant::now())));
    }

    pub fn exported(&self) -> Option<Instant> {
        self.state.borrow().exported
    }

    pub fn mark_imported(&self) {
        self.state.send_modify(|state| state.imported += 1);
    }

    pub fn imported(&self) -> usize {
        self.state.borrow().imported
    }

    pub fn abandon(&self) {
        self.state.send_modify(|state| state.is_abandoned = true);
    }

    /// Waits until all `choices` are imported, or until the export is abandoned and only some are.
    ///
    /// The core takes an import's first token to mean that the export is no longer needed. Here each choice has a
    /// handoff of its own, so the others would wait for ever.
    pub async fn is_left_half_done(&self, choices: usize) -> bool {
        let is_decided = |state: &MeetingState| state.imported >= choices || (state.is_abandoned && state.imported > 0);
        let _ = self.state.subscribe().wait_for(is_decided).await;
        self.imported() < choices
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let mut meetings = self.meetings.0.lock();
        if meetings.get(&self.room).is_some_and(|meeting| meeting.strong_count() == 0) {
            meetings.remove(&self.room);
        }
    }
}
