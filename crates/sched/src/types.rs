//! What goes into the scheduler, and what comes out.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{MediaSpan, PageId, PageName};

use baton_protocol::TenantWeight;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub u64);

/// One movement of pages: to or from a peer, or storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TransferId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RoomId(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub id: RoomId,
    /// The room carries the KV of this many leading tokens.
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Local,
    Export(Room),
    Import(Room),
}

/// When a cached page is written to storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    /// As soon as it is full.
    Through,
    /// When a second request uses it.
    Hot,
    /// Shortly before it would be evicted, and at a clean stop.
    Eviction,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub page_tokens: usize,
    /// The sequences that decode in one step, and the slots for sequences that hold pages. Exports have slots of their
    /// own, so that imports can never crowd them out.
    pub max_running: usize,
    pub max_waiting: usize,
    /// Prompt tokens in one step.
    pub prefill_tokens: usize,
    /// Prompt tokens in a step that also decodes, which bounds the gap between tokens.
    pub mixed_prefill_tokens: usize,
    /// Steps that may be in flight at once.
    pub depth: usize,
    /// Pipeline stages, and so how many of those steps compute at the same time.
    pub stages: usize,
    /// `None` without storage.
    pub storage: Option<WritePolicy>,
}

impl Limits {
    /// The most guessed tokens that follow one sequence's last token in a step.
    pub const MAX_DRAFT: usize = 16;

    /// The most tokens in any step. Guesses take their share from the prompt tokens.
    pub fn step_tokens(&self) -> usize {
        self.max_running + self.prefill_tokens
    }
}

#[derive(Clone, Debug)]
pub struct JobSpec {
    pub prompt: Arc<[u32]>,
    /// None for a job that only reads the prompt.
    pub choices: Vec<ChoiceSpec>,
    /// For each choice, counting what it has already generated.
    pub max_tokens: usize,
    pub stop_ids: Vec<u32>,
    pub tenant: TenantWeight,
    /// On an export: what decode workers have generated for the tenant, which no worker that exports has been told.
    pub decoded_tokens: usize,
    /// Among its tenant's jobs, lower runs sooner.
    pub priority: i32,
    /// The parent of the first page's name.
    pub root: PageName,
    pub media: Vec<MediaSpan>,
    /// Prompt positions whose outputs the caller wants. They are run even if their pages are cached.
    pub rows: Range<usize>,
    pub route: Route,
    /// How many leading tokens a peer is thought to hold; 0 for none. Imports do not ask.
    pub donor_tokens: usize,
    /// How long the job may wait for pages.
    pub max_wait: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct ChoiceSpec {
    pub index: u32,
    pub generated: Vec<u32>,
}

impl JobSpec {
    /// The tokens that all choices share.
    pub(super) fn shared_tokens(&self) -> usize {
        self.prompt.len() + if let [only] = &self.choices[..] { only.generated.len() } else { 0 }
    }

