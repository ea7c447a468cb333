//! The two ends of one UCX connection. Each has a worker of its own, because destroying the worker is the one fence
//! that holds on every medium.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use baton_ucx_sys as sys;

use super::{Context, Error, Medium, Window, bytes, check, printed};

const MESSAGE_ID: c_uint = 1;

pub type Header = [u8; 12];

type Handler<'a> = &'a mut dyn FnMut(&Header, &[u8]);

/// The receiving end. Once it is dropped, no write that was sent to it can land.
pub struct Worker {
    handle: sys::ucp_worker_h,
    descriptor: i32,
    /// Points to a [`Handler`] during [`Worker::progress`], and is null otherwise.
    handler: Rc<Cell<*mut c_void>>,
    context: Arc<Context>,
}

impl Worker {
    pub fn new(context: Arc<Context>) -> Result<Self, Error> {
        let ucx = context.ucx;
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE | sys::UCP_WORKER_PARAM_FIELD_FLAGS,
            thread_mode: sys::UCS_THREAD_MODE_SINGLE,
            flags: sys::UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: a live context and valid parameters.
        check(ucx, unsafe { (ucx.ucp_worker_create)(context.handle, &params, &mut handle) }, "create a worker")?;
        let mut worker = Self { handle, descriptor: -1, handler: Rc::default(), context };
        let handler = sys::ucp_am_handler_param_t {
            field_mask: sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: MESSAGE_ID,
            cb: Some(on_message),
            arg: worker.handler.as_ptr().cast(),
            ..Default::default()
        };
        // SAFETY: a live worker, which its handler cell outlives.
        unsafe {
            check(ucx, (ucx.ucp_worker_set_am_recv_handler)(handle, &handler), "set a message handler")?;
            check(ucx, (ucx.ucp_worker_get_efd)(handle, &mut worker.descriptor), "wait for events")?;
        }
        Ok(worker)
    }

    pub fn address(&self) -> Result<Vec<u8>, Error> {
        let ucx = self.context.ucx;
        let (mut address, mut length) = (ptr::null_mut(), 0);
        // SAFETY: the address is copied before its release.
        unsafe {
            check(ucx, (ucx.ucp_worker_get_address)(self.handle, &mut address, &mut length), "name a worker")?;
            let copy = bytes(address, length).to_vec();
            (ucx.ucp_worker_release_address)(self.handle, address);
            Ok(copy)
        }
    }

    /// Does the work that is due, hands over each message that has arrived, and says whether there was any work.
    pub fn progress(&mut self, mut on_message: impl FnMut(&Header, &[u8])) -> bool {
        let mut handler: Handler = &mut on_message;
        self.handler.set((&raw mut handler).cast());
        // SAFETY: a live worker, used by the thread that made it.
        let events = unsafe { (self.context.ucx.ucp_worker_progress)(self.handle) };
        self.handler.set(ptr::null_mut());
        events > 0
    }

    /// A descriptor that becomes readable when there is work, or `None` if UCX wants to be polled.
    pub fn arm(&mut self) -> Option<BorrowedFd<'_>> {
        // SAFETY: a live worker, which owns the descriptor.
        unsafe {
            let armed = (self.context.ucx.ucp_worker_arm)(self.handle) == sys::UCS_OK;
            armed.then(|| BorrowedFd::borrow_raw(self.descriptor))
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle afterwards.
        unsafe { (self.context.ucx.ucp_worker_destroy)(self.handle) };
    }
}

unsafe extern "C" fn on_message(
    cell: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: `cell` is the worker's handler cell, and UCX keeps the message valid for the call.
    unsafe {
        // A rendezvous would let the sender, or a later call, write the bytes. Our senders never ask for one.
        let eager = (*param).recv_attr & sys::UCP_AM_RECV_ATTR_FLAG_RNDV == 0;
        if let Some(handler) = (*cell.cast::<*mut Handler>()).as_mut()
            && let Ok(header) = bytes(header, header_length).try_into()
            && eager
        {
            handler(header, bytes(data, length));
        }
    }
    sys::UCS_OK
}

