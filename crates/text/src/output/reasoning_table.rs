//! Tells from token ids alone where an answer stands in its reasoning, and which tokens end that.
//!
//! A mark may be one token or several, and may share a token with its neighbours. So the marks are first followed byte
//! by byte, as the parsers do, and the tokens are then sorted into classes by what their bytes do in each state.

use std::collections::HashMap;
use std::hash::Hash;

use super::reasoning_format::{BODY_ENDS, HEADER_END, MESSAGE_START};
use super::{Reasoning, ReasoningFormat};
use crate::Tokenizer;

pub struct ReasoningTable {
    /// Token ids with their classes, by rising id. A token that is not listed has class 0.
    pub classes: Vec<(u32, u32)>,
    pub rows: Vec<ReasoningRow>,
}

/// One state of a [`ReasoningTable`].
pub struct ReasoningRow {
    /// For each class of token, the row that it leads to.
    pub next: Vec<u8>,
    pub is_inside: bool,
    /// The next token on the shortest way out of the reasoning.
    pub closing: Option<u32>,
    /// With channels, the tokens that would make this header one of reasoning.
    pub opening: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum MarkPhase {
    /// The opener may come next.
    Opening,
    Inside,
    /// With channels, a message of reasoning has ended and the next has yet to start.
    Between,
    /// With channels, another message may still bring more reasoning.
    Answer,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct MarkState {
    phase: MarkPhase,
    /// The text's last bytes, which could be the start of a mark.
    held: Vec<u8>,
}

impl MarkState {
    fn at(phase: MarkPhase) -> Self {
        Self { phase, held: Vec::new() }
    }

    fn after(mut self, byte: u8, format: ReasoningFormat) -> Self {
        if self.phase == MarkPhase::Opening && self.held.is_empty() && byte.is_ascii_whitespace() {
            return self;
        }
        self.held.push(byte);
        let (marks, then): (&[&str], _) = match (self.phase, format.has_channels()) {
            (MarkPhase::Opening, _) => (&[format.opener().trim_start()], MarkPhase::Inside),
            (MarkPhase::Inside, false) => (&[format.closer()], MarkPhase::Answer),
            (MarkPhase::Inside, true) => (&BODY_ENDS, MarkPhase::Between),
            (MarkPhase::Between | MarkPhase::Answer, true) => (&[MESSAGE_START], MarkPhase::Opening),
            (MarkPhase::Between | MarkPhase::Answer, false) => return Self::at(MarkPhase::Answer),
        };
        if marks.iter().any(|mark| mark.as_bytes() == self.held) {
            let starts_next = then == MarkPhase::Between && MESSAGE_START.as_bytes().starts_with(&self.held);
            return if starts_next { Self { phase: then, ..self } } else { Self::at(then) };
        } else if marks.iter().any(|mark| mark.as_bytes().starts_with(&self.held)) {
            return self;
        }
        let (phase, again) = match self.phase {
            MarkPhase::Between => (MarkPhase::Opening, &self.held[..]),
            MarkPhase::Opening => (MarkPhase::Answer, &self.held[..]),
            phase => (phase, &self.held[1..]),
        };
        again.iter().fold(Self::at(phase), |state, &byte| state.after(byte, format))
    }

    /// Whether a header has come far enough to say that its message is reasoning.
    fn names_reasoning(&self, format: ReasoningFormat) -> bool {
        let name = format.opener().trim_start().trim_end_matches(HEADER_END);
        self.phase == MarkPhase::Inside || self.phase == MarkPhase::Opening && self.held.starts_with(name.as_bytes())
    }
}

/// Numbers distinct values in the order in which they first come.
struct Numbering<T> {
    values: Vec<T>,
    numbers: HashMap<T, usize>,
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    fn of(values: impl IntoIterator<Item = T>) -> Self {
        let values: Vec<T> = values.into_iter().collect();
        Self { numbers: values.iter().cloned().zip(0..).collect(), values }
    }

    fn number(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }
}

impl ReasoningTable {
    /// The row in which the answer begins.
    pub fn first_row(reasoning: Reasoning) -> u8 {
        reasoning.open.into()
    }

    /// This reads every token below `vocab_size`, so keep the result.
    pub fn new(format: ReasoningFormat, tokenizer: &Tokenizer, vocab_size: u32) -> Self {
        let (states, moves) = follow_bytes(format);
        let all_marks = [format.opener(), format.closer(), &BODY_ENDS.concat()].concat();
        let bytes_of = |id: u32| {
            // The parsers see no special token that is not part of a mark.
            let is_hidden = tokenizer.is_special(id) && !all_marks.contains(&*tokenizer.token_text(id));
            if is_hidden { &[][..] } else { tokenizer.token_bytes(id) }
        };

        // A column says where some bytes lead from each state. There are few, so each step between two is made once.
        let mut columns = Numbering::of([(0..states.len() as u8).collect::<Vec<u8>>()]);
        let mut steps = HashMap::new();
        let mut column_of = |bytes: &[u8]| {
            bytes.iter().fold(0, |column: usize, &byte| {
                *steps.entry((column, byte)).or_insert_with(|| {
                    let next = columns.values[column].iter().map(|&state| moves[usize::from(state)][usize::from(byte)]);
                    columns.number(next.collect())
                })
            })
        };
        // No mark has this byte, so most tokens do what it does.
        let mut used = Numbering::of([column_of(b"\0")]);
        let classes = (0..vocab_size).map(|id| (id, used.number(column_of(bytes_of(id))) as u32));
        let classes: Vec<_> = classes.filter(|&(_, class)| class != 0).collect();

        let longest_start = |text: &[u8]| {
            let starts = classes
                .iter()
                .map(|&(id, _)| id)
                .filter(|&id| !bytes_of(id).is_empty() && text.starts_with(bytes_of(id)));
            starts.max_by_key(|&id| (bytes_of(id).len(), tokenizer.is_special(id)))
        };
        // A mark that has a token of its own is never spelled out, whatever has come of it.
        let next_of = |mark: &str, held: &[u8]| {
            let whole = longest_start(mark.as_bytes()).filter(|&id| bytes_of(id).len() == mark.len());
            whole.or_else(|| longest_start(mark.as_bytes().strip_prefix(held).unwrap_or(mark.as_bytes())))
        };
        let row = |(index, state): (usize, &MarkState)| {
            let next: Vec<u8> = used.values.iter().map(|&column| columns.values[column][index]).collect();
            let may_open = format.has_channels() && state.phase == MarkPhase::Opening && !state.names_reasoning(format);
            let opens = |class: u32| may_open && states[usize::from(next[class as usize])].names_reasoning(format);
            ReasoningRow {
                is_inside: state.phase == MarkPhase::Inside,
                closing: match state.phase {
                    MarkPhase::Inside => next_of(format.closer(), &state.held),
                    MarkPhase::Between => next_of(MESSAGE_START, &state.held),
                    MarkPhase::Opening | MarkPhase::Answer => None,
                },
                opening: classes.iter().filter(|&&(_, class)| opens(class)).map(|&(id, _)| id).collect(),
                next,
            }
        };
        let rows = states.iter().enumerate().map(row).collect();
        Self { classes, rows }
    }
}

/// Lists the states that a format has, and where each byte leads from each. No format has as many as 256.
fn follow_bytes(format: ReasoningFormat) -> (Vec<MarkState>, Vec<[u8; 256]>) {
    let mut states = Numbering::of([MarkPhase::Opening, MarkPhase::Inside].map(MarkState::at));
    let mut moves = Vec::new();
    while let Some(state) = states.values.get(moves.len()).cloned() {
        moves.push(std::array::from_fn(|byte| states.number(state.clone().after(byte as u8, format)) as u8));
    }
    (states.values, moves)
}
