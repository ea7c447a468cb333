//! Defines the state that all operations on one GPU share.

use std::sync::Arc;

use crate::buffers::DeviceBuffers;
use crate::driver::{CublasLt, DeviceAllocation, Hardware};
use crate::kernels::Kernels;
use crate::queue::{ComputeQueue, DeviceScratch};
use crate::variants::Variants;

/// Kernels take this value for an absent index.
pub(crate) const NONE: u32 = u32::MAX;

pub(crate) struct CudaDevice {
    pub queue: ComputeQueue,
    pub kernels: Arc<Kernels>,
    pub variants: Variants,
    pub hardware: Hardware,
    /// cuBLASLt is opened only if one of its algorithms is tested or chosen.
    pub cublas: Option<Arc<CublasLt>>,
    pub buffers: DeviceBuffers,
    /// This holds the lists that the host gives the current operation.
    pub arguments: DeviceScratch,
    /// This holds an operation's intermediate results. One that needs more than there is goes in batches.
    pub workspace: DeviceScratch,
    /// Attention counts its finished segments here. The counts are zero between launches.
    pub arrivals: DeviceAllocation,
}
