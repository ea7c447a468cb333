//! What a well-behaved caller may rely on.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::time::Duration;

use baton_kv::{PageId, PagePart};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::node::{Node, PAGE_BYTES, POOL, Path, eventually, ids};
use crate::TransferError::{Cancelled, Invalid, Link, Refused};
use crate::protocol::Ticket;
use crate::ucx::Medium;
use crate::{PortRange, TransferEvent, TransportConfig};

fn pair(path: Path) -> (Node, Node) {
    (Node::new(path, 1), Node::new(path, 2))
}

pub fn scattered_pages_arrive_in_their_slots_and_nowhere_else(path: Path) {
    let (sender, receiver) = pair(path);
    let (sources, slots) = ([7, 0, 31, 3, 3], [30, 2, 9, 0, 31]);
    sender.transport.open(5, &receiver.transport.accept(9, ids(slots)));
    for chunk in sources.chunks(2) {
        sender.transport.send(5, ids(chunk.iter().copied()));
    }
    eventually("pages move before the commit", || receiver.holds(31, 1, 3));
    assert!(receiver.events.try_recv().is_err(), "nothing is complete without a commit");
    sender.transport.commit(5);

    let moved = receiver.received(9).unwrap();
    assert_eq!((moved.pages, moved.bytes), (5, 5 * PAGE_BYTES as u64));
    assert!(moved.path.starts_with(path.name()), "{moved:?}");
    assert_eq!(sender.sent(5).unwrap(), moved);
    assert!(slots.into_iter().zip(sources).all(|(slot, source)| receiver.holds(slot, 1, source)));
    assert!(receiver.is_untouched((0..POOL).filter(|page| !slots.contains(page))));
}

pub fn a_commit_may_cover_some_slots_or_none(path: Path) {
    let (sender, receiver) = pair(path);
    for (id, offered, sent) in [(1, 4, 0), (2, 0, 0), (3, 4, 2)] {
        sender.send_all(id, &receiver.transport.accept(id, ids(0..offered)), 0..sent);
        assert_eq!(receiver.received(id).unwrap().pages, sent as usize);
        assert_eq!(sender.sent(id).unwrap().pages, sent as usize);
        assert!(receiver.is_untouched(sent..POOL));
    }
}

pub fn pages_of_any_size_arrive(path: Path) {
    for page_bytes in [2, 1022, 128 << 10, (1 << 20) + 6] {
        let [sender, receiver] = [1, 2].map(|mark| Node::sized(path, path.config(), mark, page_bytes));
        sender.copy_to(&receiver, 1, 3..9);
        assert!(receiver.is_untouched([2, 9]));
    }
}

pub fn many_transfers_cross_in_both_directions(path: Path) {
    let (left, right) = pair(path);
    for (from, to, base) in [(&left, &right, 100), (&right, &left, 200)] {
        for page in 0..16 {
            let id = base + u64::from(page);
            from.send_all(id, &to.transport.accept(id, ids([16 + page])), page..page + 1);
        }
    }
    for (node, other) in [(&left, 2), (&right, 1)] {
        for _ in 0..32 {
            let (TransferEvent::Received { result, .. } | TransferEvent::Sent { result, .. }) = node.event();
            assert_eq!(result.unwrap().pages, 1);
        }
        assert!((0..16).all(|page| node.holds(16 + page, other, page)));
    }
}

pub fn a_cancel_on_either_side_ends_both_and_spares_the_link(path: Path) {
    let (sender, receiver) = pair(path);
    sender.transport.open(1, &receiver.transport.accept(1, ids([0])));
    // Most likely before the link is up.
    sender.transport.open(2, &receiver.transport.accept(2, ids([1])));
    sender.transport.cancel(2);
    assert_eq!(sender.sent(2), Err(Cancelled));
    assert!(matches!(receiver.received(2), Err(Refused(_))));

    for (id, page, by_sender) in [(3, 3, true), (4, 4, false)] {
        sender.transport.open(id, &receiver.transport.accept(id, ids([page, 9])));
        sender.transport.send(id, ids([page]));
        eventually("the first page arrives", || receiver.holds(page, 1, page));
        let canceller = if by_sender { &sender } else { &receiver };
        canceller.transport.cancel(id);
        canceller.transport.cancel(id);
        let mut ends = [sender.sent(id), receiver.received(id)];
        ends.rotate_left(usize::from(!by_sender));
        assert!(matches!(ends, [Err(Cancelled), Err(Refused(_))]), "{ends:?}");
        canceller.transport.cancel(id);
    }

    sender.transport.send(1, ids([0]));
    sender.transport.commit(1);
    assert!(sender.sent(1).is_ok() && receiver.received(1).is_ok());
}

