//! One rank's transport, driven by commands that can cross a connection.

use std::io;
use std::sync::{Arc, mpsc};

use baton_kv::{KvMemory, PageId, PagePart, PagePinner};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::{StartError, TransferError, TransferEvent, Transport, TransportConfig};

/// The most offers whose pages wait to be populated. Those of a further one are populated as they are written.
const POPULATE_QUEUE: usize = 64;

/// A call on a rank's [`Transport`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransferCommand {
    Accept { pages: Vec<PageId>, transfers: Vec<(u64, PagePart)> },
    Open { id: u64, ticket: Vec<u8>, part: PagePart },
    Send { id: u64, pages: Vec<PageId> },
    Commit { id: u64 },
    Cancel { id: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TransferReport {
    Accepted { id: u64, ticket: Vec<u8> },
    Ended(TransferEvent),
}

pub struct TransferAgent {
    restartable: Arc<RestartableTransport>,
    to_populate: mpsc::SyncSender<Vec<PageId>>,
}

/// A transport may register the pages, so it stops while they are released. Its successor has another identity, and peers
/// link to it anew, as they do after a restart.
struct RestartableTransport {
    config: TransportConfig,
    memory: Arc<KvMemory>,
    report: Arc<dyn Fn(TransferReport) + Send + Sync>,
    running: RwLock<Option<Transport>>,
}

impl RestartableTransport {
    fn start(&self) -> Result<(), StartError> {
        let report = self.report.clone();
        let on_event = move |event| report(TransferReport::Ended(event));
        let transport = Transport::start(self.config.clone(), self.memory.clone(), on_event)?;
        *self.running.write() = Some(transport);
        Ok(())
    }

    /// Ends a transfer that begins while there is no transport.
    fn refuse(&self, command: TransferCommand) {
        let result = || Err(TransferError::Invalid("the KV memory is released".into()));
        let end = |event| (self.report)(TransferReport::Ended(event));
        match command {
            TransferCommand::Accept { transfers, .. } => {
                transfers.into_iter().for_each(|(id, _)| end(TransferEvent::Received { id, result: result() }));
            }
            TransferCommand::Open { id, .. } => end(TransferEvent::Sent { id, result: result() }),
            TransferCommand::Send { .. } | TransferCommand::Commit { .. } | TransferCommand::Cancel { .. } => {}
        }
    }
}

impl PagePinner for RestartableTransport {
    fn unpin(&self) {
        // Its last events may lead to further commands, so it is dropped outside the lock.
        let transport = self.running.write().take();
        drop(transport);
    }

    fn pin(&self) -> io::Result<()> {
        self.start().map_err(|error| io::Error::other(error.to_string()))
    }
}

impl TransferAgent {
    /// `report` must not block. It runs on the transport's threads, or within [`carry_out`](Self::carry_out).
    pub fn start(
        config: TransportConfig,
        memory: Arc<KvMemory>,
        report: impl Fn(TransferReport) + Send + Sync + 'static,
    ) -> Result<Self, StartError> {
        let (report, running) = (Arc::new(report), RwLock::default());
        let restartable = Arc::new(RestartableTransport { config, memory: memory.clone(), report, running });
        restartable.start()?;
        memory.add_pinner(Arc::<RestartableTransport>::downgrade(&restartable));
        // Fresh memory is slow to write, so it is mapped while the sender computes.
        let (to_populate, offers) = mpsc::sync_channel::<Vec<PageId>>(POPULATE_QUEUE);
        let populate = move || offers.iter().for_each(|pages| memory.populate(&pages));
        std::thread::Builder::new().name("kv-populate".into()).spawn(populate).map_err(StartError::System)?;
        Ok(Self { restartable, to_populate })
    }

    /// This never blocks.
    pub fn carry_out(&self, command: TransferCommand) {
        // A report may lead to another command on the same thread.
        let running = self.restartable.running.read_recursive();
        let Some(transport) = running.as_ref() else { return self.restartable.refuse(command) };
        match command {
            TransferCommand::Accept { pages, transfers } => {
                for (ticket, &(id, _)) in transport.accept_parts(&pages, &transfers).into_iter().zip(&transfers) {
                    (self.restartable.report)(TransferReport::Accepted { id, ticket });
                }
                let _ = self.to_populate.try_send(pages);
            }
            TransferCommand::Open { id, ticket, part } => transport.open_part(id, &ticket, part),
            TransferCommand::Send { id, pages } => transport.send(id, pages),
            TransferCommand::Commit { id } => transport.commit(id),
            TransferCommand::Cancel { id } => transport.cancel(id),
        }
    }

    /// Does now what dropping it would.
    pub(crate) fn shut_down(&self) {
        self.restartable.unpin();
    }
}
