//! Turns a model's name into a folder, downloading into the standard Hugging Face cache if need be.

mod blob;
mod cache;
mod remote;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use baton_engine::Checkpoint;
use baton_worker::{EngineArgs, ModelFolders};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::MultiProgress;
use serde::Deserialize;

use self::cache::{HubCache, is_set};
use self::remote::{ListedFile, Remote, RetryPolicy};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
/// Many repositories have these two beside a `tokenizer.json`, which makes them needless.
const PIECES: &str = "tokenizer.model";
const PIECES_ADDED: &str = "added_tokens.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
/// How many files are fetched at once.
const PARALLEL_FILES: usize = 4;

/// All that Baton reads besides the weights. A repository need not have each of them. `*` stands for a name.
const SMALL_FILES: [&str; 24] = [
    CONFIG,
    TOKENIZER,
    "tiktoken.model",
    "qwen.tiktoken",
    "tokenizer.tok.json",
    PIECES,
    PIECES_ADDED,
    SHARD_INDEX,
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "vit/*/config.json",
    "vit/*/preprocessor_config.json",
    "modules.json",
    "*_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

#[derive(Args)]
pub struct DownloadArgs {
    /// A hub name such as HuggingFaceTB/SmolLM2-360M-Instruct
    model: String,
    /// A branch, tag or commit [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
}

/// Runs `baton download`.
pub async fn download(args: DownloadArgs) -> Result<()> {
    let folder = resolve(&args.model, args.revision.as_deref()).await?;
    Ok(writeln!(stdout(), "{}", folder.display())?)
}

/// Finds the model and the one that `--speculate` names, downloading them if need be.
pub async fn folders(model: &str, engine: &EngineArgs) -> Result<ModelFolders> {
    let model = resolve(model, engine.revision.as_deref()).await?;
    let draft = match engine.speculation_model() {
        Some(draft) => Some(resolve(draft, None).await.context("--speculate")?),
        None => None,
    };
    Ok(ModelFolders::new(engine, model, draft))
}

/// Returns the revision to look for on the hub, or `None` if `model` is a folder.
fn hub_revision<'a>(model: &str, revision: Option<&'a str>) -> Result<Option<&'a str>> {
    if Path::new(model).is_dir() {
        ensure!(revision.is_none(), "--revision applies to hub names, and {model:?} is a folder");
        return Ok(None);
    }
    ensure!(!Path::new(model).exists(), "model {model:?} is a file: give the folder that holds {CONFIG}");
    ensure!(is_hub_name(model), "model {model:?} is neither a folder nor a hub name such as OWNER/NAME");
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(is_name_part), "--revision {revision:?} is not a branch, tag or commit");
    Ok(Some(revision))
}

/// A folder with all of `model`'s files but its weights.
pub async fn small_files(model: &str, revision: Option<&str>) -> Result<PathBuf> {
    let Some(on_hub) = hub_revision(model, revision)? else { return Ok(model.into()) };
    let cache = HubCache::of(model)?;
    if is_set("HF_HUB_OFFLINE") || has_weights(&cache.snapshot(&cache.commit(on_hub))) {
        return resolve(model, revision).await;
    }
    let _lock = cache.lock().await?;
    let (commit, _) = fetch_and_check(&cache, &Remote::new(model, RetryPolicy::Retry)?, on_hub).await?;
    Ok(cache.snapshot(&commit))
}

/// Like [`small_files`], but the model need not be one that Baton can run.
pub async fn text_folder(model: &str, revision: Option<&str>) -> Result<PathBuf> {
    let Some(revision) = hub_revision(model, revision)? else { return Ok(model.into()) };
    let cache = HubCache::of(model)?;
    let mut commit = cache.commit(revision);
    if is_set("HF_HUB_OFFLINE") {
        let is_cached = cache.snapshot(&commit).join(CONFIG).exists();
        ensure!(is_cached, "model {model} is not in the cache, and HF_HUB_OFFLINE is set");
    } else if !cache.is_complete(&commit, &SMALL_FILES) {
        let _lock = cache.lock().await?;
        (commit, _) = fetch_small_files(&cache, &Remote::new(model, RetryPolicy::Retry)?, &commit).await?;
        cache.complete(revision, &commit, &SMALL_FILES)?;
    }
    Ok(cache.snapshot(&commit))
}

/// The folder that holds `model`, which is a folder itself or a hub name. A cached model needs no network.
async fn resolve(model: &str, revision: Option<&str>) -> Result<PathBuf> {
    let Some(revision) = hub_revision(model, revision)? else { return Ok(model.into()) };
    let cache = HubCache::of(model)?;
    let commit = cache.commit(revision);
    let snapshot = cache.snapshot(&commit);
    if !has_weights(&snapshot) {
        ensure!(!is_set("HF_HUB_OFFLINE"), "model {model} is not in the cache, and HF_HUB_OFFLINE is set");
        return fetch(&cache, &Remote::new(model, RetryPolicy::Retry)?, revision).await;
    }
    // Other programs fetch only the files that they need, so the hub is asked once for what may be missing.
    if !cache.is_complete(&commit, &SMALL_FILES)
        && !is_set("HF_HUB_OFFLINE")
        && let Err(error) = fetch(&cache, &Remote::new(model, RetryPolicy::Once)?, &commit).await
    {
        crate::process::warn(format!("using the cached files of {model}, which may not be all of them: {error:#}"));
    }
    Ok(snapshot)
}

