//! The deadline of a mask, whose cost cannot be known beforehand.

use std::time::{Duration, Instant};

use baton_text::Interrupt;
use parking_lot::Mutex;
use rustix::thread::{Pid, gettid};
use rustix::time::{ClockId, clock_gettime};

/// This counts processor time, so that a busy or frozen machine fails no request.
pub const MASK_DEADLINE: Duration = Duration::from_secs(1);

/// The thread that works for a job starts this timer, and the engine thread checks it.
#[derive(Default)]
pub struct MaskTimer {
    pub interrupt: Interrupt,
    started: Mutex<Option<MaskStart>>,
}

#[derive(Clone, Copy)]
struct MaskStart {
    thread: Pid,
    at: Instant,
    processor_time: Duration,
}

impl MaskTimer {
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        *self.started.lock() = Some(MaskStart { thread: gettid(), at: Instant::now(), processor_time: own_time() });
        let outcome = work();
        *self.started.lock() = None;
        outcome
    }

    pub fn is_overdue(&self) -> bool {
        // The lock keeps the thread from going on to other work while its time is read.
        let started = self.started.lock();
        started.filter(|started| started.at.elapsed() > MASK_DEADLINE).is_some_and(|started| {
            time_of(started.thread).is_none_or(|now| now.saturating_sub(started.processor_time) > MASK_DEADLINE)
        })
    }
}

/// The processor time of this thread.
pub fn own_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn time_of(thread: Pid) -> Option<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{}/stat", thread.as_raw_nonzero())).ok()?;
    // User and system time are the 12th and 13th fields after the thread's name.
    let fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = fields.map(|field| field.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(Duration::from_millis(1000 * ticks / rustix::param::clock_ticks_per_second()))
}
