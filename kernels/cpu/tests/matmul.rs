//! Tests products and embeddings in every weight format.

use baton_cpu::Isa;
use baton_kernels::{Activation, Epilogue, Floats, Int4, Int4Packing, Lookup, MatrixPart, RowToken, Storage, Weights};
use rand::RngExt;

use crate::checkpoint::{FORMATS, Tensor};
use crate::rig::{Rig, bits, dot, random, seeded, widened};

/// Each shape is rows, outputs and inputs. The last is longer than one sweep over the inputs.
const SHAPES: [(usize, usize, usize); 7] =
    [(1, 9, 7), (1, 211, 130), (2, 100, 64), (3, 17, 33), (8, 48, 256), (53, 115, 97), (11, 50, 4300)];

#[test]
fn products_match_plain_arithmetic() {
    let mut rng = seeded(1);
    for (format, (rows, outputs, inputs)) in FORMATS.into_iter().flat_map(|format| SHAPES.map(|shape| (format, shape)))
    {
        let tensor = Tensor::random(&mut rng, format, outputs, inputs);
        let [input, bias, old] = [rows * inputs, outputs, rows * outputs].map(|count| random(&mut rng, count, 1.0));
        let products =
            input.chunks(inputs).flat_map(|row| tensor.weights.chunks(inputs).map(|weights| dot(row, weights)));
        let products: Vec<f64> = products.collect();
        let finish = |(i, product): (usize, &f64)| (product + f64::from(bias[i % outputs])) * 0.5 + f64::from(old[i]);
        let finished: Vec<f64> = products.iter().enumerate().map(finish).collect();
        let tolerance = if tensor.storage() == Storage::Int8 { 2e-2 } else { 3e-5 };
        for mut rig in Rig::all(2) {
            let case = format!("{format:?} {rows}x{outputs}x{inputs}");
            let matrix = rig.load_matrix(&[tensor.part()], tensor.storage()).unwrap();
            let (input, output) = (rig.put(&input, inputs), rig.blank(rows, outputs));
            rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
            rig.assert_near(output, &products, tolerance, &case);
            let (bias, output) = (Some(rig.put(&bias, outputs)), rig.put(&old, outputs));
            rig.matmul(input, matrix, Epilogue { bias, scale: 0.5, accumulate: true }, output).unwrap();
            rig.assert_near(output, &finished, tolerance, &case);
        }
    }
}

#[test]
fn an_output_has_the_same_bits_in_any_batch_slice_and_thread_count() {
    let mut rng = seeded(2);
    for (format, inputs) in FORMATS.into_iter().flat_map(|format| [(format, 150), (format, 2200)]) {
        let (rows, outputs) = (55, 131);
        let tensor = Tensor::random(&mut rng, format, outputs, inputs);
        let input: Vec<f32> = (0..rows * inputs).map(|_| rng.random_range(-2.0..2.0)).collect();
        for isa in Isa::available() {
            let product = |threads: usize, first_row: usize, rows: usize, take: std::ops::Range<usize>| {
                let mut rig = Rig::new(isa, threads);
                let output = rig.blank(rows, take.len());
                let matrix = rig.load_matrix(&[MatrixPart { take, ..tensor.part() }], tensor.storage()).unwrap();
                let input = rig.put(&input[first_row * inputs..][..rows * inputs], inputs);
                rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
                bits(&rig.get(output))
            };
            let whole = product(1, 0, rows, 0..outputs);
            for batch in [1, 2, 3, 5, 9, 38] {
                let (first_row, first) = (rng.random_range(0..=rows - batch), rng.random_range(0..outputs));
                let take = first..rng.random_range(first + 1..=outputs);
                let expected =
                    whole.chunks(outputs).skip(first_row).take(batch).flat_map(|row| row[take.clone()].to_vec());
                let found = product(rng.random_range(1..=4), first_row, batch, take.clone());
                assert!(found.into_iter().eq(expected), "{isa} {format:?}: {batch} rows, outputs {take:?}");
            }
        }
    }
}

