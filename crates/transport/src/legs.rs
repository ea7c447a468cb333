//! Cuts a worker's transfer into legs, each between one of its ranks and one of the peer's, and joins their fences.
//!
//! This does no I/O. A transfer ends when all its legs have, and the first leg that fails cancels the others.

use std::collections::{BTreeMap, HashMap};

use baton_kv::{PageId, PageSlice, copy_plan};

use crate::agent::{TransferCommand, TransferReport};
use crate::{Moved, TransferError, TransferEvent};

/// The most legs in a transfer, and the most ranks that a peer may have.
const MAX_LEGS: usize = 4096;

/// What one rank of the sender is to write into one rank of the receiver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfferedPart {
    /// The sending rank.
    pub sender: usize,
    pub slice: PageSlice,
    /// This holds a secret: keep it out of logs.
    pub ticket: Vec<u8>,
}

pub type OfferCallback = Box<dyn FnOnce(Vec<OfferedPart>) + Send>;

pub enum JoinInput {
    /// The pages will be offered once the sender's slicing is known.
    Receive {
        id: u64,
        pages: Vec<PageId>,
    },
    Offer {
        id: u64,
        sender: Vec<PageSlice>,
        on_parts: OfferCallback,
    },
    Open {
        id: u64,
        parts: Vec<OfferedPart>,
    },
    Send {
        id: u64,
        pages: Vec<PageId>,
    },
    Commit {
        id: u64,
    },
    Cancel {
        id: u64,
    },
    Report(TransferReport),
}

pub enum JoinOutput {
    /// A command for the rank with this number.
    Order(usize, TransferCommand),
    Offered(OfferCallback, Vec<OfferedPart>),
    Ended(TransferEvent),
}

#[derive(Default)]
struct JoinedTransfer {
    /// The rank of each leg that has not ended.
    legs: BTreeMap<u64, usize>,
    /// An offer's part for each leg, until all have their tickets.
    offer: Option<(BTreeMap<u64, OfferedPart>, OfferCallback)>,
    /// The first failure, or else the sum of the legs that have ended.
    outcome: Option<Result<Moved, TransferError>>,
}

pub struct TransferLegs {
    slices: Vec<PageSlice>,
    head_bytes: usize,
    unoffered: HashMap<u64, Vec<PageId>>,
    transfers: HashMap<u64, JoinedTransfer>,
    /// The transfer of each leg that has not ended.
    owners: HashMap<u64, u64>,
    last_leg: u64,
    outputs: Vec<JoinOutput>,
}

impl TransferLegs {
    pub fn new(slices: Vec<PageSlice>, head_bytes: usize) -> Self {
        let (unoffered, transfers, owners, outputs) = Default::default();
        Self { slices, head_bytes, unoffered, transfers, owners, last_leg: 0, outputs }
    }

    /// The outputs must be carried out in order.
    pub fn handle(&mut self, input: JoinInput) -> Vec<JoinOutput> {
        match input {
            JoinInput::Receive { id, pages } => _ = self.unoffered.insert(id, pages),
            JoinInput::Offer { id, sender, on_parts } => {
                if let Some(pages) = self.unoffered.remove(&id)
                    && let Err(error) = self.offer(id, &pages, &sender, on_parts)
                {
                    self.outputs.push(JoinOutput::Ended(TransferEvent::Received { id, result: Err(error) }));
                }
            }
            JoinInput::Open { id, parts } => {
                if let Err(error) = self.open(id, parts) {
                    self.outputs.push(JoinOutput::Ended(TransferEvent::Sent { id, result: Err(error) }));
                }
            }
            JoinInput::Send { id, pages } => {
                self.order_legs(id, |id| TransferCommand::Send { id, pages: pages.clone() })
            }
            JoinInput::Commit { id } => self.order_legs(id, |id| TransferCommand::Commit { id }),
            JoinInput::Cancel { id } if self.unoffered.remove(&id).is_some() => {
                let result = Err(TransferError::Cancelled);
                self.outputs.push(JoinOutput::Ended(TransferEvent::Received { id, result }));
            }
            JoinInput::Cancel { id } => self.cancel(id),
            JoinInput::Report(TransferReport::Accepted { id, ticket }) => self.note_ticket(id, ticket),
            JoinInput::Report(TransferReport::Ended(event)) => self.end_leg(event),
        }
        std::mem::take(&mut self.outputs)
    }

    fn add_leg(&mut self, id: u64, rank: usize) -> u64 {
        self.last_leg += 1;
        self.owners.insert(self.last_leg, id);
        self.transfers.entry(id).or_default().legs.insert(self.last_leg, rank);
        self.last_leg
    }

