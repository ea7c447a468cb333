//! Steps as they travel to ranks. Lists that grow with a sequence are sent as the change since its last step.
//!
//! Both sides keep the lists in numbered slots. The leader chooses the slots, and compares contents, so a sequence that
//! lands in another's slot only costs bytes.

use std::collections::HashMap;
use std::sync::Arc;

use baton_kv::{BlockTable, PageId};
use baton_protocol::{Chunk, Pick, Sample, SamplingParams, Step};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct PackedStep {
    /// The step, less the lists that `changes` describe.
    step: Step,
    changes: Vec<ChunkChange>,
}

#[derive(Serialize, Deserialize)]
struct ChunkChange {
    slot: usize,
    /// A table that is `None` is the one that the slot had last.
    tables: Vec<Option<TableChange>>,
    samples: Vec<SampleChange>,
}

/// A field that is `None` is the same as in the slot's last sample.
#[derive(Serialize, Deserialize)]
struct SampleChange {
    params: Option<Arc<SamplingParams>>,
    prompt: Option<Arc<[u32]>>,
    generated: Change<u32>,
}

/// A list, given as how much of the known list is kept and what is added to that.
#[derive(Serialize, Deserialize)]
struct Change<T> {
    kept: usize,
    added: Vec<T>,
}

impl<T: Copy + PartialEq> Change<T> {
    fn between(known: &[T], new: &[T]) -> Self {
        // Comparing whole slices is far quicker, and nearly always settles it.
        let shared = known.len().min(new.len());
        let agree = known[..shared] == new[..shared];
        let kept = if agree { shared } else { known.iter().zip(new).take_while(|(a, b)| a == b).count() };
        Self { kept, added: new[kept..].to_vec() }
    }

    fn replace(known: &mut Vec<T>, new: Vec<T>) -> Self {
        Self::between(&std::mem::replace(known, new), known)
    }

    fn apply(self, known: &mut Vec<T>) -> Vec<T> {
        known.truncate(self.kept);
        known.extend(self.added);
        known.clone()
    }
}

/// A table, given as its first page's number, and the change to the known table's pages from that one on.
#[derive(Serialize, Deserialize)]
struct TableChange {
    first: usize,
    pages: Change<PageId>,
}

impl TableChange {
    /// Stores `new`, and returns the change unless it is a clone of `known`. Only a changed table is looked into.
    fn replace(known: &mut BlockTable, new: BlockTable) -> Option<Self> {
        if known.is_same(&new) {
            return None;
        }
        let change = Self { first: new.first, pages: Change::between(pages_from(known, new.first), &new.pages) };
        *known = new;
        Some(change)
    }

    fn apply(self, known: &BlockTable) -> BlockTable {
        let kept = pages_from(known, self.first)[..self.pages.kept].iter().copied();
        BlockTable { first: self.first, pages: kept.chain(self.pages.added).collect() }
    }
}

/// A table's pages from the one with this number on. There are none if it lacks that one.
fn pages_from(table: &BlockTable, number: usize) -> &[PageId] {
    number.checked_sub(table.first).and_then(|skipped| table.pages.get(skipped..)).unwrap_or_default()
}

/// Stores `new`, and returns it if it differs from what was known.
fn replace_shared<T: PartialEq + ?Sized>(known: &mut Arc<T>, new: Arc<T>) -> Option<Arc<T>> {
    let old = std::mem::replace(known, new);
    if Arc::ptr_eq(&old, known) || old == *known { None } else { Some(known.clone()) }
}

/// What both sides know of the sequence in one slot.
#[derive(Default)]
struct KnownLists {
    tables: Vec<BlockTable>,
    params: Arc<SamplingParams>,
    prompt: Arc<[u32]>,
    generated: Vec<u32>,
}

fn samples(chunk: &mut Chunk) -> impl Iterator<Item = &mut Sample> {
    chunk.outputs.iter_mut().filter_map(|read| match &mut read.pick {
        Pick::Sample(sample) | Pick::GivenUnder(_, sample) => Some(sample),
        Pick::None | Pick::Given(_) => None,
    })
}

/// Packs steps on the leader.
pub struct Packer {
    slots: Vec<KnownLists>,
    /// Each sequence's slot, and the last step that it was in.
    places: HashMap<(u64, u32), (usize, u64)>,
    steps: u64,
}

impl Packer {
    pub fn new(slots: usize) -> Self {
        Self { slots: (0..slots.max(1)).map(|_| KnownLists::default()).collect(), places: HashMap::new(), steps: 0 }
    }

    pub fn pack(&mut self, mut step: Step) -> PackedStep {
        self.steps += 1;
        let change = |chunk: &mut Chunk| {
            let slot = self.place(chunk.sequence);
            let known = &mut self.slots[slot];
            known.tables.resize(chunk.tables.len(), BlockTable::default());
            let tables = chunk.tables.drain(..).zip(&mut known.tables);
            let tables = tables.map(|(table, known)| TableChange::replace(known, table)).collect();
            let samples = samples(chunk).map(|sample| SampleChange {
                params: replace_shared(&mut known.params, std::mem::take(&mut sample.params)),
                prompt: replace_shared(&mut known.prompt, std::mem::take(&mut sample.prompt)),
                generated: Change::replace(&mut known.generated, std::mem::take(&mut sample.generated)),
            });
            ChunkChange { slot, tables, samples: samples.collect() }
        };
        let changes = step.chunks.iter_mut().map(change).collect();
        PackedStep { step, changes }
    }

