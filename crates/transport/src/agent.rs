//! One rank's transport, driven by commands that can cross a connection.

use std::sync::{Arc, mpsc};

use baton_kv::{KvMemory, PageId, PagePart};
use serde::{Deserialize, Serialize};

use crate::{StartError, TransferEvent, Transport, TransportConfig};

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
    transport: Transport,
    report: Arc<dyn Fn(TransferReport) + Send + Sync>,
    to_populate: mpsc::SyncSender<Vec<PageId>>,
}

impl TransferAgent {
    /// `report` must not block. It runs on the transport's threads, or within [`carry_out`](Self::carry_out).
    pub fn start(
        config: TransportConfig,
        memory: Arc<KvMemory>,
        report: impl Fn(TransferReport) + Send + Sync + 'static,
    ) -> Result<Self, StartError> {
        let report = Arc::new(report);
        let on_end = report.clone();
        let transport = Transport::start(config, memory.clone(), move |event| on_end(TransferReport::Ended(event)))?;
        // Fresh memory is slow to write, so it is mapped while the sender computes.
        let (to_populate, offers) = mpsc::sync_channel::<Vec<PageId>>(POPULATE_QUEUE);
        let populate = move || offers.iter().for_each(|pages| memory.populate(&pages));
        std::thread::Builder::new().name("kv-populate".into()).spawn(populate).map_err(StartError::System)?;
        Ok(Self { transport, report, to_populate })
    }

    /// This never blocks.
    pub fn carry_out(&self, command: TransferCommand) {
        match command {
            TransferCommand::Accept { pages, transfers } => {
                for (ticket, &(id, _)) in self.transport.accept_parts(&pages, &transfers).into_iter().zip(&transfers) {
                    (self.report)(TransferReport::Accepted { id, ticket });
                }
                let _ = self.to_populate.try_send(pages);
            }
            TransferCommand::Open { id, ticket, part } => self.transport.open_part(id, &ticket, part),
            TransferCommand::Send { id, pages } => self.transport.send(id, pages),
            TransferCommand::Commit { id } => self.transport.commit(id),
            TransferCommand::Cancel { id } => self.transport.cancel(id),
        }
    }

    /// Does now what dropping it would.
    pub(crate) fn shut_down(&self) {
        self.transport.table.shut_down();
    }
}
