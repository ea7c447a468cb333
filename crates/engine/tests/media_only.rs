//! An engine without the decoder encodes media as the whole model does.

use baton_engine::{Checkpoint, Engine, EngineOptions, TileEmbeddings};
use baton_fixtures::Fixture;
use baton_media::{Processor, Tile};
use baton_protocol::{MediaKind, TileSlice};

use crate::options;

fn first_tile(fixture: &Fixture, processor: &Processor) -> Tile {
    let (kind, data, grid) = if processor.takes(MediaKind::Audio) {
        (MediaKind::Audio, (0..16_000).flat_map(|at| (at as f32 / 9.0).sin().to_le_bytes()).collect(), None)
    } else {
        let image = fixture.cases.iter().find_map(|case| case.image.as_ref()).unwrap();
        let file = std::fs::read(fixture.folder.join(&image.file)).unwrap();
        let grid = processor.grid(baton_media::measure(&file).unwrap());
        (MediaKind::Image, file, grid)
    };
    processor.tiles(kind, &data, grid, || true).unwrap().remove(0)
}

fn encode(engine: &mut dyn Engine, processor: &Processor, tile: &Tile) -> Vec<Vec<u32>> {
    let mut embeddings = TileEmbeddings::new(processor.tokens(tile), engine.info().hidden_size);
    let mut slice = TileSlice::First { width: tile.width, frames: tile.frames, rgb: tile.rgb.clone() };
    while !embeddings.extend(engine.encode(slice).unwrap()) {
        slice = TileSlice::Next { lane: processor.lane(tile) };
    }
    embeddings.parts().map(|part| part.iter().map(|value| value.to_bits()).collect()).collect()
}

/// The engines share their packed weights where they can, so this also shows that neither takes the other's.
fn assert_encodes_alike(name: &str, options: EngineOptions) {
    let fixture = Fixture::named(name);
    let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
    let processor = checkpoint.image_processor().unwrap();
    let [mut alone, mut whole] = [true, false].map(|media_only| {
        baton_engine::load(&checkpoint, &EngineOptions { media_only, share_weights: true, ..options.clone() }).unwrap()
    });
    assert_eq!((&alone.info().weights, &alone.info().arithmetic), (&whole.info().weights, &whole.info().arithmetic));
    assert_eq!(alone.info().pages, 1);
    let tile = first_tile(&fixture, &processor);
    let parts = encode(alone.as_mut(), &processor, &tile);
    assert!(parts == encode(whole.as_mut(), &processor, &tile), "{name}");
    assert!(parts.iter().all(|part| part.len() == processor.tokens(&tile) * whole.info().hidden_size), "{name}");
}

#[test]
fn every_kind_of_encoder_gives_the_same_bits_without_its_decoder() {
    for name in ["llava", "llava_next", "idefics3", "gemma3", "gemma4", "qwen2_5_vl", "qwen3_5_vision", "qwen3_asr"] {
        assert_encodes_alike(name, options());
    }
}

#[test]
fn so_does_one_on_a_gpu() {
    assert_encodes_alike("llava", crate::cuda::options());
}
