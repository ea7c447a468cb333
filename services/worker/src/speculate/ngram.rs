//! Drafting on the assumption that a sequence goes on as it did the last time that it ended this way.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::prices::DraftPrices;

/// The lengths of the endings that are looked up, longest first.
const ENDINGS: [usize; 2] = [4, 2];
/// Longer matches are all alike.
const LONGEST_MATCH: usize = 12;
const LEARNING_RATE: f64 = 0.03;

/// For each length of match, how often the token after it was the same too. Every match teaches it, whether or
/// not it was used for a draft.
pub struct MatchOdds([f64; LONGEST_MATCH + 1]);

impl Default for MatchOdds {
    fn default() -> Self {
        Self(std::array::from_fn(|length| length as f64 / (length as f64 + 3.0)))
    }
}

impl MatchOdds {
    fn after(&mut self, length: usize) -> &mut f64 {
        &mut self.0[length.min(LONGEST_MATCH)]
    }
}

#[derive(Default)]
pub struct NgramIndex {
    /// The hash of an ending, and the position after its latest occurrence.
    follows: FxHashMap<u64, u32>,
    indexed: usize,
    last: Option<NgramMatch>,
}

#[derive(Clone, Copy)]
struct NgramMatch {
    /// The `length` tokens before `source` equal those before `target`.
    source: usize,
    target: usize,
    length: usize,
}

impl NgramIndex {
    /// Indexes up to `most` more positions, and returns how many. A long prompt is thus taken in over several steps.
    pub fn catch_up(&mut self, tokens: &[u32], most: usize) -> usize {
        let ends = self.indexed..tokens.len().min(self.indexed.saturating_add(most));
        for end in ends.clone() {
            self.follows.extend(ENDINGS.iter().filter_map(|&length| Some((key(tokens, end, length)?, end as u32))));
        }
        self.indexed = ends.end;
        ends.len()
    }

    pub fn draft(&mut self, tokens: &[u32], most: usize, odds: &mut MatchOdds, prices: DraftPrices) -> Vec<u32> {
        let going_on = self.last.take().and_then(|last| learn(last, tokens, odds));
        self.last =
            going_on.into_iter().chain(self.find(tokens)).reduce(|a, b| if b.length > a.length { b } else { a });
        let Some(NgramMatch { source, length, .. }) = self.last else { return Vec::new() };
        let (count, _) = prices.best((length..length + most).map(|length| *odds.after(length)));
        // A source that reaches the end is a loop, which goes round again.
        tokens[source..].iter().copied().cycle().take(count).collect()
    }

    fn find(&self, tokens: &[u32]) -> Option<NgramMatch> {
        let target = tokens.len();
        let source = ENDINGS.iter().find_map(|&length| self.follows.get(&key(tokens, target, length)?))?;
        let source = *source as usize;
        let pairs = tokens[..source].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        Some(NgramMatch { source, target, length: pairs.take_while(|(a, b)| a == b).count() })
    }
}

/// The hash of the `length` tokens before `end`.
fn key(tokens: &[u32], end: usize, length: usize) -> Option<u64> {
    Some(FxBuildHasher.hash_one(&tokens[end.checked_sub(length)?..end]))
}

/// Scores an earlier match against the tokens that came since, and returns it if it still holds.
fn learn(last: NgramMatch, tokens: &[u32], odds: &mut MatchOdds) -> Option<NgramMatch> {
    let came = tokens.len() - last.target;
    for ahead in 0..came {
        let right = tokens[last.source + ahead] == tokens[last.target + ahead];
        let chance = odds.after(last.length + ahead);
        *chance += LEARNING_RATE * (f64::from(u8::from(right)) - *chance);
        if !right {
            return None;
        }
    }
    Some(NgramMatch { source: last.source + came, target: tokens.len(), length: last.length + came })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHEAP: DraftPrices = DraftPrices { token: 1.0, draft_token: 0.01, fixed: None };

    fn indexed(tokens: &[u32]) -> NgramIndex {
        let mut index = NgramIndex::default();
        index.catch_up(tokens, usize::MAX);
        index
    }

    #[test]
    fn a_repeat_is_continued_from_its_source() {
        let tokens: Vec<u32> = (10..40).chain(10..22).collect();
        assert_eq!(indexed(&tokens).draft(&tokens, 4, &mut MatchOdds::default(), CHEAP), [22, 23, 24, 25]);
        assert_eq!(indexed(&tokens[..30]).draft(&tokens[..30], 4, &mut MatchOdds::default(), CHEAP), [0; 0]);
        let round = [1, 2, 1, 2, 1, 2, 1, 2];
        assert_eq!(indexed(&round).draft(&round, 3, &mut MatchOdds::default(), CHEAP), [1, 2, 1]);
    }

    #[test]
    fn matches_that_keep_failing_stop_being_drafted() {
        let prices = DraftPrices { token: 1.0, draft_token: 0.1, fixed: None };
        let (mut index, mut odds, mut tokens, mut drafted) =
            (NgramIndex::default(), MatchOdds::default(), Vec::new(), Vec::new());
        for fresh in 100..300 {
            tokens.extend([fresh, 1, 2]);
            index.catch_up(&tokens, 3);
            drafted.push(!index.draft(&tokens, 4, &mut odds, prices).is_empty());
        }
        assert!(drafted[1] && !drafted[150..].contains(&true));
    }
}
