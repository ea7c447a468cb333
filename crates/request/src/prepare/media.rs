//! Measures images and decodes audio, and puts the tokens that stand for all media into the prompt.

use baton_media::{AudioLayout, Processor};
use baton_protocol::Media;
use baton_protocol::MediaKind::{self, Audio, Image};
use serde::de::DeserializeOwned;

use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use crate::error::{ApiError, ErrorKind, too_long};
use crate::heavy_work::BRIEF_BYTES;
use crate::media_source::{MediaSource, check_media, field_of};
use crate::model::ResolvedModel;
use crate::sandbox::{EncodedTask, Memo, SandboxTask};
use crate::{limits, require};

/// While a prompt's images are expanded, these take the place of the other placeholders. No vocabulary has them.
const TILE_PLACE: u32 = u32::MAX;
const AUDIO_PLACE: u32 = u32::MAX - 1;

/// Refuses too many images or clips of audio, and those that the model does not take. Tells if there are any media.
pub fn check_all(prompts: &[TokenizedPrompt], model: &ResolvedModel) -> Result<bool, ApiError> {
    let images: usize = prompts.iter().map(|prompt| prompt.item.images.len()).sum();
    let audio: usize = prompts.iter().map(|prompt| prompt.item.audio.len()).sum();
    for (kind, count) in [(Image, images), (Audio, audio)] {
        if count > 0 {
            check_media(kind, count)?;
            processor(model, kind)?;
        }
    }
    Ok(images + audio > 0 || prompts.iter().any(|prompt| !prompt.tiles.is_empty()))
}

/// Fetches the images and audio of each prompt. Each image becomes its file, and each clip its samples. Images too are
/// decoded in full, so that a damaged one is refused before it reaches a worker.
pub async fn load_all(preparation: Preparation<'_>, prompts: &mut [TokenizedPrompt]) -> Result<(), ApiError> {
    let Preparation { preparer, model, memory, .. } = preparation;
    let images = prompts.iter_mut().flat_map(|prompt| &mut prompt.item.images).collect();
    preparer.fetcher.fetch_all(Image, images, memory).await?;
    let audio = prompts.iter_mut().flat_map(|prompt| &mut prompt.item.audio).collect();
    preparer.fetcher.fetch_all(Audio, audio, memory).await?;
    let mut decoded_bytes = 0;
    for prompt in prompts {
        for (index, image) in prompt.item.images.iter_mut().enumerate() {
            let size = decode(preparation, &preparer.image_sizes, SandboxTask::Measure, (Image, index), image).await?;
            prompt.image_sizes.push(size);
        }
        for (index, clip) in prompt.item.audio.iter_mut().enumerate() {
            let layout = audio_layout(model)?;
            let rate = layout.sample_rate();
            let most_samples = layout.most_samples().min(limits::AUDIO_SECONDS * rate as usize);
            let task = SandboxTask::Audio { rate, most_samples };
            let samples = decode(preparation, &preparer.audio, task, (Audio, index), clip).await?.0;
            decoded_bytes += samples.len();
            check_decoded(Audio, decoded_bytes)?;
            *clip = MediaSource::File(samples);
        }
    }
    Ok(())
}

pub fn check_decoded(kind: MediaKind, bytes: usize) -> Result<(), ApiError> {
    let most = limits::DECODED_MEDIA_BYTES;
    require!(
        bytes <= most,
        field_of(kind),
        "the request's {} takes more than {} MiB once decoded",
        kind.name(),
        most >> 20
    );
    Ok(())
}

/// Turns `source` into its file, and gives that to the sandbox.
async fn decode<T: DeserializeOwned + Clone + Send + 'static>(
    preparation: Preparation<'_>,
    memo: &Memo<T>,
    task: SandboxTask,
    (kind, index): (MediaKind, usize),
    source: &mut MediaSource,
) -> Result<T, ApiError> {
    let given = source.clone();
    let unpack = move |_: &ResolvedModel| {
        let file = given.into_file(kind)?;
        let task = EncodedTask::new(&task, Some(file.clone()));
        Ok((file, task.digest(), task))
    };
    let (file, digest, task) = preparation.run(source.bytes(), unpack).await?;
    *source = MediaSource::File(file);
    let result = preparation.run_sandboxed_once(memo, field_of(kind), digest, task).await;
    result.map_err(|error| error.about(format_args!("{} {index}", kind.name())))
}

/// Gives the prompt's length as a worker would get it, even if that is past the context.
pub async fn count_with_media(preparation: Preparation<'_>, mut prompt: TokenizedPrompt) -> Result<usize, ApiError> {
    if !check_all(std::slice::from_ref(&prompt), preparation.model)? {
        return Ok(prompt.ids.len());
    }
    Box::pin(load_all(preparation, std::slice::from_mut(&mut prompt))).await?;
    preparation.run(BRIEF_BYTES, move |model| expand(&mut prompt, model).map(|_| prompt.ids.len())).await
}

fn processor(model: &ResolvedModel, kind: MediaKind) -> Result<Processor, ApiError> {
    let processor =
        Processor::from_files(|name| model.text.files.get(name)).map_err(|error| media_error(kind, error))?;
    processor.filter(|processor| processor.takes(kind)).ok_or_else(|| not_taken(kind))
}

