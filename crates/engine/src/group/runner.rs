//! Carries out the leader's commands on a rank's engine.

use std::collections::HashMap;

use baton_model::{Result, Shard};
use baton_protocol::{AdapterId, RowOutput, Step};

use super::delta::Unpacker;
use super::lost;
use super::protocol::{LeaderCommand, RankReply};
use crate::Engine;

/// Every rank submits and completes steps in the same order, which only the leader's commands decide.
pub struct RankRunner<'a> {
    engine: Box<dyn Engine>,
    shard: Shard,
    /// This engine's id for each of the leader's adapter ids.
    adapters: HashMap<AdapterId, AdapterId>,
    unpacker: Unpacker,
    /// How many steps have been answered, and how many more are on the device.
    answered: u64,
    in_flight: usize,
    reply: &'a dyn Fn(&RankReply) -> Result<()>,
}

impl<'a> RankRunner<'a> {
    pub fn new(engine: Box<dyn Engine>, shard: Shard, reply: &'a dyn Fn(&RankReply) -> Result<()>) -> Self {
        Self {
            engine,
            shard,
            adapters: HashMap::new(),
            unpacker: Unpacker::default(),
            answered: 0,
            in_flight: 0,
            reply,
        }
    }

    pub fn handle(&mut self, command: LeaderCommand) -> Result<()> {
        match command {
            LeaderCommand::Step(packed) => {
                let step = self.unpacker.unpack(packed);
                self.submit(step)
            }
            LeaderCommand::Complete(steps) => self.complete(steps.saturating_sub(self.answered) as usize),
            LeaderCommand::Encode(slice) => {
                let embeddings = self.engine.encode(slice)?;
                (self.reply)(&RankReply::Encoded(if self.shard.rank == 0 { embeddings } else { None }))
            }
            LeaderCommand::LoadAdapter(id, folder) => {
                let loaded = self.engine.load_adapter(&folder).inspect(|info| _ = self.adapters.insert(id, info.id));
                (self.reply)(&RankReply::Adapter(loaded.map(|info| info.digest).map_err(|error| error.to_string())))
            }
            LeaderCommand::UnloadAdapter(id) => {
                if let Some(own) = self.adapters.remove(&id) {
                    self.engine.unload_adapter(own);
                }
                Ok(())
            }
            LeaderCommand::Commit(fingerprint) => {
                // The other ranks change too, so even a refusal must end the group.
                self.engine.commit_weights(&fingerprint)?;
                (self.reply)(&RankReply::Committed)
            }
            LeaderCommand::Release(parts) => self.change_memory(|engine| engine.release_memory(parts)),
            LeaderCommand::Resume(parts) => self.change_memory(|engine| engine.resume_memory(parts)),
            LeaderCommand::Roster(..)
            | LeaderCommand::Prepare(_)
            | LeaderCommand::Refused(_)
            | LeaderCommand::Transfer(_)
            | LeaderCommand::Lockstep(_)
            | LeaderCommand::Stop
            | LeaderCommand::Failed(_) => Err(lost("the leader", "it spoke out of turn")),
        }
    }

    fn change_memory(&mut self, change: impl FnOnce(&mut dyn Engine) -> Result<()>) -> Result<()> {
        let failure = change(self.engine.as_mut()).err().map(|error| error.to_string());
        (self.reply)(&RankReply::Memory(self.engine.released(), failure))
    }

    fn submit(&mut self, mut step: Step) -> Result<()> {
        for id in step.chunks.iter_mut().filter_map(|chunk| chunk.adapter.as_mut()) {
            *id = *self.adapters.get(id).ok_or_else(|| lost("the leader", "it named an unknown adapter"))?;
        }
        let depth = self.engine.info().depth;
        self.complete((self.in_flight + 1).saturating_sub(depth))?;
        match self.engine.submit(step) {
            Ok(()) => self.in_flight += 1,
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => {
                // Answers go in the order of their steps.
                self.complete(self.in_flight)?;
                return self.answer(Err(error.to_string()));
            }
        }
        // A device that takes one step at a time gains nothing by waiting for the leader's word.
        if depth == 1 { self.complete(1) } else { Ok(()) }
    }

    /// Waits for this many of the oldest steps, and answers them.
    fn complete(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let outputs = self.engine.complete()?;
            self.in_flight -= 1;
            let gives_outputs = self.shard.is_last_stage() && self.shard.rank == 0;
            self.answer(Ok(if gives_outputs { outputs } else { Vec::new() }))?;
        }
        Ok(())
    }

    fn answer(&mut self, outcome: std::result::Result<Vec<Vec<RowOutput>>, String>) -> Result<()> {
        self.answered += 1;
        (self.reply)(&RankReply::Stepped(outcome))
    }
}