pub fn cancels_at_random_moments_give_one_event_each(path: Path) {
    let (sender, receiver) = pair(path);
    let mut random = StdRng::seed_from_u64(7);
    for id in 0..60 {
        let first = random.random_range(0..POOL - 8);
        sender.send_all(id, &receiver.transport.accept(id, ids(0..8)), first..first + 8);
        std::thread::sleep(Duration::from_micros(random.random_range(0..1500)));
        [&sender, &receiver][random.random_range(0..2)].transport.cancel(id);
        let received = receiver.received(id);
        assert!(received.is_err() || (0..8).all(|slot| receiver.holds(slot, 1, first + slot)));
        ids(0..8).into_iter().for_each(|page| receiver.memory.write(page).unwrap().host_mut().unwrap().fill(0));
        assert!(sender.sent(id).is_err() || received.is_ok());
        let zeros = vec![0; PAGE_BYTES];
        assert!((0..8).all(|page| receiver.peek(page) == zeros), "a write passed the fence");
    }
    sender.copy_to(&receiver, 60, 0..8);
}

pub fn a_ticket_works_once_and_only_with_its_secret(path: Path) {
    let (sender, receiver) = pair(path);
    let ticket = receiver.transport.accept(1, ids([0]));
    let mut forged = Ticket::parse(&ticket).unwrap();
    forged.claim.secret[15] ^= 1;
    sender.send_all(1, &forged.to_bytes(), 5..6);
    assert!(matches!(sender.sent(1), Err(Refused(_))));
    assert!(receiver.is_untouched(0..POOL));

    sender.send_all(2, &ticket, 6..7);
    assert!(sender.sent(2).is_ok() && receiver.received(1).is_ok());
    sender.send_all(3, &ticket, 7..8);
    assert!(matches!(sender.sent(3), Err(Refused(_))));

    let cancelled = receiver.transport.accept(2, ids([0]));
    receiver.transport.cancel(2);
    assert_eq!(receiver.received(2), Err(Cancelled));
    sender.send_all(4, &cancelled, 8..9);
    assert!(matches!(sender.sent(4), Err(Refused(_))));
    assert!(receiver.holds(0, 1, 6));
}

pub fn a_callers_mistake_is_an_error(path: Path) {
    let (sender, receiver) = pair(path);
    receiver.transport.accept(1, ids([POOL]));
    assert!(matches!(receiver.received(1), Err(Invalid(_))));
    for (id, pages) in [(2, 0..3), (3, POOL..POOL + 1)] {
        sender.send_all(id, &receiver.transport.accept(id, ids(0..2)), pages);
        assert!(matches!(sender.sent(id), Err(Invalid(_))));
        assert!(matches!(receiver.received(id), Err(Refused(_))));
    }
    let mut other_layout = Ticket::parse(&receiver.transport.accept(4, ids([0]))).unwrap();
    other_layout.part = PagePart::whole(PAGE_BYTES + 2);
    for (id, ticket) in [(4, other_layout.to_bytes()), (5, b"nonsense".into()), (6, Vec::new())] {
        sender.send_all(id, &ticket, 0..1);
        assert!(matches!(sender.sent(id), Err(Invalid(_))));
    }
    assert!(receiver.is_untouched(0..POOL));
}

