//! A job and its sequences, one for each choice.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{Lease, MediaSpan, PageName};

use super::{ChoiceSpec, Finish, JobId, JobSpec, PrefillReport, Route, Tally, TransferId};
use baton_protocol::TenantId;

/// The order in which one tenant's jobs get pages and steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// False for exports, which go first: their importers already hold pages.
    pub holds_nothing: bool,
    pub priority: i32,
    pub id: JobId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Holds no pages: it is in the queue, or is an export whose offer has not come.
    Waiting,
    /// Its pages are being filled from outside.
    Filling(TransferId),
    Running,
    /// An export that sent its last page at this time.
    Committed(Duration),
}

impl Stage {
    pub fn is_waiting(self) -> bool {
        self == Self::Waiting
    }
}

/// A sequence's pages, and how far they are filled.
pub(super) struct Residence {
    pub lease: Lease,
    /// Tokens whose KV is in place.
    pub computed: usize,
    /// Tokens whose KV is in place or in a step in flight.
    pub scheduled: usize,
    /// Leading pages that have been offered to the prefix cache.
    pub published: usize,
    /// Set once pages from other arithmetic are in the table: neither they nor their children get names.
    pub foreign: bool,
    /// The trunk's partial page, to be copied into this table by its first step.
    pub copy_from: Option<Lease>,
}

impl Residence {
    pub fn new(lease: Lease, computed: usize, page_tokens: usize) -> Self {
        let published = computed / page_tokens;
        Self { lease, computed, scheduled: computed, published, foreign: false, copy_from: None }
    }

    /// Takes `tokens` as in place, with no step in flight.
    pub fn skip_to(&mut self, tokens: usize) {
        (self.computed, self.scheduled) = (tokens, tokens);
    }
}

pub(super) struct Sequence {
    pub choice: Option<u32>,
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// Set for later choices until they are given pages, so that a job in the queue holds its prompt only once.
    lacks_prompt: bool,
    /// The names of the full pages of `tokens`, as far as they have been needed.
    pub names: Vec<PageName>,
    pub residence: Option<Residence>,
    /// Guesses at the next tokens, for the next step only.
    pub draft: Vec<u32>,
    /// For how many steps in a row it could have decoded, and had no place.
    pub steps_missed: u64,
    /// Its tenant is not charged for the tokens before this position, such as those it had before a preemption.
    pub paid: usize,
}

impl Sequence {
    /// Tokens that no step has taken yet.
    pub fn unscheduled(&self) -> usize {
        self.residence.as_ref().map_or(0, |residence| self.tokens.len() - residence.scheduled)
    }

    pub fn is_decoding(&self) -> bool {
        self.choice.is_some() && self.unscheduled() == 1
    }
}

/// The KV that a job's choices share, kept until each has taken its own view of it.
pub(super) struct Trunk {
    pub lease: Lease,
    pub tokens: usize,
    pub foreign: bool,
}

pub(super) struct Job {
    pub tenant: TenantId,
    pub rank: Rank,
    pub route: Route,
    pub stage: Stage,
    /// The first one computes the prompt; the others wait for it.
    pub sequences: Vec<Sequence>,
    pub trunk: Option<Trunk>,
    prompt: Arc<[u32]>,
    pub prompt_len: usize,
    pub max_tokens: usize,
    stop_ids: Vec<u32>,
    root: PageName,
    media: Vec<MediaSpan>,
    page_tokens: usize,
    /// Wanted rows that no step has taken yet.
    pub unread: Range<usize>,
    pub donor_tokens: usize,
    /// The transfer that an export's offer opened.
    pub export: Option<TransferId>,
    /// Set until `Prefilled` has been reported.
    pub report: Option<PrefillReport>,
    /// When the job came; once it has pages, when it got them.
    pub since: Duration,
    /// Since when its prompt has been ready for its first step.
    pub ready_since: Option<Duration>,
    pub queue_deadline: Duration,
    pub tally: Tally,
    /// The first choice was cancelled while the others still needed it to compute the prompt.
    pub first_cancelled: bool,
    /// Keeps its pages, but is in no step.
    pub paused: bool,
    /// Prompt positions that cannot be run yet, in order.
    pub unready: Vec<Range<usize>>,
}

