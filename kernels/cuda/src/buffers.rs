//! Owns the activation buffers, and turns views of them into the form that kernels take.

use std::ops::Range;

use baton_kernels::{BufferId, Error, Result, View, require};
use bytemuck::{Pod, Zeroable};

use crate::driver::{DeviceAddress, DeviceAllocation};
use crate::queue::ComputeQueue;

pub(crate) const FLOAT: usize = size_of::<f32>();

/// The default stands for an absent operand.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GpuRows {
    pub data: DeviceAddress,
    stride: u32,
    columns: u32,
    is_bf16: u32,
    padding: u32,
}

impl GpuRows {
    pub fn dense(data: DeviceAddress, columns: usize, is_bf16: bool) -> Self {
        Self { data, stride: columns as u32, columns: columns as u32, is_bf16: is_bf16.into(), padding: 0 }
    }

    pub fn columns(self) -> usize {
        self.columns as usize
    }

    pub fn stride(self) -> usize {
        self.stride as usize
    }

    pub fn is_bf16(self) -> bool {
        self.is_bf16 != 0
    }

    pub fn stride_bytes(self) -> usize {
        self.stride() * element_bytes(self.is_bf16())
    }

    /// Tells whether every row consists of whole, aligned octets, as asynchronous copies and cuBLASLt need.
    pub fn is_aligned(self) -> bool {
        self.data.0.is_multiple_of(16) && self.stride.is_multiple_of(8) && self.columns.is_multiple_of(8)
    }

    pub fn slice(self, columns: Range<usize>) -> Self {
        let data = self.data + columns.start * element_bytes(self.is_bf16());
        Self { data, columns: columns.len() as u32, ..self }
    }

    pub fn skip(self, rows: usize) -> Self {
        Self { data: self.data + rows * self.stride_bytes(), ..self }
    }

    /// Returns rows 0, 2, 4 and so on.
    pub fn every_other(self) -> Self {
        Self { stride: 2 * self.stride, ..self }
    }

    /// Refuses bfloat16 rows, for the kernels that take only float32.
    pub fn float32(self) -> Result<Self> {
        require!(!self.is_bf16(), "this operand cannot be bfloat16");
        Ok(self)
    }
}

pub(crate) fn element_bytes(is_bf16: bool) -> usize {
    if is_bf16 { 2 } else { FLOAT }
}

#[derive(Default)]
pub(crate) struct DeviceBuffers(Vec<DeviceAllocation>);

impl DeviceBuffers {
    pub fn allocate(&mut self, queue: &ComputeQueue, rows: usize, columns: usize) -> Result<View> {
        let memory =
            DeviceAllocation::new(&queue.context, rows.saturating_mul(columns).saturating_mul(FLOAT), "activations")?;
        queue.fill(memory.address(), memory.bytes(), 0)?;
        self.0.push(memory);
        Ok(View::whole(BufferId(self.0.len() as u32 - 1), rows, columns))
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(DeviceAllocation::bytes).sum()
    }

    pub fn rows(&self, view: View) -> Result<GpuRows> {
        let outside = || Error::Invalid(format!("{view:?} lies outside its buffer"));
        let memory = self.0.get(view.buffer.0 as usize).ok_or_else(outside)?;
        let fits = view.is_empty() || view.offset.saturating_add(view.span()) <= memory.bytes() / FLOAT;
        match (u32::try_from(view.stride), u32::try_from(view.columns)) {
            (Ok(stride), Ok(columns)) if fits => {
                let data = memory.address() + view.offset * element_bytes(view.is_bf16);
                Ok(GpuRows { data, stride, columns, is_bf16: view.is_bf16.into(), padding: 0 })
            }
            _ => Err(outside()),
        }
    }

    /// Resolves a view that must have this shape.
    pub fn shaped(&self, view: View, rows: usize, columns: usize) -> Result<GpuRows> {
        require!((view.rows, view.columns) == (rows, columns), "{view:?} is not {rows}x{columns}");
        self.rows(view)
    }

    pub fn optional(&self, view: Option<View>, rows: usize, columns: usize) -> Result<GpuRows> {
        view.map_or(Ok(GpuRows::default()), |view| self.shaped(view, rows, columns))
    }
}
