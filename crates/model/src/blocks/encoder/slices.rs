//! Takes a tile through an encoder, one slice at a time.

use std::ops::Range;

use baton_kernels::{HeadShape, Rotary, View};
use baton_media::{AudioLayout, Tile};
use baton_protocol::{TileRows, TileSlice};

use super::parts::{EncoderLayer, EncoderParts, PatchRows};
use super::plan::{EncoderPhase, TilePlan};
use super::{audio, gemma3, gemma4, idefics, llava, qwen, yi};
use crate::blocks::ForwardPass;
use crate::blocks::rotary::{RotaryTable, TokenPosition};
use crate::config::{EncoderKind, VisionConfig};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::share;
use crate::{Error, Result};

pub struct VisionEncoder {
    vision: VisionConfig,
    parts: EncoderParts,
    rotary: Option<RotaryTable>,
    /// Each rank's heads have these columns.
    head_columns: Vec<Range<usize>>,
    slice_rows: usize,
    /// These two have room for a whole tile in each lane, and keep their values between slices.
    residual: ScratchBuffer,
    qkv: ScratchBuffer,
    pixels: ScratchBuffer,
    angles: ScratchBuffer,
    attended: ScratchBuffer,
    gathered: ScratchBuffer,
    output: ScratchBuffer,
    lanes: Vec<LaneRows>,
}

struct LaneRows {
    first_row: usize,
    under_way: Option<(Tile, TilePlan)>,
}

