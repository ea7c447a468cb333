//! The names of a prompt's pages, by which placement finds the workers that have them cached.

use std::sync::Arc;

use baton_kv::{Namespace, PageName};
use baton_protocol::{Job, Media, WorkerInfo};

/// Names pages as each arithmetic among the workers does. Hashing grows with the prompt, so a shell keeps a clone of
/// this and uses it outside its lock.
#[derive(Clone, Debug)]
pub struct PageNamer {
    page_tokens: usize,
    /// The first worker of each arithmetic. Placement knows an arithmetic by its position here.
    arithmetics: Vec<WorkerInfo>,
}

impl PageNamer {
    pub(crate) fn new(page_tokens: u32) -> Self {
        Self { page_tokens: page_tokens as usize, arithmetics: Vec::new() }
    }

    /// Gives the number of the worker's arithmetic, which is added if it is new.
    pub(crate) fn add(&mut self, worker: &WorkerInfo) -> usize {
        let known = self.arithmetics.iter().position(|known| known.arithmetic == worker.arithmetic);
        known.unwrap_or_else(|| {
            self.arithmetics.push(worker.clone());
            self.arithmetics.len() - 1
        })
    }

    /// Gives, for each arithmetic, the short names of the prompt's pages that a cache may supply under the weights with
    /// this digest. An empty one stands for the weights of the arithmetic's first worker.
    pub fn names(&self, job: &Job, weights: &str) -> Vec<Arc<[u64]>> {
        // The last token is always run, and so is each one whose successor is scored or whose outputs are wanted.
        let mut reusable = if job.hidden_states { 0 } else { job.routed_prompt().start };
        if job.prompt_logprobs.is_some() {
            reusable = reusable.min(job.prompt_logprobs_from.saturating_sub(1) as usize);
        }
        let media: Vec<_> = job.media.iter().map(Media::span).collect();
        let names = |worker: &WorkerInfo| {
            if worker.model.is_encoder {
                return Arc::default();
            }
            let namespace = Namespace {
                weights: if weights.is_empty() { &worker.pairing.weights } else { weights },
                kv_type: &worker.pairing.kv_type,
                arithmetic: &worker.arithmetic,
                adapter: job.adapter.as_ref().map_or(&[], |adapter| &adapter.digest),
                salt: &job.cache_salt,
            };
            let chain = namespace.root().chain(&job.prompt[..reusable], self.page_tokens, &media);
            chain.iter().map(PageName::short).collect()
        };
        self.arithmetics.iter().map(names).collect()
    }
}
