//! A sequence's recurrent state, and the snapshots of it that the prefix cache gets.
//!
//! A state cannot be wound back, so a sequence can resume only where a snapshot was taken. Snapshots are large, and where
//! they fall affects only speed.

use baton_kv::{CacheGroups, Lease, PageName, PagePool};
use baton_protocol::{StateSave, StateWork};

/// Regular snapshots are so far apart that they take one page for this many pages of KV.
const KV_PAGES_PER_SNAPSHOT_PAGE: usize = 4;
const LEAST_INTERVAL_PAGES: usize = 64;

/// A lease in here is empty until [`grow`](Self::grow) has given it the pages of one state.
pub struct RecurrentState {
    groups: CacheGroups,
    /// Each chunk leaves the state here.
    own: Lease,
    /// The snapshot that the next chunk starts from, in place of `own`.
    start: Option<Lease>,
    /// For an export, how many pages it hands over, and the snapshot at their end.
    handoff: Option<(usize, Lease)>,
    /// After this many pages the sequence parts from others that are cached, so the next one may well part there too.
    branch: usize,
    /// The last page of the answer that has a snapshot only until a later one does.
    latest: Option<PageName>,
}

/// The tokens of a chunk, as far as states go.
pub struct ChunkSpan {
    pub start: usize,
    /// The draft's tokens follow this position.
    pub end: usize,
    pub prompt_tokens: usize,
    pub known_tokens: usize,
    pub may_publish: bool,
}

/// The states that a step in flight writes beside the sequence's own.
#[derive(Default)]
pub struct SavedStates {
    snapshots: Vec<Snapshot>,
    /// One follows each draft token, and takes the place of the sequence's own if that token is the last accepted.
    drafts: Vec<Lease>,
}

struct Snapshot {
    /// It is taken at the end of this many pages.
    pages: usize,
    lease: Lease,
    is_latest: bool,
}

impl RecurrentState {
    pub fn new(groups: CacheGroups, pool: &PagePool, handoff_pages: Option<usize>) -> Self {
        let handoff = handoff_pages.filter(|&pages| pages > 0).map(|pages| (pages, pool.empty_table()));
        Self { groups, own: pool.empty_table(), start: None, handoff, branch: 0, latest: None }
    }

