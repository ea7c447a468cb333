//! Tests paged attention against a plain softmax.

use std::ops::Range;
use std::sync::Arc;

use baton_cpu::Isa;
use baton_kernels::tile::{PAGE_TOKENS, fp8_scale, from_fp8, key_index, to_fp8, value_index};
use baton_kernels::{Attention, KvPlace, PageWork, Rotary, SequenceRows};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use half::bf16;
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::attention_cases;
use crate::rig::{Rig, bits, dot, random, seeded, widened};

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    heads: usize,
    key_dim: usize,
    value_dim: usize,
    latent: bool,
    kv_type: KvType,
    settings: Attention,
}

const SETTINGS: Attention = Attention::new(KvPlace::whole(1), 3, 0.3);
const PLAIN: Case = Case {
    tokens: 531,
    heads: 6,
    key_dim: 64,
    value_dim: 64,
    latent: false,
    kv_type: KvType::Bf16,
    settings: SETTINGS,
};
const CASES: [Case; 5] = [
    PLAIN,
    Case {
        heads: 2,
        key_dim: 18,
        value_dim: 7,
        settings: Attention { group: 1, window: Some(37), ..SETTINGS },
        ..PLAIN
    },
    Case {
        heads: 1,
        value_dim: 80,
        settings: Attention { window: Some(290), soft_cap: Some(2.0), growth_start: Some(20), ..SETTINGS },
        ..PLAIN
    },
    Case {
        tokens: 270,
        heads: 5,
        key_dim: 40,
        value_dim: 24,
        latent: true,
        settings: Attention { group: 5, ..SETTINGS },
        ..PLAIN
    },
    Case { tokens: 77, heads: 4, settings: Attention { skipped_keys: 1, ..SETTINGS }, ..PLAIN },
];

/// One sequence's queries, keys and values, and the pages that it is given.
struct Stream {
    case: Case,
    qkv: [Vec<f32>; 3],
    pages: Vec<PageId>,
}

impl Case {
    fn layout(&self) -> PageLayout {
        let kv_heads = self.heads.div_ceil(self.settings.group);
        let value_dim = if self.latent { 0 } else { self.value_dim };
        PageLayout {
            page_tokens: PAGE_TOKENS,
            layers: 2,
            kv_heads,
            key_dim: self.key_dim,
            value_dim,
            kv_type: self.kv_type,
        }
    }

    fn widths(&self) -> [usize; 3] {
        let layout = self.layout();
        [self.heads * self.key_dim, layout.kv_heads * self.key_dim, layout.kv_heads * layout.value_dim]
    }

    fn streams(self) -> [Stream; 2] {
        let mut rng = seeded(self.tokens as u64);
        let count = self.tokens.div_ceil(PAGE_TOKENS);
        let mut pages: Vec<_> = (0..2 * count as u32).map(PageId).collect();
        pages.shuffle(&mut rng);
        [0, count].map(|first| Stream {
            case: self,
            qkv: self.widths().map(|width| random(&mut rng, self.tokens * width, 1.5)),
            pages: pages[first..first + count].to_vec(),
        })
    }

    /// Attaches pages that an earlier user left full of NaN.
    fn attach(&self, rig: &mut Rig) -> Arc<KvMemory> {
        let memory = rig.attach(self.layout(), 2 * self.tokens.div_ceil(PAGE_TOKENS)).unwrap();
        // SAFETY: the range is the whole memory, which nothing else uses yet.
        unsafe { memory.base().write_bytes(0xff, memory.bytes()) };
        memory
    }
}

