//! Gives each layer the rotary encoding of a step's positions.

use std::sync::OnceLock;

use baton_kernels::{Rotary, View};

use super::ForwardPass;
use crate::Result;
use crate::config::{LayerConfig, Rope};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// Rows are computed this many at a time, when one of them is first needed.
const BLOCK_POSITIONS: usize = 64;
/// The rows of this many positions are kept, in at most 64 MiB for heads of 128. Later ones are computed at each use.
const KEPT_POSITIONS: usize = 1 << 17;

/// What a layer's attention needs to know of its rows' positions.
#[derive(Clone, Copy)]
pub struct RowPositions {
    pub rotary: Rotary,
    /// This column has a factor for each row's queries.
    pub query_scales: Option<View>,
}

/// The encodings of some layers. Layers that encode alike share a table.
pub struct RotaryTables {
    tables: Vec<RotaryTable>,
    of_layers: Vec<Option<usize>>,
    buffer: ScratchBuffer,
}

impl RotaryTables {
    pub fn new(loader: &mut WeightLoader, layers: &[LayerConfig]) -> Self {
        let mut tables: Vec<RotaryTable> = Vec::new();
        let of_layer = |layer: &LayerConfig| {
            let rope = layer.attention()?.rope.as_ref()?;
            if tables.iter().all(|table| table.rope != *rope) {
                tables.push(RotaryTable::new(rope.clone()));
            }
            tables.iter().position(|table| table.rope == *rope)
        };
        let of_layers = layers.iter().map(of_layer).collect();
        let columns = tables.iter().map(|table| table.rope.dims() + usize::from(table.rope.query_growth.is_some()));
        Self { buffer: loader.buffer(ScratchSlot::Rotary, columns.sum()), tables, of_layers }
    }

    /// Puts the rows for these positions on the device, and returns each layer's.
    pub fn write(&self, pass: &mut ForwardPass, positions: &[usize]) -> Result<Vec<Option<RowPositions>>> {
        let rows = positions.len();
        let mut free = pass.view(self.buffer, rows).reshape(1, rows * self.buffer.columns);
        let mut write = |values: Vec<f32>| {
            let view = free.columns(0..values.len()).reshape(rows, values.len() / rows);
            free = free.columns(values.len()..free.columns);
            pass.backend.write(&values, view).map(|()| view)
        };
        let mut written = Vec::new();
        for table in &self.tables {
            let rotary = Rotary { table: write(table.rows(positions))?, start: 0, interleaved: table.rope.interleaved };
            let scales = table.rope.query_growth.map(|growth| positions.iter().map(|&at| growth.scale(at)).collect());
            written.push(RowPositions { rotary, query_scales: scales.map(&mut write).transpose()? });
        }
        Ok(self.of_layers.iter().map(|table| table.map(|table| written[table])).collect())
    }
}

/// Caches an encoding's rows. Computing them for each step would hold up a GPU for milliseconds on a long prompt.
struct RotaryTable {
    rope: Rope,
    blocks: Vec<OnceLock<Vec<f32>>>,
}

impl RotaryTable {
    fn new(rope: Rope) -> Self {
        Self { rope, blocks: vec![OnceLock::new(); KEPT_POSITIONS / BLOCK_POSITIONS] }
    }

    /// Returns a row for each position, with the same bits as [`Rope::table`] gives.
    fn rows(&self, positions: &[usize]) -> Vec<f32> {
        let (dims, mut rows) = (self.rope.dims(), Vec::new());
        for &position in positions {
            let place = position % BLOCK_POSITIONS;
            let compute = || self.rope.table(position - place..position - place + BLOCK_POSITIONS);
            match self.blocks.get(position / BLOCK_POSITIONS) {
                Some(block) => rows.extend_from_slice(&block.get_or_init(compute)[place * dims..][..dims]),
                None => rows.extend(self.rope.table(position..position + 1)),
            }
        }
        rows
    }
}
