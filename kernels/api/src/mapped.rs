//! Maps checkpoint files, so that they are read through the page cache without a copy.
//!
//! A trainer may cut a file short while it is mapped, and reading past its new end raises `SIGBUS`. That must not end a
//! worker that serves, so the mapping then turns into zeros, and its reader asks afterwards whether it was intact.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::{File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};

#[derive(Debug)]
pub struct MappedFile {
    bytes: Mmap,
    version: FileVersion,
    file: File,
    modified: SystemTime,
}

/// Tells a file from every other on its machine, and from itself after a change.
#[derive(Clone, Copy, Debug, Hash)]
pub struct FileVersion {
    place: [u64; 2],
    bytes: u64,
    /// This is the inode's change time, which no program can set back as it can the modification time.
    changed: [i64; 2],
}

impl From<Metadata> for FileVersion {
    fn from(file: Metadata) -> Self {
        Self { place: [file.dev(), file.ino()], bytes: file.len(), changed: [file.ctime(), file.ctime_nsec()] }
    }
}

impl MappedFile {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let modified = metadata.modified()?;
        // SAFETY: the mapping is only read. No program can stop another from rewriting a mapped file, but its bytes are
        // only ever taken as numbers, and indices made from them are checked where they are used.
        let bytes = unsafe { Mmap::map(&file)? };
        watch(&bytes);
        Ok(Self { bytes, version: metadata.into(), file, modified })
    }

    /// Tells whether all that has been read so far is what the file held when it was opened. Deleting it changes nothing.
    pub fn is_intact(&self) -> bool {
        let is_same = |now: Metadata| now.len() == self.version.bytes && now.modified().ok() == Some(self.modified);
        let has_faulted = mappings().iter().any(|it| it.start == self.bytes.as_ptr() as usize && it.has_faulted);
        !has_faulted && self.file.metadata().is_ok_and(is_same)
    }

    pub fn version(&self) -> FileVersion {
        self.version
    }

    /// Drops a range's pages from this process's resident memory. The bytes stay readable.
    pub fn release(&self, range: Range<usize>) {
        if range.start < range.end && range.end <= self.bytes.len() {
            // SAFETY: dropped pages of a read-only file mapping come back with the same contents.
            let _ = unsafe { self.bytes.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        mappings().retain(|mapping| mapping.start != self.bytes.as_ptr() as usize);
    }
}

struct WatchedMapping {
    start: usize,
    bytes: usize,
    has_faulted: bool,
}

/// Nothing reads a mapping under this lock, so a thread whose read faults never holds it already.
fn mappings() -> MutexGuard<'static, Vec<WatchedMapping>> {
    static MAPPINGS: Mutex<Vec<WatchedMapping>> = Mutex::new(Vec::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch(mapping: &Mmap) {
    static HANDLER: Once = Once::new();
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    HANDLER.call_once(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_bus_error as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    });
    mappings().push(WatchedMapping { start: mapping.as_ptr() as usize, bytes: mapping.len(), has_faulted: false });
}

/// Puts zeros in place of the mapping whose read failed, after which the read is tried again. Any other `SIGBUS` ends
/// the process, as it would without this.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, and the zeros replace only a mapping that is listed, and so alive.
    unsafe {
        if (*info).si_code == libc::BUS_ADRERR {
            let (address, mut mappings) = ((*info).si_addr() as usize, mappings());
            if let Some(mapping) = mappings.iter_mut().find(|it| (it.start..it.start + it.bytes).contains(&address)) {
                mapping.has_faulted = true;
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                let zeros = libc::mmap(mapping.start as *mut c_void, mapping.bytes, libc::PROT_READ, flags, -1, 0);
                if zeros != libc::MAP_FAILED {
                    return;
                }
            }
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros_and_is_not_intact_while_a_deleted_one_is() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["cut", "deleted"].map(|name| folder.path().join(name));
        let [cut, deleted] = paths.each_ref().map(|path| {
            std::fs::write(path, vec![7; 1 << 20]).unwrap();
            MappedFile::open(path).unwrap()
        });
        let file = File::create(&paths[0]).unwrap();
        std::fs::remove_file(&paths[1]).unwrap();
        assert_eq!([&cut, &deleted].map(|file| (file[500_000], file.is_intact())), [(0, false), (7, true)]);
        // The failed read counts even if the file looks as it did.
        file.set_len(1 << 20).and_then(|()| file.set_modified(cut.modified)).unwrap();
        assert!(!cut.is_intact());
    }
}
