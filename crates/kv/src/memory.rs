//! The pages of one device, and the guards that are the only safe way to a page's bytes.
//!
//! Leases decide who should touch a page, and only a leased page can be guarded. Guards turn a mistake in the leases into an
//! error, where it would be a data race.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::{io, slice};

use memmap2::{MmapMut, MmapRaw, UncheckedAdvice};

use crate::checksum::checksum;
use crate::{DeviceMemory, PageId, PageLayout, PagePool};

/// The state of a page that has a write guard. Any lower value is its number of read guards.
const WRITER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PageAccessError {
    #[error("page {} is outside the pool", .0.0)]
    Missing(PageId),
    #[error("page {} is in use by another transfer", .0.0)]
    Busy(PageId),
    #[error("page {} has no lease", .0.0)]
    NotLeased(PageId),
}

enum MemoryPlace {
    Host(MmapRaw),
    Device(Arc<dyn DeviceMemory>),
}

/// Something that may register a memory's pages with a NIC, which then holds on to their bytes whatever becomes of their
/// addresses.
pub trait PagePinner: Send + Sync {
    /// Returns once no registration is left. None is made until [`pin`](Self::pin).
    fn unpin(&self);

    fn pin(&self) -> io::Result<()>;
}

#[derive(Default)]
struct Residence {
    is_released: bool,
    pinners: Vec<Weak<dyn PagePinner>>,
}

/// Equal pages that lie end to end, in host memory or on a GPU.
pub struct KvMemory {
    place: MemoryPlace,
    layout: PageLayout,
    /// The guards that each page has now.
    states: Box<[AtomicU32]>,
    /// Whether each page of the pool has a lease. A rank's memory has no pool, and takes its leader's word.
    leased: OnceLock<Arc<[AtomicBool]>>,
    residence: Mutex<Residence>,
}

impl KvMemory {
    /// Maps zeroed pages, which cost no memory until they are written.
    pub fn host(layout: PageLayout, pages: usize) -> io::Result<Self> {
        let bytes = pages.checked_mul(layout.page_bytes()).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = MmapMut::map_anon(bytes)?;
        // This is only a hint: without huge pages, attention is slower but still right.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self::new(MemoryPlace::Host(memory.into()), layout, pages))
    }

    /// Takes as many pages as the device's memory holds.
    pub fn on_device(layout: PageLayout, device: Arc<dyn DeviceMemory>) -> Self {
        let pages = device.bytes() / layout.page_bytes();
        Self::new(MemoryPlace::Device(device), layout, pages)
    }

    fn new(place: MemoryPlace, layout: PageLayout, pages: usize) -> Self {
        let states = (0..pages).map(|_| AtomicU32::new(0)).collect();
        Self { place, layout, states, leased: OnceLock::new(), residence: Mutex::default() }
    }

    /// Has `pinner` let go of the pages whenever they are released.
    pub fn add_pinner(&self, pinner: Weak<dyn PagePinner>) {
        self.residence.lock().unwrap_or_else(PoisonError::into_inner).pinners.push(pinner);
    }

    /// Gives the pages' memory back, and loses their contents. It fails if a page has a guard, and no page can get one
    /// until [`resume`](Self::resume).
    ///
    /// A GPU's steps take no guards, so the caller must also run none in that time.
    pub fn release(&self) -> io::Result<()> {
        let mut residence = self.residence.lock().unwrap_or_else(PoisonError::into_inner);
        if residence.is_released {
            return Ok(());
        }
        self.device().map_or(Ok(()), |device| device.select())?;
        let is_busy =
            |state: &AtomicU32| state.compare_exchange(0, WRITER, Ordering::Acquire, Ordering::Relaxed).is_err();
        if let Some(busy) = self.states.iter().position(is_busy) {
            self.states[..busy].iter().for_each(|state| state.store(0, Ordering::Release));
            return Err(io::Error::other(PageAccessError::Busy(PageId(busy as u32))));
        }
        residence.is_released = true;
        self.free(&residence);
        Ok(())
    }

    /// Takes memory for released pages again. After an error they are still released.
    pub fn resume(&self) -> io::Result<()> {
        let mut residence = self.residence.lock().unwrap_or_else(PoisonError::into_inner);
        if !residence.is_released {
            return Ok(());
        }
        self.device().map_or(Ok(()), |device| device.resume())?;
        let pinned = residence.pinners.iter().filter_map(Weak::upgrade).try_for_each(|pinner| pinner.pin());
        pinned.inspect_err(|_| self.free(&residence))?;
        residence.is_released = false;
        self.states.iter().for_each(|state| state.store(0, Ordering::Release));
        Ok(())
    }

    /// Only a memory that counts as released is freed.
    fn free(&self, residence: &Residence) {
        residence.pinners.iter().filter_map(Weak::upgrade).for_each(|pinner| pinner.unpin());
        // SAFETY: every page's state shuts out guards, and no NIC has the pages any more.
        unsafe {
            match &self.place {
                // This fails only for locked memory, which then stays as it is.
                MemoryPlace::Host(memory) => _ = memory.unchecked_advise(UncheckedAdvice::DontNeed),
                MemoryPlace::Device(device) => device.release(),
            }
        }
    }

