//! Seeded fuzzing of everything that is read from a peer. `BATON_FUZZ_ROUNDS` lengthens the run.

use std::fmt::Debug;

use baton_kv::{PagePart, PageSlice};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::node::{Node, POOL, Path, ids};
use super::rogue::{Rogue, TRANSFER};
use crate::TransferError;
use crate::channel::MAX_FRAME;
use crate::protocol::{
    Abilities, MAX_SLOTS, OfferClaim, PieceId, PutTargets, ReceiverMessage, SenderMessage, Ticket, decode, encode,
};
use crate::ucx::{Medium, RemoteWindow};

const CLAIM: OfferClaim = OfferClaim { offer: 300, secret: [7; 16] };

fn seeds(default: u64) -> impl Iterator<Item = (u64, StdRng)> {
    let rounds = std::env::var("BATON_FUZZ_ROUNDS").map_or(default, |rounds| rounds.parse().unwrap());
    (0..rounds).map(|seed| (seed, StdRng::seed_from_u64(seed)))
}

fn mutate(mut bytes: Vec<u8>, random: &mut StdRng) -> Vec<u8> {
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..=bytes.len());
        match random.random_range(0..4) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.random()),
            // A huge number, wherever one is expected.
            2 => drop(bytes.splice(at..at, vec![0xff; random.random_range(1..10)])),
            _ => bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= 1 << random.random_range(0..8)),
        }
    }
    bytes
}

fn any_request(random: &mut StdRng) -> SenderMessage {
    let transfer = if random.random_bool(0.8) { TRANSFER } else { random.random_range(0..4) };
    let number = if random.random_bool(0.9) { random.random_range(0..6) } else { random.random() };
    match random.random_range(0..24) {
        0 => SenderMessage::Propose(Medium::Verbs),
        1 => SenderMessage::Settle { ucx_transport: Some("rc_verbs".into()) },
        2 => SenderMessage::Open { transfer, claim: CLAIM },
        3 => SenderMessage::Withdraw(CLAIM),
        4 => SenderMessage::Placed { transfer, slots: number as usize },
        5 => SenderMessage::Abort { transfer },
        6 | 7 => SenderMessage::Commit { transfer, checksums: (0..=number % 6).map(|_| random.random()).collect() },
        8 => SenderMessage::SizedPiece(PieceId { transfer, index: number }, random.random_range(62..66)),
        9 => SenderMessage::ProposeVerbsMessages,
        _ => SenderMessage::Piece(PieceId { transfer, index: number }),
    }
}

/// Says whether the damaged form still parsed.
fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(message: &T, random: &mut StdRng) -> bool {
    let bytes = encode(message, Vec::new());
    assert_eq!(decode::<T>(&bytes).as_ref(), Some(message));
    let Some(parsed) = decode::<T>(&mutate(bytes, random)) else { return false };
    assert_eq!(decode::<T>(&encode(&parsed, Vec::new())), Some(parsed));
    true
}

