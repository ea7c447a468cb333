//! Carrying out what the scheduler asks for.

use std::time::Duration;

use baton_engine::RowOutput;
use baton_sched::{Action, JobId, Outcome, Source, Tally};
use baton_wire::internal::event;

use super::Driver;
use super::leg::ended;

impl Driver {
    /// `draws` has the readings of the step just recorded, for each chunk.
    pub(super) fn act(&mut self, mut draws: Option<&mut [Vec<RowOutput>]>) {
        while let Some(action) = self.parts.scheduler.next_action() {
            if let (Action::Receive { pages, .. }, Some(device)) = (&action, self.parts.engine.device_pool()) {
                device.forget(pages);
            }
            let transfers = &mut self.parts.transfers;
            match action {
                Action::Receive { transfer, pages, source: Source::Storage { names }, .. } => {
                    let tokens = pages.len() * self.parts.engine.info().layout.page_tokens;
                    let compute = Duration::from_secs_f64(self.parts.cost.predict((tokens as f64, 0.0)));
                    transfers.load(transfer, names.into_iter().zip(pages).collect(), compute);
                }
                Action::Receive { transfer, job, pages, source } => {
                    // Fresh memory is slow to write, and the wait for the sender is free.
                    let (arena, fresh) = (self.parts.engine.arena(), pages.clone());
                    tokio::task::spawn_blocking(move || arena.populate(&fresh));
                    let peer = self.legs.get(&job).and_then(|leg| leg.request.source.clone());
                    transfers.accept(transfer, job, pages, &source, peer);
                }
                Action::Send { transfer, pages } => transfers.send(transfer, pages),
                Action::Commit { transfer } => transfers.commit(transfer),
                Action::Cancel { transfer, reason } => transfers.cancel(transfer, reason),
                Action::Save { transfer, pages } => transfers.save(transfer, pages),
                Action::Touch { transfer, names } => transfers.touch(transfer, names),
                Action::Prefilled { job, report } => {
                    if let Some(leg) = self.legs.get_mut(&job) {
                        self.sessions.tell(leg.address, event::Kind::Prefilled(Box::new(leg.prefilled(report))));
                    }
                }
                Action::Token { job, choice, finish, chunk, draw, .. } => {
                    let reading = draws.as_mut().map(|draws| std::mem::take(&mut draws[chunk][draw]));
                    let (Some(leg), Some(reading)) = (self.legs.get_mut(&job), reading) else { continue };
                    self.sessions.tell(leg.address, event::Kind::Token(leg.accept(choice, reading, finish)));
                }
                Action::Ended { job, outcome, tally } => self.ended(job, &outcome, tally),
            }
        }
    }

    pub(super) fn ended(&mut self, job: JobId, outcome: &Outcome, tally: Tally) {
        let Some(leg) = self.legs.remove(&job) else { return };
        self.parts.images.iter_mut().for_each(|images| images.remove(job));
        self.sessions.tell(leg.address, event::Kind::Ended(ended(outcome, tally)));
        leg.close(outcome);
    }
}