fn is_hub_name(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_name_part)
}

fn is_name_part(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed)
}

fn is_small_file(path: &str) -> bool {
    SMALL_FILES.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => {
            path.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)).is_some_and(is_name_part)
        }
        None => path == *pattern,
    })
}

fn has_weights(snapshot: &Path) -> bool {
    let has = |file: &str| snapshot.join(file).exists();
    let mut files = fs::read_dir(snapshot).into_iter().flatten().flatten();
    // Nothing lists the files of a sliced checkpoint, but they all enter the snapshot once the last has arrived.
    let is_sliced = files.any(|file| Checkpoint::is_sliced_file(&file.file_name().to_string_lossy()));
    has(CONFIG)
        && (has(WEIGHTS) || is_sliced || shards(snapshot).is_ok_and(|shards| shards.iter().all(|shard| has(shard))))
}

/// Returns the revision's commit, and the list of all its files.
async fn fetch_small_files(cache: &HubCache, remote: &Remote, revision: &str) -> Result<(String, Vec<ListedFile>)> {
    // The branch may move during a long download; the commit does not.
    let commit = remote.commit(revision).await?;
    let listing = remote.list(&commit).await?;
    listed(remote, &listing, CONFIG)?;
    let needless: &[&str] = if listed(remote, &listing, TOKENIZER).is_ok() { &[PIECES, PIECES_ADDED] } else { &[] };
    let wanted = listing.iter().filter(|file| is_small_file(&file.path) && !needless.contains(&file.path.as_str()));
    fetch_files(cache, remote, &commit, wanted.collect()).await?;
    Ok((commit, listing))
}

/// Like [`fetch_small_files`], but refuses a model that Baton cannot run.
async fn fetch_and_check(cache: &HubCache, remote: &Remote, revision: &str) -> Result<(String, Vec<ListedFile>)> {
    let (commit, listing) = fetch_small_files(cache, remote, revision).await?;
    // This is checked first, so that gigabytes are not fetched for a model that we cannot run.
    Checkpoint::check_config(cache.snapshot(&commit)).with_context(|| format!("cannot serve {}", remote.name))?;
    if listed(remote, &listing, SHARD_INDEX).is_err() && sliced_files(&listing).is_empty() {
        listed(remote, &listing, WEIGHTS)?;
    }
    Ok((commit, listing))
}

fn sliced_files(listing: &[ListedFile]) -> Vec<&ListedFile> {
    listing.iter().filter(|file| is_name_part(&file.path) && Checkpoint::is_sliced_file(&file.path)).collect()
}

fn listed<'a>(remote: &Remote, listing: &'a [ListedFile], path: &str) -> Result<&'a ListedFile> {
    let found = listing.iter().find(|file| file.path == path);
    found.ok_or_else(|| anyhow!("model {} has no {path}; Baton reads only checkpoints in safetensors", remote.name))
}

async fn fetch(cache: &HubCache, remote: &Remote, revision: &str) -> Result<PathBuf> {
    let _lock = cache.lock().await?;
    let (commit, listing) = fetch_and_check(cache, remote, revision).await?;
    let (snapshot, find) = (cache.snapshot(&commit), |path: &str| listed(remote, &listing, path));
    // Like transformers, and like the loader, this prefers the single file to an index that was left beside it.
    let weights: Result<_> = match find(WEIGHTS) {
        Err(_) if find(SHARD_INDEX).is_err() => Ok(sliced_files(&listing)),
        Err(_) => shards(&snapshot)?.iter().map(|shard| find(shard)).collect(),
        Ok(file) => Ok(vec![file]),
    };
    fetch_files(cache, remote, &commit, weights?).await?;
    cache.complete(revision, &commit, &SMALL_FILES)?;
    Ok(snapshot)
}

async fn fetch_files(cache: &HubCache, remote: &Remote, commit: &str, files: Vec<&ListedFile>) -> Result<()> {
    // Files with equal contents share a blob, which only one download may write.
    let by_blob: BTreeMap<_, _> = files.iter().map(|file| (file.hash(), *file)).collect();
    let bars = MultiProgress::new();
    let downloads: Vec<_> =
        by_blob.into_values().map(|file| blob::fetch(remote, commit, file, cache.blob(file.hash()), &bars)).collect();
    stream::iter(downloads).buffer_unordered(PARALLEL_FILES).try_collect::<()>().await?;
    files.iter().try_for_each(|file| cache.link(commit, &file.path, file.hash()))
}

fn shards(snapshot: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct ShardIndex {
        weight_map: BTreeMap<String, String>,
    }

    let index = fs::read(snapshot.join(SHARD_INDEX))?;
    let index: ShardIndex = baton_json::parse(&index).with_context(|| format!("cannot read {SHARD_INDEX}"))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(is_name_part(shard), "{SHARD_INDEX} names {shard:?}, which is not a plain file name");
    }
    Ok(shards)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_names() {
        for name in ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B"] {
            assert!(is_hub_name(name), "{name}");
        }
        for name in ["", "/models/x", "./x", "../x", "~/x", "a/b/c", "a/", "a b/c"] {
            assert!(!is_hub_name(name), "{name}");
        }
    }
}
