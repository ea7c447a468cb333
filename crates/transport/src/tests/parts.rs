//! Transfers of parts of pages, and of pages on devices.

use std::ops::Range;

use baton_kv::{KvMemory, PagePart, PageSlice};

use super::device::device_memory;
use super::node::{Node, POOL, Path, eventually, ids, layout};
use crate::TransferError::{Cancelled, Refused};
use crate::TransferEvent;

const LAYERS: usize = 3;
/// No medium's pieces are a multiple of this, so they begin and end within runs.
const HEAD_BYTES: usize = 35_002;
/// This many slots fill both of a link's buffers, and then the first again.
const SLOTS: u32 = 22;

fn heads(heads: Range<usize>) -> PageSlice {
    PageSlice { layers: 0..LAYERS, heads }
}

fn part(held: Range<usize>, moved: Range<usize>) -> PagePart {
    heads(held).part(&heads(moved), HEAD_BYTES).unwrap()
}

fn node(path: Path, kv_heads: usize, on_device: bool, mark: u8) -> Node {
    let layout = layout(LAYERS, kv_heads, HEAD_BYTES);
    let memory = if on_device { device_memory(layout) } else { KvMemory::host(layout, POOL as usize).unwrap() };
    Node::over(memory, path.media(), path.config(), mark).unwrap()
}

fn bytes_of(node: &Node, page: u32, part: PagePart) -> Vec<u8> {
    let page = node.peek(page);
    part.runs().map(|run| &page[run]).collect::<Vec<_>>().concat()
}

pub fn parts_of_pages_move_between_hosts_and_devices(path: Path) {
    for (from_device, to_device) in [(false, false), (true, false), (false, true)] {
        // The receiver holds heads 1 to 3. One sender holds heads 0 to 2, and the other only head 3.
        let receiver = node(path, 3, to_device, 9);
        let senders = [(1, 0..3, 1..3), (2, 3..4, 3..4)].map(|(mark, held, moved)| {
            (node(path, held.len(), from_device, mark), part(held, moved.clone()), part(1..4, moved))
        });
        let slots: Vec<u32> = (1..=SLOTS).rev().collect();
        let tickets = receiver.transport.accept_parts(&ids(slots.clone()), &[(0, senders[0].2), (1, senders[1].2)]);
        for ((sender, source, _), ticket) in senders.iter().zip(tickets) {
            sender.transport.open_part(7, &ticket, *source);
            sender.transport.send(7, ids(0..1));
            sender.transport.send(7, ids(1..SLOTS));
            sender.transport.commit(7);
        }
        for _ in &senders {
            let TransferEvent::Received { id, result } = receiver.event() else { panic!("nothing was sent") };
            let ((sender, source, target), moved) = (&senders[id as usize], result.unwrap());
            assert_eq!((moved.pages, moved.bytes), (slots.len(), (slots.len() * source.bytes()) as u64));
            assert!(moved.path.starts_with(path.name()) && !moved.path.ends_with("+cuda"), "{moved:?}");
            assert_eq!(sender.sent(7).unwrap(), moved);
            for (page, &slot) in (0..).zip(&slots) {
                assert!(bytes_of(&receiver, slot, *target) == bytes_of(sender, page, *source), "slot {page}");
            }
        }
        assert!(receiver.is_untouched((SLOTS + 1..POOL).chain([0])));
    }
}

pub fn a_cancelled_part_spares_the_others_and_the_link(path: Path) {
    let (sender, receiver) = (node(path, 2, true, 1), node(path, 2, true, 2));
    let parts = [part(0..2, 0..1), part(0..2, 1..2)];
    let tickets = receiver.transport.accept_parts(&ids(0..SLOTS), &[(0, parts[0]), (1, parts[1])]);
    sender.transport.open_part(0, &tickets[0], parts[0]);
    sender.transport.send(0, ids(0..1));
    eventually("a part arrives", || bytes_of(&receiver, 0, parts[0]) == bytes_of(&sender, 0, parts[0]));
    sender.transport.send(0, ids(1..SLOTS));
    receiver.transport.cancel(0);
    assert_eq!(receiver.received(0), Err(Cancelled));
    assert!(matches!(sender.sent(0), Err(Refused(_))));
    assert!(receiver.memory.read(ids([0])[0]).is_err(), "the other part still guards the pages");
    let fenced = bytes_of(&receiver, SLOTS - 1, parts[0]);

    sender.transport.open_part(1, &tickets[1], parts[1]);
    sender.transport.send(1, ids(0..SLOTS));
    sender.transport.commit(1);
    assert_eq!(sender.sent(1).unwrap(), receiver.received(1).unwrap());
    assert!(bytes_of(&receiver, SLOTS - 1, parts[0]) == fenced, "a write passed the fence");
    sender.copy_to(&receiver, 2, 0..SLOTS);
}
