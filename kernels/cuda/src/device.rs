//! The state that all operations on one GPU share.

use std::sync::Arc;

use crate::buffers::DeviceBuffers;
use crate::driver::{CublasLt, DeviceMemory, Hardware};
use crate::kernels::Kernels;
use crate::queue::{ComputeQueue, DeviceScratch};
use crate::variants::Variants;

/// An absent index, as kernels spell it.
pub(crate) const NONE: u32 = u32::MAX;

/// What every operation works with.
pub(crate) struct CudaDevice {
    pub queue: ComputeQueue,
    pub kernels: Arc<Kernels>,
    pub variants: Variants,
    pub hardware: Hardware,
    /// Opened only if one of its algorithms is tested or chosen.
    pub cublas: Option<CublasLt>,
    pub buffers: DeviceBuffers,
    /// The current operation's lists from the host.
    pub arguments: DeviceScratch,
    /// Its intermediate results. An operation that needs more than there is goes in batches.
    pub workspace: DeviceScratch,
    /// Attention's counts of finished segments, which are zero between launches.
    pub arrivals: DeviceMemory,
}
