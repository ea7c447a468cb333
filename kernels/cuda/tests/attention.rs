//! Compares paged attention with the CPU.

use std::ops::Range;
use std::sync::Arc;

use baton_cuda::CudaOptions;
use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Attention, KvPlace, Norm, NormKind, PageWork, Result, Rotary, SequenceRows, View};
use baton_kv::{BlockTable, KvMemory, KvType, PageId, PageLayout};
use rand::RngExt;

use crate::attention_cases;
use crate::gpu::{assert_near, compare, cpu, cramped_gpu, gpu, open, options};
use crate::rig::{Rig, bits, random, seeded};

/// Queries and softmax weights are rounded to bfloat16.
pub const TOLERANCE: f32 = 1e-2;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub tokens: usize,
    heads: usize,
    key_dim: usize,
    output_dim: usize,
    latent: bool,
    kv_type: KvType,
    /// The first dimension, the number of pairs, and whether they are neighbours.
    rotary: (usize, usize, bool),
    settings: Attention,
    /// What the names of the variants that suit it end in.
    pub kernels: &'static str,
}

const SETTINGS: Attention = Attention::new(KvPlace::whole(1), 3, 0.2);
pub const SHORT: Case = Case {
    tokens: 53,
    heads: 6,
    key_dim: 32,
    output_dim: 32,
    latent: false,
    kv_type: KvType::Bf16,
    rotary: (0, 16, false),
    settings: SETTINGS,
    kernels: "_64",
};
pub const CASES: [Case; 6] = [
    SHORT,
    Case { tokens: 531, heads: 1, settings: Attention { group: 1, ..SETTINGS }, ..SHORT },
    Case {
        key_dim: 18,
        output_dim: 6,
        rotary: (2, 7, true),
        settings: Attention { place: KvPlace::whole(3), window: Some(21), ..SETTINGS },
        ..SHORT
    },
    Case {
        tokens: 300,
        heads: 2,
        settings: Attention { window: Some(30), soft_cap: Some(2.0), growth_start: Some(20), ..SETTINGS },
        ..SHORT
    },
    Case {
        tokens: 37,
        heads: 19,
        key_dim: 168,
        output_dim: 136,
        latent: true,
        rotary: (136, 16, true),
        settings: Attention { group: 19, ..SETTINGS },
        kernels: "latent",
        ..SHORT
    },
    Case { heads: 4, output_dim: 80, kernels: "_128", settings: Attention { skipped_keys: 1, ..SETTINGS }, ..SHORT },
];
/// Heads that fill their kernels or nearly, most of them over two segments.
pub const WIDE_CASES: [Case; 4] = [
    Case { key_dim: 128, output_dim: 128, kernels: "_128", ..LONG },
    Case {
        key_dim: 250,
        output_dim: 252,
        kernels: "_256",
        settings: Attention { window: Some(150), ..LONG.settings },
        ..LONG
    },
    Case {
        key_dim: 576,
        output_dim: 512,
        latent: true,
        kernels: "latent",
        settings: Attention { window: Some(70), ..LONG.settings },
        ..LONG
    },
    Case { tokens: 75, key_dim: 512, output_dim: 512, kernels: "_512", ..LONG },
];
/// These take every FP8 kernel, full and part empty, and the defining one where values are ragged.
pub const FP8_CASES: [Case; 9] = [
    Case { key_dim: 64, output_dim: 64, ..SHORT }.fp8(),
    CASES[2].fp8(),
    CASES[3].fp8(),
    CASES[4].fp8(),
    CASES[5].fp8(),
    Case { tokens: 75, ..WIDE_CASES[0] }.fp8(),
    Case { tokens: 75, output_dim: 248, ..WIDE_CASES[1] }.fp8(),
    Case { tokens: 75, ..WIDE_CASES[2] }.fp8(),
    WIDE_CASES[3].fp8(),
];
/// Each comes with its window. In the last, a query's first page can also be the one with stale tokens.
pub const WINDOWED: [(Case, usize); 4] = [
    (CASES[2], 21),
    (CASES[3], 30),
    (Case { tokens: 90, ..CASES[3] }.fp8(), 30),
    (Case { settings: Attention { window: Some(5), ..SETTINGS }, ..SHORT }, 5),
];
pub const TWO_STEPS: Case = Case { tokens: 80, heads: 1, settings: LONG.settings, ..CASES[4] };
const LONG: Case = Case { tokens: 263, heads: 1, settings: Attention { group: 1, ..SETTINGS }, ..SHORT };

