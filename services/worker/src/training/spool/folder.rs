//! A worker's own folder within `--weights-spool`, in which each copy of a checkpoint is named by its digest.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_wire::internal::SpooledFile;

/// The folders' names carry the version of their layout.
const PREFIX: &str = "baton-v1-";
const MAX_WORKERS: usize = 1024;
const INCOMING: &str = "incoming";
const MAX_FILES: usize = 4096;
/// Settings, tokenizers and templates have these endings.
const SMALL_KINDS: [&str; 4] = [".json", ".jinja", ".txt", ".model"];
/// Yi-VL keeps settings in a folder within this one.
const VISION_TOWERS: &str = "vit/";

pub struct SpoolFolder {
    path: PathBuf,
    _lock: File,
}

impl SpoolFolder {
    /// Takes the first folder that no live worker has, with whatever an earlier worker left in it.
    pub fn claim(root: &Path) -> Result<Self> {
        for number in 0..MAX_WORKERS {
            let path = root.join(format!("{PREFIX}{number}"));
            fs::create_dir_all(&path)?;
            let lock = File::create(path.with_extension("lock"))?;
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock: lock }),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        bail!("{MAX_WORKERS} workers use it already")
    }

    /// Says where the copy with this digest is, or would be.
    pub fn copy(&self, digest: &str) -> Result<PathBuf> {
        let is_digest = (1..=64).contains(&digest.len()) && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_digest, "`{digest:.64}` is not a digest");
        Ok(self.path.join(digest))
    }

    /// Deletes every copy but `kept`, and gives an empty folder for a new one.
    pub fn make_room(&self, kept: &str) -> Result<PathBuf> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_name() != kept {
                fs::remove_dir_all(entry.path())?;
            }
        }
        let incoming = self.path.join(INCOMING);
        fs::create_dir(&incoming)?;
        Ok(incoming)
    }

    /// Gives the new copy its name, under which peers can have it.
    pub fn publish(&self, digest: &str) -> Result<()> {
        let (incoming, copy) = (self.path.join(INCOMING), self.copy(digest)?);
        if copy.exists() {
            fs::remove_dir_all(&copy)?;
        }
        Ok(fs::rename(incoming, copy)?)
    }

    /// Frees the space of a new copy that has failed.
    pub fn abandon(&self) {
        let _ = fs::remove_dir_all(self.path.join(INCOMING));
    }
}

/// Whether a worker may need a file of this name. A trainer's optimizer states are far larger than the weights.
pub fn is_checkpoint_file(name: &str) -> bool {
    let parts: Vec<&str> = name.split('/').collect();
    // Mistral publishes a second copy of the weights under this name, which is not loaded.
    let is_weights = parts.len() == 1 && name.ends_with(".safetensors") && !name.starts_with("consolidated");
    let is_small = parts.len() <= 2 + usize::from(name.starts_with(VISION_TOWERS))
        && SMALL_KINDS.iter().any(|kind| name.ends_with(kind));
    (is_weights || is_small) && parts.iter().all(|part| !part.is_empty() && !part.starts_with('.'))
}

pub fn list_files(checkpoint: &Path) -> Result<Vec<SpooledFile>> {
    let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(prefix) = folders.pop() {
        for entry in fs::read_dir(checkpoint.join(&prefix))? {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if ["", VISION_TOWERS].contains(&prefix.as_str()) && entry.file_type()?.is_dir() {
                folders.push(name + "/");
            } else if is_checkpoint_file(&name) {
                match fs::metadata(entry.path()) {
                    Ok(found) if found.is_file() => files.push(SpooledFile { name, bytes: found.len() }),
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                    _ => {}
                }
            }
            ensure!(files.len() + folders.len() <= MAX_FILES, "it has more than {MAX_FILES} files");
        }
    }
    Ok(files)
}

/// Creates the files in `folder`, empty, unless one has a name that no checkpoint needs or the disk lacks room.
pub fn create_files(folder: &Path, files: &[SpooledFile]) -> Result<()> {
    ensure!(files.len() <= MAX_FILES, "it has more than {MAX_FILES} files");
    let disk = rustix::fs::statvfs(folder)?;
    let needed = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.bytes));
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    ensure!(needed <= free, "it has {needed} bytes, and --weights-spool has room for {free}");
    for SpooledFile { name, .. } in files {
        ensure!(is_checkpoint_file(name), "`{name:.200}` is no file of a checkpoint");
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        File::create(path)?;
    }
    Ok(())
}

pub fn copy_files(checkpoint: &Path, to: &Path) -> Result<()> {
    let files = list_files(checkpoint)?;
    create_files(to, &files)?;
    for SpooledFile { name, .. } in &files {
        fs::copy(checkpoint.join(name), to.join(name)).with_context(|| format!("cannot copy {name}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    #[test]
    fn live_workers_have_folders_of_their_own_with_two_copies_at_most() {
        let root = TempDir::new().unwrap();
        let (first, second) = (SpoolFolder::claim(root.path()).unwrap(), SpoolFolder::claim(root.path()).unwrap());
        assert_ne!(first.path, second.path);
        for digest in ["aa", "bb", "cc"] {
            first.make_room("aa").unwrap();
            first.publish(digest).unwrap();
        }
        assert_eq!(["aa", "bb", "cc"].map(|digest| first.copy(digest).unwrap().exists()), [true, false, true]);
        assert!(["", "..", "../aa", INCOMING].iter().all(|name| first.copy(name).is_err()));
    }

    #[test]
    fn only_the_files_of_a_checkpoint_are_copied_or_created() {
        let (from, to) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let wanted = ["1_Pooling/config.json", "config.json", "model.safetensors", "vit/clip/config.json"];
        let others = ["optimizer.pt", "step-1/model.safetensors", ".cache/notes.json", "a/b/config.json"];
        for name in wanted.iter().chain(&others) {
            fs::create_dir_all(from.path().join(name).parent().unwrap()).unwrap();
            fs::write(from.path().join(name), name).unwrap();
        }
        copy_files(from.path(), to.path()).unwrap();
        assert!(wanted.iter().all(|name| fs::read(to.path().join(name)).unwrap() == name.as_bytes()));
        assert!(others.iter().all(|name| !to.path().join(name).exists()));

        let create =
            |name: &str, bytes| create_files(&to.path().join("1_Pooling"), &[SpooledFile { name: name.into(), bytes }]);
        assert!(create("../config.json", 1).is_err() && !is_checkpoint_file("/config.json"));
        assert!(create("big.safetensors", u64::MAX).unwrap_err().to_string().contains("has room for"));
    }
}
