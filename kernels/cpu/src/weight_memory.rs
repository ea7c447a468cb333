//! Allocates memory for packed weights: in a file that a model's engines share, or else in this process's own memory.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use baton_kernels::{Error, HostRoom, Result, require};
use memmap2::MmapRaw;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};

use crate::SharedFile;
use crate::memory::{HUGE_PAGE, SlabBlock, Slabs};
use crate::thread_pool::ThreadPool;

#[derive(Default)]
pub struct WeightMemory {
    own: Slabs,
    /// This is set from the start of a shared load to its end.
    loading: Option<SharedLoad>,
    /// The file is held open for the engines that start later.
    loaded: Option<SharedFile>,
    /// This is set in a worker that is up already, which must outlive a lack of memory.
    room: Option<HostRoom>,
}

/// Every engine that has the file's name asks for the same blocks in the same order, so the file needs no index. It
/// holds their slabs, and then the maker's label.
struct SharedLoad {
    file: SharedFile,
    is_packed: bool,
    slabs: Slabs,
    /// This lists each slab with the range of it that maps the file.
    mapped: Vec<(Arc<MmapRaw>, std::ops::Range<usize>)>,
    length: u64,
}

impl WeightMemory {
    /// Puts all blocks until [`finish`](Self::finish) in `file`.
    pub fn shared(file: SharedFile) -> Self {
        let (is_packed, slabs) = (file.is_finished(), Slabs::default());
        Self { loading: Some(SharedLoad { file, is_packed, slabs, mapped: Vec::new(), length: 0 }), ..Self::default() }
    }

    /// Makes the memory for a running engine's next weights, in the file of that name if there is a name. An engine that
    /// cannot reach its neighbours works alone.
    pub fn named(name: Option<&str>) -> Self {
        let warn =
            |error: &io::Error| tracing::warn!("this worker cannot share the weights, and packs its own: {error}");
        let file = name.and_then(|name| SharedFile::open(name).inspect_err(warn).ok());
        let memory = file.map_or_else(Self::default, Self::shared);
        Self { room: (!memory.is_packed()).then(HostRoom::default), ..memory }
    }

    /// Returns the name of the file that has the finished weights, if they are shared.
    pub fn name(&self) -> Option<&str> {
        self.loaded.as_ref().map(SharedFile::name)
    }

    /// Tells whether new blocks hold their weights already. They are then read-only.
    pub fn is_packed(&self) -> bool {
        self.loading.as_ref().is_some_and(|load| load.is_packed)
    }

    pub fn allocate(&mut self, bytes: usize, pool: &ThreadPool) -> Result<SlabBlock> {
        self.room.as_mut().map_or(Ok(()), |room| room.take(bytes))?;
        let Some(load) = &mut self.loading else { return self.own.allocate(bytes) };
        let block = load.slabs.allocate(bytes)?;
        if load.mapped.last().is_none_or(|(slab, _)| !Arc::ptr_eq(slab, block.slab())) {
            load.map_file(&block).map_err(failure)?;
        }
        // A huge page that starts before the block was made for the block before.
        let first = block.start() as usize + block.start().align_offset(HUGE_PAGE);
        let pages = (block.start() as usize + bytes).saturating_sub(first).div_ceil(HUGE_PAGE);
        // SAFETY: slabs map whole huge pages of the file.
        pool.run(pages, &|page| unsafe { make_huge((first + page * HUGE_PAGE) as *mut u8) });
        Ok(block)
    }

    /// Ends a shared load. The engine that packed the weights gives them `label`, and the others get it back.
    pub fn finish(&mut self, label: impl FnOnce() -> String) -> Result<String> {
        // Adapters start a slab of their own, so that they keep none of the model's alive.
        (self.own, self.room) = (Slabs::default(), None);
        let Some(SharedLoad { file, is_packed, mapped, length, .. }) = self.loading.take() else { return Ok(label()) };
        let shared = self.loaded.insert(file);
        if is_packed {
            let rest = shared.file().metadata().map_err(failure)?.len().saturating_sub(length);
            require!(rest < HUGE_PAGE as u64, "the shared weights are larger than this model's");
            let mut label = vec![0; rest as usize];
            shared.file().read_exact_at(&mut label, length).map_err(failure)?;
            return Ok(String::from_utf8_lossy(&label).into_owned());
        }
        for (slab, range) in mapped {
            // SAFETY: the range lies in the slab, and nothing writes to a packed matrix.
            unsafe { mprotect(slab.as_mut_ptr().add(range.start).cast(), range.len(), MprotectFlags::READ) }
                .map_err(|error| failure(error.into()))?;
        }
        let label = label();
        shared.file().write_all_at(label.as_bytes(), length).and_then(|()| shared.finish()).map_err(failure)?;
        Ok(label)
    }
}

impl SharedLoad {
    /// Maps the next part of the file over a new slab, from its first block on.
    fn map_file(&mut self, first: &SlabBlock) -> io::Result<()> {
        let (slab, file) = (first.slab(), self.file.file());
        let start = first.start() as usize - slab.as_ptr() as usize;
        let bytes = slab.len() - HUGE_PAGE;
        let end = self.length + bytes as u64;
        if !self.is_packed {
            file.set_len(end)?;
        } else if file.metadata()?.len() < end {
            return Err(io::Error::other("they are smaller than this model's"));
        }
        let access = if self.is_packed { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE };
        // SAFETY: the range lies in the slab, which nothing has used yet, and which unmaps it when it goes.
        unsafe { mmap(first.start().cast(), bytes, access, MapFlags::SHARED | MapFlags::FIXED, file, self.length)? };
        // Huge pages are only a hint here too.
        let _ = slab.advise(memmap2::Advice::HugePage);
        self.mapped.push((slab.clone(), start..start + bytes));
        self.length = end;
        Ok(())
    }
}

/// Most systems give shared memory no huge pages unless each is asked for, which Linux allows since 6.1.
///
/// # Safety
/// `page` must start a huge page's worth of a mapped file.
unsafe fn make_huge(page: *mut u8) {
    const MADV_COLLAPSE: libc::c_int = 25;
    // SAFETY: the caller promises the range, and neither call changes its contents. The read is needed because Linux
    // collapses no range that is all holes.
    unsafe {
        page.read_volatile();
        libc::madvise(page.cast(), HUGE_PAGE, MADV_COLLAPSE);
    }
}

fn failure(error: io::Error) -> Error {
    Error::Device(format!("cannot use the shared weights: {error}; --private-weights does without them"))
}
