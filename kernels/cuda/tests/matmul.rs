//! Compares products, embeddings and experts with the CPU.

use baton_kernels::{
    Epilogue, ExpertScoring, FloatType, Floats, Int4Packing, Lookup, MatrixPart, Routing, RowToken, Storage, Weights,
};
use rand::RngExt;

use crate::checkpoint::{FORMATS, Format, Tensor};
use crate::gpu::{assert_near, compare, cpu, cramped_gpu, gpu};
use crate::rig::{Rig, bits, random, seeded};

/// Quantized weights are rounded to bfloat16 on the way, and int8 has other groups than on the CPU.
fn tolerance(format: Format) -> f32 {
    match format {
        Format::Dense(_, Storage::Native) | Format::Fp4 { .. } => 2e-5,
        Format::Dense(_, Storage::Int8) => 2e-2,
        _ => 6e-3,
    }
}

fn compare_products(format: Format) {
    for shape @ (rows, outputs, inputs) in [(1, 1, 7), (1, 211, 130), (9, 17, 33), (45, 48, 421), (137, 83, 161)] {
        let rng = &mut seeded(1);
        let tensor = Tensor::random(rng, format, outputs, inputs);
        let [input, bias, old] = [rows * inputs, outputs, rows * outputs].map(|count| random(rng, count, 1.0));
        compare((format, shape), tolerance(format), |rig| {
            let matrix = rig.load_matrix(&[tensor.part()], tensor.storage()).unwrap();
            let (input, bias) = (rig.put(&input, inputs), Some(rig.put(&bias, outputs)));
            let (stored, added) = (rig.blank(rows, outputs), rig.put(&old, outputs));
            rig.matmul(input, matrix, Epilogue::STORE, stored).unwrap();
            rig.matmul(input, matrix, Epilogue { bias, scale: 0.5, accumulate: true }, added).unwrap();
            [rig.get(stored), rig.get(added)].concat()
        });
    }
}

#[test]
fn products_match_the_cpu_in_every_format() {
    FORMATS.into_iter().for_each(compare_products);
}

#[test]
fn each_quantized_weight_is_decoded_to_the_nearest_bfloat16() {
    let identity: Vec<_> = (0..140 * 140).map(|index| f32::from(index / 140 == index % 140)).collect();
    let in_order = Format::Int4 { packing: Int4Packing::Gptq, group: 64, shuffled: false };
    for format in FORMATS.into_iter().filter(|format| !matches!(format, Format::Dense(..))).chain([in_order]) {
        let (mut rig, tensor) = (gpu(), Tensor::random(&mut seeded(2), format, 19, 140));
        // Checkpoints keep these scales in 16-bit floats, which have more digits than bfloat16.
        let mut scales = Vec::new();
        let mut part = tensor.part();
        if let Weights::Int4(int4) = &mut part.weights {
            scales.extend(int4.scales.to_vec().iter().map(|scale| half::f16::from_f32(scale * 1.37).to_f32()));
            int4.scales = Floats::from_f32(&scales);
        }
        let matrix = rig.load_matrix(std::slice::from_ref(&part), Storage::Native).unwrap();
        let (input, output) = (rig.put(&identity, 140), rig.blank(140, 19));
        rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
        for (index, found) in rig.get(output).into_iter().enumerate() {
            let weight = part.weight(index % 19, index / 19);
            // FP4's factor is applied to the sum, so its weights are not rounded at all.
            let is_exact = matches!(format, Format::Fp4 { .. });
            assert_eq!(found, if is_exact { weight } else { half::bf16::from_f32(weight).to_f32() }, "{format:?}");
        }
    }
}

#[test]
fn an_output_has_the_same_bits_in_any_batch_and_slice() {
    let (rng, rows, outputs, inputs) = (&mut seeded(3), 150, 70, 300);
    let input: Vec<f32> = (0..rows * inputs).map(|_| rng.random_range(-2.0..2.0)).collect();
    for format in FORMATS {
        let tensor = Tensor::random(rng, format, outputs, inputs);
        let product = |mut rig: Rig, first: usize, rows: usize, take: std::ops::Range<usize>| {
            let (input, output) =
                (rig.put(&input[first * inputs..][..rows * inputs], inputs), rig.blank(rows, take.len()));
            let matrix = rig.load_matrix(&[MatrixPart { take, ..tensor.part() }], tensor.storage()).unwrap();
            rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
            bits(&rig.get(output))
        };
        let whole = product(gpu(), 0, rows, 0..outputs);
        for batch in [1, 7, 41, 131] {
            let (first, start) = (rng.random_range(0..=rows - batch), rng.random_range(0..outputs));
            let expected = whole.chunks(outputs).skip(first).take(batch).flat_map(|row| &row[start..]);
            let found = product(cramped_gpu(), first, batch, start..outputs);
            assert!(found.iter().eq(expected), "{format:?}: {batch} rows, outputs from {start}");
        }
    }
}