unsafe extern "C" fn on_failure(cell: *mut c_void, _endpoint: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: `cell` is the endpoint's status cell, which outlives its worker.
    unsafe { *cell.cast::<sys::ucs_status_t>() = status };
}

struct Operation {
    /// Null if it finished at once.
    request: *mut c_void,
    _header: Option<Rc<Header>>,
}

/// The sending end. Operations are numbered from 1 and retire in order. Once it is dropped, no source is read.
pub struct Endpoint {
    // Dropped first: UCX may use the fields below until the worker is gone.
    worker: Worker,
    handle: sys::ucp_ep_h,
    key: sys::ucp_rkey_h,
    base: u64,
    status: Rc<Cell<sys::ucs_status_t>>,
    operations: VecDeque<Operation>,
    retired: u64,
}

impl Endpoint {
    /// UCX does not check `address` or `window`: they must come from a trusted peer with the same version of UCX.
    pub fn connect(context: Arc<Context>, address: &[u8], window: Option<&Window>) -> Result<Self, Error> {
        let ucx = context.ucx;
        let status = Rc::new(Cell::new(sys::UCS_OK));
        let worker = Worker::new(context)?;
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
        let mut endpoint =
            Self { worker, handle, key: ptr::null_mut(), base: 0, status, operations: VecDeque::new(), retired: 0 };
        if let Some(window) = window {
            // SAFETY: a live endpoint and a trusted key.
            let status = unsafe { (ucx.ucp_ep_rkey_unpack)(handle, window.key.as_ptr().cast(), &mut endpoint.key) };
            check(ucx, status, "use the peer's memory key")?;
            endpoint.base = window.base;
        }
        Ok(endpoint)
    }

    /// UCX's name for the transport that this endpoint really uses, such as `rc_verbs`.
    pub fn transport(&self) -> Option<String> {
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
    pub unsafe fn message(&mut self, header: Header, payload: &[u8]) -> Result<(), Error> {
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

    /// Writes into the peer's arena. Only a later [`Endpoint::flush`] shows that the bytes arrived.
    ///
    /// # Safety
    /// `payload` must lie in this context's arena, and stay unchanged until the operation retires or the endpoint is
    /// dropped.
    pub unsafe fn put(&mut self, payload: &[u8], offset: u64) -> Result<(), Error> {
        let context = &self.worker.context;
        let Some(registration) = context.registration.as_ref().filter(|_| !self.key.is_null()) else {
            return Err(Error("puts need RDMA".into()));
        };
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMH,
            memh: registration.handle,
            ..Default::default()
        };
        let (put, target) = (context.ucx.ucp_put_nbx, self.base.wrapping_add(offset));
        // SAFETY: the caller keeps the payload, and the peer's card checks the target against the key.
        let request = unsafe { put(self.handle, payload.as_ptr().cast(), payload.len(), target, self.key, &params) };
        self.track(request, None)
    }

    /// An operation that retires when every earlier put is in the peer's memory.
    pub fn flush(&mut self) -> Result<(), Error> {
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
        while let Some(&Operation { request, .. }) = self.operations.front() {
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

    pub fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn track(&mut self, request: sys::ucs_status_ptr_t, header: Option<Rc<Header>>) -> Result<(), Error> {
        check(self.worker.context.ucx, sys::ucs_ptr_status(request), "send")?;
        self.operations.push_back(Operation { request, _header: header });
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        /// A forced close needs nothing from the peer, only a few turns to cancel what is queued.
        const TURNS: usize = 10_000;
        let ucx = self.worker.context.ucx;
        let force = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is closed once. Each request is freed once, and the key after the puts that name it.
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
            if !self.key.is_null() {
                (ucx.ucp_rkey_destroy)(self.key);
            }
        }
    }
}