/// Some tokens of a sequence, whose inputs are a function of `text` and position.
#[derive(Clone)]
pub struct Chunk {
    pub text: u64,
    pub sequence: u64,
    pub positions: Range<usize>,
    pub pages: Vec<PageId>,
    /// The block table leaves out this many of the pages.
    pub first: usize,
}

impl Case {
    const fn fp8(self) -> Self {
        Self { kv_type: KvType::Fp8, ..self }
    }

    fn layout(&self) -> PageLayout {
        let (kv_heads, key_dim) = (self.heads.div_ceil(self.settings.group), self.key_dim);
        let value_dim = if self.latent { 0 } else { self.output_dim };
        PageLayout { page_tokens: PAGE_TOKENS, layers: 2, kv_heads, key_dim, value_dim, kv_type: self.kv_type }
    }

    pub fn pages(&self) -> usize {
        self.layout().pages_for(self.tokens)
    }

    /// Attaches pages for three texts, which an earlier user left full of NaN.
    pub fn attach(&self, rig: &mut Rig) -> Arc<KvMemory> {
        let memory = rig.attach(self.layout(), 3 * self.pages()).unwrap();
        overwrite(&memory, &vec![0xff; memory.bytes()]);
        memory
    }

    /// The texts' pages are interleaved, last first.
    pub fn chunk(&self, text: u64, positions: Range<usize>) -> Chunk {
        Chunk {
            text,
            sequence: text,
            first: 0,
            positions,
            pages: (0..self.pages() as u32).rev().map(|page| PageId(3 * page + text as u32)).collect(),
        }
    }

    /// The columns of queries, keys, values, rotary table and output.
    fn widths(&self) -> [usize; 5] {
        let PageLayout { kv_heads, key_dim, value_dim, .. } = self.layout();
        [
            self.heads * key_dim,
            kv_heads * key_dim,
            kv_heads * value_dim,
            2 * self.rotary.1,
            self.heads * self.output_dim,
        ]
    }

    pub fn buffer(&self, rig: &mut Rig, rows: usize) -> View {
        rig.allocate(rows, self.widths().iter().sum()).unwrap()
    }

    /// Begins a step and attends in it, asking for each output row as a hidden state.
    pub fn attend(&self, rig: &mut Rig, buffer: View, work: PageWork, chunks: &[Chunk]) -> Result<()> {
        let tables = |Chunk { pages, first, .. }: &Chunk| {
            // A group before the one that attends has the next text's pages.
            let next = |page: &PageId| PageId(page.0 / 3 * 3 + (page.0 + 1) % 3);
            let earlier = (self.settings.place.layer >= 2).then(|| pages.iter().map(next).collect());
            Vec::from_iter(earlier.into_iter().chain([BlockTable { first: *first, pages: pages[*first..].into() }]))
        };
        let tables: Vec<_> = chunks.iter().map(tables).collect();
        let rows = |(Chunk { sequence, positions, .. }, tables)| SequenceRows {
            sequence: (sequence, 0),
            ..SequenceRows::new(positions.start, positions.len(), tables)
        };
        let sequences: Vec<_> = chunks.iter().cloned().zip(tables.iter().map(Vec::as_slice)).map(rows).collect();
        rig.begin(PageWork { sequences: &sequences, ..work })?;
        let seeds = chunks.iter().flat_map(|chunk| chunk.positions.clone().map(|at| chunk.text << 32 | at as u64));
        // Neighbouring tokens get different FP8 scales.
        let size = |seed: u64| if self.kv_type == KvType::Fp8 { 0.5f32.powi((seed % 5) as i32 - 1) } else { 1.0 };
        let inputs: Vec<f32> = seeds.flat_map(|seed| random(&mut seeded(seed), buffer.columns, size(seed))).collect();
        let mut rest = buffer.rows(0..inputs.len() / buffer.columns);
        rig.write(&inputs, rest).unwrap();
        let [queries, keys, values, table, output] = self.widths().map(|width| {
            let part = rest.columns(0..width);
            rest = rest.columns(width..rest.columns);
            part
        });
        let rotary = Rotary { table, start: self.rotary.0, interleaved: self.rotary.2 };
        rig.rotate_and_store(KvPlace::whole(0), None, queries, keys, (!self.latent).then_some(values)).unwrap();
        rig.rotate_and_store(self.settings.place, Some(rotary), queries, keys, (!self.latent).then_some(values))
            .unwrap();
        rig.attend(queries, &self.settings, output)?;
        let read = baton_protocol::OutputSpec { hidden: true, ..Default::default() };
        rig.compute_outputs(None, output, &(0..output.rows).map(|row| (row, &read)).collect::<Vec<_>>())
    }

