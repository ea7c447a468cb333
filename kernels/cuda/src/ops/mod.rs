//! The host's side of each operation: it checks the operands, stages lists and launches kernels.
//!
//! A `#[repr(C)]` struct has a twin of the same name in `device/`.

pub(crate) mod attention;
pub(crate) mod experts;
mod gather;
pub(crate) mod matmul;
pub(crate) mod reads;
mod rows;

use std::sync::Arc;

use crate::buffers::Buffers;
use crate::kernels::Kernels;
use crate::queue::{Queue, Scratch};

/// An absent index, as kernels spell it.
const NONE: u32 = u32::MAX;

/// What every operation works with.
pub(crate) struct Device {
    pub queue: Queue,
    pub kernels: Arc<Kernels>,
    pub buffers: Buffers,
    /// The current operation's lists from the host.
    pub arguments: Scratch,
    /// Its intermediate results. An operation that needs more than there is goes in batches.
    pub workspace: Scratch,
}
