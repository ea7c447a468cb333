//! Runs small pieces of a forward pass on the GPU and on the reference back end, and compares the results.

use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{
    Activation, Attention, Backend, ByteWeights, CellHeads, ChosenKeys, Compression, Convolution, ConvolutionInputs,
    Entries, Epilogue, Error, FloatType, Floats, Fp4, Int4, Int4Packing, KeyIndex, KeyPooling, KvPlace, Lookup,
    MatrixId, MatrixPart, MatrixRecurrence, NgramHead, NgramTables, Norm, NormKind, PageWork, RecurrentHeads, Result,
    Rotary, Routing, RowToken, SequenceRows, Sparsity, StatePlace, Storage, StreamBalance, StreamWork, TailPlace,
    UpdateRule, View, Weights,
};
use baton_kv::{KvType, PageId, PageLayout};
use baton_protocol::{LogprobsWanted, OutputSpec, Pick, Sample, SamplingParams, StateSave, StateWork};
use half::{bf16, f16};

use super::tester::Tester;
use crate::findings::VariantVerdict;
use crate::pack::WeightFormat;

/// A value may differ from the CPU's by this share of the largest, because the two round their operands differently.
const TOLERANCE: f32 = 0.03;
const ROWS: usize = 21;

/// The name of each operation, with the values that it gave.
type SceneResults = Vec<(&'static str, Vec<f32>)>;

struct Scene<'a> {
    backend: &'a mut dyn Backend,
    random: blake3::OutputReader,
    results: SceneResults,
}

impl<'a> Scene<'a> {
    fn play(backend: &'a mut dyn Backend, script: impl Fn(&mut Scene) -> Result<()>) -> Result<SceneResults> {
        let mut scene = Self { backend, random: blake3::Hasher::new().finalize_xof(), results: Vec::new() };
        script(&mut scene).map(|()| scene.results)
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.random.fill(&mut bytes);
        bytes
    }

    /// Returns random values within ±1 that are exact in bfloat16.
    fn values(&mut self, count: usize) -> Vec<f32> {
        self.bytes(count).into_iter().map(|byte| bf16::from_f32(f32::from(byte) / 128.0 - 1.0).to_f32()).collect()
    }

    fn view(&mut self, rows: usize, columns: usize, is_bf16: bool) -> Result<View> {
        let (view, values) = (View { is_bf16, ..self.backend.allocate(rows, columns)? }, self.values(rows * columns));
        self.backend.write(&values, view).map(|()| view)
    }

    fn keep(&mut self, operation: &'static str, view: View) -> Result<()> {
        let mut values = vec![0.0; view.len()];
        self.backend.fetch(view, &mut values)?;
        self.results.push((operation, values));
        Ok(())
    }

    fn matrix(&mut self, format: WeightFormat, outputs: usize, inputs: usize) -> Result<MatrixId> {
        let (dense, groups) = (self.values(outputs * inputs), inputs.div_ceil(32));
        let scale = |value: f32| f16::from_f32((2.0 + value) / 23.0).to_f32();
        let scales: Vec<_> = self.values(groups * outputs).into_iter().map(scale).collect();
        // Without this bit an FP8 code is below 2, and never NaN.
        let bytes: Vec<_> = self.bytes(outputs * inputs).into_iter().map(|byte| byte & !0x40).collect();
        let (scales, zeros) = (Floats::from_f32(&scales), &bytes[bytes.len() - groups * outputs / 2..]);
        let nibbles = if format == WeightFormat::Fp4 { self.bytes(outputs * inputs / 2) } else { Vec::new() };
        let weights = match format {
            WeightFormat::Bf16 | WeightFormat::Int8 => Weights::Dense(Floats::from_f32(&dense)),
            WeightFormat::Fp8 => {
                Weights::Bytes(ByteWeights { block_outputs: 1, ..ByteWeights::fp8(&bytes, scales, 32) })
            }
            WeightFormat::Fp4 => {
                let scales = Floats { kind: FloatType::E4m3, bytes: &bytes[..outputs * inputs.div_ceil(Fp4::GROUP)] };
                Weights::Fp4(Fp4 { codes: &nibbles, scales, group_size: Fp4::GROUP, factor: 0.3 })
            }
            WeightFormat::Int4 => {
                let (packing, qweight) = (Int4Packing::Awq, &bytes[..outputs * inputs / 2]);
                Weights::Int4(Int4 { packing, qweight, qzeros: zeros, scales, group_size: 32, input_groups: None })
            }
        };
        let storage = if format == WeightFormat::Int8 { Storage::Int8 } else { Storage::Native };
        self.backend.load_matrix(&[MatrixPart::whole(weights, outputs, inputs)], storage)
    }

