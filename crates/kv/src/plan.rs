//! The copy plan between a whole model's page and the page of a rank that holds some of its layers and heads.

use std::ops::Range;

use crate::PageLayout;

/// The runs of bytes in the whole page that, laid end to end, are the rank's page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyPlan(Vec<Range<usize>>);

impl CopyPlan {
    pub fn new(whole: &PageLayout, layers: Range<usize>, heads: Range<usize>) -> Self {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for next in layers.flat_map(|layer| heads.clone().map(move |head| whole.head_range(layer, head))) {
            match runs.last_mut() {
                Some(last) if last.end == next.start => last.end = next.end,
                _ => runs.push(next),
            }
        }
        Self(runs)
    }

    pub fn runs(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Appends the rank's part of `page` to `part`.
    pub fn gather(&self, page: &[u8], part: &mut Vec<u8>) {
        for run in &self.0 {
            part.extend_from_slice(&page[run.clone()]);
        }
    }

    /// Copies the rank's `part`, which has [`bytes`](Self::bytes) bytes, to its places in `page`.
    pub fn scatter(&self, mut part: &[u8], page: &mut [u8]) {
        for run in &self.0 {
            let bytes;
            (bytes, part) = part.split_at(run.len());
            page[run.clone()].copy_from_slice(bytes);
        }
    }
}
