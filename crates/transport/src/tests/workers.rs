//! Transfers between workers whose ranks hold different slices.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use baton_kv::{KvMemory, PageId, PageLayout, PageSlice};

use super::node::{LONG, Outcome, Path, eventually, ids, layout};
use crate::TransferError::{Cancelled, Invalid, Link, Refused};
use crate::{JoinedTransport, OfferedPart, RankAgents, TransferAgent, TransferCommand, TransferEvent, TransportKind};

const PAGES: u32 = 4;

fn whole() -> PageLayout {
    layout(2, 2, 64)
}

/// Stage by stage, as in a group. With four ranks in a stage, two hold each head.
fn slicing(ranks: usize, stages: usize) -> Vec<PageSlice> {
    let share = |index: usize, parts: usize| 2 * index / parts..(2 * index + 2).div_ceil(parts);
    (0..stages * ranks)
        .map(|it| PageSlice { layers: share(it / ranks, stages), heads: share(it % ranks, ranks) })
        .collect()
}

/// The commands of a rank that is held up wait in its list.
struct TestRanks(Vec<(TransferAgent, Mutex<Option<Vec<TransferCommand>>>)>);

impl RankAgents for Arc<TestRanks> {
    fn order(&self, rank: usize, command: TransferCommand) {
        let (agent, held) = &self.0[rank];
        if let Some(held) = &mut *held.lock().unwrap() {
            return held.push(command);
        }
        agent.carry_out(command);
    }

    fn stop(&self) {
        self.0.iter().for_each(|(agent, _)| agent.stop());
    }
}

struct TestWorker {
    transport: JoinedTransport,
    ranks: Arc<TestRanks>,
    memories: Vec<Arc<KvMemory>>,
    events: Receiver<TransferEvent>,
}

/// Every head of every layer of every page has a byte of its own.
fn contents(slice: &PageSlice, mark: u8, page: u32) -> Vec<u8> {
    let cells = slice.layers.clone().flat_map(|layer| slice.heads.clone().map(move |head| 2 * layer + head));
    cells.flat_map(|cell| vec![16 * mark + 4 * page as u8 + cell as u8; whole().head_bytes()]).collect()
}

impl TestWorker {
    fn new(slices: Vec<PageSlice>, mark: u8) -> Self {
        let fill = |slice: &PageSlice| {
            let layout = PageLayout { layers: slice.layers.len(), kv_heads: slice.heads.len(), ..whole() };
            let memory = Arc::new(KvMemory::host(layout, PAGES as usize).unwrap());
            for page in 0..PAGES {
                memory.write(PageId(page)).unwrap().copy_from(0, &contents(slice, mark, page)).unwrap();
            }
            memory
        };
        let (memories, (announce, events), mut ranks) = (slices.iter().map(fill).collect::<Vec<_>>(), channel(), None);
        let on_event = Box::new(move |event| drop(announce.send(event)));
        let transport = JoinedTransport::over(&whole(), slices, TransportKind::Auto, on_event, |report| {
            let report = Arc::new(report);
            let start = |memory: &Arc<KvMemory>| {
                let report = report.clone();
                (TransferAgent::start(Path::Tcp.config(), memory.clone(), move |it| report(it)).unwrap(), None.into())
            };
            Ok(Box::new(ranks.insert(Arc::new(TestRanks(memories.iter().map(start).collect()))).clone()))
        });
        Self { transport: transport.unwrap(), ranks: ranks.unwrap(), memories, events }
    }

    fn offer(&self, id: u64, sender: &Self) -> Vec<OfferedPart> {
        let (give, parts) = channel();
        let pending = self.transport.receive(id, ids([3, 1]));
        pending.make(sender.transport.slices().to_vec(), move |parts| give.send(parts).unwrap());
        parts.recv_timeout(LONG).unwrap()
    }

    fn outcome(&self) -> Outcome {
        let (TransferEvent::Received { result, .. } | TransferEvent::Sent { result, .. }) =
            self.events.recv_timeout(LONG).unwrap();
        result
    }

    fn is_guarded(&self, rank: usize) -> bool {
        self.memories[rank].read(PageId(3)).is_err()
    }
}

