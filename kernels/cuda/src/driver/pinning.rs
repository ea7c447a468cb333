//! Page-locks an arena from its start, as far as its pages have been used. The pool hands out low pages first.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use baton_kernels::{Error, Result, require};
use baton_kv::{KvMemory, PageId};
use cudarc::driver::sys;
use parking_lot::Mutex;

use super::{CudaContext, DeviceAddress, DriverResult};

/// The arena is pinned in chunks of this size, because other calls to the driver may wait while it pins one.
const CHUNK_BYTES: usize = 32 << 20;
/// Pinning runs this far ahead of use, which is two of the largest default steps, but at most `MOST_AHEAD_BYTES`.
const AHEAD_TOKENS: usize = 16 << 10;
const MOST_AHEAD_BYTES: usize = 2 << 30;

/// The part of an arena that is pinned.
struct PinnedChunks {
    context: Arc<CudaContext>,
    arena: Arc<KvMemory>,
    chunk_pages: usize,
    /// Kernels see the arena's first byte at this address.
    address: DeviceAddress,
    /// This many pages are pinned. The count rises only while `extending` is locked.
    pinned: AtomicUsize,
    /// The background thread should pin this many pages.
    goal: AtomicUsize,
    extending: Mutex<()>,
}

impl PinnedChunks {
    /// Pins the first chunk.
    fn new(context: &Arc<CudaContext>, arena: &Arc<KvMemory>, chunk_pages: usize) -> Result<Self> {
        let mut chunks = Self {
            context: context.clone(),
            arena: arena.clone(),
            chunk_pages,
            address: DeviceAddress::default(),
            pinned: AtomicUsize::new(0),
            goal: AtomicUsize::new(0),
            extending: Mutex::new(()),
        };
        let (address, end) = chunks.register(0)?;
        (chunks.address, *chunks.pinned.get_mut()) = (address, end);
        Ok(chunks)
    }

    fn offset(&self, page: usize) -> usize {
        page * self.arena.layout().page_bytes()
    }

    fn start(&self, page: usize) -> *mut u8 {
        // SAFETY: the GPU touches only the pages that a step holds leases on. It takes no guards.
        unsafe { self.arena.base() }.wrapping_add(self.offset(page))
    }

    /// Returns where kernels see the chunk that starts at page `first`, and the page at which it ends.
    fn register(&self, first: usize) -> Result<(DeviceAddress, usize)> {
        let end = self.arena.pages().min(first + self.chunk_pages);
        // The driver would otherwise take the page faults, while it holds its lock.
        self.arena.populate(&(first as u32..end as u32).map(PageId).collect::<Vec<_>>());
        self.context.bind()?;
        let (start, mut address) = (self.start(first).cast(), DeviceAddress::default());
        // SAFETY: the chunk lies in the arena, whose mapping is kept until it is unregistered.
        unsafe { sys::cuMemHostRegister_v2(start, self.offset(end - first), sys::CU_MEMHOSTREGISTER_DEVICEMAP) }
            .or_cannot(format_args!("pin {} MiB of host memory for KV pages", self.offset(end).div_ceil(1 << 20)))?;
        // SAFETY: the memory is registered, and the call writes one address.
        let mapped = unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address.0, start, 0) };
        mapped.or_cannot("map the host's KV pages").inspect_err(|_| self.unregister(first)).map(|()| (address, end))
    }

    fn unregister(&self, first: usize) {
        let start = self.start(first);
        // SAFETY: a chunk was registered at this address.
        self.context.release(|| unsafe { sys::cuMemHostUnregister(start.cast()) });
    }

    /// Pins chunks until `pages()` pages are pinned.
    fn extend(&self, pages: impl Fn() -> usize) -> Result<()> {
        while self.pinned.load(Ordering::Acquire) < pages() {
            let extending = self.extending.lock();
            let first = self.pinned.load(Ordering::Acquire);
            if first < pages() {
                let (address, end) = self.register(first)?;
                if address != self.address + self.offset(first) {
                    self.unregister(first);
                    return Err(Error::Device("CUDA maps the host's KV pages at scattered addresses".into()));
                }
                self.pinned.store(end, Ordering::Release);
            }
            // Unlocking fairly lets a waiting step go before the background thread pins its next chunk.
            parking_lot::MutexGuard::unlock_fair(extending);
        }
        Ok(())
    }
}

impl Drop for PinnedChunks {
    fn drop(&mut self) {
        (0..self.pinned.load(Ordering::Acquire)).step_by(self.chunk_pages).for_each(|first| self.unregister(first));
    }
}

