//! All that a worker knows of one job.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{CacheGroups, PageName, PagePool};
use baton_protocol::{AdapterInfo, DraftStats, Event, JobChoice, Outcome, Prefilled, Route, TenantId};

use crate::action::{Outbox, WorkerAction};
use crate::grammar::{GrammarState, MaskBatch};
use crate::host_cache::HostWait;
use crate::ids::{Address, TransferId, WorkerJobId};
use crate::planted::WorkerBug;
use crate::prompt_reader::PromptReader;
use crate::sequence::ChoiceSequence;
use crate::sequence_kv::{Reach, SequenceKv};
use crate::spec::JobSpec;

/// The order in which one tenant's jobs get pages and steps. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Urgency {
    pub class: JobClass,
    pub priority: i32,
    pub id: WorkerJobId,
}

/// Exports go before other jobs, because their importers already hold pages for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobClass {
    Export,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStage {
    /// It holds no pages. It waits for its first masks, for its importer's offer, or in the queue.
    Waiting,
    /// Its pages are being filled by a peer or from storage.
    Filling(TransferId),
    Running,
    /// An export sent its last page at this time, and waits for the acknowledgement.
    Committed(Duration),
}

/// What a job keeps until its prompt is in place.
pub struct PendingPrefill {
    /// What the router will be told.
    pub report: Prefilled,
    /// When the current phase began: first the wait for pages, and then the prefill.
    phase_start: Duration,
    /// Since when the prompt has been ready for its first step.
    ready_since: Option<Duration>,
}

pub struct JobState {
    pub id: WorkerJobId,
    pub address: Address,
    pub spec: Arc<JobSpec>,
    /// Holding this keeps the adapter loaded.
    pub adapter: Option<Rc<AdapterInfo>>,
    pub stage: JobStage,
    pub queue_deadline: Duration,
    /// The first one computes the prompt, and the others wait for it.
    pub sequences: Vec<ChoiceSequence>,
    /// The prompt's KV, which is kept until every choice has pages that start with it.
    pub shared_prompt: Option<SequenceKv>,
    /// This is for the sequence that is next to get pages.
    pub host_wait: HostWait,
    /// `None` once the router has been told that the prompt is in place.
    pub prefill: Option<PendingPrefill>,
    pub reader: PromptReader,
    pub grammar: Option<GrammarState>,
    /// The transfer that an export's offer opened.
    pub export: Option<TransferId>,
    /// The prompt positions whose images are not encoded yet, in order.
    pub unready: Vec<Range<usize>>,
    pub drafts: DraftStats,
    pub has_generated: bool,
    pub preemptions: u32,
    /// The first choice was cancelled while the others still needed it to compute the prompt.
    pub first_is_cancelled: bool,
    /// The parent of the first page's name.
    root: PageName,
    groups: CacheGroups,
}

impl JobState {
    pub fn new(id: WorkerJobId, address: Address, spec: Arc<JobSpec>, groups: CacheGroups, received: Duration) -> Self {
        Self {
            id,
            address,
            adapter: None,
            stage: JobStage::Waiting,
            queue_deadline: Duration::MAX,
            sequences: first_sequences(&spec),
            shared_prompt: None,
            host_wait: HostWait::default(),
            prefill: Some(PendingPrefill { report: Prefilled::default(), phase_start: received, ready_since: None }),
            reader: PromptReader::new(&spec),
            grammar: spec.job().grammar.as_ref().map(|_| GrammarState::default()),
            export: None,
            unready: Vec::new(),
            drafts: DraftStats::default(),
            has_generated: false,
            preemptions: 0,
            first_is_cancelled: false,
            root: spec.root,
            groups,
            spec,
        }
    }

    pub fn tenant(&self) -> TenantId {
        self.spec.tenant.id
    }

    pub fn urgency(&self) -> Urgency {
        Urgency { class: self.class(), priority: self.spec.job().priority, id: self.id }
    }

    pub fn class(&self) -> JobClass {
        if self.is_export() { JobClass::Export } else { JobClass::Other }
    }

    pub fn is_export(&self) -> bool {
        matches!(self.spec.route(), Route::Export(..))
    }

    /// An export whose importer has no pages for it yet waits for that worker, and not for this one.
    pub fn awaits_offer(&self) -> bool {
        self.is_export() && self.export.is_none()
    }

    pub fn is_prefilling(&self) -> bool {
        self.prefill.is_some()
    }

    /// Whether work would be lost with it: it has had pages, its importer holds some for it, or its client has tokens.
    pub fn has_begun(&self) -> bool {
        self.stage != JobStage::Waiting || self.export.is_some() || self.spec.assignment.is_resumed
    }

