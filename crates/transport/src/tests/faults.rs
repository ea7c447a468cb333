//! Senders that break the rules: each gives an error, never pages that pass for good.

use std::time::Duration;

use super::node::{LONG, Node, PAGE_BYTES, POOL, Path, eventually, ids};
use super::rogue::{MARK, Rogue, TRANSFER};
use crate::TransferError;
use crate::protocol::{PieceId, ReceiverMessage, SenderMessage, Ticket};

/// Offers slots 0 to 3 to a rogue, and expects the transfer to be found damaged for `cause`.
fn expect_damage(path: Path, cause: &str, misbehave: impl FnOnce(&mut Rogue)) {
    let receiver = Node::with(path, path.with_short_timeout(), 2);
    let mut rogue = Rogue::open(path, &receiver.transport.accept(1, ids(0..4)));
    misbehave(&mut rogue);
    assert!(matches!(rogue.hear(), ReceiverMessage::Reject { transfer: TRANSFER, .. }));
    if path == Path::Verbs {
        assert!(receiver.events.try_recv().is_err(), "the pages are held while the sender can still put");
    }
    rogue.say(&SenderMessage::Abort { transfer: TRANSFER });
    let outcome = receiver.received(1);
    assert!(matches!(&outcome, Err(TransferError::Damaged(reason)) if reason.contains(cause)), "{outcome:?}");
    assert!(receiver.is_untouched(4..POOL));
}

pub fn a_dropped_piece_is_an_error(path: Path) {
    let cause = if path == Path::Verbs { "checksum of slot 2" } else { "slot 2 was committed but did not arrive" };
    expect_damage(path, cause, |rogue| {
        let dropped = rogue.pieces(2..3).end - 1;
        rogue.write(rogue.pieces(0..4).filter(|&index| index != dropped)).unwrap();
        rogue.report(4);
        rogue.commit(rogue.checksums(4));
    });
}

/// As many pieces arrive as were due, so counting them would pass.
pub fn a_doubled_piece_is_an_error(path: Path) {
    expect_damage(path, "twice", |rogue| {
        rogue.write(rogue.pieces(0..3).chain(rogue.pieces(1..2))).unwrap();
        rogue.report(3);
        rogue.report(3);
        rogue.commit(rogue.checksums(4));
    });
}

pub fn an_early_commit_is_an_error(path: Path) {
    expect_damage(path, "slot 1 was committed but did not arrive", |rogue| {
        rogue.write(rogue.pieces(0..1)).unwrap();
        rogue.report(1);
        rogue.commit(rogue.checksums(4));
    });
}

pub fn a_wrong_checksum_is_an_error(path: Path) {
    expect_damage(path, "checksum of slot 3", |rogue| {
        rogue.write(rogue.pieces(0..4)).unwrap();
        rogue.report(4);
        let mut checksums = rogue.checksums(4);
        checksums[3] ^= 1;
        rogue.commit(checksums);
    });
}

pub fn a_slot_that_was_not_offered_is_refused(path: Path) {
    expect_damage(path, "not offered", |rogue| match path {
        Path::Verbs => rogue.report(5),
        _ => rogue.write(rogue.pieces(4..5)).unwrap(),
    });
    expect_damage(path, "not offered", |rogue| rogue.commit(rogue.checksums(5)));
}

/// The sender never hears of the cancel, and writes on after the slots have a new owner.
pub fn a_late_write_lands_nowhere(path: Path) {
    let receiver = Node::with(path, path.with_short_timeout(), 2);
    let mut rogue = Rogue::open(path, &receiver.transport.accept(1, ids(0..4)));
    rogue.write(rogue.pieces(0..1)).unwrap();
    eventually("a timely write lands", || receiver.holds(0, MARK, 0));
    receiver.transport.cancel(1);
    assert!(receiver.received(1).is_err());
    let owner = Node::new(path, 1);
    owner.copy_to(&receiver, 2, 0..4);

    // A NIC that puts to a closed connection gets no answer, and keeps trying for a minute.
    let limit = if path == Path::Verbs { Duration::from_secs(3) } else { LONG / 2 };
    let late = rogue.write_within(limit, rogue.pieces(1..4));
    assert_eq!(late.is_err(), path == Path::Verbs, "only on verbs is the link cut: {late:?}");
    if late.is_ok() {
        // A later transfer over the same link shows that the late pieces have been dealt with.
        let claim = Ticket::parse(&receiver.transport.accept(3, ids([9]))).unwrap().claim;
        rogue.say(&SenderMessage::Open { transfer: 2, claim });
        while !matches!(rogue.hear(), ReceiverMessage::Grant { .. }) {}
        rogue.transfer = 2;
        rogue.write(rogue.pieces(0..1)).unwrap();
        rogue.commit(rogue.checksums(1));
        receiver.received(3).unwrap();
    }
    assert!((0..4).all(|page| receiver.holds(page, 1, page)));
}

#[test]
fn on_tcp_a_cancel_fences_a_piece_that_has_half_arrived() {
    let receiver = Node::new(Path::Tcp, 2);
    let mut rogue = Rogue::open(Path::Tcp, &receiver.transport.accept(1, ids([0])));
    let (page, half) = (ids([0])[0], vec![255; PAGE_BYTES / 2]);
    rogue
        .link
        .channel
        .send_with_payload(&SenderMessage::Piece(PieceId { transfer: TRANSFER, index: 0 }), &half)
        .unwrap();
    rogue.drain();
    eventually("half arrives", || receiver.peek(0).starts_with(&half));
    receiver.transport.cancel(1);
    assert_eq!(receiver.received(1), Err(TransferError::Cancelled));
    receiver.memory.write(page).unwrap().host_mut().unwrap().fill(0);

    rogue.link.channel.queue_bytes(&half);
    let claim = Ticket::parse(&receiver.transport.accept(2, ids([1]))).unwrap().claim;
    rogue.say(&SenderMessage::Withdraw(claim));
    assert!(matches!(receiver.received(2), Err(TransferError::Refused(_))), "the stream is still in step");
    assert!(receiver.peek(0) == vec![0; PAGE_BYTES]);
}

#[test]
fn on_tcp_a_sender_that_stalls_within_a_piece_is_dropped() {
    let receiver = Node::with(Path::Tcp, Path::Tcp.with_short_timeout(), 2);
    let mut rogue = Rogue::open(Path::Tcp, &receiver.transport.accept(1, ids([0])));
    rogue.say(&SenderMessage::Piece(PieceId { transfer: TRANSFER, index: 0 }));
    assert!(matches!(receiver.received(1), Err(TransferError::Link(_))));
}
