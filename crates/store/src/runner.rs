//! A thread that carries out jobs on one back end.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_kv::{PageName, WholePages};

use crate::backend::StoreBackend;
use crate::entry;
use crate::job::{StoreJob, StoreTask, StoreThread};
use crate::queue::StoreQueue;

/// A batch holds at most this many bytes and pages, but always one page.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_PAGES: usize = 32;
const TOUCH_BATCH_PAGES: usize = 256;
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

pub struct JobRunner {
    pub queue: Arc<StoreQueue>,
    pub backend: Box<dyn StoreBackend>,
    pub pages: Arc<dyn WholePages>,
    /// Where the entries are, for the log.
    pub place: String,
}

impl JobRunner {
    pub fn run(mut self, thread: StoreThread) {
        let mut warned: Option<Instant> = None;
        while let Some(job) = self.queue.take(thread) {
            let outcome = match job.task {
                StoreTask::Save => self.save(&job),
                StoreTask::Touch | StoreTask::Find => self.touch(&job),
                StoreTask::Load => self.load(&job),
            };
            if let Err(error) = &outcome
                && warned.is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL)
            {
                tracing::warn!(store = self.place, task = ?job.task, "the page store failed: {error}");
                warned = Some(Instant::now());
            }
            self.queue.finish(&job, &outcome);
        }
    }

    fn batch_pages(&self) -> usize {
        (BATCH_BYTES / self.pages.page_bytes()).clamp(1, BATCH_PAGES)
    }

    fn save(&mut self, job: &StoreJob) -> io::Result<()> {
        let batch = self.batch_pages();
        for (first, names) in (0..).step_by(batch).zip(job.names.chunks(batch)) {
            let present = self.backend.has(names)?;
            let (mut entries, mut stored, mut copied) = (Vec::new(), names.len(), Ok(()));
            for (index, name) in names.iter().enumerate().filter(|&(index, _)| !present[index]) {
                match job.entry(first + index, self.pages.as_ref()) {
                    None => return Ok(()),
                    Some(Ok(entry)) => entries.push((*name, entry)),
                    Some(Err(error)) => {
                        (stored, copied) = (index, Err(error));
                        break;
                    }
                }
            }
            if !entries.is_empty() {
                self.backend.set(&entries)?;
                self.queue.counters.lock().written += entries.len() as u64;
            }
            if !job.note_stored(stored) || copied.is_err() {
                return copied;
            }
        }
        Ok(())
    }

    fn touch(&mut self, job: &StoreJob) -> io::Result<()> {
        for names in job.names.chunks(TOUCH_BATCH_PAGES) {
            if !job.note_present(self.backend.has(names)?) {
                break;
            }
        }
        Ok(())
    }

    fn load(&mut self, job: &StoreJob) -> io::Result<()> {
        for names in job.names.chunks(self.batch_pages()) {
            let (mut filled, mut copied) = (0, Ok(true));
            let mut damaged: Option<PageName> = None;
            self.backend.get(names, &mut |entry| {
                let Some(name) = names.get(filled) else { return false };
                let Some(page) = entry::decode(entry, name, self.pages.page_bytes()) else {
                    damaged = Some(*name);
                    return false;
                };
                copied = job.fill_next(page, self.pages.as_ref());
                let goes_on = matches!(copied, Ok(true));
                filled += usize::from(goes_on);
                goes_on
            })?;
            copied?;
            if let Some(name) = damaged {
                self.queue.counters.lock().damaged += 1;
                // Otherwise a save would find it present, and never mend it.
                self.backend.remove(&name)?;
            }
            if filled < names.len() {
                break;
            }
        }
        Ok(())
    }
}
