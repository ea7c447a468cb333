//! Offering this worker's pages to other workers.

use std::sync::Arc;
use std::time::Instant;

use baton_protocol::Peer;
use baton_sched::{Offer, TransferId, Wanted, WorkerInput};
use baton_transport::PendingOffer;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{DescribeRequest, PageOffer, WorkerInfo};
use baton_wire::{Link, Security, check_pairing, root_cause};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::inbox::EngineInbox;
use crate::known_peers::KnownPeers;
use crate::slicing;

struct PeerClient {
    client: WorkerClient<Link>,
    worker: WorkerInfo,
}

#[derive(Clone)]
pub struct PeerClients {
    worker: Arc<WorkerInfo>,
    security: Security,
    inbox: EngineInbox,
    connections: Arc<Mutex<KnownPeers<PeerClient>>>,
}

impl PeerClients {
    pub fn new(worker: Arc<WorkerInfo>, security: Security, inbox: EngineInbox) -> Self {
        Self { worker, security, inbox, connections: Arc::default() }
    }

    /// Later offers are for pages of these weights.
    pub fn set_weights(&mut self, digest: &str) {
        self.worker = Arc::new(with_weights(&self.worker, digest));
    }

    pub fn page_bytes(&self) -> u64 {
        self.worker.page_bytes
    }

    /// Makes the offer in the background. A failure comes back as [`WorkerInput::SenderFailed`], and aborting withdraws it.
    pub fn offer(&self, transfer: TransferId, peer: Peer, offer: Offer, pending: PendingOffer) -> AbortHandle {
        let mut message = PageOffer { first_page: offer.first_page as u32, ..PageOffer::default() };
        match offer.wanted {
            Wanted::Room(room) => (message.room, message.tokens) = (room.id.0.to_vec(), room.tokens as u32),
            Wanted::Prefix(names) => message.names = names.iter().flat_map(|name| name.0).collect(),
        }
        let peers = self.clone();
        let task = tokio::spawn(async move {
            if let Err(reason) = peers.call(transfer, &peer, message, pending).await {
                peers.inbox.send_input(WorkerInput::SenderFailed(transfer, format!("worker {}: {reason}", peer.id)));
            }
        });
        task.abort_handle()
    }

    async fn call(
        &self,
        transfer: TransferId,
        peer: &Peer,
        offer: PageOffer,
        pending: PendingOffer,
    ) -> Result<(), String> {
        let slot = self.connections.lock().to(peer, Instant::now());
        let connection = slot.get_or_try_init(|| self.connect(peer)).await?;
        if connection.worker.arithmetic != self.worker.arithmetic {
            self.inbox.send_input(WorkerInput::Foreign(transfer));
        }
        let (give_parts, parts) = oneshot::channel();
        pending.make(slicing::slices_of(&connection.worker, &self.worker), |parts| _ = give_parts.send(parts));
        // A transfer that has ended has no parts, and its event says why.
        let Ok(parts) = parts.await else { return Ok(()) };
        let offer = slicing::with_parts(offer, parts, &connection.worker)?;
        let offer = PageOffer { receiver: Some(WorkerInfo::clone(&self.worker)), sender_id: peer.id.clone(), ..offer };
        connection.client.clone().offer(offer).await.map(drop).map_err(|status| root_cause(&status))
    }

    async fn connect(&self, peer: &Peer) -> Result<PeerClient, String> {
        let mut client = self.security.worker_client(&peer.address).map_err(|error| error.to_string())?;
        let worker = client.describe(DescribeRequest {}).await.map_err(|status| root_cause(&status))?.into_inner();
        // An earlier release knows nothing of cache groups, and would send other pages than were offered.
        check_pairing(&self.worker, &worker).map_err(|mismatch| mismatch.to_string())?;
        Ok(PeerClient { client, worker })
    }
}

/// Describes the worker as it is once its weights have changed.
pub fn with_weights(worker: &WorkerInfo, digest: &str) -> WorkerInfo {
    let mut worker = worker.clone();
    digest.clone_into(&mut worker.pairing.get_or_insert_default().weights);
    worker
}
