//! Computes Whisper's log-mel spectrogram, with the same bits on every machine.
//!
//! FFT libraries choose their algorithm by the processor, and take their sines from the system. A frame is short, so a
//! plain sum over a table does instead, at about a hundredth of the work that the encoder then has.

use std::f64::consts::TAU;
use std::ops::Range;

pub const SAMPLE_RATE: u32 = 16_000;
/// A frame looks at this many samples, and the next one begins `HOP` samples later.
pub const WINDOW: usize = 400;
pub const HOP: usize = 160;
const BINS: usize = WINDOW / 2 + 1;
/// No level stays more than this many powers of ten below the clip's highest.
const DECADES: f32 = 8.0;

pub struct MelFilters {
    /// For each sample of a frame, this has every bin's cosine and sine, under a Hann window.
    waves: Vec<[f32; 2 * BINS]>,
    /// Each band has a weight for every bin.
    bands: Vec<[f32; BINS]>,
}

impl MelFilters {
    pub fn new(bands: usize) -> Self {
        let turns: Vec<_> = (0..WINDOW).map(|step| libm::sincos(TAU * step as f64 / WINDOW as f64)).collect();
        let wave = |sample: usize| {
            std::array::from_fn(|column| {
                let (sin, cos) = turns[column / 2 * sample % WINDOW];
                ((0.5 - 0.5 * turns[sample].1) * [cos, sin][column % 2]) as f32
            })
        };
        let band = |band: usize| {
            let [low, peak, high] = [0, 1, 2].map(|edge| hertz((band + edge) as f64 / (bands + 1) as f64));
            std::array::from_fn(|bin| {
                let at = bin as f64 * f64::from(SAMPLE_RATE) / WINDOW as f64;
                let height = ((at - low) / (peak - low)).min((high - at) / (high - peak)).max(0.0);
                (height * 2.0 / (high - low)) as f32
            })
        };
        Self { waves: (0..WINDOW).map(wave).collect(), bands: (0..bands).map(band).collect() }
    }

    /// Returns the logarithm of each band's power, frame after frame. The clip must be longer than a window.
    pub fn levels(&self, clip: &[f32], frames: Range<usize>) -> Vec<f32> {
        let mut levels = Vec::with_capacity(frames.len() * self.bands.len());
        for frame in frames {
            let mut sums = [0.0; 2 * BINS];
            for (offset, wave) in self.waves.iter().enumerate() {
                // A frame is centred on its time, and the clip is mirrored at both ends.
                let at = (frame * HOP + offset).abs_diff(WINDOW / 2);
                let sample = clip[at.min(2 * (clip.len() - 1) - at)];
                sums.iter_mut().zip(wave).for_each(|(sum, factor)| *sum += sample * factor);
            }
            let powers: [f32; BINS] =
                std::array::from_fn(|bin| sums[2 * bin] * sums[2 * bin] + sums[2 * bin + 1] * sums[2 * bin + 1]);
            levels.extend(self.bands.iter().map(|weights| {
                let power: f32 = weights.iter().zip(&powers).map(|(weight, power)| weight * power).sum();
                libm::log10f(power.max(1e-10))
            }));
        }
        levels
    }
}

/// Brings a level to the scale that an encoder was trained on.
pub fn normalized(level: f32, highest: f32) -> f32 {
    (level.max(highest - DECADES) + 4.0) / 4.0
}

/// Returns the frequency at some share of Slaney's mel scale, which is linear up to 1 kHz and ends at 8 kHz here.
fn hertz(share: f64) -> f64 {
    let mels_per_log = 27.0 / libm::log(6.4);
    let mels = share * (15.0 + libm::log(8.0) * mels_per_log);
    if mels < 15.0 { mels * 200.0 / 3.0 } else { 1000.0 * libm::exp((mels - 15.0) / mels_per_log) }
}
