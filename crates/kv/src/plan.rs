//! Which ranks hold which parts of a page, and the copy plan between two such slicings.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::PageLayout;

/// Some KV heads of some layers of every page, in the whole page's numbering.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageSlice {
    pub layers: Range<usize>,
    pub heads: Range<usize>,
}

impl PageSlice {
    pub fn whole(layout: &PageLayout) -> Self {
        Self { layers: 0..layout.layers, heads: 0..layout.kv_heads }
    }

    fn cells(&self) -> usize {
        self.layers.len() * self.heads.len()
    }

    fn overlap(&self, other: &Self) -> Option<Self> {
        let common = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start)..a.end.min(b.end);
        let both = Self { layers: common(&self.layers, &other.layers), heads: common(&self.heads, &other.heads) };
        (both.cells() > 0).then_some(both)
    }

    /// Where `inner` lies in the page of a rank that holds this slice. It is `None` if the rank lacks any of it.
    pub fn part(&self, inner: &Self, head_bytes: usize) -> Option<PagePart> {
        self.overlap(inner).filter(|both| both == inner)?;
        let stride = self.heads.len() * head_bytes;
        let first =
            (inner.layers.start - self.layers.start) * stride + (inner.heads.start - self.heads.start) * head_bytes;
        let (length, count) = (inner.heads.len() * head_bytes, inner.layers.len());
        let (length, count) = if length == stride { (length * count, 1) } else { (length, count) };
        Some(PagePart { page_bytes: self.cells() * head_bytes, first, length, stride: stride.max(length), count })
    }
}

/// Equal runs of bytes at equal distances in one rank's page. The part's bytes are those of its runs, end to end, and
/// are the same on every rank that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagePart {
    page_bytes: usize,
    first: usize,
    length: usize,
    stride: usize,
    count: usize,
}

impl PagePart {
    pub fn whole(page_bytes: usize) -> Self {
        Self { page_bytes, first: 0, length: page_bytes, stride: page_bytes, count: 1 }
    }

    /// Whether the runs lie apart and within the page. Check that of a part that a peer has described.
    pub fn is_sound(&self) -> bool {
        let last =
            self.count.checked_sub(1).and_then(|before| before.checked_mul(self.stride)?.checked_add(self.first));
        let end = last.and_then(|last| last.checked_add(self.length));
        (1..=self.stride).contains(&self.length) && end.is_some_and(|end| end <= self.page_bytes)
    }

    pub fn is_whole(&self) -> bool {
        self.bytes() == self.page_bytes
    }

    pub fn bytes(&self) -> usize {
        self.length * self.count
    }

    /// The size of the page that the part lies in.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub fn run_bytes(&self) -> usize {
        self.length
    }

    /// The longest stretch of the page that holds the part's bytes from `bytes.start` on, and none past `bytes.end`.
    pub fn first_run(&self, bytes: Range<usize>) -> Range<usize> {
        assert!(bytes.start < bytes.end && bytes.end <= self.bytes(), "outside a part");
        let (run, within) = (bytes.start / self.length, bytes.start % self.length);
        let start = self.first + run * self.stride + within;
        start..start + bytes.len().min(self.length - within)
    }

    /// The stretches of the page that hold these bytes of the part.
    pub fn runs_of(self, mut bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let run = (!bytes.is_empty()).then(|| self.first_run(bytes.clone()))?;
            bytes.start += run.len();
            Some(run)
        })
    }

    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        self.runs_of(0..self.bytes())
    }
}

/// A slice that one rank sends to another. Ranks are numbered by their places in their slicings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedCopy {
    pub from: usize,
    pub to: usize,
    pub slice: PageSlice,
}

/// Plans the copies that give each rank of `to` every byte of its slice, once. Where several ranks of `from` hold the
/// same slice, they take turns, so that none sends all the copies.
///
/// Returns `None` if `from` lacks something, or has two slices that overlap without being equal.
pub fn copy_plan(from: &[PageSlice], to: &[PageSlice]) -> Option<Vec<PlannedCopy>> {
    let mut teams: Vec<(&PageSlice, Vec<usize>)> = Vec::new();
    for (rank, slice) in from.iter().enumerate() {
        match teams.iter_mut().find(|(other, _)| other.overlap(slice).is_some()) {
            Some((other, ranks)) if *other == slice => ranks.push(rank),
            Some(_) => return None,
            None => teams.push((slice, vec![rank])),
        }
    }
    let mut copies = Vec::new();
    for (to, wanted) in to.iter().enumerate() {
        let mut missing = wanted.cells();
        for (held, ranks) in &mut teams {
            let Some(slice) = held.overlap(wanted) else { continue };
            missing -= slice.cells();
            copies.push(PlannedCopy { from: ranks[0], to, slice });
            ranks.rotate_left(1);
        }
        if missing > 0 {
            return None;
        }
    }
    Some(copies)
}