    /// Once all slots are taken, a new sequence gets the one that has been idle longest.
    fn place(&mut self, sequence: (u64, u32)) -> usize {
        let slot = match self.places.get(&sequence) {
            Some(&(slot, _)) => slot,
            None if self.places.len() < self.slots.len() => self.places.len(),
            None => {
                let (&idle, &(slot, _)) =
                    self.places.iter().min_by_key(|(_, (_, step))| *step).expect("there is a slot");
                self.places.remove(&idle);
                slot
            }
        };
        self.places.insert(sequence, (slot, self.steps));
        slot
    }
}

/// Unpacks steps on a rank. It must see every step, in order.
#[derive(Default)]
pub struct Unpacker(HashMap<usize, KnownLists>);

impl Unpacker {
    pub fn unpack(&mut self, PackedStep { mut step, changes }: PackedStep) -> Step {
        for (chunk, change) in step.chunks.iter_mut().zip(changes) {
            let known = self.0.entry(change.slot).or_default();
            known.tables.resize(change.tables.len(), BlockTable::default());
            for (change, known) in change.tables.into_iter().zip(&mut known.tables) {
                if let Some(change) = change {
                    *known = change.apply(known);
                }
                // The engine gets a clone of the table that it had last, and so need not look into it either.
                chunk.tables.push(known.clone());
            }
            for (sample, change) in samples(chunk).zip(change.samples) {
                known.params = change.params.unwrap_or_else(|| known.params.clone());
                known.prompt = change.prompt.unwrap_or_else(|| known.prompt.clone());
                (sample.params, sample.prompt) = (known.params.clone(), known.prompt.clone());
                sample.generated = change.generated.apply(&mut known.generated);
            }
        }
        step
    }
}

#[cfg(test)]
mod tests {
    use baton_protocol::OutputSpec;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::group::protocol::{LeaderCommand, encode};

    /// A decode step's chunk, with every penalty.
    fn chunk(job: u64, prompt: usize, generated: usize) -> Chunk {
        let logit_bias = vec![(job as u32, 1.0); 100];
        let sample = Sample {
            params: Arc::new(SamplingParams { repetition_penalty: 1.1, logit_bias, ..SamplingParams::default() }),
            prompt: (job as u32..).take(prompt).collect(),
            generated: (0..generated as u32).map(|token| token * (job as u32 + 1)).collect(),
            ..Sample::default()
        };
        let pages = (prompt + generated).div_ceil(16);
        // The second group's window is half as long as the prompt.
        let table = |first: usize| BlockTable {
            first,
            pages: (first..pages).map(|page| PageId(1000 * (job as u32 % 2 + 1) + page as u32)).collect(),
        };
        Chunk {
            sequence: (job, 0),
            tokens: vec![7],
            start: prompt + generated - 1,
            tables: vec![table(0), table((prompt / 2 + generated) / 16)],
            outputs: vec![OutputSpec { pick: Pick::Sample(sample), ..OutputSpec::default() }],
            ..Chunk::default()
        }
    }

    #[test]
    fn a_decode_step_has_as_many_bytes_after_8000_tokens_as_after_800() {
        let bytes = |length: usize| {
            let mut packer = Packer::new(4);
            let mut send = |generated| {
                let step =
                    Step { chunks: vec![chunk(1, length, generated), chunk(2, length, generated)], ..Step::default() };
                encode(&LeaderCommand::Step(packer.pack(step)), &[]).unwrap().len()
            };
            send(length);
            (1..=32).map(|more| send(length + more)).sum::<usize>() / 32
        };
        let (short, long) = (bytes(800), bytes(8000));
        println!("{short} and {long} bytes a step");
        // Numbers take one more byte as they grow.
        assert!(long <= short + 8 && long < 200, "{short} and {long} bytes a step");
    }

    #[test]
    fn a_table_that_has_not_changed_is_not_sent_and_stays_the_same_on_a_rank() {
        let (mut packer, mut unpacker) = (Packer::new(1), Unpacker::default());
        let step = Step { chunks: vec![chunk(1, 800, 5)], ..Step::default() };
        let before = unpacker.unpack(packer.pack(step.clone())).chunks.remove(0).tables;
        let packed = packer.pack(step);
        assert!(matches!(packed.changes[0].tables[..], [None, None]));
        let after = unpacker.unpack(packed).chunks.remove(0).tables;
        assert!(before[0].is_same(&after[0]) && before[1].is_same(&after[1]));
    }

    #[test]
    fn steps_arrive_unchanged_when_sequences_shrink_and_outnumber_the_slots() {
        let (mut packer, mut unpacker, mut random) = (Packer::new(3), Unpacker::default(), StdRng::seed_from_u64(1));
        for _ in 0..500 {
            let chunks = (0..random.random_range(0..6)).map(|_| {
                let mut chunk =
                    chunk(random.random_range(0..5), random.random_range(39..41), random.random_range(0..40));
                Arc::make_mut(&mut chunk.tables[0].pages)[random.random_range(0..3)].0 += random.random_range(0..2);
                chunk.outputs = vec![chunk.outputs[0].clone(); random.random_range(0..3)];
                chunk
            });
            let step = Step { chunks: chunks.collect(), ..Step::default() };
            assert_eq!(unpacker.unpack(packer.pack(step.clone())), step);
        }
    }
}
