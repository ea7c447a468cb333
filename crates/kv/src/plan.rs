//! The copy plan between a whole model's page and the page of a rank that holds some of its layers and heads.

use std::ops::Range;

use crate::PageLayout;

/// Runs of bytes in the whole page. Laid end to end, they are the rank's page.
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

    /// All of a page, in one run.
    pub fn whole(layout: &PageLayout) -> Self {
        Self::new(layout, 0..layout.layers, 0..layout.kv_heads)
    }

    pub fn runs(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }
}
