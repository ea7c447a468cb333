//! What a costly request asks for, apart from any dialect, and how a seed picks one.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use super::dialects::Dialect;
use super::kinds::{KINDS, Kind};
use baton_tests::Protocol;

/// One case in this many combines several kinds. The others take the kinds in turn.
const MIXED_EVERY: usize = 5;
/// The cases in which every kind has had a turn.
pub const ROUND: usize = (KINDS.len() * MIXED_EVERY).div_ceil(MIXED_EVERY - 1);

#[derive(Clone)]
pub enum Constraint {
    Regex(String),
    Schema(Value),
    Grammar(String),
    Choice(Vec<String>),
}

/// What the client does about its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Manner {
    #[default]
    Reads,
    /// Hangs up once the cluster has used this many seconds of processor time.
    Leaves(f64),
    /// Takes the first bytes, and no more.
    Stalls,
}

/// A count of zero leaves its field out, or at the least that is legal.
#[derive(Default)]
pub struct Wish {
    /// How many clients send the request at once.
    pub clients: usize,
    pub manner: Manner,
    pub stream: bool,
    pub prompts: usize,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    pub choices: usize,
    pub stops: Vec<String>,
    pub stop_ids: usize,
    pub biased_ids: usize,
    pub penalties: bool,
    pub top_logprobs: usize,
    pub named_ids: usize,
    pub scores_prompt: bool,
    pub hidden_states: bool,
    pub constraint: Option<Constraint>,
    pub messages: usize,
    pub tools: Vec<Value>,
    pub template: Option<String>,
    pub images: Vec<Vec<u8>>,
    /// JSON values in a field that the router ignores.
    pub padding: usize,
}

pub struct Dice {
    pub random: StdRng,
    /// In the first round, each kind is at its limits and in its first variant.
    is_first_turn: bool,
}

impl Dice {
    /// The limit itself, or a number in its upper half.
    pub fn up_to(&mut self, limit: usize) -> usize {
        let is_at_limit = self.is_first_turn || self.random.random_bool(0.5);
        if is_at_limit { limit } else { self.random.random_range(limit.div_ceil(2)..=limit) }
    }

    pub fn variant<T: Clone>(&mut self, variants: &[T]) -> T {
        if self.is_first_turn { &variants[0] } else { variants.choose(&mut self.random).unwrap() }.clone()
    }

    pub fn letters(&mut self, count: usize) -> String {
        (0..count).map(|_| self.random.random_range('a'..='z')).collect()
    }
}

pub struct Case {
    /// The row of the report.
    pub kind: &'static str,
    /// The kinds that went into it.
    pub name: String,
    pub dialect: Dialect,
    pub protocol: Protocol,
    pub wish: Wish,
    pub dice: Dice,
}

impl Case {
    /// Depends on nothing but its arguments, so a case can be replayed alone.
    pub fn generate(seed: u64, number: usize) -> Self {
        let random = StdRng::seed_from_u64(seed ^ (number as u64).rotate_left(32));
        let (turn, is_mixed) = (number - number / MIXED_EVERY, number % MIXED_EVERY == MIXED_EVERY - 1);
        let mut dice = Dice { random, is_first_turn: turn < KINDS.len() && !is_mixed };
        let first = if is_mixed { KINDS.choose(&mut dice.random).unwrap() } else { &KINDS[turn % KINDS.len()] };
        let dialect = *first.dialects.choose(&mut dice.random).unwrap();
        let mut kinds = vec![first];
        if is_mixed {
            let fits = |kind: &&Kind| kind.dialects.contains(&dialect) && kind.name != first.name;
            kinds.extend(KINDS.iter().filter(fits).collect::<Vec<_>>().sample(&mut dice.random, 3).copied());
        }

        let leaves = Manner::Leaves(dice.random.random_range(0.02..1.0));
        let manner = dice.variant(&[Manner::Reads, Manner::Reads, leaves, Manner::Stalls]);
        let mut wish = Wish { manner, stream: dice.random.random(), ..Wish::default() };
        kinds.iter().for_each(|kind| (kind.apply)(&mut wish, &mut dice));
        let over_http = *[Protocol::Http1, Protocol::Http2].choose(&mut dice.random).unwrap();
        Self {
            kind: if is_mixed { "mixed" } else { first.name },
            name: kinds.iter().map(|kind| kind.name).collect::<Vec<_>>().join(" + "),
            protocol: if dialect.is_grpc() { Protocol::Grpc } else { over_http },
            dialect,
            wish,
            dice,
        }
    }
}
