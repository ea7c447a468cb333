//! LLaVA scales an image until its short side fits, and its middle is the one tile. Each patch is a token.

use image::RgbImage;

use super::layout::{Preprocessing, Resize, SquareTile, TileLayout};
use crate::Result;
use crate::settings::ConfigFile;

#[derive(Debug)]
struct CentreCrop {
    tile: SquareTile,
    shortest: u32,
}

pub fn read(model: &ConfigFile, images: &ConfigFile) -> Result<Option<Preprocessing>> {
    let (tile, patches) = SquareTile::read(model, images, 1)?;
    images.expect("do_center_crop", true)?;
    images.expect("do_pad", false)?;
    if (images.edge("crop_size", "width")?, images.edge("crop_size", "height")?) != (tile.side, tile.side) {
        return Err(images.refuse("crop_size"));
    }
    let shortest = images.edge("size", "shortest_edge")?;
    if shortest < tile.side {
        return Err(images.refuse("size"));
    }
    Preprocessing::new(model, CentreCrop { tile, shortest }, patches).map(Some)
}

impl TileLayout for CentreCrop {
    fn most_tokens(&self) -> usize {
        self.tile.tokens
    }

    fn cut(&self, image: RgbImage, resize: Resize) -> Result<Vec<RgbImage>> {
        let (short, side) = (u64::from(image.width().min(image.height())), self.tile.side);
        let scaled = |pixels: u32| (u64::from(pixels) * u64::from(self.shortest) / short) as u32;
        let image = resize(&image, (scaled(image.width()), scaled(image.height())))?;
        Ok(vec![self.tile.at(&image, (image.width() - side) / 2, (image.height() - side) / 2)])
    }
}
