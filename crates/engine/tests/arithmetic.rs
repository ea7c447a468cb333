//! An arithmetic's name is part of every page's name, so one name must always mean the same bits.

use baton_engine::{EngineOptions, Isa, Quantize};
use baton_fixtures::{Driver, Fixture};
use baton_kv::KvType;
use xxhash_rust::xxh3::Xxh3;

use crate::options;

/// When the code alters a digest, raise `KERNEL_VERSION` and pin the new names. Only remade fixtures may alter one
/// under its name.
const PINNED: [(&str, u64); 18] = [
    ("cpu/portable/x86_64/v2", 0x26f665f99f8f5b75),
    ("cpu/portable/x86_64/v2/int8", 0xffdb30339a045592),
    ("cpu/avx2/x86_64/v2", 0x9c43587ea2eeeef0),
    ("cpu/avx2/x86_64/v2/int8", 0x603073a9718ecff6),
    ("cpu/avx512/x86_64/v2", 0x9c43587ea2eeeef0),
    ("cpu/avx512/x86_64/v2/int8", 0x603073a9718ecff6),
    ("cpu/avx512-vnni/x86_64/v2", 0x9c43587ea2eeeef0),
    ("cpu/avx512-vnni/x86_64/v2/int8", 0x603073a9718ecff6),
    ("cpu/avx512-bf16/x86_64/v2", 0xeb21ad8539161abf),
    ("cpu/avx512-bf16/x86_64/v2/int8", 0x201a25d4670cdaef),
    ("cpu/portable/aarch64/v2", 0x9c43587ea2eeeef0),
    ("cpu/portable/aarch64/v2/int8", 0x603073a9718ecff6),
    ("cpu/neon/aarch64/v2", 0x9c43587ea2eeeef0),
    ("cpu/neon/aarch64/v2/int8", 0x603073a9718ecff6),
    ("cpu/neon-dotprod/aarch64/v2", 0x9c43587ea2eeeef0),
    ("cpu/neon-dotprod/aarch64/v2/int8", 0x603073a9718ecff6),
    ("cpu/neon-bf16/aarch64/v2", 0x1a5398963d5f5c85),
    ("cpu/neon-bf16/aarch64/v2/int8", 0x946468ad0ea7baeb),
];

/// These are with FP8 pages, whose names have the KV type beside the arithmetic.
const PINNED_FP8: [(&str, u64); 2] =
    [("cpu/portable/x86_64/v2", 0x6553464adec603cc), ("cpu/avx2/x86_64/v2", 0xfa5f443ca9b3d8d0)];

/// Between them these use every weight format, activation, norm, and kind of attention and of routing.
const NATIVE: &str = "awq cohere deepseek_v2 deepseek_v3_fp8 gemma2 gptq_act_order idefics3 llama2 llama3 llama_yarn \
                      llava mixtral qwen2_moe qwen3 stablelm";
const INT8: &str = "llama3 deepseek_v3";
const FP8: &str = "gemma2 deepseek_v3";

/// Returns the arithmetic's name, and a hash of every hidden state and logprob of the fixtures.
fn digest(fixtures: &str, options: &EngineOptions) -> (String, u64) {
    let (mut name, mut hasher) = (String::new(), Xxh3::new());
    for fixture in fixtures.split_whitespace().map(Fixture::named) {
        let mut driver = Driver::load(&fixture.folder, options).unwrap();
        name.clone_from(&driver.info().arithmetic);
        for output in fixture.run(&mut driver, 40).unwrap().into_iter().flatten() {
            let values = output.hidden.unwrap().into_iter().chain(output.logprobs.map(|read| read.logprob));
            values.for_each(|value| hasher.update(&value.to_le_bytes()));
        }
    }
    (name, hasher.digest())
}

#[test]
fn each_cpu_arithmetic_keeps_its_bits() {
    let mut wrong = Vec::new();
    for isa in Isa::available() {
        for (fixtures, quantize, kv_type, pinned) in [
            (NATIVE, None, KvType::Bf16, &PINNED[..]),
            (INT8, Some(Quantize::Int8), KvType::Bf16, &PINNED),
            (FP8, None, KvType::Fp8, &PINNED_FP8),
        ] {
            let (name, found) = digest(fixtures, &EngineOptions { isa: Some(isa), quantize, kv_type, ..options() });
            let row = format!("({name:?}, {found:#018x}), with {} pages", kv_type.name());
            // A set that has any row needs one for this version too.
            let set = format!("cpu/{isa}/{}/", std::env::consts::ARCH);
            if !pinned.iter().any(|(name, _)| name.starts_with(&set)) {
                println!("not pinned yet: {row}");
            } else if !pinned.contains(&(name.as_str(), found)) {
                wrong.push(row);
            }
        }
    }
    assert!(wrong.is_empty(), "these are not the pinned bits:\n{}", wrong.join("\n"));
}
