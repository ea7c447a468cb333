//! Compares what is worked out from a configuration with what its checkpoint holds.

use std::fs;

use baton_engine::{ModelNeeds, ServingPlan, Spread};
use baton_fixtures::{Driver, Fixture};
use baton_kv::KvType;
use safetensors::SafeTensors;

use crate::options;

const PLAN: ServingPlan = ServingPlan {
    ranks: 1,
    stages: 1,
    spread: Spread::Slices,
    kv_type: KvType::Bf16,
    quantizes: false,
    max_length: None,
};

#[test]
fn the_configuration_gives_every_family_s_parameters_and_pages() {
    let mut failures = Vec::new();
    for fixture in Fixture::all() {
        let needs = ModelNeeds::read(&fixture.folder, PLAN).unwrap();
        let driver = Driver::load(&fixture.folder, &options()).unwrap();
        let info = driver.info();
        let sequence_bytes = info.groups.least_pages(info.max_length) * info.layout.page_bytes();
        assert_eq!((needs.max_length, needs.sequence_bytes), (info.max_length, sequence_bytes as u64));

        assert_eq!(needs.inputs == "text and audio", fixture.name == "qwen3_asr");

        // Packed tensors have other shapes, and a tiny vision encoder is mostly the parts that are only estimated.
        let config = fs::read_to_string(fixture.folder.join("config.json")).unwrap();
        let is_plain = needs.inputs == "text" && !config.contains("quant") && !fixture.name.contains("fp4");
        let Some(file) = fs::read(fixture.folder.join("model.safetensors")).ok().filter(|_| is_plain) else { continue };
        let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        let is_run = |name: &str| !["mtp.", "vis"].iter().any(|unused| name.contains(unused));
        let matrices = tensors.iter().filter(|(name, view)| view.shape().len() > 1 && is_run(name));
        let stored: usize = matrices.map(|(_, view)| view.shape().iter().product::<usize>()).sum();
        if !(0.97..=1.01).contains(&(needs.parameters as f64 / stored as f64)) {
            failures.push(format!("{}: {} are counted, and {stored} stored", fixture.name, needs.parameters));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn more_ranks_than_a_vision_encoder_has_heads_are_refused() {
    let needs = ModelNeeds::read(&Fixture::named("llava").folder, ServingPlan { ranks: 4, ..PLAN });
    crate::assert_refused(needs, "the vision encoder's 2 attention heads");
}

#[test]
fn a_real_model_s_weights_take_the_size_of_its_file() {
    let (folder, smolvlm) = (crate::smollm(), "HuggingFaceTB/SmolVLM-256M-Instruct");
    for (folder, margin) in [(folder, 0.001), (baton_fixtures::downloaded(smolvlm, "BATON_TEST_VISION_MODEL"), 0.03)] {
        let stored = fs::metadata(folder.join("model.safetensors")).unwrap().len() as f64;
        let estimate = ModelNeeds::read(&folder, PLAN).unwrap().weight_bytes as f64;
        assert!((estimate / stored - 1.0).abs() < margin, "{estimate} for {stored} bytes");
    }
}

#[test]
fn a_rank_with_whole_experts_needs_room_for_its_spares_and_perhaps_for_all_attention() {
    let needs = |ranks, spread| {
        let plan = ServingPlan { ranks, spread, max_length: Some(16), ..PLAN };
        ModelNeeds::read(&Fixture::named("deepseek_v3").folder, plan).unwrap().rank_bytes
    };
    // One layer has 8 experts, of three matrices each.
    let (expert_bytes, sliced) = (3 * 64 * 16 * 2, needs(4, Spread::Slices));
    assert_eq!(needs(4, Spread::Experts { spares: 3 }), sliced + 3 * expert_bytes);
    assert_eq!(needs(4, Spread::Sequences { spares: 1 }), needs(1, Spread::Slices) - 5 * expert_bytes);
}
