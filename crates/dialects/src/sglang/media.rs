//! Shares out the media of an SGLang request. A list holds each prompt's if the prompts are a batch, and otherwise all
//! belong to the one prompt.

use baton_protocol::MediaKind;
use baton_request::{ApiError, MediaSource, OneOrMany, VideoSource, check_media};
use serde_json::Value;

pub type FileData = OneOrMany<Option<OneOrMany<String>>>;

pub fn files_of_each(kind: MediaKind, data: FileData, is_batch: bool) -> Result<OneOrMany<Vec<MediaSource>>, ApiError> {
    let urls = |urls: Option<OneOrMany<String>>| urls.map(OneOrMany::into_vec).unwrap_or_default();
    let each = match data.map(urls) {
        OneOrMany::Many(all) if !is_batch || all.is_empty() => OneOrMany::One(all.into_iter().flatten().collect()),
        each => each,
    };
    each.try_map(|urls| check_media(kind, urls.len()).map(|()| urls.into_iter().map(Into::into).collect()))
}

/// A list within a prompt's list of videos is the frames of one.
pub fn videos_of_each(data: Value, is_batch: bool) -> Result<OneOrMany<Vec<VideoSource>>, ApiError> {
    let each = match data {
        Value::Array(all) if is_batch && !all.is_empty() => OneOrMany::Many(all),
        own => OneOrMany::One(own),
    };
    each.try_map(|own| {
        let videos = if let Value::Array(videos) = own { videos } else { vec![own] };
        check_media(MediaKind::Video, videos.len())?;
        videos.into_iter().filter(|video| !video.is_null()).map(VideoSource::from_json).collect()
    })
}
