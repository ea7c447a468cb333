//! A UCX worker. Each end of a connection has its own, because destroying the worker is the one fence that holds on
//! every medium.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use super::sys;
use super::{Error, UcxContext, bytes, check};

pub(super) const MESSAGE_ID: c_uint = 1;

pub type MessageHeader = [u8; 12];

type MessageHandler<'a> = &'a mut dyn FnMut(&MessageHeader, &[u8]);

/// The receiving end. Once it is dropped, no write that was sent to it can land.
pub struct UcxWorker {
    pub(super) handle: sys::ucp_worker_h,
    descriptor: i32,
    readiness: Readiness,
    /// This points to a [`MessageHandler`] during [`UcxWorker::progress`], and is null otherwise.
    handler: Rc<Cell<*mut c_void>>,
    pub(super) context: Arc<UcxContext>,
}

/// Verbs signal only what completes after the arming. So work that came just before it is found only by looking again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Readiness {
    Unarmed,
    Armed,
    /// It was armed, and then had no work.
    Quiet,
}

/// What to sleep on until a worker has work.
pub struct Wakeup<'a> {
    pub descriptor: Option<BorrowedFd<'a>>,
    /// If this is not set, some work may wake no descriptor, so the sleep must be short.
    pub is_certain: bool,
}

// SAFETY: a serialized worker may be used by any one thread at a time, and the `Rc` is never cloned.
unsafe impl Send for UcxWorker {}

impl UcxWorker {
    pub fn new(context: Arc<UcxContext>) -> Result<Self, Error> {
        let ucx = context.ucx;
        if let Some(device) = context.device() {
            device.select()?;
        }
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE | sys::UCP_WORKER_PARAM_FIELD_FLAGS,
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            flags: sys::UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: a live context and valid parameters.
        check(ucx, unsafe { (ucx.ucp_worker_create)(context.handle, &params, &mut handle) }, "create a worker")?;
        let mut worker =
            Self { handle, descriptor: -1, readiness: Readiness::Unarmed, handler: Rc::default(), context };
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
    pub fn progress(&mut self, mut on_message: impl FnMut(&MessageHeader, &[u8])) -> bool {
        let mut handler: MessageHandler = &mut on_message;
        self.handler.set((&raw mut handler).cast());
        // SAFETY: a live worker, used by one thread at a time.
        let events = unsafe { (self.context.ucx.ucp_worker_progress)(self.handle) };
        self.handler.set(ptr::null_mut());
        let is_quiet = events == 0 && self.readiness != Readiness::Unarmed;
        self.readiness = if is_quiet { Readiness::Quiet } else { Readiness::Unarmed };
        events > 0
    }

    /// Asks UCX to make the worker's descriptor readable when there is work. There is none if UCX wants to be polled.
    pub(crate) fn arm(&mut self) -> Wakeup<'_> {
        // SAFETY: a live worker, which owns the descriptor.
        let descriptor = unsafe {
            let armed = (self.context.ucx.ucp_worker_arm)(self.handle) == sys::UCS_OK;
            armed.then(|| BorrowedFd::borrow_raw(self.descriptor))
        };
        let is_certain = descriptor.is_some() && self.readiness == Readiness::Quiet;
        self.readiness = if descriptor.is_some() { Readiness::Armed } else { Readiness::Unarmed };
        Wakeup { descriptor, is_certain }
    }
}

impl Drop for UcxWorker {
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
        if let Some(handler) = (*cell.cast::<*mut MessageHandler>()).as_mut()
            && let Ok(header) = bytes(header, header_length).try_into()
            && eager
        {
            handler(header, bytes(data, length));
        }
    }
    sys::UCS_OK
}
