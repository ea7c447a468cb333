//! Turns each video into tiles, and writes what the model is told of them into the prompt.
//!
//! This comes before the prompt is tokenized, because the words about a video can merge with those around it.

use baton_media::{PromptPiece, VideoProcessor};
use baton_protocol::Media;
use baton_protocol::MediaKind::Video;
use baton_text::{Tokenizer, VIDEO_STAND_IN};

use super::context::Preparation;
use super::foreign;
use super::media::{check_decoded, media_error, not_taken};
use super::tokenized::{TokenizedPrompt, VideoTile};
use crate::error::ApiError;
use crate::heavy_work::BRIEF_BYTES;
use crate::media_source::{MediaSource, VideoSource, check_media, field_of};
use crate::model::ResolvedModel;
use crate::require;
use crate::sandbox::{DecodedVideo, EncodedTask, SandboxTask, VideoTask};

const FIELD: &str = field_of(Video);

/// A video whose frames have more than `most_tokens` is refused before they are decoded.
pub async fn load_all(
    preparation: Preparation<'_>,
    prompts: &mut [TokenizedPrompt],
    most_tokens: usize,
) -> Result<(), ApiError> {
    let Preparation { preparer, model, memory, .. } = preparation;
    if model.info.is_foreign {
        prompts.iter().try_for_each(foreign::check_prompt)?;
    }
    check_media(Video, prompts.iter().map(|prompt| prompt.item.videos.len()).sum())?;
    processor(model)?;
    let videos = prompts.iter_mut().flat_map(|prompt| &mut prompt.item.videos);
    let files = videos.flat_map(|video| &mut video.files).collect();
    preparer.fetcher.fetch_all(Video, files, memory).await?;
    let mut decoded_bytes = 0;
    for prompt in prompts {
        let mut videos = Vec::new();
        for (index, source) in std::mem::take(&mut prompt.item.videos).into_iter().enumerate() {
            let video = decode(preparation, source, most_tokens).await;
            let video = video.map_err(|error| prompt.place.blame(error.about(format_args!("video {index}"))))?;
            decoded_bytes += video.bytes();
            check_decoded(Video, decoded_bytes)?;
            videos.push(video);
        }
        if !videos.is_empty() {
            let (place, mut taken) = (prompt.place, std::mem::take(prompt));
            let write = move |model: &ResolvedModel| write_in(&mut taken, videos, model).map(|()| taken);
            let written = preparation.run(preparation.bytes.max(BRIEF_BYTES), write).await;
            *prompt = written.map_err(|error| place.blame(error))?;
        }
    }
    Ok(())
}

fn processor(model: &ResolvedModel) -> Result<VideoProcessor, ApiError> {
    let processor = VideoProcessor::from_files(|name| model.text.files.get(name));
    processor.map_err(|error| media_error(Video, error))?.ok_or_else(|| not_taken(Video))
}

async fn decode(
    preparation: Preparation<'_>,
    source: VideoSource,
    most_tokens: usize,
) -> Result<DecodedVideo, ApiError> {
    let VideoSource { files, is_frames, sampling } = source;
    let bytes = files.iter().map(MediaSource::bytes).sum();
    let unpack = move |model: &ResolvedModel| {
        let files = files.into_iter().map(|file| file.into_file(Video)).collect::<Result<Vec<_>, _>>()?;
        let frame_bytes = is_frames.then(|| files.iter().map(|file| file.len()).collect());
        let task = SandboxTask::Video { model: model.text.id, video: VideoTask { frame_bytes, sampling, most_tokens } };
        let task = EncodedTask::new(&task, Some(files.concat().into()));
        Ok((task.digest(), task))
    };
    let (digest, task) = preparation.run(bytes, unpack).await?;
    preparation.run_sandboxed_once(&preparation.preparer.videos, FIELD, digest, task).await
}

