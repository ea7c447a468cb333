//! The sending end of a UCX connection.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use super::region::MemoryRegistration;
use super::sys;
use super::worker::MESSAGE_ID;
use super::{Error, Medium, MessageHeader, PutSource, RemoteWindow, UcxContext, UcxWorker, check, printed};

unsafe extern "C" fn on_failure(cell: *mut c_void, _endpoint: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: `cell` is the endpoint's status cell, which outlives its worker.
    unsafe { *cell.cast::<sys::ucs_status_t>() = status };
}

struct UcxOperation {
    /// This is null if the operation finished at once.
    request: *mut c_void,
    _header: Option<Rc<MessageHeader>>,
}

/// Operations are numbered from 1 and retire in order. Once it is dropped, no source is read.
pub struct UcxEndpoint {
    // This is dropped first, since UCX may use the fields below until the worker is gone.
    worker: UcxWorker,
    handle: sys::ucp_ep_h,
    /// The key and the base address of each of the peer's regions.
    windows: Vec<(sys::ucp_rkey_h, u64)>,
    /// The sender's own buffers, with the context that must outlive their registration.
    staging: Option<(MemoryRegistration, Arc<UcxContext>)>,
    status: Rc<Cell<sys::ucs_status_t>>,
    operations: VecDeque<UcxOperation>,
    retired: u64,
}

// SAFETY: everything here belongs to the worker, which may move, and no `Rc` is ever cloned.
unsafe impl Send for UcxEndpoint {}

impl UcxEndpoint {
    /// # Safety
    /// UCX reads `address` and the windows' keys without a bound. They must be what a peer's [`UcxWorker`] and
    /// [`UcxContext`] gave, under this version of UCX.
    pub unsafe fn connect(context: Arc<UcxContext>, address: &[u8], windows: &[RemoteWindow]) -> Result<Self, Error> {
        let ucx = context.ucx;
        let status = Rc::new(Cell::new(sys::UCS_OK));
        let worker = UcxWorker::new(context)?;
        let params = sys::ucp_ep_params_t {
            field_mask: sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t { cb: Some(on_failure), arg: status.as_ptr().cast() },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: a live worker and a trusted address.
        check(ucx, unsafe { (ucx.ucp_ep_create)(worker.handle, &params, &mut handle) }, "reach the peer")?;
        let mut endpoint = Self {
            worker,
            handle,
            windows: Vec::new(),
            staging: None,
            status,
            operations: VecDeque::new(),
            retired: 0,
        };
        for window in windows {
            let mut key = ptr::null_mut();
            // SAFETY: a live endpoint and a trusted key.
            let status = unsafe { (ucx.ucp_ep_rkey_unpack)(handle, window.key.as_ptr().cast(), &mut key) };
            check(ucx, status, "use the peer's memory key")?;
            endpoint.windows.push((key, window.base));
        }
        Ok(endpoint)
    }

    /// UCX's name for the transport that this endpoint really uses, such as `rc_verbs`.
    pub(crate) fn transport(&self) -> Option<String> {
        // SAFETY: a live endpoint and an open stream.
        let text = printed(|stream| unsafe { (self.worker.context.ucx.ucp_ep_print_info)(self.handle, stream) });
        // A lane reads `#  lane[0]:  0:rc_verbs/rxe0:1.0 md[0] ...`.
        let lanes = text.lines().filter(|line| line.contains("lane["));
        let mut names = lanes.filter_map(|line| line.split_once('/')?.0.rsplit(':').next());
        names.find(|name| Medium::of(name).is_some()).map(str::to_owned)
    }

    /// Sends an active message, which the receiver places itself.
    ///
    /// # Safety
    /// `payload` must stay valid and unchanged until the operation retires or the endpoint is dropped.
    pub unsafe fn message(&mut self, header: MessageHeader, payload: &[u8]) -> Result<(), Error> {
        let header = Rc::new(header);
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (send, data) = (self.worker.context.ucx.ucp_am_send_nbx, payload.as_ptr().cast());
        // SAFETY: the operation keeps the header, and the caller the payload.
        let request = unsafe {
            send(self.handle, MESSAGE_ID, header.as_ptr().cast(), header.len(), data, payload.len(), &params)
        };
        self.track(request, Some(header))
    }

    /// Registers the buffers that puts from [`PutSource::Staging`] read, unless that has been done.
    ///
    /// # Safety
    /// They must outlive the endpoint, and be the same in every call.
    pub(crate) unsafe fn register_staging(&mut self, buffers: &[u8]) -> Result<(), Error> {
        if self.staging.is_none() {
            let (context, region) = (self.worker.context.clone(), (buffers.as_ptr() as u64, buffers.len()));
            let (kind, action) = (sys::UCS_MEMORY_TYPE_HOST, "pin a link's buffers");
            // SAFETY: the caller keeps the buffers, and the context is kept with the registration.
            let registration = unsafe { MemoryRegistration::new(context.ucx, context.handle, region, kind, action)? };
            self.staging = Some((registration, context));
        }
        Ok(())
    }

    /// Writes some bytes of one of our regions at an offset in one of the peer's windows. Only a later
    /// [`UcxEndpoint::flush`] shows that they arrived.
    ///
    /// # Safety
    /// The bytes must lie within their region, and stay unchanged until the operation retires or the endpoint is
    /// dropped.
    pub(crate) unsafe fn put(
        &mut self,
        (source, bytes): (PutSource, Range<usize>),
        (window, offset): (u8, u64),
    ) -> Result<(), Error> {
        let context = &self.worker.context;
        let source = match source {
            PutSource::Pages => context.pages.as_ref().map(|pages| &pages.registration),
            PutSource::Staging => self.staging.as_ref().map(|(registration, _)| registration),
        };
        let (Some(source), Some(&(key, base))) = (source, self.windows.get(usize::from(window))) else {
            return Err(Error("a put names memory that is not registered".into()));
        };
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMH | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memh: source.handle,
            memory_type: source.memory_type,
            ..Default::default()
        };
        let (payload, target) = ((source.base + bytes.start as u64) as *const c_void, base.wrapping_add(offset));
        // SAFETY: the caller keeps the payload, and the peer's NIC checks the target against the key.
        let request = unsafe { (context.ucx.ucp_put_nbx)(self.handle, payload, bytes.len(), target, key, &params) };
        self.track(request, None)
    }

