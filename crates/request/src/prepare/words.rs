//! Prepares the options that name text for an answer to avoid or to stop at: `bad_words` and `stop_regex`.

use std::sync::Arc;

use baton_text::StopRegexes;

use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use crate::error::{ApiError, text_error};
use crate::heavy_work::BRIEF_BYTES;
use crate::model::ResolvedModel;
use crate::{limits, require};

/// The prompts of a batch usually ask for the same, and then they share the result.
pub async fn prepare_all(preparation: Preparation<'_>, prompts: &mut [TokenizedPrompt]) -> Result<(), ApiError> {
    for index in 0..prompts.len() {
        let (earlier, rest) = prompts.split_at_mut(index);
        let (previous, prompt) = (earlier.last(), &mut rest[0]);
        let settings = prompt.item.settings.clone();
        if let Some(previous) = previous.filter(|previous| Arc::ptr_eq(&previous.item.settings, &settings)) {
            (prompt.bad_words, prompt.stop_regexes) = (previous.bad_words.clone(), previous.stop_regexes.clone());
            continue;
        }
        let patterns = settings.sampling.stop_patterns();
        if !patterns.is_empty() {
            let same = previous.and_then(|it| it.stop_regexes.clone()).filter(|it| it.patterns() == patterns);
            prompt.stop_regexes = Some(match same {
                Some(regexes) => regexes,
                None => Box::pin(compile(preparation, patterns)).await?,
            });
        }
        if !settings.sampling.banned_words().is_empty() {
            let encode = move |model: &ResolvedModel| encode(settings.sampling.banned_words(), model);
            prompt.bad_words = preparation.run(preparation.bytes, encode).await?;
        }
    }
    Ok(())
}

async fn compile(preparation: Preparation<'_>, patterns: &[String]) -> Result<Arc<StopRegexes>, ApiError> {
    let (most, most_bytes) = (limits::STOP_REGEXES, limits::STOP_REGEX_BYTES);
    require!(patterns.len() <= most, "stop_regex", "has more than {most} patterns");
    let bytes: usize = patterns.iter().map(String::len).sum();
    require!(bytes <= most_bytes, "stop_regex", "the patterns have more than {most_bytes} bytes together");
    let patterns = patterns.to_vec();
    let compile =
        move |_: &ResolvedModel| StopRegexes::new(&patterns).map_err(|reason| ApiError::invalid("stop_regex", reason));
    // Ignoring the case of a wide class takes milliseconds, so even short patterns count as long work.
    let regexes = preparation.run(BRIEF_BYTES + 1, compile).await?;
    preparation.memory.add(regexes.bytes())?;
    Ok(Arc::new(regexes))
}

/// Gives the tokens of each word as it starts a text, and as it follows a space.
fn encode(words: &[String], model: &ResolvedModel) -> Result<Arc<[Vec<u32>]>, ApiError> {
    let (most, most_bytes) = (limits::BAD_WORDS, limits::BAD_WORD_BYTES);
    require!(words.len() <= most, "bad_words", "has more than {most} words");
    let fits = |word: &String| (1..=most_bytes).contains(&word.len());
    require!(words.iter().all(fits), "bad_words", "each word must have 1 to {most_bytes} bytes");
    let tokenizer = model.tokenizer_for("bad_words")?;
    let mut spellings = Vec::new();
    for word in words {
        let bare = Some(word.trim_start()).filter(|bare| !bare.is_empty()).unwrap_or(word);
        for text in [bare, &format!(" {bare}")] {
            spellings.push(tokenizer.encode(text, false, usize::MAX).map_err(|error| text_error("bad_words", error))?);
        }
    }
    spellings.sort_unstable();
    spellings.dedup();
    Ok(spellings.into())
}
