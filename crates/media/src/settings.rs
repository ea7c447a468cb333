//! Reads a [`Processor`] from the files that transformers saves.

use image::imageops::FilterType;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::processor::TileLayout;
use crate::{Error, Processor, Result};

/// The files that [`Processor::from_files`] may ask for.
pub const CONFIG_FILES: [&str; 3] = ["config.json", "preprocessor_config.json", "processor_config.json"];

/// transformers scales no image past this.
const LONGEST_SIDE: u32 = 4096;

struct ConfigFile {
    file: &'static str,
    values: Value,
}

impl ConfigFile {
    fn parse(file: &'static str, bytes: Option<&[u8]>) -> Result<Self> {
        let values = bytes.map(baton_json::parse).transpose();
        let values = values.map_err(|error| Error::Config(format!("{file} is not JSON: {error}")))?;
        Ok(Self { file, values: values.unwrap_or_default() })
    }

    /// `key` may be a path with dots.
    fn value(&self, key: &str) -> &Value {
        key.split('.').fold(&self.values, |value, part| &value[part])
    }

    fn refuse(&self, key: &str) -> Error {
        Error::Config(format!("{}: {key} = {} is not supported", self.file, self.value(key)))
    }

    fn get<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        match self.value(key) {
            Value::Null => default.ok_or_else(|| Error::Config(format!("{}: {key} is missing", self.file))),
            value => T::deserialize(value).map_err(|_| self.refuse(key)),
        }
    }

    /// Refuses a switch that is set the other way.
    fn expect(&self, key: &str, implemented: bool) -> Result<()> {
        if self.get(key, Some(implemented))? == implemented { Ok(()) } else { Err(self.refuse(key)) }
    }

    fn side(&self, key: &str, default: Option<u32>) -> Result<u32> {
        Some(self.get(key, default)?).filter(|side| (1..=LONGEST_SIDE).contains(side)).ok_or_else(|| self.refuse(key))
    }

    /// Older files give a bare number where newer ones give an object.
    fn edge(&self, key: &str, member: &str) -> Result<u32> {
        if self.value(key).is_number() { self.side(key, None) } else { self.side(&format!("{key}.{member}"), None) }
    }
}

impl Processor {
    /// `None` for a model that takes no images. `file` gives the contents of those [`CONFIG_FILES`] that exist.
    pub fn from_files<'a>(file: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Option<Self>> {
        let [model, older, newer] = CONFIG_FILES.map(|name| ConfigFile::parse(name, file(name)));
        let model = model?;
        let read_layout = match model.value("model_type").as_str() {
            Some("idefics3") => grid,
            Some("llava") => crop,
            _ => return Ok(None),
        };
        let newer = newer?;
        let images = match newer.value("image_processor") {
            Value::Null => older?,
            section => ConfigFile { file: newer.file, values: section.clone() },
        };
        for switch in ["do_resize", "do_rescale", "do_normalize"] {
            images.expect(switch, true)?;
        }
        let tile = model.side("vision_config.image_size", Some(224))?;
        let patch = model.side("vision_config.patch_size", Some(32))?;
        let (layout, merged) = read_layout(&model, &images, tile)?;
        if !tile.is_multiple_of(patch * merged) {
            return Err(model.refuse("vision_config.patch_size"));
        }
        let placeholder = model.get("image_token_id", model.get("image_token_index", None).ok())?;
        let filter = match images.get("resample", None)? {
            1 => FilterType::Lanczos3,
            2 => FilterType::Triangle,
            3 => FilterType::CatmullRom,
            _ => return Err(images.refuse("resample")),
        };
        let rescale = images.get("rescale_factor", Some(1.0 / 255.0))?;
        let (mean, deviation) = (images.get("image_mean", None)?, images.get("image_std", None)?);
        Ok(Some(Self { layout, placeholder, tile, patch, merged, filter, rescale, mean, deviation }))
    }
}

/// SmolVLM's layout, and how many patches a side make one token.
fn grid(model: &ConfigFile, images: &ConfigFile, tile: u32) -> Result<(TileLayout, u32)> {
    if images.edge("max_image_size", "longest_edge")? != tile {
        return Err(images.refuse("max_image_size"));
    }
    let (longest, split) = (images.edge("size", "longest_edge")?, images.get("do_image_splitting", Some(true))?);
    Ok((TileLayout::Grid { longest, split }, model.side("scale_factor", Some(2))?))
}

/// LLaVA's layout, in which each patch is a token.
fn crop(_: &ConfigFile, images: &ConfigFile, tile: u32) -> Result<(TileLayout, u32)> {
    images.expect("do_center_crop", true)?;
    images.expect("do_pad", false)?;
    if (images.edge("crop_size", "width")?, images.edge("crop_size", "height")?) != (tile, tile) {
        return Err(images.refuse("crop_size"));
    }
    let shortest = images.edge("size", "shortest_edge")?;
    if shortest < tile { Err(images.refuse("size")) } else { Ok((TileLayout::Crop { shortest }, 1)) }
}
