//! Owns the activation buffers, and turns a [`View`] into addresses after checking it.

use baton_kernels::{BufferId, Error, Result, View, require};

use crate::memory::{SlabBlock, Slabs};

#[derive(Default)]
pub struct CpuBuffers {
    slabs: Slabs,
    blocks: Vec<SlabBlock>,
}

impl CpuBuffers {
    pub fn allocate(&mut self, rows: usize, columns: usize) -> Result<View> {
        self.blocks.push(self.slabs.allocate(rows.saturating_mul(columns).saturating_mul(4))?);
        Ok(View::whole(BufferId(self.blocks.len() as u32 - 1), rows, columns))
    }

    pub fn resolve(&self, view: View) -> Result<CpuRows> {
        let block = self.blocks.get(view.buffer.0 as usize);
        let block = block.ok_or_else(|| Error::Invalid(format!("no buffer for {view:?}")))?;
        if view.is_empty() {
            // An empty view may have any offset and stride, but even an empty slice needs a valid address.
            return Ok(CpuRows { start: block.start().cast(), count: view.rows, columns: view.columns, stride: 0 });
        }
        require!(view.offset.saturating_add(view.span()) <= block.len() / 4, "{view:?} leaves its buffer");
        require!(view.rows <= 1 || view.columns <= view.stride, "the rows of {view:?} overlap");
        let start = block.start().cast::<f32>().wrapping_add(view.offset);
        Ok(CpuRows { start, count: view.rows, columns: view.columns, stride: view.stride })
    }

    /// Resolves an operand that must have this shape and stay clear of the operation's output.
    pub fn input(&self, view: View, [rows, columns]: [usize; 2], output: View) -> Result<CpuRows> {
        require!([view.rows, view.columns] == [rows, columns], "expected {rows}x{columns} values, got {view:?}");
        let resolved = self.resolve(view)?;
        require!(!overlap(view, output), "{view:?} overlaps the output {output:?}");
        Ok(resolved)
    }

    pub fn optional_input(&self, view: Option<View>, shape: [usize; 2], output: View) -> Result<Option<CpuRows>> {
        view.map(|view| self.input(view, shape, output)).transpose()
    }

    /// Resolves an operand that is shaped like the output, or `None` if it is the output.
    pub fn input_unless_output(&self, view: View, output: View) -> Result<Option<CpuRows>> {
        self.optional_input((view != output).then_some(view), [output.rows, output.columns], output)
    }
}

/// Tells whether two views may share memory. The answer is exact for views that lie apart or are columns of the same
/// rows. Other interleavings count as overlapping.
fn overlap(a: View, b: View) -> bool {
    let (first, second) = if a.offset <= b.offset { (a, b) } else { (b, a) };
    let distance = second.offset - first.offset;
    if a.buffer != b.buffer || a.is_empty() || b.is_empty() || distance >= first.span() {
        return false;
    }
    let column = distance % first.stride.max(1);
    a.stride != b.stride || column < first.columns || column + second.columns > first.stride
}

/// A checked view, for the length of one operation. No input overlaps that operation's output.
#[derive(Clone, Copy)]
pub struct CpuRows {
    start: *mut f32,
    pub count: usize,
    pub columns: usize,
    stride: usize,
}

// SAFETY: writing needs `unsafe`, and the writers keep threads apart.
unsafe impl Sync for CpuRows {}

impl CpuRows {
    #[inline(always)]
    pub fn get(&self, row: usize) -> &[f32] {
        assert!(row < self.count);
        // SAFETY: `resolve` checked the bounds, and nobody writes to an operation's inputs.
        unsafe { std::slice::from_raw_parts(self.start.wrapping_add(row * self.stride), self.columns) }
    }

    /// Returns one row, as an operand of its own.
    pub fn only(&self, row: usize) -> Self {
        Self { start: self.address(row), count: 1, ..*self }
    }

    /// Returns where a row's `columns` floats lie.
    #[inline(always)]
    pub fn address(&self, row: usize) -> *mut f32 {
        assert!(row < self.count);
        self.start.wrapping_add(row * self.stride)
    }

    /// # Safety
    /// Nothing else may use the row while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn get_mut(&self, row: usize) -> &mut [f32] {
        // SAFETY: the caller promises that nothing else uses the row.
        unsafe { self.part_mut(row, 0, self.columns) }
    }

    /// # Safety
    /// Nothing else may use these columns of the row while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut(&self, row: usize, column: usize, length: usize) -> &mut [f32] {
        assert!(row < self.count && column + length <= self.columns);
        // SAFETY: `resolve` checked the bounds, and the caller promises that nothing else uses these columns.
        unsafe { std::slice::from_raw_parts_mut(self.start.wrapping_add(row * self.stride + column), length) }
    }
}
