//! Giving a sequence its pages.
//!
//! Pages are taken in one order across the cluster, which is why handoffs cannot deadlock: first the importer's, all at
//! once, and then the exporter's.

use baton_kv::PagePool;
use baton_protocol::Route;

use crate::import::Imports;
use crate::job::{JobClass, JobStage, JobState};
use crate::sequence::BlockTable;
use crate::table::JobTable;

/// Pages kept back for each running sequence to grow into, so that admitting one seldom preempts another.
const HEADROOM_PAGES: usize = 2;

/// The block table that a sequence would get, before the pool has been asked for its fresh pages.
pub struct Admission {
    /// It holds the longest prefix at hand.
    pub table: BlockTable,
    /// How many of that prefix's tokens are from the prefix cache.
    pub cached_tokens: usize,
    /// The table must grow to this length, which has space for all the sequence's tokens and one page more.
    pub pages: usize,
}

impl Admission {
    pub fn prepare(job: &mut JobState, index: usize, pool: &PagePool, page_tokens: usize) -> Self {
        job.name_pages(index);
        let mut reusable = job.reusable_pages(index);
        if let (Route::Import(room, _), JobStage::Waiting) = (job.spec.route(), job.stage) {
            reusable = reusable.min(room.tokens / page_tokens);
        }
        let sequence = &job.sequences[index];
        let pages = (sequence.tokens.len().div_ceil(page_tokens) + 1).min(job.final_pages(sequence));

        let hit = pool.lookup(&sequence.names[..reusable]);
        let cached_tokens = hit.len() * page_tokens;
        let table = match &job.shared_prompt {
            Some(prompt) if prompt.tokens > cached_tokens => {
                drop(hit);
                let full = prompt.tokens / page_tokens;
                let partial = (full < prompt.lease.len()).then(|| prompt.lease.share(full..full + 1));
                let forked = BlockTable::new(prompt.lease.fork(full), prompt.tokens, page_tokens);
                BlockTable { is_foreign: prompt.is_foreign, copy_from: partial, ..forked }
            }
            _ => BlockTable::new(hit, cached_tokens, page_tokens),
        };
        Self { table, cached_tokens, pages }
    }
}

/// The pages that active sequences may soon need. An export ignores the imports, since they may be waiting for it.
pub fn headroom(jobs: &JobTable, class: JobClass) -> usize {
    let growth = |job: &JobState| -> usize {
        let to_come =
            job.residents().map(|(sequence, table)| job.final_pages(sequence).saturating_sub(table.lease.len()));
        to_come.map(|pages| pages.min(HEADROOM_PAGES)).sum()
    };
    jobs.active().filter(|job| class != JobClass::Export || job.stage == JobStage::Running).map(growth).sum()
}

/// Whether `job` is an export that needs pages which imports hold. Their exporters could be waiting in the same way.
pub fn could_deadlock(job: &JobState, jobs: &JobTable, imports: &Imports, pool: &PagePool) -> bool {
    let importing = jobs.active().filter(|other| imports.awaits_room(other));
    let reserved: usize = importing.flat_map(JobState::residents).map(|(_, table)| table.lease.len()).sum();
    job.is_export() && job.final_pages(&job.sequences[0]) + reserved > pool.capacity()
}
