//! Turns a video's file, or the files of its frames, into the tiles that a model sees, within a child.

use std::io::{BufRead, Read};

use baton_media::{MAX_VIDEO_SECONDS, VideoFrame, VideoProcessor, VideoTimeline};
use baton_text::{Error, Result};
use serde_json::Value;

use super::ffmpeg::{Announce, FfmpegInput, cut_short, refusal};
use super::task::{DecodedFile, DecodedVideo, VideoTask};
use crate::limits;

/// Listing the frames of the longest video, at 120 a second, takes less than this.
const MAX_LISTING_BYTES: usize = 32 << 20;
/// A container's own rate of frames is believed if the frames' times are this close to it.
const RATE_TOLERANCE: f64 = 0.1;
/// A container lists its packets without decoding them, and in nearly all files each of them is one frame.
const PACKETS: &str = "packet=pts_time,flags";
const DECODED_FRAMES: &str = "frame=best_effort_timestamp_time";

pub fn decode(
    processor: &VideoProcessor,
    task: &VideoTask,
    mut file: &[u8],
    announce: Announce,
) -> Result<DecodedVideo> {
    if let Some(lengths) = &task.frame_bytes {
        let timeline = VideoTimeline::new(lengths.len(), [task.sampling.fps.unwrap_or(1.0), 1.0]);
        check_length(timeline)?;
        let frames = lengths.iter().enumerate().map(|(index, &length)| {
            let frame = VideoFrame::decode(file.split_off(..length).unwrap_or_default());
            frame.map_err(|error| refusal(format_args!("frame {index}: {error}")))
        });
        let picked = Vec::from_iter(0..lengths.len());
        return cut_tiles(processor, task, timeline, &picked, frames)?.ok_or_else(cut_short);
    }
    let input = FfmpegInput::new(file, announce)?;
    for listing in [PACKETS, DECODED_FRAMES] {
        let timeline = probe(&input, listing)?;
        check_length(timeline)?;
        let picked = processor.sample(timeline, task.sampling);
        // The chosen frames are timed a second apart, so that no version of FFmpeg repeats or drops one. They keep the
        // size of the first, as a recorded call may change its own.
        let filters = format!("select='{}',setpts=N/TB,scale=iw:ih", selection(&picked));
        let output = format!(
            "-map 0:V:0 -vf {filters} -r 1 -frames:v {} -pix_fmt rgb24 -c:v ppm -threads 1 -f image2pipe pipe:1",
            picked.len()
        );
        let mut run = input.start("ffmpeg -nostdin -filter_threads 1 -reinit_filter 0", &output)?;
        let frames = std::iter::from_fn(|| read_frame(&mut run.output));
        let video = cut_tiles(processor, task, timeline, &picked, frames)?;
        run.finish(0)?;
        if let Some(video) = video {
            return Ok(video);
        }
    }
    Err(refusal("some of its frames cannot be decoded"))
}

fn check_length(timeline: VideoTimeline) -> Result<()> {
    if timeline.seconds > MAX_VIDEO_SECONDS {
        return Err(refusal(format_args!("it lasts {:.0} seconds; the most is {MAX_VIDEO_SECONDS}", timeline.seconds)));
    }
    Ok(())
}

/// Counts the frames, since a file that was recorded live says neither how many it has nor how long it is.
fn probe(input: &FfmpegInput, listing: &str) -> Result<VideoTimeline> {
    let output = format!("-select_streams V:0 -show_entries stream=avg_frame_rate:{listing} -of json=compact=1");
    let listed = input.start("ffprobe", &output)?.finish(MAX_LISTING_BYTES)?;
    let listed: Value =
        serde_json::from_slice(&listed.ok_or_else(|| refusal("it has too many frames"))?).map_err(refusal)?;
    let entries = ["packets", "frames"].into_iter().filter_map(|key| listed[key].as_array()).flatten();
    // A file that was trimmed without being encoded again has packets that are marked to be discarded.
    let shown: Vec<_> = entries.filter(|entry| !entry["flags"].as_str().unwrap_or_default().contains('D')).collect();
    if shown.is_empty() {
        return Err(refusal("the file has no frames of video"));
    }
    let time = |entry: &&Value| {
        entry["pts_time"].as_str().or(entry["best_effort_timestamp_time"].as_str())?.parse::<f64>().ok()
    };
    let times = || shown.iter().filter_map(time);
    let measured = [times().count() as f64 - 1.0, times().fold(f64::MIN, f64::max) - times().fold(f64::MAX, f64::min)];
    let stated = listed["streams"][0]["avg_frame_rate"].as_str().and_then(|rate| rate.split_once('/'));
    let stated: [f64; 2] =
        stated.map_or([0.0; 2], |(frames, seconds)| [frames, seconds].map(|it| it.parse().unwrap_or(0.0)));
    let [stated, measured] = [stated, measured].map(|rate| (rate[0] > 0.0 && rate[1] > 0.0).then_some(rate));
    let agrees = |[a, b]: [f64; 2], [c, d]: [f64; 2]| (a * d / (b * c) - 1.0).abs() < RATE_TOLERANCE;
    let believed = stated.filter(|&stated| measured.is_none_or(|measured| agrees(stated, measured)));
    Ok(VideoTimeline::new(shown.len(), believed.or(measured).unwrap_or([1.0; 2])))
}

/// Writes a search for a frame's number among `picked`. FFmpeg limits how long a plain sum may be.
fn selection(picked: &[usize]) -> String {
    match picked.split_at(picked.len() / 2) {
        ([], later) => format!("eq(n,{})", later[0]),
        (earlier, later) => format!("if(lt(n,{}),{},{})", later[0], selection(earlier), selection(later)),
    }
}

/// Reads a frame in the PPM format, whose three lines of header have its size in the second.
fn read_frame(output: &mut impl BufRead) -> Option<Result<VideoFrame>> {
    let header = output.by_ref().lines().take(3).collect::<std::io::Result<Vec<_>>>().ok()?;
    let (width, height) = header.get(1)?.split_once(' ')?;
    let size = (width.parse().ok()?, height.parse().ok()?);
    let unread = |error: std::io::Error| baton_media::Error::Input(format!("a frame cannot be decoded: {error}"));
    Some(VideoFrame::read(size, |pixels| Read::read_exact(output, pixels).map_err(unread)).map_err(refusal))
}

/// Returns `None` if there are fewer frames than were picked.
fn cut_tiles(
    processor: &VideoProcessor,
    task: &VideoTask,
    timeline: VideoTimeline,
    picked: &[usize],
    mut frames: impl Iterator<Item = Result<VideoFrame>>,
) -> Result<Option<DecodedVideo>> {
    let Some(first) = frames.next().transpose()? else { return Ok(None) };
    let (text, mut writer) = processor.begin(timeline, picked, &first).map_err(refusal)?;
    if text.times.len() * text.tile_tokens > task.most_tokens {
        return Err(Error::TooLong { limit: task.most_tokens });
    }
    let mut video = DecodedVideo { text, tiles: Vec::new() };
    for frame in [Ok(first)].into_iter().chain(frames).take(picked.len()) {
        video.tiles.extend(writer.push(frame?).map_err(refusal)?.map(|file| DecodedFile(file.into())));
        if video.bytes() > limits::DECODED_MEDIA_BYTES {
            let most = limits::DECODED_MEDIA_BYTES >> 20;
            return Err(refusal(format_args!("its frames take more than {most} MiB; lower `fps` or `max_frames`")));
        }
    }
    Ok((video.tiles.len() == video.text.times.len()).then_some(video))
}