pub(super) struct Pinning {
    chunks: Arc<PinnedChunks>,
    ahead_pages: usize,
    /// Wakes the thread that pins ahead, and ends it when dropped.
    background: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl Pinning {
    pub fn new(context: &Arc<CudaContext>, arena: &Arc<KvMemory>) -> Result<Self> {
        let layout = arena.layout();
        let mut chunks = PinnedChunks::new(context, arena, chunk_pages(layout.page_bytes()))?;
        // Kernels address the arena from one base. Chunks follow each other only where the GPU uses host addresses.
        if chunks.address.0 != chunks.start(0) as u64 {
            drop(chunks);
            chunks = PinnedChunks::new(context, arena, arena.pages())?;
        }
        let (chunks, (wake, woken)) = (Arc::new(chunks), mpsc::sync_channel(1));
        let theirs = chunks.clone();
        let pin_ahead = move || {
            let goal = || theirs.goal.load(Ordering::Relaxed);
            if let Err(error) = woken.iter().try_for_each(|()| theirs.extend(goal)) {
                tracing::warn!("steps will pin their own pages from now on: {error}");
            }
        };
        let thread = thread::Builder::new().name("pinning".into()).spawn(pin_ahead);
        let thread = thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        let ahead_pages = layout.pages_for(AHEAD_TOKENS).min(MOST_AHEAD_BYTES / layout.page_bytes());
        Ok(Self { chunks, ahead_pages, background: Some((wake, thread)) })
    }

    pub fn address(&self) -> DeviceAddress {
        self.chunks.address
    }

    /// Returns once the page is pinned, which it usually is already.
    pub fn ensure_pinned(&self, page: PageId) -> Result<()> {
        let (chunks, pages) = (&self.chunks, self.chunks.arena.pages());
        require!(page.index() < pages, "page {} is outside the arena of {pages}", page.0);
        let goal = pages.min(page.index() + 1 + self.ahead_pages);
        if chunks.pinned.load(Ordering::Acquire) >= goal {
            return Ok(());
        }
        chunks.goal.fetch_max(goal, Ordering::Relaxed);
        // If the channel is full, the thread is about to wake.
        if let Some((wake, _)) = &self.background {
            let _ = wake.try_send(());
        }
        chunks.extend(|| page.index() + 1)
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        self.chunks.goal.store(0, Ordering::Relaxed);
        if let Some((wake, thread)) = self.background.take() {
            drop(wake);
            let _ = thread.join();
        }
    }
}

/// A copy may not span two chunks, and two chunks may not share one of the system's pages.
fn chunk_pages(page_bytes: usize) -> usize {
    // SAFETY: the call only reads a setting.
    let system_page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let aligned = system_page >> page_bytes.trailing_zeros().min(system_page.trailing_zeros());
    (CHUNK_BYTES / page_bytes).max(1).next_multiple_of(aligned)
}

#[cfg(test)]
mod tests {
    use baton_kv::{KvType, PageLayout};

    use super::*;

    #[test]
    fn an_arena_is_pinned_as_far_as_it_is_used_and_a_bounded_way_ahead() {
        baton_cuda_stand_in::load();
        let context = CudaContext::open(&crate::probe().unwrap().gpus[0]).unwrap();
        // These pages are no multiple of the system's.
        let layout =
            PageLayout { layers: 3, kv_heads: 3, key_dim: 34, value_dim: 34, page_tokens: 16, kv_type: KvType::Bf16 };
        let (arena, chunk) = (Arc::new(KvMemory::host(layout, 40_000).unwrap()), chunk_pages(layout.page_bytes()));
        let is_pinned = |page: usize| {
            context.bind().unwrap();
            // SAFETY: nothing is read or written through the address.
            let start = unsafe { arena.base() }.wrapping_add(page * layout.page_bytes());
            // SAFETY: the call writes one address.
            unsafe { sys::cuMemHostGetDevicePointer_v2(&mut 0, start.cast(), 0) == sys::CUresult::CUDA_SUCCESS }
        };
        assert!(!layout.page_bytes().is_multiple_of(4096) && (chunk * layout.page_bytes()).is_multiple_of(4096));

        let mut pinning = Pinning::new(&context, &arena).unwrap();
        assert!(is_pinned(chunk - 1) && !is_pinned(chunk));
        let used = 2 * chunk - 1;
        pinning.ensure_pinned(PageId(used as u32)).unwrap();
        assert!((0..=used).all(is_pinned));

        let (wake, thread) = pinning.background.take().unwrap();
        drop(wake);
        thread.join().unwrap();
        let ahead = used + pinning.ahead_pages;
        assert!(is_pinned(ahead) && !is_pinned(ahead + chunk));

        assert!(pinning.ensure_pinned(PageId(40_000)).is_err());
        drop(pinning);
        assert!(!(0..=ahead).any(is_pinned));
    }
}
