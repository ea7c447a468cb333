//! Runs the toy model and its grammars, where a real worker has an engine and grammar threads.

use std::collections::BTreeMap;

use baton_protocol::{AdapterId, AdapterInfo, Chunk, Route, RowOutput, Step};
use baton_sched::{JobSpec, MaskRequest, StepMasks};

use crate::host::{SimHost, ToyKv};
use crate::model::{ToyState, grammar_mask, mask_words};

#[derive(Default)]
pub struct ToyEngine {
    /// The number of each adapter that is loaded.
    adapters: BTreeMap<AdapterId, u8>,
    loads: u32,
}

impl ToyEngine {
    pub fn load_adapter(&mut self, number: u8) -> AdapterInfo {
        self.loads += 1;
        self.adapters.insert(AdapterId(self.loads), number);
        AdapterInfo { id: AdapterId(self.loads), digest: [number; 32] }
    }

    pub fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.remove(&id).expect("an adapter was unloaded twice");
    }

    pub fn adapter_count(&self) -> usize {
        self.adapters.len()
    }

    /// `specs` has the job of each chunk, unless that has ended since the step was planned.
    pub fn run(&self, step: &Step, specs: &[Option<&JobSpec>], host: &mut SimHost) -> Vec<Vec<RowOutput>> {
        for &(from, to) in &step.copies {
            host.write(to, &host.read(from));
        }
        step.chunks.iter().zip(specs).map(|(chunk, &spec)| self.run_chunk(chunk, spec, host)).collect()
    }

    fn run_chunk(&self, chunk: &Chunk, spec: Option<&JobSpec>, host: &mut SimHost) -> Vec<RowOutput> {
        if !host.has_memory() {
            return vec![RowOutput::default(); chunk.outputs.len()];
        }
        let adapter =
            chunk.adapter.map(|id| *self.adapters.get(&id).expect("a step used an adapter that was unloaded"));
        let salt = spec.map_or("", |spec| &spec.job().cache_salt);
        let (mut state, own) = (ToyState::first(salt, adapter), 1 << host.arithmetic);
        let mut arithmetics = own;
        for position in 0..chunk.start {
            let kv = host.at(&chunk.tables[0].pages, position);
            state.attend(kv.hash);
            arithmetics |= kv.arithmetics;
        }
        // The job of a failed step may have another in flight, which reads pages that were never filled. That does no harm.
        let may_mix = spec.is_none_or(|spec| matches!(spec.route(), Route::Import(..)));
        assert!(arithmetics == own || may_mix, "a job got wrong pages from the cache: they are of another arithmetic");
        let mut states = Vec::with_capacity(chunk.tokens.len());
        for (position, &token) in (chunk.start..).zip(&chunk.tokens) {
            *host.at(&chunk.tables[0].pages, position) = ToyKv { hash: state.run(token), arithmetics };
            states.push(state);
        }
        chunk.outputs.iter().map(|output| states[output.row].output(output)).collect()
    }
}

/// Follows one choice through a grammar. Like a real matcher, it knows only the tokens that it is told of.
#[derive(Default)]
pub struct ToyMatcher {
    accepted: Vec<u32>,
}

impl ToyMatcher {
    /// The draft is what the grammar forces, and otherwise as much of the proposed draft as it allows.
    pub fn advance(&mut self, grammar: &str, request: &MaskRequest) -> StepMasks {
        self.accepted.extend(&request.tokens);
        let (mut ahead, mut step) = (self.accepted.clone(), StepMasks::default());
        loop {
            let mask = grammar_mask(grammar, &ahead);
            step.masks.push(mask_words(mask));
            let proposed = request.draft.get(step.draft.len()).copied().filter(|&token| mask >> token & 1 == 1);
            let next = if mask.is_power_of_two() { Some(mask.trailing_zeros()) } else { proposed };
            match next {
                Some(token) if step.draft.len() < request.max_draft => {
                    step.draft.push(token);
                    ahead.push(token);
                }
                _ => return step,
            }
        }
    }
}
