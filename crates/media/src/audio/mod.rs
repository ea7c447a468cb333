//! Turns a clip of sound into tiles of its spectrogram, as Qwen3-ASR reads it.

mod layout;
mod spectrogram;

pub use layout::AudioLayout;
