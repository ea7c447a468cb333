//! What the caller and the transport's threads share.
//!
//! A transfer has one owner at a time: this table until a link takes it, then that link's thread. Only the owner touches
//! its pages, and only the owner announces its end.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use baton_kv::PageId;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use crate::paths::Paths;
use crate::protocol::{Claim, Identity, Ticket};
use crate::ucx::{Medium, PageMemory};
use crate::wait::Bell;
use crate::{Moved, TransferError, TransferEvent, TransportConfig};

/// Links in each direction, each with a thread.
pub const MAX_LINKS: usize = 512;

pub enum Command {
    Open {
        id: u64,
        ticket: Ticket,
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
    Withdraw(Claim),
}

/// The commands that one link has yet to take.
pub struct Mailbox {
    pub bell: Bell,
    commands: Mutex<Vec<Command>>,
}

impl Mailbox {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { bell: Bell::new()?, commands: Mutex::default() }))
    }

    pub fn take(&self) -> Vec<Command> {
        std::mem::take(&mut self.commands.lock())
    }

    fn post(&self, command: Command) {
        self.commands.lock().push(command);
        self.bell.ring();
    }

    /// Takes back a transfer that the link has not seen yet, so that cancelling never waits for a handshake.
    fn recall(&self, id: u64) -> bool {
        let mut commands = self.commands.lock();
        commands.iter_mut().any(|command| match command {
            Command::Open { id: other, ticket } if *other == id => {
                *command = Command::Withdraw(ticket.claim);
                true
            }
            _ => false,
        })
    }
}

enum Owner {
    /// Accepted, and not yet claimed by a sender.
    Offered {
        secret: [u8; 16],
        pages: Vec<PageId>,
    },
    Receiving(Arc<Mailbox>),
    Sending(Arc<Mailbox>),
}

#[derive(Default)]
struct Table {
    transfers: HashMap<u64, Owner>,
    /// Links to receivers. A restarted receiver has a new identity, and so gets a new link.
    outbound: HashMap<Identity, Arc<Mailbox>>,
    threads: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
}

impl Table {
    fn spawn(&mut self, name: &str, run: impl FnOnce(Arc<Mailbox>) + Send + 'static) -> io::Result<Arc<Mailbox>> {
        self.threads.retain(|(_, thread)| !thread.is_finished());
        if self.threads.iter().filter(|(_, thread)| thread.thread().name() == Some(name)).count() >= MAX_LINKS {
            return Err(io::Error::other(format!("already linked to {MAX_LINKS} peers")));
        }
        let mailbox = Mailbox::new()?;
        let theirs = mailbox.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || run(theirs))?;
        self.threads.push((mailbox.clone(), thread));
        Ok(mailbox)
    }
}

pub struct Hub {
    pub config: TransportConfig,
    pub memory: PageMemory,
    pub identity: Identity,
    media: Vec<Medium>,
    paths: OnceLock<Paths>,
    latest_path: Mutex<Arc<str>>,
    stopping: AtomicBool,
    table: Mutex<Table>,
    on_event: Box<dyn Fn(TransferEvent) + Send + Sync>,
}