pub fn a_page_is_never_written_while_another_transfer_has_it(path: Path) {
    let (sender, receiver) = pair(path);
    let ticket = receiver.transport.accept(1, ids(0..2));
    receiver.transport.accept(2, ids([2, 1]));
    assert!(matches!(receiver.received(2), Err(Invalid(reason)) if reason.contains("page 1 is in use")));
    receiver.send_all(3, &sender.transport.accept(3, ids([9])), 0..1);
    assert!(matches!(receiver.sent(3), Err(Invalid(_))) && sender.received(3).is_err());

    sender.transport.open(1, &ticket);
    sender.transport.send(1, ids([5]));
    eventually("the page arrives", || receiver.holds(0, 1, 5));
    assert!(sender.memory.write(PageId(5)).is_err());
    sender.copy_to(&receiver, 4, 5..6);
    sender.transport.commit(1);
    assert!(sender.sent(1).is_ok() && receiver.received(1).is_ok());
    for node in [sender, receiver] {
        assert!((0..POOL).all(|page| node.memory.write(PageId(page)).is_ok()), "a guard outlived its event");
    }
}

pub fn waiting_for_the_caller_is_not_silence(path: Path) {
    let [sender, receiver] = [1, 2].map(|mark| Node::with(path, path.with_short_timeout(), mark));
    sender.transport.open(1, &receiver.transport.accept(1, ids(0..2)));
    sender.transport.send(1, ids([0]));
    assert!(sender.events.recv_timeout(path.with_short_timeout().peer_timeout.mul_f32(1.2)).is_err());
    sender.transport.send(1, ids([1]));
    sender.transport.commit(1);
    assert_eq!(receiver.received(1).unwrap().pages, 2);
}

pub fn a_receiver_restarted_on_its_port_is_a_new_peer(path: Path) {
    // Below the ports that the kernel hands out, so that nothing else takes the one in question.
    let first = 20_000 + 100 * (std::process::id() % 25 * 4 + path as u32) as u16;
    let config = TransportConfig { ports: Some(PortRange { first, last: first + 99 }), ..path.config() };
    let (sender, old) = (Node::new(path, 1), Node::with(path, config.clone(), 2));
    sender.copy_to(&old, 1, 0..1);
    let (address, stale) = (old.transport.address(), old.transport.accept(2, ids([1])));
    drop(old);

    // A child that another test is starting may hold the old socket for a moment.
    eventually("the port is free", || std::net::TcpListener::bind(address).is_ok());
    let new = Node::with(path, config, 3);
    assert_eq!(new.transport.address(), address);
    new.transport.accept(2, ids([1]));
    sender.send_all(2, &stale, 1..2);
    assert!(matches!(sender.sent(2), Err(Link(_))));
    assert!(new.is_untouched(0..POOL));
    sender.copy_to(&new, 3, 2..4);
}

pub fn dropping_a_transport_ends_its_transfers(path: Path) {
    let (sender, receiver) = pair(path);
    receiver.transport.accept(1, ids([0]));
    sender.transport.open(2, &receiver.transport.accept(2, ids(1..3)));
    sender.transport.send(2, ids([1]));
    eventually("the first page arrives", || receiver.holds(1, 1, 1));
    drop(receiver.transport);
    let ends = receiver
        .events
        .try_iter()
        .map(|(TransferEvent::Received { id, result } | TransferEvent::Sent { id, result })| (id, result));
    assert_eq!(ends.collect::<BTreeMap<_, _>>(), [(1, Err(Cancelled)), (2, Err(Cancelled))].into());
    assert!(matches!(sender.sent(2), Err(Link(_))));
}

pub fn ipv6_works(path: Path) {
    let config =
        TransportConfig { bind: Ipv6Addr::LOCALHOST.into(), advertise: Ipv6Addr::LOCALHOST.into(), ..path.config() };
    if path == Path::UcxTcp {
        // UCX skips `::1`, and must not listen on another address in its place.
        let refusal = Node::start(&[Medium::Socket], config, 1, PAGE_BYTES).err().unwrap();
        return assert!(refusal.to_string().ends_with("UCX cannot listen on ::1 alone"));
    }
    let [sender, receiver] = [1, 2].map(|mark| Node::with(path, config.clone(), mark));
    assert!(receiver.transport.address().is_ipv6());
    assert!(sender.copy_to(&receiver, 1, 0..4).path.starts_with(path.name()));
}
