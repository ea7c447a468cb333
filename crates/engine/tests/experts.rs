//! Shows that experts give the same bits however a checkpoint stacks them.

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
