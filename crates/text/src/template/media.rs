//! Takes images, videos and audio out of messages, and leaves the parts that templates know them by.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A rendered chat has this text for each video, if the model has no token for one. A user's `<video>` is thus safe.
pub const VIDEO_STAND_IN: &str = "BATON_VIDEO_STANDS_HERE";

/// The media of a chat, each kind in its order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChatMedia {
    /// Each is a URL.
    pub images: Vec<String>,
    /// Each is as its part gave it: a URL, a list of frames, or an object with either and its options.
    pub videos: Vec<Value>,
    /// Each is a URL or base64.
    pub audio: Vec<String>,
}

/// The media that a template has a place for.
#[derive(Clone, Copy)]
pub(super) struct MediaSupport {
    pub images: bool,
    pub video_token: bool,
    pub audio: bool,
}

impl ChatMedia {
    /// Returns what the template gets in place of `part`, or `None` if that is no media.
    pub(super) fn take(&mut self, part: &Value, support: MediaSupport) -> Result<Option<Value>, &'static str> {
        let url = |key: &str| part[key].get("url").unwrap_or(&part[key]).as_str().map(String::from);
        let kind = match part["type"].as_str() {
            Some("image_url" | "input_image") if !support.images => {
                return Err("this model's chat template takes no images");
            }
            Some("audio_url" | "input_audio") if !support.audio => {
                return Err("this model's chat template takes no audio");
            }
            Some("image_url" | "input_image") => {
                self.images.push(url("image_url").ok_or("`image_url.url` must be a string")?);
                "image"
            }
            Some("audio_url") => {
                self.audio.push(url("audio_url").ok_or("`audio_url.url` must be a string")?);
                "audio"
            }
            // The format is read from the bytes.
            Some("input_audio") => {
                self.audio
                    .push(part["input_audio"]["data"].as_str().ok_or("`input_audio.data` must be a string")?.into());
                "audio"
            }
            Some(kind @ ("video_url" | "input_video" | "video")) => {
                self.videos.push(video_of(part, if kind == "video" { "video" } else { "video_url" })?);
                if !support.video_token {
                    return Ok(Some(json!({"type": "text", "text": VIDEO_STAND_IN})));
                }
                "video"
            }
            _ => return Ok(None),
        };
        Ok(Some(json!({"type": kind})))
    }
}

/// Options may stand beside the URL or beside the part's type. `uuid` only names a video for vLLM's cache.
fn video_of(part: &Value, key: &str) -> Result<Value, &'static str> {
    let mut video = match &part[key] {
        Value::Null => return Err("a video's part must have a `video_url`, or a `video` with its frames"),
        given @ Value::Object(_) => given.clone(),
        url => json!({"url": url}),
    };
    let beside = part.as_object().into_iter().flatten();
    for (name, value) in beside.filter(|(name, _)| !["type", "uuid", "cache_control", key].contains(&name.as_str())) {
        video[name] = value.clone();
    }
    Ok(video)
}