/// Replaces each video's marker, and gives the prompt its tiles.
fn write_in(prompt: &mut TokenizedPrompt, videos: Vec<DecodedVideo>, model: &ResolvedModel) -> Result<(), ApiError> {
    let (processor, tokenizer) = (processor(model)?, model.tokenizer_for(FIELD)?);
    let (mut markers, placeholder) = (processor.markers(), processor.placeholder());
    if processor.marker_token().is_none() {
        require!(prompt.text.is_some(), FIELD, "this model has no token for a video, so the prompt must be a text");
        if prompt.parsing.is_some() {
            markers = vec![vec![PromptPiece::Text(VIDEO_STAND_IN.into())]];
        }
    }
    let descriptions: Vec<_> = videos.iter().map(|video| &video.text.pieces[..]).collect();
    let images_before;
    if let Some(text) = &mut prompt.text {
        let spell = |piece: &PromptPiece| as_text(piece, tokenizer).into_bytes();
        let written;
        (written, images_before) = replace_markers(text.as_bytes(), &markers, &descriptions, placeholder, spell)?;
        *text = String::from_utf8_lossy(&written).into_owned();
    } else {
        let spell = |piece: &PromptPiece| as_tokens(piece, tokenizer);
        (prompt.ids, images_before) = replace_markers(&prompt.ids, &markers, &descriptions, placeholder, spell)?;
    }
    for (DecodedVideo { text, tiles }, images_before) in videos.into_iter().zip(images_before) {
        let (grid, length) = (text.grid, text.tile_tokens as u32);
        prompt.tiles.extend(tiles.into_iter().zip(text.times).map(|(file, time)| {
            let media = Media { kind: Video, data: file.0, start: 0, length, grid, time };
            VideoTile { media, placeholder, images_before }
        }));
    }
    Ok(())
}

fn as_text(piece: &PromptPiece, tokenizer: &Tokenizer) -> String {
    match piece {
        PromptPiece::Text(text) => text.clone(),
        PromptPiece::Token(id) => tokenizer.decode(&[*id], false),
    }
}

fn as_tokens(piece: &PromptPiece, tokenizer: &Tokenizer) -> Vec<u32> {
    match piece {
        PromptPiece::Text(text) => tokenizer.encode(text, false, usize::MAX).unwrap_or_default(),
        PromptPiece::Token(id) => vec![*id],
    }
}

/// Puts a description in the place of each marker, in a prompt of bytes or of tokens. Also returns for each video how
/// many of the prompt's own `placeholder`s come before it.
fn replace_markers<T: Copy + PartialEq>(
    mut prompt: &[T],
    markers: &[Vec<PromptPiece>],
    descriptions: &[&[PromptPiece]],
    placeholder: u32,
    spell: impl Fn(&PromptPiece) -> Vec<T>,
) -> Result<(Vec<T>, Vec<usize>), ApiError> {
    let spell_all = |pieces: &[PromptPiece]| Vec::from_iter(pieces.iter().flat_map(&spell));
    let markers: Vec<_> = markers.iter().map(|marker| spell_all(marker)).filter(|marker| !marker.is_empty()).collect();
    let placeholder = spell(&PromptPiece::Token(placeholder));
    let (mut written, mut before, mut placeholders) = (Vec::new(), Vec::new(), 0);
    while let Some((&first, rest)) = prompt.split_first() {
        if let Some(after) = markers.iter().find_map(|marker| prompt.strip_prefix(&marker[..])) {
            written.extend(descriptions.get(before.len()).into_iter().flat_map(|pieces| spell_all(pieces)));
            before.push(placeholders);
            prompt = after;
        } else {
            placeholders += usize::from(prompt.starts_with(&placeholder));
            written.push(first);
            prompt = rest;
        }
    }
    let (places, given) = (before.len(), descriptions.len());
    require!(places == given, FIELD, "the prompt has {places} video placeholders for {given} videos");
    Ok((written, before))
}
