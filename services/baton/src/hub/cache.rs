//! One model's folder in the cache that Hugging Face's tools share: blobs named by hash, and snapshots of links to them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// This folder holds a file for each commit that Baton has completed, which lists the small files that it looked for.
const MARKS: &str = ".baton-v1";

pub fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

pub fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub struct HubCache {
    folder: PathBuf,
    lock: PathBuf,
}

impl HubCache {
    pub fn of(model: &str) -> Result<Self> {
        let root = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let root = root.or_else(|| Some(home()?.join("hub"))).context("there is no home folder: set HF_HOME")?;
        let name = model.replace('/', "--");
        Ok(Self { folder: root.join(format!("models--{name}")), lock: root.join(format!(".locks/baton--{name}.lock")) })
    }

    /// The commit at which a branch or tag was first fetched, or else the revision itself.
    pub fn commit(&self, revision: &str) -> String {
        fs::read_to_string(self.folder.join("refs").join(revision)).as_deref().unwrap_or(revision).trim().to_owned()
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Locks the model's folder, so that workers that start together take turns. The holder's own timeouts bound the
    /// wait.
    pub async fn lock(&self) -> Result<File> {
        let file = fs::create_dir_all(self.folder.join("blobs")).and_then(|()| create_folder_of(&self.lock));
        let file = file.and_then(|()| File::create(&self.lock)).with_context(|| self.cannot_write())?;
        Ok(tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await??)
    }

    pub fn link(&self, commit: &str, path: &str, hash: &str) -> Result<()> {
        let blob = format!("{}blobs/{hash}", "../".repeat(1 + path.split('/').count()));
        self.replace(&self.snapshot(commit).join(path), |partial| symlink(blob, partial))
    }

    pub fn is_complete(&self, commit: &str, small_files: &[&str]) -> bool {
        let mark = fs::read_to_string(self.folder.join(MARKS).join(commit));
        mark.is_ok_and(|mark| small_files.iter().all(|file| mark.lines().any(|line| line == *file)))
    }

    pub fn complete(&self, revision: &str, commit: &str, small_files: &[&str]) -> Result<()> {
        if revision != commit {
            self.replace(&self.folder.join("refs").join(revision), |partial| fs::write(partial, commit))?;
        }
        self.replace(&self.folder.join(MARKS).join(commit), |partial| fs::write(partial, small_files.join("\n")))
    }

    /// Replaces a file in one step, since readers take no lock.
    fn replace(&self, path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let partial = self.folder.join(".baton-draft");
        let _ = fs::remove_file(&partial);
        let written = create_folder_of(path).and_then(|()| write(&partial));
        written.and_then(|()| fs::rename(&partial, path)).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.folder.display())
    }
}

fn create_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
