//! Finds the router that a ticket names.
//!
//! A client can name any address, so all that is sent there is a random number. The cluster secret goes only to an
//! address that a holder of the secret has vouched for in reply.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use baton_wire::internal::handoff_locator_client::HandoffLocatorClient;
use baton_wire::internal::handoff_locator_server::HandoffLocator;
use baton_wire::internal::{LocateRequest, Location};
use baton_wire::{Link, Security, root_cause};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

/// The largest message of the call that needs no secret.
pub const LOCATE_BYTES: usize = 1024;
const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
/// An address may pass to another owner, so it has to prove itself again after this time.
const TRUST: Duration = Duration::from_secs(30);
const MOST_KNOWN: usize = 1024;
/// Each call takes a file. Addresses that have proved themselves before are not counted, so strangers cannot delay them.
const STRANGERS_AT_ONCE: usize = 64;

type Nonce = [u8; 16];

pub fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn proof(security: &Security, nonce: &Nonce, address: &str) -> Option<blake3::Hash> {
    let key = blake3::derive_key("baton handoff location v1", &security.secret()?);
    Some(blake3::keyed_hash(&key, &[&nonce[..], address.as_bytes()].concat()))
}

#[derive(Clone)]
pub struct Located {
    pub link: Link,
    /// It is this very router.
    pub is_here: bool,
}

pub enum Unlocated {
    /// Nothing there answers as a router with `--accept-handoffs` does. The cause is for the log, not for the client.
    Unreachable(String),
    OtherSecret,
}

pub struct Locator {
    security: Security,
    /// Where other routers reach this one.
    address: String,
    known: Mutex<HashMap<String, (Instant, Located)>>,
    strangers: Semaphore,
}

impl Locator {
    pub fn new(security: Security, address: String) -> Self {
        Self { security, address, known: Mutex::default(), strangers: Semaphore::new(STRANGERS_AT_ONCE) }
    }

    pub async fn find(&self, named: &str) -> Result<Located, Unlocated> {
        let known = self.known.lock().get(named).cloned();
        let is_stranger = known.is_none();
        if let Some((_, located)) = known.filter(|(since, _)| since.elapsed() < TRUST) {
            return Ok(located);
        }
        let nonce: Nonce = rand::random();
        let ask = async {
            let _turn = if is_stranger { Some(self.strangers.acquire().await?) } else { None };
            self.ask(named, nonce).await
        };
        let location = timeout(LOCATE_TIMEOUT, ask).await.unwrap_or_else(|late| Err(late.into()));
        let location = location.map_err(|error| Unlocated::Unreachable(root_cause(&*error)))?;
        if proof(&self.security, &nonce, &location.address).is_none_or(|proof| proof != location.proof[..]) {
            return Err(Unlocated::OtherSecret);
        }
        let link =
            self.security.connect(&location.address).map_err(|error| Unlocated::Unreachable(error.to_string()))?;
        let located = Located { link, is_here: location.address == self.address };
        let mut known = self.known.lock();
        if known.len() == MOST_KNOWN {
            known.retain(|_, (since, _)| since.elapsed() < TRUST);
        }
        if known.len() < MOST_KNOWN {
            known.insert(named.to_owned(), (Instant::now(), located.clone()));
        }
        Ok(located)
    }

    pub fn forget(&self, named: &str) {
        self.known.lock().remove(named);
    }

    async fn ask(&self, named: &str, nonce: Nonce) -> anyhow::Result<Location> {
        let link = self.security.without_secret().connect(named)?;
        let mut client = HandoffLocatorClient::new(link).max_decoding_message_size(LOCATE_BYTES);
        Ok(client.locate(LocateRequest { nonce: nonce.into() }).await?.into_inner())
    }
}

#[tonic::async_trait]
impl HandoffLocator for Locator {
    async fn locate(&self, request: Request<LocateRequest>) -> Result<Response<Location>, Status> {
        let nonce = Nonce::try_from(request.into_inner().nonce).ok();
        let proof = nonce.and_then(|nonce| proof(&self.security, &nonce, &self.address));
        let proof = proof.ok_or_else(|| Status::invalid_argument("a nonce has 16 bytes"))?;
        Ok(Response::new(Location { address: self.address.clone(), proof: proof.as_bytes().to_vec() }))
    }
}