impl Stream {
    fn expected(&self, causal: bool) -> Vec<f64> {
        let Case { tokens, heads, key_dim, value_dim, latent, settings, .. } = self.case;
        let ([queries, keys, values], [_, key_width, value_width]) = (&self.qkv, self.case.widths());
        let mut output = vec![0.0; tokens * heads * value_dim];
        for (index, (query, output)) in queries.chunks(key_dim).zip(output.chunks_mut(value_dim)).enumerate() {
            let end = if causal { index / heads + 1 } else { tokens };
            let kv_head = index % heads / settings.group;
            let mut total = 0.0;
            for token in end.saturating_sub(settings.window.unwrap_or(end)).max(settings.skipped_keys.min(end - 1))..end
            {
                let key = &keys[token * key_width + kv_head * key_dim..];
                let value = if latent { key } else { &values[token * value_width + kv_head * value_dim..] };
                let score = dot(query, key) * f64::from(settings.scale);
                let capped = settings.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                let growth =
                    settings.growth_start.map_or(1.0, |start| ((end - 1) as f64).log2() / (start as f64).log2());
                let weight = (capped * growth.max(1.0)).exp();
                total += weight;
                output.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
            }
            output.iter_mut().for_each(|sum| *sum /= total);
        }
        output
    }
}

