//! Activation buffers, and views of them as kernels take them.

use baton_kernels::{BufferId, Error, Result, View};
use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, DeviceMemory};
use crate::queue::Queue;

pub(crate) const FLOAT: usize = size_of::<f32>();

/// The default stands for an absent operand.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rows {
    pub data: Address,
    stride: u32,
    columns: u32,
}

impl Rows {
    pub fn dense(data: Address, columns: usize) -> Self {
        Self { data, stride: columns as u32, columns: columns as u32 }
    }

    pub fn columns(self) -> usize {
        self.columns as usize
    }

    pub fn narrowed(self, columns: usize) -> Self {
        Self { columns: columns as u32, ..self }
    }

    pub fn skip(self, rows: usize) -> Self {
        Self { data: self.data + rows * self.stride as usize * FLOAT, ..self }
    }
}

#[derive(Default)]
pub(crate) struct Buffers(Vec<DeviceMemory>);

impl Buffers {
    pub fn allocate(&mut self, queue: &Queue, rows: usize, columns: usize) -> Result<View> {
        let memory =
            DeviceMemory::new(&queue.context, rows.saturating_mul(columns).saturating_mul(FLOAT), "activations")?;
        queue.stream.zero(memory.address(), memory.bytes())?;
        self.0.push(memory);
        Ok(View::whole(BufferId(self.0.len() as u32 - 1), rows, columns))
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(DeviceMemory::bytes).sum()
    }

    pub fn rows(&self, view: View) -> Result<Rows> {
        let outside = || Error::Invalid(format!("{view:?} lies outside its buffer"));
        let memory = self.0.get(view.buffer.0 as usize).ok_or_else(outside)?;
        let fits = view.is_empty() || (view.offset + view.span()) * FLOAT <= memory.bytes();
        match (u32::try_from(view.stride), u32::try_from(view.columns)) {
            (Ok(stride), Ok(columns)) if fits => {
                Ok(Rows { data: memory.address() + view.offset * FLOAT, stride, columns })
            }
            _ => Err(outside()),
        }
    }

    /// A view that must have this shape.
    pub fn shaped(&self, view: View, rows: usize, columns: usize) -> Result<Rows> {
        require!((view.rows, view.columns) == (rows, columns), "{view:?} is not {rows}x{columns}");
        self.rows(view)
    }

    pub fn optional(&self, view: Option<View>, rows: usize, columns: usize) -> Result<Rows> {
        view.map_or(Ok(Rows::default()), |view| self.shaped(view, rows, columns))
    }
}
