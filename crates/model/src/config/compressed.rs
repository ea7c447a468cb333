//! Describes DeepSeek-V4's attention.

use baton_kernels::EntryHeads;
use baton_kv::KvType;

/// A layer's entries start at a multiple of this in their cell.
const ENTRY_ALIGNMENT: usize = 16;

/// All heads share one key, which is also the value. The output projection has two steps, of which the first takes each
/// group of heads on its own.
#[derive(Clone, Copy, Debug)]
pub struct CompressedShape {
    pub query_rank: usize,
    pub output_groups: usize,
    pub output_rank: usize,
    /// Each this many tokens leave an entry. Without it the layer has only its window.
    pub ratio: Option<usize>,
    /// The layer attends only to the entries that this chooses. Its entries overlap, and so do the index's own.
    pub index: Option<EntryIndex>,
}

#[derive(Clone, Copy, Debug)]
pub struct EntryIndex {
    pub heads: usize,
    pub dim: usize,
    pub top: usize,
}

/// One kind of entry that a layer makes: attention's, or its index's.
#[derive(Clone, Copy, Debug)]
pub struct EntryShape {
    pub ratio: usize,
    pub dim: usize,
    /// A token goes into this many entries.
    pub halves: usize,
}

impl EntryShape {
    /// Returns the width of a token's values and gates together.
    pub fn tail_columns(self) -> usize {
        2 * self.halves * self.dim
    }

    pub(super) fn cell_bytes(self, kv_type: KvType) -> usize {
        EntryHeads::cell_bytes(self.ratio, self.dim, kv_type).next_multiple_of(ENTRY_ALIGNMENT)
    }
}

/// Where one kind of a layer's entries lies in the layer's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPlace {
    /// The entries start at this byte of the first group's cell.
    pub offset: usize,
    /// These two are a [`TailPlace`](baton_kernels::TailPlace).
    pub tail_group: usize,
    pub tail_column: usize,
}
