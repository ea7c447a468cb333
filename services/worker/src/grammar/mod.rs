//! Grammars on a worker. They are built and followed on background threads; the engine thread only reads masks.

mod watch;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use baton_kv::PageName;
use baton_sched::{JobId, Limits};
use baton_text::{GrammarEngine, Lookahead, Matcher};
use parking_lot::Mutex;

pub use watch::MASK_DEADLINE;

use crate::background::{Background, guarded};
use crate::inbox::{Inbox, Input};
use crate::metrics::Metrics;
use crate::recent::Recent;
use crate::request::RequestKey;
use watch::{Watch, own_time};

const CACHED_GRAMMARS: usize = 32;

/// A grammar that all jobs with the same text share. The first to need it builds it.
struct Grammar {
    text: Arc<str>,
    built: Mutex<Option<Built>>,
    /// Can be read while a build holds the lock.
    is_built: AtomicBool,
    engine: GrammarEngine,
    metrics: Metrics,
}

struct Built {
    fresh: Matcher,
    first: Arc<Lookahead>,
}

impl Grammar {
    /// The build has no deadline here: the router has done the same work within one.
    fn with<T>(&self, read: impl FnOnce(&Built) -> T) -> baton_text::Result<T> {
        let mut slot = self.built.lock();
        if let Some(built) = &*slot {
            return Ok(read(built));
        }
        let mut fresh = self.engine.matcher(&self.text)?;
        let first = Arc::new(fresh.look_ahead(&[], Limits::MAX_DRAFT)?);
        self.metrics.prepared("grammar");
        self.is_built.store(true, Ordering::Relaxed);
        Ok(read(slot.insert(Built { fresh, first })))
    }
}

/// A choice that has new tokens, or has never had masks.
pub struct Advance {
    pub choice: u32,
    pub tokens: Vec<u32>,
    pub guesses: Vec<u32>,
    /// The longest draft that is of use.
    pub most: usize,
}

/// A job's place in its grammar. It travels to a background thread and back.
pub struct Follower {
    grammar: Arc<Grammar>,
    watch: Arc<Watch>,
    /// The job's own copy, so that no other job can hold its lexer or fill it. A job that waits has none.
    fresh: Option<Matcher>,
    matchers: BTreeMap<u32, Matcher>,
}

impl Follower {
    fn advance(&mut self, Advance { choice, tokens, guesses, most }: Advance) -> baton_text::Result<Arc<Lookahead>> {
        if tokens.is_empty() {
            return self.grammar.with(|built| built.first.clone());
        }
        let fresh = match &mut self.fresh {
            Some(fresh) => fresh,
            none => none.insert(self.grammar.with(|built| built.fresh.detach(&self.watch.interrupt))?),
        };
        let matcher = self.matchers.entry(choice).or_insert_with(|| fresh.clone());
        tokens.iter().try_for_each(|&token| self.watch.time(|| matcher.accept(token)))?;
        self.watch.time(|| matcher.look_ahead(&guesses, most)).map(Arc::new)
    }
}

/// What a background thread did for a job.
pub struct Masked {
    pub follower: Follower,
    pub lookaheads: Vec<(u32, Arc<Lookahead>)>,
    pub processor_time: Duration,
}

/// The engine thread's hold on a job's grammar. Dropping it stops the work.
pub struct Guide {
    /// `None` while it is away.
    pub follower: Option<Follower>,
    watch: Arc<Watch>,
}

impl Guide {
    pub fn is_overdue(&self) -> bool {
        self.follower.is_none() && self.watch.is_overdue()
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        self.watch.interrupt.raise();
    }
}

pub struct Grammars {
    engine: GrammarEngine,
    /// The root of a job's page names covers its cache salt, so a hit tells nobody what another salt has asked for.
    cache: Recent<(PageName, Arc<str>), Arc<Grammar>>,
    /// A build may take seconds and cannot be interrupted, so no running stream waits for its thread.
    builders: Background,
    maskers: Background,
    inbox: Inbox,
    metrics: Metrics,
}

impl Grammars {
    pub fn new(engine: GrammarEngine, inbox: Inbox, metrics: Metrics) -> std::io::Result<Self> {
        let threads = crate::cores().clamp(4, 16);
        let (builders, maskers) = (Background::start("grammars", threads)?, Background::start("masks", threads)?);
        Ok(Self { engine, cache: Recent::new(CACHED_GRAMMARS), builders, maskers, inbox, metrics })
    }

    pub fn guide(&mut self, root: PageName, text: Arc<str>) -> Guide {
        let key = (root, text.clone());
        let grammar = self.cache.get(&key).unwrap_or_else(|| {
            let (engine, metrics) = (self.engine.clone(), self.metrics.clone());
            let grammar = Arc::new(Grammar { text, built: Mutex::default(), is_built: false.into(), engine, metrics });
            self.cache.insert(key, grammar.clone(), 1);
            grammar
        });
        let watch = Arc::<Watch>::default();
        Guide {
            follower: Some(Follower { grammar, watch: watch.clone(), fresh: None, matchers: BTreeMap::new() }),
            watch,
        }
    }

    /// Answers with [`Input::Masked`], unless the job ends first. Other requests get a turn after each choice.
    pub fn advance(&self, job: JobId, request: RequestKey, follower: Follower, mut choices: Vec<Advance>) {
        let inbox = self.inbox.clone();
        let threads = if follower.grammar.is_built.load(Ordering::Relaxed) { &self.maskers } else { &self.builders };
        let mut work = Some(Box::new(Masked { follower, lookaheads: Vec::new(), processor_time: Duration::ZERO }));
        threads.run(request, move || {
            let Some(mut masked) = work.take().filter(|masked| !masked.follower.watch.interrupt.is_raised()) else {
                return ControlFlow::Break(());
            };
            let start = own_time();
            let next = choices
                .pop()
                .map(|it| guarded(|| Ok::<_, baton_text::Error>((it.choice, masked.follower.advance(it)?))));
            masked.processor_time += own_time() - start;
            let outcome = next.transpose().map(|made| masked.lookaheads.extend(made));
            if outcome.is_ok() && !choices.is_empty() {
                work = Some(masked);
                return ControlFlow::Continue(());
            }
            inbox.send(Input::Masked(job, outcome.map(|()| masked)));
            ControlFlow::Break(())
        });
    }

    pub fn forget(&mut self) {
        self.cache.clear();
    }
}
