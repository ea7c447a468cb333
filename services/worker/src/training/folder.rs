//! `--weights-dir`: the only place from which a call may have weights read.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use anyhow::ensure;

/// The most entries that a checkpoint's folder and its subfolders may have together.
const MAX_ENTRIES: usize = 100_000;
/// Only such files are ever read from a subfolder. Trainers keep links to their logs in others.
const READ_FROM_SUBFOLDERS: [&str; 3] = ["json", "jinja", "safetensors"];

#[derive(Clone)]
pub struct WeightsFolder(Option<PathBuf>);

impl WeightsFolder {
    pub fn new(folder: Option<PathBuf>) -> anyhow::Result<Self> {
        if let Some(folder) = &folder {
            ensure!(folder.is_dir(), "--weights-dir {} is not a folder", folder.display());
        }
        Ok(Self(folder))
    }

    /// Finds the checkpoint at `path`, which is absolute or relative to the folder. It may block on storage.
    pub fn locate(&self, path: &str) -> Result<PathBuf, String> {
        let given = self.0.as_ref().ok_or("it was started without --weights-dir")?;
        let root = given.canonicalize().map_err(|error| format!("cannot read --weights-dir: {error}"))?;
        let outside = || format!("{path:?} does not lie within --weights-dir");
        let joined = root.join(Path::new(path).strip_prefix(given).unwrap_or(Path::new(path)));
        let folder = joined.canonicalize().map_err(|error| {
            // What exists outside the folder is not the caller's to learn.
            let seems_inside = joined.starts_with(&root) && joined.components().all(|it| it != Component::ParentDir);
            if seems_inside { format!("cannot read {path:?} in --weights-dir: {error}") } else { outside() }
        })?;
        if !folder.starts_with(&root) {
            return Err(outside());
        }
        match stray_entry(&root, &folder).map_err(|error| format!("cannot read the folder {path:?}: {error}"))? {
            Some(entry) => {
                let name = entry.strip_prefix(&folder).unwrap_or(&entry);
                Err(format!("{name:?} in {path:?} is not a file within --weights-dir"))
            }
            None => Ok(folder),
        }
    }
}

/// Finds an entry that loading could read, and that leads out of `root` or is a pipe or a device.
fn stray_entry(root: &Path, folder: &Path) -> io::Result<Option<PathBuf>> {
    let mut entries = paths(fs::read_dir(folder)?);
    let nested = paths(entries.iter().flat_map(fs::read_dir).flatten());
    if entries.len() + nested.len() > MAX_ENTRIES {
        return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
    }
    let is_read = |entry: &PathBuf| READ_FROM_SUBFOLDERS.iter().any(|kind| entry.extension() == Some(OsStr::new(kind)));
    entries.extend(nested.into_iter().filter(is_read));
    // A link that leads nowhere cannot be read at all.
    let is_stray = |target: PathBuf| !(target.is_dir() || (target.starts_with(root) && target.is_file()));
    Ok(entries.into_iter().find(|entry| entry.canonicalize().is_ok_and(is_stray)))
}

fn paths(entries: impl Iterator<Item = io::Result<fs::DirEntry>>) -> Vec<PathBuf> {
    entries.flatten().map(|entry| entry.path()).take(MAX_ENTRIES + 1).collect()
}
