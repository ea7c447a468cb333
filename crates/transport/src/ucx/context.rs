//! A UCX context, confined to one medium so that UCX can never choose a path that we cannot fence.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;

use baton_kv::{DeviceMemory, KvMemory};

use super::nics::nic_of;
use super::region::MemoryRegistration;
use super::sys::{self, Ucx};
use super::{Error, RemoteWindow, check, library, printed};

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

/// A transport's pages, as the NICs reach them.
pub(super) struct RegisteredPages {
    /// This is dropped before the memory that it names.
    pub(super) registration: MemoryRegistration,
    window: RemoteWindow,
    memory: Arc<KvMemory>,
}

pub struct UcxContext {
    pub(super) ucx: &'static Ucx,
    pub(super) handle: sys::ucp_context_h,
    pub(super) pages: Option<RegisteredPages>,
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
        Ok(Self { ucx, handle, pages: None })
    }

    /// Checks that all of `nics` reach a GPU's memory. UCX would also register memory that no NIC reaches, and then
    /// emulate puts: slowly, and past our fences.
    pub(super) fn check_reach(&self, device: &dyn DeviceMemory, nics: &[&str]) -> Result<(), Error> {
        device.select()?;
        // SAFETY: a live context and an open stream. UCX allocates the memory that it describes, and frees it.
        let trial =
            printed(|stream| unsafe { (self.ucx.ucp_mem_print_info)(c"64k,cuda".as_ptr(), self.handle, stream) });
        match nics.iter().find(|nic| !is_registered_on(nic, &trial)) {
            Some(nic) => Err(Error(format!("{nic} cannot reach GPU memory without nvidia-peermem or dma-buf"))),
            None => Ok(()),
        }
    }

    /// Registers the pages, which pins all of them. `action` describes that in an error.
    pub(super) fn register_pages(&mut self, memory: &Arc<KvMemory>, action: &str) -> Result<(), Error> {
        let kind = if memory.device().is_some() { sys::UCS_MEMORY_TYPE_CUDA } else { sys::UCS_MEMORY_TYPE_HOST };
        // SAFETY: the context keeps the memory, and drops the registration before itself. Transfers hold guards on the
        // pages that they put and that they offer. The key covers all pages, so a peer is trusted to write only the
        // slots that it was granted.
        let registration = unsafe {
            MemoryRegistration::new(self.ucx, self.handle, (memory.base() as u64, memory.bytes()), kind, action)?
        };
        self.pages = Some(RegisteredPages { window: registration.window()?, registration, memory: memory.clone() });
        Ok(())
    }

    /// What a peer needs to put into the pages, if they are registered.
    pub(crate) fn window(&self) -> Option<&RemoteWindow> {
        self.pages.as_ref().map(|pages| &pages.window)
    }

    /// The GPU whose pages are registered, if any are.
    pub(super) fn device(&self) -> Option<&Arc<dyn DeviceMemory>> {
        self.pages.as_ref()?.memory.device()
    }

    pub(super) fn describe(&self) -> String {
        // SAFETY: a live context and an open stream.
        printed(|stream| unsafe { (self.ucx.ucp_context_print_info)(self.handle, stream) })
    }
}

impl Drop for UcxContext {
    fn drop(&mut self) {
        self.pages = None;
        // SAFETY: workers hold the context, so none is left.
        unsafe { (self.ucx.ucp_cleanup)(self.handle) };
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
