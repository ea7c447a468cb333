//! Drafting with a smaller model, which keeps KV of its own for the sequences that it follows.

use std::time::Instant;

use baton_engine::Engine;
use baton_kv::{Lease, PagePool};
use baton_protocol::{Chunk, OutputSpec, Pick, Sample, Step, StepCost};
use baton_sched::Decoding;

use super::prices::DraftPrices;

/// Catching up must pay for itself within this many generated tokens.
const PAYBACK_TOKENS: f64 = 96.0;
/// While it does not pay, the model is still tried for this share of the time, to notice when it would.
const TRIAL_SHARE: f64 = 0.01;
const LEARNING_RATE: f64 = 0.04;

/// The draft model's KV for one sequence.
#[derive(Default)]
pub struct DraftKv {
    pages: Option<Lease>,
    /// How many leading tokens of the sequence have their KV in place.
    computed: usize,
    /// The draft that follows them. All its tokens but the last have KV too.
    drafted: Vec<u32>,
}

/// A sequence that is about to decode.
pub struct DraftCandidate<'a> {
    pub sequence: Decoding<'a>,
    pub prices: DraftPrices,
    pub kv: &'a mut DraftKv,
    pub draft: Vec<u32>,
}

/// What the draft model does for one candidate.
struct DraftWork {
    candidate: usize,
    /// How many tokens it catches up on in its first step.
    catch_up: usize,
    /// This is 0 if it will still be behind after that.
    draft_tokens: usize,
}

pub struct DraftModel {
    engine: Box<dyn Engine>,
    pool: PagePool,
    cost: StepCost,
    target_vocabulary: usize,
    /// How often a draft token is right.
    chance: f64,
    /// How many seconds trials may use.
    allowance: f64,
}

impl DraftModel {
    /// The most tokens that the draft model catches up on in one step, which bounds what it adds to the ITL.
    pub const CATCH_UP_TOKENS: usize = 64;
    pub const POOL_TOKENS: usize = 1 << 16;

    pub fn new(cost: StepCost, engine: Box<dyn Engine>, target_vocabulary: usize) -> Self {
        let pool = PagePool::new(engine.info().pages);
        Self { engine, pool, cost, target_vocabulary, chance: 0.7, allowance: 0.0 }
    }

    pub(super) fn engine(&mut self) -> &mut dyn Engine {
        self.engine.as_mut()
    }

    /// Fills in the drafts that are empty, where that pays.
    pub(super) fn fill_drafts(&mut self, candidates: &mut [DraftCandidate]) {
        let sharing = candidates.iter().filter(|candidate| candidate.draft.is_empty()).count();
        let mut budget = self.engine.info().max_step_tokens.min(Self::CATCH_UP_TOKENS + sharing);
        let mut work = Vec::new();
        for (index, candidate) in candidates.iter_mut().enumerate() {
            self.learn(candidate);
            self.allowance = (self.allowance + TRIAL_SHARE * candidate.prices.token).min(1.0);
            let behind = candidate.sequence.tokens.len() - candidate.kv.computed;
            let catch_up = behind.min(budget);
            if candidate.draft.is_empty() && catch_up > 0 {
                let count = self.worthwhile_length(candidate, behind, catch_up, sharing);
                if count > 0 && self.reserve(candidate, count) {
                    budget -= catch_up;
                    work.push(DraftWork {
                        candidate: index,
                        catch_up,
                        draft_tokens: if catch_up == behind { count } else { 0 },
                    });
                }
            }
        }
        for round in 0.. {
            work.retain(|work| round == 0 || round < work.draft_tokens);
            if work.is_empty() || self.run(candidates, &work).is_err() {
                break;
            }
        }
        for candidate in candidates.iter_mut().filter(|candidate| candidate.draft.is_empty()) {
            candidate
                .draft
                .extend(candidate.kv.drafted.iter().take_while(|&&id| (id as usize) < self.target_vocabulary));
        }
    }

