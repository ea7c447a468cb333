//! Shows that experts give the same bits however a checkpoint stacks them, and are reported as they were chosen.

use baton_fixtures::{Driver, Fixture};
use safetensors::Dtype;

use crate::{Altered, Tensors, assert_refused, options, outputs};

const WEIGHTS: &str = "model.safetensors";

type Tensor = (Dtype, Vec<usize>, Vec<u8>);

fn transposed((dtype, shape, bytes): Tensor) -> Tensor {
    let (elements, rows, columns) = (bytes.chunks(dtype.bitsize() / 8).collect::<Vec<_>>(), shape[0], shape[1]);
    let bytes = (0..rows * columns).flat_map(|index| elements[index % rows * columns + index / rows]);
    (dtype, vec![columns, rows], bytes.copied().collect())
}

/// Joins tensors along their first axis.
fn joined(parts: Vec<Tensor>) -> Tensor {
    let (dtype, mut shape) = (parts[0].0, parts[0].1.clone());
    shape[0] *= parts.len();
    (dtype, shape, parts.into_iter().flat_map(|part| part.2).collect())
}

/// Stacks the experts' tensors that begin with `prefix` and end in `suffix`, under names that end in `stacked_suffix`.
fn stack(all: &mut Tensors, prefix: &str, suffix: &str, stacked_suffix: &str, transpose: bool) {
    let first = format!(".0.down_proj.{suffix}");
    let blocks: Vec<_> = all
        .keys()
        .filter(|name| name.starts_with(prefix))
        .filter_map(|name| Some(name.strip_suffix(&first)?.to_owned()))
        .collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        let count =
            (0..).take_while(|number| all.contains_key(&format!("{block}.{number}.down_proj.{suffix}"))).count();
        for (name, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
            let expert = |number: usize| {
                let parts = parts.iter().map(|part| all.remove(&format!("{block}.{number}.{part}.{suffix}")).unwrap());
                let whole = joined(parts.collect());
                let (dtype, shape, bytes) = if transpose { transposed(whole) } else { whole };
                (dtype, [vec![1], shape].concat(), bytes)
            };
            let stacked = joined((0..count).map(expert).collect());
            all.insert(format!("{block}.{name}{stacked_suffix}"), stacked);
        }
    }
}

#[track_caller]
fn assert_same_bits(altered: &Altered, fixture: &str) {
    let (found, expected) = (Fixture::at(altered.path()), outputs(&Fixture::named(fixture), &options()).unwrap());
    assert!(outputs(&found, &options()).unwrap() == expected, "{fixture}");
    let mut ranks = Driver::group(altered.path(), &options(), 2, 1).unwrap();
    assert!(found.run(&mut ranks, 40).unwrap() == expected, "{fixture} on two ranks");
}

#[test]
fn stacked_experts_give_the_bits_of_numbered_ones() {
    // In the first, an expert's gate and up projections together are square.
    for fixture in ["qwen3_moe", "deepseek_v3"] {
        for (suffix, transpose) in [("", false), ("", true), (".weight", false)] {
            let stacked = Altered::fixture(fixture).tensors(WEIGHTS, |all| stack(all, "", "weight", suffix, transpose));
            assert_same_bits(&stacked, fixture);
        }
    }
}

#[test]
fn stacked_fp8_experts_give_the_bits_of_numbered_ones() {
    for transpose in [false, true] {
        let stacked = Altered::fixture("compressed_tensors").tensors(WEIGHTS, |all| {
            // The first layer has a scale for each projection of each expert, and the second has blocks.
            for (layer, transpose) in [("model.layers.0.", false), ("model.layers.1.", transpose)] {
                stack(all, layer, "weight", "", transpose);
                stack(all, layer, "weight_scale", "_scale_inv", transpose);
            }
            let unused = (Dtype::F32, vec![4], vec![1; 16]);
            all.insert("model.layers.0.mlp.experts.down_proj_activation_scale".into(), unused);
        });
        assert_same_bits(&stacked, "compressed_tensors");
    }
}

#[test]
fn a_stack_of_another_shape_is_named() {
    let stacked = |change: fn(&mut Tensors)| {
        let altered = Altered::fixture("qwen3_moe").tensors(WEIGHTS, |all| {
            stack(all, "", "weight", "", false);
            change(all);
        });
        altered.load()
    };
    const DOWN: &str = "model.layers.0.mlp.experts.down_proj";
    assert_refused(stacked(|all| all.get_mut(DOWN).unwrap().1 = vec![2, 128, 32]), "does not stack 4 experts");
    assert_refused(stacked(|all| all.get_mut(DOWN).unwrap().1 = vec![4, 128, 16]), "down_proj has shape");
    assert_refused(stacked(|all| drop(all.remove(DOWN))), "down_proj.weight is missing");
}

/// Returns the routed experts of every position of every case. Asking for them must change no other output.
pub fn routed_experts(fixture: &Fixture, driver: &mut Driver, chunk_tokens: usize) -> Vec<Vec<u16>> {
    let mut sequences = fixture.sequences(driver).unwrap();
    let plain = driver.score(&sequences, chunk_tokens).unwrap().concat();
    sequences.iter_mut().for_each(|sequence| sequence.routed_experts = true);
    let mut found = driver.score(&sequences, chunk_tokens).unwrap().concat();
    let experts = found.iter_mut().map(|output| output.routed_experts.take().unwrap()).collect();
    assert!(found == plain, "{}", fixture.name);
    experts
}

/// Its router's bias outweighs every score, and so dictates the experts 6, 2 and 7 in the layer after the dense one.
pub fn dictated() -> Altered {
    Altered::fixture("deepseek_v3").tensors(WEIGHTS, |tensors| {
        let bias = [0.0f32, 0.0, 20.0, 0.0, 0.0, 0.0, 30.0, 10.0].map(|bias| (bias.to_bits() >> 16) as u16);
        tensors.get_mut("model.layers.1.mlp.gate.e_score_correction_bias").unwrap().2 =
            bias.iter().flat_map(|bias| bias.to_le_bytes()).collect();
    })
}

#[test]
fn routed_experts_are_the_routers_choice_with_the_best_first() {
    let altered = dictated();
    let mut experts = routed_experts(&Fixture::at(altered.path()), &mut altered.load().unwrap(), 40);
    experts.dedup();
    assert_eq!(experts, [[0, 0, 0, 6, 2, 7]]);
}

#[test]
fn chunks_ranks_and_stages_change_no_routed_expert_in_any_family() {
    for fixture in Fixture::all() {
        let mut driver = Driver::load(&fixture.folder, &options()).unwrap();
        let Some(shape) = driver.info().experts.filter(|_| fixture.cases[0].image.is_none()) else { continue };
        let expected = routed_experts(&fixture, &mut driver, 512);
        assert!(expected.iter().all(|row| row.len() == shape.width()), "{}", fixture.name);
        assert!(expected.iter().any(|row| *row != expected[0]), "{}", fixture.name);
        let mut group = Driver::group(&fixture.folder, &options(), 2, 2).unwrap();
        assert!(routed_experts(&fixture, &mut group, 23) == expected, "{}", fixture.name);
    }
}
