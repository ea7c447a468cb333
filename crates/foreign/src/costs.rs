//! Learns what an engine's steps cost, from the times at which its tokens arrive.
//!
//! Such times are noisy, and noise would outweigh cache hits in placement. So the engines of one kind and model share
//! one estimate, and an engine gets its own only if it is clearly faster or slower than the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::StepCost;
use parking_lot::Mutex;

/// An engine that differs from the others by less than this factor counts as equal to them.
const TOLERANCE: f64 = 2.0;
/// How far one measurement moves an average.
const SMOOTHING: f64 = 0.05;
/// One gap between tokens is measured this often.
const GAP_INTERVAL: Duration = Duration::from_millis(50);
/// An engine that is never without a prompt is measured over stretches of this length.
const LONGEST_STRETCH: Duration = Duration::from_secs(2);
/// Prompts are far rarer than steps, so each measurement of them counts this many times.
const PROMPT_WEIGHT: usize = 4;

#[derive(Clone)]
pub struct SharedCost(Arc<Mutex<StepCost>>);

impl Default for SharedCost {
    fn default() -> Self {
        // A term that starts at zero would stay there.
        Self(Arc::new(Mutex::new(StepCost { attention: 1e-9, ..StepCost::default() })))
    }
}

pub struct CostLearner {
    shared: SharedCost,
    /// The logarithm of this engine's times over the shared prediction.
    slowness: f64,
    /// The prompts that the engine is computing. Since they share steps, they are timed together.
    prompts: u32,
    stretch_start: Instant,
    /// The work that the stretch has finished. It is `None` if a prompt was given up, of which some part was computed.
    stretch_work: Option<(f64, f64)>,
    last_prompt_end: Instant,
    last_gap: Instant,
    handoff_token: Option<f64>,
}

impl CostLearner {
    pub fn new(shared: SharedCost, now: Instant) -> Self {
        Self {
            shared,
            slowness: 0.0,
            prompts: 0,
            stretch_start: now,
            stretch_work: None,
            last_prompt_end: now,
            last_gap: now,
            handoff_token: None,
        }
    }

    pub fn cost(&self) -> StepCost {
        let (StepCost { step, token, attention }, factor) = (*self.shared.0.lock(), self.factor());
        StepCost { step: step * factor, token: token * factor, attention: attention * factor }
    }

    /// The seconds that a handoff to this engine adds for each token.
    pub fn handoff_token(&self) -> Option<f64> {
        self.handoff_token
    }

    pub fn prompt_began(&mut self, now: Instant) {
        if self.prompts == 0 {
            (self.stretch_start, self.stretch_work) = (now, Some((0.0, 0.0)));
        }
        self.prompts += 1;
    }

    /// `computed` is the prompt's first uncached position and its length from there, unless it was given up.
    pub fn prompt_ended(&mut self, computed: Option<(usize, usize)>, now: Instant) {
        self.prompts -= 1;
        self.last_prompt_end = now;
        let work = computed.map(|chunk| StepCost::work([chunk]));
        self.stretch_work = self.stretch_work.zip(work).map(|(sum, work)| (sum.0 + work.0, sum.1 + work.1));
        let time = now - self.stretch_start;
        if self.prompts == 0 || time >= LONGEST_STRETCH {
            if let Some(work) = self.stretch_work {
                (0..PROMPT_WEIGHT).for_each(|_| self.observe(work, time));
            }
            (self.stretch_start, self.stretch_work) = (now, Some((0.0, 0.0)));
        }
    }

    /// Takes the gap between two tokens of one stream. `batch` gives the sequences of a step and their tokens.
    pub fn token_gap(&mut self, previous: Instant, now: Instant, batch: impl FnOnce() -> (f64, f64)) {
        let is_pure = self.prompts == 0 && self.last_prompt_end <= previous && previous < now;
        if is_pure && now >= self.last_gap + GAP_INTERVAL {
            self.last_gap = now;
            self.observe(batch(), now - previous);
        }
    }

    pub fn handed_off(&mut self, tokens: u32, time: Duration) {
        let each = (time.as_secs_f64() - self.cost().step).max(0.0) / f64::from(tokens.max(1));
        self.handoff_token = Some(self.handoff_token.map_or(each, |mean| mean + SMOOTHING * (each - mean)));
    }

    fn factor(&self) -> f64 {
        if self.slowness.abs() > TOLERANCE.ln() { self.slowness.exp() } else { 1.0 }
    }

    fn observe(&mut self, work: (f64, f64), time: Duration) {
        let mut shared = self.shared.0.lock();
        let predicted = shared.predict(work);
        // Tokens that were held up arrive in a burst, so no single time is taken at its word.
        let bounded = |seconds: f64, around: f64| seconds.clamp(around / 3.0, around * 3.0);
        let seconds = bounded(time.as_secs_f64(), predicted * self.slowness.exp());
        self.slowness += SMOOTHING * ((seconds / predicted).ln() - self.slowness);
        shared.observe(work, bounded(time.as_secs_f64() / self.factor(), predicted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_engines_share_an_estimate_and_a_slow_one_gets_its_own() {
        let (shared, mut now) = (SharedCost::default(), Instant::now());
        let mut learners = [1.0, 1.1, 0.9, 1.0, 5.0].map(|pace| (CostLearner::new(shared.clone(), now), pace));
        for _ in 0..100 {
            for (learner, pace) in &mut learners {
                learner.prompt_began(now);
                now += Duration::from_secs_f64(*pace);
                learner.prompt_ended(Some((0, 500)), now);
                let previous = now;
                now += Duration::from_secs_f64(0.06 * *pace);
                learner.token_gap(previous, now, || (1.0, 500.0));
            }
        }
        assert_eq!(learners[1].0.cost(), learners[2].0.cost());
        for (learner, pace) in &learners {
            let (prompt, step) =
                (learner.cost().predict(StepCost::work([(0, 500)])), learner.cost().decode_step(1, 500));
            assert!(
                [prompt / pace, step / 0.06 / pace].iter().all(|ratio| (0.5..2.0).contains(ratio)),
                "{prompt} {step}"
            );
        }
    }
}
