//! Stop strings. Text is held back only while it could be the start of one.

pub(super) struct Stops {
    searches: Vec<Search>,
    keep: bool,
    /// Each character, and whether it is to be shown.
    held: Vec<(char, bool)>,
    matched: Option<usize>,
}

impl Stops {
    pub fn new(stops: &[String], keep: bool) -> Self {
        let searches = stops.iter().map(|stop| Search::new(stop.as_bytes())).collect();
        Self { searches, keep, held: Vec::new(), matched: None }
    }

    pub fn matched(&self) -> Option<usize> {
        self.matched
    }

    /// Whether some stop string has `text` in it.
    pub fn mention(&self, text: &[u8]) -> bool {
        !text.is_empty() && self.searches.iter().any(|search| search.stop.windows(text.len()).any(|part| part == text))
    }

    /// Returns the text that is now safe to show. The stop that ends first wins, and of those the longest.
    pub fn push(&mut self, text: String, shown: bool, armed: bool) -> String {
        if self.searches.is_empty() {
            return text;
        }
        for c in text.chars() {
            self.held.push((c, shown));
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let ended = self.searches.iter_mut().enumerate().filter_map(|(i, s)| Some((i, s.advance(byte)?)));
                if let Some((index, length)) = ended.max_by_key(|&(_, length)| length).filter(|_| armed) {
                    self.matched = Some(index);
                    let text = self.release(length);
                    self.held.clear();
                    return text;
                }
            }
        }
        self.release(self.searches.iter().map(|search| search.matched).max().unwrap_or(0))
    }

    pub fn finish(&mut self) -> String {
        self.release(0)
    }

    /// All that is held but its last `bytes`, which are or may be a stop.
    fn release(&mut self, bytes: usize) -> String {
        let mut left = if self.keep { 0 } else { bytes };
        let withheld = self
            .held
            .iter()
            .rev()
            .take_while(|(c, _)| left.checked_sub(c.len_utf8()).map(|fewer| left = fewer).is_some());
        let end = self.held.len() - withheld.count();
        self.held.drain(..end).filter_map(|(c, shown)| shown.then_some(c)).collect()
    }
}

/// Knuth-Morris-Pratt, for a constant cost per byte however long the stop.
struct Search {
    stop: Vec<u8>,
    /// For each prefix of the stop, the length of its longest proper suffix that is also a prefix.
    borders: Vec<usize>,
    matched: usize,
}

impl Search {
    fn new(stop: &[u8]) -> Self {
        let mut search = Self { stop: stop.to_vec(), borders: vec![0], matched: 0 };
        for &byte in stop.iter().skip(1) {
            search.advance(byte);
            search.borders.push(search.matched);
        }
        search.matched = 0;
        search
    }

    /// The stop's length, if `byte` completes it. An empty stop never matches.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.stop[self.matched] != byte {
            self.matched = self.borders[self.matched - 1];
        }
        self.matched += usize::from(*self.stop.get(self.matched)? == byte);
        (self.matched == self.stop.len()).then(|| {
            self.matched = self.borders[self.matched - 1];
            self.stop.len()
        })
    }
}
