//! Slices and offered parts as they travel between workers.
//!
//! An offer of whole pages to a sender's first rank is just a ticket, which is all that a worker without slices knows.

use baton_kv::PageSlice;
use baton_transport::OfferedPart;
use baton_wire::internal::{self as proto, PageOffer, WorkerInfo};

pub fn slice_to_wire(PageSlice { layers, heads }: &PageSlice) -> proto::PageSlice {
    let [first_layer, end_layer, first_head, end_head] =
        [layers.start, layers.end, heads.start, heads.end].map(|number| number as u32);
    proto::PageSlice { first_layer, end_layer, first_head, end_head }
}

fn slice_from_wire(slice: &proto::PageSlice) -> PageSlice {
    PageSlice {
        layers: slice.first_layer as usize..slice.end_layer as usize,
        heads: slice.first_head as usize..slice.end_head as usize,
    }
}

/// The whole page, which the last of our ranks holds the end of.
fn whole_page(ours: &WorkerInfo) -> PageSlice {
    let last = slice_from_wire(&ours.slices.last().copied().unwrap_or_default());
    PageSlice { layers: 0..last.layers.end, heads: 0..last.heads.end }
}

/// What each of a peer's ranks holds.
pub fn slices_of(peer: &WorkerInfo, ours: &WorkerInfo) -> Vec<PageSlice> {
    if peer.slices.is_empty() { vec![whole_page(ours)] } else { peer.slices.iter().map(slice_from_wire).collect() }
}

fn too_old(peer: &WorkerInfo) -> String {
    format!("worker {} runs a release of Baton that cannot exchange pages with a group's ranks: upgrade it", peer.id)
}

/// Completes our offer to `sender`.
pub fn with_parts(offer: PageOffer, mut parts: Vec<OfferedPart>, sender: &WorkerInfo) -> Result<PageOffer, String> {
    if let [OfferedPart { sender: 0, ticket, .. }] = &mut parts[..] {
        return Ok(PageOffer { ticket: std::mem::take(ticket), ..offer });
    }
    if sender.slices.is_empty() {
        return Err(too_old(sender));
    }
    let to_wire = |OfferedPart { sender, slice, ticket }| proto::OfferedPart {
        sender: sender as u32,
        slice: Some(slice_to_wire(&slice)),
        ticket,
    };
    Ok(PageOffer { parts: parts.into_iter().map(to_wire).collect(), ..offer })
}

/// Reads what an offer of `receiver` asks of our ranks.
pub fn parts_of(offer: &PageOffer, receiver: &WorkerInfo, ours: &WorkerInfo) -> Result<Vec<OfferedPart>, String> {
    if offer.parts.is_empty() {
        let slice = whole_page(ours);
        if receiver.slices.is_empty() && ours.slices.first().map(slice_from_wire).as_ref() != Some(&slice) {
            return Err(too_old(receiver));
        }
        return Ok(vec![OfferedPart { sender: 0, slice, ticket: offer.ticket.clone() }]);
    }
    let from_wire = |part: &proto::OfferedPart| OfferedPart {
        sender: part.sender as usize,
        slice: slice_from_wire(&part.slice.unwrap_or_default()),
        ticket: part.ticket.clone(),
    };
    Ok(offer.parts.iter().map(from_wire).collect())
}

#[cfg(test)]
mod tests {
    use baton_kv::copy_plan;

    use super::*;

    /// Each rank holds one of `ranks` equal shares of two heads. A worker of an earlier release lists no ranks.
    fn worker(ranks: usize) -> WorkerInfo {
        let slice = |rank| PageSlice { layers: 0..3, heads: 2 * rank / ranks..2 * (rank + 1) / ranks };
        WorkerInfo {
            id: "w".into(),
            slices: (0..ranks).map(|rank| slice_to_wire(&slice(rank))).collect(),
            ..WorkerInfo::default()
        }
    }

    fn offer(sender: &WorkerInfo, receiver: &WorkerInfo) -> (Vec<OfferedPart>, Result<PageOffer, String>) {
        let plan = copy_plan(&slices_of(sender, receiver), &slices_of(receiver, receiver)).unwrap();
        let parts =
            plan.into_iter().map(|it| OfferedPart { sender: it.from, slice: it.slice, ticket: vec![it.to as u8] });
        let parts: Vec<_> = parts.collect();
        (parts.clone(), with_parts(PageOffer::default(), parts, sender))
    }

    #[test]
    fn parts_arrive_as_they_were_offered() {
        for (sender, receiver) in [(1, 1), (1, 2), (2, 1), (2, 2)].map(|(from, to)| (worker(from), worker(to))) {
            let (parts, message) = offer(&sender, &receiver);
            assert_eq!(parts_of(&message.unwrap(), &receiver, &sender), Ok(parts));
        }
    }

    #[test]
    fn a_worker_without_slices_pairs_with_a_single_worker_and_is_refused_by_a_group() {
        let (old, single, group) = (worker(0), worker(1), worker(2));
        let whole = PageOffer { ticket: vec![0], ..PageOffer::default() };
        assert_eq!(offer(&old, &single).1.as_ref(), Ok(&whole));
        assert_eq!(parts_of(&whole, &old, &single), Ok(offer(&single, &single).0));
        assert_eq!(offer(&old, &group).1, Err(too_old(&old)));
        assert_eq!(parts_of(&whole, &old, &group), Err(too_old(&old)));
    }
}
