//! Runs the toy model and its grammars, where a real worker has an engine and grammar threads.

use std::collections::BTreeMap;

use baton_kv::{CacheGroups, CacheKind};
use baton_protocol::{AdapterId, AdapterInfo, Chunk, OutputSpec, Pick, Route, RowOutput, Sample, Step};
use baton_sched::{JobSpec, MaskRequest, StepMasks};

use crate::host::{SimHost, ToyKv};
use crate::model::{ToyState, grammar_mask, mask_words};

/// The job of a chunk.
#[derive(Clone, Copy)]
pub struct ChunkOwner<'a> {
    pub spec: &'a JobSpec,
    /// It was on the worker when the weights changed in a pause that keeps pages.
    pub was_kept: bool,
}

pub struct ToyEngine {
    groups: CacheGroups,
    /// The number of its weights.
    pub weights: u8,
    /// What the last step sampled in each chunk. It is empty if that step failed.
    sampled: Vec<Option<u32>>,
    /// The number of each adapter that is loaded.
    adapters: BTreeMap<AdapterId, u8>,
    loads: u32,
}

impl ToyEngine {
    pub fn new(groups: CacheGroups) -> Self {
        Self { groups, weights: 0, sampled: Vec::new(), adapters: BTreeMap::new(), loads: 0 }
    }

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

    /// `owners` has the job of each chunk, unless that has ended since the step was planned.
    pub fn run(&mut self, step: &Step, owners: &[Option<ChunkOwner>], host: &mut SimHost) -> Vec<Vec<RowOutput>> {
        for &(from, to) in &step.copies {
            host.write(to, &host.read(from));
        }
        let chunks = step.chunks.iter().zip(owners);
        let outputs: Vec<_> = chunks.map(|(chunk, &owner)| self.run_chunk(chunk, owner, host)).collect();
        self.sampled = outputs.iter().map(|outputs| outputs.last().map(|output| output.token)).collect();
        outputs
    }

    /// Whether the step follows one that failed, so that it must fail too.
    pub fn lacks_tokens(&self, step: &Step) -> bool {
        self.sampled.is_empty() && step.chunks.iter().any(|chunk| chunk.follows.is_some())
    }

    pub fn fail_step(&mut self) {
        self.sampled.clear();
    }

    /// Works out the state before a chunk from each group alone, and gives the arithmetics and weights that had a part in
    /// it. If the groups disagree, the state is garbage. A page's contents are marked with its part, so that no other can
    /// stand in.
    fn resume(&self, chunk: &Chunk, first: ToyState, host: &mut SimHost) -> (ToyState, u8, u32) {
        let (mut states, mut arithmetics, mut weights) = (Vec::new(), 0, 0);
        for (part, (kind, table)) in (0..).zip(self.groups.kinds().into_iter().zip(&chunk.tables)) {
            let oldest = if let CacheKind::Window(keys) = kind { (chunk.start + 1).saturating_sub(keys) } else { 0 };
            let mut state = if oldest == 0 { first } else { ToyState(host.at(table, oldest).before) };
            for position in oldest..chunk.start {
                let kv = host.at(table, position);
                state.attend(kv.hash ^ part);
                arithmetics |= kv.arithmetics;
                weights |= kv.weights;
            }
            states.push(state);
        }
        for (part, &page) in self.groups.state_parts().zip(&chunk.state.from) {
            states.push(ToyState(host.state(page).hash ^ part as u64));
            arithmetics |= host.state(page).arithmetics;
            weights |= host.state(page).weights;
        }
        let has_state = chunk.start == 0 || chunk.state.from.len() == self.groups.state_pages();
        let agree = has_state && states.iter().all(|state| *state == states[0]);
        (if agree { states[0] } else { ToyState(0) }, arithmetics, weights)
    }

    fn run_chunk(&self, chunk: &Chunk, owner: Option<ChunkOwner>, host: &mut SimHost) -> Vec<RowOutput> {
        if !host.has_memory() {
            return vec![RowOutput::default(); chunk.outputs.len()];
        }
        let adapter =
            chunk.adapter.map(|id| *self.adapters.get(&id).expect("a step used an adapter that was unloaded"));
        let spec = owner.map(|owner| owner.spec);
        let salt = spec.map_or("", |spec| &spec.job().cache_salt);
        let (mut state, others, earlier_weights) = self.resume(chunk, ToyState::first(salt, adapter), host);
        let own = 1 << host.arithmetic;
        let arithmetics = own | others;
        // The job of a failed step may have another in flight, which reads pages that were never filled. That does no harm.
        let may_mix = spec.is_none_or(|spec| matches!(spec.route(), Route::Import(..)));
        assert!(arithmetics == own || may_mix, "a job got wrong pages from the cache: they are of another arithmetic");
        let weights = earlier_weights | 1 << self.weights;
        let is_allowed = weights == 1 << self.weights || owner.is_none_or(|owner| owner.was_kept);
        assert!(is_allowed, "a job got wrong pages: they are of other weights");
        let mut states = Vec::with_capacity(chunk.tokens.len());
        let followed =
            chunk.follows.map(|index| self.sampled[index].expect("a chunk follows one that sampled nothing"));
        for (position, &token) in (chunk.start..).zip(&chunk.tokens) {
            let (before, hash) = (state.0, state.run(followed.unwrap_or(token)));
            for (part, table) in (0..).zip(&chunk.tables) {
                *host.at(table, position) = ToyKv { hash: hash ^ part, before, arithmetics, weights };
            }
            states.push(state);
        }
        for save in &chunk.state.saves {
            for (part, &page) in self.groups.state_parts().zip(&save.pages) {
                *host.state(page) =
                    ToyKv { hash: states[save.tokens - 1].0 ^ part as u64, before: 0, arithmetics, weights };
            }
        }
        let mut outputs: Vec<_> =
            chunk.outputs.iter().map(|output| states[output.row].under(self.weights).output(output)).collect();
        let ends_draft = |(spec, output): &(&OutputSpec, &mut RowOutput)| {
            matches!(spec.pick, Pick::Sample(_)) && chunk.tokens.get(spec.row + 1) != Some(&output.token)
        };
        if let Some((spec, output)) = chunk.outputs.iter().zip(&mut outputs).find(ends_draft) {
            output.draft = self.draft(chunk, spec, states[spec.row], output.token, host);
        }
        outputs
    }

    /// Goes on from the sample `spec` as a drafter does, and is wrong now and then. It leaves garbage where a drafter
    /// writes, so anyone who reads those positions gets a wrong answer.
    fn draft(
        &self,
        chunk: &Chunk,
        spec: &OutputSpec,
        mut state: ToyState,
        mut token: u32,
        host: &mut SimHost,
    ) -> Vec<RowOutput> {
        let Pick::Sample(sample) = &spec.pick else { return Vec::new() };
        let reach = chunk.tables.iter().map(|table| table.range().end).min().unwrap_or(0) * self.groups.page_tokens();
        let link = |position: usize| {
            host.at(&chunk.tables[0], position).hash = 0;
            let is_wrong = state.run(token).is_multiple_of(5);
            let pick = Pick::Sample(Sample { position: position + 1, allowed: None, ..sample.clone() });
            token = state.under(self.weights).output(&OutputSpec { pick, ..OutputSpec::default() }).token
                ^ u32::from(is_wrong);
            RowOutput { token, ..RowOutput::default() }
        };
        (chunk.start + spec.row + 1..reach).take(chunk.draft.tokens).map(link).collect()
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
