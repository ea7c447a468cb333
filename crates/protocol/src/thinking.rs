//! A limit on the tokens of a choice's reasoning, in a form that needs no tokenizer.

use std::sync::Arc;

/// Once a choice has reasoned for `tokens` tokens, the rules of the automaton's states apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThinkingBudget {
    pub tokens: u32,
    /// The state that the prompt leaves.
    pub start: u8,
    pub automaton: Arc<ThinkingAutomaton>,
}

/// Follows the marks around reasoning, however they are cut into tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThinkingAutomaton {
    /// Token ids with their classes, by rising id. A token that is not listed has class 0.
    pub classes: Vec<(u32, u32)>,
    pub states: Vec<ThinkingState>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThinkingState {
    /// For each class of token, the state that it leads to.
    pub next: Vec<u8>,
    /// A token that is generated in this state counts against the budget.
    pub is_reasoning: bool,
    /// The only token that may come once the budget is spent.
    pub forced: Option<u32>,
    /// The tokens that may not come once the budget is spent.
    pub banned: Vec<u32>,
}

/// Where a choice stands. It is a function of the tokens that the choice has generated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThinkingProgress {
    state: u8,
    spent: u32,
}

impl ThinkingBudget {
    /// Whether every state, class and forced token that it names exists.
    pub fn is_well_formed(&self, vocab_size: usize) -> bool {
        let ThinkingAutomaton { classes, states } = &*self.automaton;
        let last_class = classes.iter().map(|&(_, class)| class as usize).max().unwrap_or(0);
        let exists = |state: &u8| usize::from(*state) < states.len();
        let is_whole = |state: &ThinkingState| {
            state.next.len() > last_class
                && state.next.iter().all(exists)
                && state.forced.is_none_or(|id| (id as usize) < vocab_size)
        };
        exists(&self.start) && classes.is_sorted() && states.iter().all(is_whole)
    }

    pub fn progress_after(&self, generated: &[u32]) -> ThinkingProgress {
        self.advance(ThinkingProgress { state: self.start, spent: 0 }, generated)
    }

    pub fn advance(&self, progress: ThinkingProgress, tokens: &[u32]) -> ThinkingProgress {
        let classes = &self.automaton.classes;
        tokens.iter().fold(progress, |progress, token| {
            let class = classes.binary_search_by_key(token, |&(id, _)| id).map_or(0, |place| classes[place].1);
            let state = self.state(progress);
            let spent = progress.spent + u32::from(state.is_reasoning);
            ThinkingProgress { state: state.next[class as usize], spent }
        })
    }

    /// The state whose rules the next token must obey. There is none while some of the budget is left.
    pub fn rules(&self, progress: ThinkingProgress) -> Option<&ThinkingState> {
        (progress.spent >= self.tokens).then(|| self.state(progress))
    }

    /// Whether the rules after `unknown` more tokens could depend on which tokens those are.
    pub fn could_bind_after(&self, progress: ThinkingProgress, unknown: u32) -> bool {
        let is_final = || self.state(progress).next.iter().all(|&next| next == progress.state);
        progress.spent + unknown >= self.tokens && (self.state(progress).is_reasoning || !is_final())
    }

    fn state(&self, progress: ThinkingProgress) -> &ThinkingState {
        &self.automaton.states[usize::from(progress.state)]
    }
}

impl ThinkingAutomaton {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let state = |state: &ThinkingState| size_of_val(state) + state.next.len() + size_of_val(&*state.banned);
        size_of_val(&*self.classes) + self.states.iter().map(state).sum::<usize>()
    }
}