    /// Scores the last draft, and keeps the KV of its tokens that were right.
    fn learn(&mut self, DraftCandidate { sequence, kv, .. }: &mut DraftCandidate) {
        let drafted = std::mem::take(&mut kv.drafted);
        let came = &sequence.tokens[kv.computed..];
        let right = drafted.iter().zip(came).take_while(|(drafted, token)| drafted == token).count();
        for judged in 0..(right + 1).min(drafted.len()).min(came.len()) {
            self.chance += LEARNING_RATE * (f64::from(u8::from(judged < right)) - self.chance);
        }
        kv.computed = (kv.computed + right.min(drafted.len().saturating_sub(1))).min(sequence.tokens.len() - 1);
    }

    /// How long a draft to make for a sequence whose draft KV is `behind` by so many tokens, of which `catch_up` would run
    /// now. `sharing` sequences share each step of the draft model.
    fn worthwhile_length(
        &mut self,
        candidate: &DraftCandidate,
        behind: usize,
        catch_up: usize,
        sharing: usize,
    ) -> usize {
        let drafting = self.cost.step / sharing as f64 + self.cost.token;
        let prices = DraftPrices { draft_token: candidate.prices.draft_token + drafting, ..candidate.prices };
        let (count, gain) = prices.best(std::iter::repeat_n(self.chance, candidate.sequence.max_draft));
        let catching_up = |tokens: usize| self.cost.token * (tokens - 1) as f64;
        let pays_back = catching_up(behind) < PAYBACK_TOKENS * prices.token * (1.0 - 1.0 / gain);
        if count > 0 && (pays_back || prices.fixed.is_some()) {
            return count;
        }
        if self.allowance < prices.draft_token + catching_up(behind) {
            return 0;
        }
        self.allowance -= prices.draft_token + catching_up(catch_up);
        1
    }

    fn reserve(&self, DraftCandidate { sequence, kv, .. }: &mut DraftCandidate, count: usize) -> bool {
        let (info, length) = (self.engine.info(), sequence.tokens.len() + count);
        let is_known = sequence.tokens[kv.computed..].iter().all(|&id| (id as usize) < info.vocab_size);
        let pages = kv.pages.get_or_insert_with(|| self.pool.empty_table());
        is_known && length <= info.max_length && self.pool.grow(pages, info.groups.pool_pages(length), 0)
    }

    /// Runs one step of the draft model, in which each sequence catches up or runs its latest draft token.
    fn run(&mut self, candidates: &mut [DraftCandidate], work: &[DraftWork]) -> baton_engine::Result<()> {
        let groups = self.engine.info().groups.attention();
        let chunks: Vec<Chunk> =
            work.iter().map(|work| next_chunk(&candidates[work.candidate], work, groups)).collect();
        let size = StepCost::work(chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len())));
        let start = Instant::now();
        self.engine.submit(Step { chunks, ..Step::default() })?;
        let outputs = self.engine.complete()?;
        self.cost.observe(size, start.elapsed().as_secs_f64());
        for (work, outputs) in work.iter().zip(outputs) {
            let kv = &mut candidates[work.candidate].kv;
            if kv.drafted.is_empty() {
                kv.computed += work.catch_up;
            }
            kv.drafted.extend(outputs.first().map(|output| output.token));
        }
        Ok(())
    }
}

fn next_chunk(DraftCandidate { sequence, kv, .. }: &DraftCandidate, work: &DraftWork, groups: usize) -> Chunk {
    let (start, tokens) = match kv.drafted.last() {
        None => (kv.computed, sequence.tokens[kv.computed..][..work.catch_up].to_vec()),
        Some(&last) => (kv.computed + kv.drafted.len() - 1, vec![last]),
    };
    let mut outputs = Vec::new();
    if work.draft_tokens > 0 {
        // It samples with the same random number as the main model will, so similar distributions give the same token.
        let (params, position) = (sequence.sampling.clone(), start + tokens.len());
        let pick = Pick::Sample(Sample { params, choice: sequence.choice, position, ..Sample::default() });
        outputs.push(OutputSpec { row: tokens.len() - 1, pick, ..OutputSpec::default() });
    }
    // The groups take the lease's pages in turn.
    let pages = kv.pages.as_ref().map_or(&[][..], Lease::pages);
    let tables = (0..groups).map(|group| pages.iter().skip(group).step_by(groups).copied().collect()).collect();
    Chunk { tokens, start, tables, outputs, ..Chunk::default() }
}
