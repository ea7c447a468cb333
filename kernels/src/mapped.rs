//! Checkpoint files, read through the page cache without a copy.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;

use memmap2::{Mmap, UncheckedAdvice};

#[derive(Debug)]
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        // SAFETY: the mapping is only read. As for any program that maps a file, it must not be rewritten meanwhile.
        unsafe { Mmap::map(&File::open(path)?) }.map(Self)
    }

    /// Stops counting bytes that have been packed against this process's memory. They stay readable.
    pub fn release(&self, range: Range<usize>) {
        if range.start < range.end && range.end <= self.0.len() {
            // SAFETY: dropped pages of a read-only file mapping come back with the same contents.
            let _ = unsafe { self.0.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
