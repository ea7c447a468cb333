//! Lets an abort reach the prompts that are not jobs in the cluster yet: those that are being prepared, and those that
//! wait behind the rest of their batch.

use std::collections::HashMap;

use baton_protocol::Tenant;
use parking_lot::Mutex;

/// The prompts of one request.
#[derive(Debug)]
pub struct UnsubmittedPrompts {
    tenant: Tenant,
    by_id: Mutex<HashMap<String, PromptsOfId>>,
}

#[derive(Debug, Default)]
struct PromptsOfId {
    unsubmitted: usize,
    is_aborted: bool,
}

impl UnsubmittedPrompts {
    /// There is one id for each prompt.
    pub fn new(tenant: Tenant, request_ids: &[&str]) -> Self {
        let mut by_id = HashMap::<String, PromptsOfId>::new();
        for &id in request_ids {
            by_id.entry(id.to_owned()).or_default().unsubmitted += 1;
        }
        Self { tenant, by_id: Mutex::new(by_id) }
    }

    /// Marks the prompts that match, and adds the request id of each to `aborted`.
    pub fn abort(&self, matches: impl Fn(&Tenant, &str) -> bool, aborted: &mut Vec<String>) {
        for (id, prompts) in self.by_id.lock().iter_mut() {
            if prompts.unsubmitted > 0 && !prompts.is_aborted && matches(&self.tenant, id) {
                prompts.is_aborted = true;
                aborted.extend(std::iter::repeat_n(id, prompts.unsubmitted).cloned());
            }
        }
    }

    /// Records that a prompt has become a job, and tells whether an abort came before that.
    pub fn mark_submitted(&self, request_id: &str) -> bool {
        self.by_id.lock().get_mut(request_id).is_some_and(|prompts| {
            // A pair of texts can become two jobs.
            prompts.unsubmitted = prompts.unsubmitted.saturating_sub(1);
            prompts.is_aborted
        })
    }
}
