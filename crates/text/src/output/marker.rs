//! Finds a marker in text that arrives a character at a time.

/// Watches a text for a short marker, holding back what could be its start.
pub(super) struct MarkerMatcher {
    marker: &'static str,
    held: String,
}

impl MarkerMatcher {
    pub fn new(marker: &'static str) -> Self {
        Self { marker, held: String::new() }
    }

    /// Returns true if `c` completes the marker. Whatever turns out not to be part of it goes to `passed`.
    pub fn push(&mut self, c: char, passed: &mut String) -> bool {
        self.held.push(c);
        while !self.marker.starts_with(&self.held) {
            passed.push(self.held.remove(0));
        }
        let found = self.held == self.marker;
        if found {
            self.held.clear();
        }
        found
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
