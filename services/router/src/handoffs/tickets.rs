//! The tickets that this router has issued. Each can be claimed once, and expires.
//!
//! A ticket holds no pages. Its prompts stay in the workers' prefix caches, and an export computes what has left them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use baton_request::{ApiError, ErrorKind};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tonic::Status;

/// This counts the tickets that are awaited, and the used ones that are still remembered.
const MOST_TICKETS: usize = 1 << 18;

enum TicketStage<T> {
    /// The decode leg has come first.
    Awaited,
    Computing,
    Ready(T),
    /// This gives the reason for refusing a claim.
    Closed(&'static str),
}

type TicketSlot<T> = Arc<watch::Sender<TicketStage<T>>>;

const USED: &str = "has been used; each handoff needs a prefill leg of its own";
const UNKNOWN: &str = "is unknown to the prefill server: it was used, has expired, or had no prefill leg";

/// `T` is what a ticket stands for.
pub struct Tickets<T> {
    slots: Mutex<HashMap<String, TicketSlot<T>>>,
    lifetime: Duration,
    /// A large reply ends on a thread of its own, where there is no current runtime.
    runtime: Handle,
}

impl<T: Send + Sync + 'static> Tickets<T> {
    pub fn new(lifetime: Duration) -> Arc<Self> {
        Arc::new(Self { slots: Mutex::default(), lifetime, runtime: Handle::current() })
    }

    /// Begins a prefill leg, which must be ended with [`settle`](Self::settle).
    pub fn open(&self, name: &str, field: &str) -> Result<(), ApiError> {
        let mut slots = self.slots.lock();
        match slots.get(name) {
            Some(slot) if matches!(*slot.borrow(), TicketStage::Awaited) => {
                _ = slot.send_replace(TicketStage::Computing)
            }
            Some(_) => return Err(ApiError::invalid(field, "has been used; each handoff needs a new one")),
            None if slots.len() >= MOST_TICKETS => {
                return Err(ApiError::new(ErrorKind::Overloaded, "too many handoffs are open"));
            }
            None => _ = slots.insert(name.to_owned(), Arc::new(watch::Sender::new(TicketStage::Computing))),
        }
        Ok(())
    }

    /// Without `held`, the leg has failed.
    pub fn settle(self: &Arc<Self>, name: &str, held: Option<T>) {
        let Some(slot) = self.slots.lock().get(name).cloned() else { return };
        slot.send_replace(held.map_or(TicketStage::Closed("had a prefill leg that failed"), TicketStage::Ready));
        self.expire_later(name, slot, |_| true);
    }

    /// Waits for the prefill leg to end, and takes what it left. A claim that `fits` turns down leaves the ticket as it
    /// is, so that a stranger's request cannot spoil it.
    pub async fn claim(
        self: &Arc<Self>,
        name: &str,
        may_be_early: bool,
        fits: impl FnOnce(&T) -> bool,
    ) -> Result<T, Status> {
        let slot = self.find(name, may_be_early)?;
        let is_settled = |stage: &TicketStage<T>| !matches!(stage, TicketStage::Awaited | TicketStage::Computing);
        drop(slot.subscribe().wait_for(is_settled).await);
        let mut outcome = Err(UNKNOWN);
        slot.send_modify(|stage| match std::mem::replace(stage, TicketStage::Closed(USED)) {
            TicketStage::Ready(held) => {
                if fits(&held) {
                    outcome = Ok(held);
                } else {
                    (*stage, outcome) = (TicketStage::Ready(held), Err("belongs to another prompt"));
                }
            }
            TicketStage::Closed(reason) => (*stage, outcome) = (TicketStage::Closed(reason), Err(reason)),
            unsettled => *stage = unsettled,
        });
        outcome.map_err(Status::failed_precondition)
    }

    fn find(self: &Arc<Self>, name: &str, may_be_early: bool) -> Result<TicketSlot<T>, Status> {
        let mut slots = self.slots.lock();
        match slots.get(name) {
            Some(slot) => Ok(slot.clone()),
            None if !may_be_early => Err(Status::failed_precondition(UNKNOWN)),
            None if slots.len() >= MOST_TICKETS => Err(Status::resource_exhausted("too many handoffs are open")),
            None => {
                let slot = Arc::new(watch::Sender::new(TicketStage::Awaited));
                slots.insert(name.to_owned(), slot.clone());
                self.expire_later(name, slot.clone(), |stage| matches!(stage, TicketStage::Awaited));
                Ok(slot)
            }
        }
    }

    fn expire_later(self: &Arc<Self>, name: &str, slot: TicketSlot<T>, is_due: fn(&TicketStage<T>) -> bool) {
        let (tickets, name) = (self.clone(), name.to_owned());
        self.runtime.spawn(async move {
            tokio::time::sleep(tickets.lifetime).await;
            let mut slots = tickets.slots.lock();
            if is_due(&slot.borrow()) {
                slots.remove(&name);
                slot.send_replace(TicketStage::Closed(UNKNOWN));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_ticket_is_claimed_once_in_either_order_and_nothing_outlives_its_time() {
        let tickets = Tickets::new(Duration::from_millis(20));
        let claim = async |name, early, wanted: u32| {
            tickets.claim(name, early, |&held| held == wanted).await.map_err(|status| status.message().to_owned())
        };
        let prefill = |name, held| {
            tickets.open(name, "room").unwrap();
            tickets.settle(name, held);
        };
        let (early, ()) = tokio::join!(biased; claim("a", true, 1), async { prefill("a", Some(1)) });
        assert_eq!(early, Ok(1));

        prefill("b", Some(2));
        assert_eq!(claim("b", false, 3).await.unwrap_err(), "belongs to another prompt");
        assert_eq!(claim("b", false, 2).await, Ok(2));
        assert_eq!(claim("b", true, 2).await.unwrap_err(), USED);
        assert!(tickets.open("b", "room").is_err());
        prefill("failed", None);
        assert!(claim("failed", true, 0).await.unwrap_err().contains("failed"));

        prefill("unused", Some(4));
        assert_eq!(claim("never", true, 0).await.unwrap_err(), UNKNOWN);
        while !tickets.slots.lock().is_empty() {
            tokio::task::yield_now().await;
        }
        assert_eq!(claim("unused", false, 4).await.unwrap_err(), UNKNOWN);
    }
}
