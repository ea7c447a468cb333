//! Tests the routing and mixing of experts.

use baton_cpu::Isa;
use baton_kernels::{Epilogue, ExpertScoring, Routing, Storage};

use crate::rig::{Rig, bits, random, seeded};

const TWO_OF_SIX: Routing = Routing {
    scoring: ExpertScoring::Softmax,
    top_k: 2,
    bias: None,
    groups: 1,
    top_groups: 1,
    group_score_experts: 1,
    normalize: false,
    scale: 1.0,
};

/// Each expert puts out its own unit vector, so the mix shows the weights.
#[track_caller]
fn assert_weights(rig: &mut Rig, logits: [f32; 6], routing: Routing, expected: [f64; 6]) {
    let unit = |expert: usize| (0..6).map(|output| f32::from(output == expert)).collect::<Vec<_>>();
    let experts: Vec<_> = (0..6).map(|expert| rig.dense(&unit(expert), 1, Storage::Native)).collect();
    let (logits, input, slots, output) = (rig.put(&logits, 6), rig.put(&[1.0], 1), rig.blank(2, 6), rig.blank(1, 6));
    rig.route(logits, &routing).unwrap();
    rig.expert_matmul(input, &experts, slots).unwrap();
    rig.mix_experts(slots, output).unwrap();
    rig.assert_near(output, &expected, 1e-6, &format!("{routing:?}"));
}

#[test]
fn routing_follows_each_setting() {
    let rig = &mut Rig::new(Isa::best(), 1);
    let shares = [0.1, 0.3, 0.2, 0.2, 0.15, 0.05f32].map(f32::ln);
    assert_weights(rig, shares, TWO_OF_SIX, [0.0, 0.3, 0.2, 0.0, 0.0, 0.0]);
    assert_weights(rig, shares, Routing { normalize: true, scale: 2.0, ..TWO_OF_SIX }, [0.0, 1.2, 0.8, 0.0, 0.0, 0.0]);
    assert_weights(rig, shares, Routing { groups: 3, ..TWO_OF_SIX }, [0.1, 0.3, 0.0, 0.0, 0.0, 0.0]);

    let odds = [0.9, 0.1, 0.6, 0.5, 0.3, 0.2f32].map(|p| (p / (1.0 - p)).ln());
    let sigmoid = Routing { scoring: ExpertScoring::Sigmoid, groups: 3, group_score_experts: 2, ..TWO_OF_SIX };
    assert_weights(rig, odds, sigmoid, [0.0, 0.0, 0.6, 0.5, 0.0, 0.0]);
    let bias = Some(rig.put(&[0.0, 0.0, 0.0, 0.0, 1.0, 0.0], 6));
    assert_weights(rig, odds, Routing { bias, ..sigmoid }, [0.0, 0.0, 0.0, 0.0, 0.3, 0.2]);
}

#[test]
fn grouping_by_expert_gives_each_slot_its_own_product() {
    let (mut rng, rows) = (seeded(1), 50);
    let choices = |row: usize| [row % 5, (row + 1 + row / 5 % 4) % 5];
    let merit =
        |index: usize| choices(index / 6).iter().position(|&e| e == index % 6).map_or(-9.0, |place| -(place as f32));
    for mut rig in Rig::all(2) {
        let experts = [(); 6].map(|()| rig.dense(&random(&mut rng, 35 * 40, 1.0), 40, Storage::Native));
        let logits = rig.put(&(0..rows * 6).map(merit).collect::<Vec<_>>(), 6);
        rig.route(logits, &TWO_OF_SIX).unwrap();
        for input_rows in [rows, 2 * rows] {
            let input = rig.put(&random(&mut rng, input_rows * 40, 1.0), 40);
            let (grouped, alone) = (rig.blank(2 * rows, 35), rig.blank(2 * rows, 35));
            rig.expert_matmul(input, &experts, grouped).unwrap();
            for slot in 0..2 * rows {
                let (row, expert) = (slot * input_rows / (2 * rows), experts[choices(slot / 2)[slot % 2]]);
                rig.matmul(input.rows(row..row + 1), expert, Epilogue::STORE, alone.rows(slot..slot + 1)).unwrap();
            }
            assert_eq!(bits(&rig.get(grouped)), bits(&rig.get(alone)));
        }
    }
}
