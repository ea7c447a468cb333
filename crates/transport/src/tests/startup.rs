//! Which path each kind gets, what refuses to start, and what a stranger can do.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::node::{LONG, Node, PAGE_BYTES, Path, ids};
use crate::listener::MAX_PENDING_HELLOS;
use crate::paths::media_of;
use crate::protocol::hello;
use crate::ucx::{Inventory, Medium};
use crate::{PortRange, StartError, TransferError, TransportConfig, TransportKind};

fn start(config: TransportConfig, mark: u8) -> Result<Node, StartError> {
    Node::start(media_of(config.kind), config, mark, PAGE_BYTES)
}

fn of_kind(kind: TransportKind, mark: u8) -> Node {
    start(TransportConfig { kind, peer_timeout: LONG, ..TransportConfig::default() }, mark).unwrap()
}

fn has_rdma() -> bool {
    !Inventory::take().unwrap().devices(Medium::Verbs).is_empty()
}

#[test]
fn each_pair_of_kinds_gets_the_best_path_that_both_allow() {
    let best = if has_rdma() { Path::Verbs } else { Path::SharedMemory };
    for (ours, theirs, path) in [
        (TransportKind::Auto, TransportKind::Auto, best),
        (TransportKind::Ucx, TransportKind::Auto, best),
        (TransportKind::Ucx, TransportKind::Ucx, best),
        (TransportKind::Auto, TransportKind::Tcp, Path::Tcp),
        (TransportKind::Tcp, TransportKind::Auto, Path::Tcp),
    ] {
        let moved = of_kind(ours, 1).copy_to(&of_kind(theirs, 2), 1, 0..2);
        assert!(moved.path.starts_with(path.name()), "{ours} to {theirs}: {moved:?}");
    }
}

#[test]
fn kinds_with_no_path_in_common_say_so() {
    let (sender, receiver) = (of_kind(TransportKind::Tcp, 1), of_kind(TransportKind::Ucx, 2));
    sender.send_all(1, &receiver.transport.accept(1, ids([0])), 0..1);
    let outcome = sender.sent(1);
    assert!(matches!(&outcome, Err(TransferError::Link(reason)) if reason.contains("we have tcp")), "{outcome:?}");
}

#[test]
fn auto_takes_tcp_when_ucx_has_nothing_to_offer() {
    let [sender, receiver] = [1, 2].map(|mark| Node::start(&[], TransportConfig::default(), mark, PAGE_BYTES).unwrap());
    assert_eq!(&*sender.copy_to(&receiver, 1, 0..2).path, "tcp");
}

#[test]
fn demanding_rdma_that_is_not_there_fails_at_start() {
    let error = start(TransportConfig { kind: TransportKind::Rdma, ..TransportConfig::default() }, 1)
        .err()
        .map(|error| error.to_string());
    let expected = "--transport rdma is not available: UCX finds no active RDMA device";
    assert_eq!(error.as_ref().map(|error| error.starts_with(expected)), (!has_rdma()).then_some(true), "{error:?}");
    for kind in [TransportKind::Auto, TransportKind::Rdma, TransportKind::Ucx, TransportKind::Tcp] {
        let config = TransportConfig { kind, rdma_devices: vec!["absent_0".into()], ..TransportConfig::default() };
        assert!(matches!(start(config, 1), Err(StartError::Unavailable { .. })), "{kind}");
    }
}

#[test]
fn a_busy_port_is_named() {
    let first = Node::new(Path::Tcp, 1);
    let port = first.transport.address().port();
    let config = TransportConfig { ports: Some(PortRange { first: port, last: port }), ..Path::Tcp.config() };
    assert!(start(config, 2).err().unwrap().to_string().contains(&format!("127.0.0.1, ports {port}-{port}")));
}

#[test]
fn the_inventory_lists_loopback_and_shared_memory() {
    let inventory = Inventory::take().unwrap();
    assert!(inventory.version >= [1, 13, 0]);
    assert!(inventory.devices(Medium::Socket).contains(&"lo"));
    assert_eq!(inventory.devices(Medium::SharedMemory), ["memory"]);
}

#[test]
fn strangers_learn_nothing_and_cannot_crowd_out_a_peer() {
    let receiver = Node::with(Path::Tcp, TransportConfig { peer_timeout: 10 * LONG, ..Path::Tcp.config() }, 2);
    let connect = || TcpStream::connect(receiver.transport.address()).unwrap();
    let is_shut_out = |mut socket: &TcpStream| {
        socket.set_read_timeout(Some(LONG)).unwrap();
        matches!(socket.read(&mut [0]), Ok(0))
    };
    let mut guesser = connect();
    guesser.write_all(&hello(&[0; 16])).unwrap();
    assert!(is_shut_out(&guesser));

    let idlers: Vec<_> = (0..MAX_PENDING_HELLOS + 1).map(|_| connect()).collect();
    assert!(is_shut_out(&idlers[0]));
    Node::new(Path::Tcp, 1).copy_to(&receiver, 1, 0..2);
}