    /// From now on, refuses a guard for any page of `pool` that has no lease.
    pub fn require_leases(&self, pool: &PagePool) {
        self.leased.get_or_init(|| pool.leased());
    }

    pub fn layout(&self) -> &PageLayout {
        &self.layout
    }

    pub fn pages(&self) -> usize {
        self.states.len()
    }

    pub fn bytes(&self) -> usize {
        self.pages() * self.layout.page_bytes()
    }

    /// The GPU that has the pages, unless they are in host memory.
    pub fn device(&self) -> Option<&Arc<dyn DeviceMemory>> {
        match &self.place {
            MemoryPlace::Host(_) => None,
            MemoryPlace::Device(device) => Some(device),
        }
    }

    /// Guards a page for reading, unless it has a write guard. It never waits.
    pub fn read(self: &Arc<Self>, page: PageId) -> Result<PageReadGuard, PageAccessError> {
        self.acquire(page, |state| (state < WRITER - 1).then(|| state + 1))?;
        Ok(PageReadGuard { memory: self.clone(), page })
    }

    /// Guards a page for writing, unless it has any other guard. It never waits.
    pub fn write(self: &Arc<Self>, page: PageId) -> Result<PageWriteGuard, PageAccessError> {
        self.acquire(page, |state| (state == 0).then_some(WRITER))?;
        Ok(PageWriteGuard { memory: self.clone(), page })
    }

    fn acquire(&self, page: PageId, next: impl Fn(u32) -> Option<u32>) -> Result<(), PageAccessError> {
        let state = self.states.get(page.index()).ok_or(PageAccessError::Missing(page))?;
        // Whatever brought the page's number to this thread came after the lease was taken.
        let leased = self.leased.get().and_then(|leased| leased.get(page.index()));
        if leased.is_some_and(|leased| !leased.load(Ordering::Relaxed)) {
            return Err(PageAccessError::NotLeased(page));
        }
        // This pairs with the release in each guard's `drop`, so the last holder's accesses come before ours.
        match state.fetch_update(Ordering::Acquire, Ordering::Relaxed, next) {
            Ok(_) => Ok(()),
            Err(_) => Err(PageAccessError::Busy(page)),
        }
    }

    /// The address of page 0, for kernels and NICs. On a GPU it is a device address, which the host cannot follow.
    ///
    /// # Safety
    /// Whoever reads or writes a page through this address must hold the matching guard, or must know from its leases
    /// that nobody holds a conflicting one.
    pub unsafe fn base(&self) -> *mut u8 {
        match &self.place {
            MemoryPlace::Host(memory) => memory.as_mut_ptr(),
            MemoryPlace::Device(device) => device.base() as *mut u8,
        }
    }

    /// Has the operating system back `pages` with host memory now, and not at their first write. Their contents stay as
    /// they are.
    pub fn populate(&self, pages: &[PageId]) {
        let (MemoryPlace::Host(memory), bytes) = (&self.place, self.layout.page_bytes()) else { return };
        for page in pages.iter().filter(|page| page.index() < self.pages()) {
            // This is only a hint, which old versions of Linux refuse.
            let _ = memory.advise_range(memmap2::Advice::PopulateWrite, page.index() * bytes, bytes);
        }
    }

    /// Where some bytes of a page lie in the memory.
    pub(crate) fn locate(&self, page: PageId, bytes: Range<usize>) -> Range<usize> {
        let length = self.layout.page_bytes();
        assert!(page.index() < self.pages() && bytes.start <= bytes.end && bytes.end <= length, "outside a page");
        page.index() * length + bytes.start..page.index() * length + bytes.end
    }

    /// The bytes of a range from [`locate`](Self::locate), unless they are on a GPU.
    pub(crate) fn host_bytes(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let MemoryPlace::Host(memory) = &self.place else { return None };
        Some(bytes_in(memory, &range))
    }

    /// # Safety
    /// The ranges must come from [`locate`](Self::locate), and guards must keep writers off them.
    pub(crate) unsafe fn copy_out(&self, ranges: &[Range<usize>], mut to: &mut [u8]) -> io::Result<()> {
        assert_eq!(ranges.iter().map(Range::len).sum::<usize>(), to.len());
        match &self.place {
            MemoryPlace::Host(memory) => {
                for range in ranges {
                    let next;
                    (next, to) = to.split_at_mut(range.len());
                    // SAFETY: the range lies in the mapping, and the caller's guards shut out writers.
                    next.copy_from_slice(unsafe { &*bytes_in(memory, range) });
                }
                Ok(())
            }
            // SAFETY: the caller holds the guards.
            MemoryPlace::Device(device) => unsafe { device.download(ranges, to) },
        }
    }

