//! Images whose tokens attend to each other in both directions, so that no chunk may end inside one.
//!
//! A chunk may start inside one. The KV before it was then computed with the whole image in view, by the step that filled
//! the cached pages, and the names of those pages cover the image.

use std::ops::Range;

use baton_kv::CacheGroups;
use baton_protocol::{Job, Route};

/// What checking a job needs to know of a model with such images.
#[derive(Clone, Copy, Debug)]
pub struct WholeImages {
    /// An image's embeddings take the place of a run of this token.
    token: u32,
    most_tokens: usize,
    /// The longest sequence that the pool can hold while its windows also span an image.
    pub(crate) kv_tokens: usize,
}

impl WholeImages {
    /// A step must have room for `most_tokens` prompt tokens. `pages` is the size of the pool.
    pub fn new(token: u32, most_tokens: usize, groups: CacheGroups, pages: usize) -> Self {
        let image_pages = groups.windows().len() * most_tokens.div_ceil(groups.page_tokens());
        let kv_tokens = groups.longest(pages.saturating_sub(image_pages)).max(groups.pool_tokens(pages));
        Self { token, most_tokens, kv_tokens }
    }

    /// Finds a job's images, which must lie in order within its prompt, and refuses any that could never run whole.
    pub(crate) fn find(&self, job: &Job, route: &Route) -> Result<ImageRuns, String> {
        let mut runs = Vec::new();
        for image in &job.media {
            let mut end = image.start as usize;
            for run in job.prompt[end..][..image.length as usize].chunk_by(|a, b| a == b) {
                end += run.len();
                runs.extend((run[0] == self.token).then(|| end - run.len()..end));
            }
        }
        let longest = runs.iter().map(Range::len).max().unwrap_or(0);
        if longest > self.most_tokens {
            return Err(format!("an image has {longest} tokens, and this model's have at most {}", self.most_tokens));
        }
        // Choices and importers run the prompt's last token apart from the others.
        let shared = match route {
            Route::Local => job.prompt.len() - 1,
            Route::Export(room, _) | Route::Import(room, _) => room.tokens.min(job.prompt.len() - 1),
        };
        if runs.last().is_some_and(|run| run.end > shared) {
            return Err("an image must end before the prompt's last token, and within the room".into());
        }
        Ok(ImageRuns { runs, longest })
    }
}

/// The positions of one prompt's images, in order. There are none for a model that attends to images causally.
#[derive(Debug, Default)]
pub struct ImageRuns {
    runs: Vec<Range<usize>>,
    longest: usize,
}

impl ImageRuns {
    /// Returns the image that has the token at this position.
    pub fn at(&self, position: usize) -> Option<&Range<usize>> {
        self.runs.get(self.runs.partition_point(|run| run.end <= position)).filter(|run| run.start <= position)
    }

    /// Moves a chunk's end out of any image: back to the image's start, or on to its end if that would leave no token.
    pub fn chunk_end(&self, wanted: Range<usize>) -> usize {
        match self.at(wanted.end).filter(|_| !wanted.is_empty()) {
            Some(image) if image.start > wanted.start => image.start,
            Some(image) => image.end,
            None => wanted.end,
        }
    }

    /// How many pages a window needs beyond that of `position`, to hold any of the images that are still to come.
    pub fn pages_ahead(&self, position: usize, page_tokens: usize) -> usize {
        let has_more = self.runs.last().is_some_and(|run| run.end > position);
        if has_more { self.longest.div_ceil(page_tokens) } else { 0 }
    }
}
