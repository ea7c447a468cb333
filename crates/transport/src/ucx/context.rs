//! A UCX context, confined to one medium so that UCX can never choose a path that we cannot fence.

use std::ffi::CStr;
use std::ptr;

use baton_ucx_sys::{self as sys, Ucx};

use super::region::MemoryRegistration;
use super::settings::{self, UcxSetting};
use super::{Error, Inventory, Medium, PageMemory, check, library, printed};
use crate::TransportConfig;

pub struct UcxContext {
    pub(super) ucx: &'static Ucx,
    pub(super) handle: sys::ucp_context_h,
    /// By [`MemoryRegion`](super::MemoryRegion).
    pub(super) registrations: Vec<MemoryRegistration>,
    /// What is registered.
    pub(super) memory: Option<PageMemory>,
}

// SAFETY: the context is made with `mt_workers_shared`, under which UCX locks it.
unsafe impl Send for UcxContext {}
// SAFETY: as above.
unsafe impl Sync for UcxContext {}

impl UcxContext {
    pub fn for_messages(medium: Medium, inventory: &Inventory, config: &TransportConfig) -> Result<Self, Error> {
        let settings = match medium {
            Medium::SharedMemory => settings::shared_memory(inventory)?,
            Medium::Socket => settings::socket(inventory, config)?,
            Medium::Verbs => settings::verbs_for_messages(inventory, config)?,
        };
        Self::with_settings(sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP, &settings)
    }

    pub(super) fn with_settings(features: u64, settings: &[UcxSetting]) -> Result<Self, Error> {
        let ucx = library()?;
        let params = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut common = vec![
            // The control connection watches the peer.
            UcxSetting::fixed("KEEPALIVE_INTERVAL", "inf"),
        ];
        if features & sys::UCP_FEATURE_RMA == 0 {
            // The registration cache patches `mmap` for the whole process, and only RDMA gains from it.
            common.push(UcxSetting::fixed("RCACHE_ENABLE", "n"));
        }
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration is used between its reading and its release, and the strings outlive their calls.
        unsafe {
            check(ucx, (ucx.ucp_config_read)(ptr::null(), ptr::null(), &mut config), "read its settings")?;
            let modify = |name: &CStr, value: &CStr| (ucx.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            // The cache takes a GPU's memory for the host's unless CUDA's run-time library reported the allocation, and
            // Baton does not use that library. The first context decides for the process.
            modify(c"MEMTYPE_CACHE", c"n");
            let applied = common.iter().chain(settings).try_for_each(|setting| {
                let best = setting.spellings().map(|(name, value)| modify(&name, &value)).max();
                check(ucx, best.unwrap_or(sys::UCS_OK), &format!("set UCX_{}", setting.name))
            });
            let (major, minor) = sys::API_VERSION;
            let started = applied
                .and_then(|()| check(ucx, (ucx.ucp_init_version)(major, minor, &params, config, &mut handle), "start"));
            (ucx.ucp_config_release)(config);
            started?;
        }
        Ok(Self { ucx, handle, registrations: Vec::new(), memory: None })
    }

    pub(super) fn describe(&self) -> String {
        // SAFETY: a live context and an open stream.
        printed(|stream| unsafe { (self.ucx.ucp_context_print_info)(self.handle, stream) })
    }
}

impl Drop for UcxContext {
    fn drop(&mut self) {
        // SAFETY: workers hold the context, so none is left.
        unsafe {
            for registration in &self.registrations {
                (self.ucx.ucp_mem_unmap)(self.handle, registration.handle);
            }
            (self.ucx.ucp_cleanup)(self.handle);
        }
    }
}
