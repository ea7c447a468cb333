//! Finds stop strings and stop regexes. Text is held back only while it could be the start of one.

use std::sync::Arc;

use super::stop_regexes::{RegexSearch, StopRegexes};

/// The stops of a request, ready to be searched for. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct StopTable {
    strings: Arc<[StopSearch]>,
    regexes: Option<Arc<StopRegexes>>,
}

impl StopTable {
    pub fn with_regexes(self, regexes: Option<Arc<StopRegexes>>) -> Self {
        Self { regexes, ..self }
    }

    pub fn strings(&self) -> impl Iterator<Item = &str> {
        self.strings.iter().map(|search| &*search.stop)
    }

    /// The strings, and then the patterns of the regexes.
    pub fn stops(&self) -> impl Iterator<Item = &str> {
        self.strings().chain(self.patterns())
    }

    fn patterns(&self) -> impl Iterator<Item = &str> {
        self.regexes.iter().flat_map(|regexes| regexes.patterns()).map(String::as_str)
    }

    pub fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.strings, &other.strings)
            && self.regexes.as_ref().map(Arc::as_ptr) == other.regexes.as_ref().map(Arc::as_ptr)
    }

    /// The memory that all its clones take together.
    pub fn bytes(&self) -> usize {
        let bytes = |search: &StopSearch| size_of::<StopSearch>() + search.stop.len() + size_of_val(&*search.borders);
        self.strings.iter().map(bytes).sum::<usize>() + self.regexes.as_deref().map_or(0, StopRegexes::bytes)
    }

    /// The most that an `Output` holds in order to search with it.
    pub fn bytes_for_each_choice(&self) -> usize {
        let longest = self.strings().map(str::len).max().unwrap_or(0);
        let regexes = self.regexes.as_deref().map_or(0, StopRegexes::bytes_for_each_choice);
        self.strings.len() * size_of::<u32>() + 2 * longest * size_of::<(char, bool)>() + regexes
    }
}

impl<S: AsRef<str>> FromIterator<S> for StopTable {
    fn from_iter<I: IntoIterator<Item = S>>(stops: I) -> Self {
        Self { strings: stops.into_iter().map(|stop| StopSearch::new(stop.as_ref())).collect(), regexes: None }
    }
}

pub(super) struct StopMatcher {
    table: StopTable,
    /// For each string, how many of its first bytes the text ends with.
    progress: Vec<u32>,
    regexes: Option<Box<RegexSearch>>,
    /// Whether a stop could have ended with the last character.
    was_armed: bool,
    keep: bool,
    /// Each character, and whether it is to be shown.
    held: Vec<(char, bool)>,
    matched: Option<usize>,
}

impl StopMatcher {
    pub fn new(table: &StopTable, keep: bool) -> Self {
        Self {
            table: table.clone(),
            progress: vec![0; table.strings.len()],
            regexes: table.regexes.clone().map(|regexes| Box::new(RegexSearch::new(regexes))),
            was_armed: false,
            keep,
            held: Vec::new(),
            matched: None,
        }
    }

    pub fn matched(&self) -> Option<usize> {
        self.matched
    }

    /// Whether some stop has `text` in it.
    pub fn mention(&self, text: &str) -> bool {
        let in_pattern = |pattern: &str| pattern.replace('\\', "").contains(text);
        !text.is_empty()
            && (self.table.strings().any(|stop| stop.contains(text)) || self.table.patterns().any(in_pattern))
    }

    /// Returns the text that is now safe to show. The stop that ends first wins, and of those the longest.
    pub fn push(&mut self, text: String, shown: bool, armed: bool) -> String {
        if self.progress.is_empty() && self.regexes.is_none() {
            return text;
        }
        let strings = self.progress.len();
        for c in text.chars() {
            let found = self.regexes.as_mut().map(|search| search.push(c)).unwrap_or_default();
            let [before, mut ended] = found.map(|found| found.map(|it| (strings + it.pattern, it.bytes)));
            if std::mem::replace(&mut self.was_armed, armed)
                && let Some(stop) = before
            {
                return self.stop_at(stop);
            }
            self.held.push((c, shown));
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let searches = self.table.strings.iter().zip(&mut self.progress).enumerate();
                let found = searches.filter_map(|(i, (search, progress))| Some((i, search.advance(progress, byte)?)));
                ended = ended.into_iter().chain(found).max_by_key(|&(_, length)| length);
            }
            if armed && let Some(stop) = ended {
                return self.stop_at(stop);
            }
        }
        let open = self.progress.iter().max().map_or(0, |&most| most as usize);
        self.release(open.max(self.regexes.as_ref().map_or(0, |search| search.open_bytes())))
    }

    fn stop_at(&mut self, (index, bytes): (usize, usize)) -> String {
        self.matched = Some(index);
        let text = self.release(bytes);
        self.held.clear();
        text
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
