//! Writes a second checkpoint of a model, as a step of training would.

use std::path::Path;
use std::{fs, io};

use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Copies the files of a model's folder into `to`, which is created, and changes the mantissa of every float in its
/// tensors. Shapes and magnitudes stay, and each seed gives other weights.
pub fn retrained(from: &Path, to: &Path, seed: u64) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_file() {
            let mut bytes = fs::read(entry.path())?;
            if entry.path().extension().is_some_and(|extension| extension == "safetensors") {
                change_floats(&mut bytes, seed)?;
            }
            fs::write(to.join(entry.file_name()), bytes)?;
        } else if from.ends_with("vit") || entry.file_name() == "vit" {
            // Yi-VL keeps its encoder's settings in a folder within this one.
            retrained(&entry.path(), &to.join(entry.file_name()), seed)?;
        }
    }
    Ok(())
}

fn change_floats(file: &mut [u8], seed: u64) -> io::Result<()> {
    let (header_bytes, metadata) = SafeTensors::read_metadata(file).map_err(io::Error::other)?;
    let data = &mut file[size_of::<u64>() + header_bytes..];
    for info in metadata.tensors().into_values() {
        // These are the byte and the bits that change a value by up to a half.
        let (width, byte, bits) = match info.dtype {
            Dtype::BF16 => (2, 0, 0x3f),
            Dtype::F16 => (2, 1, 0x01),
            Dtype::F32 => (4, 2, 0x3f),
            _ => continue,
        };
        // The changes depend on the shape and not on the name, so that a stored copy of a tied head stays a copy.
        let mut state = xxh3_64_with_seed(format!("{:?}", info.shape).as_bytes(), seed);
        for value in data[info.data_offsets.0..info.data_offsets.1].chunks_mut(width) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Zeros and infinities have meanings of their own.
            if !matches!(value[width - 1] & 0x7f, 0 | 0x7c..) {
                value[byte] ^= (state >> 56) as u8 & bits;
            }
        }
    }
    Ok(())
}
