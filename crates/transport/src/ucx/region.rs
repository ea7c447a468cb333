//! Memory that is registered with the RDMA cards, so that puts can read and write it.

use std::ptr;
use std::sync::Arc;

use baton_kv::{Arena, DevicePool};
use baton_ucx_sys as sys;
use serde::{Deserialize, Serialize};

use super::nics::{nearest, nic_of};
use super::settings::{self, CUDA_TRANSPORT};
use super::{Error, Inventory, UcxContext, bytes, check, locked_memory_limit, printed};
use crate::TransportConfig;

/// The first version that can be asked which cards reach CUDA memory.
const OLDEST_FOR_CUDA: [u32; 3] = [1, 14, 0];

/// In the order of their registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryRegion {
    #[default]
    Arena,
    Device,
}

/// What a peer needs to put into a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteWindow {
    pub base: u64,
    pub key: Vec<u8>,
}

pub(super) struct MemoryRegistration {
    pub(super) handle: sys::ucp_mem_h,
    pub(super) window: RemoteWindow,
}

/// Where a transport's pages are.
#[derive(Clone)]
pub struct PageMemory {
    pub arena: Arc<Arena>,
    pub device: Option<Arc<dyn DevicePool>>,
}

impl From<Arc<Arena>> for PageMemory {
    fn from(arena: Arc<Arena>) -> Self {
        Self { arena, device: None }
    }
}

impl UcxContext {
    /// A context on verbs. It registers the arena, and so pins all of it, and the GPU's pool if the cards reach that.
    pub fn for_puts(inventory: &Inventory, config: &TransportConfig, memory: &PageMemory) -> Result<Self, Error> {
        let mut nics = inventory.rdma_ports(&config.rdma_devices)?;
        // Cards that were named are all used, since a fabric may join only the cards of one rail.
        if let Some(device) = memory.device.as_ref().filter(|_| config.rdma_devices.is_empty()) {
            nics = nearest(nics, device.pci_address()?);
        }
        tracing::info!(nics = %nics.join(","), "chose RDMA cards");
        let knows_cuda = inventory.version >= OLDEST_FOR_CUDA && inventory.has(CUDA_TRANSPORT);
        let features = sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP | sys::UCP_FEATURE_RMA;
        let settings = settings::verbs(inventory, &nics, knows_cuda && memory.device.is_some());
        let mut context = Self::with_settings(features, &settings)?;
        context.memory = Some(memory.arena.clone().into());

        let (base, bytes) = (memory.arena.base() as u64, memory.arena.bytes());
        let limit = locked_memory_limit().map_or("unlimited".into(), |limit| format!("{limit} bytes"));
        let action = format!("pin the KV pool of {bytes} bytes (the locked-memory limit is {limit})");
        context.register(base, bytes, sys::UCS_MEMORY_TYPE_HOST, &action)?;

        let Some(device) = &memory.device else { return Ok(context) };
        let registered = match knows_cuda {
            true => context.register_device(device.as_ref(), &nics),
            false => Err(Error("GPUDirect needs UCX 1.14 or later, built with CUDA".into())),
        };
        match registered {
            Ok(()) => context.memory = Some(memory.clone()),
            Err(reason) => tracing::info!("RDMA will pass pages through host memory: {reason}"),
        }
        Ok(context)
    }

    /// By [`MemoryRegion`]. Empty unless the context is for puts.
    pub fn windows(&self) -> Vec<RemoteWindow> {
        self.registrations.iter().map(|registration| registration.window.clone()).collect()
    }

    /// The GPU's pool, if it is registered.
    pub fn device(&self) -> Option<&Arc<dyn DevicePool>> {
        self.memory.as_ref()?.device.as_ref()
    }

    /// UCX would also accept memory that no card reaches, and then emulate puts: slowly, and past our fences.
    fn register_device(&mut self, device: &dyn DevicePool, nics: &[&str]) -> Result<(), Error> {
        device.select()?;
        // SAFETY: a live context and an open stream. UCX allocates the memory that it describes, and frees it.
        let trial =
            printed(|stream| unsafe { (self.ucx.ucp_mem_print_info)(c"64k,cuda".as_ptr(), self.handle, stream) });
        if let Some(nic) = nics.iter().find(|nic| !is_registered_on(nic, &trial)) {
            return Err(Error(format!("{nic} cannot reach GPU memory without nvidia-peermem or dma-buf")));
        }
        self.register(device.base(), device.bytes(), sys::UCS_MEMORY_TYPE_CUDA, "register the GPU's KV pool")
    }

    /// The caller keeps the memory in `self.memory`.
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
}

/// Reads a line such as `#  registered on: mlx5_0 cuda_cpy`, which names cards without their ports.
fn is_registered_on(nic: &str, description: &str) -> bool {
    let domains = description.lines().find_map(|line| Some(line.split_once("registered on:")?.1));
    domains.is_some_and(|domains| domains.split_whitespace().any(|domain| domain == nic_of(nic)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cards_that_ucx_lists_reach_the_memory() {
        let description = "#  allocated 64K at address 0x7f00 with mlx5_2\n#  registered on: mlx5_10 cuda_cpy \n#\n";
        assert!(is_registered_on("mlx5_10:1", description));
        assert!(!is_registered_on("mlx5_1:1", description) && !is_registered_on("mlx5_2:1", description));
        assert!(!is_registered_on("mlx5_10:1", ""));
    }
}