    /// A second holder of the same state.
    pub fn fork(&self) -> Self {
        let fork = |lease: &Lease| lease.fork(0..lease.len());
        let handoff = self.handoff.as_ref().map(|(pages, lease)| (*pages, fork(lease)));
        Self { own: fork(&self.own), start: self.start.as_ref().map(fork), handoff, ..*self }
    }

    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        [&self.own].into_iter().chain(&self.start).chain(self.handoff.as_ref().map(|(_, lease)| lease))
    }

    pub fn missing_pages(&self) -> usize {
        self.leases().map(|lease| self.groups.state_pages() - lease.len()).sum()
    }

    /// The pool must have the [missing pages](Self::missing_pages).
    pub fn grow(&mut self, pool: &PagePool) {
        let handoff = self.handoff.as_mut().map(|(_, lease)| lease);
        for lease in [&mut self.own].into_iter().chain(&mut self.start).chain(handoff) {
            let _ = pool.grow(lease, self.groups.state_pages(), 0);
        }
    }

    /// A cache has this many of the full groups' leading pages. Without such a group, nothing shows where prompts part.
    pub fn note_branch(&mut self, pages: usize) {
        if self.groups.has_full() {
            self.branch = self.branch.max(pages);
        }
    }

    /// Makes the next chunk start from `snapshot`, which was taken at the end of this many `pages`. An empty lease is
    /// grown, for a transfer to fill.
    pub fn resume_from(&mut self, snapshot: Lease, pages: usize) {
        self.start = Some(snapshot);
        self.hand_over_start(pages);
    }

    /// An export that starts at the very page that it hands over has nothing to compute for that.
    pub fn hand_over_start(&mut self, pages: usize) {
        if let (Some(start), Some((wanted, lease))) = (&self.start, &mut self.handoff)
            && *wanted == pages
            && !start.is_empty()
        {
            *lease = start.share(0..start.len());
        }
    }

    /// The snapshot that a transfer is to fill.
    pub fn incoming(&self) -> Option<&Lease> {
        self.start.as_ref()
    }

    /// The snapshot that an export sends.
    pub fn outgoing(&self) -> Option<&Lease> {
        self.handoff.as_ref().map(|(_, lease)| lease)
    }

    /// Enters the snapshot that has just arrived in the prefix cache, and gives the keys that are new to it.
    pub fn publish_start(&mut self, name: &PageName) -> Vec<PageName> {
        self.start.as_mut().map_or_else(Vec::new, |start| publish(self.groups, start, name))
    }

    /// Takes a state for each of up to `most` draft tokens.
    pub fn reserve_drafts(&self, most: usize, pool: &PagePool, spare: usize) -> SavedStates {
        let drafts = (0..most).map_while(|_| pool.take(self.groups.state_pages(), spare)).collect();
        SavedStates { snapshots: Vec::new(), drafts }
    }

    /// Says what a chunk reads and saves, and gives the snapshot that only its step still needs. A snapshot for which the
    /// pool has no pages is left out.
    pub fn plan(&mut self, span: &ChunkSpan, saved: &mut SavedStates, pool: &PagePool) -> (StateWork, Option<Lease>) {
        let page_tokens = self.groups.page_tokens();
        let interval = KV_PAGES_PER_SNAPSHOT_PAGE * self.groups.state_pages() / self.groups.attention();
        for pages in span.start / page_tokens + 1..=(span.end + saved.drafts.len()) / page_tokens {
            // A prompt's last token is always run, so the same prompt can resume only before it.
            let lasts = pages == self.branch
                || pages == (span.prompt_tokens - 1) / page_tokens
                || pages.is_multiple_of(interval.max(LEAST_INTERVAL_PAGES));
            let (lease, is_latest) = match &self.handoff {
                Some((wanted, lease)) if *wanted == pages => (Some(lease.share(0..lease.len())), false),
                _ if span.may_publish && (lasts || pages >= (span.known_tokens - 1) / page_tokens) => {
                    (pool.take(self.groups.state_pages(), 0), !lasts)
                }
                _ => continue,
            };
            saved.snapshots.extend(lease.map(|lease| Snapshot { pages, lease, is_latest }));
        }
        let save = |end: usize, lease: &Lease| StateSave { tokens: end - span.start, pages: lease.pages().to_vec() };
        let mut saves = vec![save(span.end, &self.own)];
        saves.extend((span.end + 1..).zip(&saved.drafts).map(|(end, lease)| save(end, lease)));
        saves.extend(saved.snapshots.iter().map(|snapshot| save(snapshot.pages * page_tokens, &snapshot.lease)));
        saves.sort_by_key(|save| save.tokens);

        let start = self.start.take();
        let from = if span.start == 0 { Vec::new() } else { start.as_ref().unwrap_or(&self.own).pages().to_vec() };
        (StateWork { from, saves }, start)
    }

    /// Goes on from the state after this many of a recorded chunk's draft tokens.
    pub fn accept_drafts(&mut self, saved: &mut SavedStates, accepted: usize) {
        if accepted > 0 {
            std::mem::swap(&mut self.own, &mut saved.drafts[accepted - 1]);
        }
    }

    /// Enters a recorded chunk's snapshots in the prefix cache, as far as `names` reach, which is not past a rejected
    /// draft token. Gives the keys that are new to the cache and meant to last.
    pub fn publish(&mut self, saved: &mut SavedStates, names: &[PageName], pool: &PagePool) -> Vec<PageName> {
        let mut lasting = Vec::new();
        for mut snapshot in saved.snapshots.extract_if(.., |snapshot| snapshot.pages <= names.len()) {
            if let Some(outdated) = self.latest.take() {
                self.groups.state_parts().for_each(|part| pool.forget(&self.groups.key(&outdated, part)));
            }
            let name = names[snapshot.pages - 1];
            let keys = publish(self.groups, &mut snapshot.lease, &name);
            if !snapshot.is_latest {
                lasting.extend(keys);
            } else if !keys.is_empty() {
                self.latest = Some(name);
            }
        }
        lasting
    }
}

impl SavedStates {
    pub fn draft_tokens(&self) -> usize {
        self.drafts.len()
    }
}

fn publish(groups: CacheGroups, snapshot: &mut Lease, name: &PageName) -> Vec<PageName> {
    let keys = groups.state_parts().map(|part| groups.key(name, part)).enumerate();
    keys.filter(|(index, key)| snapshot.publish(*index, key)).map(|(_, key)| key).collect()
}
