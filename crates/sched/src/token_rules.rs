//! Narrows what a sample may be, for `min_tokens`, bad words and a thinking budget.
//!
//! A grammar outranks all three, since a token outside it could not be accepted.

use baton_protocol::{Job, Sample, ThinkingProgress};

use crate::grammar::{allows, allows_other_than};

/// Applies the job's rules to the sample that follows `generated` and then `draft`. `thinking` is as of `generated`.
pub fn restrict(sample: &mut Sample, job: &Job, generated: &[u32], draft: &[u32], thinking: ThinkingProgress) {
    if let Some(budget) = &job.thinking_budget
        && let Some(rules) = budget.rules(budget.advance(thinking, draft))
    {
        if let Some(id) = rules.forced.filter(|&id| sample.allowed.as_ref().is_none_or(|mask| allows(mask, id))) {
            let mut mask = vec![0; id as usize / 32];
            mask.push(1 << (id % 32));
            sample.allowed = Some(mask);
            return;
        }
        ban(sample, rules.banned.iter().copied());
    }
    let length = generated.len() + draft.len();
    let completing = job.bad_words.iter().filter_map(|word| {
        let (&last, start) = word.split_last()?;
        let latest = generated.iter().chain(draft).rev().take(start.len());
        start.iter().rev().eq(latest).then_some(last)
    });
    ban(sample, completing);
    if length < job.min_tokens as usize {
        ban(sample, job.stop_ids.iter().copied());
    }
}

/// Whether the rules for a sample cannot be told until the one before it is known.
pub fn need_last_token(job: &Job, thinking: ThinkingProgress) -> bool {
    // The step before may still be running too, so `thinking` can be two tokens behind that sample.
    job.thinking_budget.as_ref().is_some_and(|budget| budget.could_bind_after(thinking, 2))
        || job.bad_words.iter().any(|word| word.len() > 1)
}

/// Bans `ids` too, unless the grammar would then allow nothing.
fn ban(sample: &mut Sample, ids: impl Iterator<Item = u32>) {
    let mut banned: Vec<u32> = ids.collect();
    if banned.is_empty() {
        return;
    }
    banned.extend(&sample.banned);
    banned.sort_unstable();
    banned.dedup();
    if sample.allowed.as_ref().is_none_or(|mask| allows_other_than(mask, &banned)) {
        sample.banned = banned;
    }
}
