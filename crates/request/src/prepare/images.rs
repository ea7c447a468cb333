//! Turns each image into its file, measures it, and puts the tokens that stand for it into the prompt.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use baton_media::{Expanded, Processor};
use baton_protocol::Media;
use bytes::Bytes;

use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use crate::error::{ApiError, ErrorKind, too_long};
use crate::heavy_work::BRIEF_BYTES;
use crate::model::ResolvedModel;
use crate::request::{ImageSource, check_images};
use crate::sandbox::{EncodedTask, SandboxTask};

const FIELD: &str = "images";

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Decodes a data URL or bare base64. Remote images have been fetched by now.
fn into_file(image: ImageSource) -> Result<Bytes, ApiError> {
    let url = match image {
        ImageSource::File(file) => return Ok(file),
        ImageSource::Url(url) => url,
    };
    let encoded =
        url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")).map_or(&*url, |(_, data)| data);
    let encoded: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let unreadable = |_| ApiError::invalid(FIELD, "an image must be a base64 data URL, or an http or https URL");
    BASE64.decode(encoded).map(Bytes::from).map_err(unreadable)
}

/// Fetches and measures the images of each prompt.
pub async fn load_all(preparation: Preparation<'_>, prompts: &mut [TokenizedPrompt]) -> Result<(), ApiError> {
    let sources = prompts.iter_mut().flat_map(|prompt| &mut prompt.item.images).collect();
    preparation.preparer.fetcher.fetch_all(sources, preparation.memory).await?;
    for prompt in prompts {
        prompt.image_sizes = measure(preparation, &mut prompt.item.images).await?;
    }
    Ok(())
}

/// Gives the prompt's length as a worker would get it, even if that is past the context.
pub async fn count_with_images(preparation: Preparation<'_>, mut prompt: TokenizedPrompt) -> Result<usize, ApiError> {
    if prompt.item.images.is_empty() {
        return Ok(prompt.ids.len());
    }
    check_images(prompt.item.images.len())?;
    processor(preparation.model)?;
    Box::pin(load_all(preparation, std::slice::from_mut(&mut prompt))).await?;
    preparation.run(BRIEF_BYTES, move |model| Ok(expand(&prompt, model)?.tokens.len())).await
}

/// Turns each image into its file, and returns their sizes. They are decoded in full, so that a damaged one is refused
/// before it reaches a worker.
async fn measure(preparation: Preparation<'_>, images: &mut [ImageSource]) -> Result<Vec<(u32, u32)>, ApiError> {
    let mut sizes = Vec::new();
    for (index, image) in images.iter_mut().enumerate() {
        let bytes = match image {
            ImageSource::Url(url) => url.len(),
            ImageSource::File(file) => file.len(),
        };
        let given = image.clone();
        let unpack = move |_: &ResolvedModel| {
            let file = into_file(given)?;
            let task = EncodedTask::new(&SandboxTask::Measure, Some(file.clone()));
            Ok((file, task.digest(), task))
        };
        let (file, digest, task) = preparation.run(bytes, unpack).await?;
        *image = ImageSource::File(file);
        let size = preparation.run_sandboxed_once(&preparation.preparer.image_sizes, FIELD, digest, task).await;
        sizes.push(size.map_err(|error| error.about(format_args!("image {index}")))?);
    }
    Ok(sizes)
}

pub fn processor(model: &ResolvedModel) -> Result<Processor, ApiError> {
    let processor = Processor::from_files(|name| model.text.files.get(name)).map_err(media_error)?;
    processor.ok_or_else(|| ApiError::invalid(FIELD, "this model takes no images"))
}

fn expand(prompt: &TokenizedPrompt, model: &ResolvedModel) -> Result<Expanded, ApiError> {
    let tokenizer = model.tokenizer_for(FIELD)?;
    let encode = |marker: &str| tokenizer.encode(marker, false, marker.len()).unwrap_or_default();
    processor(model)?.expand_measured(&prompt.ids, &prompt.image_sizes, encode).map_err(media_error)
}

/// Replaces each image token of the prompt by the tokens that stand for its image, and returns the job's images.
pub fn expand_images(prompt: &mut TokenizedPrompt, model: &ResolvedModel) -> Result<Vec<Media>, ApiError> {
    if prompt.item.images.is_empty() {
        return Ok(Vec::new());
    }
    let context = model.max_length as usize;
    let files = prompt.item.images.drain(..).map(into_file).collect::<Result<Vec<_>, _>>()?;
    let expanded = expand(prompt, model)?;
    if expanded.tokens.len() > context {
        return Err(too_long("prompt", context, "the prompt with its images is longer"));
    }
    prompt.ids = expanded.tokens;
    let placed = files.into_iter().zip(expanded.spans).zip(expanded.grids);
    Ok(placed
        .map(|((data, span), grid)| Media {
            data,
            start: span.start as u32,
            length: span.len() as u32,
            grid,
            ..Media::default()
        })
        .collect())
}

fn media_error(error: baton_media::Error) -> ApiError {
    match error {
        baton_media::Error::Input(reason) => ApiError::invalid(FIELD, reason),
        baton_media::Error::Config(reason) => ApiError::new(ErrorKind::Internal, reason),
    }
}
