//! Runs the self-test within one process. The cluster tests plant faults for its child.

use baton_cuda::{CudaBackend, CudaOptions, SelfTest, SelfTestOptions, VariantVerdict, open_with_self_test, profile};
use baton_kernels::{Activation, Backend, Epilogue, HeadShape, MatrixId, MatrixPart, ModelShapes, Storage};
use baton_kv::KvType;

use crate::checkpoint::{FORMATS, Tensor};
use crate::gpu::options;
use crate::rig::{Rig, bits, random, seeded};

const INPUTS: usize = 200;
const OUTPUTS: usize = 96;

fn shapes() -> ModelShapes {
    ModelShapes { step_rows: 64, attention: vec![HeadShape { group: 4, ..HeadShape::of_encoder(32) }] }
}

/// Loads a dense matrix, a ragged slice of it and one in each 4-bit format, and prepares the back end.
fn prepared(options: &CudaOptions, mode: SelfTest) -> (CudaBackend, Vec<MatrixId>) {
    let [dense, int4, fp4] = [0, 4, 14].map(|format| Tensor::random(&mut seeded(1), FORMATS[format], OUTPUTS, INPUTS));
    let test = SelfTestOptions { mode, deadline: SelfTest::DEADLINE, reference: baton_cpu::reference_backend };
    let mut backend = open_with_self_test(options, test).unwrap();
    let parts = [dense.part(), MatrixPart { take: 5..42, ..dense.part() }, int4.part(), fp4.part()];
    let matrices = parts.map(|part| backend.load_matrix(&[part], Storage::Native).unwrap());
    backend.prepare(&shapes()).unwrap();
    (backend, matrices.into())
}

fn products((backend, matrices): (CudaBackend, Vec<MatrixId>)) -> Vec<u32> {
    let (mut rig, rng, mut results) = (Rig(Box::new(backend)), &mut seeded(2), Vec::new());
    for rows in [1, 13, 64, 150] {
        for (&matrix, outputs) in matrices.iter().zip([OUTPUTS, 37, OUTPUTS, OUTPUTS]) {
            let (plain, unaligned) =
                (rig.allocate(rows, INPUTS).unwrap().bf16(), rig.put(&random(rng, rows * INPUTS, 1.0), INPUTS));
            rig.copy(unaligned, 1.0, plain).unwrap();
            let [exact, rounded, gated] =
                [outputs, outputs, outputs / 2].map(|columns| rig.allocate(rows, columns).unwrap());
            let (rounded, bias) = (rounded.bf16(), Some(rig.put(&random(rng, outputs, 1.0), outputs)));
            if outputs == OUTPUTS {
                rig.gated_matmul(plain, matrix, Activation::Silu, rounded, gated).unwrap();
            }
            for (input, epilogue) in [
                (plain, Epilogue::STORE),
                (unaligned, Epilogue::ADD),
                (plain, Epilogue { bias, scale: 0.3, accumulate: true }),
            ] {
                [exact, rounded].into_iter().for_each(|output| rig.matmul(input, matrix, epilogue, output).unwrap());
            }
            results.extend([exact, rounded, gated].into_iter().flat_map(|view| bits(&rig.get(view))));
        }
    }
    results
}

#[test]
fn what_it_chooses_gives_the_defining_bits_and_is_cached() {
    let tested = options();
    // The name of the findings' file depends on the list of variants, so a new list starts afresh.
    let unique = tempfile::tempdir().unwrap().path().display().to_string();
    let all = CudaBackend::new(&tested).unwrap().variants().into_iter().chain(["cublaslt", &unique]).map(String::from);
    let tested = CudaOptions { variants: Some(all.collect()), ..tested };
    let (first, kernels) = profile(|| prepared(&tested, SelfTest::InProcess)).unwrap();
    assert!(kernels.iter().any(|kernel| kernel.name == "find_difference"));

    let verdicts = |prefix: &str| {
        let findings = first.0.findings().iter().filter(|finding| finding.variant.starts_with(prefix));
        findings.map(|finding| finding.verdict).collect::<Vec<_>>()
    };
    for prefix in ["matmul_bf16", "matmul_int4", "matmul_fp4", "attend_decode", "attend_prefill"] {
        assert!(
            !verdicts(prefix).is_empty() && verdicts(prefix).iter().all(|&verdict| verdict == VariantVerdict::Equal),
            "{prefix}"
        );
    }
    assert!(verdicts("cublaslt").contains(&VariantVerdict::Equal), "{:#?}", first.0.findings());
    // What the model has no use for is not tested, and so is not used.
    assert!(first.0.variants().iter().all(|name| !name.contains("fp8")));

    let (again, kernels) = profile(|| prepared(&tested, SelfTest::InProcess)).unwrap();
    assert!(kernels.is_empty(), "the second start ran {kernels:?}");
    assert_eq!(again.0.variants(), first.0.variants());
    assert!(
        products(again) == products(prepared(&CudaOptions { variants: Some(Vec::new()), ..options() }, SelfTest::Skip))
    );
}

#[test]
fn a_model_with_fp8_pages_has_those_kernels_tested_and_no_others() {
    let (mode, deadline) = (SelfTest::InProcess, SelfTest::DEADLINE);
    let mut variants = CudaBackend::new(&options()).unwrap().variants();
    variants.retain(|name| name.starts_with("attend"));
    let options = CudaOptions { variants: Some(variants.into_iter().map(String::from).collect()), ..options() };
    let test = SelfTestOptions { mode, deadline, reference: baton_cpu::reference_backend };
    let mut backend = open_with_self_test(&options, test).unwrap();
    let heads = HeadShape { key_dim: 32, value_dim: 32, output_dim: 32, group: 8, kv_type: KvType::Fp8 };
    backend.prepare(&ModelShapes { step_rows: 64, attention: vec![heads] }).unwrap();
    assert_eq!(backend.variants(), ["attend_fp8_decode_64", "attend_fp8_prefill_64"]);
}

#[test]
fn cublaslt_alone_gives_the_defining_bits_at_any_row_count_and_slice() {
    let only = |names: &[&str]| CudaOptions {
        variants: Some(names.iter().map(|name| name.to_string()).collect()),
        ..options()
    };
    let expected = products(prepared(&only(&[]), SelfTest::Skip));
    for staging_bytes in [None, Some(1024)] {
        let backend = prepared(&CudaOptions { staging_bytes, ..only(&["cublaslt"]) }, SelfTest::InProcess);
        let (found, kernels) = profile(|| products(backend)).unwrap();
        assert!(found == expected);
        assert!(kernels.iter().any(|kernel| kernel.name == "cublaslt"), "{kernels:?}");
    }
}
