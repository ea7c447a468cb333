//! Transfers between workers, as one-sided writes: a page is read some time after it is sent, lands some time after
//! that, and lands whatever has become of its job, until the receiver's fence.

use std::time::Duration;

use baton_kv::PageId;
use baton_sched::{Offer, Room, Source, TransferId};
use rand::RngExt;

use super::node::Input;
use super::{Bug, Cluster, Event, TRANSFER_BYTE};

pub enum PipeEvent {
    Read {
        slot: usize,
        page: PageId,
    },
    Land {
        slot: usize,
        contents: Vec<u64>,
        counted: bool,
    },
    /// The receiver makes further writes impossible.
    Fence,
    /// The sender stops reading its pages.
    Stop,
}

#[derive(Default)]
pub struct Pipe {
    sender: usize,
    receiver: usize,
    /// The receiver's transfer and what it asked for. `None` only under [`Bug::ExporterFirst`].
    receiving: Option<(TransferId, Source)>,
    pub sending: Option<TransferId>,
    slots: Vec<PageId>,
    landed: Vec<bool>,
    sent: usize,
    on_the_way: usize,
    busy_until: Duration,
    committed: bool,
    fenced: bool,
    stopped: bool,
    /// Under [`Bug::ExporterFirst`]: the room, and the pages that wait for its real offer.
    presumed: Option<(Room, Vec<PageId>)>,
}

impl Cluster {
    pub(super) fn offer(
        &mut self,
        receiver: usize,
        transfer: TransferId,
        slots: Vec<PageId>,
        source: Source,
        sender: usize,
    ) {
        let (pipe, landed) = (self.pipes.len(), vec![false; slots.len()]);
        self.pipes.push(Pipe {
            sender,
            receiver,
            receiving: Some((transfer, source)),
            slots,
            landed,
            ..Pipe::default()
        });
        self.nodes[receiver].pipes.insert(transfer, pipe);
        if !self.nodes[sender].alive {
            return self.post(receiver, Input::PeerFailed(transfer));
        }
        self.post(sender, Input::Offered { pipe, duplicate: false });
    }

    pub(super) fn take_offer(&mut self, index: usize, pipe: usize, duplicate: bool) {
        let Some((receiving, source)) = self.pipes[pipe].receiving.clone() else { return };
        let (scheduler, now) = (&mut self.nodes[index].scheduler, self.timeline.now());
        let opened = match source {
            Source::Room(offer) if self.config.bug == Some(Bug::ExporterFirst) => {
                return self.join_presumed(pipe, offer);
            }
            Source::Room(offer) => scheduler.offer(offer, now),
            Source::Donor { names, first_page } => Ok(scheduler.lend(&names, first_page, now)),
            Source::Storage { .. } => unreachable!("storage is no peer"),
        };
        match opened {
            Ok(_) if duplicate => panic!("a room took a second offer"),
            Err(_) if duplicate => {}
            Err(_) => self.post(self.pipes[pipe].receiver, Input::PeerFailed(receiving)),
            Ok(transfer) => {
                self.pipes[pipe].sending = Some(transfer);
                self.nodes[index].pipes.insert(transfer, pipe);
                if self.pipes[pipe].fenced || !self.nodes[self.pipes[pipe].receiver].alive {
                    self.schedule(pipe, PipeEvent::Stop);
                }
                let is_room = matches!(self.pipes[pipe].receiving, Some((_, Source::Room(_))));
                if is_room && self.happens(self.config.hazards.duplicate) {
                    self.post(index, Input::Offered { pipe, duplicate: true });
                }
            }
        }
    }

    pub(super) fn send_pages(&mut self, index: usize, transfer: TransferId, pages: Vec<PageId>) {
        let number = self.nodes[index].pipes[&transfer];
        if let Some((_, waiting)) = &mut self.pipes[number].presumed {
            return waiting.extend(pages);
        }
        let seconds = self.config.settings.page_bytes as f64 * TRANSFER_BYTE;
        for page in pages {
            let delay = self.delay();
            let pipe = &mut self.pipes[number];
            assert!(pipe.sent < pipe.slots.len(), "more pages were sent than offered");
            pipe.busy_until = pipe.busy_until.max(self.timeline.now()) + Duration::from_secs_f64(seconds);
            self.timeline.at(pipe.busy_until + delay, Event::Pipe(number, PipeEvent::Read { slot: pipe.sent, page }));
            pipe.sent += 1;
            pipe.on_the_way += 1;
        }
    }

    pub(super) fn commit(&mut self, index: usize, transfer: TransferId) {
        let pipe = self.nodes[index].pipes[&transfer];
        self.pipes[pipe].committed = true;
        self.settle(pipe);
    }

    pub(super) fn cancel_transfer(&mut self, index: usize, transfer: TransferId) {
        let Some(&pipe) = self.nodes[index].pipes.get(&transfer) else { return };
        if self.pipes[pipe].sender == index {
            return self.schedule(pipe, PipeEvent::Stop);
        }
        if self.config.bug == Some(Bug::NoQuarantine) {
            self.nodes[index].scheduler.received(transfer, Err("cancelled".into()), self.timeline.now());
        }
        self.schedule(pipe, PipeEvent::Fence);
        self.post(self.pipes[pipe].sender, Input::Withdrawn(pipe));
    }

