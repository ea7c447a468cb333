//! Peers in processes of their own, to kill and to freeze.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use baton_kv::PageId;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::node::{Node, POOL, Path, eventually, ids};
use crate::protocol::{decode, encode};
use crate::{TransferError, TransferEvent};

const PATH_VARIABLE: &str = "BATON_TEST_PEER_PATH";
const MARK: u8 = 3;
/// Slots of a transfer that is still under way when its first page has landed. They repeat, to keep the pool small.
const MANY: u32 = 2_000;

/// No transfer of many pages has this one, which leaves it to another transfer at the same time.
const SPARE: u32 = POOL - 1;

fn many_pages() -> Vec<PageId> {
    ids((0..MANY).map(|slot| slot % SPARE))
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// Answers with the ticket.
    Accept { id: u64, pages: Vec<PageId> },
    /// Opens and sends, but does not commit.
    Send { id: u64, ticket: Vec<u8>, pages: Vec<PageId> },
    /// Answers with the next event's error, or with nothing for a success.
    Await,
}

fn to_line(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!(" {byte}")).collect()
}

fn from_line(line: &str) -> Vec<u8> {
    line.split_whitespace().map(|byte| byte.parse().unwrap()).collect()
}

/// The `main` of a [`Peer`].
#[test]
#[ignore = "started by other tests"]
fn peer() {
    let Ok(path) = std::env::var(PATH_VARIABLE) else { return };
    let node = Node::new(Path::ALL[path.parse::<usize>().unwrap()], MARK);
    for line in std::io::stdin().lines() {
        let answer = match decode(&from_line(&line.unwrap())).unwrap() {
            Order::Accept { id, pages } => node.transport.accept(id, pages),
            Order::Send { id, ticket, pages } => {
                node.transport.open(id, &ticket);
                node.transport.send(id, pages);
                Vec::new()
            }
            Order::Await => {
                let (TransferEvent::Received { result, .. } | TransferEvent::Sent { result, .. }) = node.event();
                result.err().map(|error| error.to_string()).unwrap_or_default().into()
            }
        };
        println!("\nanswer{}", to_line(&answer));
    }
}

struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    fn start(path: Path) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "tests::process::peer", "--ignored", "--nocapture"])
            .env(PATH_VARIABLE, (path as usize).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn order(&mut self, order: Order) -> Vec<u8> {
        writeln!(self.child.stdin.as_ref().unwrap(), "{}", to_line(&encode(&order, Vec::new()))).unwrap();
        let mut lines = (&mut self.answers).lines();
        lines.find_map(|line| line.unwrap().strip_prefix("answer").map(from_line)).expect("the peer died")
    }

    /// Returns when the peer is in the middle of writing transfer 1.
    fn writing_to(path: Path, receiver: &Node) -> Self {
        let mut peer = Self::start(path);
        peer.order(Order::Send { id: 1, ticket: receiver.transport.accept(1, many_pages()), pages: many_pages() });
        eventually("the first page lands", || receiver.holds(0, MARK, 0));
        peer
    }

    /// Returns when the peer has granted transfers 1 and 2 to `sender`.
    fn receiving_from(path: Path, sender: &Node) -> Self {
        let mut peer = Self::start(path);
        for (id, pages) in [(1, many_pages()), (2, Vec::new()), (3, Vec::new())] {
            sender.transport.open(id, &peer.order(Order::Accept { id, pages }));
        }
        sender.transport.commit(3);
        sender.sent(3).unwrap();
        peer
    }

    fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    fn proc_files(&self, folder: &str) -> impl Iterator<Item = std::path::PathBuf> {
        std::fs::read_dir(format!("/proc/{}/{folder}", self.child.id())).unwrap().map(|entry| entry.unwrap().path())
    }

    /// How often its threads have been given a core.
    fn wake_ups(&self) -> u64 {
        let statuses = self.proc_files("task").filter_map(|task| std::fs::read_to_string(task.join("status")).ok());
        let counts = |status: String| -> u64 {
            status.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok()).sum()
        };
        statuses.map(counts).sum()
    }

    /// The addresses of its listening sockets, as the kernel prints them.
    fn listening_addresses(&self) -> Vec<String> {
        let sockets: Vec<_> = self.proc_files("fd").filter_map(|file| std::fs::read_link(file).ok()).collect();
        let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap()).concat();
        let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let ours = rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]).into()));
        // A table that changes while it is read can repeat a row.
        let addresses: BTreeSet<&str> = ours.map(|row| row[1]).collect();
        addresses.iter().map(|address| address.split(':').next().unwrap().to_owned()).collect()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn a_frozen_sender_thaws_after_its_slots_were_reused(path: Path) {
    let receiver = Node::with(path, path.with_short_timeout(), 2);
    let mut peer = Peer::writing_to(path, &receiver);
    peer.signal(Signal::STOP);
    receiver.transport.cancel(1);
    assert!(receiver.received(1).is_err());
    Node::new(path, 1).copy_to(&receiver, 2, 0..POOL);

    peer.signal(Signal::CONT);
    assert!(!peer.order(Order::Await).is_empty(), "the sender learns that it failed");
    // Whatever it had queued is ahead of this.
    peer.order(Order::Send { id: 2, ticket: receiver.transport.accept(3, ids([0])), pages: ids([0]) });
    eventually("the thawed sender works again", || receiver.holds(0, MARK, 0));
    assert!((1..POOL).all(|page| receiver.holds(page, 1, page)));
}