fn audio_layout(model: &ResolvedModel) -> Result<AudioLayout, ApiError> {
    processor(model, Audio)?.audio().copied().ok_or_else(|| not_taken(Audio))
}

pub fn not_taken(kind: MediaKind) -> ApiError {
    let name = if kind == Image { "images" } else { kind.name() };
    ApiError::invalid(field_of(kind), format_args!("this model takes no {name}"))
}

/// Replaces each placeholder of the prompt by the tokens that stand for its media, and returns the job's media.
pub fn expand_media(prompt: &mut TokenizedPrompt, model: &ResolvedModel) -> Result<Vec<Media>, ApiError> {
    if prompt.item.images.is_empty() && prompt.item.audio.is_empty() && prompt.tiles.is_empty() {
        return Ok(Vec::new());
    }
    let (media, context) = (expand(prompt, model)?, model.max_length as usize);
    if prompt.ids.len() > context {
        let are_images = media.iter().all(|item| item.kind == Image);
        let excess = format!("the prompt with its {} is longer", if are_images { "images" } else { "media" });
        return Err(too_long("prompt", context, excess));
    }
    Ok(media)
}

fn expand(prompt: &mut TokenizedPrompt, model: &ResolvedModel) -> Result<Vec<Media>, ApiError> {
    let mut clips = mark_audio(prompt, model)?.into_iter();
    let mut images = Vec::new();
    // A model that takes video takes images too.
    if !prompt.item.images.is_empty() || !prompt.tiles.is_empty() {
        let processor = processor(model, Image)?;
        mark_tiles(prompt, processor.placeholder())?;
        images = expand_images(prompt, &processor, model)?;
    }
    let (mut images, mut tiles) = (images.into_iter().peekable(), std::mem::take(&mut prompt.tiles).into_iter());
    let mut media = Vec::new();
    for (position, token) in std::mem::take(&mut prompt.ids).into_iter().enumerate() {
        let start = prompt.ids.len() as u32;
        media.extend(images.next_if(|image| image.start as usize == position).map(|image| Media { start, ..image }));
        let placed = match token {
            TILE_PLACE => tiles.next().map(|tile| (vec![tile.placeholder; tile.media.length as usize], tile.media)),
            AUDIO_PLACE => clips.next(),
            _ => None,
        };
        match placed {
            Some((tokens, item)) => {
                prompt.ids.extend(tokens);
                media.push(Media { start, ..item });
            }
            None => prompt.ids.push(token),
        }
    }
    Ok(media)
}

fn expand_images(
    prompt: &mut TokenizedPrompt,
    processor: &Processor,
    model: &ResolvedModel,
) -> Result<Vec<Media>, ApiError> {
    let tokenizer = model.tokenizer_for(field_of(Image))?;
    let encode = |marker: &str| tokenizer.encode(marker, false, marker.len()).unwrap_or_default();
    let expanded = processor.expand_measured(&prompt.ids, &prompt.image_sizes, encode);
    let expanded = expanded.map_err(|error| media_error(Image, error))?;
    prompt.ids = expanded.tokens;
    let placed = prompt.item.images.drain(..).zip(expanded.spans).zip(expanded.grids).map(|((source, span), grid)| {
        let (start, length) = (span.start as u32, span.len() as u32);
        Ok(Media { data: source.into_file(Image)?, start, length, grid, ..Media::default() })
    });
    placed.collect()
}

fn mark_tiles(prompt: &mut TokenizedPrompt, image_placeholder: u32) -> Result<(), ApiError> {
    let (mut tiles, mut images) = (prompt.tiles.iter().peekable(), 0);
    for token in &mut prompt.ids {
        let is_image = *token == image_placeholder;
        match tiles.next_if(|tile| *token == tile.placeholder && (!is_image || images >= tile.images_before)) {
            Some(_) => *token = TILE_PLACE,
            None => images += usize::from(is_image),
        }
    }
    require!(tiles.next().is_none(), field_of(MediaKind::Video), "truncating the prompt would cut a video short");
    Ok(())
}

/// Returns each clip with its tokens.
fn mark_audio(prompt: &mut TokenizedPrompt, model: &ResolvedModel) -> Result<Vec<(Vec<u32>, Media)>, ApiError> {
    if prompt.item.audio.is_empty() {
        return Ok(Vec::new());
    }
    let layout = audio_layout(model)?;
    let places: Vec<_> = prompt.ids.iter_mut().filter(|token| **token == layout.placeholder()).collect();
    let (count, given) = (places.len(), prompt.item.audio.len());
    require!(count == given, field_of(Audio), "the prompt has {count} audio placeholders for {given} clips");
    places.into_iter().for_each(|token| *token = AUDIO_PLACE);
    let clips = prompt.item.audio.drain(..).map(|clip| {
        let data = clip.into_file(Audio)?;
        let tokens = layout.tokens(data.len() / size_of::<f32>()).map_err(|error| media_error(Audio, error))?;
        let length = tokens.len() as u32;
        Ok((tokens, Media { kind: Audio, data, length, ..Media::default() }))
    });
    clips.collect()
}

pub fn media_error(kind: MediaKind, error: baton_media::Error) -> ApiError {
    match error {
        baton_media::Error::Input(reason) => ApiError::invalid(field_of(kind), reason),
        baton_media::Error::Config(reason) => ApiError::new(ErrorKind::Internal, reason),
    }
}
