//! A worker's first start on a kind of GPU, with faults planted in the stand-in.

use std::fs;

use baton_tests::{Answer, Host, Model, Program, Router, single_worker, single_worker_answers};
use tempfile::TempDir;

use crate::command_line::fails_with;
use crate::cuda::{asks, assert_accurate, assert_logs};

/// A cache with the compiled kernels, and no findings.
fn fresh_cache() -> TempDir {
    let cache = TempDir::new().unwrap();
    fs::create_dir_all(cache.path().join("baton/kernels")).unwrap();
    for file in fs::read_dir(baton_cuda_stand_in::folder().join("baton/kernels")).unwrap().flatten() {
        if file.path().extension().is_some_and(|extension| extension == "cubin") {
            std::os::unix::fs::symlink(file.path(), cache.path().join("baton/kernels").join(file.file_name())).unwrap();
        }
    }
    cache
}

fn serve(model: &Model, cache: &TempDir, planted: &[(&str, &str)]) -> Program {
    let serve = model.served_by("serve").env("XDG_CACHE_HOME", cache.path()).env("STAND_IN_DEVICES", "1");
    planted.iter().fold(serve, |serve, (variable, value)| serve.env(variable, value))
}

async fn start(program: Program) -> Router {
    let router = Router::spawn(Host::LOOPBACK, program);
    router.answers("/ready").await;
    router
}

#[tokio::test]
async fn stand_in_a_wrong_a_faulting_and_a_hanging_variant_are_dropped_once_and_for_all() {
    let (model, asks) = (Model::tiny().on_gpu(), &asks()[..3]);
    let (expected, cache) = (single_worker_answers(&model, asks).await, fresh_cache());
    // Each would be used. Without cuBLASLt, which faults too, Baton's own kernels multiply.
    let planted = [
        ("STAND_IN_WRONG", "matmul_bf16_8x32,attend_prefill_64"),
        ("STAND_IN_FAULTING", "attend_decode_64,cublaslt"),
        ("STAND_IN_HANGING", "matmul_bf16_16x64"),
    ];
    for is_first in [true, false] {
        let router = start(serve(&model, &cache, &planted).flag("--self-test-seconds", 8)).await;
        for dropped in [
            "matmul_bf16_8x32, which gave wrong results",
            "attend_prefill_64, which gave wrong results",
            "attend_decode_64, which faulted",
            "refused by the stand-in driver",
            "cublaslt, which faulted",
            "matmul_bf16_16x64, which hung",
        ] {
            assert_logs(&router, &["WARN", "dropped the kernel", dropped]);
        }
        assert_eq!(router.process.log().contains("testing the kernels"), is_first);
        Answer::assert_all_same(&router.generate_all(asks).await, &expected);
    }
}

#[tokio::test]
async fn stand_in_a_gpu_that_disagrees_with_the_cpu_does_not_serve() {
    let model = Model::tiny().on_gpu();
    single_worker(&model).await;
    for (planted, cause) in [
        (("STAND_IN_BROKEN", "matmul_defining"), "disagrees with the CPU on a product"),
        (("STAND_IN_BROKEN", "attend_defining"), "disagrees with the CPU on attention"),
        (("STAND_IN_FAULTING", "normalize"), "error 700"),
    ] {
        // Not even on the CPU, where a user who has a GPU would not notice.
        let cache = fresh_cache();
        fails_with(serve(&model, &cache, &[planted]).flag("--device", "auto"), &["self-test failed", cause]).await;
    }
}

#[tokio::test]
async fn stand_in_cublaslt_is_used_only_where_it_keeps_answers_the_same() {
    let (model, asks) = (Model::tiny().on_gpu(), &asks()[..3]);
    let expected = single_worker_answers(&model, asks).await;
    // It is wrong at 13 rows, which is what a prompt's chunks then have.
    let cache = fresh_cache();
    let erratic =
        start(serve(&model, &cache, &[("STAND_IN_CUBLAS", "erratic")]).flag("--max-prefill-tokens", 13)).await;
    assert_logs(&erratic, &["products use", "cublaslt", "matmul_bf16"]);
    for (ask, expected) in asks.iter().zip(&expected) {
        erratic.generate(ask).await.assert_same(expected);
    }

    // With bits of its own it takes every product, so answers change but still depend on no batch or slice.
    let (cache, own_bits) = (fresh_cache(), [("STAND_IN_CUBLAS", "own-bits")]);
    let whole = start(serve(&model, &cache, &own_bits).flag("--max-running", 1)).await;
    let sliced = start(serve(&model, &cache, &own_bits).args(&["--tp=2", "--max-prefill-tokens=13"])).await;
    let answers = whole.generate_all(asks).await;
    Answer::assert_all_same(&sliced.generate_all(asks).await, &answers);
    assert_accurate(&single_worker(&Model::tiny()).await, asks, &answers).await;
    let scores =
        |answers: &[Answer]| answers[0].choices[0].logprobs.iter().map(|token| token.logprob).collect::<Vec<_>>();
    assert_ne!(scores(&answers), scores(&expected));
}
