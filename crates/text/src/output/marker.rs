//! Finds marks in text that arrives a character at a time.

/// Watches a text for some short marks, holding back what could be the start of one.
#[derive(Default)]
pub(super) struct MarkerMatcher {
    held: String,
}

impl MarkerMatcher {
    /// Returns the mark that `c` completes. Whatever turns out not to be part of one goes to `passed`.
    pub fn push<'a>(&mut self, c: char, marks: &[&'a str], passed: &mut String) -> Option<&'a str> {
        self.held.push(c);
        while !self.held.is_empty() && !marks.iter().any(|mark| mark.starts_with(&self.held)) {
            passed.push(self.held.remove(0));
        }
        let found = marks.iter().find(|mark| **mark == self.held)?;
        self.held.clear();
        Some(found)
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Expects one of some marks to come next. Whitespace counts neither in the text nor in the marks.
#[derive(Default)]
pub(super) struct ExpectedMark {
    seen: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MarkFit {
    Partial,
    /// The mark of this index is complete.
    Whole(usize),
    Wrong,
}

impl ExpectedMark {
    pub fn push(&mut self, c: char, marks: &[&str]) -> MarkFit {
        if c.is_whitespace() {
            return MarkFit::Partial;
        }
        self.seen.push(c);
        let mut fit = MarkFit::Wrong;
        for (index, mark) in marks.iter().enumerate() {
            let mut visible = mark.chars().filter(|c| !c.is_whitespace());
            if self.seen.chars().all(|seen| visible.next() == Some(seen)) {
                if visible.next().is_none() {
                    self.seen.clear();
                    return MarkFit::Whole(index);
                }
                fit = MarkFit::Partial;
            }
        }
        fit
    }

    pub fn has_begun(&self) -> bool {
        !self.seen.is_empty()
    }
}