fn load_parts(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<EncoderParts> {
    match vision.encoder {
        EncoderKind::Llava { projector_activation, projector_bias, has_newline } => {
            llava::load(loader, vision, text_hidden, projector_activation, projector_bias, has_newline)
        }
        EncoderKind::Yi => yi::load(loader, vision, text_hidden),
        EncoderKind::Audio { bands, channels } => audio::load(loader, vision, text_hidden, [bands, channels]),
        EncoderKind::Gemma3 => gemma3::load(loader, vision, text_hidden),
        EncoderKind::Gemma4 { positions, clipped, standardized } => {
            gemma4::load(loader, vision, text_hidden, positions, clipped, standardized)
        }
        EncoderKind::Idefics => idefics::load(loader, vision, text_hidden),
        EncoderKind::Qwen2 { .. } | EncoderKind::Qwen3 { .. } => qwen::load(loader, vision, text_hidden),
    }
}

impl VisionEncoder {
    /// A slice takes about as many patches as a step takes `prefill_tokens`.
    pub fn load(
        loader: &mut WeightLoader,
        vision: &VisionConfig,
        text_hidden: usize,
        prefill_tokens: usize,
    ) -> Result<Self> {
        let VisionConfig { hidden, heads, .. } = *vision;
        let (ranks, head_dim, patches) = (loader.shard.ranks, vision.head_dim(), vision.processor.patches());
        vision.check_ranks(ranks)?;
        let slice_rows = prefill_tokens.clamp(1, vision.most_rows()).next_multiple_of(patches.per_token());
        loader.rows = slice_rows;
        loader.attends(HeadShape::of_encoder(head_dim));
        let columns_of = |rank| share(heads, rank, ranks).start * head_dim..share(heads, rank, ranks).end * head_dim;
        let own_columns = columns_of(loader.shard.rank).len();
        let (mut lanes, mut rows) = (Vec::new(), 0);
        for tokens in vision.processor.lanes() {
            lanes.push(LaneRows { first_row: rows, under_way: None });
            rows += vision.class_rows() + tokens * patches.per_token();
        }
        Ok(Self {
            vision: vision.clone(),
            rotary: vision.rope.clone().map(RotaryTable::new),
            head_columns: (0..ranks).map(columns_of).collect(),
            slice_rows,
            residual: loader.buffer_of(ScratchSlot::Tile, rows, hidden),
            qkv: loader.buffer_of(ScratchSlot::TileHeads, rows, 3 * own_columns).bf16(),
            pixels: match vision.processor.audio() {
                Some(audio) => loader.buffer_of(ScratchSlot::Projected, AudioLayout::SECOND_FRAMES, audio.bands),
                None => loader.buffer(ScratchSlot::Projected, patches.values()),
            },
            angles: loader.buffer(ScratchSlot::Rotary, head_dim),
            attended: loader.buffer(ScratchSlot::Activated, hidden).bf16(),
            gathered: loader.buffer(ScratchSlot::Residual, hidden),
            output: loader.buffer_of(ScratchSlot::Delta, slice_rows / patches.per_token(), text_hidden),
            parts: load_parts(loader, vision, text_hidden)?,
            lanes,
        })
    }

    /// Goes on with the weights of `next`. Tiles that are under way stay so.
    pub fn take_weights(&mut self, next: Self) {
        self.parts = next.parts;
    }

    /// Runs one slice, which overwrites the decoder's buffers.
    pub fn encode(&mut self, pass: &mut ForwardPass, slice: &TileSlice) -> Result<Option<TileRows>> {
        pass.note_progress();
        let lane = match slice {
            TileSlice::First { width, frames, rgb } => {
                self.begin(Tile { width: *width, frames: *frames, rgb: rgb.clone() })?
            }
            TileSlice::Next { lane } => *lane,
        };
        let under_way = self.lanes.get_mut(lane).and_then(|lane| lane.under_way.take());
        let (tile, mut plan) = under_way.ok_or_else(|| Error::BadStep("no tile is being encoded".into()))?;
        let (phase, rows) = plan.slices.pop().expect("a finished plan is dropped");
        let mut made = None;
        match phase {
            EncoderPhase::Embed => self.embed(pass, &tile, &plan, rows)?,
            EncoderPhase::Heads(layer) => self.heads(pass, self.parts.layers[layer].as_ref(), &plan, rows)?,
            EncoderPhase::Attend(layer) => self.attend(pass, layer, &plan, rows)?,
            EncoderPhase::Project(added) => {
                let (mut values, is_last) = (self.project(pass, added, &plan, rows)?, plan.slices.is_empty());
                if is_last {
                    let processor = &self.vision.processor;
                    let computed = plan.by_token.len() / processor.patches().per_token();
                    let missing = processor.tokens(&tile).saturating_sub(computed) * self.output.columns;
                    values.extend(self.parts.ends.filler().iter().cycle().take(missing));
                }
                made = Some(TileRows { added, values, is_last });
            }
        }
        self.lanes[lane].under_way = (!plan.slices.is_empty()).then_some((tile, plan));
        Ok(made)
    }

    /// Plans a tile, and returns its lane.
    fn begin(&mut self, tile: Tile) -> Result<usize> {
        let processor = &self.vision.processor;
        let grid = processor.tile_grid(&tile).filter(|[columns, rows]| columns * rows <= processor.most_tokens());
        let grid = grid.ok_or_else(|| Error::BadStep("a tile's pixels do not fit the encoder".into()))?;
        let lane = processor.lane(&tile);
        let plan = TilePlan::new(&self.vision, grid, self.lanes[lane].first_row, self.slice_rows);
        self.lanes[lane].under_way = Some((tile, plan));
        Ok(lane)
    }

    fn embed(&self, pass: &mut ForwardPass, tile: &Tile, plan: &TilePlan, rows: Range<usize>) -> Result<()> {
        let (patches, format) = (patch_rows(plan, rows.clone()), self.vision.processor.patches());
        if let Some(audio) = self.vision.processor.audio() {
            let levels = pass.view(self.pixels, AudioLayout::SECOND_FRAMES);
            pass.backend.write(&audio.second(tile, rows.start / AudioLayout::SECOND_TOKENS), levels)?;
            return self.parts.ends.embed(pass, &patches, levels, whole_tile(pass, self.residual, plan).rows(rows));
        }
        let class_rows = self.vision.class_rows().saturating_sub(rows.start);
        let mut values = vec![0.0; class_rows * format.values()];
        patches.places[class_rows..].iter().for_each(|&place| format.append(tile, place, &mut values));
        let pixels = pass.view(self.pixels, rows.len());
        pass.backend.write(&values, pixels)?;
        self.parts.ends.embed(pass, &patches, pixels, whole_tile(pass, self.residual, plan).rows(rows))
    }

    fn heads(
        &self,
        pass: &mut ForwardPass,
        layer: &dyn EncoderLayer,
        plan: &TilePlan,
        rows: Range<usize>,
    ) -> Result<()> {
        let mut patches = patch_rows(plan, rows.clone());
        if let Some(rotary) = &self.rotary {
            let positions = patches.places.iter().map(|&[x, y]| TokenPosition { index: 0, axes: [0, y, x] });
            let table = pass.view(self.angles, rows.len());
            pass.backend.write(&rotary.rows(&Vec::from_iter(positions)), table)?;
            patches.rotary = Some(Rotary { table, start: 0, interleaved: false });
        }
        let [residual, qkv] = [self.residual, self.qkv].map(|buffer| whole_tile(pass, buffer, plan).rows(rows.clone()));
        layer.heads(pass, &patches, residual, qkv)
    }

    fn attend(&self, pass: &mut ForwardPass, layer: usize, plan: &TilePlan, rows: Range<usize>) -> Result<()> {
        let (qkv, attended) = (whole_tile(pass, self.qkv, plan), pass.view(self.attended, rows.len()));
        let own = attended.columns(self.head_columns[pass.links.shard.rank].clone());
        let [queries, keys, values] = [0, 1, 2].map(|part| qkv.head(part, 3, own.columns));
        let is_windowed = self.vision.windows.as_ref().is_some_and(|windows| !windows.full_layers.contains(&layer));
        let whole = 0..qkv.rows;
        for window in if is_windowed { &plan.windows[..] } else { std::slice::from_ref(&whole) } {
            let asking = window.start.max(rows.start)..window.end.min(rows.end);
            if !asking.is_empty() {
                let output = own.rows(asking.start - rows.start..asking.end - rows.start);
                let qkv = [queries.rows(asking), keys.rows(window.clone()), values.rows(window.clone())];
                pass.backend.attend_all(
                    qkv,
                    own.columns / self.vision.head_dim(),
                    self.vision.attention_scale,
                    output,
                )?;
            }
        }
        pass.links.all_gather(pass.backend, attended, &self.head_columns)?;
        self.parts.layers[layer].finish(pass, attended, whole_tile(pass, self.residual, plan).rows(rows))
    }

    fn project(
        &self,
        pass: &mut ForwardPass,
        tap: Option<usize>,
        plan: &TilePlan,
        rows: Range<usize>,
    ) -> Result<Vec<f32>> {
        let patches = pass.view(self.gathered, rows.len());
        let output = pass.view(self.output, rows.len() / self.vision.processor.patches().per_token());
        let residual = whole_tile(pass, self.residual, plan);
        pass.backend.gather(residual, &plan.by_token[rows], patches)?;
        self.parts.ends.project(pass, tap, patches, output)?;
        let mut values = vec![0.0; output.len()];
        pass.backend.fetch(output, &mut values)?;
        Ok(values)
    }
}

fn patch_rows(plan: &TilePlan, rows: Range<usize>) -> PatchRows<'_> {
    PatchRows { places: &plan.places[rows.clone()], rows, grid: plan.grid, rotary: None }
}

fn whole_tile(pass: &ForwardPass, buffer: ScratchBuffer, plan: &TilePlan) -> View {
    let end = plan.first_row + plan.places.len();
    pass.view(buffer, end).rows(plan.first_row..end)
}
