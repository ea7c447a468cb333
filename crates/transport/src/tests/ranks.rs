//! Exchanges between the ranks of a group, on each path that they can take.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::node::Path;
use crate::exchange::{RankLink, RankPaths, Trade, exchange};
use crate::ucx::{Inventory, Medium, UcxWorker, message_context};

fn linked(paths: [Path; 2]) -> [RankLink; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sockets = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    let mut paths = paths.into_iter();
    let linking = sockets.map(|socket| {
        let config = paths.next().unwrap().config();
        std::thread::spawn(move || RankPaths::new(&config).unwrap().link(socket, 0).unwrap())
    });
    linking.map(|thread| thread.join().unwrap())
}

/// Each side cuts the same two streams at places of its own, and now and then lets the other fall asleep.
fn streams_arrive_whole_however_they_are_cut(path: Path) {
    let length = if path == Path::Verbs { 3 << 20 } else { 24 << 20 };
    let streams = [0, 1].map(|seed| {
        let mut bytes = vec![0; length];
        StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
        bytes
    });
    std::thread::scope(|scope| {
        let sides = linked([path; 2]).into_iter().enumerate().map(|(side, mut link)| {
            let streams = &streams;
            scope.spawn(move || {
                assert!(link.path().starts_with(path.name()), "{}", link.path());
                let (mut random, mut received, mut done) = (StdRng::seed_from_u64(side as u64), vec![0; length], 0);
                while done < length {
                    let most = 1usize << random.random_range(0..23);
                    let part = done..length.min(done + random.random_range(0..=most));
                    let (outgoing, incoming) = (&streams[side][part.clone()], &mut received[part.clone()]);
                    exchange(&mut [Trade { link: &mut link, outgoing, incoming }]).unwrap();
                    std::thread::sleep(Duration::from_millis(random.random_range(0..3)));
                    done = part.end;
                }
                assert!(received == streams[1 - side]);
                link
            })
        });
        // A link stays open until both sides are done.
        drop(sides.collect::<Vec<_>>().into_iter().map(|side| side.join().unwrap()).collect::<Vec<_>>());
    });
}

fn a_rank_that_leaves_fails_a_reader_and_a_writer(path: Path) {
    for (outgoing, mut incoming) in [(vec![], vec![0; 1]), (vec![0; 64 << 20], vec![])] {
        let [mut link, other] = linked([path; 2]);
        let leaving = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            drop(other);
        });
        assert!(exchange(&mut [Trade { link: &mut link, outgoing: &outgoing, incoming: &mut incoming }]).is_err());
        assert!(exchange(&mut [Trade { link: &mut link, outgoing: &[0], incoming: &mut [0] }]).is_err());
        leaving.join().unwrap();
    }
}

fn check(path: Path) {
    streams_arrive_whole_however_they_are_cut(path);
    a_rank_that_leaves_fails_a_reader_and_a_writer(path);
}

#[test]
fn ranks_exchange_over_tcp() {
    check(Path::Tcp);
}

#[test]
fn ranks_exchange_over_shared_memory() {
    check(Path::SharedMemory);
}

#[test]
#[ignore = "needs an RDMA device"]
fn ranks_exchange_over_verbs() {
    check(Path::Verbs);
}

#[test]
fn a_rank_without_ucx_is_reached_over_tcp() {
    assert_eq!(linked([Path::SharedMemory, Path::Tcp]).map(|link| link.path()), ["tcp", "tcp"]);
}

#[test]
fn a_ucx_worker_may_sleep_for_long_only_if_it_found_no_work_after_it_was_armed() {
    let context = message_context(Medium::SharedMemory, &Inventory::take().unwrap(), &Path::SharedMemory.config());
    let mut worker = UcxWorker::new(context.unwrap().into()).unwrap();
    let look = |worker: &mut UcxWorker| while worker.progress(|_, _| {}) {};
    look(&mut worker);
    while worker.arm().descriptor.is_none() {
        look(&mut worker);
    }
    assert!(!worker.arm().is_certain);
    look(&mut worker);
    assert!(worker.arm().is_certain);
}
