//! Puts a transport's thread to sleep until it has work.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::channel::FrameChannel;
use crate::ucx::UcxWorker;

/// Wakes one thread.
pub struct ThreadWaker(OwnedFd);

impl ThreadWaker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // This fails only when the counter is full, and then the thread is being woken already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps until it is woken, one of `watched` is ready or the deadline passes. It may return early.
    pub fn sleep<'a>(&'a self, mut watched: Vec<PollFd<'a>>, deadline: Option<Instant>) {
        watched.push(PollFd::new(&self.0, PollFlags::IN));
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        if poll(&mut watched, timeout.as_ref()).is_ok()
            && watched.last().is_some_and(|waker| !waker.revents().is_empty())
        {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
    }

    /// Sleeps until a link may have work. `quiet_for` is how long it has had none.
    pub fn sleep_on_link(
        &self,
        channel: &FrameChannel,
        worker: Option<&mut UcxWorker>,
        quiet_for: Duration,
        mut deadline: Option<Instant>,
    ) {
        if quiet_for < SPIN {
            return std::hint::spin_loop();
        }
        let writable = if channel.has_backlog() { PollFlags::OUT } else { PollFlags::empty() };
        let mut watched = vec![PollFd::new(channel, PollFlags::IN | writable)];
        if let Some(wakeup) = worker.map(UcxWorker::arm) {
            watched.extend(wakeup.descriptor.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)));
            if !wakeup.is_certain {
                deadline = Some(Instant::now() + nap(quiet_for));
            }
        }
        self.sleep(watched, deadline);
    }
}

/// How long to sleep when UCX has no event to wait for, as with a full shared-memory queue. Spinning would take a core
/// from the model, so a thread naps, and for longer as the peer stays away.
pub fn nap(quiet_for: Duration) -> Duration {
    (quiet_for / 4).min(LONGEST_NAP)
}

/// The next piece is usually this close, and a sleep and a wake-up cost as much.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(5);
