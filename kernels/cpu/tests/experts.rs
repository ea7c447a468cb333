//! Tests the routing and mixing of experts.

use baton_cpu::Isa;
use baton_kernels::{Activation, Epilogue, ExpertScoring, Routing, Storage};

use crate::rig::{Rig, bits, random, seeded};

const TWO_OF_SIX: Routing = Routing::softmax(2);

/// Each expert puts out its own unit vector, so the mix shows the weights.
#[track_caller]
fn assert_weights(rig: &mut Rig, logits: [f32; 6], routing: Routing, expected: [f64; 6]) {
    let unit = |expert: usize| (0..6).map(|output| f32::from(output == expert)).collect::<Vec<_>>();
    let experts: Vec<_> = (0..6).map(|expert| rig.dense(&unit(expert), 1, Storage::Native)).collect();
    let (logits, input, slots, output) = (rig.put(&logits, 6), rig.put(&[1.0], 1), rig.blank(2, 6), rig.blank(1, 6));
    rig.route(logits, &routing).unwrap();
    rig.expert_matmul(input, &experts, None, slots).unwrap();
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
    let expert_scales = Some(rig.put(&[9.0, 0.5, 3.0, 9.0, 9.0, 9.0], 6));
    assert_weights(
        rig,
        shares,
        Routing { normalize: true, expert_scales, ..TWO_OF_SIX },
        [0.0, 0.3, 1.2, 0.0, 0.0, 0.0],
    );

    let odds = [0.9, 0.1, 0.6, 0.5, 0.3, 0.2f32].map(|p| (p / (1.0 - p)).ln());
    let sigmoid = Routing { scoring: ExpertScoring::Sigmoid, groups: 3, group_score_experts: 2, ..TWO_OF_SIX };
    assert_weights(rig, odds, sigmoid, [0.0, 0.0, 0.6, 0.5, 0.0, 0.0]);
    let bias = Some(rig.put(&[0.0, 0.0, 0.0, 0.0, 1.0, 0.0], 6));
    assert_weights(rig, odds, Routing { bias, ..sigmoid }, [0.0, 0.0, 0.0, 0.0, 0.3, 0.2]);
}

/// Every row chooses expert 0, so in a large batch it has too many rows for one thread. Nobody chooses expert 5.
fn choices(row: usize) -> [usize; 2] {
    [1 + (row + row / 5) % 4, 0]
}

fn route(rig: &mut Rig, rows: usize) {
    let merit =
        |index: usize| choices(index / 6).iter().position(|&e| e == index % 6).map_or(-9.0, |place| -(place as f32));
    let logits = rig.put(&(0..rows * 6).map(merit).collect::<Vec<_>>(), 6);
    rig.route(logits, &TWO_OF_SIX).unwrap();
}

#[test]
fn grouping_by_expert_gives_each_slot_its_own_product() {
    let (mut rng, outputs) = (seeded(1), 227);
    for (threads, rows) in [(1, 9), (2, 50), (3, 140), (5, 1)] {
        for mut rig in Rig::all(threads) {
            let experts = [(); 6].map(|()| rig.dense(&random(&mut rng, outputs * 40, 1.0), 40, Storage::Native));
            let biases = rig.put(&random(&mut rng, 6 * outputs, 1.0), outputs);
            route(&mut rig, rows);
            for (input_rows, biases) in [(rows, Some(biases)), (2 * rows, None)] {
                let input = rig.put(&random(&mut rng, input_rows * 40, 1.0), 40);
                let (grouped, alone) = (rig.blank(2 * rows, outputs), rig.blank(2 * rows, outputs));
                rig.expert_matmul(input, &experts, biases, grouped).unwrap();
                for slot in 0..2 * rows {
                    let (row, expert) = (slot * input_rows / (2 * rows), choices(slot / 2)[slot % 2]);
                    let epilogue = Epilogue { bias: biases.map(|all| all.rows(expert..expert + 1)), ..Epilogue::STORE };
                    rig.matmul(input.rows(row..row + 1), experts[expert], epilogue, alone.rows(slot..slot + 1))
                        .unwrap();
                }
                assert!(bits(&rig.get(grouped)) == bits(&rig.get(alone)), "{threads} threads, {rows} rows");
            }
        }
    }
}

#[test]
fn gated_experts_have_the_bits_of_their_two_steps() {
    let (mut rng, activation) = (seeded(2), Activation::ClampedSwiglu { slope: 1.7, limit: 2.0 });
    for (rows, half) in [(1, 208), (30, 112), (7, 21)] {
        for mut rig in Rig::all(3) {
            let experts = [(); 6].map(|()| rig.dense(&random(&mut rng, 2 * half * 40, 1.0), 40, Storage::Native));
            let input = rig.put(&random(&mut rng, rows * 40, 1.0), 40);
            let (projected, fused) = (rig.blank(2 * rows, 2 * half), rig.blank(2 * rows, half));
            route(&mut rig, rows);
            rig.gated_expert_matmul(input, &experts, activation, projected, fused).unwrap();
            rig.expert_matmul(input, &experts, None, projected).unwrap();
            let (gate, up) = (projected.columns(0..half), projected.columns(half..2 * half));
            rig.activate(gate, activation, Some(up), gate).unwrap();
            assert!(bits(&rig.get(fused)) == bits(&rig.get(gate)), "{rows} rows of {half}");
        }
    }
}

#[test]
fn a_copy_made_in_pieces_multiplies_like_its_original() {
    crate::copy_cases::assert_a_copy_made_in_pieces_multiplies_alike(&mut Rig::new(Isa::best(), 1));
}
