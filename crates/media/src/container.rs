//! Finds what the decoders pass over in an image's file: where it ends, and some of the places that hold its
//! orientation.

use image::ImageDecoder;
use image::metadata::Orientation;

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// Finds the orientation where Pillow looks for it: in EXIF, and failing that in XMP.
pub fn orientation(decoder: &mut impl ImageDecoder, file: &[u8]) -> Orientation {
    let early_exif = decoder.exif_metadata().ok().flatten();
    let exif = early_exif.as_deref().or_else(|| png_exif(file));
    // Some writers of WebP and PNG keep the prefix that the data has in a JPEG.
    exif.and_then(|exif| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif)))
        .or_else(|| xmp_orientation(&decoder.xmp_metadata().ok()??))
        .unwrap_or(Orientation::NoTransforms)
}

/// Finds a PNG's EXIF chunk, which the decoder reports only if it comes before the pixels.
fn png_exif(file: &[u8]) -> Option<&[u8]> {
    let mut chunks = file.strip_prefix(PNG_SIGNATURE)?;
    loop {
        let (length, rest) = chunks.split_first_chunk()?;
        let (kind, rest) = rest.split_first_chunk::<4>()?;
        let (data, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        if kind == b"eXIf" {
            return Some(data);
        }
        chunks = rest.get(size_of::<u32>()..)?;
    }
}

/// XMP may give the value as an attribute or as an element.
fn xmp_orientation(xmp: &[u8]) -> Option<Orientation> {
    String::from_utf8_lossy(xmp).split("tiff:Orientation").skip(1).find_map(|after| {
        let value = after.strip_prefix("=\"").or_else(|| after.strip_prefix('>'))?;
        Orientation::from_exif(value.get(..1)?.parse().ok()?)
    })
}

/// Whether the file reaches its end marker. The decoder would fill what is missing with grey.
pub fn jpeg_is_whole(file: &[u8]) -> bool {
    let mut rest = file;
    while let Some(start) = rest.iter().position(|&byte| byte == 0xff) {
        let length = match rest[start + 1..] {
            [0xd9, ..] => return true,
            // These are byte stuffing, padding, and the markers that have no segment.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => 1,
            // A segment is skipped whole, since it may hold a thumbnail with an end marker of its own.
            [_, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => return false,
        };
        rest = rest.get(start + length..).unwrap_or_default();
    }
    false
}
