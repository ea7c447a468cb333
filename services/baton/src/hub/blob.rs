//! Downloads one file, going on from where an earlier attempt stopped. It gets its name in the cache once its hash is right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::digest;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::StatusCode;

use super::remote::{HubFailure, ListedFile, Remote, is_hash};

pub async fn fetch(
    remote: &Remote,
    commit: &str,
    file: &ListedFile,
    blob: PathBuf,
    bars: &MultiProgress,
) -> Result<()> {
    // For a large file the size is enough. Hashing all weights again would take minutes, and an error page in their
    // place has another size.
    let has_size = fs::metadata(&blob).is_ok_and(|found| found.len() == file.size);
    if has_size && (file.is_large() || has_hash(&blob, file).await?) {
        return Ok(());
    }
    if !is_hash(file.hash()) {
        // A gated model's hashes are hidden from those who may not fetch it, and the refusal says more.
        if let Err(HubFailure::Final(refusal)) = remote.open(commit, &file.path, 0).await {
            return Err(refusal);
        }
        return Err(anyhow!("the hub lists no hash for {} of {}", file.path, remote.name));
    }

    let (partial, bar) = (blob.with_extension("baton-incomplete"), progress_bar(file, bars));
    let (mut failures, mut furthest) = (0, 0);
    while let Err(failure) = receive(remote, commit, file, &partial, &bar).await {
        failures = if bar.position() > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(bar.position());
        remote.recover(failure, failures).await?;
    }
    fs::rename(&partial, &blob).with_context(|| format!("cannot write {}", blob.display()))
}

async fn receive(
    remote: &Remote,
    commit: &str,
    file: &ListedFile,
    partial: &Path,
    bar: &ProgressBar,
) -> Result<(), HubFailure> {
    let unwritable = |error: io::Error| HubFailure::Final(anyhow!("cannot write {}: {error}", partial.display()));
    let mut output = File::options().create(true).append(true).open(partial).map_err(unwritable)?;
    bar.set_position(output.metadata().map_err(unwritable)?.len());
    if bar.position() < file.size {
        let mut response = remote.open(commit, &file.path, bar.position()).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            output.set_len(0).map_err(unwritable)?;
            bar.set_position(0);
        }
        while bar.position() <= file.size
            && let Some(chunk) = response.chunk().await?
        {
            output.write_all(&chunk).map_err(unwritable)?;
            bar.inc(chunk.len() as u64);
        }
    }
    if !has_hash(partial, file).await.map_err(HubFailure::Final)? {
        fs::remove_file(partial).map_err(unwritable)?;
        return Err(HubFailure::Transient(anyhow!("{} arrived with another hash than the hub lists", file.path), None));
    }
    output.sync_all().map_err(unwritable)
}

async fn has_hash(path: &Path, file: &ListedFile) -> Result<bool> {
    let mut hash =
        digest::Context::new(if file.is_large() { &digest::SHA256 } else { &digest::SHA1_FOR_LEGACY_USE_ONLY });
    if !file.is_large() {
        hash.update(format!("blob {}\0", file.size).as_bytes());
    }
    let mut input = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let hashing = tokio::task::spawn_blocking(move || {
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = input.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        io::Result::Ok(hash.finish())
    });
    let found: String = hashing.await??.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found == file.hash())
}

/// Shows a bar on a terminal. Elsewhere it logs a line if the file is large.
fn progress_bar(file: &ListedFile, bars: &MultiProgress) -> ProgressBar {
    if bars.is_hidden() && file.is_large() {
        tracing::info!(file = file.path, bytes = file.size, "downloading");
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(file.size).with_style(style.expect("the template is valid"));
    bars.add(bar.with_message(file.path.clone()).with_finish(ProgressFinish::AndClear))
}
