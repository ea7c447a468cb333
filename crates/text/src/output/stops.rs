//! Stop strings. Text is held back only while it could be the start of one.

pub(super) struct Stops {
    searches: Vec<Search>,
    keep: bool,
    held: String,
    matched: Option<usize>,
}

impl Stops {
    pub fn new(stops: &[String], keep: bool) -> Self {
        let searches = stops.iter().map(|stop| Search::new(stop.as_bytes())).collect();
        Self { searches, keep, held: String::new(), matched: None }
    }

    pub fn matched(&self) -> Option<usize> {
        self.matched
    }

    /// Returns the text that is now safe to show. The stop that ends first wins, and of those the longest.
    pub fn push(&mut self, text: String, armed: bool) -> String {
        if self.searches.is_empty() {
            return text;
        }
        let start = self.held.len();
        self.held.push_str(&text);
        for (at, byte) in text.bytes().enumerate() {
            let ended = self.searches.iter_mut().enumerate().filter_map(|(i, s)| Some((i, s.advance(byte)?)));
            if let Some((index, length)) = ended.max_by_key(|&(_, length)| length).filter(|_| armed) {
                self.matched = Some(index);
                self.held.truncate(start + at + 1 - if self.keep { 0 } else { length });
                return self.finish();
            }
        }
        let doubtful = self.searches.iter().map(|search| search.matched).max().filter(|_| !self.keep);
        self.held.drain(..self.held.len() - doubtful.unwrap_or(0)).collect()
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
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
