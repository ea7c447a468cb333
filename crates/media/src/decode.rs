//! Decodes an untrusted file into upright RGB pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};

use crate::{Error, Result, container};

pub const MAX_IMAGE_BYTES: usize = 20 << 20;
pub const MAX_IMAGE_PIXELS: u64 = 50_000_000;
/// Scaling the short side of a thinner image up to a tile would take unbounded memory.
pub const MAX_ASPECT_RATIO: u64 = 200;

pub fn decode(file: &[u8]) -> Result<RgbImage> {
    let (mut image, orientation) = decode_as_stored(file)?;
    image.apply_orientation(orientation);
    Ok(if image.color().has_alpha() { over_white(image) } else { image.into_rgb8() })
}

/// The width and height of the upright image. It is decoded in full, so that this fails whenever `decode` would.
pub fn measure(file: &[u8]) -> Result<(u32, u32)> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    Ok(match decode_as_stored(file)? {
        (image, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) => (image.height(), image.width()),
        (image, _) => (image.width(), image.height()),
    })
}

fn decode_as_stored(file: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let refuse = |problem: String| Err(Error::Input(problem));
    if file.len() > MAX_IMAGE_BYTES {
        return refuse(format!("the image has {} bytes; the most is {MAX_IMAGE_BYTES}", file.len()));
    }
    let Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) = image::guess_format(file) else {
        return refuse("the image is not PNG, JPEG or WebP".into());
    };
    let damaged = |error: ImageError| Error::Input(format!("the image cannot be decoded: {error}"));
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(damaged)?;

    check_shape("image", decoder.dimensions())?;
    if format == ImageFormat::Jpeg && !container::jpeg_is_whole(file) {
        return refuse("the image cannot be decoded: the JPEG is cut short".into());
    }
    let orientation = container::orientation(&mut decoder, file);
    Ok((DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation))
}

pub fn check_shape(noun: &str, (width, height): (u32, u32)) -> Result<()> {
    let refuse = |rule: String| Err(Error::Input(format!("the {noun} is {width}x{height}; {rule}")));
    let (short, long) = (u64::from(width.min(height)), u64::from(width.max(height)));
    if short == 0 || short * long > MAX_IMAGE_PIXELS {
        return refuse(format!("it may have from 1 to {MAX_IMAGE_PIXELS} pixels"));
    }
    if long > short * MAX_ASPECT_RATIO {
        return refuse(format!("one side may be {MAX_ASPECT_RATIO} times the other"));
    }
    Ok(())
}

/// Lays the image over white. Dropping alpha instead would hide black text on a transparent ground.
fn over_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}
