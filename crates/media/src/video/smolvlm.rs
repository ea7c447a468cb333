//! SmolVLM2 sees each frame as an image of one tile, and is told in words how many there are and when each comes.

use super::layout::{FrameSampling, MAX_FRAMES, PromptPiece, Scalings, VideoLayout, VideoTimeline, spread};
use crate::layouts::idefics::{BORDER, fit_longest};
use crate::settings::ConfigFile;
use crate::{Processor, Result};

/// A long video's first and last second are left out.
const SKIPPED_SECONDS: f64 = 1.0;

struct NarratedFrames {
    fps: f64,
    max_frames: usize,
    /// A frame's long side is first scaled to this.
    longest: u32,
    tile: u32,
    image_token: u32,
}

pub fn read(model: &ConfigFile, videos: &ConfigFile, images: &Processor) -> Result<Box<dyn VideoLayout>> {
    let tile = model.side("vision_config.image_size", Some(224))?;
    if videos.edge("max_image_size", "longest_edge")? != tile {
        return Err(videos.refuse("max_image_size"));
    }
    let size = if videos.value("size").is_null() { "video_sampling.video_size" } else { "size" };
    Ok(Box::new(NarratedFrames {
        fps: videos.get("video_sampling.fps", videos.get("fps", None).ok())?,
        max_frames: videos.get("video_sampling.max_frames", videos.get("num_frames", None).ok())?,
        longest: videos.edge(size, "longest_edge")?,
        tile,
        image_token: images.image_token(),
    }))
}

impl VideoLayout for NarratedFrames {
    fn markers(&self) -> Vec<Vec<PromptPiece>> {
        vec![vec![PromptPiece::Text("<video>".into())]]
    }

    fn placeholder(&self) -> u32 {
        self.image_token
    }

    fn sample(&self, VideoTimeline { frames, rate, seconds }: VideoTimeline, sampling: FrameSampling) -> Vec<usize> {
        let (fps, most) = (sampling.fps.unwrap_or(self.fps), sampling.max_frames.unwrap_or(self.max_frames));
        let count = ((fps * seconds).round_ties_even() as usize).min(most).clamp(1, MAX_FRAMES);
        let skipped = SKIPPED_SECONDS * rate;
        let inner = (skipped as usize, ((frames as f64 - skipped) as usize).min(frames - 1));
        let is_long = seconds - 2.0 * SKIPPED_SECONDS > most as f64 * fps;
        let (first, last) = if is_long && inner.0 < inner.1 { inner } else { (0, frames - 1) };
        spread(first, last, count).map(|frame| frame as usize).collect()
    }

    fn scalings(&self, size: (u32, u32), _: usize) -> Scalings {
        (vec![fit_longest(size, self.longest), (self.tile, self.tile)], None)
    }

    fn describe(&self, timeline: VideoTimeline, picked: &[usize]) -> Vec<PromptPiece> {
        let (count, total) = (in_words(picked.len()), timeline.seconds as u64);
        let length = format!("{}:{:02}:{:02}", total / 3600, total / 60 % 60, total % 60);
        let mut text =
            format!("You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n");
        let mut pieces = Vec::new();
        for &frame in picked {
            let second = timeline.second_of(frame) as u64;
            text += &format!("\nFrame from {:02}:{:02}:{BORDER}<global-img>", second / 60, second % 60);
            let before = std::mem::replace(&mut text, BORDER.into());
            pieces.extend([PromptPiece::Text(before), PromptPiece::Token(self.image_token)]);
        }
        pieces.push(PromptPiece::Text(text + "\n\n"));
        pieces
    }
}

/// Spells a number below a thousand in British English.
fn in_words(number: usize) -> String {
    const SMALL: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen \
                         sixteen seventeen eighteen nineteen";
    const TENS: &str = "twenty thirty forty fifty sixty seventy eighty ninety";
    let word = |words: &str, index: usize| words.split(' ').nth(index).unwrap_or_default().to_owned();
    match (number / 100, number % 100) {
        (0, 0..20) => word(SMALL, number),
        (0, _) if number.is_multiple_of(10) => word(TENS, number / 10 - 2),
        (0, _) => format!("{}-{}", word(TENS, number / 10 - 2), word(SMALL, number % 10)),
        (hundreds, 0) => format!("{} hundred", in_words(hundreds)),
        (hundreds, rest) => format!("{} hundred and {}", in_words(hundreds), in_words(rest)),
    }
}
