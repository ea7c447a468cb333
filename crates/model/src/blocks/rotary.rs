//! Gives each layer the rotary encoding of a step's positions.

use std::borrow::Cow;
use std::sync::OnceLock;

use baton_kernels::{Rotary, View};
use baton_protocol::{Chunk, ImageGrid, Step};

use super::ForwardPass;
use crate::Result;
use crate::config::{LayerConfig, Rope};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// Rows are computed this many at a time, when one of them is first needed.
const BLOCK_POSITIONS: usize = 64;
/// The rows of this many positions are kept, in at most 64 MiB for heads of 128. Later ones are computed at each use.
const KEPT_POSITIONS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenPosition {
    /// This counts the tokens before it.
    pub index: usize,
    /// These are its time, row and column under M-RoPE.
    pub axes: [usize; 3],
}

impl TokenPosition {
    /// An image's tokens share one time, and count rows and columns from there. The text after it goes on from the
    /// largest of those, so that an image takes only as many positions as its longer side has tokens. The tiles
    /// of a video may differ in their time alone.
    pub fn new(index: usize, grids: &[ImageGrid]) -> Self {
        // The token at `end` follows the grids so far, and has the position `next`.
        let (mut end, mut next, mut origin) = (0, 0, 0);
        for grid in grids {
            let [start, columns, rows] = [grid.start, grid.columns, grid.rows].map(|number| number as usize);
            let Some(token) = index.checked_sub(start) else { break };
            if grid.time.is_none() {
                origin = next + start.saturating_sub(end);
            }
            let time = origin + grid.time.unwrap_or(0) as usize;
            if token < columns * rows {
                return Self { index, axes: [time, origin + token / columns, origin + token % columns] };
            }
            (end, next) = (start + columns * rows, (origin + columns.max(rows)).max(time + 1));
        }
        Self { index, axes: [next + index - end; 3] }
    }

    pub fn of_step(step: &Step) -> Vec<Self> {
        let of_chunks = step.chunks.iter().flat_map(|chunk| {
            (chunk.start..chunk.start + chunk.tokens.len()).map(move |index| Self::new(index, &chunk.grids))
        });
        of_chunks.collect()
    }
}

/// What a layer's attention needs to know of its rows' positions.
#[derive(Clone, Copy)]
pub struct RowPositions {
    pub rotary: Rotary,
    /// This column has a factor for each row's queries.
    pub query_scales: Option<View>,
    /// Under compressed attention, this undoes `rotary`.
    pub backward: Option<Rotary>,
    /// This is for the first position of the entry or pooled block that ends with each row. It does not turn a row that
    /// ends no pooled block.
    pub entry_start: Option<Rotary>,
}

/// Rows that compressed attention or a pooled index needs of a table, besides those of its tokens' own positions.
#[derive(Clone, Copy, PartialEq)]
enum OtherRows {
    Backward,
    EntryStart { ratio: usize },
    PoolStart { block: usize },
}

impl OtherRows {
    fn of(self, table: &RotaryTable, positions: &[TokenPosition], chunks: &[Chunk]) -> Vec<f32> {
        if let Self::PoolStart { block } = self {
            let grids = chunks.iter().flat_map(|chunk| chunk.tokens.iter().map(|_| &chunk.grids));
            let row = |(at, grids): (&TokenPosition, &Vec<ImageGrid>)| match at.index + 1 {
                end if end.is_multiple_of(block) => table.rows(&[TokenPosition::new(end - block, grids)]),
                _ => [1.0, 0.0].map(|part| vec![part; table.rope.dims() / 2]).concat(),
            };
            return positions.iter().zip(grids).flat_map(row).collect();
        }
        if let Self::EntryStart { ratio } = self {
            return table
                .rows(&Vec::from_iter(positions.iter().map(|at| TokenPosition::new(at.index / ratio * ratio, &[]))));
        }
        let (mut rows, dims) = (table.rows(positions), table.rope.dims());
        rows.chunks_mut(dims).flat_map(|row| &mut row[dims / 2..]).for_each(|sine| *sine = -*sine);
        rows
    }
}

