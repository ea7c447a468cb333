//! Turns a file with sound into the samples that a model hears, within a child.

use baton_text::Result;

use super::ffmpeg::{Announce, FfmpegInput, cut_short, refusal};
use super::task::DecodedFile;

/// A program that streams a WAV file does not know its length, and writes 0 or a length from here on.
const UNKNOWN_WAV_BYTES: u32 = 0x7fff_0000;

pub fn decode(file: &[u8], rate: u32, most_samples: usize, announce: Announce) -> Result<DecodedFile> {
    if is_cut_wav(file) {
        return Err(cut_short());
    }
    // With `rematrix_maxval`, one channel is the mean of two. It would otherwise be louder.
    let output = format!("-map 0:a:0 -rematrix_maxval 1 -ac 1 -ar {rate} -f f32le pipe:1");
    let samples =
        FfmpegInput::new(file, announce)?.start("ffmpeg -nostdin", &output)?.finish(most_samples * size_of::<f32>())?;
    let too_long = || refusal(format_args!("it is longer than {} seconds", most_samples / rate as usize));
    let samples = samples.ok_or_else(too_long)?;
    if samples.as_chunks().0.iter().any(|sample| !f32::from_le_bytes(*sample).is_finite()) {
        return Err(refusal("some of its samples are not numbers"));
    }
    Ok(DecodedFile(samples.into()))
}

/// FFmpeg takes such a file for a shorter one. The length that a file states does not count its first eight bytes, but
/// some programs count them.
fn is_cut_wav(file: &[u8]) -> bool {
    let stated = file.strip_prefix(b"RIFF").and_then(|rest| rest.first_chunk()).map(|bytes| u32::from_le_bytes(*bytes));
    stated.is_some_and(|stated| stated < UNKNOWN_WAV_BYTES && stated as usize > file.len())
}
