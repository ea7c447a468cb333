//! Memory that is registered with the RDMA NICs, for puts to read and write.

use std::ptr;

use serde::{Deserialize, Serialize};

use super::sys::{self, Ucx};
use super::{Error, bytes, check};

/// What a peer needs to put into a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteWindow {
    pub base: u64,
    pub key: Vec<u8>,
}

/// The region that a put reads.
#[derive(Clone, Copy)]
pub enum PutSource {
    Pages,
    Staging,
}

pub(super) struct MemoryRegistration {
    ucx: &'static Ucx,
    context: sys::ucp_context_h,
    pub(super) handle: sys::ucp_mem_h,
    pub(super) base: u64,
    pub(super) memory_type: u32,
}

impl MemoryRegistration {
    /// `action` describes the registration in an error.
    ///
    /// # Safety
    /// The context and the memory must outlive the result.
    pub(super) unsafe fn new(
        ucx: &'static Ucx,
        context: sys::ucp_context_h,
        (base, length): (u64, usize),
        memory_type: u32,
        action: &str,
    ) -> Result<Self, Error> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: base as *mut _,
            length,
            memory_type,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the caller keeps the context and the memory.
        check(ucx, unsafe { (ucx.ucp_mem_map)(context, &params, &mut handle) }, action)?;
        Ok(Self { ucx, context, handle, base, memory_type })
    }

    pub(super) fn window(&self) -> Result<RemoteWindow, Error> {
        let (ucx, mut packed, mut length) = (self.ucx, ptr::null_mut(), 0);
        // SAFETY: a live registration, and the packed key is copied before its release.
        unsafe {
            check(ucx, (ucx.ucp_rkey_pack)(self.context, self.handle, &mut packed, &mut length), "pack a memory key")?;
            let key = bytes(packed, length).to_vec();
            (ucx.ucp_rkey_buffer_release)(packed);
            Ok(RemoteWindow { base: self.base, key })
        }
    }
}

impl Drop for MemoryRegistration {
    fn drop(&mut self) {
        // SAFETY: the context is alive, and nothing uses the handle afterwards.
        unsafe { (self.ucx.ucp_mem_unmap)(self.context, self.handle) };
    }
}
