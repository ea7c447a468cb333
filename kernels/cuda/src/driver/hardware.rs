//! Reads the sizes of a GPU that launches are fitted to.

use baton_kernels::Result;
use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::{self, *};

use super::{CudaContext, DriverResult};

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub multiprocessors: usize,
    /// One block can be given at most this much shared memory.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
    /// The address is unique within a host.
    pub pci_address: [usize; 3],
}

impl Hardware {
    pub fn of(context: &CudaContext) -> Result<Self> {
        let read = |attribute: CUdevice_attribute| {
            // SAFETY: the device came from `cuDeviceGet`.
            let value = unsafe { result::device::get_attribute(context.device, attribute) };
            value.map(|value| value as usize).or_cannot("describe the GPU")
        };
        Ok(Self {
            multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            pci_address: [
                read(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                read(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                read(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ],
        })
    }
}
