//! Turns a model's name into a folder, downloading into the standard Hugging Face cache if need be.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use baton_model::Checkpoint;
use clap::Args;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// All that Baton reads besides the weights. A repository need not have each of them.
const SMALL_FILES: [&str; 11] = [
    CONFIG,
    TOKENIZER,
    SHARD_INDEX,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
];

#[derive(Args)]
pub struct DownloadArgs {
    /// A hub name such as HuggingFaceTB/SmolLM2-360M-Instruct
    model: String,
    /// A branch, tag or commit [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
}

/// `baton download`.
pub async fn download(args: DownloadArgs) -> Result<()> {
    let folder = resolve(&args.model, args.revision.as_deref()).await?;
    Ok(writeln!(stdout(), "{}", folder.display())?)
}

/// The folder that holds `model`, which is a folder itself or a hub name. A cached model needs no network.
pub async fn resolve(model: &str, revision: Option<&str>) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        ensure!(revision.is_none(), "--revision applies to hub names, and {model:?} is a folder");
        return Ok(model.into());
    }
    ensure!(!Path::new(model).exists(), "model {model:?} is a file: give the folder that holds {CONFIG}");
    ensure!(is_hub_name(model), "model {model:?} is neither a folder nor a hub name such as OWNER/NAME");
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(is_name_part), "--revision {revision:?} is not a branch, tag or commit");

    let repository = Repository { name: model, revision, cache: hf_hub::resolve_cache_dir() };
    match repository.cached() {
        Some(folder) if folder.join(TOKENIZER).exists() || is_offline() => Ok(folder),
        // Another program may have cached the weights alone, or the model may have no tokenizer.
        Some(folder) => Ok(repository.download().await.unwrap_or(folder)),
        None if is_offline() => Err(anyhow!("model {model} is not in the cache, and HF_HUB_OFFLINE is set")),
        None => repository.download().await,
    }
}

fn is_hub_name(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_name_part)
}

fn is_name_part(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed)
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

struct Repository<'a> {
    name: &'a str,
    revision: &'a str,
    cache: PathBuf,
}

impl Repository<'_> {
    fn folder(&self) -> PathBuf {
        self.cache.join(format!("models--{}", self.name.replace('/', "--")))
    }

    /// Weights are downloaded last, so a snapshot that has them all is whole.
    fn cached(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder().join("refs").join(self.revision));
        let snapshot = self.folder().join("snapshots").join(commit.as_deref().unwrap_or(self.revision).trim());
        let has_weights = weight_files(&snapshot).ok()?.iter().all(|file| snapshot.join(file).exists());
        (has_weights && snapshot.join(CONFIG).exists()).then_some(snapshot)
    }

    async fn download(&self) -> Result<PathBuf> {
        let _lock = self.lock().await.with_context(|| format!("cannot write to {}", self.cache.display()))?;
        let (owner, name) = hf_hub::split_id(self.name);
        let remote = HFClient::new().context("cannot set up the hub client")?.model(owner, name);

        let small_files = SMALL_FILES.map(String::from).to_vec();
        let request = remote.snapshot_download().revision(self.revision).allow_patterns(small_files);
        let snapshot = request.send().await.map_err(|error| self.explain(error))?;
        // Before gigabytes are fetched for a model that we cannot run.
        Checkpoint::check_config(&snapshot).with_context(|| format!("cannot serve {}", self.name))?;

        // The branch may move during a long download; the commit does not.
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned();
        for file in weight_files(&snapshot)? {
            let request = remote.download_file().revision(&commit).filename(&file).progress(Bar::new(&file));
            request.send().await.map_err(|error| self.explain(error))?;
        }
        Ok(snapshot)
    }

    /// Workers that start together take turns. The hub client's own lock gives up after ten seconds.
    async fn lock(&self) -> Result<File> {
        let locks = self.cache.join(".locks");
        fs::create_dir_all(&locks)?;
        let file = File::create(locks.join(format!("baton--{}.lock", self.name.replace('/', "--"))))?;
        Ok(tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await??)
    }

    fn explain(&self, error: HFError) -> anyhow::Error {
        let Self { name, revision, .. } = self;
        match error {
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                anyhow!("model {name} is not a folder, and the hub has no such model at revision {revision}")
            }
            // The hub answers alike for what is missing and for what is private.
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                anyhow!("model {name} is not a folder, and the hub refused it: check the name, or set HF_TOKEN")
            }
            HFError::EntryNotFound { path, .. } => anyhow!("model {name} has no {path}; Baton reads safetensors only"),
            other => anyhow!("cannot download model {name}: {other}"),
        }
    }
}

fn weight_files(snapshot: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct ShardIndex {
        weight_map: BTreeMap<String, String>,
    }

    let Ok(index) = fs::read(snapshot.join(SHARD_INDEX)) else {
        return Ok([WEIGHTS.to_owned()].into());
    };
    let index: ShardIndex = serde_json::from_slice(&index).with_context(|| format!("cannot read {SHARD_INDEX}"))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(is_name_part(shard), "{SHARD_INDEX} names {shard:?}, which is not a plain file name");
    }
    Ok(shards)
}

/// One file's progress: a bar on a terminal, and a log line elsewhere.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
            .expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Self(bar.with_message(file.to_owned()))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if self.0.is_hidden() => {
                tracing::info!(file = self.0.message(), bytes = total_bytes, "downloading");
            }
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish(),
        }
    }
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