    /// # Safety
    /// The ranges must come from [`locate`](Self::locate), and guards must keep everyone else off them.
    pub(crate) unsafe fn copy_in(&self, mut from: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        assert_eq!(ranges.iter().map(Range::len).sum::<usize>(), from.len());
        match &self.place {
            MemoryPlace::Host(memory) => {
                for range in ranges {
                    let next;
                    (next, from) = from.split_at(range.len());
                    // SAFETY: the range lies in the mapping, and the caller's guards shut out everyone else.
                    unsafe { &mut *bytes_in(memory, range) }.copy_from_slice(next);
                }
                Ok(())
            }
            // SAFETY: the caller holds the guards.
            MemoryPlace::Device(device) => unsafe { device.upload(from, ranges) },
        }
    }

    /// # Safety
    /// The ranges must come from [`locate`](Self::locate), and guards must keep writers off them.
    pub(crate) unsafe fn checksums(&self, ranges: &[Range<usize>]) -> io::Result<Vec<u64>> {
        // SAFETY: the ranges lie in the memory, and the caller's guards shut out writers.
        unsafe {
            match &self.place {
                MemoryPlace::Host(memory) => {
                    Ok(ranges.iter().map(|range| checksum(&*bytes_in(memory, range))).collect())
                }
                MemoryPlace::Device(device) => device.checksums(ranges),
            }
        }
    }
}

fn bytes_in(memory: &MmapRaw, range: &Range<usize>) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(memory.as_mut_ptr().wrapping_add(range.start), range.len())
}

/// A worker's pages in the whole model's layout, wherever their bytes lie. This is how storage sees them.
///
/// The caller holds the page's lease. Calls block, and fail if the page has a conflicting guard.
pub trait WholePages: Send + Sync {
    fn page_bytes(&self) -> usize;

    /// Copies a page into `to`, which is as long as a page.
    fn read_page(&self, page: PageId, to: &mut [u8]) -> io::Result<()>;

    /// Fills a page from `from`, which is as long as a page.
    fn write_page(&self, page: PageId, from: &[u8]) -> io::Result<()>;
}

impl WholePages for Arc<KvMemory> {
    fn page_bytes(&self) -> usize {
        self.layout.page_bytes()
    }

    fn read_page(&self, page: PageId, to: &mut [u8]) -> io::Result<()> {
        self.read(page).map_err(io::Error::other)?.copy_to(0, to)
    }

    fn write_page(&self, page: PageId, from: &[u8]) -> io::Result<()> {
        self.write(page).map_err(io::Error::other)?.copy_from(0, from)
    }
}

/// Shared access to one page's bytes. No write guard for that page exists while this does.
pub struct PageReadGuard {
    memory: Arc<KvMemory>,
    page: PageId,
}

impl PageReadGuard {
    /// The page's bytes, unless they are on a GPU.
    pub fn host(&self) -> Option<&[u8]> {
        let bytes = self.memory.host_bytes(self.memory.locate(self.page, 0..self.memory.layout.page_bytes()))?;
        // SAFETY: the page lies in the mapping, which the guard keeps, and its state shuts out writers.
        Some(unsafe { &*bytes })
    }

    /// Copies the bytes from `offset` on into `to`.
    pub fn copy_to(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let range = self.memory.locate(self.page, offset..offset + to.len());
        // SAFETY: this guard shuts out writers.
        unsafe { self.memory.copy_out(slice::from_ref(&range), to) }
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.memory.layout.page_bytes()];
        self.copy_to(0, &mut bytes).map(|()| bytes)
    }
}

impl Drop for PageReadGuard {
    fn drop(&mut self) {
        self.memory.states[self.page.index()].fetch_sub(1, Ordering::Release);
    }
}

/// Exclusive access to one page's bytes. No other guard for that page exists while this does.
pub struct PageWriteGuard {
    memory: Arc<KvMemory>,
    page: PageId,
}

impl PageWriteGuard {
    /// The page's bytes, unless they are on a GPU.
    pub fn host_mut(&mut self) -> Option<&mut [u8]> {
        let bytes = self.memory.host_bytes(self.memory.locate(self.page, 0..self.memory.layout.page_bytes()))?;
        // SAFETY: the page lies in the mapping, which the guard keeps. Its state shuts out all other guards, and this
        // one is borrowed exclusively.
        Some(unsafe { &mut *bytes })
    }

    /// Fills the bytes from `offset` on with `from`.
    pub fn copy_from(&mut self, offset: usize, from: &[u8]) -> io::Result<()> {
        let range = self.memory.locate(self.page, offset..offset + from.len());
        // SAFETY: this guard shuts out all others, and is borrowed exclusively.
        unsafe { self.memory.copy_in(from, slice::from_ref(&range)) }
    }
}

impl Drop for PageWriteGuard {
    fn drop(&mut self) {
        self.memory.states[self.page.index()].store(0, Ordering::Release);
    }
}
