//! All-gather among tensor-parallel ranks.

use std::ops::Range;

use baton_kernels::{Result, View};

use super::Device;
use crate::buffers::{FLOAT, Rows};
use crate::driver::Communicator;

/// Every rank must cut the rows alike, whatever the size of its own workspace.
const BATCH_BYTES: usize = 8 << 20;

impl Device {
    /// NCCL takes equal, contiguous parts, so each rank's columns are padded to the widest.
    pub fn all_gather(&mut self, group: &Communicator, view: View, parts: &[Range<usize>]) -> Result<()> {
        let inside = parts.iter().all(|part| part.start <= part.end && part.end <= view.columns);
        require!(inside && parts.len() == group.ranks, "{parts:?} are not {} parts of {view:?}", group.ranks);
        let widest = parts.iter().map(Range::len).max().unwrap_or(0).max(1);
        let row_bytes = group.ranks * widest * FLOAT;
        let batch = (BATCH_BYTES / row_bytes).min(view.rows).max(1);
        let staged = self.workspace.reserve(&mut self.queue, batch * row_bytes)?;

        for first in (0..view.rows).step_by(batch) {
            let rows = batch.min(view.rows - first);
            let in_view = |rank: usize| self.buffers.rows(view.rows(first..first + rows).columns(parts[rank].clone()));
            let padded = |rank: usize| Rows::dense(staged, widest).skip(rank * rows).narrowed(parts[rank].len());
            self.copy_rows(in_view(group.rank)?, padded(group.rank), rows)?;
            group.all_gather(staged, rows * widest * FLOAT, &self.queue.stream)?;
            for rank in (0..group.ranks).filter(|&rank| rank != group.rank) {
                self.copy_rows(padded(rank), in_view(rank)?, rows)?;
            }
        }
        Ok(())
    }
}
