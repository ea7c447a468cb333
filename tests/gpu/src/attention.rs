//! Times one layer's attention, for a whole prompt and for decoding streams.

use anyhow::Result;
use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Attention, Backend, HeadShape, KvPlace, PageWork, SequenceRows};
use baton_kv::{KvType, PageId, PageLayout};
use serde_json::json;

use crate::report;
use crate::setup::Setup;
use crate::timing::{random_rows, seconds_a_round, wait_for};

/// `streams` sequences of `length` tokens, of which the last `rows` attend.
struct Load {
    check: &'static str,
    shape: HeadShape,
    kv_heads: usize,
    streams: usize,
    length: usize,
    rows: usize,
}

pub fn time(setup: &Setup) -> Result<()> {
    let sizes = &setup.sizes;
    let grouped = (["prefill attention", "decode attention"], sizes.model.head_shape(), sizes.model.kv_heads);
    let latent = sizes.other_heads().find(|shape| shape.value_dim == 0);
    let latent = latent.map(|shape| (["latent prefill attention", "latent decode attention"], shape, 1));
    let fp8 = HeadShape { kv_type: KvType::Fp8, ..grouped.1 };
    let fp8 = (["fp8 prefill attention", "fp8 decode attention"], fp8, grouped.2);
    for ([prefill, check], shape, kv_heads) in [grouped, fp8].into_iter().chain(latent) {
        let prefill = Load { check: prefill, shape, kv_heads, streams: 1, length: sizes.prefill, rows: sizes.prefill };
        let decode = |&streams| Load { check, shape, kv_heads, streams, length: sizes.context, rows: 1 };
        for load in [prefill].into_iter().chain(sizes.streams.iter().map(decode)) {
            report::attempt(load.check, &format!("{} streams", load.streams), || time_load(setup, &load));
        }
    }
    Ok(())
}

fn time_load(setup: &Setup, &Load { check, shape, kv_heads, streams, length, rows }: &Load) -> Result<()> {
    let (sizes, mut backend) = (&setup.sizes, setup.backend()?);
    let HeadShape { key_dim, value_dim, output_dim, group, kv_type } = shape;
    let bytes = streams * length * kv_heads * (key_dim + value_dim) * kv_type.bytes();
    let layout = PageLayout {
        page_tokens: PAGE_TOKENS,
        layers: sizes.rotation_bytes.div_ceil(bytes).max(1),
        kv_heads,
        key_dim,
        value_dim,
        kv_type,
    };
    let pages: Vec<_> = (0..(streams * layout.pages_for(length)) as u32).map(PageId).collect();
    let tables = || pages.chunks(layout.pages_for(length));
    backend.prepare(&setup.shapes(vec![shape]))?;
    backend.attach(layout, pages.len())?;

    let queries = random_rows(&mut backend, length.max(streams), kv_heads * group * key_dim)?;
    let keys = random_rows(&mut backend, length, kv_heads * key_dim)?;
    let values = (value_dim > 0).then(|| random_rows(&mut backend, length, kv_heads * value_dim)).transpose()?;
    for pages in tables() {
        backend
            .begin(PageWork { sequences: &[SequenceRows::new(0, length, &[pages.into()])], ..PageWork::default() })?;
        for layer in 0..layout.layers {
            backend.rotate_and_store(KvPlace::whole(layer), None, queries.rows(0..length), keys, values)?;
        }
        backend.submit()?;
        backend.complete()?;
    }

    let queries = queries.rows(0..streams * rows);
    let output = backend.allocate(queries.rows, kv_heads * group * output_dim)?.bf16();
    let scale = (key_dim as f32).sqrt().recip();
    let tables: Vec<_> = tables().map(|pages| [pages.into()]).collect();
    let sequences: Vec<_> = tables.iter().map(|table| SequenceRows::new(length - rows, rows, table)).collect();
    backend.begin(PageWork { sequences: &sequences, ..PageWork::default() })?;
    let round = seconds_a_round(sizes, |rounds| {
        for layer in (0..layout.layers).cycle().take(rounds * layout.layers) {
            let attention = Attention::new(KvPlace::whole(layer), group, scale);
            backend.attend(queries, &attention, output)?;
        }
        wait_for(&mut backend, output)
    })?;
    let seconds = round / layout.layers as f64;
    report::measured(check, json!({"by": "baton", "streams": streams, "bytes": bytes, "seconds": seconds}));
    Ok(())
}
