//! A UCX context, confined to one medium so that UCX can never choose a path that we cannot fence.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;

use baton_kv::{Arena, DevicePool};

use super::nics::nic_of;
use super::sys::{self, Ucx};
use super::{Error, PageMemory, RemoteWindow, bytes, check, library, printed};

/// The variable `UCX_{name}`, set for one context.
pub(super) struct UcxSetting {
    pub(super) name: &'static str,
    /// With `None`, the environment decides.
    pub(super) value: Option<String>,
}

impl UcxSetting {
    pub(super) fn fixed(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: Some(value.to_string()) }
    }

    /// A value that the user's own variable overrides.
    pub(super) fn tuned(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: std::env::var_os(format!("UCX_{name}")).is_none().then(|| value.to_string()) }
    }

    /// The names under which to set it. UCX 1.13 wants tcp's settings without their prefix, and later versions want the
    /// prefix.
    fn spellings(&self) -> impl Iterator<Item = (CString, CString)> {
        let short = self.name.strip_prefix("TCP_");
        let names = short.into_iter().chain([self.name]);
        names.filter_map(|name| Some((CString::new(name).ok()?, CString::new(self.value.clone()?).ok()?)))
    }
}

pub(super) struct MemoryRegistration {
    pub(super) handle: sys::ucp_mem_h,
    pub(super) window: RemoteWindow,
}

pub struct UcxContext {
    pub(super) ucx: &'static Ucx,
    pub(super) handle: sys::ucp_context_h,
    /// There is one for each [`MemoryRegion`](super::MemoryRegion) that is registered, in that order.
    pub(super) registrations: Vec<MemoryRegistration>,
    /// The registered memory, which must outlive its registrations.
    memory: Option<PageMemory>,
}

// SAFETY: the context is made with `mt_workers_shared`, under which UCX locks it.
unsafe impl Send for UcxContext {}
// SAFETY: UCX's lock also makes it safe to share.
unsafe impl Sync for UcxContext {}

impl UcxContext {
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

    /// Registers the arena, which pins all of it. `action` describes that in an error.
    pub(super) fn register_arena(&mut self, arena: &Arc<Arena>, action: &str) -> Result<(), Error> {
        self.memory = Some(arena.clone().into());
        // SAFETY: transfers hold guards on the pages that they put and that they offer. The key covers the whole arena,
        // so a peer is trusted to write only the slots that it was granted.
        let base = unsafe { arena.base() };
        self.register(base as u64, arena.bytes(), sys::UCS_MEMORY_TYPE_HOST, action)
    }

    /// Registers the GPU's pool, if all of `nics` reach it. UCX would also accept memory that no NIC reaches, and then
    /// emulate puts: slowly, and past our fences.
    pub(super) fn register_device(&mut self, device: &Arc<dyn DevicePool>, nics: &[&str]) -> Result<(), Error> {
        device.select()?;
        // SAFETY: a live context and an open stream. UCX allocates the memory that it describes, and frees it.
        let trial =
            printed(|stream| unsafe { (self.ucx.ucp_mem_print_info)(c"64k,cuda".as_ptr(), self.handle, stream) });
        if let Some(nic) = nics.iter().find(|nic| !is_registered_on(nic, &trial)) {
            return Err(Error(format!("{nic} cannot reach GPU memory without nvidia-peermem or dma-buf")));
        }
        self.register(device.base(), device.bytes(), sys::UCS_MEMORY_TYPE_CUDA, "register the GPU's KV pool")?;
        if let Some(memory) = &mut self.memory {
            memory.device = Some(device.clone());
        }
        Ok(())
    }

    /// What a peer needs to put into each registered region. There are none unless the context is for puts.
    pub(crate) fn windows(&self) -> Vec<RemoteWindow> {
        self.registrations.iter().map(|registration| registration.window.clone()).collect()
    }

    /// The GPU's pool, if it is registered.
    pub(crate) fn device(&self) -> Option<&Arc<dyn DevicePool>> {
        self.memory.as_ref()?.device.as_ref()
    }

    /// The caller must keep the memory in `self.memory`.
    fn register(&mut self, base: u64, length: usize, memory_type: u32, action: &str) -> Result<(), Error> {
        let ucx = self.ucx;
        let params = sys::ucp_mem_map_params_t {
            field_mask: sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: base as *mut _,
            length,
            memory_type,
            ..Default::default()
        };
        let (mut handle, mut packed, mut key_length) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the memory outlives its registration, and the packed key is copied before its release.
        let key = unsafe {
            check(ucx, (ucx.ucp_mem_map)(self.handle, &params, &mut handle), action)?;
            check(ucx, (ucx.ucp_rkey_pack)(self.handle, handle, &mut packed, &mut key_length), "pack a memory key")
                .inspect_err(|_| _ = (ucx.ucp_mem_unmap)(self.handle, handle))?;
            let key = bytes(packed, key_length).to_vec();
            (ucx.ucp_rkey_buffer_release)(packed);
            key
        };
        self.registrations.push(MemoryRegistration { handle, window: RemoteWindow { base, key } });
        Ok(())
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

/// Reads a line such as `#  registered on: mlx5_0 cuda_cpy`, which names NICs without their ports.
fn is_registered_on(nic: &str, description: &str) -> bool {
    let domains = description.lines().find_map(|line| Some(line.split_once("registered on:")?.1));
    domains.is_some_and(|domains| domains.split_whitespace().any(|domain| domain == nic_of(nic)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nics_that_ucx_lists_reach_the_memory() {
        let description = "#  allocated 64K at address 0x7f00 with mlx5_2\n#  registered on: mlx5_10 cuda_cpy \n#\n";
        assert!(is_registered_on("mlx5_10:1", description));
        assert!(!is_registered_on("mlx5_1:1", description) && !is_registered_on("mlx5_2:1", description));
        assert!(!is_registered_on("mlx5_10:1", ""));
    }
}
