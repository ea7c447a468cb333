//! Answers `baton doctor` with a timed transfer, over a transport set up like the worker's own.

use std::sync::Arc;

use baton_transport::{TransferProbe, TransportConfig};
use baton_wire::internal::ProbeReply;
use tokio::sync::Semaphore;
use tonic::Status;

pub struct Prober {
    config: TransportConfig,
    turn: Arc<Semaphore>,
}

impl Prober {
    pub fn new(config: TransportConfig) -> Self {
        // The worker's own transport may hold the only port of the range, and a sender is not dialled.
        Self { config: TransportConfig { ports: None, ..config }, turn: Arc::new(Semaphore::new(1)) }
    }

    pub async fn send(&self, tickets: Vec<Vec<u8>>) -> Result<ProbeReply, Status> {
        let turn = self.turn.clone().try_acquire_owned();
        let turn = turn.map_err(|_| Status::resource_exhausted("another probe is running"))?;
        let config = self.config.clone();
        let run = move || -> anyhow::Result<ProbeReply> {
            // Held here, because the probe goes on when its caller hangs up.
            let _turn = turn;
            let (moved, time) = TransferProbe::start(config)?.send(&tickets)?;
            Ok(ProbeReply { transport: moved.path.to_string(), bytes: moved.bytes, seconds: time.as_secs_f64() })
        };
        let outcome = tokio::task::spawn_blocking(run).await.map_err(|error| Status::internal(error.to_string()))?;
        outcome.map_err(|error| Status::aborted(error.to_string()))
    }
}
