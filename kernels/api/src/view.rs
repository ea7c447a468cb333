//! Describes the operands of operations, as matrices and as windows into activation buffers.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub u32);

/// A row-major block of floats within a back end's buffer. `offset` and `stride` count floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
    /// See [`View::bf16`].
    pub is_bf16: bool,
}

impl View {
    pub fn whole(buffer: BufferId, rows: usize, columns: usize) -> Self {
        Self { buffer, offset: 0, rows, columns, stride: columns, is_bf16: false }
    }

    /// Lets the back end keep the values in bfloat16, as a GPU does; the CPU keeps `f32`. Values must be read through a
    /// view of the kind that they were written through.
    pub fn bf16(self) -> Self {
        Self { is_bf16: true, ..self }
    }

    #[track_caller]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "rows {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.stride, rows: range.len(), ..self }
    }

    #[track_caller]
    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.columns, "columns {range:?} of {self:?}");
        Self { offset: self.offset + range.start, columns: range.len(), ..self }
    }

    /// Returns the leading `columns` of one of `heads` equal parts.
    #[track_caller]
    pub fn head(self, head: usize, heads: usize, columns: usize) -> Self {
        let first = head * (self.columns / heads);
        self.columns(first..first + columns)
    }

    /// Views the leading floats in another shape. The view must have no gaps between its rows.
    #[track_caller]
    pub fn reshape(self, rows: usize, columns: usize) -> Self {
        let fits = self.span() == self.len() && rows * columns <= self.len();
        assert!(fits, "{rows}x{columns} from {self:?}");
        Self { rows, columns, stride: columns, ..self }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.rows.saturating_mul(self.columns)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.columns == 0
    }

    /// Counts the floats from the first to the last, gaps included. It saturates, so that bounds checks can rely on it.
    #[inline]
    pub fn span(&self) -> usize {
        if self.is_empty() { 0 } else { (self.rows - 1).saturating_mul(self.stride).saturating_add(self.columns) }
    }
}