#[test]
fn every_rank_gets_its_slice_from_any_slicing() {
    let shapes = [(1, 1), (2, 1), (1, 2), (4, 2)];
    for (from, to) in shapes.into_iter().flat_map(|from| shapes.map(|to| (from, to))) {
        let (sender, receiver) = (TestWorker::new(slicing(from.0, from.1), 1), TestWorker::new(slicing(to.0, to.1), 2));
        assert_eq!(&*receiver.transport.path(), "auto");
        sender.transport.open(5, receiver.offer(9, &sender));
        sender.transport.send(5, ids([0]));
        sender.transport.send(5, ids([2]));
        sender.transport.commit(5);

        let moved = receiver.outcome().unwrap();
        let held: usize = receiver.memories.iter().map(|memory| memory.layout().page_bytes()).sum();
        assert_eq!(
            (moved.pages, moved.bytes),
            (2, 2 * held as u64),
            "each byte moves once for each rank that needs it"
        );
        assert_eq!(sender.outcome().unwrap(), moved);
        assert_eq!([&*sender.transport.path(), &*receiver.transport.path()], ["tcp"; 2]);
        for (slice, memory) in receiver.transport.slices().iter().zip(&receiver.memories) {
            for (page, mark, source) in [(0, 2, 0), (1, 1, 2), (2, 2, 2), (3, 1, 0)] {
                let found = memory.read(PageId(page)).unwrap().to_vec().unwrap();
                assert!(found == contents(slice, mark, source), "page {page} from {from:?} to {to:?}");
            }
        }
    }
}

#[test]
fn a_lost_rank_fails_the_transfer_but_only_once_every_rank_is_fenced() {
    let (sender, receiver) = (TestWorker::new(slicing(2, 1), 1), TestWorker::new(slicing(2, 1), 2));
    sender.transport.open(1, receiver.offer(1, &sender));
    sender.transport.send(1, ids([0]));
    eventually("both ranks are sending", || sender.memories.iter().all(|memory| memory.write(PageId(0)).is_err()));
    let (slow, held) = &receiver.ranks.0[1];
    *held.lock().unwrap() = Some(Vec::new());
    // The sender's other rank hears nothing, as if its leader had died too.
    *sender.ranks.0[1].1.lock().unwrap() = Some(Vec::new());
    sender.ranks.0[0].0.stop();

    eventually("the other leg is cancelled", || held.lock().unwrap().as_ref().is_some_and(|held| !held.is_empty()));
    assert!(receiver.events.try_recv().is_err() && !receiver.is_guarded(0) && receiver.is_guarded(1));
    let commands = held.lock().unwrap().take().unwrap();
    commands.into_iter().for_each(|command| slow.carry_out(command));
    assert!(matches!(receiver.outcome(), Err(Link(_))), "the first failure is the one reported");
    assert!(!receiver.is_guarded(1) && sender.outcome().is_err());
}

#[test]
fn a_cancel_at_any_stage_gives_one_event() {
    let (sender, receiver) = (TestWorker::new(slicing(1, 2), 1), TestWorker::new(slicing(2, 1), 2));
    let pending = receiver.transport.receive(1, ids([3]));
    receiver.transport.cancel(1);
    pending.make(slicing(1, 2), |_| panic!("a cancelled transfer was offered"));
    assert_eq!(receiver.outcome(), Err(Cancelled));

    let parts = receiver.offer(2, &sender);
    receiver.transport.cancel(2);
    assert_eq!(receiver.outcome(), Err(Cancelled));
    sender.transport.open(2, parts);
    assert!(matches!(sender.outcome(), Err(Refused(_))));

    sender.transport.open(3, receiver.offer(3, &sender));
    sender.transport.send(3, ids([0]));
    sender.transport.cancel(3);
    assert_eq!(sender.outcome(), Err(Cancelled));
    assert!(matches!(receiver.outcome(), Err(Refused(_))));
    assert!(receiver.events.try_recv().is_err() && !receiver.is_guarded(0) && !receiver.is_guarded(1));
}

#[test]
fn slices_that_do_not_fit_are_an_error_at_either_end() {
    let (sender, receiver) = (TestWorker::new(slicing(2, 1), 1), TestWorker::new(slicing(1, 1), 2));
    receiver.transport.receive(1, ids([3])).make(slicing(2, 1)[..1].to_vec(), |_| panic!("half a page was offered"));
    assert!(matches!(receiver.outcome(), Err(Invalid(_))));
    let part = receiver.offer(2, &sender).remove(0);
    for parts in [vec![], vec![OfferedPart { sender: 1, ..part.clone() }], vec![OfferedPart { sender: 2, ..part }]] {
        sender.transport.open(2, parts);
        assert!(matches!(sender.outcome(), Err(Invalid(_))));
    }
}
