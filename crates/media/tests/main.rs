mod towers;

use std::io::Cursor;

use baton_media::{Error, MAX_IMAGE_BYTES, MAX_IMAGES, MediaKind, Processor, Result};
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::webp::WebPEncoder;
use image::{DynamicImage, GrayImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::{Value, json};

const PLACEHOLDER: u32 = 9;

fn configured(config: Value, changes: Value) -> Result<Option<Processor>> {
    let mut images = json!({
        "size": 16, "crop_size": 16, "max_image_size": 16, "resample": 3, "image_mean": [0, 0, 0], "image_std": [1, 1, 1],
    });
    changes.as_object().unwrap().iter().for_each(|(key, value)| images[key] = value.clone());
    let files = [("config.json", config.to_string()), ("preprocessor_config.json", images.to_string())];
    Processor::from_files(|name| files.iter().find(|file| file.0 == name).map(|file| file.1.as_bytes()))
}

fn model(model_type: &str) -> Value {
    json!({"model_type": model_type, "image_token_id": PLACEHOLDER, "vision_config": {"image_size": 16, "patch_size": 8}})
}

fn llava() -> Processor {
    configured(model("llava"), json!({})).unwrap().unwrap()
}

fn qwen(changes: Value) -> Processor {
    let config = json!({"model_type": "qwen2_5_vl", "image_token_id": PLACEHOLDER, "vision_config": {}});
    configured(config, changes).unwrap().unwrap()
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Black, with a red top left quarter.
fn marked() -> RgbImage {
    RgbImage::from_fn(32, 32, |x, y| Rgb([if x < 16 && y < 16 { 255 } else { 0 }, 0, 0]))
}

/// How red each quarter is, in reading order, rounded to 0 or 1.
fn red_quarters(file: &[u8]) -> Vec<u8> {
    let processor = llava();
    let tile = processor.tiles(MediaKind::Image, file, None, || true).unwrap().remove(0);
    let redness = |place| {
        let mut patch = Vec::new();
        processor.patches().append(&tile, place, &mut patch);
        (patch[..64].iter().sum::<f32>() / 64.0).round() as u8
    };
    [[0, 0], [1, 0], [0, 1], [1, 1]].map(redness).into()
}

#[track_caller]
fn assert_refused(prompt: &[u32], files: &[Vec<u8>], naming: &str) {
    let result = llava().expand(prompt, files, |_| Vec::new());
    assert!(matches!(&result, Err(Error::Input(text)) if text.contains(naming)), "{result:?} does not name {naming}");
}

#[test]
fn png_jpeg_and_webp_are_read() {
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP] {
        assert_eq!(red_quarters(&encoded(marked(), format)), [1, 0, 0, 0], "{format:?}");
    }
}

fn exif(orientation: u8) -> Vec<u8> {
    [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[orientation, 0, 0, 0, 0, 0, 0, 0][..]].concat()
}

/// A JPEG with one more APP1 segment.
fn with_segment(jpeg: &[u8], data: &[u8]) -> Vec<u8> {
    [&jpeg[..2], &[0xff, 0xe1], &(data.len() as u16 + 2).to_be_bytes(), data, &jpeg[2..]].concat()
}

#[test]
fn a_jpeg_is_turned_as_its_exif_says() {
    for (orientation, expected) in [(1, [1, 0, 0, 0]), (6, [0, 1, 0, 0]), (3, [0, 0, 0, 1]), (8, [0, 0, 1, 0])] {
        let mut file = Vec::new();
        let mut encoder = JpegEncoder::new(&mut file);
        encoder.set_exif_metadata(exif(orientation)).unwrap();
        encoder.encode_image(&marked()).unwrap();
        assert_eq!(red_quarters(&file), expected, "orientation {orientation}");
    }
}

#[test]
fn an_orientation_is_found_wherever_pillow_finds_it() {
    let mut webp = Vec::new();
    let mut encoder = WebPEncoder::new_lossless(&mut webp);
    encoder.set_exif_metadata([b"Exif\0\0", &exif(6)[..]].concat()).unwrap();
    marked().write_with_encoder(encoder).unwrap();

    let mut early = Vec::new();
    let mut encoder = PngEncoder::new(&mut early);
    encoder.set_exif_metadata(exif(6)).unwrap();
    marked().write_with_encoder(encoder).unwrap();
    // A chunk has 12 bytes besides its data, and the last one has no data.
    let chunk = &early[early.windows(4).position(|kind| kind == b"eXIf").unwrap() - 4..][..12 + exif(6).len()];
    let plain = encoded(marked(), ImageFormat::Png);
    let (pixels, end) = plain.split_at(plain.len() - 12);

    let jpeg = encoded(marked(), ImageFormat::Jpeg);
    let xmp =
        |tag: &str| with_segment(&jpeg, format!("http://ns.adobe.com/xap/1.0/\0<rdf:Description {tag}").as_bytes());
    let files = [webp, [pixels, chunk, end].concat(), xmp("tiff:Orientation=\"6\"/>"), xmp("><tiff:Orientation>6<")];
    for (index, file) in files.iter().enumerate() {
        assert_eq!(red_quarters(file), [0, 1, 0, 0], "file {index}");
    }
    let both = with_segment(&files[2], &[b"Exif\0\0", &exif(1)[..]].concat());
    assert_eq!(red_quarters(&both), [1, 0, 0, 0]);
}

#[test]
fn a_jpeg_that_is_cut_anywhere_is_refused_and_one_with_a_trailer_is_not() {
    let plain = encoded(marked(), ImageFormat::Jpeg);
    // A thumbnail brings an end marker of its own.
    let whole = with_segment(&plain, &plain);
    for kept in 3..whole.len() {
        assert_refused(&[PLACEHOLDER], &[whole[..kept].to_vec()], "cannot be decoded");
    }
    assert_eq!(red_quarters(&[&whole[..], b"a phone's video \xff\xe1"].concat()), [1, 0, 0, 0]);
}

#[test]
fn what_is_transparent_becomes_white() {
    let picture = RgbaImage::from_fn(32, 32, |x, _| Rgba([0, 0, 0, if x < 16 { 0 } else { 255 }]));
    assert_eq!(red_quarters(&encoded(picture, ImageFormat::Png)), [1, 0, 1, 0]);
}

#[test]
fn each_placeholder_becomes_its_image() {
    let file = encoded(marked(), ImageFormat::Png);
    let expanded = llava().expand(&[PLACEHOLDER, 1, PLACEHOLDER], &[&file, &file], |_| Vec::new()).unwrap();
    assert_eq!(expanded.tokens, [9, 9, 9, 9, 1, 9, 9, 9, 9]);
    assert_eq!(expanded.spans, [0..4, 5..9]);
}

#[test]
fn the_tokens_of_any_shape_match_its_tiles() {
    let grid = configured(model("idefics3"), json!({"size": 64})).unwrap().unwrap();
    for (width, height) in [(1, 1), (1, 200), (200, 1), (16, 17), (33, 8), (64, 64), (65, 49), (100, 399)] {
        let file = encoded(GrayImage::new(width, height), ImageFormat::Png);
        for processor in [&grid, &llava(), &qwen(json!({"min_pixels": 3136, "max_pixels": 9000}))] {
            let expanded = processor.expand(&[PLACEHOLDER], &[&file], |_| Vec::new()).unwrap();
            let tiles = processor.tiles(MediaKind::Image, &file, expanded.grids[0], || true).unwrap();
            let tokens = tiles.iter().map(|tile| processor.patches().tokens(tile));
            assert_eq!(expanded.tokens.len(), tokens.sum::<usize>());
        }
    }
}

#[test]
fn qwen_rounds_sizes_as_transformers_does() {
    let processor = qwen(json!({"size": {"shortest_edge": 3136, "longest_edge": 1003520}}));
    // These grids come from transformers' `smart_resize`. Sides of 70 and 98 pixels are ties.
    let grids = [
        ((1, 1), (2, 2)),
        ((200, 1), (29, 1)),
        ((13, 40), (2, 4)),
        ((70, 98), (2, 4)),
        ((640, 480), (23, 17)),
        ((1920, 1080), (47, 26)),
        ((3024, 4032), (30, 41)),
        ((20000, 101), (503, 2)),
    ];
    for (size, grid) in grids {
        assert_eq!(processor.grid(size), Some(grid), "{size:?}");
    }
}

#[test]
fn no_image_has_more_tokens_than_the_encoder_has_room_for() {
    let sides = [1, 2, 13, 14, 15, 41, 100, 199, 200, 350, 499, 1000, 2799, 7000, 20_000, 99_800];
    for (least, most) in [(1, 1), (3136, 3136), (3136, 50_000), (200_000, 200_000), (3136, 12_845_056)] {
        let processor = qwen(json!({"min_pixels": least, "max_pixels": most}));
        assert!(processor.most_tokens() <= 4096);
        let sizes = sides.iter().flat_map(|&short| sides.map(|long| (long, short)));
        for size in sizes.filter(|&(long, short)| (short..=200 * short).contains(&long)) {
            let (columns, rows) = processor.grid(size).unwrap();
            assert!((1..=processor.most_tokens()).contains(&((columns * rows) as usize)), "{size:?} within {most}");
        }
    }
}

#[test]
fn an_image_must_have_the_grid_of_its_tokens() {
    let processor = qwen(json!({"min_pixels": 1, "max_pixels": 9000}));
    let file = encoded(GrayImage::new(56, 28), ImageFormat::Png);
    let fits =
        [Some((2, 1)), Some((1, 2)), None].map(|grid| processor.tiles(MediaKind::Image, &file, grid, || true).is_ok());
    assert_eq!(fits, [true, false, false]);
}

#[test]
fn bad_images_are_refused_with_the_cause() {
    let good = encoded(marked(), ImageFormat::Png);
    // The size in a JPEG's frame header is all that a small file needs to claim gigabytes.
    let mut huge = encoded(marked(), ImageFormat::Jpeg);
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..frame + 9].copy_from_slice(&[0x30, 0, 0x30, 0]);
    let refusals = [
        (Vec::new(), "not PNG, JPEG or WebP"),
        (b"GIF89a\x01\0\x01\0".to_vec(), "not PNG, JPEG or WebP"),
        (good[..good.len() / 2].to_vec(), "cannot be decoded"),
        ([&good[..], &vec![0; MAX_IMAGE_BYTES]].concat(), "bytes"),
        (huge, "12288x12288"),
        (encoded(GrayImage::new(201, 1), ImageFormat::Png), "200 times"),
    ];
    for (file, naming) in refusals {
        assert_refused(&[PLACEHOLDER], &[file], naming);
    }
    assert_refused(&[PLACEHOLDER; 2], std::slice::from_ref(&good), "2 image placeholders for 1 images");
    assert_refused(&[PLACEHOLDER; MAX_IMAGES + 1], &vec![good; MAX_IMAGES + 1], "the most is 32");
}

