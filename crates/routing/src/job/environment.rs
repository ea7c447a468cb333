//! What all the jobs of one dispatcher share, and each one acts on.

use std::collections::VecDeque;

use baton_protocol::{AssignmentId, Order, RoomId, TenantId};
use rand::RngExt;
use rand::rngs::StdRng;
use rustc_hash::FxHashMap;

use crate::action::RouterAction;
use crate::ids::WorkerId;
use crate::placement::Fleet;

/// Decoded tokens are counted for this many tenants. Beyond that, the counts start again.
const MAX_TENANTS: usize = 4096;

#[derive(Debug)]
pub struct JobEnvironment {
    pub fleet: Fleet,
    pub actions: VecDeque<RouterAction>,
    /// For each tenant, the tokens that importers have generated since an exporter was last told.
    decoded: FxHashMap<TenantId, u32>,
    rng: StdRng,
}

impl JobEnvironment {
    pub fn new(fleet: Fleet, rng: StdRng) -> Self {
        Self { fleet, actions: VecDeque::new(), decoded: FxHashMap::default(), rng }
    }

    /// An order for a worker that has left is dropped.
    pub fn order(&mut self, worker: WorkerId, assignment: AssignmentId, order: Order) {
        if self.fleet.get(worker).is_some() {
            self.actions.push_back(RouterAction::Order { worker, assignment, order });
        }
    }

    pub fn new_room_id(&mut self) -> RoomId {
        RoomId(self.rng.random())
    }

    pub fn count_decoded_token(&mut self, tenant: TenantId) {
        if let Some(tokens) = self.decoded.get_mut(&tenant) {
            *tokens = tokens.saturating_add(1);
        }
    }

    /// Prefill workers share their time fairly among tenants, and need this count to charge them for their answers too.
    pub fn take_decoded_tokens(&mut self, tenant: TenantId) -> u32 {
        if self.decoded.len() > MAX_TENANTS {
            self.decoded.clear();
        }
        self.decoded.insert(tenant, 0).unwrap_or(0)
    }
}
