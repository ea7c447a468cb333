//! Owns the memory of the page pool, and serves the threads that move pages in and out of it.
//!
//! Nothing here waits for a step, and no step waits for it: leases keep the two away from each other's pages.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_kernels::{Result, require};
use baton_kv::DeviceMemory;
use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;

use crate::checksum::{CHECKSUM_THREADS, checksum_tables};
use crate::device::CudaDevice;
use crate::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaStream, DeviceAddress, DeviceAllocation, LaunchShape, PinnedMemory,
};
use crate::kernels::parameters;

/// This many threads can copy at once. Others wait their turn.
const LANES: usize = 4;
/// One launch checks this many ranges at most.
const MOST_CHECKSUMS: usize = 4096;
const WORD: usize = size_of::<u64>();

/// A stretch of device memory, as its address and its length in bytes.
type Extent = (DeviceAddress, usize);

/// A stream with a pinned ring of two pieces. The host fills or empties one while the copy engine has the other.
struct CopyLane {
    stream: CudaStream,
    pieces: [(PinnedMemory, CudaEvent); 2],
    /// This holds the spans of one launch of the checksum kernel, and then its results.
    spans: DeviceAllocation,
}

impl CopyLane {
    fn new(context: &Arc<CudaContext>, piece_bytes: usize) -> Result<Self> {
        let piece = || Result::<_>::Ok((PinnedMemory::new(context, piece_bytes)?, CudaEvent::new(context)?));
        let spans = DeviceAllocation::new(context, 3 * MOST_CHECKSUMS * WORD, "checksums")?;
        Ok(Self { stream: CudaStream::new(context)?, pieces: [piece()?, piece()?], spans })
    }

    /// Cuts extents into loads that each fill a piece, but for the last.
    fn loads(&self, extents: &[Extent]) -> Vec<Vec<Extent>> {
        let (mut loads, mut free) = (Vec::<Vec<Extent>>::new(), 0);
        for &(mut address, mut bytes) in extents {
            while bytes > 0 {
                if free == 0 {
                    loads.push(Vec::new());
                    free = self.pieces[0].0.bytes();
                }
                let taken = bytes.min(free);
                loads.last_mut().expect("one was added").push((address, taken));
                (address, bytes, free) = (address + taken, bytes - taken, free - taken);
            }
        }
        loads
    }

    fn upload(&mut self, mut from: &[u8], extents: &[Extent]) -> Result<()> {
        for (number, load) in self.loads(extents).into_iter().enumerate() {
            let ((piece, emptied), mut offset) = (&mut self.pieces[number % 2], 0);
            if number >= 2 {
                emptied.synchronize()?;
            }
            for (address, bytes) in load {
                piece.upload(offset, &from[offset..offset + bytes], address, &self.stream)?;
                offset += bytes;
            }
            self.stream.record(emptied)?;
            from = &from[offset..];
        }
        self.stream.synchronize()
    }

    fn download(&mut self, extents: &[Extent], to: &mut [u8]) -> Result<()> {
        let (loads, mut parts) = (self.loads(extents), to.chunks_mut(self.pieces[0].0.bytes()));
        for number in 0..=loads.len() {
            if let Some(load) = loads.get(number) {
                let ((piece, filled), mut offset) = (&mut self.pieces[number % 2], 0);
                for &(address, bytes) in load {
                    piece.download(address, offset..offset + bytes, &self.stream)?;
                    offset += bytes;
                }
                self.stream.record(filled)?;
            }
            if let Some(before) = number.checked_sub(1)
                && let Some(part) = parts.next()
            {
                let (piece, filled) = &self.pieces[before % 2];
                filled.synchronize()?;
                part.copy_from_slice(piece.get(0..part.len()));
            }
        }
        Ok(())
    }
}

pub(crate) struct PoolMemory {
    context: Arc<CudaContext>,
    /// This is `None` while the pages are released.
    memory: Mutex<Option<DeviceAllocation>>,
    /// The pages take this much of `memory`. The null page follows them.
    bytes: usize,
    page_bytes: usize,
    pci_address: [usize; 3],
    needs_rdma_flush: bool,
    checksum: CudaFunction,
    checksum_tables: DeviceAllocation,
    lanes: Vec<Mutex<CopyLane>>,
    next_lane: AtomicUsize,
}

impl PoolMemory {
    /// The lanes pin twice `staging_bytes` of host memory in all.
    pub fn new(device: &mut CudaDevice, pages: usize, page_bytes: usize, staging_bytes: usize) -> Result<Self> {
        let (context, tables) = (device.queue.context.clone(), checksum_tables());
        let lane = |_| CopyLane::new(&context, staging_bytes / LANES).map(Mutex::new);
        let pool = Self {
            memory: Mutex::new(Some(allocate_pages(&context, pages.saturating_mul(page_bytes), page_bytes)?)),
            bytes: pages * page_bytes,
            page_bytes,
            pci_address: device.hardware.pci_address,
            needs_rdma_flush: device.hardware.needs_rdma_flush,
            checksum: device.kernels.checksum.clone(),
            checksum_tables: DeviceAllocation::new(&context, size_of_val(&tables[..]), "checksums")?,
            lanes: (0..LANES).map(lane).collect::<Result<_>>()?,
            next_lane: AtomicUsize::new(0),
            context,
        };
        let tables = cast_slice(&tables);
        pool.lanes[0].lock().upload(tables, &[(pool.checksum_tables.address(), tables.len())])?;
        Ok(pool)
    }