    fn products(&mut self, format: WeightFormat) -> Result<()> {
        let ([outputs, inputs], top_k) = ([48, 136], 2);
        let matrices = (0..3).map(|_| self.matrix(format, outputs, inputs)).collect::<Result<Vec<_>>>()?;
        let (input, unrounded) = (self.view(ROWS, 3 * inputs, true)?, self.view(ROWS, inputs, false)?);
        let (bias, output) = (Some(self.view(1, outputs, false)?), self.view(ROWS, outputs, false)?);
        self.backend.matmul(unrounded, matrices[0], Epilogue { bias, scale: 0.5, accumulate: true }, output)?;
        self.keep("a product", output)?;

        let (projected, gated) = (self.view(ROWS, outputs, true)?, self.view(ROWS, outputs / 2, true)?);
        self.backend.gated_matmul(input.columns(0..inputs), matrices[1], Activation::Silu, projected, gated)?;
        self.keep("a gated product", gated)?;

        let by_head = self.view(ROWS, 3 * outputs, true)?;
        self.backend.head_matmul(input, &matrices, [outputs, inputs], by_head)?;
        self.keep("products by head", by_head)?;

        let (logits, slots) = (self.view(ROWS, matrices.len(), false)?, self.view(ROWS * top_k, outputs, false)?);
        let (expert_scales, biases) =
            (Some(self.view(1, matrices.len(), false)?), self.view(matrices.len(), outputs, false)?);
        self.backend.route(logits, &Routing { normalize: true, expert_scales, ..Routing::softmax(top_k) })?;
        self.backend.expert_matmul(input.columns(0..inputs), &matrices, Some(biases), slots)?;
        self.backend.mix_experts(slots, output)?;
        self.keep("experts", output)
    }

    fn norm(&mut self, width: usize) -> Result<Norm> {
        Ok(Norm { kind: NormKind::Rms, width, epsilon: 1e-5, weight: self.view(1, width, false)?, bias: None })
    }

    fn rows(&mut self) -> Result<()> {
        let (table, residual) = (self.matrix(WeightFormat::Bf16, 16, 520)?, self.view(3, 520, false)?);
        self.backend.embed(&Lookup::whole(table, 16, 2.0), &[15, 0, 7].map(RowToken::Known), residual)?;
        let (norm, delta, normed) = (self.norm(520)?, self.view(3, 520, false)?, self.view(3, 520, true)?);
        self.backend.norm(delta, &norm, delta)?;
        self.backend.add_normalized(delta, &norm, residual, Some((&norm, normed)))?;
        self.keep("norms", normed)
    }

    fn attention(&mut self, kv_type: KvType) -> Result<()> {
        let (tokens, dim, page_tokens) = (270, 32, PAGE_TOKENS);
        let layout = PageLayout { page_tokens, layers: 1, kv_heads: 1, key_dim: dim, value_dim: dim, kv_type };
        let pages: Vec<_> = (0..layout.pages_for(tokens) as u32).rev().map(PageId).collect();
        self.backend.attach(layout, pages.len())?;
        let (qkv, output) = (self.view(tokens, 4 * dim, true)?, self.view(tokens, 2 * dim, true)?);
        let qkv @ [queries, ..] = [0..2 * dim, 2 * dim..3 * dim, 3 * dim..4 * dim].map(|part| qkv.columns(part));
        let rotary = Rotary { table: self.view(tokens, dim, false)?, start: 0, interleaved: false };
        let norms = [self.norm(dim)?, self.norm(dim)?];
        let attention = Attention { sinks: Some(self.view(1, 2, false)?), ..Attention::new(KvPlace::whole(0), 2, 1.0) };
        self.backend.begin(PageWork {
            sequences: &[SequenceRows::new(0, tokens, &[pages[..].into()])],
            ..PageWork::default()
        })?;
        self.backend.norm_and_store(attention.place, &norms, rotary, qkv)?;
        self.backend.attend(queries, &attention, output)?;
        self.backend.submit()?;
        self.backend.complete()?;
        self.keep("attention", output)
    }

