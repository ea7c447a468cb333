//! Whether etcd and the workers that it lists can be reached, and if not, why.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Reachability {
    /// Why the list of workers is not being kept current.
    discovery_error: Mutex<Option<String>>,
    /// The ids of the workers that etcd lists.
    registered: Mutex<BTreeSet<String>>,
    /// For each listed address that has no connection, the reason.
    errors: Mutex<BTreeMap<String, String>>,
}

impl Reachability {
    pub fn set_listing(&self, registered: BTreeSet<String>, discovery_error: Option<String>) {
        *self.discovery_error.lock() = discovery_error;
        *self.registered.lock() = registered;
    }

    pub fn discovery_error(&self) -> Option<String> {
        self.discovery_error.lock().clone()
    }

    pub fn is_registered(&self, worker_id: &str) -> bool {
        self.registered.lock().contains(worker_id)
    }

    /// The error is logged only if it is new, since a connection is retried every second.
    pub fn set_error(&self, address: &str, error: String) {
        let previous = self.errors.lock().insert(address.to_owned(), error.clone());
        if previous.as_ref() != Some(&error) {
            tracing::warn!(address, "cannot use this worker: {error}");
        }
    }

    pub fn clear_error(&self, address: &str) {
        self.errors.lock().remove(address);
    }

    pub fn errors(&self) -> BTreeMap<String, String> {
        self.errors.lock().clone()
    }
}
