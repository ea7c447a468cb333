//! Keeps slow work that a library does inside a poll from stalling the other tasks of its thread.

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs `poll` here. If it may be slow, this thread's other tasks first move to another thread.
pub fn poll_aside<T>(may_be_slow: bool, poll: impl FnOnce() -> T) -> T {
    if may_be_slow && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
        return tokio::task::block_in_place(poll);
    }
    poll()
}
