//! Qwen sees two frames in each tile. The second generation tells a tile's time by its position, and the third in words.

use serde_json::json;

use super::layout::{FrameSampling, MAX_FRAMES, PromptPiece, Scalings, VideoLayout, VideoTimeline, spread};
use crate::layouts::qwen::fit_area;
use crate::settings::ConfigFile;
use crate::{Processor, Result};

#[derive(Clone, Copy)]
enum QwenGeneration {
    /// Without a number of positions for each second, each tile takes one. The bounds on pixels are for each frame.
    Second { positions_per_second: Option<f32> },
    /// These tokens surround each tile. The bounds on pixels are for all frames together.
    Third { borders: [u32; 2] },
}

struct PairedFrames {
    generation: QwenGeneration,
    video_token: u32,
    fps: f64,
    min_frames: usize,
    max_frames: usize,
    /// A tile has this many frames.
    paired: usize,
    /// The side of a token, in pixels.
    token: u32,
    pixels: [f64; 2],
    /// This further bound on tokens is for the whole video in the second generation, and for a tile in the third.
    cap: Option<f64>,
    /// The encoder has no room for a frame with more pixels.
    largest_frame: f64,
}

pub fn read_second(model: &ConfigFile, videos: &ConfigFile, images: &Processor) -> Result<Box<dyn VideoLayout>> {
    let is_timed = model.value("model_type") == "qwen2_5_vl";
    let positions_per_second = is_timed.then(|| model.get("vision_config.tokens_per_second", Some(4.0))).transpose()?;
    let video_token = model.get("video_token_id", None)?;
    read(QwenGeneration::Second { positions_per_second }, video_token, videos, images)
}

pub fn read_third(model: &ConfigFile, videos: &ConfigFile, images: &Processor) -> Result<Box<dyn VideoLayout>> {
    let borders = [model.get("vision_start_token_id", None)?, model.get("vision_end_token_id", None)?];
    read(QwenGeneration::Third { borders }, model.get("video_token_id", None)?, videos, images)
}

fn read(
    generation: QwenGeneration,
    video_token: u32,
    videos: &ConfigFile,
    images: &Processor,
) -> Result<Box<dyn VideoLayout>> {
    let most_tokens = if matches!(generation, QwenGeneration::Second { .. }) { 128_000.0 } else { 768.0 };
    let most_tokens = videos.get("max_video_tokens", Some(most_tokens))?;
    let cap = videos.get("cap_pixels_per_frame", Some(false))?.then_some(most_tokens);
    let format = images.patches();
    let token = (format.side * format.merged) as u32;
    let area = u64::from(token).pow(2);
    let videos = videos.with_defaults(json!({"size": {"shortest_edge": 128 * area, "longest_edge": 768 * area}}));
    let pixels =
        |older: &str, newer: &str| videos.get::<f64>(if videos.value(older).is_null() { newer } else { older }, None);
    Ok(Box::new(PairedFrames {
        generation,
        video_token,
        fps: videos.get("fps", Some(2.0))?,
        min_frames: videos.get("min_frames", Some(4))?,
        max_frames: videos.get("max_frames", Some(MAX_FRAMES))?,
        paired: format.frames,
        token,
        pixels: [pixels("min_pixels", "size.shortest_edge")?, pixels("max_pixels", "size.longest_edge")?],
        cap,
        largest_frame: (images.most_tokens() as u64 * area) as f64,
    }))
}

impl PairedFrames {
    fn pixels_of(&self, frames: usize) -> [f64; 2] {
        let ([least, most], frames) = (self.pixels, frames as f64);
        let Some(cap) = self.cap.map(|tokens| tokens * f64::from(self.token).powi(2)) else { return self.pixels };
        let at_least = |pixels: f64| pixels.floor().max((least * 1.05).floor());
        match self.generation {
            QwenGeneration::Second { .. } => {
                [least, at_least(most.min((cap * 0.9).floor() * self.paired as f64 / frames))]
            }
            QwenGeneration::Third { .. } => [least, at_least(cap.min(most / frames)) * frames],
        }
    }
}

impl VideoLayout for PairedFrames {
    fn markers(&self) -> Vec<Vec<PromptPiece>> {
        let bare = vec![PromptPiece::Token(self.video_token)];
        match self.generation {
            QwenGeneration::Second { .. } => vec![bare],
            QwenGeneration::Third { borders: [start, end] } => {
                vec![[start, self.video_token, end].map(PromptPiece::Token).into(), bare]
            }
        }
    }

    fn placeholder(&self) -> u32 {
        self.video_token
    }

    fn sample(&self, VideoTimeline { frames, rate, .. }: VideoTimeline, sampling: FrameSampling) -> Vec<usize> {
        let wanted = (frames as f64 / rate * sampling.fps.unwrap_or(self.fps)) as usize;
        let most = sampling.max_frames.unwrap_or(self.max_frames).min(frames);
        let count = wanted.max(self.min_frames).min(most).clamp(1, MAX_FRAMES);
        match self.generation {
            QwenGeneration::Second { .. } => {
                let count = (count - count % self.paired).max(1);
                (0..count).map(|index| (index as f64 * (frames as f64 / count as f64)) as f32 as usize).collect()
            }
            QwenGeneration::Third { .. } => {
                spread(0, frames - 1, count).map(|at| at.round_ties_even() as usize).collect()
            }
        }
    }

    fn scalings(&self, (width, height): (u32, u32), frames: usize) -> Scalings {
        let (mut sides, token) = ([width, height].map(f64::from), f64::from(self.token));
        let mut sharing = 1.0;
        if let QwenGeneration::Third { .. } = self.generation {
            let grow = (token / sides[0]).max(token / sides[1]).max(1.0);
            (sides, sharing) = (sides.map(|side| (side * grow).floor()), frames.next_multiple_of(self.paired) as f64);
        }
        let (columns, rows) = fit_area(
            sides,
            self.token,
            sharing,
            self.pixels_of(frames).map(|all| all.min(sharing * self.largest_frame)),
        );
        (vec![(columns * self.token, rows * self.token)], Some((columns, rows)))
    }

    fn describe(&self, timeline: VideoTimeline, picked: &[usize]) -> Vec<PromptPiece> {
        let of_tile = |frames: &[usize]| match self.generation {
            QwenGeneration::Second { .. } => vec![PromptPiece::Token(self.video_token)],
            QwenGeneration::Third { borders: [start, end] } => {
                let middle = (timeline.second_of(frames[0]) + timeline.second_of(frames[frames.len() - 1])) / 2.0;
                let tokens = [start, self.video_token, end].map(PromptPiece::Token);
                [PromptPiece::Text(format!("<{middle:.1} seconds>"))].into_iter().chain(tokens).collect()
            }
        };
        picked.chunks(self.paired).flat_map(of_tile).collect()
    }

    fn time(&self, timeline: VideoTimeline, frames: usize, tile: usize) -> Option<u32> {
        let QwenGeneration::Second { positions_per_second } = self.generation else { return None };
        let seconds = self.paired as f64 / (frames as f64 / timeline.frames as f64 * timeline.rate);
        Some((tile as f32 * positions_per_second.map_or(1.0, |positions| positions * seconds as f32)) as u32)
    }
}
