//! Finds stop strings. Text is held back only while it could be the start of one.

use std::sync::Arc;

/// The stop strings of a request, ready to be searched for. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct StopTable(Arc<[StopSearch]>);

impl StopTable {
    pub fn stops(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|search| &*search.stop)
    }

    pub fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The memory that all its clones take together.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|search| size_of::<StopSearch>() + search.stop.len() + size_of_val(&*search.borders)).sum()
    }

    /// The most that an `Output` holds in order to search with it.
    pub fn bytes_for_each_choice(&self) -> usize {
        let longest = self.stops().map(str::len).max().unwrap_or(0);
        self.0.len() * size_of::<u32>() + 2 * longest * size_of::<(char, bool)>()
    }
}

impl<S: AsRef<str>> FromIterator<S> for StopTable {
    fn from_iter<I: IntoIterator<Item = S>>(stops: I) -> Self {
        Self(stops.into_iter().map(|stop| StopSearch::new(stop.as_ref())).collect())
    }
}

pub(super) struct StopMatcher {
    table: StopTable,
    /// For each stop, how many of its first bytes the text ends with.
    progress: Vec<u32>,
    keep: bool,
    /// Each character, and whether it is to be shown.
    held: Vec<(char, bool)>,
    matched: Option<usize>,
}

impl StopMatcher {
    pub fn new(table: &StopTable, keep: bool) -> Self {
        Self { table: table.clone(), progress: vec![0; table.0.len()], keep, held: Vec::new(), matched: None }
    }

    pub fn matched(&self) -> Option<usize> {
        self.matched
    }

    /// Whether some stop string has `text` in it.
    pub fn mention(&self, text: &str) -> bool {
        !text.is_empty() && self.table.stops().any(|stop| stop.contains(text))
    }

    /// Returns the text that is now safe to show. The stop that ends first wins, and of those the longest.
    pub fn push(&mut self, text: String, shown: bool, armed: bool) -> String {
        if self.progress.is_empty() {
            return text;
        }
        for c in text.chars() {
            self.held.push((c, shown));
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let searches = self.table.0.iter().zip(&mut self.progress).enumerate();
                let ended = searches.filter_map(|(i, (search, progress))| Some((i, search.advance(progress, byte)?)));
                if let Some((index, length)) = ended.max_by_key(|&(_, length)| length)
                    && armed
                {
                    self.matched = Some(index);
                    let text = self.release(length);
                    self.held.clear();
                    return text;
                }
            }
        }
        self.release(self.progress.iter().max().map_or(0, |&most| most as usize))
    }

    pub fn finish(&mut self) -> String {
        self.release(0)
    }

    /// Releases all that is held but its last `bytes`, which are or may be a stop.
    fn release(&mut self, bytes: usize) -> String {
        let mut left = if self.keep { 0 } else { bytes };
        let mut end = self.held.len();
        while let Some((c, _)) = self.held[..end].last()
            && c.len_utf8() <= left
        {
            left -= c.len_utf8();
            end -= 1;
        }
        self.held.drain(..end).filter_map(|(c, shown)| shown.then_some(c)).collect()
    }
}

/// A Knuth-Morris-Pratt search, which has a constant cost for each byte however long the stop is.
#[derive(Debug)]
struct StopSearch {
    stop: Box<str>,
    /// For each prefix of the stop, the length of its longest proper suffix that is also a prefix.
    borders: Box<[u32]>,
}

impl StopSearch {
    fn new(stop: &str) -> Self {
        let (mut search, mut progress) = (Self { stop: stop.into(), borders: vec![0; stop.len()].into() }, 0);
        for (end, byte) in stop.bytes().enumerate().skip(1) {
            search.advance(&mut progress, byte);
            search.borders[end] = progress;
        }
        search
    }

    /// The stop's length, if `byte` completes it. An empty stop never matches.
    fn advance(&self, progress: &mut u32, byte: u8) -> Option<usize> {
        let stop = self.stop.as_bytes();
        while *progress > 0 && stop[*progress as usize] != byte {
            *progress = self.borders[*progress as usize - 1];
        }
        *progress += u32::from(*stop.get(*progress as usize)? == byte);
        if (*progress as usize) < stop.len() {
            return None;
        }
        *progress = self.borders[stop.len() - 1];
        Some(stop.len())
    }
}
