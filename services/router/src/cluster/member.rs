//! A worker with an open session, and its messages in the terms of `baton_routing`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use baton_protocol::Adapter;
use baton_protocol::{StepCost, TenantId, TenantLoad, TenantWeight};
use baton_routing::placement::{self, Profile, Status};
use baton_routing::recovery::{self, LegId};
use baton_wire::Link;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{Ended, Load, Order, Outcome, Role, WorkerInfo, order};
use tokio::sync::mpsc;

use super::edition::Edition;

#[derive(Clone)]
pub struct Member {
    pub card: Arc<WorkerInfo>,
    pub edition: Arc<Edition>,
    pub client: WorkerClient<Link>,
    pub orders: mpsc::UnboundedSender<Order>,
    /// As last reported.
    pub load: Load,
}

impl Member {
    pub fn send(&self, leg: LegId, kind: order::Kind) {
        // If the stream is broken, the session is about to say so.
        let _ = self.orders.send(Order { assignment: leg.0, kind: Some(kind) });
    }

    pub fn max_length(&self) -> u32 {
        let context = self.card.model.as_ref().map_or(0, |model| model.max_length);
        u32::try_from(self.card.kv_tokens).map_or(context, |pool| pool.min(context))
    }

    pub fn profile(&self, arithmetic: usize) -> Profile {
        Profile {
            order: self.card.id.bytes().take(8).fold(0, |order, byte| order << 8 | u64::from(byte)),
            arithmetic,
            max_length: self.max_length(),
            kv_tokens: self.card.kv_tokens.max(1),
            max_running: self.card.max_running.max(1),
            max_waiting: self.card.max_waiting,
        }
    }

    pub fn status(&self, page_tokens: u32) -> Status {
        let load = &self.load;
        let cost = load.cost.filter(|cost| {
            let times = [cost.step, cost.token, cost.attention, cost.transfer_byte];
            cost.token > 0.0 && times.iter().all(|time| (0.0..1e3).contains(time))
        });
        let tenants = load.tenants.iter().map(|it| TenantLoad {
            tenant: TenantWeight::new(TenantId(it.id), it.weight),
            jobs: it.jobs,
            prefill_backlog: it.prefill_backlog,
        });
        Status {
            role: match load.role() {
                Role::Prefill => placement::Role::Prefill,
                Role::Decode => placement::Role::Decode,
                Role::Both | Role::Unspecified => placement::Role::Both,
            },
            role_epoch: load.role_epoch,
            draining: load.draining,
            running: load.running,
            waiting: load.waiting,
            queued: load.queued,
            prefill_backlog: load.prefill_backlog,
            used_tokens: u64::from(load.pages.unwrap_or_default().in_use) * u64::from(page_tokens),
            cost: cost
                .map(|it| StepCost { step: it.step, token: it.token, attention: it.attention })
                .unwrap_or_default(),
            transfer_byte: cost.map(|cost| cost.transfer_byte).filter(|&time| time > 0.0),
            adapters: load.adapters.iter().map(|adapter| adapter_key(&adapter.clone().into())).collect(),
            tenants: tenants.collect(),
        }
    }
}

/// Stands for an adapter's name and contents within this process.
pub fn adapter_key(adapter: &Adapter) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&adapter.name, &adapter.digest).hash(&mut hasher);
    hasher.finish()
}

pub fn outcome(ended: &Ended) -> recovery::Outcome {
    match ended.outcome() {
        Outcome::Done => recovery::Outcome::Done,
        Outcome::Cancelled => recovery::Outcome::Cancelled,
        Outcome::Invalid => recovery::Outcome::Invalid,
        Outcome::Overloaded if ended.displaced => recovery::Outcome::Displaced,
        Outcome::Overloaded => recovery::Outcome::Overloaded,
        Outcome::Draining => recovery::Outcome::Draining,
        Outcome::RoomFailed => recovery::Outcome::RoomFailed,
        Outcome::Failed | Outcome::Unspecified => recovery::Outcome::Failed,
    }
}
