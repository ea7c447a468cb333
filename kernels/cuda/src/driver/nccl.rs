//! Gathers and trades among the ranks of a group through NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use baton_kernels::{Broadcast, Error, Result};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclDataType_t, ncclUniqueId};

use super::libraries::{self, LibraryKind};
use super::{CudaContext, CudaStream, DeviceAddress, DriverHandle};

type SendOrReceive = unsafe extern "C" fn(u64, usize, ncclDataType_t, c_int, *mut c_void, CUstream) -> c_int;

pub(super) struct Nccl {
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut *mut c_void, c_int, ncclUniqueId, c_int) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, *mut c_void, CUstream) -> c_int,
    send: SendOrReceive,
    receive: SendOrReceive,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    abort: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Nccl {
    fn bind(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those in nccl.h, and the library is never closed.
        unsafe {
            Ok(Self {
                error_string: *library.get(b"ncclGetErrorString")?,
                unique_id: *library.get(b"ncclGetUniqueId")?,
                init_rank: *library.get(b"ncclCommInitRank")?,
                all_gather: *library.get(b"ncclAllGather")?,
                send: *library.get(b"ncclSend")?,
                receive: *library.get(b"ncclRecv")?,
                group_start: *library.get(b"ncclGroupStart")?,
                group_end: *library.get(b"ncclGroupEnd")?,
                abort: *library.get(b"ncclCommAbort")?,
            })
        }
    }

    fn check(&self, status: c_int, what: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::Device(format!("NCCL cannot {what}: {reason}")))
    }
}

pub(super) fn library() -> Result<&'static Nccl> {
    static NCCL: OnceLock<Result<Nccl, libloading::Error>> = OnceLock::new();
    let library = &libraries::open(LibraryKind::Nccl)?.library;
    let damaged = |error: &libloading::Error| {
        Error::Unsupported(format!("NCCL is damaged ({}); install it again", libraries::cause(error)))
    };
    NCCL.get_or_init(|| Nccl::bind(library)).as_ref().map_err(damaged)
}

pub(crate) struct Communicator {
    nccl: &'static Nccl,
    context: Arc<CudaContext>,
    handle: DriverHandle<c_void>,
    pub rank: usize,
    pub ranks: usize,
}

impl Communicator {
    /// Blocks until every rank has joined. `broadcast` replaces its argument with rank 0's.
    pub fn join(context: &Arc<CudaContext>, rank: usize, ranks: usize, broadcast: Broadcast) -> Result<Self> {
        let nccl = library()?;
        context.bind()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        if rank == 0 {
            // SAFETY: the call writes one id.
            nccl.check(unsafe { (nccl.unique_id)(&mut id) }, "start a group")?;
        }
        broadcast(bytemuck::cast_slice_mut(&mut id.internal))?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle, for the device of the current context.
        let status = unsafe { (nccl.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        nccl.check(status, "join the group, in which each rank needs a GPU of its own")?;
        Ok(Self { nccl, context: context.clone(), handle: DriverHandle(handle), rank, ranks })
    }

    /// Gathers in place. `parts` holds `bytes_per_rank` for each rank, of which this rank's are filled in.
    pub fn all_gather(&self, parts: DeviceAddress, bytes_per_rank: usize, stream: &CudaStream) -> Result<()> {
        let (own, kind) = (parts + self.rank * bytes_per_rank, ncclDataType_t::ncclUint8);
        // SAFETY: only device memory is touched.
        let status =
            unsafe { (self.nccl.all_gather)(own.0, parts.0, bytes_per_rank, kind, self.handle.0, stream.bind()?) };
        self.nccl.check(status, "gather")
    }

    /// Both lists have a place and its bytes for each rank. This rank's own are left alone.
    pub fn all_to_all(
        &self,
        sent: &[(DeviceAddress, usize)],
        received: &[(DeviceAddress, usize)],
        stream: &CudaStream,
    ) -> Result<()> {
        let (nccl, stream) = (self.nccl, stream.bind()?);
        // SAFETY: the call takes nothing, and the group is ended below, even after an error.
        nccl.check(unsafe { (nccl.group_start)() }, "trade")?;
        let queued = (0..self.ranks).filter(|&peer| peer != self.rank).try_for_each(|peer| {
            let calls = [(nccl.send, sent[peer]), (nccl.receive, received[peer])];
            calls.into_iter().filter(|(_, (_, bytes))| *bytes > 0).try_for_each(|(call, (place, bytes))| {
                let kind = ncclDataType_t::ncclUint8;
                // SAFETY: only device memory is touched.
                nccl.check(unsafe { call(place.0, bytes, kind, peer as c_int, self.handle.0, stream) }, "trade")
            })
        });
        // SAFETY: this thread started the group.
        queued.and(nccl.check(unsafe { (nccl.group_end)() }, "trade"))
    }
}

impl Drop for Communicator {
    /// Aborts the communicator, because destroying it would wait for ranks that may be dead.
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: the communicator is freed once.
            unsafe { (self.nccl.abort)(self.handle.0) };
        }
    }
}
