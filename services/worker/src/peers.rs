//! Offering this worker's pages to other workers.

use std::collections::HashMap;
use std::sync::Arc;

use baton_sched::worker::TransferId;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{Card, DescribeRequest, PageOffer};
use baton_wire::{Link, Security, root_cause};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::AbortHandle;

use crate::inbox::{Inbox, Input};
use crate::request::Peer;

/// Connections that are kept. Ids are never reused, so past this many all are forgotten and made again on demand.
const KEPT_CONNECTIONS: usize = 4096;

struct Connection {
    client: WorkerClient<Link>,
    foreign: bool,
}

#[derive(Clone)]
pub struct Peers {
    card: Arc<Card>,
    security: Security,
    inbox: Inbox,
    /// By worker id, never by address.
    connections: Arc<Mutex<HashMap<String, Arc<OnceCell<Connection>>>>>,
}

impl Peers {
    pub fn new(card: Arc<Card>, security: Security, inbox: Inbox) -> Self {
        Self { card, security, inbox, connections: Arc::default() }
    }

    /// Makes the offer in the background. A failure comes back as [`Input::PeerFailed`]; aborting withdraws it.
    pub fn offer(&self, transfer: TransferId, peer: Peer, offer: PageOffer) -> AbortHandle {
        let peers = self.clone();
        let task = tokio::spawn(async move {
            if let Err(reason) = peers.call(transfer, &peer, offer).await {
                peers.inbox.send(Input::PeerFailed(transfer, format!("worker {}: {reason}", peer.id)));
            }
        });
        task.abort_handle()
    }

    async fn call(&self, transfer: TransferId, peer: &Peer, offer: PageOffer) -> Result<(), String> {
        let slot = {
            let mut connections = self.connections.lock();
            if connections.len() >= KEPT_CONNECTIONS {
                connections.clear();
            }
            connections.entry(peer.id.clone()).or_default().clone()
        };
        let connection = slot.get_or_try_init(|| self.connect(peer)).await?;
        if connection.foreign {
            self.inbox.send(Input::Foreign(transfer));
        }
        let offer = PageOffer { receiver: Some(Card::clone(&self.card)), sender_id: peer.id.clone(), ..offer };
        connection.client.clone().offer(offer).await.map(drop).map_err(|status| root_cause(&status))
    }

    async fn connect(&self, peer: &Peer) -> Result<Connection, String> {
        let mut client = self.security.worker_client(&peer.address).map_err(|error| error.to_string())?;
        let card = client.describe(DescribeRequest {}).await.map_err(|status| root_cause(&status))?.into_inner();
        Ok(Connection { client, foreign: card.arithmetic != self.card.arithmetic })
    }
}