    /// After `delay`, the offers between `node` and its peers fail at both ends.
    pub(super) fn break_calls(&mut self, node: usize, delay: Duration) {
        for (number, pipe) in
            self.pipes.iter().enumerate().filter(|(_, pipe)| [pipe.sender, pipe.receiver].contains(&node))
        {
            if let (Some((transfer, _)), false) = (&pipe.receiving, pipe.fenced) {
                self.timeline.after(delay, Event::Input(pipe.receiver, Input::PeerFailed(*transfer)));
            }
            if !pipe.stopped {
                self.timeline.after(delay, Event::Input(pipe.sender, Input::Withdrawn(number)));
            }
        }
    }

    fn schedule(&mut self, pipe: usize, event: PipeEvent) {
        let late = if self.happens(self.config.hazards.late) { self.rng.random_range(0..100_000) } else { 0 };
        let delay = self.delay() + Duration::from_micros(late);
        self.timeline.after(delay, Event::Pipe(pipe, event));
    }

    pub(super) fn pipe_event(&mut self, number: usize, event: PipeEvent) {
        let pipe = &mut self.pipes[number];
        let sender = &self.nodes[pipe.sender];
        match event {
            PipeEvent::Read { .. } if pipe.stopped || !sender.alive => {}
            PipeEvent::Read { .. } if sender.frozen_until > self.timeline.now() => {
                self.timeline.at(sender.frozen_until, Event::Pipe(number, event));
            }
            PipeEvent::Read { slot, page } => {
                let contents = sender.memory.read(page);
                if self.happens(self.config.hazards.duplicate) {
                    self.schedule(number, PipeEvent::Land { slot, contents: contents.clone(), counted: false });
                }
                self.schedule(number, PipeEvent::Land { slot, contents, counted: true });
            }
            PipeEvent::Land { slot, contents, counted } => {
                pipe.on_the_way -= usize::from(counted);
                let believed = pipe.fenced && pipe.committed && self.config.bug == Some(Bug::EarlyCommit);
                if (!pipe.fenced || believed) && !self.happens(self.config.hazards.loss) {
                    let pipe = &mut self.pipes[number];
                    pipe.landed[slot] = true;
                    self.nodes[pipe.receiver].memory.write(pipe.slots[slot], &contents);
                }
                self.settle(number);
            }
            PipeEvent::Fence => {
                self.end_receiving(number, Err("fenced".into()));
                self.schedule(number, PipeEvent::Stop);
            }
            PipeEvent::Stop => self.end_sending(number, Err("stopped".into())),
        }
    }

    /// Once a committed transfer is flushed, the receiver checks which pages came and tells the sender.
    fn settle(&mut self, number: usize) {
        let (pipe, hasty) = (&self.pipes[number], self.config.bug == Some(Bug::EarlyCommit));
        let flushed = pipe.on_the_way == 0 || hasty && pipe.on_the_way < pipe.sent;
        if !pipe.committed || !flushed || pipe.stopped || pipe.presumed.is_some() {
            return;
        }
        let whole = hasty || !pipe.landed[..pipe.sent].contains(&false);
        let good = whole && !pipe.fenced && self.nodes[pipe.receiver].alive;
        let result = if good { Ok(pipe.sent) } else { Err("incomplete".to_owned()) };
        self.progressed = self.timeline.now();
        self.end_receiving(number, result.clone());
        self.end_sending(number, result.map(drop));
    }

    fn end_receiving(&mut self, number: usize, result: Result<usize, String>) {
        let pipe = &mut self.pipes[number];
        if let (Some(&(transfer, _)), false) = (pipe.receiving.as_ref(), std::mem::replace(&mut pipe.fenced, true)) {
            let receiver = pipe.receiver;
            self.post(receiver, Input::Received(transfer, result));
        }
    }

    fn end_sending(&mut self, number: usize, result: Result<(), String>) {
        let pipe = &mut self.pipes[number];
        let Some(transfer) = pipe.sending.filter(|_| !std::mem::replace(&mut pipe.stopped, true)) else { return };
        let (sender, receiver) = (pipe.sender, pipe.receiver);
        if let (Err(_), Some(&(receiving, _))) = (&result, pipe.receiving.as_ref()) {
            self.post(receiver, Input::PeerFailed(receiving));
        }
        self.post(sender, Input::Sent(transfer, result));
    }

    /// [`Bug::ExporterFirst`]: opens the room as if its importer had made an offer.
    pub(super) fn presume_offer(&mut self, sender: usize, room: Room) {
        let node = &mut self.nodes[sender];
        if let Ok(transfer) = node.scheduler.offer(Offer { room, first_page: 0 }, self.timeline.now()) {
            node.pipes.insert(transfer, self.pipes.len());
            self.pipes.push(Pipe {
                sender,
                sending: Some(transfer),
                presumed: Some((room, vec![])),
                ..Pipe::default()
            });
        }
    }

    /// [`Bug::ExporterFirst`]: once the prompt is computed, the waiting pages go down the real offer's pipe.
    fn join_presumed(&mut self, real: usize, offer: Offer) {
        let sender = self.pipes[real].sender;
        let ready = |pipe: &Pipe| pipe.committed && pipe.presumed.as_ref().is_some_and(|(room, _)| *room == offer.room);
        match self.pipes.iter_mut().find(|pipe| ready(pipe) && !pipe.stopped).map(std::mem::take) {
            Some(Pipe { sending: Some(transfer), presumed: Some((_, pages)), .. }) => {
                self.pipes[real].sending = Some(transfer);
                self.nodes[sender].pipes.insert(transfer, real);
                self.send_pages(sender, transfer, pages[offer.first_page..].to_vec());
                self.commit(sender, transfer);
            }
            _ if self.pipes[real].fenced => {}
            _ => {
                let again = Event::Input(sender, Input::Offered { pipe: real, duplicate: false });
                self.timeline.after(Duration::from_millis(20), again);
            }
        }
    }
}
