//! Reads the sizes and abilities of a GPU.

use baton_kernels::Result;
use cudarc::driver::result;
use cudarc::driver::sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;

use super::{CudaContext, DriverResult};

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub multiprocessors: usize,
    /// One block can be given at most this much shared memory.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
    /// The address is unique within a host.
    pub pci_address: [usize; 3],
    /// It does not order a NIC's writes itself, and offers a flush. Without one, the next launch orders them.
    pub needs_rdma_flush: bool,
}

impl Hardware {
    pub fn of(context: &CudaContext) -> Result<Self> {
        let read = |attribute: CUdevice_attribute| {
            // SAFETY: the device came from `cuDeviceGet`.
            let value = unsafe { result::device::get_attribute(context.device, attribute) };
            value.map(|value| value as usize).or_cannot("describe the GPU")
        };
        let ordering = read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?;
        let flushes = read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)?;
        Ok(Self {
            multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            pci_address: [
                read(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                read(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                read(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ],
            needs_rdma_flush: ordering < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as usize
                && flushes & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as usize != 0,
        })
    }
}