    pub fn step(&self, rig: &mut Rig, work: PageWork, chunks: &[Chunk]) -> Vec<f32> {
        let buffer = self.buffer(rig, chunks.iter().map(|chunk| chunk.positions.len()).sum());
        self.attend(rig, buffer, work, chunks).unwrap();
        rig.submit().unwrap();
        outputs(rig)
    }

    /// Runs text 0 in one chunk.
    pub fn whole(&self, rig: &mut Rig) -> (Vec<f32>, Arc<KvMemory>) {
        let memory = self.attach(rig);
        (self.step(rig, PageWork::default(), &[self.chunk(0, 0..self.tokens)]), memory)
    }
}

pub fn outputs(rig: &mut Rig) -> Vec<f32> {
    rig.complete().unwrap().into_iter().flat_map(|output| output.hidden.unwrap()).collect()
}

fn all_pages(memory: &KvMemory) -> impl Iterator<Item = PageId> + use<> {
    (0..memory.pages() as u32).map(PageId)
}

pub fn contents(memory: &Arc<KvMemory>) -> Vec<u8> {
    all_pages(memory).flat_map(|page| memory.read(page).unwrap().to_vec().unwrap()).collect()
}

pub fn overwrite(memory: &Arc<KvMemory>, bytes: &[u8]) {
    assert_eq!(bytes.len(), memory.bytes());
    for (page, bytes) in all_pages(memory).zip(bytes.chunks(memory.layout().page_bytes())) {
        memory.write(page).unwrap().copy_from(0, bytes).unwrap();
    }
}

fn compare_attention(case: Case) {
    let [(found, memory), (expected, cpu_memory)] = [gpu(), cpu()].map(|mut rig| case.whole(&mut rig));
    assert_near(&found, &expected, TOLERANCE, case);
    // The inputs have few enough bits that rotating them is exact.
    assert!(contents(&memory) == contents(&cpu_memory), "{case:?} leaves other pages than the CPU does");
}

#[test]
fn attention_and_its_pages_match_the_cpu() {
    CASES.into_iter().chain(WIDE_CASES).for_each(compare_attention);
}

#[test]
fn fp8_attention_and_its_pages_match_the_cpu() {
    FP8_CASES.into_iter().for_each(compare_attention);
}

#[test]
pub fn heads_are_normalized_before_they_are_rotated_and_stored() {
    // Three threads take a head, so some heads lie across two warps.
    let case = Case { tokens: 5, heads: 90, key_dim: 18, output_dim: 20, rotary: (2, 7, false), ..SHORT };
    for (kind, is_shared) in [(NormKind::Rms, true), (NormKind::Layer, false)] {
        compare(kind, TOLERANCE, |rig| {
            let (rng, chunk) = (&mut seeded(3), case.chunk(0, 0..case.tokens));
            case.attach(rig);
            let [queries, keys, values, table, output] =
                case.widths().map(|width| rig.put(&random(rng, 5 * width, 1.0), width));
            let norms = [queries, keys].map(|heads| {
                let columns = if is_shared { case.key_dim } else { heads.columns };
                Norm {
                    kind,
                    width: case.key_dim,
                    epsilon: 0.25,
                    weight: rig.put(&random(rng, columns, 2.0), columns),
                    bias: None,
                }
            });
            let tables = [chunk.pages[..].into()];
            let sequences = &[SequenceRows::new(0, case.tokens, &tables)];
            rig.begin(PageWork { sequences, ..PageWork::default() }).unwrap();
            rig.norm_and_store(
                case.settings.place,
                &norms,
                Rotary { table, start: 2, interleaved: false },
                [queries, keys, values],
            )
            .unwrap();
            rig.attend(queries, &case.settings, output).unwrap();
            [rig.get(queries), rig.get(output)].concat()
        });
    }
}

