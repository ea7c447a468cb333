//! A worker's transport: those of all its ranks, used as one. No page passes through it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use baton_kv::{KvMemory, PageId, PageLayout, PageSlice};
use parking_lot::Mutex;

use crate::agent::{TransferAgent, TransferCommand, TransferReport};
use crate::legs::{JoinInput, JoinOutput, OfferedPart, TransferLegs};
use crate::{StartError, TransferEvent, TransportConfig, TransportKind};

/// Takes the event that ends a transfer. It must not block, and may run on any thread.
pub type EventCallback = Box<dyn Fn(TransferEvent) + Send + Sync>;
/// Takes what a rank's [`TransferAgent`] reports. It does not block.
pub type ReportCallback = Box<dyn Fn(TransferReport) + Send + Sync>;

/// The way to each rank's [`TransferAgent`].
pub trait RankAgents: Send + Sync {
    /// This must not block, and a rank must get its commands in order.
    fn order(&self, rank: usize, command: TransferCommand);

    /// Ends any thread of this process that moves pages.
    fn stop(&self) {}
}

impl RankAgents for TransferAgent {
    fn order(&self, _rank: usize, command: TransferCommand) {
        self.carry_out(command);
    }

    fn stop(&self) {
        self.shut_down();
    }
}

struct JoinQueue {
    /// Each input answers to a transfer, and the caller bounds those.
    inputs: VecDeque<JoinInput>,
    /// A thread takes this while it works through the inputs.
    legs: Option<Box<TransferLegs>>,
}

struct JoinShell {
    queue: Mutex<JoinQueue>,
    ranks: OnceLock<Box<dyn RankAgents>>,
    latest_path: Mutex<Arc<str>>,
    on_event: EventCallback,
}

impl JoinShell {
    /// Inputs come from several threads, and from within the commands that earlier ones gave. Whoever finds the legs free
    /// handles them all, which keeps commands in order without waking another thread.
    fn feed(&self, input: JoinInput) {
        let mut queue = self.queue.lock();
        queue.inputs.push_back(input);
        let Some(mut legs) = queue.legs.take() else { return };
        while let Some(input) = queue.inputs.pop_front() {
            drop(queue);
            legs.handle(input).into_iter().for_each(|output| self.carry_out(output));
            queue = self.queue.lock();
        }
        queue.legs = Some(legs);
    }

    fn carry_out(&self, output: JoinOutput) {
        match output {
            JoinOutput::Order(rank, command) => self.ranks.wait().order(rank, command),
            JoinOutput::Offered(on_parts, parts) => on_parts(parts),
            JoinOutput::Ended(event) => {
                if let TransferEvent::Received { result: Ok(moved), .. }
                | TransferEvent::Sent { result: Ok(moved), .. } = &event
                {
                    *self.latest_path.lock() = moved.path.clone();
                }
                (self.on_event)(event);
            }
        }
    }
}

/// As with a [`Transport`](crate::Transport), no call blocks, and each `receive` and each `open` ends in one event, which
/// is the fence of every rank.
pub struct JoinedTransport {
    shell: Arc<JoinShell>,
    slices: Vec<PageSlice>,
}

/// Pages that are to be received, from a sender whose slicing is not known yet.
pub struct PendingOffer {
    id: u64,
    shell: Arc<JoinShell>,
}

impl PendingOffer {
    /// Has the ranks guard the pages, and gives `on_parts` what the sender needs to fill them. If the transfer ends
    /// first, `on_parts` is dropped.
    pub fn make(self, sender: Vec<PageSlice>, on_parts: impl FnOnce(Vec<OfferedPart>) + Send + 'static) {
        self.shell.feed(JoinInput::Offer { id: self.id, sender, on_parts: Box::new(on_parts) });
    }
}

impl JoinedTransport {
    /// Starts the transport of a worker whose pages are all in this process.
    pub fn local(config: TransportConfig, memory: Arc<KvMemory>, on_event: EventCallback) -> Result<Self, StartError> {
        let layout = *memory.layout();
        Self::over(&layout, vec![PageSlice::whole(&layout)], config.kind, on_event, |report| {
            Ok(Box::new(TransferAgent::start(config, memory, report)?))
        })
    }

    /// Joins ranks that hold `slices` of pages with this `layout`. `connect` must pass on all that they report.
    pub fn over(
        layout: &PageLayout,
        slices: Vec<PageSlice>,
        kind: TransportKind,
        on_event: EventCallback,
        connect: impl FnOnce(ReportCallback) -> Result<Box<dyn RankAgents>, StartError>,
    ) -> Result<Self, StartError> {
        let legs = Some(Box::new(TransferLegs::new(slices.clone(), layout.head_bytes())));
        let shell = Arc::new(JoinShell {
            queue: Mutex::new(JoinQueue { inputs: VecDeque::new(), legs }),
            ranks: OnceLock::new(),
            latest_path: Mutex::new(kind.name().into()),
            on_event,
        });
        let listener = Arc::downgrade(&shell);
        let ranks = connect(Box::new(move |report| {
            if let Some(shell) = listener.upgrade() {
                shell.feed(JoinInput::Report(report));
            }
        }))?;
        shell.ranks.get_or_init(|| ranks);
        Ok(Self { shell, slices })
    }

    /// What each rank holds.
    pub fn slices(&self) -> &[PageSlice] {
        &self.slices
    }

    /// The path of the latest transfer's last leg. Before the first, it is the configured kind.
    pub fn path(&self) -> Arc<str> {
        self.shell.latest_path.lock().clone()
    }

    /// Begins a transfer into `pages`. Nothing here times it: the caller cancels.
    pub fn receive(&self, id: u64, pages: Vec<PageId>) -> PendingOffer {
        self.shell.feed(JoinInput::Receive { id, pages });
        PendingOffer { id, shell: self.shell.clone() }
    }

    /// Starts sending to the ranks that made an offer.
    pub fn open(&self, id: u64, parts: Vec<OfferedPart>) {
        self.shell.feed(JoinInput::Open { id, parts });
    }

    /// Fills the next slots. The pages must not change until the event.
    pub fn send(&self, id: u64, pages: Vec<PageId>) {
        self.shell.feed(JoinInput::Send { id, pages });
    }

    pub fn commit(&self, id: u64) {
        self.shell.feed(JoinInput::Commit { id });
    }

    /// Cancels a transfer on either side. Doing so twice, or after the event, is harmless.
    pub fn cancel(&self, id: u64) {
        self.shell.feed(JoinInput::Cancel { id });
    }
}

impl Drop for JoinedTransport {
    fn drop(&mut self) {
        // One of a transport's threads may be the last to hold the shell, and it could not wait for itself.
        self.shell.ranks.wait().stop();
    }
}
