//! Defines what each family's video processor must say.

use serde::{Deserialize, Serialize};

/// The most frames that are taken from one video.
pub const MAX_FRAMES: usize = 768;

/// How many frames a video has, and how fast they follow each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VideoTimeline {
    pub frames: usize,
    /// Frames per second.
    pub rate: f64,
    pub seconds: f64,
}

impl VideoTimeline {
    /// `rate` is so many frames in so many seconds. It stays a fraction, so that whole durations come out whole.
    pub fn new(frames: usize, rate: [f64; 2]) -> Self {
        Self { frames, rate: rate[0] / rate[1], seconds: frames as f64 * rate[1] / rate[0] }
    }

    pub(super) fn second_of(self, frame: usize) -> f64 {
        frame as f64 / self.rate
    }
}

/// What a request asks for in place of the model's own settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameSampling {
    pub fps: Option<f64>,
    pub max_frames: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PromptPiece {
    Text(String),
    Token(u32),
}

/// The sizes that a frame is scaled to, one after the other, and the grid of tokens that it then has.
pub type Scalings = (Vec<(u32, u32)>, Option<(u32, u32)>);

/// `picked` always has the numbers of the frames that the model sees.
pub trait VideoLayout {
    fn markers(&self) -> Vec<Vec<PromptPiece>>;

    fn placeholder(&self) -> u32;

    /// Picks one frame at least.
    fn sample(&self, timeline: VideoTimeline, sampling: FrameSampling) -> Vec<usize>;

    fn scalings(&self, size: (u32, u32), frames: usize) -> Scalings;

    fn describe(&self, timeline: VideoTimeline, picked: &[usize]) -> Vec<PromptPiece>;

    /// Returns a tile's position in time, unless each tile is placed as an image of its own.
    fn time(&self, _timeline: VideoTimeline, _frames: usize, _tile: usize) -> Option<u32> {
        None
    }
}

/// Spreads numbers evenly from `first` to `last`. The operations are in NumPy's order, so that they round alike.
pub fn spread(first: usize, last: usize, count: usize) -> impl Iterator<Item = f64> {
    let step = (last - first) as f64 / (count.max(2) - 1) as f64;
    (0..count).map(
        move |index| if index > 0 && index + 1 == count { last as f64 } else { index as f64 * step + first as f64 },
    )
}
