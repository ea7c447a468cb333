//! Maps checkpoint files, so that they are read through the page cache without a copy.
#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memmap2::{Mmap, UncheckedAdvice};

#[derive(Debug)]
pub struct MappedFile {
    bytes: Mmap,
    version: FileVersion,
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
        // SAFETY: the mapping is only read. No program can stop another from rewriting a mapped file, so that is left
        // to the operator. Its bytes are only ever taken as numbers, and indices made from them are checked where they
        // are used.
        Ok(Self { bytes: unsafe { Mmap::map(&file)? }, version: file.metadata()?.into() })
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
