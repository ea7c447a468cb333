//! Guessing with a smaller model, which keeps KV of its own for the sequences that it follows.

use std::time::Instant;

use baton_engine::{Chunk, Engine, OutputSpec, Pick, Sample, Step};
use baton_kv::{Lease, PagePool};
use baton_protocol::StepCost;

use super::{Candidate, Prices};

/// Catching up must pay for itself within this many generated tokens.
const PAYBACK_TOKENS: f64 = 96.0;
/// While it does not pay, the model is still tried for this share of the time, to notice when it would.
const TRIAL_SHARE: f64 = 0.01;
const LEARNING_RATE: f64 = 0.04;

#[derive(Default)]
pub struct Context {
    pages: Option<Lease>,
    /// Leading tokens of the sequence whose KV is in place.
    computed: usize,
    /// The guesses that follow them. All but the last have KV too.
    guessed: Vec<u32>,
}

pub struct DraftModel {
    engine: Box<dyn Engine>,
    pool: PagePool,
    cost: StepCost,
    target_vocabulary: usize,
    /// How often a guess is right.
    chance: f64,
    /// Seconds that trials may use.
    allowance: f64,
}

impl DraftModel {
    /// Tokens that the draft model catches up on in one step, which bounds the gap that it adds to streams.
    pub const CATCH_UP_TOKENS: usize = 64;
    pub const POOL_TOKENS: usize = 1 << 16;

    pub fn new(cost: StepCost, engine: Box<dyn Engine>, target_vocabulary: usize) -> Self {
        let pool = PagePool::new(engine.info().pages, engine.info().resident_pages);
        Self { engine, pool, cost, target_vocabulary, chance: 0.7, allowance: 0.0 }
    }

    /// Fills in the `guesses` that are empty, where that pays. `prices` takes a sequence's length.
    pub(super) fn guess(
        &mut self,
        candidates: &mut [Candidate],
        guesses: &mut [Vec<u32>],
        prices: impl Fn(usize) -> Prices,
    ) {
        let sharing = guesses.iter().filter(|guesses| guesses.is_empty()).count();
        let mut budget = self.engine.info().max_step_tokens.min(Self::CATCH_UP_TOKENS + sharing);
        // For each candidate taken: its place, the tokens to catch up on now, and the guesses to make.
        let mut taken = Vec::new();
        for (place, candidate) in candidates.iter_mut().enumerate() {
            self.learn(candidate);
            let prices = prices(candidate.tokens.len());
            self.allowance = (self.allowance + TRIAL_SHARE * prices.token).min(1.0);
            let behind = candidate.tokens.len() - candidate.guesser.draft.computed;
            let now = behind.min(budget);
            if guesses[place].is_empty() && now > 0 {
                let count = self.worth(candidate.most, behind, now, sharing, prices);
                if count > 0 && self.reserve(candidate, count) {
                    budget -= now;
                    taken.push((place, now, if now == behind { count } else { 0 }));
                }
            }
        }
        for round in 0.. {
            taken.retain(|&(_, _, count)| round == 0 || round < count);
            if taken.is_empty() || self.run(candidates, &taken).is_err() {
                break;
            }
        }
        for (candidate, guesses) in candidates.iter().zip(guesses).filter(|(_, guesses)| guesses.is_empty()) {
            let known =
                candidate.guesser.draft.guessed.iter().take_while(|&&id| (id as usize) < self.target_vocabulary);
            guesses.extend(known);
        }
    }

    /// Scores the last guesses, and keeps the KV of those that were right.
    fn learn(&mut self, Candidate { tokens, guesser, .. }: &mut Candidate) {
        let context = &mut guesser.draft;
        let guessed = std::mem::take(&mut context.guessed);
        let came = &tokens[context.computed..];
        let right = guessed.iter().zip(came).take_while(|(guess, token)| guess == token).count();
        for judged in 0..(right + 1).min(guessed.len()).min(came.len()) {
            self.chance += LEARNING_RATE * (f64::from(u8::from(judged < right)) - self.chance);
        }
        context.computed = (context.computed + right.min(guessed.len().saturating_sub(1))).min(tokens.len() - 1);
    }

    /// How many guesses to make for a sequence whose draft KV is `behind` by so many tokens, of which `now` would run.
    fn worth(&mut self, most: usize, behind: usize, now: usize, sharing: usize, target: Prices) -> usize {
        let drafting = self.cost.step / sharing as f64 + self.cost.token;
        let prices = Prices { guess: target.guess + drafting, ..target };
        let (count, gain) = prices.best(std::iter::repeat_n(self.chance, most));
        let catching_up = |tokens: usize| self.cost.token * (tokens - 1) as f64;
        let pays_back = catching_up(behind) < PAYBACK_TOKENS * target.token * (1.0 - 1.0 / gain);
        if count > 0 && (pays_back || target.fixed.is_some()) {
            return count;
        }
        if self.allowance < prices.guess + catching_up(behind) {
            return 0;
        }
        self.allowance -= prices.guess + catching_up(now);
        1
    }

    fn reserve(&self, Candidate { tokens, guesser, .. }: &mut Candidate, count: usize) -> bool {
        let (info, context) = (self.engine.info(), &mut guesser.draft);
        let length = tokens.len() + count;
        let readable = tokens[context.computed..].iter().all(|&id| (id as usize) < info.vocab_size);
        let pages = context.pages.get_or_insert_with(|| self.pool.lookup(&[]));
        readable && length <= info.max_length && self.pool.grow(pages, info.layout.pages_for(length), 0)
    }

    /// One step of the draft model: each sequence catches up, or runs its latest guess.
    fn run(&mut self, candidates: &mut [Candidate], taken: &[(usize, usize, usize)]) -> baton_engine::Result<()> {
        let chunk = |&(place, now, count): &(usize, usize, usize)| {
            let Candidate { tokens, choice, params, guesser, .. } = &candidates[place];
            let Context { pages, computed, guessed } = &guesser.draft;
            let (start, tokens) = match guessed.last() {
                None => (*computed, tokens[*computed..computed + now].to_vec()),
                Some(&guess) => (computed + guessed.len() - 1, vec![guess]),
            };
            // With the target's random number, similar distributions give the same token.
            let draw = Sample {
                params: (*params).clone(),
                choice: *choice,
                position: start + tokens.len(),
                ..Sample::default()
            };
            let read = OutputSpec { row: tokens.len() - 1, pick: Pick::Sample(draw), ..OutputSpec::default() };
            let pages = pages.as_ref().map_or_else(Vec::new, |lease| lease.pages().to_vec());
            Chunk { tokens, start, pages, outputs: Vec::from_iter((count > 0).then_some(read)), ..Chunk::default() }
        };
        let chunks: Vec<Chunk> = taken.iter().map(chunk).collect();
        let work = StepCost::work(chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len())));
        let start = Instant::now();
        self.engine.submit(Step { chunks, ..Step::default() })?;
        let readings = self.engine.complete()?;
        self.cost.observe(work, start.elapsed().as_secs_f64());
        for (&(place, now, _), readings) in taken.iter().zip(readings) {
            let context = &mut candidates[place].guesser.draft;
            if context.guessed.is_empty() {
                context.computed += now;
            }
            context.guessed.extend(readings.first().map(|reading| reading.token));
        }
        Ok(())
    }
}
