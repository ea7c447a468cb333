//! Work that would stall other streams if it ran on their threads: large bodies and prompts, grammars, images.

use std::num::NonZero;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::error::{ApiError, Kind};

const MAX_WAITING: usize = 1024;
/// Enough that a few slow grammars leave a lane for prompts, even on one core.
const MIN_LANES: usize = 4;

pub struct HeavyWork {
    lanes: Arc<Semaphore>,
    queue: Semaphore,
}

impl HeavyWork {
    pub fn new() -> Self {
        let lanes = std::thread::available_parallelism().map_or(1, NonZero::get).max(MIN_LANES);
        Self { lanes: Arc::new(Semaphore::new(lanes)), queue: Semaphore::new(MAX_WAITING) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let busy = |_| ApiError::new(Kind::Overloaded, "too many requests are waiting to be prepared");
        let place = self.queue.try_acquire().map_err(busy)?;
        let lane = self.lanes.clone().acquire_owned().await;
        drop(place);
        // The work keeps its lane, because a client that hangs up does not stop it.
        let finished = tokio::task::spawn_blocking(move || (work(), drop(lane)).0).await;
        finished.unwrap_or_else(|_| Err(ApiError::new(Kind::Internal, "the request could not be prepared")))
    }
}