    /// A job that lacks masks waits: it keeps its pages, but is left out of steps.
    pub fn can_run(&self) -> bool {
        let has_masks = self.grammar.is_none() || self.sequences.iter().all(|sequence| sequence.masks.is_some());
        self.stage == JobStage::Running && (has_masks || WorkerBug::MasksNotAwaited.is_planted())
    }

    pub fn find(&self, choice: Option<u32>) -> Option<usize> {
        self.sequences.iter().position(|sequence| sequence.choice == choice)
    }

    /// The sequences that hold pages.
    pub fn residents(&self) -> impl Iterator<Item = (&ChoiceSequence, &SequenceKv)> {
        self.sequences.iter().filter_map(|sequence| Some((sequence, sequence.kv.as_ref()?)))
    }

    pub fn holds_pages(&self) -> bool {
        self.residents().next().is_some()
    }

    /// The first sequence that should be given pages: one that was preempted, or a choice that has yet to start.
    pub fn next_to_resume(&self) -> Option<usize> {
        let allowed = if self.is_prefilling() { 1 } else { usize::MAX };
        self.sequences.iter().take(allowed).position(|sequence| sequence.kv.is_none())
    }

    /// How many of the unscheduled tokens of sequence `index` can be run now.
    pub fn runnable(&self, index: usize) -> usize {
        let sequence = &self.sequences[index];
        let start = sequence.tokens.len() - sequence.unscheduled();
        let gap = self.unready.get(self.unready.partition_point(|gap| gap.end <= start));
        sequence.unscheduled().min(gap.map_or(usize::MAX, |gap| gap.start.saturating_sub(start)))
    }

    /// Returns how many tokens the engine should draft after the next `count` tokens of sequence `index`, which is at most
    /// `most`. It takes the pages for their KV if `spare` more would be left, and otherwise the engine drafts fewer.
    pub fn reserve_chain(&mut self, index: usize, count: usize, most: usize, pool: &PagePool, spare: usize) -> usize {
        let is_costly = self.grammar.as_ref().is_some_and(GrammarState::is_costly);
        let sequence = &mut self.sequences[index];
        if most == 0 || is_costly || sequence.choice.is_none() || sequence.unscheduled() != count {
            return 0;
        }
        // The step yields a token of its own, and one more for each draft token that it accepts.
        let (room, verified) = (sequence.max_draft(&self.spec), if count == 1 { sequence.draft.len() } else { 0 });
        let tokens = most.min(room.saturating_sub(1));
        let end = sequence.tokens.len() + room.min(verified + tokens);
        if let Some(kv) = &mut sequence.kv {
            let _ = kv.grow(Reach::all(end.div_ceil(self.groups.page_tokens())), pool, spare);
        }
        tokens
    }

    /// How many leading pages of sequence `index` may come from a cache rather than be run.
    pub fn reusable_pages(&self, index: usize) -> usize {
        // The last token is run for its output, for which only an export has no use.
        let tokens = self.sequences[index].kv_tokens(&self.spec).saturating_sub(usize::from(!self.is_export()));
        tokens.min(self.reader.first_unread().unwrap_or(usize::MAX)) / self.groups.page_tokens()
    }

    /// The most tokens whose KV `sequence` can ever have.
    pub fn final_tokens(&self, sequence: &ChoiceSequence) -> usize {
        let job = self.spec.job();
        let tokens = if sequence.choice.is_some() { job.prompt.len() + job.max_tokens as usize - 1 } else { 0 };
        tokens.max(sequence.kv_tokens(&self.spec))
    }

    fn prefilling_sequence(&self) -> Option<&ChoiceSequence> {
        if self.is_prefilling() { self.sequences.first() } else { None }
    }

    /// The prompt tokens that its tenant has yet to be charged for.
    pub fn owed(&self) -> usize {
        let Some(first) = self.prefilling_sequence() else { return 0 };
        first.tokens.len() - first.kv.as_ref().map_or(0, |kv| kv.scheduled).max(first.paid)
    }

    /// The prompt tokens that this worker has yet to compute.
    pub fn backlog(&self) -> usize {
        let Some(first) = self.prefilling_sequence() else { return 0 };
        let computed = first.kv.as_ref().map_or(0, |kv| kv.computed);
        let imported = if let Route::Import(room, _) = self.spec.route() { room.tokens } else { 0 };
        first.tokens.len().saturating_sub(computed.max(imported))
    }

    /// From now on it runs under the weights with this digest. Any pages that it has are of other weights, so neither they
    /// nor the pages after them get names. A sequence that is preempted and computed again is like any other.
    pub fn run_under(&mut self, weights: &str) {
        if !WorkerBug::NamesIgnoreUpdates.is_planted() {
            self.root = self.spec.root_under(weights);
        }
        self.sequences.iter_mut().for_each(|sequence| sequence.names.clear());
        for kv in self.sequences.iter_mut().filter_map(|sequence| sequence.kv.as_mut()).chain(&mut self.shared_prompt) {
            kv.is_foreign |= !WorkerBug::MixedPagesCached.is_planted();
            kv.published = 0;
        }
    }