impl Hub {
    /// Without `paths`, `media` are started on first use, and tcp remains if that fails.
    pub fn new(
        config: TransportConfig,
        memory: PageMemory,
        media: &[Medium],
        paths: Option<Paths>,
        on_event: Box<dyn Fn(TransferEvent) + Send + Sync>,
    ) -> Self {
        Self {
            latest_path: Mutex::new(config.kind.name().into()),
            config,
            memory,
            identity: rand::random(),
            media: media.into(),
            paths: paths.map_or_else(OnceLock::new, OnceLock::from),
            stopping: AtomicBool::new(false),
            table: Mutex::default(),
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

    pub fn latest_path(&self) -> Arc<str> {
        self.latest_path.lock().clone()
    }

    /// How long a stopped transfer waits for its writes to settle before its link is cut.
    pub fn grace(&self) -> Duration {
        self.config.patience / 5
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Starts a thread that [`Hub::shut_down`] wakes and joins.
    pub fn spawn(&self, name: &str, run: impl FnOnce(Arc<Mailbox>) + Send + 'static) -> io::Result<()> {
        let mut table = self.table.lock();
        if self.is_stopping() {
            return Err(io::Error::other("the transport is stopping"));
        }
        table.spawn(name, run).map(drop)
    }

    pub fn offer(&self, claim: Claim, pages: Vec<PageId>) -> Result<(), TransferError> {
        let mut table = self.table.lock();
        require_unused(&table, claim.offer)?;
        table.transfers.insert(claim.offer, Owner::Offered { secret: claim.secret, pages });
        Ok(())
    }

    /// Hands an offer's pages to the link that shows its secret.
    pub fn claim(&self, claim: &Claim, link: &Arc<Mailbox>) -> Option<Vec<PageId>> {
        let mut table = self.table.lock();
        let owner = table.transfers.get_mut(&claim.offer)?;
        let Owner::Offered { secret, pages } = owner else { return None };
        let pages = bool::from(secret.ct_eq(&claim.secret)).then(|| std::mem::take(pages))?;
        *owner = Owner::Receiving(link.clone());
        Some(pages)
    }

    /// Gives a transfer to the link to its receiver, which `run` serves if there is none yet.
    pub fn open(
        &self,
        id: u64,
        ticket: Ticket,
        run: impl FnOnce(Arc<Mailbox>) + Send + 'static,
    ) -> Result<(), TransferError> {
        let mut table = self.table.lock();
        require_unused(&table, id)?;
        let link = match table.outbound.get(&ticket.receiver) {
            Some(link) => link.clone(),
            None => table.spawn("kv-send", run).map_err(|error| TransferError::Link(error.to_string()))?,
        };
        table.outbound.insert(ticket.receiver, link.clone());
        link.post(Command::Open { id, ticket });
        table.transfers.insert(id, Owner::Sending(link));
        Ok(())
    }

    /// Passes a command to the link that sends transfer `id`, if it has not ended.
    pub fn forward(&self, id: u64, command: Command) {
        if let Some(Owner::Sending(link)) = self.table.lock().transfers.get(&id) {
            link.post(command);
        }
    }

    pub fn stop(&self, id: u64, error: TransferError) {
        let mut table = self.table.lock();
        let event = match table.transfers.get(&id) {
            None => return,
            Some(Owner::Offered { .. }) => TransferEvent::Received { id, result: Err(error) },
            Some(Owner::Sending(link)) if link.recall(id) => TransferEvent::Sent { id, result: Err(error) },
            Some(Owner::Sending(link) | Owner::Receiving(link)) => return link.post(Command::Stop { id, error }),
        };
        table.transfers.remove(&id);
        drop(table);
        self.announce(event);
    }

    /// Ends a transfer that a link owns. Nothing may touch its pages afterwards.
    pub fn finish(&self, id: u64, result: Result<Moved, TransferError>) {
        if let Ok(moved) = &result {
            *self.latest_path.lock() = moved.path.clone();
        }
        let owner = self.table.lock().transfers.remove(&id);
        if let Some(owner) = owner {
            self.announce(owner.event(id, result));
        }
    }

    pub fn announce(&self, event: TransferEvent) {
        (self.on_event)(event);
    }

    /// Forgets an outbound link unless it has transfers, and says whether it did.
    pub fn retire(&self, link: &Arc<Mailbox>) -> bool {
        let mut table = self.table.lock();
        let idle = !table.transfers.values().any(|owner| owner.is(link));
        table.outbound.retain(|_, other| !(idle && Arc::ptr_eq(other, link)));
        idle
    }

    /// Ends every transfer of a link whose connections are already destroyed.
    pub fn link_ended(&self, link: &Arc<Mailbox>, error: &TransferError) {
        let mut table = self.table.lock();
        table.outbound.retain(|_, other| !Arc::ptr_eq(other, link));
        let ended: Vec<_> = table.transfers.extract_if(|_, owner| owner.is(link)).collect();
        drop(table);
        if !ended.is_empty() && !self.is_stopping() {
            tracing::warn!(transfers = ended.len(), "{error}");
        }
        for (id, owner) in ended {
            self.announce(owner.event(id, Err(error.clone())));
        }
    }

    pub fn shut_down(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        let threads = std::mem::take(&mut self.table.lock().threads);
        threads.iter().for_each(|(mailbox, _)| mailbox.bell.ring());
        for (_, thread) in threads {
            let _ = thread.join();
        }
        let left = std::mem::take(&mut self.table.lock().transfers);
        for (id, owner) in left {
            self.announce(owner.event(id, Err(TransferError::Cancelled)));
        }
    }
}

impl Owner {
    fn is(&self, link: &Arc<Mailbox>) -> bool {
        matches!(self, Self::Receiving(other) | Self::Sending(other) if Arc::ptr_eq(other, link))
    }

    fn event(&self, id: u64, result: Result<Moved, TransferError>) -> TransferEvent {
        match self {
            Self::Offered { .. } | Self::Receiving(_) => TransferEvent::Received { id, result },
            Self::Sending(_) => TransferEvent::Sent { id, result },
        }
    }
}

fn require_unused(table: &Table, id: u64) -> Result<(), TransferError> {
    if table.transfers.contains_key(&id) { Err(TransferError::Invalid(format!("id {id} is in use"))) } else { Ok(()) }
}