#[test]
fn the_largest_codes_and_activations_overflow_no_sum_in_one_long_group() {
    let inputs = 20_000;
    let (qweight, scales) = (vec![0xff; 4 * inputs], Floats::from_f32(&[1.0; 8]));
    let (packing, qzeros) = (Int4Packing::Awq, &[0; 4]);
    let weights = Int4 { packing, qweight: &qweight, qzeros, scales, group_size: inputs, input_groups: None };
    for (mut rig, value) in
        [1.999_99, -1.99, 1e30, 1e-20, 0.0].into_iter().flat_map(|value| Rig::all(1).zip([value; 8]))
    {
        let matrix = rig.load_matrix(&[MatrixPart::whole(Weights::Int4(weights), 8, inputs)], Storage::Native).unwrap();
        let (input, output) = (rig.put(&vec![value; inputs], inputs), rig.blank(1, 8));
        rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
        // The tolerance is that of bfloat16, to which one instruction set rounds the activations.
        rig.assert_near(output, &[15.0 * inputs as f64 * f64::from(value); 8], 1e-2, &value.to_string());
    }
}

#[test]
fn stacked_parts_of_any_formats_give_what_each_gives_alone() {
    let mut rng = seeded(3);
    let tensors = FORMATS.map(|format| Tensor::random(&mut rng, format, 21, 70));
    let input = random(&mut rng, 5 * 70, 1.0);
    for mut rig in Rig::all(1) {
        let (input, stacked, alone) =
            (rig.put(&input, 70), rig.blank(5, 21 * FORMATS.len()), rig.blank(5, 21 * FORMATS.len()));
        let parts = tensors.each_ref().map(Tensor::part);
        let matrix = rig.load_matrix(&parts, Storage::Native).unwrap();
        rig.matmul(input, matrix, Epilogue::STORE, stacked).unwrap();
        for (index, part) in parts.into_iter().enumerate() {
            let matrix = rig.load_matrix(&[part], Storage::Native).unwrap();
            rig.matmul(input, matrix, Epilogue::STORE, alone.columns(index * 21..(index + 1) * 21)).unwrap();
            rig.free_matrix(matrix);
        }
        assert_eq!(bits(&rig.get(stacked)), bits(&rig.get(alone)));
    }
}

#[test]
fn a_part_reports_the_weights_that_it_stores() {
    for format in FORMATS {
        let tensor = Tensor::random(&mut seeded(4), format, 19, 140);
        for (index, weight) in tensor.weights.iter().enumerate() {
            assert!((tensor.part().weight(index / 140, index % 140) - weight).abs() < 1e-7, "{format:?}");
        }
    }
}

#[test]
fn embeddings_are_rows_of_the_packed_matrix() {
    let (ids, width) = ([36, 0, 17, 17], 75);
    let table = random(&mut seeded(5), 37 * width, 1.0);
    let rows = ids.iter().flat_map(|&id| widened(&table[id as usize * width..][..width]));
    let expected: Vec<f64> = rows.map(|value| value * 4.0).collect();
    for mut rig in Rig::all(1) {
        // An int8 row comes back through the Hadamard transform, so each value sums its group's 64 rounding errors.
        for (storage, tolerance) in [(Storage::Native, 0.0), (Storage::Int8, 2e-2)] {
            let (matrix, output) = (rig.dense(&table, width, storage), rig.blank(ids.len(), width));
            rig.embed(&Lookup::whole(matrix, 37, 4.0), &ids.map(RowToken::Known), output).unwrap();
            rig.assert_near(output, &expected, tolerance, "embedding");
        }
    }
}

#[test]
fn a_gated_product_has_the_bits_of_its_two_steps() {
    let mut rng = seeded(6);
    for (format, (rows, half, inputs)) in
        FORMATS.into_iter().zip([(1, 112, 70), (19, 64, 2100), (5, 23, 40), (2, 16, 9)].into_iter().cycle())
    {
        let (tensor, input) =
            (Tensor::random(&mut rng, format, 2 * half, inputs), random(&mut rng, rows * inputs, 1.0));
        for mut rig in Rig::all(2) {
            let (matrix, input) =
                (rig.load_matrix(&[tensor.part()], tensor.storage()).unwrap(), rig.put(&input, inputs));
            let (projected, fused) = (rig.blank(rows, 2 * half), rig.blank(rows, half));
            rig.gated_matmul(input, matrix, Activation::Silu, projected, fused).unwrap();
            rig.matmul(input, matrix, Epilogue::STORE, projected).unwrap();
            let (gate, up) = (projected.columns(0..half), projected.columns(half..2 * half));
            rig.activate(gate, Activation::Silu, Some(up), gate).unwrap();
            assert_eq!(bits(&rig.get(fused)), bits(&rig.get(gate)), "{format:?}");
        }
    }
}
