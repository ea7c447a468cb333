//! Keeps entries as files. Readers take no lock. Writers, of any process, lock the usage file that enforces the size
//! cap.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use baton_kv::PageName;
use rustix::fs::{Advice, fadvise};

use crate::backend::StoreBackend;

/// The wait is bounded, since a frozen worker may hold the lock for ever.
const LOCK_WAIT: Duration = Duration::from_secs(5);

enum EvictionLimit {
    Cap,
    /// The disk is full, so the entries may take no more than they do now.
    FullDisk,
}

/// The order of the fields sorts the least recently used first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EntryFile {
    last_use: SystemTime,
    bytes: u64,
    path: PathBuf,
}

pub struct FolderBackend {
    root: PathBuf,
    max_bytes: u64,
    entry_bytes: usize,
    /// Whether the usage file has been compared with the entries since this process started.
    audited: bool,
    buffer: Vec<u8>,
}

impl FolderBackend {
    pub fn open(path: &Path, max_bytes: u64, entry_bytes: usize) -> io::Result<Self> {
        if max_bytes < entry_bytes as u64 {
            return Err(io::Error::other(format!("a cap of {max_bytes} bytes holds no page of {entry_bytes}")));
        }
        let root = path.join("v1");
        UsageFile::open(&root)?;
        Ok(Self { root, max_bytes, entry_bytes, audited: false, buffer: Vec::new() })
    }

    fn path(&self, name: &PageName) -> PathBuf {
        let name = name.to_string();
        self.root.join(&name[..2]).join(name)
    }

    fn open_entry(&self, name: &PageName) -> io::Result<Option<File>> {
        let file = unless_absent(File::open(self.path(name)))?;
        if let Some(file) = &file {
            // This marks the entry as recently used. Only the file's owner may do so, and other users leave it to age.
            let _ = file.set_modified(SystemTime::now());
        }
        Ok(file)
    }

    /// Counts the entries' bytes and, if `incoming` more do not fit, removes the least recently used. Returns the bytes
    /// that are left. It frees a tenth of the limit, so that listing the folder costs about ten look-ups for each entry
    /// written.
    fn make_space(&self, incoming: u64, limit: EvictionLimit) -> io::Result<u64> {
        let mut entries = self.list()?;
        let mut used: u64 = entries.iter().map(|entry| entry.bytes).sum();
        let limit = match limit {
            EvictionLimit::Cap => self.max_bytes,
            EvictionLimit::FullDisk => used.min(self.max_bytes),
        };
        if used + incoming > limit {
            entries.sort_unstable();
            for EntryFile { bytes, path, .. } in entries {
                if used + incoming <= limit - limit / 10 {
                    break;
                }
                unless_absent(fs::remove_file(path))?;
                used -= bytes;
            }
        }
        Ok(used)
    }

    /// Lists the entries. Files that are not ours are neither counted nor removed.
    fn list(&self) -> io::Result<Vec<EntryFile>> {
        let mut entries = Vec::new();
        for shard in 0..=u8::MAX {
            for file in unless_absent(fs::read_dir(self.root.join(format!("{shard:02x}"))))?.into_iter().flatten() {
                let file = file?;
                let name = file.file_name();
                let ours = name.len() == 64 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
                if let Some(about) = unless_absent(file.metadata())?.filter(|about| ours && about.is_file()) {
                    entries.push(EntryFile { last_use: about.modified()?, bytes: about.len(), path: file.path() });
                }
            }
        }
        Ok(entries)
    }

    fn publish(&self, name: &PageName, entry: &[u8]) -> io::Result<()> {
        // Writers hold the usage file's lock, so one temporary name is enough, and the next write removes what a crash
        // left.
        let (incoming, path) = (self.root.join("incoming"), self.path(name));
        unless_absent(fs::remove_file(&incoming))?;
        let mut file = File::options().write(true).create_new(true).mode(0o660).open(&incoming)?;
        // There is no fsync, since an entry that a power cut tears fails its checksum.
        let published = file
            .write_all(entry)
            // The kernel's own stamp is too coarse to order entries.
            .and_then(|()| file.set_modified(SystemTime::now()))
            .and_then(|()| path.parent().map_or(Ok(()), make_folder))
            .and_then(|()| fs::rename(&incoming, &path));
        published.inspect_err(|_| drop(fs::remove_file(&incoming)))
    }
}

impl StoreBackend for FolderBackend {
    fn has(&mut self, names: &[PageName]) -> io::Result<Vec<bool>> {
        let whole = |file: File| file.metadata().is_ok_and(|about| about.len() == self.entry_bytes as u64);
        names.iter().map(|name| Ok(self.open_entry(name)?.is_some_and(whole))).collect()
    }

    fn get(&mut self, names: &[PageName], take: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
        let files: Vec<_> = names.iter().map_while(|name| self.open_entry(name).transpose()).collect();
        for file in files.iter().flatten() {
            // With this hint, the disk reads the whole batch at once.
            let _ = fadvise(file, 0, None, Advice::WillNeed);
        }
        self.buffer.resize(self.entry_bytes + 1, 0);
        for file in files {
            let length = read_up_to(file?, &mut self.buffer)?;
            if !take(&self.buffer[..length]) {
                break;
            }
        }
        Ok(())
    }

    fn set(&mut self, entries: &[(PageName, Vec<u8>)]) -> io::Result<()> {
        let usage = UsageFile::open(&self.root)?;
        usage.lock()?;
        for (name, entry) in entries {
            let bytes = entry.len() as u64;
            let used = match usage.read().filter(|used| self.audited && *used <= self.max_bytes - bytes) {
                Some(used) => used,
                None => self.make_space(bytes, EvictionLimit::Cap)?,
            };
            self.audited = true;
            // The usage is written first, so that a crash can only leave it too high, which the next count corrects.
            let write = |used: u64| usage.write(used + bytes).and_then(|()| self.publish(name, entry));
            match write(used) {
                Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                    write(self.make_space(bytes, EvictionLimit::FullDisk)?)?;
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn remove(&mut self, name: &PageName) -> io::Result<()> {
        unless_absent(fs::remove_file(self.path(name))).map(drop)
    }
}

/// The file that holds the number of bytes in use, followed by its complement so that damage shows. Closing it releases
/// its lock.
struct UsageFile(File);

impl UsageFile {
    fn open(root: &Path) -> io::Result<Self> {
        make_folder(root)?;
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o660)
            .open(root.join("ledger"))
            .map(Self)
    }

    fn lock(&self) -> io::Result<()> {
        let started = Instant::now();
        loop {
            match self.0.try_lock() {
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_WAIT => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other("another worker keeps the folder locked"));
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    fn read(&self) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        self.0.read_exact_at(words.as_flattened_mut(), 0).ok()?;
        let [used, complement] = words.map(u64::from_le_bytes);
        (used == !complement).then_some(used)
    }

    fn write(&self, used: u64) -> io::Result<()> {
        self.0.write_all_at([used, !used].map(u64::to_le_bytes).as_flattened(), 0)
    }
}

/// Pages reveal prompts, so other users get no access.
fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o770).create(path)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn read_up_to(mut file: File, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match file.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(count) => length += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}
