//! The engine thread's side of an encoder's open calls: what each wants, and where its answer goes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use baton_engine::TileEmbeddings;
use baton_protocol::Outcome;
use baton_sched::{JobSpec, WorkerCore, WorkerJobId};
use tokio::sync::oneshot;

pub struct EncodeCall {
    /// Its job has one item of media.
    pub spec: Arc<JobSpec>,
    pub tiles: Vec<usize>,
    pub received: Duration,
    pub reply: oneshot::Sender<Result<Vec<Arc<TileEmbeddings>>, Outcome>>,
}

/// It stays empty on a worker that is no encoder.
#[derive(Default)]
pub struct EncoderDesk(BTreeMap<WorkerJobId, EncodeCall>);

impl EncoderDesk {
    pub fn take(&mut self, call: EncodeCall, core: &mut WorkerCore) {
        match core.take_encoding(call.spec.clone(), call.received) {
            Ok(id) => _ = self.0.insert(id, call),
            Err(outcome) => _ = call.reply.send(Err(outcome)),
        }
    }

    /// Gives the tiles that a job is to make, if it is a call.
    pub fn tiles(&self, id: WorkerJobId) -> Option<&[usize]> {
        Some(&self.0.get(&id)?.tiles)
    }

    /// Answers the calls whose tiles are all `made`, and ends those whose callers have gone. Returns whether any ended.
    pub fn settle(
        &mut self,
        made: impl Fn(WorkerJobId) -> Option<Vec<Arc<TileEmbeddings>>>,
        core: &mut WorkerCore,
    ) -> bool {
        let over = self.0.iter().filter_map(|(&id, call)| {
            let answer = if call.reply.is_closed() { Err(Outcome::Cancelled) } else { Ok(made(id)?) };
            Some((id, answer))
        });
        let before = self.0.len();
        for (id, answer) in Vec::from_iter(over) {
            core.end(id, answer.as_ref().err().cloned().unwrap_or(Outcome::Done));
            self.answer(id, answer);
        }
        self.0.len() < before
    }

    /// Does nothing unless the job is a call that is still open.
    pub fn answer(&mut self, id: WorkerJobId, answer: Result<Vec<Arc<TileEmbeddings>>, Outcome>) {
        if let Some(call) = self.0.remove(&id) {
            _ = call.reply.send(answer);
        }
    }
}