/// The encodings of some layers. Layers that encode alike share a table.
pub struct RotaryTables {
    tables: Vec<RotaryTable>,
    of_layers: Vec<Option<usize>>,
    /// Each comes with its table.
    others: Vec<(usize, OtherRows)>,
    /// Each layer has its `backward` and its `entry_start` among those.
    others_of_layers: Vec<[Option<usize>; 2]>,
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
        let of_layers: Vec<Option<usize>> = layers.iter().map(of_layer).collect();
        let mut others = Vec::new();
        let others_of_layer = |(layer, table): (&LayerConfig, &Option<usize>)| {
            let shape = layer.attention().and_then(|attention| attention.compressed);
            let entry_start = shape.and_then(|shape| shape.ratio).map(|ratio| OtherRows::EntryStart { ratio });
            let pooled = layer.attention().and_then(|attention| attention.index).filter(|index| index.sparsity.pooled);
            let entry_start = entry_start.or(pooled.map(|index| OtherRows::PoolStart { block: index.sparsity.block }));
            [shape.map(|_| OtherRows::Backward), entry_start].map(|rows| {
                let wanted = table.zip(rows)?;
                if !others.contains(&wanted) {
                    others.push(wanted);
                }
                others.iter().position(|other| *other == wanted)
            })
        };
        let others_of_layers = layers.iter().zip(&of_layers).map(others_of_layer).collect();
        let columns = tables.iter().map(|table| table.rope.dims() + usize::from(table.rope.query_growth.is_some()));
        let columns = columns.chain(others.iter().map(|&(table, _)| tables[table].rope.dims()));
        Self { buffer: loader.buffer(ScratchSlot::Rotary, columns.sum()), tables, of_layers, others, others_of_layers }
    }

    /// Puts the rows for these positions on the device, and returns each layer's.
    pub fn write(&self, pass: &mut ForwardPass, positions: &[TokenPosition]) -> Result<Vec<Option<RowPositions>>> {
        self.write_rows(pass, positions, &[])
    }

    /// Does the same for all of a step's rows. A pooled index needs this, since its blocks may begin in an image.
    pub fn write_step(&self, pass: &mut ForwardPass, step: &Step) -> Result<Vec<Option<RowPositions>>> {
        self.write_rows(pass, &TokenPosition::of_step(step), &step.chunks)
    }

    fn write_rows(
        &self,
        pass: &mut ForwardPass,
        positions: &[TokenPosition],
        chunks: &[Chunk],
    ) -> Result<Vec<Option<RowPositions>>> {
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
            let scales =
                table.rope.query_growth.map(|growth| positions.iter().map(|at| growth.scale(at.index)).collect());
            let query_scales = scales.map(&mut write).transpose()?;
            written.push(RowPositions { rotary, query_scales, backward: None, entry_start: None });
        }
        let mut others = Vec::new();
        for &(table, rows) in &self.others {
            others.push(Rotary {
                table: write(rows.of(&self.tables[table], positions, chunks))?,
                ..written[table].rotary
            });
        }
        let of_layer = |(table, own): (&Option<usize>, &[Option<usize>; 2])| {
            let [backward, entry_start] = own.map(|other| other.map(|other| others[other]));
            table.map(|table| RowPositions { backward, entry_start, ..written[table] })
        };
        Ok(self.of_layers.iter().zip(&self.others_of_layers).map(of_layer).collect())
    }
}

/// Caches an encoding's rows. Computing them for each step would hold up a GPU for milliseconds on a long prompt.
pub struct RotaryTable {
    rope: Rope,
    blocks: Vec<OnceLock<Vec<f32>>>,
}

impl RotaryTable {
    pub fn new(rope: Rope) -> Self {
        Self { rope, blocks: vec![OnceLock::new(); KEPT_POSITIONS / BLOCK_POSITIONS] }
    }

    /// Returns a row for each position, with the same bits as [`Rope::table`] gives.
    pub fn rows(&self, positions: &[TokenPosition]) -> Vec<f32> {
        let (axes, mut rows) = (&self.rope.axes, Vec::new());
        for position in positions {
            let [time, row, column] = if axes.is_empty() { [position.index; 3] } else { position.axes };
            if time == row && time == column {
                rows.extend_from_slice(&self.row(time));
            } else {
                let of_axes = [time, row, column].map(|position| self.row(position));
                rows.extend(axes.iter().chain(axes).enumerate().map(|(entry, &axis)| of_axes[axis][entry]));
            }
        }
        rows
    }

    fn row(&self, position: usize) -> Cow<'_, [f32]> {
        let (dims, place) = (self.rope.dims(), position % BLOCK_POSITIONS);
        let compute = || self.rope.table(position - place..position - place + BLOCK_POSITIONS);
        match self.blocks.get(position / BLOCK_POSITIONS) {
            Some(block) => Cow::Borrowed(&block.get_or_init(compute)[place * dims..][..dims]),
            None => Cow::Owned(self.rope.table(position..position + 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{AttentionConfig, ConfigFields};

    #[test]
    fn a_pooled_key_turns_as_its_first_token_does_within_an_image() {
        let settings = r#"{"hidden_size": 4, "num_attention_heads": 1, "rope_theta": 30, "partial_rotary_factor": 1}"#;
        let fields = ConfigFields::new("test", serde_json::from_str(settings).unwrap());
        let mut rope = AttentionConfig::read(&fields).unwrap().rope.unwrap();
        rope.axes = vec![1, 2];
        let grids = vec![ImageGrid { start: 1, columns: 3, rows: 2, time: None }];
        let chunks = vec![Chunk { tokens: vec![0; 3], start: 4, grids, ..Chunk::default() }];
        let (table, step) = (RotaryTable::new(rope), Step { chunks, ..Step::default() });
        let rows = OtherRows::PoolStart { block: 3 }.of(&table, &TokenPosition::of_step(&step), &step.chunks);
        let (unturned, first) = (vec![1.0, 1.0, 0.0, 0.0], TokenPosition { index: 3, axes: [1, 1, 3] });
        assert_eq!(rows, [unturned.clone(), table.rows(&[first]), unturned].concat());
    }

    #[test]
    fn each_image_takes_as_many_positions_as_its_longer_side() {
        let grids = [(1, 3), (8, 2)].map(|(start, columns)| ImageGrid { start, columns, rows: 2, time: None });
        let axes: Vec<_> = (0..13).map(|index| TokenPosition::new(index, &grids).axes).collect();
        assert_eq!(axes[..7], [[0; 3], [1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]]);
        assert_eq!(axes[7..], [[4; 3], [5, 5, 5], [5, 5, 6], [5, 6, 5], [5, 6, 6], [7; 3]]);
    }

    #[test]
    fn the_tiles_of_a_video_share_rows_and_columns() {
        let grids = [(1, None), (3, Some(4))].map(|(start, time)| ImageGrid { start, columns: 2, rows: 1, time });
        let axes: Vec<_> = (0..6).map(|index| TokenPosition::new(index, &grids).axes).collect();
        assert_eq!(axes, [[0; 3], [1, 1, 1], [1, 1, 2], [5, 1, 1], [5, 1, 2], [6; 3]]);
    }
}