    /// The index's products have so few bits that they are exact, so both back ends choose the same keys.
    fn sparse_attention(&mut self) -> Result<()> {
        let (tokens, dim, page_tokens, kv_type) = (ROWS, 16, PAGE_TOKENS, KvType::Bf16);
        let layout = PageLayout { page_tokens, layers: 1, kv_heads: 1, key_dim: 2 * dim, value_dim: dim, kv_type };
        self.backend.attach(layout, 2)?;
        let place = |offset, value_dim| KvPlace {
            layer: 0,
            heads: Some(CellHeads { offset, count: 1, key_dim: dim, value_dim }),
        };
        let (inputs, output) = (self.view(tokens, 5 * dim, true)?, self.view(tokens, dim, true)?);
        let [queries, keys, values, index_queries, index_keys] = [0, 1, 2, 3, 4].map(|part| inputs.head(part, 5, dim));
        let chosen =
            ChosenKeys { sparsity: Sparsity { block: 2, top: 4, pooled: false }, blocks: self.view(tokens, 4, false)? };
        let index =
            KeyIndex { place: place(4 * page_tokens * dim, 0), weights: None, local_blocks: 1, chosen, ratio: None };
        let attention = Attention { chosen: Some(chosen), ..Attention::new(place(0, dim), 1, 1.0) };
        let tables = [[PageId(1), PageId(0)][..].into()];
        self.backend.begin(PageWork { sequences: &[SequenceRows::new(0, tokens, &tables)], ..PageWork::default() })?;
        self.backend.rotate_and_store(attention.place, None, queries, keys, Some(values))?;
        self.backend.rotate_and_store(index.place, None, index_queries, index_keys, None)?;
        self.backend.choose_keys(index_queries, &index)?;
        self.backend.attend(queries, &attention, output)?;
        let (gates, norm) = (Some((index.place, self.view(3, dim, false)?)), Some(self.norm(dim)?));
        self.backend.pool_keys(&KeyPooling { place: index.place, block: 3, gates, norm }, index_keys)?;
        self.backend.submit()?;
        self.backend.complete()?;
        self.keep("pooled keys", index_keys)?;
        self.keep("sparse attention", output)
    }

    /// Entries lie in the first cache group, the window in the second, and the tails in the last two.
    fn compressed_attention(&mut self) -> Result<()> {
        let (tokens, dim, ratio, page_tokens, kv_type) = (ROWS, 16, 4, PAGE_TOKENS, KvType::Bf16);
        let layout = PageLayout { page_tokens, layers: 1, kv_heads: 1, key_dim: 2 * dim, value_dim: 0, kv_type };
        self.backend.attach(layout, 8)?;
        let heads = Some(CellHeads { offset: 0, count: 1, key_dim: dim, value_dim: 0 });
        let (tails, made) = (self.view(tokens, 4 * dim, false)?, self.view(tokens, dim, false)?);
        let [queries, keys, output] = [(); 3].map(|()| self.view(tokens, dim, true));
        let (queries, keys, output, position_bias) = (queries?, keys?, output?, self.view(ratio, 2 * dim, false)?);
        let compression =
            Compression { tails: TailPlace { layer: 2, column: 0 }, ratio, overlaps: true, position_bias };
        let entries = Entries { place: KvPlace { layer: 0, heads }, ratio, chosen: None };
        let recent = Attention::new(KvPlace { layer: 1, heads }, 1, 1.0);
        let tables = [0, 2, 4, 6].map(|page| [PageId(page + 1), PageId(page)][..].into());
        self.backend.begin(PageWork { sequences: &[SequenceRows::new(0, tokens, &tables)], ..PageWork::default() })?;
        self.backend.compress(tails, &compression, made)?;
        self.backend.store_entries(made, entries.place, ratio)?;
        self.backend.rotate_and_store(recent.place, None, queries, keys, None)?;
        self.backend.attend(queries, &Attention { window: Some(3), entries: Some(entries), ..recent }, output)?;
        self.backend.submit()?;
        self.backend.complete()?;
        self.keep("compressed attention", output)
    }