    /// Names every full page of sequence `index`. This comes before it is given any.
    pub fn name_pages(&mut self, index: usize) {
        if self.sequences[index].lacks_prompt() {
            self.prepend_prompt(index);
        }
        let (kv_tokens, page_tokens) = (self.sequences[index].kv_tokens(&self.spec), self.groups.page_tokens());
        let ChoiceSequence { tokens, names, .. } = &mut self.sequences[index];
        for page in names.len()..kv_tokens / page_tokens {
            let start = page * page_tokens;
            let parent = names.last().unwrap_or(&self.root);
            names.push(parent.child(start, &tokens[start..start + page_tokens], &self.spec.media));
        }
    }

    /// Gives a later choice the prompt, and the names that another choice has worked out for its pages.
    fn prepend_prompt(&mut self, index: usize) {
        let prompt = &self.spec.job().prompt;
        let known = self.sequences.iter().map(|other| &other.names[..]).max_by_key(|names| names.len());
        let names = known.unwrap_or_default().iter().take(prompt.len() / self.groups.page_tokens()).copied().collect();
        let sequence = &mut self.sequences[index];
        sequence.tokens = [prompt, &sequence.tokens[..]].concat();
        (sequence.prompt_tokens, sequence.names) = (prompt.len(), names);
    }

    /// Enters the newly filled pages of sequence `index` in the prefix cache, and gives the names that are new to it.
    pub fn publish(&mut self, index: usize) -> Vec<PageName> {
        if self.spec.is_encoder {
            return Vec::new();
        }
        self.name_pages(index);
        let sequence = &mut self.sequences[index];
        sequence.kv.as_mut().map_or_else(Vec::new, |kv| kv.publish(&sequence.names))
    }

    /// Like [`publish`](Self::publish), for the pages of a transfer. If any came, a snapshot was among them.
    pub fn publish_arrival(&mut self, any_came: bool) -> Vec<PageName> {
        let mut keys = self.publish(0);
        if let ChoiceSequence { kv: Some(kv), names, .. } = &mut self.sequences[0]
            && let (Some(state), true) = (&mut kv.state, any_came && !kv.is_foreign)
        {
            keys.extend(state.publish_start(&names[kv.published - 1]));
        }
        keys
    }

    pub fn release_windows(&mut self, index: usize) {
        if let Some(kv) = &mut self.sequences[index].kv {
            kv.release_windows();
        }
    }

    /// Skips the prompt's pages that another job has computed since this one was admitted, and says how many tokens.
    pub fn adopt_cached_pages(&mut self, pool: &PagePool) -> usize {
        let (reusable, sequence) = (self.reusable_pages(0), &mut self.sequences[0]);
        let Some(kv) = sequence.kv.as_mut().filter(|kv| kv.computed == kv.scheduled && !kv.is_foreign) else {
            return 0;
        };
        let before = kv.computed;
        kv.adopt_cached(&sequence.names[..reusable.min(sequence.names.len())], pool);
        let gained = before..kv.computed;
        self.credit_cached(gained.clone());
        gained.len()
    }

    /// Counts the prompt's share of `tokens`, which came from a cache, in the job's report.
    pub fn credit_cached(&mut self, tokens: Range<usize>) {
        // After a preemption, the cache holds what this very job computed.
        if let (Some(prefill), Route::Local | Route::Export(..), 0) =
            (&mut self.prefill, self.spec.route(), self.preemptions)
        {
            let in_prompt = tokens.end.min(self.spec.job().prompt.len()).saturating_sub(tokens.start);
            prefill.report.cached_tokens += in_prompt as u32;
        }
    }

    /// Ends the wait for pages.
    pub fn note_admission(&mut self, now: Duration) {
        if let Some(prefill) = &mut self.prefill {
            prefill.report.queue = now.saturating_sub(std::mem::replace(&mut prefill.phase_start, now));
        }
    }

    /// Its pages have all that can be had without computing, so it may be in steps.
    pub fn begin_running(&mut self, now: Duration) {
        self.stage = JobStage::Running;
        if let (Some(prefill), Route::Local | Route::Export(..)) = (&mut self.prefill, self.spec.route()) {
            prefill.ready_since = Some(now);
        }
    }

    /// The wait for a first step counts as queueing too, and not as prefill.
    pub fn note_step(&mut self, now: Duration) {
        if let Some(prefill) = &mut self.prefill
            && let Some(ready) = prefill.ready_since.take()
        {
            prefill.report.queue += now.saturating_sub(ready);
            prefill.phase_start += now.saturating_sub(ready);
        }
    }