    /// Adds an operation that retires when the peer has acknowledged every earlier put. A NIC may acknowledge a moment
    /// before its host can see the bytes, which the receiver's checksums then catch.
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        // SAFETY: a live endpoint.
        let request = unsafe { (self.worker.context.ucx.ucp_ep_flush_nbx)(self.handle, &Default::default()) };
        self.track(request, None)
    }

    /// The number of the latest operation.
    pub fn issued(&self) -> u64 {
        self.retired + self.operations.len() as u64
    }

    pub fn retired(&self) -> u64 {
        self.retired
    }

    /// Does the work that is due, and says whether there was any.
    pub fn progress(&mut self) -> Result<bool, Error> {
        let ucx = self.worker.context.ucx;
        let mut busy = self.worker.progress(|_, _| {});
        check(ucx, self.status.get(), "keep the connection")?;
        while let Some(&UcxOperation { request, .. }) = self.operations.front() {
            if !request.is_null() {
                // SAFETY: a request of ours, which is freed once, as it leaves the queue.
                unsafe {
                    match (ucx.ucp_request_check_status)(request) {
                        sys::UCS_INPROGRESS => break,
                        status => check(ucx, status, "send")?,
                    }
                    (ucx.ucp_request_free)(request);
                }
            }
            self.operations.pop_front();
            self.retired += 1;
            busy = true;
        }
        Ok(busy)
    }

    pub(crate) fn context(&self) -> &UcxContext {
        &self.worker.context
    }

    /// The worker, only to sleep on. Replacing it would free the handle that this endpoint uses.
    pub(crate) fn worker(&mut self) -> &mut UcxWorker {
        &mut self.worker
    }

    fn track(&mut self, request: sys::ucs_status_ptr_t, header: Option<Rc<MessageHeader>>) -> Result<(), Error> {
        check(self.worker.context.ucx, sys::ucs_ptr_status(request), "send")?;
        self.operations.push_back(UcxOperation { request, _header: header });
        Ok(())
    }
}

impl Drop for UcxEndpoint {
    fn drop(&mut self) {
        /// A forced close needs nothing from the peer, only a few turns to cancel what is queued.
        const TURNS: usize = 10_000;
        let ucx = self.worker.context.ucx;
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is closed once. Each request is freed once, and the keys after the puts that name them.
        unsafe {
            let close = (ucx.ucp_ep_close_nbx)(self.handle, &force);
            let requests = self.operations.iter().map(|operation| operation.request).chain([close]);
            let mut turns = 0..TURNS;
            for request in requests.filter(|&request| sys::ucs_ptr_status(request) == sys::UCS_INPROGRESS) {
                while (ucx.ucp_request_check_status)(request) == sys::UCS_INPROGRESS && turns.next().is_some() {
                    self.worker.progress(|_, _| {});
                }
                (ucx.ucp_request_free)(request);
            }
            for &(key, _) in &self.windows {
                (ucx.ucp_rkey_destroy)(key);
            }
        }
    }
}
