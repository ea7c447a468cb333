//! Settings that live in files, such as keys and certificates, and follow those files while the process runs.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use crate::SetupError;

/// Contents are compared, since neither times nor events tell of every change: Kubernetes swaps a link above the file.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A value that is made again whenever its files change. Clones share it, and the watching ends with the last one.
pub struct Watched<T>(Arc<RwLock<WatchedState<T>>>);

struct WatchedState<T> {
    value: Arc<T>,
    refusal: Option<String>,
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Watched<T> {
    /// Makes the value from `files`, each given with the flag that names it. `parse` gets their contents in the same
    /// order, now and after each change, then on a thread of its own. Its error should name the flag, and goes to the
    /// log. An error now is returned; after a later one the value stays as it was.
    pub fn load<const N: usize>(
        files: [(&'static str, &Path); N],
        mut parse: impl FnMut([&[u8]; N]) -> Result<T, String> + Send + 'static,
    ) -> Result<Self, SetupError> {
        let files = WatchedFiles::open(files);
        let value = files.parse(&mut parse).map_err(SetupError)?;
        let watched = Self(Arc::new(RwLock::new(WatchedState { value: Arc::new(value), refusal: None })));
        let shared = Arc::downgrade(&watched.0);
        let thread = std::thread::Builder::new().name("watch-files".into());
        thread.spawn(move || follow(files, parse, &shared)).map_err(|error| SetupError::new("a thread", &error))?;
        Ok(watched)
    }

    /// The last good value.
    pub fn current(&self) -> Arc<T> {
        self.0.read().value.clone()
    }

    /// Why the files, as they are now, are not in use.
    pub fn refusal(&self) -> Option<String> {
        self.0.read().refusal.clone()
    }
}

fn follow<T, const N: usize>(
    mut files: WatchedFiles<N>,
    mut parse: impl FnMut([&[u8]; N]) -> Result<T, String>,
    shared: &Weak<RwLock<WatchedState<T>>>,
) {
    let flags = files.names.each_ref().map(|(flag, _)| *flag).join(", ");
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let Some(shared) = shared.upgrade() else { return };
        if !files.have_changed() {
            continue;
        }
        match files.parse(&mut parse) {
            Ok(value) => {
                let _old =
                    std::mem::replace(&mut *shared.write(), WatchedState { value: Arc::new(value), refusal: None });
                tracing::info!("reloaded {flags}");
            }
            Err(cause) => {
                tracing::warn!("a change was refused, and what was loaded before stays in use: {cause}");
                shared.write().refusal = Some(cause);
            }
        }
    }
}

/// A file's bytes, or why they could not be read.
type FileContents = Result<Vec<u8>, String>;

struct WatchedFiles<const N: usize> {
    names: [(&'static str, PathBuf); N],
    last_look: [FileContents; N],
    settled: [FileContents; N],
}

impl<const N: usize> WatchedFiles<N> {
    fn open(names: [(&'static str, &Path); N]) -> Self {
        let settled = names.map(|(flag, path)| read(flag, path));
        Self { names: names.map(|(flag, path)| (flag, path.to_owned())), last_look: settled.clone(), settled }
    }

    /// Reports a change once, when two reads in a row agree on it. The first half of a file that is being written often
    /// parses too.
    fn have_changed(&mut self) -> bool {
        let look: [FileContents; N] = std::array::from_fn(|index| {
            let (flag, path) = &self.names[index];
            // A pipe, such as a shell's `<(...)`, can be read only once.
            let is_pipe = path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
            if is_pipe { self.settled[index].clone() } else { read(flag, path) }
        });
        let has_changed = look == self.last_look && look != self.settled;
        if has_changed {
            self.settled.clone_from(&look);
        }
        self.last_look = look;
        has_changed
    }

    fn parse<T>(&self, parse: impl FnOnce([&[u8]; N]) -> Result<T, String>) -> Result<T, String> {
        let mut contents = [&[][..]; N];
        for (bytes, file) in contents.iter_mut().zip(&self.settled) {
            let file = file.as_ref()?;
            *bytes = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        }
        parse(contents)
    }
}

fn read(flag: &str, path: &Path) -> FileContents {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 > MAX_FILE_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        outcome => outcome.map(|_| bytes),
    }
    .map_err(|error| format!("cannot read {flag} {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_counts_once_and_only_after_the_file_has_stopped_changing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys");
        std::fs::write(&path, "old").unwrap();
        let mut files = WatchedFiles::open([("--keys", &path)]);
        assert!(!files.have_changed());
        for part in ["", "\u{feff}ne", "\u{feff}new"] {
            std::fs::write(&path, part).unwrap();
            assert!(!files.have_changed());
        }
        assert_eq!([files.have_changed(), files.have_changed()], [true, false]);
        assert_eq!(files.parse(|[bytes]| Ok(bytes.to_vec())).unwrap(), b"new");

        std::fs::remove_file(&path).unwrap();
        assert_eq!([(); 3].map(|()| files.have_changed()), [false, true, false]);
        assert!(files.parse(|_| Ok(())).unwrap_err().starts_with("cannot read --keys "));
    }
}
