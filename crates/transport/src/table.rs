//! The table of transfers and links that the caller and the transport's threads share.
//!
//! A transfer has one owner at a time: this table until a link takes it, then that link's thread. Only the owner holds
//! the guards on its pages, and only the owner announces its end.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use baton_kv::{KvMemory, PageId, PagePart, PartWriter};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use crate::paths::Paths;
use crate::protocol::{OfferClaim, ReceiverId, Ticket};
use crate::ucx::Medium;
use crate::wait::ThreadWaker;
use crate::{Moved, TransferError, TransferEvent, TransportConfig};

/// The most links in each direction. Each has a thread.
const MAX_LINKS: usize = 512;

pub enum LinkCommand {
    Open {
        id: u64,
        ticket: Ticket,
        /// The part of each of our pages that fills a slot.
        part: PagePart,
    },
    Send {
        id: u64,
        pages: Vec<PageId>,
    },
    Commit {
        id: u64,
    },
    /// Ends a transfer with this error.
    Stop {
        id: u64,
        error: TransferError,
    },
    /// Tells the receiver of a transfer that ended before its link took it.
    Withdraw(OfferClaim),
}

/// The commands that one link has yet to take.
pub struct LinkMailbox {
    pub waker: ThreadWaker,
    commands: Mutex<Vec<LinkCommand>>,
}

impl LinkMailbox {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { waker: ThreadWaker::new()?, commands: Mutex::default() }))
    }

    pub fn take(&self) -> Vec<LinkCommand> {
        std::mem::take(&mut self.commands.lock())
    }

    fn post(&self, command: LinkCommand) {
        self.commands.lock().push(command);
        self.waker.wake();
    }

    /// Takes back a transfer that the link has not seen yet, so that cancelling never waits for a handshake.
    fn withdraw(&self, id: u64) -> bool {
        let mut commands = self.commands.lock();
        for command in commands.iter_mut() {
            if let LinkCommand::Open { id: other, ticket, .. } = command
                && *other == id
            {
                *command = LinkCommand::Withdraw(ticket.claim);
                return true;
            }
        }
        false
    }
}

enum TransferOwner {
    /// The transfer has been accepted, and no sender has claimed it yet.
    Offered {
        secret: [u8; 16],
        slots: PartWriter,
    },
    Receiving(Arc<LinkMailbox>),
    Sending(Arc<LinkMailbox>),
}

#[derive(Default)]
struct TableEntries {
    transfers: HashMap<u64, TransferOwner>,
    /// The link to each receiver. A restarted receiver has a new identity, and so gets a new link.
    outbound: HashMap<ReceiverId, Arc<LinkMailbox>>,
    threads: Vec<(Arc<LinkMailbox>, JoinHandle<()>)>,
}

impl TableEntries {
    fn spawn(
        &mut self,
        name: &str,
        run: impl FnOnce(Arc<LinkMailbox>) + Send + 'static,
    ) -> io::Result<Arc<LinkMailbox>> {
        self.threads.retain(|(_, thread)| !thread.is_finished());
        if self.threads.iter().filter(|(_, thread)| thread.thread().name() == Some(name)).count() >= MAX_LINKS {
            return Err(io::Error::other(format!("already linked to {MAX_LINKS} peers")));
        }
        let mailbox = LinkMailbox::new()?;
        let theirs = mailbox.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || run(theirs))?;
        self.threads.push((mailbox.clone(), thread));
        Ok(mailbox)
    }
}

pub struct TransferTable {
    pub config: TransportConfig,
    pub memory: Arc<KvMemory>,
    pub identity: ReceiverId,
    media: Vec<Medium>,
    paths: OnceLock<Paths>,
    stopping: AtomicBool,
    entries: Mutex<TableEntries>,
    on_event: Box<dyn Fn(TransferEvent) + Send + Sync>,
}

impl TransferTable {
    /// Without `paths`, `media` are started on first use, and tcp remains if that fails.
    pub fn new(
        config: TransportConfig,
        memory: Arc<KvMemory>,
        media: &[Medium],
        paths: Option<Paths>,
        on_event: Box<dyn Fn(TransferEvent) + Send + Sync>,
    ) -> Self {
        Self {
            config,
            memory,
            identity: rand::random(),
            media: media.into(),
            paths: paths.map_or_else(OnceLock::new, OnceLock::from),
            stopping: AtomicBool::new(false),
            entries: Mutex::default(),
            on_event,
        }
    }

    pub fn paths(&self) -> &Paths {
        self.paths.get_or_init(|| {
            Paths::with_ucx(&self.config, &self.media, Some(&self.memory)).unwrap_or_else(|reason| {
                tracing::info!("pages will move over tcp: {reason}");
                Paths::tcp_only()
            })
        })
    }

    pub fn page_bytes(&self) -> usize {
        self.memory.layout().page_bytes()
    }

