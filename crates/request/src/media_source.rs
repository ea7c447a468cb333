//! The images, videos and audio of a request, as they were sent.

use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use baton_media::{FrameSampling, MAX_FRAMES, MAX_IMAGES, MediaKind};
use bytes::Bytes;
use serde_json::Value;

use crate::error::ApiError;
use crate::require;

pub(crate) const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// vLLM's clients send a video's frames behind this, with commas between them.
const FRAME_LIST: &str = "data:video/jpeg;base64,";
const VIDEOS: &str = field_of(MediaKind::Video);

/// Names the field that errors in this kind of media are blamed on, until a dialect spells it.
pub(crate) const fn field_of(kind: MediaKind) -> &'static str {
    match kind {
        MediaKind::Image => "images",
        MediaKind::Video => "videos",
        MediaKind::Audio => "audio_clips",
    }
}

/// Bounds how many images, videos or clips of audio a request has.
pub fn check_media(kind: MediaKind, count: usize) -> Result<(), ApiError> {
    let field = field_of(kind);
    require!(count <= MAX_IMAGES, field, "a request may have at most {MAX_IMAGES} {}", field.replace('_', " "));
    Ok(())
}

#[derive(Clone, Debug)]
pub enum MediaSource {
    /// A data URL, bare base64, or the URL of an allowed host.
    Url(Arc<str>),
    File(Bytes),
}

impl From<String> for MediaSource {
    fn from(url: String) -> Self {
        Self::Url(url.into())
    }
}

impl MediaSource {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Url(url) => url.len(),
            Self::File(file) => file.len(),
        }
    }

    /// Decodes a data URL or bare base64. Remote files have been fetched by now.
    pub(crate) fn into_file(self, kind: MediaKind) -> Result<Bytes, ApiError> {
        let url = match self {
            Self::File(file) => return Ok(file),
            Self::Url(url) => url,
        };
        let encoded =
            url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")).map_or(&*url, |(_, data)| data);
        let encoded: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        let subject = match kind {
            MediaKind::Image => "an image",
            MediaKind::Video => "a video",
            MediaKind::Audio => "audio",
        };
        let reason = format!("{subject} must be a base64 data URL, or an http or https URL");
        BASE64.decode(encoded).map(Bytes::from).map_err(|_| ApiError::invalid(field_of(kind), reason))
    }
}

#[derive(Clone, Debug)]
pub struct VideoSource {
    /// This is one file, unless the video came as frames.
    pub(crate) files: Vec<MediaSource>,
    /// The files are images, which the client has sampled already.
    pub(crate) is_frames: bool,
    pub(crate) sampling: FrameSampling,
}

impl VideoSource {
    pub fn from_file(file: Bytes, fps: Option<f64>, max_frames: Option<u32>) -> Result<Self, ApiError> {
        let mut sampling = FrameSampling::default();
        // JSON would turn a number that is not finite into null.
        read_option("fps", &fps.map(|fps| if fps.is_finite() { fps } else { 0.0 }).into(), &mut sampling)?;
        read_option("max_frames", &max_frames.into(), &mut sampling)?;
        Ok(Self { files: vec![MediaSource::File(file)], is_frames: false, sampling })
    }

    /// Reads a URL, a list of frames, or an object with either as its `url` and with options.
    pub fn from_json(given: Value) -> Result<Self, ApiError> {
        let mut sampling = FrameSampling::default();
        let content = match given {
            Value::Object(mut options) => {
                let url = options.remove("url").unwrap_or_default();
                let nested = options.get("preprocess_kwargs").and_then(Value::as_object).into_iter().flatten();
                options.iter().chain(nested).try_for_each(|(name, value)| read_option(name, value, &mut sampling))?;
                url
            }
            content => content,
        };
        let malformed = || ApiError::invalid(VIDEOS, "a video must be a URL, or a list with the URL of each frame");
        let files: Vec<_> = match &content {
            Value::String(url) => match url.strip_prefix(FRAME_LIST) {
                Some(frames) => frames.split(',').take(MAX_FRAMES + 1).map(Some).collect(),
                None => {
                    return Ok(Self { files: vec![MediaSource::Url(url.as_str().into())], is_frames: false, sampling });
                }
            },
            Value::Array(frames) => frames.iter().take(MAX_FRAMES + 1).map(Value::as_str).collect(),
            _ => return Err(malformed()),
        };
        let most = sampling.max_frames.unwrap_or(MAX_FRAMES);
        require!((1..=most).contains(&files.len()), VIDEOS, "a list of frames must have 1 to {most} of them");
        let files = files.into_iter().map(|url| url.map(|url| MediaSource::Url(url.into())).ok_or_else(malformed));
        Ok(Self { files: files.collect::<Result<_, _>>()?, is_frames: true, sampling })
    }
}

fn read_option(name: &str, value: &Value, sampling: &mut FrameSampling) -> Result<(), ApiError> {
    match name {
        _ if value.is_null() => {}
        "preprocess_kwargs" if value.is_object() => {}
        "detail" if value == "auto" => {}
        "fps" => {
            sampling.fps = value.as_f64().filter(|fps| (0.001..=1000.0).contains(fps));
            require!(sampling.fps.is_some(), VIDEOS, "a video's `fps` must be from 0.001 to 1000");
        }
        "max_frames" => {
            sampling.max_frames =
                value.as_u64().map(|most| most as usize).filter(|most| (1..=MAX_FRAMES).contains(most));
            require!(sampling.max_frames.is_some(), VIDEOS, "a video's `max_frames` must be from 1 to {MAX_FRAMES}");
        }
        _ => {
            return Err(ApiError::invalid(
                VIDEOS,
                format_args!("a video takes `fps` and `max_frames`, and not `{name}`"),
            ));
        }
    }
    Ok(())
}
