//! A worker's weights and its pause, from the worker to a router.

use baton_protocol::{Pause, PauseMode, ServedWeights};

use crate::internal as proto;

impl From<ServedWeights> for proto::Weights {
    fn from(ServedWeights { digest, label, epoch, continues }: ServedWeights) -> Self {
        Self { digest, label, epoch, continues }
    }
}

impl From<proto::Weights> for ServedWeights {
    fn from(proto::Weights { digest, label, epoch, continues }: proto::Weights) -> Self {
        Self { digest, label, epoch, continues }
    }
}

impl From<PauseMode> for proto::PauseMode {
    fn from(mode: PauseMode) -> Self {
        match mode {
            PauseMode::Abort => Self::Abort,
            PauseMode::Wait => Self::Wait,
            PauseMode::Retract => Self::Retract,
            PauseMode::Keep => Self::Keep,
        }
    }
}

impl From<proto::PauseMode> for PauseMode {
    fn from(mode: proto::PauseMode) -> Self {
        match mode {
            proto::PauseMode::Abort => Self::Abort,
            proto::PauseMode::Wait => Self::Wait,
            proto::PauseMode::Retract => Self::Retract,
            proto::PauseMode::Keep => Self::Keep,
        }
    }
}

impl From<Pause> for proto::Pause {
    fn from(Pause { mode, is_quiet }: Pause) -> Self {
        Self { mode: proto::PauseMode::from(mode).into(), is_quiet }
    }
}

impl From<proto::Pause> for Pause {
    fn from(pause: proto::Pause) -> Self {
        Self { mode: pause.mode().into(), is_quiet: pause.is_quiet }
    }
}
