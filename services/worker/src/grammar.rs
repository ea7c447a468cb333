//! Builds grammars and makes their masks, all on background threads. The engine thread only reads the masks.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use baton_kv::PageName;
use baton_protocol::Outcome;
use baton_sched::{JobSpec, MAX_DRAFT_TOKENS, MaskBatch, MaskRequest, StepMasks, WorkerCore, WorkerInput, WorkerJobId};
use baton_text::{GrammarEngine, Lookahead, Matcher};
use parking_lot::Mutex;

use crate::background::{BackgroundThreads, RequestKey, guarded};
use crate::inbox::EngineInbox;
use crate::lru::LruCache;
use crate::machine;
use crate::mask_deadline::{MASK_DEADLINE, MaskTimer, own_time};
use crate::metrics::WorkerMetrics;

const CACHED_GRAMMARS: usize = 32;

/// A grammar that all jobs with the same text share. The first to need it builds it.
struct SharedGrammar {
    text: Arc<str>,
    built: Mutex<Option<BuiltGrammar>>,
    /// This can be read while a build holds the lock.
    is_built: AtomicBool,
    engine: GrammarEngine,
    metrics: WorkerMetrics,
}

struct BuiltGrammar {
    /// A matcher that has been given no token, and its masks.
    fresh: Matcher,
    first_masks: Arc<StepMasks>,
}

impl SharedGrammar {
    /// The build has no deadline here, because the router has done the same work within one.
    fn with<T>(&self, read: impl FnOnce(&BuiltGrammar) -> T) -> baton_text::Result<T> {
        let mut slot = self.built.lock();
        if let Some(built) = &*slot {
            return Ok(read(built));
        }
        let mut fresh = self.engine.matcher(&self.text)?;
        let first_masks = step_masks(fresh.look_ahead(&[], MAX_DRAFT_TOKENS)?);
        self.metrics.prepared("grammar");
        self.is_built.store(true, Ordering::Relaxed);
        Ok(read(slot.insert(BuiltGrammar { fresh, first_masks })))
    }
}

fn step_masks(Lookahead { draft, masks }: Lookahead) -> Arc<StepMasks> {
    Arc::new(StepMasks { draft, masks })
}

/// Where each choice of one job stands in its grammar.
struct JobGrammar {
    request: RequestKey,
    grammar: Arc<SharedGrammar>,
    timer: MaskTimer,
    /// Only the one background thread that works for the job takes this lock.
    matchers: Mutex<JobMatchers>,
}

#[derive(Default)]
struct JobMatchers {
    /// The job's own copy, so that no other job can hold its lexer or fill it. It is made with the first token.
    fresh: Option<Matcher>,
    by_choice: BTreeMap<u32, Matcher>,
}

impl JobGrammar {
    fn make_masks(&self, request: &MaskRequest) -> baton_text::Result<Arc<StepMasks>> {
        if request.tokens.is_empty() {
            return self.grammar.with(|built| built.first_masks.clone());
        }
        let JobMatchers { fresh, by_choice } = &mut *self.matchers.lock();
        let fresh = match fresh {
            Some(fresh) => fresh,
            None => fresh.insert(self.grammar.with(|built| built.fresh.detach(&self.timer.interrupt))?),
        };
        let matcher = by_choice.entry(request.choice).or_insert_with(|| fresh.clone());
        for &token in &request.tokens {
            self.timer.time(|| matcher.accept(token))?;
        }
        self.timer.time(|| matcher.look_ahead(&request.draft, request.max_draft)).map(step_masks)
    }
}

pub struct GrammarThreads {
    engine: GrammarEngine,
    /// The root of a job's page names covers its cache salt, so a hit tells nobody what another salt has asked for.
    cache: LruCache<(PageName, Arc<str>), Arc<SharedGrammar>>,
    jobs: BTreeMap<WorkerJobId, Arc<JobGrammar>>,
    /// A build may take seconds and cannot be interrupted, so builds have threads that no running stream waits for.
    builders: BackgroundThreads,
    maskers: BackgroundThreads,
    inbox: EngineInbox,
    metrics: WorkerMetrics,
}

impl GrammarThreads {
    pub fn new(engine: GrammarEngine, inbox: EngineInbox, metrics: WorkerMetrics) -> std::io::Result<Self> {
        let threads = machine::cores().clamp(4, 16);
        let (builders, maskers) =
            (BackgroundThreads::start("grammars", threads)?, BackgroundThreads::start("masks", threads)?);
        Ok(Self {
            engine,
            cache: LruCache::new(CACHED_GRAMMARS),
            jobs: BTreeMap::new(),
            builders,
            maskers,
            inbox,
            metrics,
        })
    }

    pub fn add(&mut self, job: WorkerJobId, spec: &JobSpec) {
        let Some(text) = spec.job().grammar.clone() else { return };
        let key = (spec.root, text.clone());
        let grammar = self.cache.get(&key).unwrap_or_else(|| {
            let (engine, metrics) = (self.engine.clone(), self.metrics.clone());
            let grammar =
                Arc::new(SharedGrammar { text, built: Mutex::default(), is_built: false.into(), engine, metrics });
            self.cache.insert(key, grammar.clone(), 1);
            grammar
        });
        let request = RequestKey::of(job, spec);
        self.jobs.insert(
            job,
            Arc::new(JobGrammar { request, grammar, timer: MaskTimer::default(), matchers: Mutex::default() }),
        );
    }

    /// Stops the work for a job that has ended.
    pub fn remove(&mut self, job: WorkerJobId) {
        if let Some(state) = self.jobs.remove(&job) {
            state.timer.interrupt.raise();
        }
    }

    /// Answers with [`WorkerInput::Masks`], unless the job ends first. Other requests get a turn after each choice.
    pub fn make_masks(&self, job: WorkerJobId, mut requests: Vec<MaskRequest>) {
        let Some(state) = self.jobs.get(&job).cloned() else { return };
        let threads = if state.grammar.is_built.load(Ordering::Relaxed) { &self.maskers } else { &self.builders };
        let (inbox, mut batch) = (self.inbox.clone(), MaskBatch::default());
        threads.run(state.request, move || {
            if state.timer.interrupt.is_raised() {
                return ControlFlow::Break(());
            }
            let Some(request) = requests.pop() else { return ControlFlow::Break(()) };
            let start = own_time();
            let made = guarded(|| state.make_masks(&request)).map(|masks| batch.choices.push((request.choice, masks)));
            batch.processor_time += own_time() - start;
            if made.is_ok() && !requests.is_empty() {
                return ControlFlow::Continue(());
            }
            inbox.send_input(WorkerInput::Masks(job, made.map(|()| std::mem::take(&mut batch))));
            ControlFlow::Break(())
        });
    }

    /// Ends the jobs for which one mask is taking too long.
    pub fn end_overdue(&self, core: &mut WorkerCore) {
        for (&job, _) in self.jobs.iter().filter(|(_, state)| state.timer.is_overdue()) {
            let reason = format!("grammar: one token's mask took over {} s of processor time", MASK_DEADLINE.as_secs());
            core.end(job, Outcome::Invalid(reason));
        }
    }

    pub fn forget(&mut self) {
        self.cache.clear();
    }
}