#[test]
fn preprocessing_that_is_not_implemented_is_refused_by_name() {
    assert!(configured(model("llama"), json!({})).unwrap().is_none());
    for (key, value) in [("do_pad", json!(true)), ("resample", json!(4)), ("crop_size", json!(20)), ("size", json!(0))]
    {
        let error = configured(model("llava"), json!({key: value})).unwrap_err();
        assert!(matches!(&error, Error::Config(text) if text.contains(key)), "{error}");
    }
}

#[test]
fn gemma_3s_blank_lines_merge_with_the_line_breaks_beside_them() {
    let mut config = model("gemma3");
    (config["boi_token_index"], config["eoi_token_index"], config["mm_tokens_per_image"]) =
        (json!(7), json!(8), json!(1));
    let processor = configured(config, json!({})).unwrap().unwrap();
    // Token 100 + n is a run of n line breaks.
    let encode = |text: &str| text.as_bytes().chunks(31).map(|run| 100 + run.len() as u32).collect();
    let expanded = processor.expand_measured(&[1, 101, 7, 7, 131, 101, 2], &[(5, 5); 2], encode).unwrap();
    assert_eq!(expanded.tokens, [1, 103, 7, PLACEHOLDER, 8, 104, 7, PLACEHOLDER, 8, 131, 103, 2]);
    assert_eq!(expanded.spans, [2..5, 6..9]);
}

/// The grids are those that transformers' `get_aspect_ratio_preserving_size` gives.
#[test]
fn gemma_4_scales_every_image_to_its_budget() {
    let config = json!({"model_type": "gemma4", "vision_config": {}});
    let processor = configured(config, json!({"max_soft_tokens": 70})).unwrap().unwrap();
    for (size, grid) in [
        ((1, 1), (8, 8)),
        ((640, 480), (9, 7)),
        ((700, 1000), (7, 10)),
        ((4000, 3000), (9, 7)),
        ((1000, 100), (26, 2)),
        ((1000, 10), (70, 1)),
        ((12, 900), (1, 70)),
    ] {
        assert_eq!(processor.grid(size), Some(grid), "{size:?}");
    }
}
