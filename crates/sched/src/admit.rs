//! Giving a sequence its pages.
//!
//! Pages are taken in one order across the cluster, which is why handoffs cannot deadlock: first the importer's, all at
//! once, and then the exporter's.

use baton_kv::PagePool;
use baton_protocol::Route;

use crate::import::Imports;
use crate::job::{JobClass, JobStage, JobState};
use crate::limits::WorkerLimits;
use crate::sequence_kv::{Reach, SequenceKv};
use crate::spec::JobSpec;
use crate::table::JobTable;

/// Pages kept back in each group for a running sequence to grow into, so that admitting one seldom preempts another.
const HEADROOM_PAGES: usize = 2;

/// The pages that a sequence would get, before the pool has been asked for the fresh ones.
pub struct Admission {
    /// It holds the longest prefix at hand.
    pub kv: SequenceKv,
    /// How many of that prefix's tokens are from the prefix cache.
    pub cached_tokens: usize,
    /// A hit may have up to this many pages.
    pub reusable_pages: usize,
    /// A full group gets space for all the sequence's tokens and one page more, and a window for its next chunks.
    pub reach: Reach,
}

impl Admission {
    pub fn prepare(job: &mut JobState, index: usize, pool: &PagePool, limits: &WorkerLimits) -> Self {
        job.name_pages(index);
        let (groups, page_tokens, sequence) = (limits.groups, limits.page_tokens(), &job.sequences[index]);
        let imported = match (job.spec.route(), job.stage) {
            (Route::Import(room, _), JobStage::Waiting) => Some(groups.transferable(room.tokens)),
            _ => None,
        };
        let reusable = job.reusable_pages(index).min(imported.unwrap_or(usize::MAX) / page_tokens);

        let mut kv = SequenceKv::new(groups, pool, job.is_export().then(|| sequence.tokens.len() / page_tokens));
        kv.adopt_cached(&sequence.names[..reusable], pool);
        let cached_tokens = kv.computed;
        if let Some(prompt) = job.shared_prompt.as_ref().filter(|prompt| prompt.computed > cached_tokens) {
            kv = prompt.start_choice();
        }
        let start = imported.unwrap_or(kv.computed);
        kv.prepare_import(start, pool);
        let final_tokens = job.final_tokens(sequence);
        let full = (sequence.tokens.len().div_ceil(page_tokens) + 1).min(final_tokens.div_ceil(page_tokens));
        let window = full.min(window_reach(&job.spec, start, final_tokens, pool, limits));
        Self { kv, cached_tokens, reusable_pages: reusable, reach: Reach { full, window } }
    }

    /// How many pages the sequence would hold in all.
    pub fn pages(&self) -> usize {
        self.kv.pages().count() + self.kv.missing_pages(self.reach)
    }
}

/// The page number up to which the windows of a prompt at `position` should reach.
///
/// They take their whole width from the start, or two prompts could outgrow the pool and preempt each other for ever. They
/// also keep the pages of the next steps, but at most half of what the pool has beyond the sequence's least need. The
/// pages for an image that must run whole are part of that width.
fn window_reach(spec: &JobSpec, position: usize, final_tokens: usize, pool: &PagePool, limits: &WorkerLimits) -> usize {
    let slack = pool.capacity().saturating_sub(limits.groups.least_pages(final_tokens));
    let steps = (limits.prefill_tokens * limits.depth).div_ceil(limits.page_tokens());
    let image = spec.whole_images.pages_ahead(position, limits.page_tokens());
    let ahead = 1 + steps.min(slack / 2 / limits.groups.windows().len().max(1)).max(image);
    (position / limits.page_tokens()).max(limits.groups.window_pages()) + ahead
}

/// Gives each of a job's sequences a page in every group for its next token, or the pages for an image that must run
/// whole. Returns false if the pool runs out.
pub fn grow(job: &mut JobState, pool: &PagePool, page_tokens: usize) -> bool {
    job.sequences.iter_mut().all(|sequence| {
        let full = sequence.kv_tokens(&job.spec).div_ceil(page_tokens);
        let ahead = |kv: &SequenceKv| 1 + job.spec.whole_images.pages_ahead(kv.computed, page_tokens);
        let reach = |kv: &SequenceKv| Reach { full, window: full.min(kv.computed / page_tokens + ahead(kv)) };
        sequence.kv.as_mut().is_none_or(|kv| kv.grow(reach(kv), pool, 0))
    })
}

/// Gives a job's windows the pages for their next chunks, as far as the pool has them.
pub fn top_up_windows(job: &mut JobState, pool: &PagePool, limits: &WorkerLimits) {
    for index in 0..job.sequences.len() {
        if job.stage == JobStage::Running && job.sequences[index].unscheduled() > 1 {
            let (final_tokens, sequence) = (job.final_tokens(&job.sequences[index]), &mut job.sequences[index]);
            let full = sequence.tokens.len().div_ceil(limits.page_tokens());
            if let Some(kv) = &mut sequence.kv {
                kv.top_up_windows(full.min(window_reach(&job.spec, kv.computed, final_tokens, pool, limits)), pool);
            }
        }
    }
}

/// The pages that active sequences may soon need. An export ignores the imports, since they may be waiting for it.
pub fn headroom(jobs: &JobTable, class: JobClass, limits: &WorkerLimits) -> usize {
    let growth = |job: &JobState| -> usize {
        let final_pages = |sequence| job.final_tokens(sequence).div_ceil(limits.page_tokens());
        let to_come = job.residents().map(|(sequence, kv)| final_pages(sequence).saturating_sub(kv.end()));
        to_come.map(|pages| pages.min(HEADROOM_PAGES) * limits.groups.attention()).sum()
    };
    jobs.active().filter(|job| class != JobClass::Export || job.stage == JobStage::Running).map(growth).sum()
}

/// Whether `job` is an export that needs `pages` which imports hold. Their exporters could be waiting in the same way.
pub fn could_deadlock(job: &JobState, pages: usize, jobs: &JobTable, imports: &Imports, pool: &PagePool) -> bool {
    let importing = jobs.active().filter(|other| imports.awaits_room(other));
    let reserved: usize = importing.flat_map(JobState::residents).map(|(_, kv)| kv.pages().count()).sum();
    job.is_export() && pages + reserved > pool.capacity()
}
