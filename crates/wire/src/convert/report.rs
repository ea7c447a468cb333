//! Reports and loads, from a worker to a router.

use baton_protocol::{
    AssignmentId, CacheChanges, Event, Load, PageCounts, Report, Role, StepCost, StorageTotals, TenantId, TenantLoad,
    TenantWeight, TransferTotals,
};

use super::all;
use crate::internal as proto;

impl From<Report> for proto::Report {
    fn from(report: Report) -> Self {
        let event = |(id, event): (AssignmentId, Event)| proto::Event { assignment: id.0, kind: Some(event.into()) };
        let cache =
            |CacheChanges { sequence, reset, added, removed }| proto::CacheChanges { sequence, reset, added, removed };
        Self {
            events: report.events.into_iter().map(event).collect(),
            load: report.load.map(Into::into),
            cache: report.cache.map(cache),
        }
    }
}

/// Events of a kind that only a later release knows are left out.
impl From<proto::Report> for Report {
    fn from(report: proto::Report) -> Self {
        let event = |event: proto::Event| Some((AssignmentId(event.assignment), event.kind?.into()));
        let cache =
            |proto::CacheChanges { sequence, reset, added, removed }| CacheChanges { sequence, reset, added, removed };
        Self {
            events: report.events.into_iter().filter_map(event).collect(),
            load: report.load.map(Into::into),
            cache: report.cache.map(cache),
        }
    }
}

impl From<Role> for proto::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Prefill => Self::Prefill,
            Role::Decode => Self::Decode,
            Role::Both => Self::Both,
            Role::Encoder => Self::Encoder,
        }
    }
}

impl From<proto::Role> for Role {
    fn from(role: proto::Role) -> Self {
        match role {
            proto::Role::Prefill => Self::Prefill,
            proto::Role::Decode => Self::Decode,
            proto::Role::Both | proto::Role::Unspecified => Self::Both,
            proto::Role::Encoder => Self::Encoder,
        }
    }
}

impl From<Load> for proto::Load {
    fn from(load: Load) -> Self {
        let pages = load.pages;
        let [total, free, cached, in_use, quarantined] =
            [pages.total, pages.free, pages.cached, pages.in_use, pages.quarantined].map(|count| count as u32);
        let TransferTotals { transport, bytes_sent, bytes_received } = load.transfer;
        let StepCost { step, token, attention } = load.cost;
        let storage = |StorageTotals { pages_loaded, pages_written, pages_dropped, failures }| proto::Storage {
            pages_loaded,
            pages_written,
            pages_dropped,
            failures,
        };
        let tenant = |TenantLoad { tenant, jobs, prefill_backlog }| proto::TenantLoad {
            id: tenant.id.0,
            weight: tenant.weight(),
            jobs,
            prefill_backlog,
        };
        Self {
            role: proto::Role::from(load.role).into(),
            role_epoch: load.role_epoch,
            draining: load.draining,
            cordoned: load.cordoned,
            running: load.running,
            waiting: load.waiting,
            queued: load.queued,
            running_exports: load.running_exports,
            waiting_exports: load.waiting_exports,
            prefill_backlog: load.prefill_backlog,
            pages: Some(proto::Pages { total, free, cached, in_use, quarantined }),
            transfer: Some(proto::Transfer { transport, bytes_sent, bytes_received }),
            storage: load.storage.map(storage),
            cost: Some(proto::CostProfile { step, token, attention, transfer_byte: load.transfer_byte.unwrap_or(0.0) }),
            adapters: all(load.adapters),
            adapter_epoch: load.adapter_epoch,
            tenants: load.tenants.into_iter().map(tenant).collect(),
            weights: Some(load.weights.into()),
            pause: load.pause.map(Into::into),
            training: Some(load.training.into()),
        }
    }
}

impl From<proto::Load> for Load {
    fn from(load: proto::Load) -> Self {
        let role = load.role().into();
        let pages = load.pages.unwrap_or_default();
        let [total, free, cached, in_use, quarantined] =
            [pages.total, pages.free, pages.cached, pages.in_use, pages.quarantined].map(|count| count as usize);
        let proto::Transfer { transport, bytes_sent, bytes_received } = load.transfer.unwrap_or_default();
        // Placement divides by these times and sorts by the results, so absurd ones count as not measured.
        let cost = load.cost.filter(|cost| {
            let times = [cost.step, cost.token, cost.attention, cost.transfer_byte];
            cost.token > 0.0 && times.iter().all(|time| (0.0..1e3).contains(time))
        });
        let step_cost = |proto::CostProfile { step, token, attention, .. }| StepCost { step, token, attention };
        let storage = |proto::Storage { pages_loaded, pages_written, pages_dropped, failures }| StorageTotals {
            pages_loaded,
            pages_written,
            pages_dropped,
            failures,
        };
        let tenant = |proto::TenantLoad { id, weight, jobs, prefill_backlog }| TenantLoad {
            tenant: TenantWeight::new(TenantId(id), weight),
            jobs,
            prefill_backlog,
        };
        Self {
            role,
            role_epoch: load.role_epoch,
            draining: load.draining,
            cordoned: load.cordoned,
            running: load.running,
            waiting: load.waiting,
            queued: load.queued,
            running_exports: load.running_exports,
            waiting_exports: load.waiting_exports,
            prefill_backlog: load.prefill_backlog,
            pages: PageCounts { total, free, cached, in_use, quarantined },
            transfer: TransferTotals { transport, bytes_sent, bytes_received },
            storage: load.storage.map(storage),
            cost: cost.map(step_cost).unwrap_or_default(),
            transfer_byte: cost.map(|cost| cost.transfer_byte).filter(|&time| time > 0.0),
            adapters: all(load.adapters),
            adapter_epoch: load.adapter_epoch,
            tenants: load.tenants.into_iter().map(tenant).collect(),
            weights: load.weights.unwrap_or_default().into(),
            pause: load.pause.map(Into::into),
            training: load.training.unwrap_or_default().into(),
        }
    }
}
