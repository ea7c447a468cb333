//! How many requests may be open at once.
//!
//! Too few leave workers idle. Too many fill the workers' queues, and a router then refuses other clients whatever their
//! priority. The window aims at one waiting request for each that runs.

use std::time::{Duration, Instant};

pub const MAX_WINDOW: u32 = 8192;
/// This is twice what a worker runs by default.
const FIRST_WINDOW: u32 = 256;
/// Queue times never shrink the window below this, because few requests give a noisy estimate.
const LEAST_ESTIMATE: f64 = 16.0;

pub struct SendWindow {
    size: f64,
    /// The size that the user chose, which only refusals lower.
    chosen: Option<u32>,
    /// After a refusal the window does not grow until then.
    held_until: Option<Instant>,
}

impl SendWindow {
    pub fn new(chosen: Option<u32>) -> Self {
        Self { size: chosen.unwrap_or(FIRST_WINDOW).into(), chosen, held_until: None }
    }

    pub fn size(&self, now: Instant) -> usize {
        (self.size as usize).max(usize::from(!self.is_held(now)))
    }

    fn is_held(&self, now: Instant) -> bool {
        self.held_until.is_some_and(|until| now < until)
    }

    /// Takes a request that was sent under a window of `sent_under`, and spent `queued_share` of its time in a queue.
    pub fn answered(&mut self, sent_under: usize, queued_share: Option<f64>, now: Instant) {
        let size = self.size.max(1.0);
        let step = match (self.chosen, queued_share) {
            (Some(chosen), _) => f64::from(chosen) - size,
            (None, None) => (f64::from(FIRST_WINDOW) - size).max(0.0),
            (None, Some(share)) => {
                // By Little's law, the share of a request's time in which it runs is the share of requests that run.
                let running = sent_under as f64 * (1.0 - share);
                // One window of answers moves the size most of the way to the estimate.
                ((2.0 * running).clamp(LEAST_ESTIMATE, MAX_WINDOW.into()) - size) / size
            }
        };
        self.size = size + step.min(if self.is_held(now) { 0.0 } else { 1.0 });
    }

    /// Shrinks to the requests that are `still_open`, since the server had room for no more.
    pub fn refused(&mut self, still_open: usize, retry_after: Duration, now: Instant) {
        self.size = self.size.min(still_open as f64);
        self.held_until = self.held_until.max(Some(now + retry_after));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The window's sizes over rounds in each of which a cluster answers the oldest `slots` requests.
    fn sizes(mut window: SendWindow, slots: usize, rounds: u32) -> Vec<usize> {
        let (now, mut open) = (Instant::now(), VecDeque::new());
        let run_round = |round: u32| {
            while open.len() < window.size(now) {
                open.push_back((round, window.size(now)));
            }
            for (sent, sent_under) in open.drain(..slots.min(open.len())) {
                let waited = f64::from(round - sent);
                window.answered(sent_under, Some(waited / (waited + 1.0)), now);
            }
            window.size(now)
        };
        (0..rounds).map(run_round).collect()
    }

    #[test]
    fn it_settles_where_the_cluster_is_full_and_its_queue_is_short() {
        for slots in [8, 50, 128, 512, 3000] {
            let sizes = sizes(SendWindow::new(None), slots, 200);
            assert!(sizes[8..].iter().all(|&size| size >= slots), "{slots}: {sizes:?}");
            assert!(sizes[150..].iter().all(|&size| size <= 3 * slots), "{slots}: {sizes:?}");
        }
        assert_eq!(sizes(SendWindow::new(None), 100_000, 40)[39].div_ceil(8) * 8, MAX_WINDOW as usize);
        assert_eq!(sizes(SendWindow::new(Some(40)), 8, 20), [40; 20]);
    }

    #[test]
    fn a_refusal_holds_it_at_what_was_accepted_until_the_time_that_the_server_named() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut window = SendWindow::new(Some(5));
        window.refused(3, second, start);
        window.answered(5, None, start);
        assert_eq!(window.size(start), 3);
        window.refused(0, 2 * second, start);
        assert_eq!((window.size(start + second), window.size(start + 2 * second)), (0, 1));
        (0..9).for_each(|_| window.answered(1, None, start + 2 * second));
        assert_eq!(window.size(start + 2 * second), 5);
    }
}