    /// How long a stopped transfer waits for its writes to settle before its link is cut.
    pub fn grace(&self) -> Duration {
        self.config.peer_timeout / 5
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Starts a thread that [`TransferTable::shut_down`] wakes and joins.
    pub fn spawn(&self, name: &str, run: impl FnOnce(Arc<LinkMailbox>) + Send + 'static) -> io::Result<()> {
        let mut entries = self.entries.lock();
        if self.is_stopping() {
            return Err(io::Error::other("the transport is stopping"));
        }
        entries.spawn(name, run).map(drop)
    }

    pub fn offer(&self, claim: OfferClaim, slots: PartWriter) -> Result<(), TransferError> {
        let mut entries = self.entries.lock();
        require_unused(&entries, claim.offer)?;
        entries.transfers.insert(claim.offer, TransferOwner::Offered { secret: claim.secret, slots });
        Ok(())
    }

    /// Hands an offer's pages to the link that shows its secret.
    pub fn claim(&self, claim: &OfferClaim, link: &Arc<LinkMailbox>) -> Option<PartWriter> {
        let mut entries = self.entries.lock();
        let owner = entries.transfers.get_mut(&claim.offer)?;
        let TransferOwner::Offered { secret, .. } = owner else { return None };
        if !bool::from(secret.ct_eq(&claim.secret)) {
            return None;
        }
        match std::mem::replace(owner, TransferOwner::Receiving(link.clone())) {
            TransferOwner::Offered { slots, .. } => Some(slots),
            TransferOwner::Receiving(_) | TransferOwner::Sending(_) => None,
        }
    }

    /// Gives a transfer to the link that reaches its receiver. If there is no such link yet, `run` becomes its thread.
    pub fn open(
        &self,
        id: u64,
        ticket: Ticket,
        part: PagePart,
        run: impl FnOnce(Arc<LinkMailbox>) + Send + 'static,
    ) -> Result<(), TransferError> {
        let mut entries = self.entries.lock();
        require_unused(&entries, id)?;
        let link = match entries.outbound.get(&ticket.receiver) {
            Some(link) => link.clone(),
            None => entries.spawn("kv-send", run).map_err(|error| TransferError::Link(error.to_string()))?,
        };
        entries.outbound.insert(ticket.receiver, link.clone());
        link.post(LinkCommand::Open { id, ticket, part });
        entries.transfers.insert(id, TransferOwner::Sending(link));
        Ok(())
    }

    /// Passes a command to the link that sends transfer `id`, if it has not ended.
    pub fn forward(&self, id: u64, command: LinkCommand) {
        if let Some(TransferOwner::Sending(link)) = self.entries.lock().transfers.get(&id) {
            link.post(command);
        }
    }

    pub fn stop(&self, id: u64, error: TransferError) {
        let mut entries = self.entries.lock();
        let event = match entries.transfers.get(&id) {
            None => return,
            Some(TransferOwner::Offered { .. }) => TransferEvent::Received { id, result: Err(error) },
            Some(TransferOwner::Sending(link)) if link.withdraw(id) => TransferEvent::Sent { id, result: Err(error) },
            Some(TransferOwner::Sending(link) | TransferOwner::Receiving(link)) => {
                return link.post(LinkCommand::Stop { id, error });
            }
        };
        entries.transfers.remove(&id);
        drop(entries);
        self.announce(event);
    }

    /// Ends a transfer that a link owns. The link must have dropped its guards.
    pub fn finish(&self, id: u64, result: Result<Moved, TransferError>) {
        let owner = self.entries.lock().transfers.remove(&id);
        if let Some(owner) = owner {
            self.announce(owner.into_event(id, result));
        }
    }

    pub fn announce(&self, event: TransferEvent) {
        (self.on_event)(event);
    }

    /// Forgets an outbound link unless it has transfers, and says whether it did.
    pub fn retire(&self, link: &Arc<LinkMailbox>) -> bool {
        let mut entries = self.entries.lock();
        let idle = !entries.transfers.values().any(|owner| owner.is(link));
        if idle {
            entries.outbound.retain(|_, other| !Arc::ptr_eq(other, link));
        }
        idle
    }

    /// Ends every transfer of a link whose connections are already destroyed.
    pub fn link_ended(&self, link: &Arc<LinkMailbox>, error: &TransferError) {
        let mut entries = self.entries.lock();
        entries.outbound.retain(|_, other| !Arc::ptr_eq(other, link));
        let ended: Vec<_> = entries.transfers.extract_if(|_, owner| owner.is(link)).collect();
        drop(entries);
        if !ended.is_empty() && !self.is_stopping() {
            tracing::warn!(transfers = ended.len(), "{error}");
        }
        for (id, owner) in ended {
            self.announce(owner.into_event(id, Err(error.clone())));
        }
    }

    pub fn shut_down(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        let threads = std::mem::take(&mut self.entries.lock().threads);
        for (mailbox, _) in &threads {
            mailbox.waker.wake();
        }
        for (_, thread) in threads {
            let _ = thread.join();
        }
        let left = std::mem::take(&mut self.entries.lock().transfers);
        for (id, owner) in left {
            self.announce(owner.into_event(id, Err(TransferError::Cancelled)));
        }
    }
}

impl TransferOwner {
    fn is(&self, link: &Arc<LinkMailbox>) -> bool {
        matches!(self, Self::Receiving(other) | Self::Sending(other) if Arc::ptr_eq(other, link))
    }

    /// Consumes the owner, so that the guards of an offer are dropped before its event is announced.
    fn into_event(self, id: u64, result: Result<Moved, TransferError>) -> TransferEvent {
        match self {
            Self::Offered { .. } | Self::Receiving(_) => TransferEvent::Received { id, result },
            Self::Sending(_) => TransferEvent::Sent { id, result },
        }
    }
}

fn require_unused(entries: &TableEntries, id: u64) -> Result<(), TransferError> {
    if entries.transfers.contains_key(&id) { Err(TransferError::Invalid(format!("id {id} is in use"))) } else { Ok(()) }
}
