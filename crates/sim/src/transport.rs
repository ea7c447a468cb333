//! Transfers between nodes, as one-sided writes. A page is read some time after it is sent, and lands some time after
//! that, whatever has become of its job, until the receiver's fence.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_kv::PageId;
use baton_sched::{Offer, TransferId, Transferred, WorkerInput};
use rand::RngExt;

use crate::host::SimHost;
use crate::network::{NodeMessage, PipeEvent, SimEvent, SimNetwork};

/// How many seconds one byte of a page takes on the wire.
pub const SECONDS_PER_BYTE: f64 = 1e-9;

/// A transfer as one of its two nodes knows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PipeEnd {
    pub node: usize,
    pub transfer: TransferId,
}

struct Pipe {
    offer: Offer,
    receiver: PipeEnd,
    sender: usize,
    /// This is set once the sender has taken the offer.
    sending: Option<TransferId>,
    /// The offered pages, and whether something has landed in each.
    slots: Vec<(PageId, bool)>,
    sent: usize,
    on_the_way: usize,
    busy_until: Duration,
    is_committed: bool,
    is_fenced: bool,
    is_stopped: bool,
}

pub struct SimTransport {
    pipes: Vec<Pipe>,
    by_end: BTreeMap<PipeEnd, usize>,
    page_time: Duration,
}

impl SimTransport {
    pub fn new(page_bytes: u64) -> Self {
        let page_time = Duration::from_secs_f64(page_bytes as f64 * SECONDS_PER_BYTE);
        Self { pipes: Vec::new(), by_end: BTreeMap::new(), page_time }
    }

    /// Offers `pages` to the node `sender`.
    pub fn receive(
        &mut self,
        receiver: PipeEnd,
        pages: Vec<PageId>,
        sender: usize,
        offer: Offer,
        hosts: &[SimHost],
        network: &mut SimNetwork,
    ) {
        let pipe = self.pipes.len();
        self.by_end.insert(receiver, pipe);
        self.pipes.push(Pipe {
            offer,
            receiver,
            sender,
            sending: None,
            slots: pages.into_iter().map(|page| (page, false)).collect(),
            sent: 0,
            on_the_way: 0,
            busy_until: Duration::ZERO,
            is_committed: false,
            is_fenced: false,
            is_stopped: false,
        });
        if hosts[sender].is_alive {
            network.post(sender, NodeMessage::Offered { pipe, is_duplicate: false });
        } else {
            self.refuse(pipe, network);
        }
    }

    pub fn offer(&self, pipe: usize) -> &Offer {
        &self.pipes[pipe].offer
    }

    pub fn sending(&self, pipe: usize) -> Option<TransferId> {
        self.pipes[pipe].sending
    }

    pub fn refuse(&self, pipe: usize, network: &mut SimNetwork) {
        let receiver = self.pipes[pipe].receiver;
        network.post(receiver.node, sender_failed(receiver));
    }

    /// The sender has taken the offer.
    pub fn open(&mut self, number: usize, transfer: TransferId, hosts: &[SimHost], network: &mut SimNetwork) {
        let pipe = &mut self.pipes[number];
        pipe.sending = Some(transfer);
        self.by_end.insert(PipeEnd { node: pipe.sender, transfer }, number);
        if pipe.is_fenced || !hosts[pipe.receiver.node].is_alive {
            schedule(number, PipeEvent::Stop, network);
        }
    }

    pub fn send(&mut self, sender: PipeEnd, pages: Vec<PageId>, network: &mut SimNetwork) {
        let number = self.by_end[&sender];
        let pipe = &mut self.pipes[number];
        for page in pages {
            assert!(pipe.sent < pipe.slots.len(), "more pages were sent than offered");
            pipe.busy_until = pipe.busy_until.max(network.now()) + self.page_time;
            let (time, event) = (pipe.busy_until + network.delay(), PipeEvent::Read { slot: pipe.sent, page });
            network.timeline.at(time, SimEvent::Pipe { pipe: number, event });
            pipe.sent += 1;
            pipe.on_the_way += 1;
        }
    }

    pub fn commit(&mut self, sender: PipeEnd, hosts: &[SimHost], network: &mut SimNetwork) {
        let pipe = &mut self.pipes[self.by_end[&sender]];
        pipe.is_committed = true;
        pipe.settle(hosts, network);
    }