#[test]
fn damaged_frames_and_tickets_parse_soundly_or_not_at_all() {
    let replies = [
        ReceiverMessage::Welcome(Abilities {
            tcp: true,
            media: Medium::ALL.into(),
            ucx_version: [1, 13],
            host: "host".into(),
        }),
        ReceiverMessage::Agree { address: vec![1; 40], windows: vec![RemoteWindow { base: 1 << 40, key: vec![2; 9] }] },
        ReceiverMessage::Grant { transfer: 9, targets: PutTargets { window: 1, places: vec![0, 70_000] } },
        ReceiverMessage::Reject { transfer: 9, reason: "naïve".into() },
    ];
    let address = "[::1]:7000".parse().unwrap();
    let ticket = Ticket { address, receiver: [1; 16], claim: CLAIM, slots: MAX_SLOTS, part: PagePart::whole(368_640) };
    assert_eq!(Ticket::parse(&ticket.to_bytes()).as_ref(), Ok(&ticket));
    let heads = |heads| PageSlice { layers: 0..30, heads };
    let of_parts = Ticket { part: heads(0..3).part(&heads(1..2), 4096).unwrap(), ..ticket };
    assert_eq!(Ticket::parse(&of_parts.to_bytes()).as_ref(), Ok(&of_parts));
    let mut outcomes = [0; 2];
    for (seed, mut random) in seeds(20_000) {
        outcomes[usize::from(survives(&any_request(&mut random), &mut random))] += 1;
        outcomes[usize::from(survives(&replies[seed as usize % replies.len()], &mut random))] += 1;
        match Ticket::parse(&mutate([&ticket, &of_parts][seed as usize % 2].to_bytes(), &mut random)) {
            Ok(parsed) => {
                assert!(parsed.slots <= MAX_SLOTS && parsed.part.bytes() <= parsed.part.page_bytes(), "seed {seed}")
            }
            Err(error) => assert!(matches!(error, TransferError::Invalid(_)), "seed {seed}"),
        }
    }
    assert!(outcomes.iter().all(|&count| count > 0), "both outcomes are exercised: {outcomes:?}");
}

#[test]
fn a_ticket_for_whole_pages_keeps_the_form_that_every_release_reads() {
    let address = "10.0.0.1:100".parse().unwrap();
    let ticket = Ticket { address, receiver: [9; 16], claim: CLAIM, slots: 3, part: PagePart::whole(4096) };
    let bytes = [&[1, 0, 10, 0, 0, 1, 100][..], &[9; 16], &[0xac, 2], &[7; 16], &[3, 0x80, 0x20]].concat();
    assert_eq!(ticket.to_bytes(), bytes);
}

#[test]
fn whatever_a_sender_says_on_tcp_it_writes_only_its_slots() {
    const PAGE_BYTES: usize = 64;
    let receiver = Node::sized(Path::Tcp, Path::Tcp.config(), 2, PAGE_BYTES);
    // Another transfer's slots lie right beside the rogue's.
    receiver.transport.accept(CLAIM.offer, ids(8..12));
    for (seed, mut random) in seeds(200) {
        let id = 1000 + seed;
        let mut rogue = Rogue::open(Path::Tcp, &receiver.transport.accept(id, ids(4..8)));
        for _ in 0..random.random_range(1..12) {
            let request = any_request(&mut random);
            let body = encode(&request, Vec::new());
            let payload = vec![
                0xee;
                if matches!(request, SenderMessage::Piece(_) | SenderMessage::SizedPiece(..)) {
                    PAGE_BYTES
                } else {
                    0
                }
            ];
            let frame = [&(body.len() as u32).to_le_bytes()[..], &body, &payload].concat();
            rogue.link.channel.queue_bytes(&if random.random_bool(0.15) { mutate(frame, &mut random) } else { frame });
        }
        rogue.drain();
        drop(rogue);
        assert!(receiver.received(id).is_err(), "seed {seed}");
        assert!(receiver.is_untouched((0..4).chain(8..POOL)), "seed {seed}");
    }
    assert!(!receiver.is_untouched(4..8), "some pieces were valid");
}

#[test]
fn the_largest_commit_fits_a_frame_and_a_longer_frame_is_refused_unread() {
    let largest = SenderMessage::Commit { transfer: u64::MAX, checksums: vec![u64::MAX; MAX_SLOTS] };
    assert!(encode(&largest, Vec::new()).len() <= MAX_FRAME);

    let receiver = Node::new(Path::Tcp, 2);
    let mut rogue = Rogue::open(Path::Tcp, &receiver.transport.accept(1, ids([0])));
    rogue.link.channel.queue_bytes(&(MAX_FRAME as u32 + 1).to_le_bytes());
    rogue.drain();
    assert!(matches!(receiver.received(1), Err(TransferError::Link(reason)) if reason.contains("too long")));
}
