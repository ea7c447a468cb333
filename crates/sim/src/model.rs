//! A model in which every output depends on the KV of every earlier position, as read from the pages.

use baton_kv::PageId;
use baton_sched::Chunk;

use crate::Ask;

pub const VOCABULARY: u32 = 64;

fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    mixed ^ mixed >> 29
}

/// The output of one position, from which the next token is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(pub u64);

impl State {
    fn first(ask: &Ask) -> Self {
        Self(ask.salt)
    }

    /// Runs `token`, and returns its KV.
    fn run(&mut self, token: u32) -> u64 {
        let kv = mix(self.0, token.into());
        self.attend(kv);
        kv
    }

    fn attend(&mut self, kv: u64) {
        self.0 = mix(self.0.rotate_left(7), kv);
    }

    pub fn draw(self, ask: &Ask, choice: u32) -> u32 {
        (mix(mix(self.0, ask.seed), choice.into()) >> 20) as u32 % VOCABULARY
    }
}

/// The state after each token of the prompt, with no pages involved.
pub fn prompt_states(ask: &Ask) -> Vec<State> {
    let mut state = State::first(ask);
    let after = |&token: &u32| {
        state.run(token);
        state
    };
    ask.prompt.iter().map(after).collect()
}

/// The right answer.
pub fn answer(ask: &Ask, choice: u32) -> Vec<u32> {
    let (mut state, mut tokens) = (prompt_states(ask)[ask.prompt.len() - 1], Vec::new());
    while tokens.len() < ask.max_tokens as usize && tokens.last().is_none_or(|last| !ask.stop_ids.contains(last)) {
        tokens.push(state.draw(ask, choice));
        state.run(tokens[tokens.len() - 1]);
    }
    tokens
}

/// One word for each position of each page.
pub struct Memory {
    words: Vec<u64>,
    page_tokens: usize,
}

impl Memory {
    pub fn new(pages: usize, page_tokens: usize) -> Self {
        Self { words: vec![0; pages * page_tokens], page_tokens }
    }

    /// Empty if the memory is, as it is when answers are not checked.
    pub fn read(&self, page: PageId) -> Vec<u64> {
        self.words.chunks(self.page_tokens).nth(page.index()).unwrap_or_default().to_vec()
    }

    pub fn write(&mut self, page: PageId, words: &[u64]) {
        if let Some(slot) = self.words.chunks_mut(self.page_tokens).nth(page.index()) {
            slot.copy_from_slice(words);
        }
    }

    /// Runs a chunk, and returns the state after each of its tokens.
    pub fn forward(&mut self, ask: &Ask, chunk: &Chunk) -> Vec<State> {
        let mut state = State::first(ask);
        if self.words.is_empty() {
            return vec![state; chunk.tokens.len()];
        }
        let size = self.page_tokens;
        let slot = |position: usize| chunk.pages[position / size].index() * size + position % size;
        (0..chunk.start).for_each(|position| state.attend(self.words[slot(position)]));
        let run = |(position, &token): (usize, &u32)| {
            self.words[slot(position)] = state.run(token);
            state
        };
        (chunk.start..).zip(&chunk.tokens).map(run).collect()
    }
}
