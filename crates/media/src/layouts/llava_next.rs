//! LLaVA-NeXT shows an image twice: stretched to one tile, and then in its own shape on a canvas of several tiles.
//!
//! The canvas's tokens are read row by row across its tiles. Those that show only its margins are left out, and a
//! learned newline ends each row. The encoder gives that newline as one more token of every tile.

use image::{RgbImage, imageops};
use serde_json::json;

use super::layout::{Preprocessing, Resize, SquareTile, TileLayout};
use crate::Result;
use crate::settings::ConfigFile;

const CANVASES: &str = "image_grid_pinpoints";
/// This bounds the memory that an image's pixels take.
const MOST_TILES: usize = 36;

#[derive(Debug)]
struct AnyResolution {
    tile: SquareTile,
    image_token: u32,
    /// Each canvas has this many columns and rows of tiles.
    canvases: Vec<(u32, u32)>,
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    let usual = json!([[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]);
    let model = model.with_defaults(json!({
        CANVASES: usual, "image_token_index": 32000, "vision_config": {"image_size": 336, "patch_size": 14},
    }));
    let (tile, patches) = SquareTile::read(&model, images, 1)?;
    tile.check_unchanged(images)?;
    let sizes: Vec<[u32; 2]> = model.get(CANVASES, None)?;
    if images.get(CANVASES, Some(sizes.clone()))? != sizes {
        return Err(images.refuse(CANVASES));
    }
    let canvases = sizes.iter().map(|[height, width]| (width / tile.side, height / tile.side)).collect();
    let layout = AnyResolution { tile, image_token: Preprocessing::image_token(&model)?, canvases };
    let is_whole = sizes.iter().flatten().all(|side| side.is_multiple_of(tile.side));
    if sizes.is_empty() || !is_whole || !layout.canvases.iter().all(|&canvas| layout.can_use(canvas)) {
        return Err(model.refuse(CANVASES));
    }
    Preprocessing::new(&model, layout, patches).map(Some)
}

impl AnyResolution {
    /// Returns a canvas's columns and rows of tokens.
    fn tokens_of(&self, (columns, rows): (u32, u32)) -> [usize; 2] {
        [columns, rows].map(|tiles| tiles as usize * self.tile.tokens.isqrt())
    }

    /// A worker tells an image's margins from its number of tokens, so no two margins may give the same number.
    fn can_use(&self, canvas: (u32, u32)) -> bool {
        let [columns, rows] = self.tokens_of(canvas);
        (1..=MOST_TILES).contains(&(canvas.0 as usize * canvas.1 as usize))
            && (1..rows).all(|kept| !(kept * (columns + 1)).is_multiple_of(rows))
    }

    /// Returns the canvas that keeps most of the image's pixels, and of those the first of the smallest.
    fn canvas(&self, (width, height): (u32, u32)) -> (u32, u32) {
        let rank = |&(columns, rows): &(u32, u32)| {
            let (across, down) = self.scales((width, height), (columns, rows));
            let [scaled_width, scaled_height] = [width, height].map(|side| (f64::from(side) * across.min(down)) as u64);
            let kept = (scaled_width * scaled_height).min(u64::from(width) * u64::from(height));
            (std::cmp::Reverse(kept), columns * rows)
        };
        self.canvases.iter().copied().min_by_key(rank).expect("there is a canvas")
    }

    /// Returns the factors that would make an image as wide, and as high, as a canvas.
    fn scales(&self, (width, height): (u32, u32), (columns, rows): (u32, u32)) -> (f64, f64) {
        let scale = |tiles: u32, pixels: u32| f64::from(tiles * self.tile.side) / f64::from(pixels);
        (scale(columns, width), scale(rows, height))
    }

    /// Returns the columns and rows of a canvas's tokens that lie within the image's margins.
    fn kept(&self, size: (u32, u32)) -> [usize; 2] {
        let ([columns, rows], width, height) = (self.tokens_of(self.canvas(size)), size.0 as usize, size.1 as usize);
        let between_margins = |all: usize, shown: usize| all - (all - shown) / 2 * 2;
        if width * rows > height * columns {
            [columns, between_margins(rows, height * columns / width)]
        } else {
            [between_margins(columns, width * rows / height), rows]
        }
    }
}

impl TileLayout for AnyResolution {
    fn most_tokens(&self) -> usize {
        self.tile.tokens
    }

    fn grid(&self, size: (u32, u32)) -> Option<(u32, u32)> {
        Some(self.canvas(size))
    }

    fn varies(&self) -> bool {
        false
    }

    fn tile_tokens(&self, _: Option<(u32, u32)>) -> usize {
        self.tile.tokens + 1
    }

    /// No tile's tokens stand together, so they all count as one marker.
    fn markers(&self, size: (u32, u32), _: &dyn Fn(&str) -> Vec<u32>) -> Vec<Vec<u32>> {
        let [columns, rows] = self.kept(size);
        vec![vec![self.image_token; self.tile.tokens + rows * (columns + 1)]]
    }

    fn order(&self, grid: Option<(u32, u32)>, tokens: usize) -> Option<Vec<[usize; 2]>> {
        let canvas = grid.filter(|grid| self.canvases.contains(grid))?;
        let (all @ [all_columns, all_rows], side) = (self.tokens_of(canvas), self.tile.tokens.isqrt());
        let shapes = (0..=all_rows).map(|rows| [all_columns, rows]);
        let mut shapes = shapes.chain((0..all_columns).map(|columns| [columns, all_rows]));
        let kept = shapes.find(|[columns, rows]| self.tile.tokens + rows * (columns + 1) == tokens)?;
        let [xs, ys] = [0, 1].map(|axis| (all[axis] - kept[axis]) / 2..(all[axis] + kept[axis]) / 2);
        let mut order = Vec::from_iter((0..self.tile.tokens).map(|token| [0, token]));
        for y in ys {
            let source = |x: usize| [1 + y / side * canvas.0 as usize + x / side, y % side * side + x % side];
            order.extend(xs.clone().map(source));
            // The tile at hand gives the newline, so that no other need be kept for it.
            order.push([order[order.len() - 1][0], self.tile.tokens]);
        }
        Some(order)
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let (size @ (width, height), side) = (image.dimensions(), self.tile.side);
        let (columns, rows) = self.canvas(size);
        let (across, down) = self.scales(size, (columns, rows));
        let scaled = |pixels: u32, scale: f64, most: u32| ((f64::from(pixels) * scale).ceil() as u32).min(most);
        let mut canvas = RgbImage::new(columns * side, rows * side);
        let fitted = if across < down {
            (canvas.width(), scaled(height, across, canvas.height()))
        } else {
            (scaled(width, down, canvas.width()), canvas.height())
        };
        let (left, top) = ((canvas.width() - fitted.0) / 2, (canvas.height() - fitted.1) / 2);
        imageops::replace(&mut canvas, &resize(&image, fitted)?, left.into(), top.into());
        let mut tiles = vec![resize(&image, (side, side))?];
        tiles.extend((0..columns * rows).map(|at| self.tile.at(&canvas, at % columns * side, at / columns * side)));
        Ok(tiles)
    }
}
