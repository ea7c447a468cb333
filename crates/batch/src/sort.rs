//! Sorts more records than memory should hold: sorted runs go to a nameless file, and are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct DiskSorter<T> {
    file: BufWriter<File>,
    run_bytes: usize,
    held: Vec<T>,
    held_bytes: usize,
    /// Where each run starts, and how many records it has.
    runs: Vec<(u64, usize)>,
}

impl<T: Ord + Serialize + DeserializeOwned> DiskSorter<T> {
    pub fn new(folder: &Path, run_bytes: usize) -> io::Result<Self> {
        let file = BufWriter::new(tempfile::tempfile_in(folder)?);
        Ok(Self { file, run_bytes, held: Vec::new(), held_bytes: 0, runs: Vec::new() })
    }

    /// `heap_bytes` is what the record owns beyond its own size.
    pub fn push(&mut self, record: T, heap_bytes: usize) -> io::Result<()> {
        self.held.push(record);
        self.held_bytes += size_of::<T>() + heap_bytes;
        if self.held_bytes >= self.run_bytes { self.write_run() } else { Ok(()) }
    }

    fn write_run(&mut self) -> io::Result<()> {
        self.runs.push((self.file.stream_position()?, self.held.len()));
        self.held.sort_unstable();
        self.held_bytes = 0;
        for record in self.held.drain(..) {
            let bytes = postcard::to_stdvec(&record).map_err(io::Error::other)?;
            self.file.write_all(&(bytes.len() as u32).to_le_bytes())?;
            self.file.write_all(&bytes)?;
        }
        Ok(())
    }

    pub fn sorted(mut self) -> io::Result<SortedRecords<T>> {
        self.write_run()?;
        let file = Arc::new(self.file.into_inner()?);
        let open =
            |(offset, left)| SortedRun { reader: BufReader::new(FileCursor { file: file.clone(), offset }), left };
        let mut sorted = SortedRecords { runs: self.runs.into_iter().map(open).collect(), heads: BinaryHeap::new() };
        (0..sorted.runs.len()).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }
}

pub struct SortedRecords<T> {
    runs: Vec<SortedRun>,
    /// The next record of each run that has one.
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<T: Ord + DeserializeOwned> SortedRecords<T> {
    /// Takes the least record, if `is_wanted` holds for it.
    pub fn pop_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> io::Result<Option<T>> {
        if self.heads.peek().is_some_and(|Reverse((record, _))| is_wanted(record)) { self.pop() } else { Ok(None) }
    }

    pub fn pop(&mut self) -> io::Result<Option<T>> {
        let Some(Reverse((record, run))) = self.heads.pop() else { return Ok(None) };
        self.advance(run)?;
        Ok(Some(record))
    }

    fn advance(&mut self, index: usize) -> io::Result<()> {
        let run = &mut self.runs[index];
        if run.left > 0 {
            run.left -= 1;
            let mut length = [0; 4];
            run.reader.read_exact(&mut length)?;
            let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
            run.reader.read_exact(&mut bytes)?;
            self.heads.push(Reverse((postcard::from_bytes(&bytes).map_err(io::Error::other)?, index)));
        }
        Ok(())
    }
}

struct SortedRun {
    reader: BufReader<FileCursor>,
    left: usize,
}

/// Each run has its own position in the one file, so that many runs need no more open files than one.
struct FileCursor {
    file: Arc<File>,
    offset: u64,
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn any_size_of_run_gives_the_order_of_a_sort_in_memory() {
        let mut rng = StdRng::seed_from_u64(0);
        for (count, run_bytes) in [(0, 100), (50, 1), (3000, 1000), (3000, 50_000), (100, usize::MAX)] {
            let mut record = |_| (0..rng.random_range(0..12)).map(|_| rng.random_range(0..3)).collect();
            let mut records: Vec<Vec<u8>> = (0..count).map(&mut record).collect();
            let mut sorter = DiskSorter::new(&std::env::temp_dir(), run_bytes).unwrap();
            records.iter().for_each(|record| sorter.push(record.clone(), record.len()).unwrap());
            let mut sorted = sorter.sorted().unwrap();
            records.sort();
            assert_eq!(std::iter::from_fn(|| sorted.pop().unwrap()).collect::<Vec<_>>(), records);
        }
    }
}
