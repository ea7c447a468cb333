//! Threads for work that would stall other streams, and whose cost follows from its size: large bodies, prompts and
//! replies. Work whose cost is unknown belongs in the sandbox.

use std::num::NonZero;

use baton_protocol::Tenant;

use crate::error::{ApiError, ErrorKind};
use crate::fair_semaphore::FairSemaphore;

const MAX_WAITING: usize = 1024;
const MIN_THREADS: usize = 4;
/// Work on up to this many bytes takes about a tenth of a second at most.
pub const BRIEF_BYTES: usize = 256 << 10;

pub struct HeavyWork {
    threads: FairSemaphore,
    /// Work above [`BRIEF_BYTES`] also needs one of these permits. They are fewer, which leaves threads for brief work.
    long_work: FairSemaphore,
}

impl Default for HeavyWork {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get).max(MIN_THREADS);
        Self {
            threads: FairSemaphore::new(threads, MAX_WAITING),
            long_work: FairSemaphore::new(threads - threads / MIN_THREADS, MAX_WAITING),
        }
    }
}

impl HeavyWork {
    /// Runs work that reads or writes about `bytes` bytes. A hang-up stops it only while it waits for a thread, so
    /// callers should cut long work into several calls.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let long_permit = if bytes > BRIEF_BYTES { Some(self.long_work.take(tenant).await?) } else { None };
        let permits = (self.threads.take(tenant).await?, long_permit);
        let finished = tokio::task::spawn_blocking(move || {
            let _permits = permits;
            work()
        });
        finished.await.unwrap_or_else(|_| Err(ApiError::new(ErrorKind::Internal, "the request could not be prepared")))
    }
}