    fn offer(
        &mut self,
        id: u64,
        pages: &[PageId],
        sender: &[PageSlice],
        on_parts: OfferCallback,
    ) -> Result<(), TransferError> {
        let plan = (sender.len() <= MAX_LEGS).then(|| copy_plan(sender, &self.slices)).flatten();
        let plan = plan.filter(|plan| plan.len() <= MAX_LEGS);
        let plan = plan.ok_or_else(|| TransferError::Invalid("the peer's ranks do not make up our pages".into()))?;
        let mut parts = BTreeMap::new();
        for copies in plan.chunk_by(|one, next| one.to == next.to) {
            let (rank, mut transfers) = (copies[0].to, Vec::new());
            for copy in copies {
                let leg = self.add_leg(id, rank);
                transfers.push((leg, self.slices[rank].part(&copy.slice, self.head_bytes).expect("the plan is ours")));
                parts.insert(leg, OfferedPart { sender: copy.from, slice: copy.slice.clone(), ticket: Vec::new() });
            }
            self.outputs.push(JoinOutput::Order(rank, TransferCommand::Accept { pages: pages.to_vec(), transfers }));
        }
        self.transfers.entry(id).or_default().offer = Some((parts, on_parts));
        Ok(())
    }

    fn note_ticket(&mut self, leg: u64, ticket: Vec<u8>) {
        let Some(transfer) = self.owners.get(&leg).and_then(|id| self.transfers.get_mut(id)) else { return };
        if let Some(part) = transfer.offer.as_mut().and_then(|(parts, _)| parts.get_mut(&leg)) {
            part.ticket = ticket;
        }
        let complete = transfer.offer.take_if(|(parts, _)| parts.values().all(|part| !part.ticket.is_empty()));
        self.outputs
            .extend(complete.map(|(parts, on_parts)| JoinOutput::Offered(on_parts, parts.into_values().collect())));
    }

    fn open(&mut self, id: u64, parts: Vec<OfferedPart>) -> Result<(), TransferError> {
        let locate = |it: &OfferedPart| self.slices.get(it.sender)?.part(&it.slice, self.head_bytes);
        let located: Option<Vec<_>> = parts.iter().map(locate).collect();
        let located = located.filter(|located| (1..=MAX_LEGS).contains(&located.len()));
        let located = located.ok_or_else(|| TransferError::Invalid("the offer does not fit our ranks".into()))?;
        for (OfferedPart { sender, ticket, .. }, part) in parts.into_iter().zip(located) {
            let id = self.add_leg(id, sender);
            self.outputs.push(JoinOutput::Order(sender, TransferCommand::Open { id, ticket, part }));
        }
        Ok(())
    }

    fn order_legs(&mut self, id: u64, command: impl Fn(u64) -> TransferCommand) {
        let legs = self.transfers.get(&id).into_iter().flat_map(|transfer| &transfer.legs);
        self.outputs.extend(legs.map(|(&leg, &rank)| JoinOutput::Order(rank, command(leg))));
    }

    fn cancel(&mut self, id: u64) {
        if let Some(transfer) = self.transfers.get_mut(&id) {
            transfer.offer = None;
        }
        self.order_legs(id, |id| TransferCommand::Cancel { id });
    }

    fn end_leg(&mut self, mut event: TransferEvent) {
        let (TransferEvent::Received { id: leg, result } | TransferEvent::Sent { id: leg, result }) = &mut event;
        let Some(id) = self.owners.remove(leg) else { return };
        let Some(mut transfer) = self.transfers.remove(&id) else { return };
        transfer.legs.remove(leg);
        let is_first_failure = result.is_err() && !matches!(transfer.outcome, Some(Err(_)));
        let outcome = match (transfer.outcome.take(), result.clone()) {
            (Some(Err(error)), _) | (_, Err(error)) => Err(error),
            (None, Ok(moved)) => Ok(moved),
            // A page has arrived only if all of its parts have.
            (Some(Ok(sum)), Ok(moved)) => {
                Ok(Moved { pages: sum.pages.min(moved.pages), bytes: sum.bytes + moved.bytes, path: moved.path })
            }
        };
        if transfer.legs.is_empty() {
            (*leg, *result) = (id, outcome);
            return self.outputs.push(JoinOutput::Ended(event));
        }
        self.transfers.insert(id, JoinedTransfer { outcome: Some(outcome), ..transfer });
        if is_first_failure {
            self.cancel(id);
        }
    }
}
