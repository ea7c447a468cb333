//! A link that is slow, with deep buffers on the way.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::node::{Node, PAGE_BYTES, Path, ids};
use crate::protocol::Ticket;

const CHUNK_BYTES: usize = 4096;

/// Takes one connection's bytes at once, and passes them on with a pause after each chunk. Replies are not held up.
fn throttle(target: SocketAddr, pause_per_chunk: Duration) -> SocketAddr {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (near, far) = (&listener.accept().unwrap().0, &TcpStream::connect(target).unwrap());
        let (buffer, buffered) = mpsc::channel();
        thread::scope(|threads| {
            threads.spawn(|| io::copy(&mut { far }, &mut { near }));
            threads.spawn(move || {
                let (mut near, mut chunk) = (near, [0; CHUNK_BYTES]);
                while let Ok(count @ 1..) = near.read(&mut chunk) {
                    buffer.send(chunk[..count].to_vec()).unwrap();
                }
            });
            for chunk in &buffered {
                let _ = { far }.write_all(&chunk);
                thread::sleep(pause_per_chunk);
            }
            let _ = far.shutdown(Shutdown::Both);
        });
    });
    address
}

#[test]
fn a_transfer_may_outlast_the_limit_on_silence_while_bytes_arrive() {
    let config = Path::Tcp.with_short_timeout();
    let pause = (config.peer_timeout * 3 / 2) / (PAGE_BYTES / CHUNK_BYTES) as u32;
    let [sender, receiver] = [1, 2].map(|mark| Node::with(Path::Tcp, config.clone(), mark));
    let ticket = Ticket::parse(&receiver.transport.accept(1, ids([0]))).unwrap();
    sender.send_all(1, &Ticket { address: throttle(ticket.address, pause), ..ticket }.to_bytes(), 0..1);
    assert_eq!(sender.sent(1).unwrap(), receiver.received(1).unwrap());
    assert!(receiver.holds(0, 1, 0));
}
