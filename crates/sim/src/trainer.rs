//! A trainer that pauses the workers, and changes their weights in place or has them release their pages.
//!
//! As in a real cluster, it only says what it wants, and each worker brings itself to that when it hears of it.

use std::collections::VecDeque;
use std::time::Duration;

use baton_protocol::{PauseMode, ServedWeights};

use crate::config::{PausePurpose, TrainerRound};
use crate::model;

/// How often the trainer looks whether the workers have obeyed.
pub const TRAINER_POLL: Duration = Duration::from_millis(5);

/// What every worker should bring itself to.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainerWish {
    pub pause: Option<PauseMode>,
    /// Workers of another release keep their own.
    pub weights: ServedWeights,
    pub releases_pages: bool,
}

enum RoundPhase {
    Pausing(TrainerRound),
    Working(TrainerRound),
    RestingUntil(Duration),
}

pub struct SimTrainer {
    wish: TrainerWish,
    due: VecDeque<TrainerRound>,
    phase: Option<RoundPhase>,
    /// The numbers of the old and the new weights of each update through which streams were to go on.
    continued: Vec<(u8, u8)>,
}

impl SimTrainer {
    pub fn new() -> Self {
        let wish = TrainerWish { pause: None, weights: model::weights(0), releases_pages: false };
        Self { wish, due: VecDeque::new(), phase: None, continued: Vec::new() }
    }

    pub fn wish(&self) -> &TrainerWish {
        &self.wish
    }

    pub fn continued(&self) -> &[(u8, u8)] {
        &self.continued
    }

    pub fn is_busy(&self) -> bool {
        self.phase.is_some() || !self.due.is_empty()
    }

    pub fn add(&mut self, round: TrainerRound) {
        self.due.push_back(round);
    }

    /// Takes its next step, now that every worker has obeyed its wish. Returns whether it has a new one.
    pub fn advance(&mut self, now: Duration) -> bool {
        let before = self.wish.clone();
        self.phase = match self.phase.take() {
            None => self.due.pop_front().map(|round| {
                self.wish.pause = Some(round.mode);
                RoundPhase::Pausing(round)
            }),
            Some(RoundPhase::Pausing(round)) => {
                match round.purpose {
                    PausePurpose::Nothing => {}
                    PausePurpose::Update => self.update(round.mode),
                    PausePurpose::ReleasePages => self.wish.releases_pages = true,
                    PausePurpose::SwitchTo(mode) => self.wish.pause = Some(mode),
                }
                Some(RoundPhase::Working(round))
            }
            Some(RoundPhase::Working(round)) => Some(RoundPhase::RestingUntil(now + round.rest)),
            Some(RoundPhase::RestingUntil(time)) if now < time => Some(RoundPhase::RestingUntil(time)),
            Some(RoundPhase::RestingUntil(_)) => {
                (self.wish.pause, self.wish.releases_pages) = (None, false);
                None
            }
        };
        self.wish != before
    }

    fn update(&mut self, mode: PauseMode) {
        let old = model::weights_number(&self.wish.weights);
        let ServedWeights { digest, mut continues, .. } =
            std::mem::replace(&mut self.wish.weights, model::weights(old + 1));
        if matches!(mode, PauseMode::Retract | PauseMode::Keep) {
            continues.push(digest);
            self.wish.weights.continues = continues;
            self.continued.push((old, old + 1));
        }
    }
}
