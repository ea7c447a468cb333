//! The stream of one `SubscribeKvEvents` call, and the reasons for which it ends.

use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use baton_dialects::grpc_status;
use baton_request::{Access, ApiError, ErrorKind};
use baton_wire::v1::{self, kv_event};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tonic::Status;

use crate::cluster::{CacheEvent, CacheSubscription, PageChanges};
use crate::state::RouterState;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct KvEventStream {
    state: Arc<RouterState>,
    subscription: CacheSubscription,
    /// A subscription has no end of its own, so its key is checked again and again.
    metadata: HeaderMap,
    checks: Interval,
    _permit: OwnedSemaphorePermit,
}

impl KvEventStream {
    pub fn new(
        state: Arc<RouterState>,
        subscription: CacheSubscription,
        metadata: HeaderMap,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { state, subscription, metadata, checks, _permit: permit }
    }

    pub async fn next_event(mut self) -> Result<Option<(v1::KvEvent, Self)>, Status> {
        let event = loop {
            tokio::select! {
                biased;
                _ = self.checks.tick() => self.check().map_err(grpc_status)?,
                event = self.subscription.next_event() => break event,
            }
        };
        let kind = match event {
            CacheEvent::Pages(PageChanges { worker_id, reset, removed, added }) => {
                kv_event::Kind::Pages(kv_event::Pages { worker_id, reset, removed, added })
            }
            CacheEvent::Synced => kv_event::Kind::Synced(kv_event::Synced {}),
            CacheEvent::Gap => kv_event::Kind::Gap(kv_event::Gap {}),
        };
        Ok(Some((v1::KvEvent { kind: Some(kind) }, self)))
    }

    fn check(&self) -> Result<(), ApiError> {
        let end = |cause| Err(ApiError::new(ErrorKind::Unavailable, format_args!("{cause}; subscribe again")));
        if self.state.shutdown.is_cancelled() {
            return end("the router is stopping");
        }
        if self.subscription.is_superseded() {
            return end("workers with other weights or pages now serve the model");
        }
        self.state.keys.identify(&self.metadata).access.require(Access::Admin)
    }
}