    /// This ignores a transfer with storage.
    pub fn cancel(&self, end: PipeEnd, network: &mut SimNetwork) {
        let Some(&pipe) = self.by_end.get(&end) else { return };
        if self.pipes[pipe].receiver == end {
            schedule(pipe, PipeEvent::Fence, network);
            network.post(self.pipes[pipe].sender, NodeMessage::Withdrawn { pipe });
        } else {
            schedule(pipe, PipeEvent::Stop, network);
        }
    }

    /// After `delay`, the offers between `node` and its peers fail at both ends. Pages on the wire still land.
    pub fn isolate(&self, node: usize, delay: Duration, network: &mut SimNetwork) {
        for (number, pipe) in
            self.pipes.iter().enumerate().filter(|(_, pipe)| [pipe.sender, pipe.receiver.node].contains(&node))
        {
            if !pipe.is_fenced {
                let message = sender_failed(pipe.receiver);
                network.timeline.after(delay, SimEvent::Message { node: pipe.receiver.node, message });
            }
            if !pipe.is_stopped {
                let message = NodeMessage::Withdrawn { pipe: number };
                network.timeline.after(delay, SimEvent::Message { node: pipe.sender, message });
            }
        }
    }

    pub fn handle(&mut self, number: usize, event: PipeEvent, hosts: &mut [SimHost], network: &mut SimNetwork) {
        let pipe = &mut self.pipes[number];
        let sender = &hosts[pipe.sender];
        match event {
            PipeEvent::Read { .. } if pipe.is_stopped || !sender.is_alive => {}
            PipeEvent::Read { .. } if sender.frozen_until > network.now() => {
                network.timeline.at(sender.frozen_until, SimEvent::Pipe { pipe: number, event });
            }
            PipeEvent::Read { slot, page } => {
                let contents = sender.read(page);
                if network.happens(network.hazards.duplicate) {
                    schedule(number, PipeEvent::Land { slot, contents: contents.clone(), is_duplicate: true }, network);
                }
                schedule(number, PipeEvent::Land { slot, contents, is_duplicate: false }, network);
            }
            PipeEvent::Land { slot, contents, is_duplicate } => {
                pipe.on_the_way -= usize::from(!is_duplicate);
                if !pipe.is_fenced && !network.happens(network.hazards.loss) {
                    hosts[pipe.receiver.node].write(pipe.slots[slot].0, &contents);
                    pipe.slots[slot].1 = true;
                }
                pipe.settle(hosts, network);
            }
            PipeEvent::Fence => {
                pipe.end_receiving(Err("fenced".into()), network);
                schedule(number, PipeEvent::Stop, network);
            }
            PipeEvent::Stop => pipe.end_sending(Err("stopped".into()), network),
        }
    }
}

impl Pipe {
    /// Once a committed transfer is flushed, the receiver checks which pages came and tells the sender.
    fn settle(&mut self, hosts: &[SimHost], network: &mut SimNetwork) {
        if !self.is_committed || self.on_the_way > 0 || self.is_stopped {
            return;
        }
        let is_whole = self.slots[..self.sent].iter().all(|&(_, has_landed)| has_landed);
        let is_good = is_whole && !self.is_fenced && hosts[self.receiver.node].is_alive;
        let result =
            if is_good { Ok(Transferred { pages: self.sent, bytes: 0 }) } else { Err("incomplete".to_owned()) };
        network.note_progress();
        self.end_receiving(result.clone(), network);
        self.end_sending(result, network);
    }

    fn end_receiving(&mut self, result: Result<Transferred, String>, network: &mut SimNetwork) {
        if !std::mem::replace(&mut self.is_fenced, true) {
            network.post(self.receiver.node, NodeMessage::Input(WorkerInput::Received(self.receiver.transfer, result)));
        }
    }

    fn end_sending(&mut self, result: Result<Transferred, String>, network: &mut SimNetwork) {
        let (Some(transfer), false) = (self.sending, self.is_stopped) else { return };
        self.is_stopped = true;
        if result.is_err() {
            network.post(self.receiver.node, sender_failed(self.receiver));
        }
        network.post(self.sender, NodeMessage::Input(WorkerInput::Sent(transfer, result, network.now())));
    }
}

fn sender_failed(receiver: PipeEnd) -> NodeMessage {
    NodeMessage::Input(WorkerInput::SenderFailed(receiver.transfer, "the sender failed".into()))
}

fn schedule(pipe: usize, event: PipeEvent, network: &mut SimNetwork) {
    let late = if network.happens(network.hazards.late) { network.rng.random_range(0..100_000) } else { 0 };
    let delay = network.delay() + Duration::from_micros(late);
    network.timeline.after(delay, SimEvent::Pipe { pipe, event });
}
