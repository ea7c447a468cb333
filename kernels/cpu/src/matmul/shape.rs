//! Describes how a panel of weights is cut into groups and blocks along its inputs.

use baton_kernels::{ByteCode, MatrixPart, Storage, Weights};

use super::format::{FP4_GROUP_INPUTS, PanelKind};

/// A tile covers this many inputs before the next tile runs, which keeps its panels in the second-level cache.
pub const SWEEP_INPUTS: usize = 2048;

#[derive(Clone, Debug, PartialEq)]
pub struct PanelShape {
    pub kind: PanelKind,
    pub blocks: usize,
    /// A group has this many blocks, but the last may have fewer.
    pub group_blocks: usize,
    /// This lists the input at each packed position, with `None` for padding. It is set only where a checkpoint's
    /// groups are scattered or are not whole blocks.
    pub order: Option<Vec<Option<u32>>>,
}

impl PanelShape {
    pub fn of(part: &MatrixPart, storage: Storage) -> Self {
        let plain = |kind: PanelKind, group_inputs: usize| Self {
            kind,
            blocks: part.inputs.div_ceil(kind.block_inputs()),
            group_blocks: group_inputs / kind.block_inputs(),
            order: None,
        };
        let grouped = |kind: PanelKind, group_of: &dyn Fn(usize) -> usize| {
            let mut groups = vec![Vec::new(); (0..part.inputs).map(group_of).max().unwrap_or(0) + 1];
            (0..part.inputs).for_each(|input| groups[group_of(input)].push(Some(input as u32)));
            let size = groups.iter().map(Vec::len).max().unwrap_or(1).next_multiple_of(kind.block_inputs());
            groups.iter_mut().for_each(|group| group.resize(size, None));
            let order = groups.concat();
            if (0..part.inputs).all(|input| order[input] == Some(input as u32)) {
                return plain(kind, size);
            }
            Self { blocks: order.len() / kind.block_inputs(), order: Some(order), ..plain(kind, size) }
        };
        match (part.weights, storage) {
            (Weights::Dense(_), Storage::Native) => plain(PanelKind::Bf16, SWEEP_INPUTS),
            (Weights::Dense(_), Storage::Int8) => plain(PanelKind::Int8, PanelKind::Int8.block_inputs()),
            (Weights::Int4(int4), _) => grouped(PanelKind::Int4, &|input| int4.group(input)),
            (Weights::Bytes(bytes), _) => {
                let kind = if bytes.kind == ByteCode::E4m3 { PanelKind::Fp8 } else { PanelKind::StoredInt8 };
                // A sweep takes whole groups, so a scale that covers all inputs is repeated for each sweep.
                let span = if bytes.block_inputs >= part.inputs { SWEEP_INPUTS } else { bytes.block_inputs };
                grouped(kind, &|input| input / span)
            }
            (Weights::Fp4(_), _) => plain(PanelKind::Fp4, FP4_GROUP_INPUTS),
        }
    }

    pub fn groups(&self) -> usize {
        self.blocks.div_ceil(self.group_blocks)
    }

    pub fn group_inputs(&self) -> usize {
        self.group_blocks * self.kind.block_inputs()
    }

    pub fn group_lines(&self) -> usize {
        self.kind.header_lines() + self.group_blocks * self.kind.block_lines()
    }

    pub fn panel_lines(&self) -> usize {
        self.groups() * self.kind.header_lines() + self.blocks * self.kind.block_lines()
    }

    #[inline(always)]
    pub fn input_at(&self, position: usize, inputs: usize) -> Option<usize> {
        match &self.order {
            Some(order) => order[position].map(|input| input as usize),
            None => (position < inputs).then_some(position),
        }
    }
}
