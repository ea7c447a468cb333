//! Divides a machine's cores among the engines that are computing right now.
//!
//! Each engine has an entry on a board in shared memory, where it writes until when it is busy. A claim that is not
//! renewed runs out, so an engine that dies or freezes holds no core.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::time::{ClockId, clock_gettime};

use crate::SharedFile;

/// A claim lasts this long. Every operation renews it.
const CLAIM: Duration = Duration::from_millis(500);
/// A claim outlasts its step by this long, which bridges the gap to the next step.
const LINGER: Duration = Duration::from_millis(1);

/// What an engine is computing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CoreUse {
    Prompts,
    Streams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Neighbour {
    /// This engine has never written to the board. It may be busy where we cannot see it, so its share is left alone.
    Unseen,
    Idle,
    Busy(CoreUse),
}

/// One engine's entry on the board of the engines that share some cores.
pub struct CoreShare {
    board: MmapRaw,
    index: usize,
    cores: usize,
    _file: SharedFile,
}

impl CoreShare {
    pub fn take(cores: usize, engines: usize, index: usize) -> io::Result<Self> {
        if index >= engines {
            return Err(io::Error::other(format!("there is no engine {index} among {engines}")));
        }
        // Engines that are pinned to different cores cannot share any, so they get different boards.
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let first_core = (0..rustix::thread::CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap_or(0);
        let file = SharedFile::open(&format!("cores-v1-{first_core}-{cores}-{engines}"))?;
        if !file.is_finished() {
            file.file().set_len((engines * size_of::<AtomicU64>()) as u64)?;
            file.finish()?;
        }
        let core_share = Self { board: MmapRaw::map_raw(file.file())?, index, cores, _file: file };
        core_share.rest();
        Ok(core_share)
    }

    pub(crate) fn cores(&self) -> usize {
        self.cores
    }

    /// Says that this engine is busy, and returns how many threads it may use for now.
    pub(crate) fn claim(&self, work: CoreUse) -> usize {
        let (now, claims) = (micros(Duration::ZERO), self.claims());
        let half_over = now + CLAIM.as_micros() as u64 / 2;
        // The claim is renewed only when half of it is over, which keeps the board in every reader's cache.
        if read(claims[self.index].load(Relaxed), half_over) != Neighbour::Busy(work) {
            claims[self.index].store(micros(CLAIM) << 1 | u64::from(work == CoreUse::Streams), Relaxed);
        }
        divide(self.cores, claims.iter().map(|claim| read(claim.load(Relaxed), now)), self.index, work)
    }

    /// Gives up the claim, unless another follows at once.
    pub(crate) fn rest(&self) {
        let claim = &self.claims()[self.index];
        claim.store(micros(LINGER) << 1 | claim.load(Relaxed) & 1, Relaxed);
    }

    fn claims(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, its file cannot shrink, and every process uses it through atomics alone.
        unsafe { std::slice::from_raw_parts(self.board.as_ptr().cast(), self.board.len() / size_of::<AtomicU64>()) }
    }
}

/// Returns a time on the clock that all of a machine's processes share.
fn micros(from_now: Duration) -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000 + from_now.as_micros() as u64
}

/// Decodes a claim. Its lowest bit says whether it is for streams, and the others are the time at which it ends.
fn read(claim: u64, now: u64) -> Neighbour {
    match claim {
        0 => Neighbour::Unseen,
        _ if claim >> 1 <= now => Neighbour::Idle,
        _ => Neighbour::Busy(if claim & 1 == 1 { CoreUse::Streams } else { CoreUse::Prompts }),
    }
}

/// Each busy engine keeps its equal share. The other cores go to those with streams, and to prompts if there are none.
fn divide(cores: usize, board: impl ExactSizeIterator<Item = Neighbour>, own: usize, work: CoreUse) -> usize {
    let share = (cores / board.len()).max(1);
    let (mut taken, mut alike, mut alike_before, mut streams) = (share, 1, 0, false);
    for (index, neighbour) in board.enumerate().filter(|&(index, it)| index != own && it != Neighbour::Idle) {
        taken += share;
        streams |= neighbour == Neighbour::Busy(CoreUse::Streams);
        if neighbour == Neighbour::Busy(work) {
            alike += 1;
            alike_before += usize::from(index < own);
        }
    }
    let spare = if streams && work == CoreUse::Prompts { 0 } else { cores.saturating_sub(taken) };
    share + spare / alike + usize::from(alike_before < spare % alike)
}

#[cfg(test)]
mod tests {
    use super::CoreUse::{Prompts, Streams};
    use super::Neighbour::{Busy, Idle, Unseen};
    use super::*;

    fn threads(cores: usize, board: &[Neighbour]) -> Vec<usize> {
        let of = |(own, &it)| if let Busy(work) = it { divide(cores, board.iter().copied(), own, work) } else { 0 };
        board.iter().enumerate().map(of).collect()
    }

    #[test]
    fn idle_cores_go_to_streams_first_and_a_busy_engine_keeps_its_share() {
        assert_eq!(threads(8, &[Busy(Prompts), Idle]), [8, 0]);
        assert_eq!(threads(8, &[Busy(Prompts), Unseen]), [4, 0]);
        assert_eq!(threads(7, &[Busy(Prompts), Busy(Streams)]), [3, 4]);
        assert_eq!(threads(12, &[Busy(Prompts), Idle, Busy(Streams)]), [4, 0, 8]);
        assert_eq!(threads(9, &[Busy(Prompts), Idle, Busy(Prompts)]), [5, 0, 4]);
        assert_eq!(threads(2, &[Busy(Prompts), Busy(Streams), Busy(Streams)]), [1, 1, 1]);
        assert_eq!(threads(2, &[Idle, Idle, Busy(Streams)]), [0, 0, 2]);
    }

    #[test]
    fn a_claim_is_seen_at_once_and_runs_out() {
        // No real engine has this many cores, so the board is the test's own.
        let cores = 2 * (100_000 + std::process::id() as usize);
        let first = CoreShare::take(cores, 2, 0).unwrap();
        assert_eq!(first.claim(Prompts), cores / 2);
        let second = CoreShare::take(cores, 2, 1).unwrap();
        second.claim(Streams);
        let claim = first.claims()[1].load(Relaxed);
        assert_eq!([0, micros(CLAIM)].map(|now| read(claim, now)), [Busy(Streams), Idle]);
        second.rest();
        std::thread::sleep(2 * LINGER);
        assert_eq!(first.claim(Prompts), cores);
    }
}
