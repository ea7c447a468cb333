//! Puts a tile's patches in order, and cuts the work on them into slices.

use std::ops::Range;

use baton_media::AudioLayout;

use crate::config::VisionConfig;

/// A phase goes over all rows before the next one begins, because attention needs every key.
#[derive(Clone, Copy, Debug)]
pub enum EncoderPhase {
    Embed,
    /// This computes a layer's queries, keys and values.
    Heads(usize),
    /// This runs the rest of a layer.
    Attend(usize),
    /// This makes the tokens, or the features of the tap with this index.
    Project(Option<usize>),
}

pub struct TilePlan {
    /// The tile's lane begins at this row of the buffers that outlast a slice.
    pub first_row: usize,
    /// The tile has this many columns and rows of patches.
    pub grid: [usize; 2],
    /// Each row's patch has this column and row. A class token's row comes first, and repeats the first patch's.
    pub places: Vec<[usize; 2]>,
    /// The rows of each window are consecutive.
    pub windows: Vec<Range<usize>>,
    /// This lists the patches' rows token by token, with the tokens in reading order.
    pub by_token: Vec<u32>,
    /// The slices that are left, with the next one last. The ranges of a projection are in `by_token`.
    pub slices: Vec<(EncoderPhase, Range<usize>)>,
}

impl TilePlan {
    /// `tokens` are the tile's columns and rows of tokens, and `slice_rows` is a multiple of a token's patches.
    pub fn new(vision: &VisionConfig, tokens: [usize; 2], first_row: usize, slice_rows: usize) -> Self {
        let (merged, class_rows) = (vision.processor.patches().merged, vision.class_rows());
        let grid @ [columns, rows] = tokens.map(|count| count * merged);
        let side = vision.windows.as_ref().map_or(usize::MAX, |windows| windows.side);
        let window = |&[x, y]: &[usize; 2]| (y / side, x / side);
        let mut places = vec![[0, 0]; class_rows];
        places.extend((0..columns * rows).map(|patch| [patch % columns, patch / columns]));
        places.sort_by_key(window);

        let mut end = 0;
        let windows = places.chunk_by(|a, b| window(a) == window(b)).map(|patches| {
            end += patches.len();
            end - patches.len()..end
        });
        let windows = windows.collect();
        let mut by_token = vec![0; columns * rows];
        for (row, [x, y]) in places.iter().enumerate().skip(class_rows) {
            let token = y / merged * tokens[0] + x / merged;
            by_token[(token * merged + y % merged) * merged + x % merged] = row as u32;
        }

        let mut phases = vec![EncoderPhase::Embed];
        for layer in 0..vision.layers {
            phases.extend([EncoderPhase::Heads(layer), EncoderPhase::Attend(layer)]);
            let tap = vision.taps.iter().position(|&tapped| tapped == layer);
            phases.extend(tap.map(|tap| EncoderPhase::Project(Some(tap))));
        }
        phases.push(EncoderPhase::Project(None));
        let slices = phases.into_iter().flat_map(|phase| {
            let count = if matches!(phase, EncoderPhase::Project(_)) { by_token.len() } else { places.len() };
            // The convolutions over one second of audio are about as much work as a slice of a layer.
            let convolves = matches!(phase, EncoderPhase::Embed) && vision.processor.audio().is_some();
            let step = if convolves { AudioLayout::SECOND_TOKENS } else { slice_rows };
            (0..count).step_by(step).map(move |first| (phase, first..count.min(first + step)))
        });
        let mut slices: Vec<_> = slices.collect();
        slices.reverse();
        Self { first_row, grid, places, windows, by_token, slices }
    }
}
