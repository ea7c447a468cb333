//! Every fast variant gives its defining kernel's bits.

use baton_cuda::{CudaBackend, CudaOptions, profile};
use baton_kernels::{Activation, Epilogue, MatrixPart, Routing};

use crate::attention::{CASES, Case, FP8_CASES, WIDE_CASES};
use crate::checkpoint::{FORMATS, Format, Tensor};
use crate::gpu::{open, options};
use crate::rig::{Rig, bits, random, seeded};

fn only(variants: &[&str]) -> Rig {
    let variants = Some(variants.iter().map(|name| name.to_string()).collect());
    open(&CudaOptions { variants, staging_bytes: Some(64 << 10), ..options() })
}

pub fn named(prefix: &str) -> Vec<&'static str> {
    let mut names = CudaBackend::new(&options()).unwrap().variants();
    names.retain(|name| name.starts_with(prefix));
    assert!(!names.is_empty(), "no variant begins with {prefix}");
    names
}

/// Runs a scene on each variant alone, with copies landing late and then early. Returns the variants that it used.
fn compare(
    variants: &[&'static str],
    case: impl std::fmt::Debug,
    scene: impl Fn(&mut Rig) -> Vec<f32>,
) -> Vec<&'static str> {
    let (expected, mut used) = (scene(&mut only(&[])), Vec::new());
    assert!(expected.iter().all(|value| value.is_finite()) && expected.iter().any(|&value| value != 0.0));
    for &variant in variants {
        for early in [false, true] {
            baton_cuda_stand_in::load().inspect(|stand_in| stand_in.land_copies_early(early));
            let mut rig = only(&[variant]);
            let (found, kernels) = profile(|| scene(&mut rig)).unwrap();
            assert!(
                bits(&found) == bits(&expected),
                "{variant} differs on {case:?}, with copies landing early: {early}"
            );
            used.extend(kernels.iter().any(|kernel| kernel.name == variant).then_some(variant));
        }
    }
    used
}

/// Plain, gated and added products, from inputs that kernels take as they are and from some that must be packed.
fn products(rig: &mut Rig, tensor: &Tensor, rows: usize) -> Vec<f32> {
    let (rng, outputs, inputs) = (&mut seeded(1), tensor.outputs, tensor.inputs);
    let matrix = rig.load_matrix(&[tensor.part()], tensor.storage()).unwrap();
    let (values, plain) = (random(rng, rows * inputs, 1.0), rig.allocate(rows, inputs).unwrap().bf16());
    rig.write(&values, plain).unwrap();
    let (unaligned, bias) = (rig.put(&values, inputs), Some(rig.put(&random(rng, outputs, 1.0), outputs)));
    let (added, gated) =
        (rig.put(&random(rng, rows * outputs, 1.0), outputs), rig.allocate(rows, outputs / 2).unwrap());
    rig.matmul(unaligned, matrix, Epilogue { bias, scale: 0.5, accumulate: true }, added).unwrap();
    let projected = rig.allocate(rows, outputs).unwrap().bf16();
    match outputs % 2 {
        0 => rig.gated_matmul(plain, matrix, Activation::GeluTanh, projected, gated).unwrap(),
        _ => rig.matmul(plain, matrix, Epilogue::STORE, projected).unwrap(),
    }
    [rig.get(added), rig.get(if outputs % 2 == 0 { gated } else { projected })].concat()
}

fn experts_and_heads(rig: &mut Rig, tensor: &Tensor) -> Vec<f32> {
    let (rng, rows, outputs, inputs) = (&mut seeded(2), 23, tensor.outputs / 3, tensor.inputs);
    let parts = [0, 1, 2].map(|index| MatrixPart { take: index * outputs..(index + 1) * outputs, ..tensor.part() });
    let matrices = parts.map(|part| rig.load_matrix(&[part], tensor.storage()).unwrap());
    let (input, by_head) =
        (rig.allocate(rows, 3 * inputs + 24).unwrap().bf16(), rig.allocate(rows, 3 * outputs + 3).unwrap());
    rig.write(&random(rng, input.len(), 1.0), input).unwrap();
    rig.head_matmul(input, &matrices, [outputs, inputs], by_head).unwrap();
    let (logits, slots) = (rig.put(&random(rng, rows * 3, 1.0), 3), rig.blank(2 * rows, outputs));
    let biases = rig.put(&random(rng, 3 * outputs, 1.0), outputs);
    rig.route(logits, &Routing::softmax(2)).unwrap();
    rig.expert_matmul(input.columns(8..8 + inputs), &matrices, Some(biases), slots).unwrap();
    [rig.get(by_head), rig.get(slots)].concat()
}

pub fn compare_products(variants: &[&'static str], format: Format) {
    // The first goes round the longest ring, and the second has several tiles each way.
    for case @ (rows, outputs, inputs) in [(3, 16, 2200), (131, 144, 72), (17, 37, 139)] {
        let tensor = Tensor::random(&mut seeded(3), format, outputs, inputs);
        let used = compare(variants, (format, case), |rig| products(rig, &tensor, rows));
        assert_eq!(used.len(), 2 * variants.len());
    }
    let tensor = Tensor::random(&mut seeded(4), format, 63, 104);
    compare(variants, format, |rig| experts_and_heads(rig, &tensor));
}

#[test]
fn products_of_16_bit_weights() {
    compare_products(&named("matmul_bf16"), FORMATS[0]);
}

#[test]
fn products_of_8_bit_weights() {
    [FORMATS[3], FORMATS[12]].into_iter().for_each(|format| compare_products(&named("matmul_int8"), format));
    FORMATS[7..9].iter().for_each(|&format| compare_products(&named("matmul_fp8"), format));
}

#[test]
fn products_of_4_bit_weights() {
    FORMATS[4..7].iter().for_each(|&format| compare_products(&named("matmul_int4"), format));
}

#[test]
fn products_of_fp4_weights() {
    compare_products(&named("matmul_fp4"), FORMATS[14]);
}

/// A prompt, then single tokens and a short run, whose keys a decode kernel splits.
fn attention(rig: &mut Rig, case: &Case) -> Vec<f32> {
    case.attach(rig);
    let ends = [0, 8, 7, 6, 0].map(|left| case.tokens - left);
    let chunks = [0..ends[1], ends[1]..ends[2], ends[2]..ends[3], ends[3]..ends[4]];
    chunks.into_iter().flat_map(|positions| case.step(rig, Default::default(), &[case.chunk(0, positions)])).collect()
}

pub fn compare_attention(variants: &[&'static str], case: &Case) -> Vec<&'static str> {
    compare(variants, case, |rig| attention(rig, case))
}

fn compare_all_attention(variants: &[&'static str], cases: &[Case]) {
    let mut unused = variants.to_vec();
    for case in cases {
        let suited: Vec<_> = variants.iter().copied().filter(|name| name.ends_with(case.kernels)).collect();
        let used = compare_attention(&suited, case);
        unused.retain(|name| !used.contains(name));
    }
    assert_eq!(unused, [""; 0]);
}

#[test]
fn attention_in_both_phases() {
    let variants = [named("attend_decode"), named("attend_prefill")].concat();
    compare_all_attention(&variants, &[&CASES[..], &WIDE_CASES].concat());
}

#[test]
fn fp8_attention_in_both_phases() {
    compare_all_attention(&named("attend_fp8"), &FP8_CASES);
}