#[test]
fn stacked_parts_match_the_cpu() {
    let rng = &mut seeded(4);
    let tensors = FORMATS.map(|format| Tensor::random(rng, format, 21, 70));
    let [input, bias] = [5 * 70, 21 * FORMATS.len()].map(|count| random(rng, count, 1.0));
    let [found, expected] = [gpu(), cpu()].map(|mut rig| {
        let matrix = rig.load_matrix(&tensors.each_ref().map(Tensor::part), Storage::Native).unwrap();
        let (input, bias, output) =
            (rig.put(&input, 70), Some(rig.put(&bias, 21 * FORMATS.len())), rig.blank(5, 21 * FORMATS.len()));
        rig.matmul(input, matrix, Epilogue { bias, ..Epilogue::STORE }, output).unwrap();
        rig.free_matrix(matrix);
        rig.get(output)
    });
    for (index, (found, expected)) in found.chunks(21).zip(expected.chunks(21)).enumerate() {
        assert_near(found, expected, 6e-3, FORMATS[index % FORMATS.len()]);
    }
}

#[test]
fn embeddings_match_the_cpu() {
    // Large enough to be packed by several threads.
    let tensor = Tensor::random(&mut seeded(5), Format::Dense(FloatType::Bf16, Storage::Native), 2037, 275);
    for (storage, tolerance) in [(Storage::Native, 0.0), (Storage::Int8, 2.5e-2)] {
        compare(storage, tolerance, |rig| {
            let (table, output) = (rig.load_matrix(&[tensor.part()], storage).unwrap(), rig.blank(7, 275));
            // The table is a share of the vocabulary, which lacks the last two tokens.
            let lookup = Lookup { table, first_id: 10, vocabulary: 3000, scale: 4.0 };
            rig.embed(&lookup, &[2046, 10, 27, 27, 1510, 9, 2047].map(RowToken::Known), output).unwrap();
            rig.get(output)
        });
    }
}

#[test]
pub fn experts_match_the_cpu() {
    let plain = Routing::softmax(2);
    let by_best = Routing { top_k: 3, groups: 35, top_groups: 4, normalize: true, ..plain };
    let by_two = Routing {
        scoring: ExpertScoring::Sigmoid,
        groups: 7,
        top_groups: 2,
        group_score_experts: 2,
        scale: 2.5,
        ..by_best
    };
    for case @ (rows, count, routing, format) in [
        (1, 5, plain, FORMATS[0]),
        (290, 3, plain, FORMATS[5]),
        (33, 70, by_best, FORMATS[0]),
        (33, 70, by_two, FORMATS[7]),
    ] {
        let scene = |mut rig: Rig| {
            let rng = &mut seeded(6);
            let [up, down] = [(21, 40), (18, 21)].map(|(outputs, inputs)| {
                let tensors = (0..count).map(|_| Tensor::random(rng, format, outputs, inputs));
                tensors.map(|tensor| rig.load_matrix(&[tensor.part()], Storage::Native).unwrap()).collect::<Vec<_>>()
            });
            // The logits are coarse, so that there are ties.
            let logits: Vec<_> = (0..rows * count).map(|_| rng.random_range(-12..12) as f32 / 4.0).collect();
            let (logits, input) = (rig.put(&logits, count), rig.put(&random(rng, rows * 40, 1.0), 40));
            let bias = (routing.scoring == ExpertScoring::Sigmoid).then(|| rig.put(&random(rng, count, 0.5), count));
            let slots = rows * routing.top_k;
            let (inner, outer, mixed) = (rig.blank(slots, 21), rig.blank(slots, 18), rig.blank(rows, 18));
            let expert_scales = routing.normalize.then(|| rig.put(&random(rng, count, 2.0), count));
            let biases = rig.put(&random(rng, count * 21, 2.0), 21);
            rig.route(logits, &Routing { bias, expert_scales, ..routing }).unwrap();
            rig.expert_matmul(input, &up, Some(biases), inner).unwrap();
            rig.expert_matmul(inner, &down, None, outer).unwrap();
            rig.mix_experts(outer, mixed).unwrap();
            rig.get(mixed)
        };
        let found = scene(gpu());
        assert_near(&found, &scene(cpu()), 1e-2, case);
        assert!(found == scene(cramped_gpu()), "{case:?} depends on the workspace");
    }
}

#[test]
fn a_copy_made_in_pieces_multiplies_like_its_original() {
    crate::copy_cases::assert_a_copy_made_in_pieces_multiplies_alike(&mut gpu());
}
