//! Compares LLaVA-NeXT's and Qwen3-ASR's preprocessing, at their published sizes, with figures from transformers.

use std::collections::HashSet;

use baton_media::{MediaKind, Processor};
use serde_json::json;

use crate::{PLACEHOLDER, configured};

fn llava_next(canvases: serde_json::Value) -> baton_media::Result<Option<Processor>> {
    let config =
        json!({"model_type": "llava_next", "image_token_index": PLACEHOLDER, "image_grid_pinpoints": canvases});
    configured(config, json!({"size": 336, "crop_size": 336}))
}

fn qwen3_asr() -> Processor {
    configured(json!({"model_type": "qwen3_asr"}), json!({})).unwrap().unwrap()
}

fn bytes(samples: impl IntoIterator<Item = f32>) -> Vec<u8> {
    samples.into_iter().flat_map(f32::to_le_bytes).collect()
}

#[test]
fn llava_next_picks_canvases_and_counts_tokens_as_transformers_does() {
    let processor = llava_next(json!(null)).unwrap().unwrap();
    let sizes = [
        ((1, 1), (2, 1), 1176),
        ((640, 480), (2, 2), 2340),
        ((480, 640), (2, 2), 2352),
        ((672, 336), (2, 1), 1752),
        ((672, 337), (2, 2), 1752),
        ((1920, 1080), (2, 2), 1948),
        ((1000, 300), (3, 1), 2182),
        ((123, 999), (1, 3), 1224),
        ((200, 1), (2, 1), 576),
        ((1, 200), (2, 1), 600),
    ];
    for (size, canvas, tokens) in sizes {
        let expanded = processor.expand_measured(&[PLACEHOLDER], &[size], |_| Vec::new()).unwrap();
        assert_eq!((expanded.grids[0], expanded.tokens.len()), (Some(canvas), tokens), "{size:?}");

        // Every position gets an embedding that exists, and only a newline is used twice.
        let runs = processor.runs(MediaKind::Image, &expanded.tokens, 0..tokens, Some(canvas));
        assert!(runs.iter().flat_map(|run| run.positions.clone()).eq(0..tokens), "{size:?}");
        let mut seen = HashSet::new();
        for run in runs {
            assert!(run.tile <= (canvas.0 * canvas.1) as usize);
            let mut own = (run.first_token..).take(run.positions.len());
            assert!(own.all(|token| token == 576 || token < 576 && seen.insert((run.tile, token))), "{size:?}");
        }
    }
}

#[test]
fn llava_next_refuses_canvases_that_it_cannot_fill_or_tell_the_margins_of() {
    for canvases in [json!([]), json!([[0, 336]]), json!([[336, 500]]), json!([[3360, 3360]]), json!([[1680, 336]])] {
        assert!(llava_next(canvases).unwrap_err().to_string().contains("image_grid_pinpoints"));
    }
}

#[test]
fn a_clip_has_as_many_tokens_as_in_transformers() {
    let processor = qwen3_asr();
    let audio = processor.audio().unwrap();
    for (samples, tokens) in [(1, 7), (8000, 7), (15_999, 13), (16_160, 14), (17_440, 15), (128_160, 105)] {
        assert_eq!(audio.tokens(samples).unwrap(), vec![151_676; tokens], "{samples}");
        let tiles = processor.tiles(MediaKind::Audio, &vec![0; 4 * samples], None, || true).unwrap();
        assert_eq!(tiles.iter().map(|tile| processor.tile_grid(tile).unwrap()[0]).sum::<usize>(), tokens, "{samples}");
    }
    assert_eq!(audio.tokens(audio.most_samples()).unwrap().len(), 7800);
}

#[test]
fn a_spectrogram_is_transformers_and_has_the_same_bits_everywhere() {
    let processor = qwen3_asr();
    let sawtooth = (0..131_500_u64).map(|at| ((at * at / 700 + at * 37) % 256) as f32 / 256.0 - 0.5);
    let tiles = processor.tiles(MediaKind::Audio, &bytes(sawtooth.chain([0.0; 500])), None, || true).unwrap();
    assert_eq!(Vec::from_iter(tiles.iter().map(|tile| tile.width)), [800, 25]);
    // Each is a frame, a band and its level. The last is silent, and so lies on the floor that the loudest one sets.
    let levels = [
        (0, 0, 0.73636),
        (0, 127, 0.51274),
        (1, 5, 0.54101),
        (250, 40, 0.5066),
        (799, 90, 0.13258),
        (800, 1, 0.71059),
        (820, 64, 0.5518),
        (824, 30, -0.59915),
    ];
    for (frame, band, level) in levels {
        let ours = processor.audio().unwrap().second(&tiles[frame / 800], frame % 800 / 100)[frame % 100 * 128 + band];
        assert!((ours - level).abs() < 2e-5, "{ours} in frame {frame}, band {band}");
    }
    // Workers share pages by the name of a clip, so these bits must not change from one release to the next.
    let all = tiles.iter().flat_map(|tile| tile.rgb.iter());
    assert_eq!(
        all.fold(0_u64, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into())),
        18_308_052_044_784_525_702
    );
}

#[test]
fn bad_audio_is_refused_with_the_cause() {
    let processor = qwen3_asr();
    let refusals = [
        (Vec::new(), "too short"),
        (bytes([0.0, f32::NAN]), "not numbers"),
        (bytes([f32::MAX]), "out of range"),
        (vec![0; 4 * (processor.audio().unwrap().most_samples() + 1)], "600 seconds"),
    ];
    for (samples, cause) in refusals {
        assert!(processor.tiles(MediaKind::Audio, &samples, None, || true).unwrap_err().to_string().contains(cause));
    }
    assert!(processor.tiles(MediaKind::Audio, &bytes([0.5]), None, || false).is_err());
    assert!(!processor.takes(MediaKind::Image) && !crate::llava().takes(MediaKind::Audio));
}
