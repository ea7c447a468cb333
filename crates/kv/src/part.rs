//! Guards on one part of each page of a list. A page's place in the list is its slot, and the slots' parts are
//! addressed as one string of bytes, so that a GPU can copy many of them at once.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::checksum::ChecksumJoiner;
use crate::{KvMemory, PageAccessError, PageId, PagePart, PageReadGuard, PageWriteGuard};

/// About the most runs that are checksummed in one call to a device.
const CHECKSUM_RUNS: usize = 1 << 14;

/// The reading side of both guards. Its owner keeps writers off the part of each page.
struct GuardedParts {
    memory: Arc<KvMemory>,
    part: PagePart,
    pages: Vec<PageId>,
}

impl GuardedParts {
    fn new(memory: &Arc<KvMemory>, part: PagePart, pages: Vec<PageId>) -> Self {
        assert!(part.is_sound() && part.page_bytes() == memory.layout().page_bytes(), "a part of another page");
        Self { memory: memory.clone(), part, pages }
    }

    fn first_run(&self, bytes: Range<usize>) -> Range<usize> {
        let (slot, start) = (bytes.start / self.part.bytes(), bytes.start % self.part.bytes());
        let run = self.part.first_run(start..self.part.bytes().min(start + bytes.len()));
        self.memory.locate(self.pages[slot], run)
    }

    fn runs(&self, mut bytes: Range<usize>) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        while !bytes.is_empty() {
            let run = self.first_run(bytes.clone());
            bytes.start += run.len();
            runs.push(run);
        }
        runs
    }

    fn host(&self, bytes: Range<usize>) -> Option<*mut [u8]> {
        let run = self.first_run(bytes.clone());
        if run.len() == bytes.len() { self.memory.host_bytes(run) } else { None }
    }

    fn checksums(&self, slots: Range<usize>) -> io::Result<Vec<u64>> {
        let (bytes, runs_each) = (self.part.bytes(), self.part.bytes() / self.part.run_bytes());
        let joiner = (runs_each > 1).then(|| ChecksumJoiner::new(self.part.run_bytes()));
        let (mut checksums, batch) = (Vec::with_capacity(slots.len()), CHECKSUM_RUNS.div_ceil(runs_each));
        for first in slots.clone().step_by(batch) {
            let runs = self.runs(first * bytes..slots.end.min(first + batch) * bytes);
            // SAFETY: the runs were located, and the owner's guards shut out writers.
            let of_runs = unsafe { self.memory.checksums(&runs) }?;
            match &joiner {
                Some(joiner) => checksums.extend(of_runs.chunks(runs_each).map(|of_slot| joiner.join(of_slot))),
                None => checksums.extend(of_runs),
            }
        }
        Ok(checksums)
    }
}

/// Reads one part of a growing list of pages, on which it holds read guards.
pub struct PartReader {
    parts: GuardedParts,
    guards: Vec<PageReadGuard>,
}

impl PartReader {
    pub fn new(memory: &Arc<KvMemory>, part: PagePart) -> Self {
        Self { parts: GuardedParts::new(memory, part, Vec::new()), guards: Vec::new() }
    }

    pub fn push(&mut self, page: PageId) -> Result<(), PageAccessError> {
        self.guards.push(self.parts.memory.read(page)?);
        self.parts.pages.push(page);
        Ok(())
    }

    pub fn slots(&self) -> usize {
        self.guards.len()
    }

    pub fn part(&self) -> PagePart {
        self.parts.part
    }

    pub fn is_on_device(&self) -> bool {
        self.parts.memory.device().is_some()
    }

    /// The longest stretch of the memory that holds the bytes from `bytes.start` on, and none past `bytes.end`.
    pub fn first_run(&self, bytes: Range<usize>) -> Range<usize> {
        self.parts.first_run(bytes)
    }

    /// These bytes where they lie, if that is one stretch of host memory.
    pub fn host(&self, bytes: Range<usize>) -> Option<&[u8]> {
        // SAFETY: the bytes lie in a page whose guard shuts out writers for as long as this is borrowed.
        self.parts.host(bytes).map(|bytes| unsafe { &*bytes })
    }

    /// Copies the bytes from `offset` on into `to`.
    pub fn copy_to(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        // SAFETY: the runs were located, and the guards shut out writers.
        unsafe { self.parts.memory.copy_out(&self.parts.runs(offset..offset + to.len()), to) }
    }

    /// The CRC-64/NVME of each slot's part, computed where the bytes are. It does not depend on how they are laid out.
    pub fn checksums(&self, slots: Range<usize>) -> io::Result<Vec<u64>> {
        self.parts.checksums(slots)
    }
}

/// Writes one part of a list of pages. Several slots may name one page.
pub struct PartWriter {
    parts: GuardedParts,
    /// These are shared with the writers of the pages' other parts, and end with the last of them.
    _guards: Arc<[PageWriteGuard]>,
}

impl PartWriter {
    /// Takes write guards on `pages`, and returns a writer for each of `parts`, which must not overlap.
    pub fn split(memory: &Arc<KvMemory>, pages: &[PageId], parts: &[PagePart]) -> Result<Vec<Self>, PageAccessError> {
        let mut runs: Vec<_> = parts.iter().flat_map(|part| part.runs()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        assert!(runs.windows(2).all(|pair| pair[0].end <= pair[1].start), "two writers of one byte");
        let mut distinct = pages.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let guards = distinct.into_iter().map(|page| memory.write(page)).collect::<Result<Arc<[_]>, _>>()?;
        let writer = |&part| Self { parts: GuardedParts::new(memory, part, pages.to_vec()), _guards: guards.clone() };
        Ok(parts.iter().map(writer).collect())
    }

    pub fn pages(&self) -> &[PageId] {
        &self.parts.pages
    }

    pub fn part(&self) -> PagePart {
        self.parts.part
    }

    pub fn is_on_device(&self) -> bool {
        self.parts.memory.device().is_some()
    }

    /// These bytes where they lie, if that is one stretch of host memory.
    pub fn host_mut(&mut self, bytes: Range<usize>) -> Option<&mut [u8]> {
        // SAFETY: the guards shut out all but the writers of other parts, and this one is borrowed exclusively.
        self.parts.host(bytes).map(|bytes| unsafe { &mut *bytes })
    }

    /// Fills the bytes from `offset` on with `from`.
    pub fn copy_from(&mut self, offset: usize, from: &[u8]) -> io::Result<()> {
        // SAFETY: the runs were located, and no one else reaches them, as in `host_mut`.
        unsafe { self.parts.memory.copy_in(from, &self.parts.runs(offset..offset + from.len())) }
    }

    /// Orders what a NIC has written to the pages before later checksums and steps.
    pub fn flush_remote_writes(&self) -> io::Result<()> {
        self.parts.memory.device().map_or(Ok(()), |device| device.flush_remote_writes())
    }

    /// The same checksums as those of [`PartReader::checksums`].
    pub fn checksums(&self, slots: Range<usize>) -> io::Result<Vec<u64>> {
        self.parts.checksums(slots)
    }
}