    pub(super) fn check(&self, capacity: usize) -> Result<(), Outcome> {
        let invalid = |message: &str| Err(Outcome::Invalid(message.into()));
        let mut indexes: Vec<u32> = self.choices.iter().map(|choice| choice.index).collect();
        indexes.sort_unstable();
        if self.prompt.is_empty() {
            return invalid("the prompt is empty");
        } else if indexes.windows(2).any(|pair| pair[0] == pair[1]) {
            return invalid("two choices have one index");
        } else if self.choices.iter().any(|choice| choice.generated.len() >= self.max_tokens) {
            return invalid("a choice has already reached max_tokens");
        } else if self.rows.end > self.prompt.len() {
            return invalid("the positions to read lie past the prompt");
        }
        let longest = match self.route {
            Route::Export(room) | Route::Import(room) if !(1..self.shared_tokens()).contains(&room.tokens) => {
                return invalid("the room must carry at least one token and leave at least one");
            }
            Route::Export(room) => room.tokens,
            _ if self.choices.is_empty() => self.prompt.len(),
            _ => self.prompt.len().saturating_add(self.max_tokens),
        };
        if longest > capacity {
            return invalid(&format!("it needs KV for {longest} tokens, and this worker holds {capacity}"));
        }
        Ok(())
    }
}

/// An importer's offer of its pages to a room.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub room: Room,
    /// The importer already holds the pages before this one.
    pub first_page: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Cancelled,
    Invalid(String),
    Overloaded(&'static str),
    /// An import that gave its pages to another tenant. The router sends it again.
    Displaced,
    Draining,
    RoomFailed(String),
    Failed(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Done => "done",
            Self::Cancelled => "cancelled",
            Self::Displaced => "another tenant needed its pages",
            Self::Draining => "the worker is stopping",
            Self::Overloaded(reason) => reason,
            Self::Invalid(reason) | Self::RoomFailed(reason) | Self::Failed(reason) => reason,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

/// What happened to a job on the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Steps that checked guessed tokens, and the guesses that were right.
    pub verify_steps: u32,
    pub accepted_tokens: u32,
    pub preemptions: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefillReport {
    /// Prompt tokens that nobody computed for this job. An import reports 0.
    pub cached_tokens: usize,
    pub queued: Duration,
    pub prefill: Duration,
    /// On an export, from the end of compute to the commit's acknowledgement.
    pub transfer: Duration,
}

/// Totals since the start, in tokens unless named otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub prefilled: u64,
    pub generated: u64,
    pub pool_hits: u64,
    pub peer_hits: u64,
    pub storage_hits: u64,
    pub drafted: u64,
    pub accepted: u64,
    pub preemptions: u64,
    /// Pages that were meant for storage and did not get there.
    pub dropped_pages: u64,
}

/// Where reserved pages are to come from.
#[derive(Clone, Debug)]
pub enum Source {
    Room(Offer),
    /// The job's donor. `names` starts at the sequence's first page, and the pages asked for at `first_page`.
    Donor {
        names: Vec<PageName>,
        first_page: usize,
    },
    /// One name for each page.
    Storage {
        names: Vec<PageName>,
    },
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Have `pages` filled. Answer with [`Scheduler::received`](super::Scheduler::received) once nothing more can land.
    Receive {
        transfer: TransferId,
        job: JobId,
        pages: Vec<PageId>,
        source: Source,
    },
    /// The transfer's next pages are final.
    Send {
        transfer: TransferId,
        pages: Vec<PageId>,
    },
    Commit {
        transfer: TransferId,
    },
    /// Stop a transfer in either direction, with a peer or with storage. Its answer is still due.
    Cancel {
        transfer: TransferId,
        reason: String,
    },
    /// Write to storage. Answer with [`Scheduler::saved`](super::Scheduler::saved).
    Save {
        transfer: TransferId,
        pages: Vec<(PageName, PageId)>,
    },
    /// After the writes asked for so far, mark these entries in storage as used, in order. Answer with
    /// [`Scheduler::touched`](super::Scheduler::touched).
    Touch {
        transfer: TransferId,
        names: Vec<PageName>,
    },
    /// Once for each job that gets so far, before any token.
    Prefilled {
        job: JobId,
        report: PrefillReport,
    },
    /// Drawn by draw number `draw` of chunk number `chunk` in the step just recorded.
    Token {
        job: JobId,
        choice: u32,
        id: u32,
        finish: Option<Finish>,
        chunk: usize,
        draw: usize,
    },
    Ended {
        job: JobId,
        outcome: Outcome,
        tally: Tally,
    },
}

/// One pass through the model.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// Pages that were written from outside since the last step.
    pub arrived: Vec<PageId>,
    /// Pages to copy first, as (from, to).
    pub copies: Vec<(PageId, PageId)>,
    pub chunks: Vec<Chunk>,
}

/// Consecutive tokens of one sequence. Decoding is a chunk of one token.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub job: JobId,
    pub choice: Option<u32>,
    pub start: usize,
    pub tokens: Vec<u32>,
    /// The page table, up to the chunk's end.
    pub pages: Vec<PageId>,
    /// The part of [`JobSpec::rows`] to read from this chunk.
    pub rows: Range<usize>,
    /// A token is drawn after each of this many last tokens. All but the first of those are guesses.
    pub draws: usize,
}

/// A sequence whose next step draws a token, and which could take guesses.
#[derive(Clone, Copy, Debug)]
pub struct Decoding<'a> {
    pub job: JobId,
    pub choice: u32,
    pub tokens: &'a [u32],
    /// Guesses past this many would pass `max_tokens`.
    pub max_draft: usize,
}