    pub fn address(&self) -> DeviceAddress {
        self.memory.lock().as_ref().map(DeviceAllocation::address).unwrap_or_default()
    }

    fn with_lane<T>(&self, work: impl FnOnce(&mut CopyLane) -> Result<T>) -> io::Result<T> {
        let wait = || self.lanes[self.next_lane.fetch_add(1, Ordering::Relaxed) % LANES].lock();
        let mut lane = self.lanes.iter().find_map(Mutex::try_lock).unwrap_or_else(wait);
        // After an error the pages and the ring may be reused, so nothing may stay queued.
        work(&mut lane).inspect_err(|_| drop(lane.stream.synchronize())).map_err(io::Error::other)
    }

    fn extent(&self, range: &Range<usize>) -> Result<Extent> {
        require!(range.start <= range.end && range.end <= self.bytes, "{range:?} is outside the KV pool");
        Ok((self.address() + range.start, range.len()))
    }

    /// Checks that the ranges hold `total` bytes, and joins those that touch, since each takes a call to the driver.
    fn joined(&self, ranges: &[Range<usize>], total: usize) -> Result<Vec<Extent>> {
        let mut extents: Vec<Extent> = Vec::new();
        for range in ranges {
            match (extents.last_mut(), self.extent(range)?) {
                (Some(last), (address, bytes)) if last.0 + last.1 == address => last.1 += bytes,
                (_, extent) => extents.push(extent),
            }
        }
        let sum: usize = extents.iter().map(|extent| extent.1).sum();
        require!(sum == total, "{total} bytes do not match ranges of {sum}");
        Ok(extents)
    }

    fn check(&self, lane: &mut CopyLane, ranges: &[Range<usize>], checksums: &mut [u64]) -> Result<()> {
        let span = |range: &Range<usize>| {
            require!((range.start | range.end).is_multiple_of(WORD), "{range:?} is not made of whole words");
            self.extent(range).map(|(address, bytes)| [address.0, (bytes / WORD) as u64])
        };
        let spans = ranges.iter().map(span).collect::<Result<Vec<_>>>()?;
        let (listed, bytes) = (lane.spans.address(), size_of_val(&spans[..]));
        lane.upload(cast_slice(&spans), &[(listed, bytes)])?;
        let parameters = parameters![listed, self.checksum_tables.address(), listed + bytes];
        self.checksum.launch(&lane.stream, LaunchShape::fixed([spans.len(), 1], CHECKSUM_THREADS), &parameters)?;
        lane.download(&[(listed + bytes, size_of_val(checksums))], cast_slice_mut(checksums))
    }
}

fn allocate_pages(context: &Arc<CudaContext>, bytes: usize, page_bytes: usize) -> Result<DeviceAllocation> {
    DeviceAllocation::new(context, bytes.saturating_add(page_bytes), "the KV pool")
}

#[allow(unsafe_code)]
// SAFETY: `base` and `bytes` lie within `memory`, which lives as long as the pool unless it is released.
unsafe impl DeviceMemory for PoolMemory {
    fn base(&self) -> u64 {
        self.address().0
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn pci_address(&self) -> io::Result<[usize; 3]> {
        Ok(self.pci_address)
    }

    fn select(&self) -> io::Result<()> {
        self.context.bind().map_err(io::Error::other)
    }

    unsafe fn download(&self, ranges: &[Range<usize>], to: &mut [u8]) -> io::Result<()> {
        self.with_lane(|lane| lane.download(&self.joined(ranges, to.len())?, to))
    }

    unsafe fn upload(&self, from: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        self.with_lane(|lane| lane.upload(from, &self.joined(ranges, from.len())?))
    }

    unsafe fn checksums(&self, ranges: &[Range<usize>]) -> io::Result<Vec<u64>> {
        let mut checksums = vec![0; ranges.len()];
        for (ranges, checksums) in ranges.chunks(MOST_CHECKSUMS).zip(checksums.chunks_mut(MOST_CHECKSUMS)) {
            self.with_lane(|lane| self.check(lane, ranges, checksums))?;
        }
        Ok(checksums)
    }

    fn flush_remote_writes(&self) -> io::Result<()> {
        if self.needs_rdma_flush { self.context.flush_rdma_writes().map_err(io::Error::other) } else { Ok(()) }
    }

    unsafe fn release(&self) {
        *self.memory.lock() = None;
    }

    fn resume(&self) -> io::Result<()> {
        let mut memory = self.memory.lock();
        if memory.is_none() {
            *memory = Some(allocate_pages(&self.context, self.bytes, self.page_bytes).map_err(io::Error::other)?);
        }
        Ok(())
    }
}