impl Job {
    pub fn new(id: JobId, spec: JobSpec, page_tokens: usize, now: Duration) -> Self {
        let JobSpec { prompt, choices, route, rows, .. } = spec;
        let sequence = |choice, tokens| Sequence {
            choice,
            tokens,
            lacks_prompt: false,
            names: vec![],
            residence: None,
            draft: vec![],
            steps_missed: 0,
            paid: 0,
        };
        let joined = |choice: &ChoiceSpec| [&prompt[..], &choice.generated].concat();
        let sequences = match (route, choices.first()) {
            (Route::Export(room), first) => {
                let mut tokens = first.map_or_else(|| prompt.to_vec(), joined);
                tokens.truncate(room.tokens);
                vec![sequence(None, tokens)]
            }
            (_, None) => vec![sequence(None, prompt.to_vec())],
            (_, Some(first)) => {
                let later =
                    |it: &ChoiceSpec| Sequence { lacks_prompt: true, ..sequence(Some(it.index), it.generated.clone()) };
                [sequence(Some(first.index), joined(first))].into_iter().chain(choices[1..].iter().map(later)).collect()
            }
        };
        Self {
            tenant: spec.tenant.id,
            rank: Rank { holds_nothing: !matches!(route, Route::Export(_)), priority: spec.priority, id },
            route,
            stage: Stage::Waiting,
            sequences,
            trunk: None,
            prompt_len: prompt.len(),
            prompt,
            max_tokens: spec.max_tokens,
            stop_ids: spec.stop_ids,
            root: spec.root,
            media: spec.media,
            page_tokens,
            unread: match route {
                Route::Local => rows,
                Route::Export(room) => rows.start..rows.end.min(room.tokens),
                Route::Import(room) => rows.start.max(room.tokens)..rows.end,
            },
            donor_tokens: spec.donor_tokens,
            export: None,
            report: Some(PrefillReport::default()),
            since: now,
            ready_since: None,
            queue_deadline: now + spec.max_wait,
            tally: Tally::default(),
            first_cancelled: false,
            paused: false,
            unready: Vec::new(),
        }
    }

    pub fn is_export(&self) -> bool {
        matches!(self.route, Route::Export(_))
    }

    pub fn can_run(&self) -> bool {
        self.stage == Stage::Running && !self.paused
    }

    /// The wait for a place in a step is queueing too, not prefill.
    pub fn note_first_step(&mut self, now: Duration) {
        if let (Some(ready), Some(report)) = (self.ready_since.take(), &mut self.report) {
            report.queued += now.saturating_sub(ready);
            self.since += now.saturating_sub(ready);
        }
    }

    pub fn find(&self, choice: Option<u32>) -> Option<usize> {
        self.sequences.iter().position(|sequence| sequence.choice == choice)
    }

    /// How many of the unscheduled tokens of sequence `index` can be run now.
    pub fn runnable(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        let start = sequence.tokens.len() - sequence.unscheduled();
        let gap = self.unready.get(self.unready.partition_point(|gap| gap.end <= start));
        sequence.unscheduled().min(gap.map_or(usize::MAX, |gap| gap.start.saturating_sub(start)))
    }

    /// Gives a later choice the prompt, and the names that another has worked out for its pages.
    fn prepend_prompt(&mut self, index: usize) {
        let known =
            self.sequences.iter().map(|other| &other.names[..]).max_by_key(|names| names.len()).unwrap_or_default();
        let names = known[..known.len().min(self.prompt_len / self.page_tokens)].to_vec();
        let sequence = &mut self.sequences[index];
        (sequence.tokens, sequence.names) = ([&self.prompt[..], &sequence.tokens].concat(), names);
        sequence.lacks_prompt = false;
    }