pub fn a_killed_sender_fails_its_transfer_alone(path: Path) {
    let (bystander, receiver) = (Node::new(path, 1), Node::new(path, 2));
    bystander.transport.open(2, &receiver.transport.accept(2, ids([SPARE])));
    drop(Peer::writing_to(path, &receiver));
    assert!(matches!(receiver.received(1), Err(TransferError::Link(_))));
    bystander.transport.send(2, ids([7]));
    bystander.transport.commit(2);
    assert!(receiver.received(2).is_ok() && receiver.holds(SPARE, 1, 7));
}

pub fn a_killed_receiver_fails_its_transfer(path: Path) {
    let sender = Node::new(path, 1);
    let peer = Peer::receiving_from(path, &sender);
    sender.transport.send(1, many_pages());
    drop(peer);
    sender.transport.commit(1);
    for _ in 1..=2 {
        assert!(matches!(sender.event(), TransferEvent::Sent { result: Err(TransferError::Link(_)), .. }));
    }
    sender.copy_to(&Node::new(path, 2), 4, 0..2);
}

/// One transfer is cancelled with its pages stuck in the path; the other is left to notice the silence.
pub fn a_frozen_receiver_holds_no_page_for_long(path: Path) {
    let sender = Node::with(path, path.with_short_timeout(), 1);
    let mut peer = Peer::receiving_from(path, &sender);
    assert!(peer.order(Order::Await).is_empty());
    peer.signal(Signal::STOP);
    sender.transport.send(1, many_pages());
    sender.transport.commit(2);
    assert!(sender.events.recv_timeout(Duration::from_millis(100)).is_err());
    sender.transport.cancel(1);
    for _ in 1..=2 {
        assert!(matches!(sender.event(), TransferEvent::Sent { result: Err(_), .. }));
    }

    peer.signal(Signal::CONT);
    let ends = [peer.order(Order::Await), peer.order(Order::Await)];
    assert!(ends.iter().any(|error| !error.is_empty()), "the receiver survives, and gives up the broken transfer");
}

pub fn an_idle_link_sleeps_and_listens_only_where_told(path: Path) {
    let node = Node::new(path, 1);
    let mut peer = Peer::receiving_from(path, &node);
    peer.order(Order::Send { id: 9, ticket: node.transport.accept(9, ids(0..2)), pages: ids([SPARE]) });
    eventually("the page lands", || node.holds(0, MARK, SPARE));

    // On verbs, UCX's own timers tick.
    let allowed = if path == Path::Verbs { 100 } else { 0 };
    eventually("the peer falls asleep", || {
        let before = peer.wake_ups();
        std::thread::sleep(Duration::from_millis(300));
        peer.wake_ups() - before <= allowed
    });
    // UCX's sockets survive `exec`, so the peer may also hold those of other tests.
    let addresses = peer.listening_addresses();
    assert!(addresses.len() >= if path == Path::UcxTcp { 3 } else { 1 });
    assert!(addresses.iter().all(|address| address == "0100007F"), "not 127.0.0.1 alone: {addresses:?}");
}
