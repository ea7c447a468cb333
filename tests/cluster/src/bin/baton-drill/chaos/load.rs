//! The clients that keep both routers busy, and check every answer.

use std::cell::{Cell, RefCell};

use baton_tests::{Router, until};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::changes::ChangeHistory;
use super::references::{AnswerKind, References};

pub const CLIENTS: usize = 8;

pub struct DrillLoad<'a> {
    routers: [&'a Router; 2],
    references: References,
    history: &'a ChangeHistory,
    answers: RefCell<Vec<AnswerKind>>,
    is_over: Cell<bool>,
    /// Changes of weights count here too.
    faults: Cell<usize>,
    /// For each client, how many faults there had been when it sent its request or last got a token.
    progress: [Cell<usize>; CLIENTS],
}

impl<'a> DrillLoad<'a> {
    pub fn new(routers: [&'a Router; 2], references: References, history: &'a ChangeHistory) -> Self {
        let (answers, is_over, faults, progress) = Default::default();
        Self { routers, references, history, answers, is_over, faults, progress }
    }

    /// A router gives a request up at its third lost worker with no token in between, since it may be what kills them. So
    /// a fault waits while a request has met two.
    pub async fn bear(&self, fault: impl Future<Output = ()>) {
        let has_met_two = |progress: &Cell<usize>| self.faults.get() - progress.get() >= 2;
        until("every request to get a token", async || !self.progress.iter().any(has_met_two)).await;
        fault.await;
        self.faults.set(self.faults.get() + 1);
    }

    pub async fn client(&self, number: usize, seed: u64) {
        let (router, progress) = (self.routers[number % self.routers.len()], &self.progress[number]);
        let (asks, mut random) = (&self.references.asks, StdRng::seed_from_u64(seed * CLIENTS as u64 + number as u64));
        while !self.is_over.get() {
            let index = random.random_range(0..asks.len());
            // A few salts, so that some prompts are cached and most are not.
            let (ask, mark) = (asks[index].clone().salted(&random.random_range(0..4).to_string()), self.history.now());
            progress.set(self.faults.get());
            let mut stream = router.open(&ask).await;
            while stream.advance().await.unwrap() {
                if stream.so_far.token_count() > 0 {
                    progress.set(self.faults.get());
                }
            }
            let kind = self.references.check(index, &stream.so_far, &self.history.since(mark)).await;
            self.answers.borrow_mut().push(kind);
        }
    }

    pub fn stop(&self) {
        self.is_over.set(true);
    }

    pub fn tally(&self) -> String {
        use AnswerKind::{Aborted, Crossed, Whole};
        let answers = self.answers.borrow();
        let [first, second, crossed, aborted] =
            [Whole(0), Whole(1), Crossed, Aborted].map(|kind| answers.iter().filter(|&&other| other == kind).count());
        format!("{first} and {second} answers of each version, {crossed} across both, {aborted} aborted")
    }
}
