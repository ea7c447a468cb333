//! The host tier's memory, and the threads that copy pages between it and the pool.
//!
//! The scheduler decides what it holds. A worker's pages are numbered through: first the pool's, and then the tier's.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use baton_kv::{KvMemory, PageId, PageLayout, WholePages};

/// Each pair copies its first page to its second.
type CopyOrder = (u64, Vec<(PageId, PageId)>);

/// The pages of the pool and of the tier, under one numbering.
struct TieredPages {
    pool: Arc<dyn WholePages>,
    pool_pages: u32,
    host: Arc<KvMemory>,
}

impl TieredPages {
    fn in_host(&self, page: PageId) -> Option<PageId> {
        page.0.checked_sub(self.pool_pages).map(PageId)
    }

    fn copy(&self, from: PageId, to: PageId) -> io::Result<()> {
        let in_memory = "the tier is in host memory";
        match (self.in_host(from), self.in_host(to)) {
            (None, Some(to)) => {
                let mut page = self.host.write(to).map_err(io::Error::other)?;
                self.pool.read_page(from, page.host_mut().expect(in_memory))
            }
            (Some(from), None) => {
                let page = self.host.read(from).map_err(io::Error::other)?;
                self.pool.write_page(to, page.host().expect(in_memory))
            }
            _ => Err(io::Error::other(format!("pages {} and {} are in the same tier", from.0, to.0))),
        }
    }

    /// Returns how many leading pairs were copied.
    fn copy_all(&self, pairs: &[(PageId, PageId)]) -> usize {
        let copy = |&&(from, to): &&(PageId, PageId)| {
            self.copy(from, to)
                .inspect_err(|error| tracing::warn!("the host tier could not copy a page: {error}"))
                .is_ok()
        };
        pairs.iter().take_while(copy).count()
    }
}

impl WholePages for TieredPages {
    fn page_bytes(&self) -> usize {
        self.pool.page_bytes()
    }

    fn read_page(&self, page: PageId, to: &mut [u8]) -> io::Result<()> {
        match self.in_host(page) {
            Some(page) => self.host.read_page(page, to),
            None => self.pool.read_page(page, to),
        }
    }

    fn write_page(&self, page: PageId, from: &[u8]) -> io::Result<()> {
        match self.in_host(page) {
            Some(page) => self.host.write_page(page, from),
            None => self.pool.write_page(page, from),
        }
    }
}

/// Every queued copy holds a lease on a page of the pool, so the pool bounds the queues. Once this is dropped, the threads
/// finish what is queued and leave.
pub struct HostTier {
    pages: Arc<TieredPages>,
    /// Each direction has a thread, so that a request never waits behind pages that are leaving the pool.
    offloads: mpsc::Sender<CopyOrder>,
    restores: mpsc::Sender<CopyOrder>,
}

impl HostTier {
    /// Reserves `host_pages` pages of the whole model's `layout`, which cost no memory until they are written.
    /// `on_copied` gets each copy's id and how many of its leading pages arrived. It must not block.
    pub fn open(
        pool: Arc<dyn WholePages>,
        layout: PageLayout,
        [pool_pages, host_pages]: [usize; 2],
        on_copied: impl Fn(u64, usize) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        u32::try_from(pool_pages.saturating_add(host_pages)).map_err(|_| io::Error::other("it has too many pages"))?;
        let host = Arc::new(KvMemory::host(layout, host_pages)?);
        let pages = Arc::new(TieredPages { pool, pool_pages: pool_pages as u32, host });
        let start = |name: &str| {
            let ((sender, orders), pages, on_copied) = (mpsc::channel::<CopyOrder>(), pages.clone(), on_copied.clone());
            let run = move || orders.iter().for_each(|(id, pairs)| on_copied(id, pages.copy_all(&pairs)));
            thread::Builder::new().name(name.into()).spawn(run).map(|_| sender)
        };
        Ok(Self { offloads: start("host-offload")?, restores: start("host-restore")?, pages })
    }

    /// Gives storage its way to the pages of both the pool and the tier.
    pub fn pages(&self) -> Arc<dyn WholePages> {
        self.pages.clone()
    }

    /// Copies each pair's first page to its second, in order, up to the first failure. All pairs go the same way.
    pub fn copy(&self, id: u64, pairs: Vec<(PageId, PageId)>) {
        let is_restore = pairs.first().is_some_and(|&(from, _)| self.pages.in_host(from).is_some());
        let queue = if is_restore { &self.restores } else { &self.offloads };
        queue.send((id, pairs)).expect("the host tier's threads outlive it");
    }
}
