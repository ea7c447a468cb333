//! What the engine thread shows to the others: its load, its counters, and that it is alive.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use baton_protocol::Load;
use baton_wire::Probes;
use baton_wire::internal::WorkerInfo;
use parking_lot::Mutex;

use crate::metrics::{LoopSnapshot, WorkerMetrics};

/// Whoever waits for a healthy worker hears from it at least this often.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// The engine counts as stuck when neither its loop nor its step has moved for this long.
const STUCK_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct WorkerStatus {
    /// The worker and its engine's count of progress. This is empty while the model loads.
    engine: OnceLock<(Arc<WorkerInfo>, Arc<AtomicU64>)>,
    turns: AtomicU64,
    discoverable: AtomicBool,
    /// The sum of the turns and the progress when it was last seen to change, and when that was.
    seen: Mutex<Option<(u64, Instant)>>,
    snapshot: Mutex<LoopSnapshot>,
    metrics: WorkerMetrics,
}

impl WorkerStatus {
    /// From now on, health follows the loop's turns and the engine's `progress` within a step.
    pub fn watch(self: &Arc<Self>, worker: Arc<WorkerInfo>, progress: Arc<AtomicU64>) {
        let _ = self.engine.set((worker, progress));
        // It is sampled steadily, so that the verdict does not depend on how often it is asked for.
        let status = Arc::downgrade(self);
        tokio::spawn(async move {
            while status.upgrade().map(|status| status.is_advancing()).is_some() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// A group's other hosts have no loop. They are ready for as long as they run.
    pub fn follow(&self) {
        self.publish(LoopSnapshot::default());
        self.mark_discoverable();
    }

    /// Routers can find the worker. Readiness waits for this, or an upgrade could stop the old workers before any new one
    /// is found. It is never taken back, since routers keep their workers while etcd is down.
    pub fn mark_discoverable(&self) {
        self.discoverable.store(true, Ordering::Relaxed);
    }

    /// The loop calls this at each turn.
    pub fn publish(&self, snapshot: LoopSnapshot) {
        *self.snapshot.lock() = snapshot;
        self.turns.fetch_add(1, Ordering::Relaxed);
    }

    pub fn load(&self) -> Load {
        self.snapshot.lock().load.clone()
    }

    pub fn metrics(&self) -> &WorkerMetrics {
        &self.metrics
    }

    pub fn is_advancing(&self) -> bool {
        let Some((_, progress)) = self.engine.get() else { return true };
        let count = self.turns.load(Ordering::Relaxed) + progress.load(Ordering::Relaxed);
        let mut seen = self.seen.lock();
        seen.take_if(|(last, _)| *last != count);
        seen.get_or_insert_with(|| (count, Instant::now())).1.elapsed() < STUCK_AFTER
    }
}

impl Probes for WorkerStatus {
    fn healthy(&self) -> bool {
        self.is_advancing()
    }

    fn ready(&self) -> bool {
        let takes_jobs = |load: &Load| !load.draining && load.training.behind.is_none();
        self.discoverable.load(Ordering::Relaxed) && takes_jobs(&self.snapshot.lock().load) && self.is_advancing()
    }

    fn metrics(&self) -> String {
        let snapshot = self.snapshot.lock().clone();
        self.metrics.render(self.engine.get().map(|(worker, _)| worker.as_ref()), &snapshot)
    }
}