#[test]
fn a_row_has_the_same_bits_in_any_chunk_and_batch() {
    let rng = &mut seeded(1);
    for case in CASES.into_iter().chain([FP8_CASES[0], FP8_CASES[3]]) {
        let (whole, width) = (bits(&case.whole(&mut gpu()).0), case.heads * case.output_dim);
        for mut rig in [gpu(), cramped_gpu()] {
            case.attach(&mut rig);
            let mut done = 0;
            for step in 0.. {
                let end = case.tokens.min(done + [1, 1, 2, 5, 16, case.tokens / 4][rng.random_range(0..6)]);
                let chunks = [case.chunk(1, step..step + 1), case.chunk(0, done..end)];
                let found = bits(&case.step(&mut rig, PageWork::default(), &chunks));
                assert!(found[width..] == whole[done * width..end * width], "tokens {done}..{end} of {case:?}");
                done = end;
                if done == case.tokens {
                    break;
                }
            }
        }
    }
}

#[test]
fn decoding_in_segments_has_the_same_bits_as_a_chunk() {
    for case in [CASES[1], CASES[3], FP8_CASES[2]] {
        let mut rig = gpu();
        let (whole, width) = (bits(&case.whole(&mut rig).0), case.heads * case.output_dim);
        for positions in [255..256, 256..257, 250..262, case.tokens - 1..case.tokens] {
            let found = case.step(&mut rig, PageWork::default(), &[case.chunk(0, positions.clone())]);
            assert!(bits(&found) == whole[positions.start * width..positions.end * width], "{positions:?} of {case:?}");
        }
    }
}

#[test]
fn an_encoder_matches_the_cpu() {
    let scene = |rig: &mut Rig| {
        let rng = &mut seeded(2);
        let (qkv, output) = ([(); 3].map(|()| rig.put(&random(rng, 261 * 54, 1.5), 54)), rig.blank(261, 54));
        let rotary = Rotary { table: rig.put(&random(rng, 261 * 12, 1.0), 12), start: 4, interleaved: false };
        rig.rotate(qkv[1], 18, rotary).unwrap();
        rig.attend_all(qkv, 3, 0.3, output).unwrap();
        let some = rig.blank(7, 54);
        rig.attend_all([qkv[0].rows(70..77), qkv[1], qkv[2]], 3, 0.3, some).unwrap();
        assert!(rig.get(some) == rig.get(output.rows(70..77)));
        rig.get(output)
    };
    compare("encoder", TOLERANCE, scene);
    assert!(scene(&mut gpu()) == scene(&mut cramped_gpu()));
}

#[test]
fn decode_and_prefill_each_have_their_kernel() {
    let (case, mut rig) = (CASES[1], gpu());
    case.attach(&mut rig);
    let mut kernels = |chunks: &[Chunk]| {
        let (_, kernels) = baton_cuda::profile(|| case.step(&mut rig, PageWork::default(), chunks)).unwrap();
        kernels.into_iter().map(|kernel| kernel.name).filter(|name| name.starts_with("attend")).collect::<Vec<_>>()
    };
    assert_eq!(kernels(&[case.chunk(0, 0..514)]), ["attend_prefill_64"]);
    assert_eq!(kernels(&[case.chunk(0, 514..515), case.chunk(1, 0..40)]), ["attend_decode_64", "attend_prefill_64"]);
    // One block of a prefill kernel would go through all the keys alone.
    assert_eq!(kernels(&[case.chunk(0, 514..531)]), ["attend_decode_64"]);
}

#[test]
fn layers_with_sinks_and_bidirectional_ranges_share_cells() {
    attention_cases::assert_layers_share_cells(&mut gpu(), KvType::Bf16);
    attention_cases::assert_layers_share_cells(&mut gpu(), KvType::Fp8);
    let defining = CudaOptions { variants: Some(Vec::new()), ..options() };
    attention_cases::assert_layers_share_cells(&mut open(&defining), KvType::Bf16);
}

#[test]
fn places_and_ranges_that_do_not_fit_are_refused() {
    attention_cases::assert_bad_places_and_ranges_are_refused(&mut gpu());
}