    /// The second step starts from the states that the first saved, and saves in their place.
    fn recurrences(&mut self) -> Result<()> {
        let (tokens, channels, page_tokens, kv_type) = (5, 96, PAGE_TOKENS, KvType::Bf16);
        self.backend
            .attach(PageLayout { page_tokens, layers: 1, kv_heads: 2, key_dim: 32, value_dim: 32, kv_type }, 3)?;
        let (projected, output) = (self.view(tokens, 3 * channels, true)?, self.view(tokens, channels, true)?);
        let [input_gate, output_gate, values] = [0, 1, 2].map(|part| projected.head(part, 3, channels));
        let (weight, bias) = (self.view(3, channels, false)?, Some(self.view(1, channels, false)?));
        let forms =
            [ConvolutionInputs::Gated { input_gate, output_gate, values }, ConvolutionInputs::Activated(values)];
        let heads = RecurrentHeads { count: 1, groups: 1, key_dim: 16, value_dim: 16 };
        let (controls, read) = (self.view(tokens, 34, false)?, self.view(tokens, 2 * heads.outputs(), true)?);
        let parameters = self.backend.constant(&[0.3, 0.1, -1.0, 0.5, 0.25, 0.0])?.reshape(3, 2);
        let place = |offset| StatePlace { slot: 0, offset };
        let (tables, pages) = ([[PageId(0)][..].into()], vec![PageId(2), PageId(1)]);
        let ngram_heads = &[NgramHead { table: self.matrix(WeightFormat::Bf16, 23, 16)?, tokens: 3 }];
        let (multipliers, found) =
            (&[0x1234_5678_9abd, 0x2345_6789_abcd, 0x3456_789a_bcdf], self.view(tokens, 16, true)?);
        let ngrams = NgramTables { state: place(0), multipliers, boundary: 2, heads: ngram_heads, scale: 1.0 };
        let rules = [UpdateRule::Delta, UpdateRule::Selective, UpdateRule::ChannelDelta { floor: -2.0 }];
        for (inputs, rule) in forms.into_iter().cycle().zip(rules) {
            for (start, from) in [(0, Vec::new()), (tokens, pages.clone())] {
                let state = &StateWork { from, saves: vec![StateSave { tokens, pages: pages.clone() }] };
                let sequences = &[SequenceRows { state, ..SequenceRows::new(start, tokens, &tables) }];
                self.backend.begin(PageWork { sequences, ..PageWork::default() })?;
                self.backend.convolve(inputs, &Convolution { state: place(7), weight, bias }, output)?;
                let recurrence = MatrixRecurrence { state: place(384), rule, heads, parameters };
                self.backend.recur(values, controls.columns(0..2 * rule.controls(heads.key_dim)), &recurrence, read)?;
                self.backend.embed_ngrams(&ngrams, &[7, 2, 0, 90_000, 5].map(RowToken::Known), found)?;
                self.backend.submit()?;
                self.backend.complete()?;
                self.keep("a convolution", output)?;
                self.keep("linear attention", read)?;
                self.keep("n-grams", found)?;
            }
        }
        Ok(())
    }

