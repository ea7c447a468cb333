//! The vision encoder's share of the engine thread.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Driver;

impl Driver {
    /// Gives the encoder its turn after a step, which took `step` if there was one. Returns whether anything moved.
    ///
    /// It gets as long as prompts do beside streams, or half as long as the step if that is more. A slice that takes
    /// longer is made up for in the next turns, unless no step is waiting.
    pub(super) fn encode_images(&mut self, step: Option<Duration>) -> Result<bool> {
        let parts = &mut self.parts;
        let Some(images) = &mut parts.images else { return Ok(false) };
        let share = parts.pacing.mixed_prefill.max(step.unwrap_or_default() / 2).max(Duration::from_millis(1));
        let debt = step.map_or(Duration::ZERO, |_| self.encoder_debt);
        let (start, chunk_tokens) = (Instant::now(), parts.engine.info().max_prefill_tokens);
        let (mut moved, mut may_begin) = (images.follow(&mut parts.scheduler, chunk_tokens), debt < share);
        while may_begin && images.encode(parts.engine.as_mut(), &mut parts.scheduler)? {
            images.follow(&mut parts.scheduler, chunk_tokens);
            (moved, may_begin) = (true, debt + start.elapsed() < share);
        }
        self.encoder_debt = (debt + start.elapsed()).saturating_sub(share);
        self.act(None);
        Ok(moved)
    }
}