fn step(rig: &mut Rig, copies: &[(PageId, PageId)], chunks: &[(&Stream, Range<usize>)]) -> Vec<f32> {
    let case = chunks[0].0.case;
    let sequence = |(stream, range): &(&'_ Stream, Range<usize>)| (range.start, range.len(), [stream.pages[..].into()]);
    let sequences: Vec<_> = chunks.iter().map(sequence).collect();
    let sequences: Vec<_> =
        sequences.iter().map(|(start, tokens, tables)| SequenceRows::new(*start, *tokens, tables)).collect();
    rig.begin(PageWork { copies, sequences: &sequences }).unwrap();
    let [queries, keys, values] = [0, 1, 2].map(|plane| {
        let width = case.widths()[plane];
        let rows = chunks.iter().flat_map(|(stream, range)| &stream.qkv[plane][range.start * width..range.end * width]);
        (width > 0).then(|| rig.put(&rows.copied().collect::<Vec<_>>(), width))
    });
    let queries = queries.unwrap();
    rig.rotate_and_store(case.settings.place, None, queries, keys.unwrap(), values).unwrap();
    let output = rig.blank(queries.rows, case.heads * case.value_dim);
    rig.attend(queries, &case.settings, output).unwrap();
    rig.get(output)
}

#[test]
fn attention_matches_plain_arithmetic() {
    for case in CASES {
        let [stream, _] = case.streams();
        let expected = stream.expected(true);
        for isa in Isa::available() {
            let mut rig = Rig::new(isa, 2);
            case.attach(&mut rig);
            let output = step(&mut rig, &[], &[(&stream, 0..case.tokens)]);
            let output = rig.put(&output, case.value_dim);
            // With bfloat16 instructions the softmax weights are rounded too.
            rig.assert_near(
                output,
                &expected,
                if matches!(isa, Isa::Avx512Bf16 | Isa::NeonBf16) { 4e-3 } else { 1e-5 },
                &format!("{case:?}"),
            );
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_chunk_batch_and_thread_count() {
    let mut rng = seeded(7);
    for (case, isa) in CASES.into_iter().flat_map(|case| Isa::available().into_iter().map(move |isa| (case, isa))) {
        let ([stream, mate], width) = (case.streams(), case.heads * case.value_dim);
        let mut rig = Rig::new(isa, 1);
        case.attach(&mut rig);
        let whole = bits(&step(&mut rig, &[], &[(&stream, 0..case.tokens)]));
        for threads in [1, 3] {
            let mut rig = Rig::new(isa, threads);
            case.attach(&mut rig);
            let (mut done, mut mate_done) = (0, 0);
            while done < case.tokens {
                let end = case.tokens.min(done + [1, 1, 1, 2, 5, 16, 70][rng.random_range(0..7)]);
                let mate_end = case.tokens.min(mate_done + rng.random_range(0..3));
                let output = step(&mut rig, &[], &[(&mate, mate_done..mate_end), (&stream, done..end)]);
                let same = bits(&output[(mate_end - mate_done) * width..]) == whole[done * width..end * width];
                assert!(same, "{isa}, {threads} threads, tokens {done}..{end} of {case:?}");
                (done, mate_done) = (end, mate_end);
            }
        }
    }
}

/// The chunks are both few and many rows, since the two read FP8 in different ways.
#[test]
fn fp8_gives_the_bits_of_bf16_pages_that_hold_the_rounded_elements() {
    let whole_lines = Case { tokens: 50, key_dim: 48, value_dim: 32, ..CASES[3] };
    for case in CASES.into_iter().chain([whole_lines]) {
        let (fp8, [mut stream, _]) = (Case { kv_type: KvType::Fp8, ..case }, case.streams());
        let mut rng = seeded(9);
        for (plane, dim) in [(1, case.key_dim), (2, case.value_dim)] {
            for head in stream.qkv[plane].chunks_mut(dim) {
                let size = 2f32.powi(rng.random_range(-5..2));
                head.iter_mut().for_each(|element| *element *= size);
            }
        }
        let mut rounded = Stream { case, qkv: stream.qkv.clone(), pages: stream.pages.clone() };
        for (plane, dim) in [(1, case.key_dim), (2, case.value_dim)] {
            for head in rounded.qkv[plane].chunks_mut(dim) {
                let scale = fp8_scale(head);
                head.iter_mut().for_each(|it| *it = bf16::from_bits(from_fp8(to_fp8(*it, scale), scale)).to_f32());
            }
        }
        for (isa, threads) in Isa::available().into_iter().zip([3, 1].into_iter().cycle()) {
            let mut rig = Rig::new(isa, threads);
            case.attach(&mut rig);
            let expected = bits(&step(&mut rig, &[], &[(&rounded, 0..case.tokens)]));
            fp8.attach(&mut rig);
            let (mut found, mut done) = (Vec::new(), 0);
            while done < case.tokens {
                let end = case.tokens.min(done + [1, 1, 1, 2, 5, 16, 70][rng.random_range(0..7)]);
                found.extend(step(&mut rig, &[], &[(&stream, done..end)]));
                done = end;
            }
            assert!(bits(&found) == expected, "{isa}, {fp8:?}");
        }
    }
}

#[test]
fn an_fp8_chunk_writes_only_its_own_codes_and_scales_in_the_documented_order() {
    let case = Case { kv_type: KvType::Fp8, ..PLAIN };
    let ([stream, _], layout) = (case.streams(), case.layout());
    assert_eq!(layout.head_bytes(), 2 * (16 * 64 + 16));
    for mut rig in Rig::all(1) {
        let memory = case.attach(&mut rig);
        step(&mut rig, &[], &[(&stream, 13..19)]);
        let mut expected = vec![0xff; memory.bytes()];
        for (token, head) in (13..19).flat_map(|token| [(token, 0), (token, 1)]) {
            let cell = &mut expected[stream.pages[token / 16].index() * layout.page_bytes()..];
            let cell = &mut cell[layout.head_range(1, head)];
            let [key, value] = [1, 2].map(|plane| &stream.qkv[plane][token * 128 + head * 64..][..64]);
            (cell[2048 + token % 16], cell[2064 + token % 16]) = (fp8_scale(key), fp8_scale(value));
            for dim in 0..64 {
                cell[key_index(token % 16, dim)] = to_fp8(key[dim], fp8_scale(key));
                cell[1024 + value_index(token % 16, dim, 64)] = to_fp8(value[dim], fp8_scale(value));
            }
        }
        // SAFETY: the range is the whole memory, and the step is over.
        assert!(unsafe { std::slice::from_raw_parts(memory.base(), expected.len()) } == expected);
    }
}

#[test]
fn a_copied_page_continues_its_sequence() {
    let [stream, mut fork] = PLAIN.streams();
    fork.qkv = stream.qkv.clone();
    fork.pages[0] = stream.pages[0];
    let mut rig = Rig::new(Isa::best(), 1);
    PLAIN.attach(&mut rig);
    step(&mut rig, &[], &[(&stream, 0..21)]);
    let output = step(&mut rig, &[(stream.pages[1], fork.pages[1])], &[(&stream, 21..22), (&fork, 21..22)]);
    let (original, forked) = output.split_at(output.len() / 2);
    assert_eq!(original, forked);
}

#[test]
fn a_chunk_writes_only_its_own_positions_in_the_documented_order() {
    let ([stream, _], layout) = (PLAIN.streams(), PLAIN.layout());
    for mut rig in Rig::all(1) {
        let memory = PLAIN.attach(&mut rig);
        step(&mut rig, &[], &[(&stream, 13..19)]);
        let mut expected = vec![0xffff; memory.bytes() / 2];
        for (token, column) in (13..19).flat_map(|token| (0..128).map(move |column| (token, column))) {
            let tiles =
                (stream.pages[token / 16].index() * layout.page_bytes() + layout.head_range(1, column / 64).start) / 2;
            let stored = |plane: usize| bf16::from_f32(stream.qkv[plane][token * 128 + column]).to_bits();
            expected[tiles + key_index(token % 16, column % 64)] = stored(1);
            expected[tiles + 16 * 64 + value_index(token % 16, column % 64, 64)] = stored(2);
        }
        // SAFETY: the range is the whole memory, and the step is over.
        assert!(unsafe { std::slice::from_raw_parts(memory.base().cast::<u16>(), expected.len()) } == expected);
    }
}

#[test]
fn an_encoder_attends_in_both_directions() {
    let case = Case {
        tokens: 281,
        heads: 2,
        key_dim: 72,
        value_dim: 72,
        settings: Attention { group: 1, ..SETTINGS },
        ..PLAIN
    };
    let [stream, _] = case.streams();
    let expected = stream.expected(false);
    for mut rig in Rig::all(2) {
        let (qkv, output) = (stream.qkv.each_ref().map(|values| rig.put(values, 144)), rig.blank(case.tokens, 144));
        rig.attend_all(qkv, case.heads, case.settings.scale, output).unwrap();
        rig.assert_near(output, &expected, 4e-3, "encoder");
        for rows in [0..1, 70..77, 20..270] {
            let some = rig.blank(rows.len(), 144);
            rig.attend_all([qkv[0].rows(rows.clone()), qkv[1], qkv[2]], case.heads, case.settings.scale, some).unwrap();
            assert!(rig.get(some) == rig.get(output.rows(rows.clone())), "{rows:?}");
        }
    }
}

#[test]
fn rotary_turns_the_chosen_pairs_of_queries_and_keys() {
    let (rows, start, pairs) = (3, 6, 21);
    let [stream, _] = Case { tokens: rows, ..PLAIN }.streams();
    let table = random(&mut seeded(8), rows * 2 * pairs, 1.0);
    for (interleaved, mut rig) in [false, true].into_iter().flat_map(|order| Rig::all(1).map(move |rig| (order, rig))) {
        PLAIN.attach(&mut rig);
        let tables = [stream.pages[..].into()];
        let sequences = &[SequenceRows::new(0, rows, &tables)];
        rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
        let views = [0, 1, 2].map(|plane| rig.put(&stream.qkv[plane], PLAIN.widths()[plane]));
        let rotary = Rotary { table: rig.put(&table, 2 * pairs), start, interleaved };
        rig.rotate_and_store(KvPlace::whole(0), Some(rotary), views[0], views[1], Some(views[2])).unwrap();
        for (view, values) in views.into_iter().zip(&stream.qkv).take(2) {
            let mut expected = widened(values);
            for (index, head) in expected.chunks_mut(64).enumerate() {
                let angles = widened(&table[index * 64 / view.columns * 2 * pairs..]);
                for pair in 0..pairs {
                    let [x, y] =
                        if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pairs + pair] }.map(|i| start + i);
                    let (cos, sin) = (angles[pair], angles[pairs + pair]);
                    (head[x], head[y]) = (head[x] * cos - head[y] * sin, head[y] * cos + head[x] * sin);
                }
            }
            rig.assert_near(view, &expected, 1e-6, "rotary");
            let alone = rig.put(values, view.columns);
            rig.rotate(alone, 64, rotary).unwrap();
            assert!(rig.get(alone) == rig.get(view));
        }
    }
}

#[test]
fn layers_with_sinks_and_bidirectional_ranges_share_cells() {
    for kv_type in [KvType::Bf16, KvType::Fp8] {
        Rig::all(3).for_each(|mut rig| attention_cases::assert_layers_share_cells(&mut rig, kv_type));
    }
}

#[test]
fn places_and_ranges_that_do_not_fit_are_refused() {
    attention_cases::assert_bad_places_and_ranges_are_refused(&mut Rig::new(Isa::best(), 1));
}