    /// Names every full page of sequence `index`. This comes before it is given any.
    pub fn name_pages(&mut self, index: usize) {
        if self.sequences[index].lacks_prompt {
            self.prepend_prompt(index);
        }
        let Sequence { tokens, names, .. } = &mut self.sequences[index];
        for page in names.len()..tokens.len() / self.page_tokens {
            let start = page * self.page_tokens;
            let parent = names.last().unwrap_or(&self.root);
            names.push(parent.child(start, &tokens[start..start + self.page_tokens], &self.media));
        }
    }

    /// How many leading pages of sequence `index` may come from a cache rather than be run.
    pub fn reusable_pages(&self, index: usize) -> usize {
        // Only an export has no use for its last token's output.
        let tokens = self.sequences[index].tokens.len() - usize::from(!self.is_export());
        let first_wanted = if self.unread.is_empty() { usize::MAX } else { self.unread.start };
        tokens.min(first_wanted) / self.page_tokens
    }

    /// The most pages that `sequence` can ever need.
    pub fn final_pages(&self, sequence: &Sequence) -> usize {
        let tokens = if sequence.choice.is_some() { self.prompt_len + self.max_tokens - 1 } else { 0 };
        tokens.max(sequence.tokens.len()).div_ceil(self.page_tokens)
    }

    /// Counts the prompt's share of `tokens`, which came from a cache, towards the job's report.
    pub fn credit_cached(&mut self, tokens: Range<usize>) {
        if let (Some(report), Route::Local | Route::Export(_)) = (&mut self.report, self.route) {
            // After a preemption the cache holds what this very job computed.
            if self.tally.preemptions == 0 {
                report.cached_tokens += tokens.end.min(self.prompt_len).saturating_sub(tokens.start);
            }
        }
    }

    /// Appends a drawn token to sequence `index`, and says whether that ends it.
    pub fn accept(&mut self, index: usize, token: u32) -> Option<Finish> {
        let tokens = &mut self.sequences[index].tokens;
        tokens.push(token);
        if self.stop_ids.contains(&token) {
            Some(Finish::Stop)
        } else {
            (tokens.len() - self.prompt_len >= self.max_tokens).then_some(Finish::Length)
        }
    }

    /// Removes a choice that is not the job's last.
    pub fn remove_choice(&mut self, choice: u32) {
        match self.find(Some(choice)) {
            Some(0) if self.report.is_some() => self.first_cancelled = true,
            Some(index) => drop(self.sequences.remove(index)),
            None => {}
        }
        self.release_trunk();
    }

    /// Lets the trunk go once no choice is waiting for it.
    pub fn release_trunk(&mut self) {
        if self.sequences.iter().all(|sequence| sequence.residence.is_some()) {
            self.trunk = None;
        }
    }

    /// The first sequence that should be given pages: one that was preempted, or a choice yet to start.
    pub fn next_to_resume(&self) -> Option<usize> {
        let allowed = if self.report.is_some() { 1 } else { usize::MAX };
        self.sequences.iter().take(allowed).position(|sequence| sequence.residence.is_none())
    }

    pub fn residents(&self) -> impl Iterator<Item = (&Sequence, &Residence)> {
        self.sequences.iter().filter_map(|sequence| Some((sequence, sequence.residence.as_ref()?)))
    }

    /// An export whose importer has no pages for it yet. It waits for that worker, and not for this one.
    pub fn awaits_offer(&self) -> bool {
        self.is_export() && self.export.is_none()
    }

    /// The tokens that its tenant has yet to be charged for before the first is drawn.
    pub fn owed(&self) -> usize {
        let (Some(_), Some(first)) = (self.report, self.sequences.first()) else { return 0 };
        first.tokens.len() - first.residence.as_ref().map_or(0, |residence| residence.scheduled).max(first.paid)
    }

    pub fn backlog(&self) -> usize {
        let (Some(_), Some(first)) = (self.report, self.sequences.first()) else { return 0 };
        let computed = first.residence.as_ref().map_or(0, |residence| residence.computed);
        let imported = if let Route::Import(room) = self.route { room.tokens } else { 0 };
        first.tokens.len().saturating_sub(computed.max(imported))
    }
}