    fn streams(&mut self) -> Result<()> {
        let (count, width, columns) = (3, 40, 15);
        let (weights, parameters) = (self.view(2, columns, false)?, self.view(2, columns, false)?);
        let (queries, streams, delta) =
            (self.view(2, count * width, true)?, self.view(2, count * width, false)?, self.view(2, width, false)?);
        let (logits, matrix) = (weights.columns(count..2 * count), Some(weights.columns(2 * count..columns)));
        for work in [
            StreamWork::Balance { balance: StreamBalance { count, rounds: 2, epsilon: 1e-6, parameters }, weights },
            StreamWork::Gate { queries, keys: queries, value: delta, output: streams },
            StreamWork::Update { delta, logits, matrix, streams },
            StreamWork::Collapse { streams, weights: Some(weights.columns(0..count)), output: delta },
        ] {
            self.backend.mix_streams(&work)?;
        }
        self.keep("residual streams", delta)
    }

    fn sampling(&mut self) -> Result<()> {
        let logits = self.view(1, 5000, false)?;
        self.backend.copy(logits, 8.0, logits)?;
        let specs = [(0.0, 0, 1.0), (1.0, 300, 0.9)].map(|(temperature, top_k, top_p)| {
            let params = Arc::new(SamplingParams { temperature, top_k, top_p, ..SamplingParams::default() });
            let logprobs = Some(LogprobsWanted { top: 2, ids: Vec::new() });
            OutputSpec { pick: Pick::Sample(Sample { params, ..Sample::default() }), logprobs, ..OutputSpec::default() }
        });
        self.backend.compute_outputs(Some(logits), logits, &specs.each_ref().map(|spec| (0, spec)))?;
        self.backend.submit()?;
        for output in self.backend.complete()? {
            let top = output.logprobs.iter().flat_map(|logprobs| &logprobs.top);
            let tokens = top.clone().map(|(id, _)| *id).chain([output.token]);
            // Each digit of an id is compared on its own, so that the tolerance cannot hide a different token.
            self.results.extend(
                tokens.flat_map(|id| [id % 16, id / 16 % 16, id / 256]).map(|digit| ("sampling", vec![digit as f32])),
            );
            self.results.push(("logprobs", top.map(|(_, logprob)| *logprob).collect()));
        }
        Ok(())
    }
}

/// Returns what the defining kernels give, if the CPU agrees with it.
fn define(tester: &mut Tester, script: impl Fn(&mut Scene) -> Result<()>) -> Result<SceneResults> {
    tester.device().variants.retain(|_| false);
    let found = Scene::play(&mut tester.backend, &script)?;
    let expected = Scene::play((tester.reference)()?.as_mut(), &script)?;
    for ((operation, found), (_, expected)) in found.iter().zip(&expected) {
        let bound = TOLERANCE * expected.iter().fold(0.0, |widest, value| value.abs().max(widest));
        let is_near = |(found, expected): &(&f32, &f32)| (**found - **expected).abs() <= bound;
        if let Some((found, expected)) = found.iter().zip(expected).find(|pair| !is_near(pair)) {
            let gpu = tester.backend.device();
            return Err(Error::Device(format!(
                "{gpu} disagrees with the CPU on {operation} ({found} instead of {expected}), so Baton will not serve \
                 on it; try another driver or NVRTC, or --device cpu"
            )));
        }
    }
    Ok(found)
}

pub(super) fn test_operations(tester: &mut Tester) -> Result<()> {
    let script = |scene: &mut Scene| {
        scene.rows()?;
        scene.attention(KvType::Bf16)?;
        scene.sparse_attention()?;
        scene.compressed_attention()?;
        scene.recurrences()?;
        scene.streams()?;
        scene.sampling()
    };
    define(tester, script).map(drop)
}

pub(super) fn test_fp8_pages(tester: &mut Tester) -> Result<()> {
    define(tester, |scene| scene.attention(KvType::Fp8)).map(drop)
}

pub(super) fn test_format(tester: &mut Tester, format: WeightFormat) -> Result<()> {
    let script = |scene: &mut Scene| scene.products(format);
    let expected = define(tester, script)?;
    for tiling in tester.variants.tilings_for(format).cloned().collect::<Vec<_>>() {
        let name = tiling.function.name;
        tester.device().variants.tilings = vec![tiling];
        let found = tester.trying(name, ROWS, |tester| Scene::play(&mut tester.backend, script))?;
        tester.found(name, ROWS, if found == expected { VariantVerdict::Equal } else { VariantVerdict::Differs });
    }
    Ok(())
}