    /// Tells the router that the prompt is in place. It was computed by `computed_at`, and transferred after that.
    pub fn report_prefilled(&mut self, computed_at: Duration, now: Duration, outbox: &mut Outbox) {
        let Some(PendingPrefill { report, phase_start, .. }) = self.prefill.take() else { return };
        let (prefill, transfer) = (computed_at.saturating_sub(phase_start), now.saturating_sub(computed_at));
        outbox.push(WorkerAction::Prefilled { job: self.id, queue: report.queue, prefill, transfer });
        let report = Prefilled { prefill, transfer, outputs: self.reader.take_rest(), ..report };
        outbox.tell(self.address, Event::Prefilled(Box::new(report)));
    }

    /// Lets the other choices start from the first one's pages. Each runs the prompt's last token for itself. Where a
    /// state or a window rules that out, they start from the prefix cache like any other sequence.
    pub fn share_prompt(&mut self) {
        if let [ChoiceSequence { kv: Some(first), .. }, _, ..] = &self.sequences[..] {
            self.shared_prompt = first.share_prefix(self.spec.job().prompt.len() - 1);
        }
    }

    /// Lets the shared prompt go once no choice is waiting for it.
    pub fn release_shared_prompt(&mut self) {
        if self.sequences.iter().all(|sequence| sequence.kv.is_some()) {
            self.shared_prompt = None;
        }
    }

    /// Takes the pages of the last sequence that has any. Its full pages stay cached, and it resumes from them.
    pub fn preempt(&mut self) {
        if let Some(sequence) = self.sequences.iter_mut().rfind(|sequence| sequence.kv.is_some()) {
            sequence.paid = sequence.kv.take().map_or(0, |kv| kv.computed).max(sequence.paid);
        }
        self.preemptions += 1;
        if !self.holds_pages() {
            self.shared_prompt = None;
        }
    }

    /// Ends one choice, and says whether it was the last. The job must then be ended, which frees that one's pages.
    pub fn cancel_choice(&mut self, choice: u32) -> bool {
        let Some(index) = self.find(Some(choice)) else { return false };
        let is_cancelled = |other: usize| other == index || other == 0 && self.first_is_cancelled;
        if (0..self.sequences.len()).all(is_cancelled) {
            return true;
        }
        if index == 0 && self.is_prefilling() {
            self.first_is_cancelled = true;
        } else {
            self.sequences.remove(index);
        }
        self.release_shared_prompt();
        false
    }

    /// Asks the shell for the masks that its choices lack. Only one request is out at a time.
    pub fn order_masks(&mut self, now: Duration, outbox: &mut Outbox) {
        let Some(grammar) = self.grammar.as_mut().filter(|grammar| !grammar.is_awaiting_masks()) else { return };
        let requests: Vec<_> =
            self.sequences.iter_mut().filter_map(|sequence| sequence.request_masks(&self.spec)).collect();
        if !requests.is_empty() {
            grammar.note_order(now);
            outbox.push(WorkerAction::MakeMasks(self.id, requests));
        }
    }

    pub fn take_masks(&mut self, batch: MaskBatch) {
        let Some(grammar) = &mut self.grammar else { return };
        grammar.note_masks(batch.processor_time);
        for (choice, masks) in batch.choices {
            if let Some(index) = self.find(Some(choice)) {
                self.sequences[index].masks = Some(masks);
            }
        }
    }

    /// Tells the router and the shell that the job is over. Dropping it gives back its pages and its adapter.
    pub fn finish(self, outcome: Outcome, outbox: &mut Outbox) {
        outbox.tell(self.address, Event::Ended(outcome.clone(), self.drafts));
        outbox.push(WorkerAction::Ended { job: self.id, spec: self.spec, outcome, has_generated: self.has_generated });
    }
}

fn first_sequences(spec: &JobSpec) -> Vec<ChoiceSequence> {
    let job = spec.job();
    let generated = job.choices.first().map_or(&[][..], |choice| &choice.generated);
    let mut first = ChoiceSequence {
        tokens: [&job.prompt, generated].concat(),
        prompt_tokens: job.prompt.len(),
        ..ChoiceSequence::default()
    };
    if let Route::Export(room, _) = spec.route() {
        first.tokens.truncate(room.tokens);
        first.prompt_tokens = first.prompt_tokens.min(room.tokens);
        return vec![first];
    }
    first.choice = job.choices.first().map(|choice| choice.index);
    first.thinking = spec.thinking.first().copied().unwrap_or_default();
    let later = |(choice, thinking): (&JobChoice, _)| ChoiceSequence {
        thinking,
        choice: Some(choice.index),
        tokens: choice.generated.clone(),
        ..ChoiceSequence::default()
    };
    [first].into_iter().chain(job.choices.iter().zip(spec.thinking.iter().copied()).skip(1).map(later)).collect()
}
