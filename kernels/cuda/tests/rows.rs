//! Compares norms, activations and copies with the CPU.

use baton_kernels::{Activation, Norm, NormKind};

use crate::gpu::{compare, cramped_gpu, gpu};
use crate::rig::{random, seeded};

#[test]
pub fn norms_match_the_cpu() {
    for case @ (kind, columns, width, weights) in [
        (NormKind::Rms, 1, 1, 1),
        (NormKind::Rms, 75, 25, 25),
        (NormKind::Layer, 150, 50, 150),
        (NormKind::Rms, 577, 577, 577),
        (NormKind::Layer, 1301, 1301, 1301),
    ] {
        compare(case, 2e-6, |rig| {
            let rng = &mut seeded(1);
            let [weight, bias] = [(); 2].map(|()| rig.put(&random(rng, weights, 1.0), weights));
            let norm = Norm { kind, width, epsilon: 0.25, weight, bias: (kind == NormKind::Layer).then_some(bias) };
            let shifted: Vec<_> = random(rng, 5 * columns, 3.0).iter().map(|value| value + 1.0).collect();
            let values = rig.put(&shifted, columns);
            rig.norm(values, &norm, values).unwrap();
            rig.get(values)
        });
    }
}

#[test]
fn a_fused_sum_of_norms_has_the_bits_of_its_parts() {
    let scene = |is_fused: bool| {
        let (mut rig, rng, width) = (gpu(), &mut seeded(5), 4500);
        let [first, second] = [NormKind::Layer, NormKind::Rms].map(|kind| Norm {
            kind,
            width,
            epsilon: 0.25,
            weight: rig.put(&random(rng, width, 1.0), width),
            bias: None,
        });
        let [delta, residual] = [(); 2].map(|()| rig.put(&random(rng, 2 * width, 3.0), width));
        let normed = rig.allocate(2, width).unwrap().bf16();
        if is_fused {
            rig.add_normalized(delta, &first, residual, Some((&second, normed))).unwrap();
        } else {
            rig.norm(delta, &first, delta).unwrap();
            rig.add(delta, 1.0, residual).unwrap();
            rig.norm(residual, &second, normed).unwrap();
        }
        [rig.get(residual), rig.get(normed)]
    };
    assert!(scene(true) == scene(false));
}

#[test]
fn a_bfloat16_view_rounds_to_nearest_at_any_alignment() {
    let (mut rig, values) = (gpu(), (0..3 * 43).map(|index| (index as f32).sin()).collect::<Vec<_>>());
    let rounded: Vec<_> = values.iter().map(|&value| half::bf16::from_f32(value).to_f32()).collect();
    for first in [0, 3] {
        let whole = rig.allocate(3, 48).unwrap().bf16();
        rig.write(&values, whole.columns(first..first + 43)).unwrap();
        assert_eq!(rig.get(whole.columns(first..first + 43)), rounded);
        assert_eq!(rig.get(whole.columns(first + 43..48)), vec![0.0; 3 * (5 - first)]);
    }
}

#[test]
fn activations_match_the_cpu() {
    use Activation::*;
    let (swiglu, clamp) = (ClampedSwiglu { slope: 1.3, limit: 0.75 }, Clamp { least: -0.5, most: 2.0 });
    let silu = ClampedSilu(0.75);
    for activation in [Silu, Gelu, GeluTanh, QuickGelu, Sigmoid, SoftCap(3.0), ReluSquared, swiglu, clamp, silu] {
        for (range, gated) in [(6.0, true), (1e4, false)] {
            compare(activation, 2e-6, |rig| {
                let rng = &mut seeded(2);
                let [input, up] = [range, 1.0].map(|range| rig.put(&random(rng, 3 * 301, range), 301));
                rig.activate(input, activation, gated.then_some(up), input).unwrap();
                rig.get(input)
            });
        }
    }
}

#[test]
fn copies_sums_and_gathers_match_the_cpu() {
    compare("rows", 0.0, |rig| {
        let rng = &mut seeded(3);
        let (table, picked) = (rig.put(&random(rng, 7 * 259, 1.0), 259), rig.blank(3, 259));
        rig.gather(table, &[6, 0, 6], picked).unwrap();
        rig.scale_rows(table.rows(1..4).columns(9..10), picked).unwrap();
        rig.add(picked.rows(0..1), 0.5, table.rows(5..6)).unwrap();
        rig.add(picked.rows(1..3), 0.5, table.rows(1..3)).unwrap();
        rig.add(table.columns(0..100), -2.0, table.columns(150..250)).unwrap();
        rig.copy(table.rows(0..2), 4.0, table.rows(3..5)).unwrap();
        rig.copy(table.rows(0..0), 1.0, picked.rows(0..0)).unwrap();
        rig.get(table)
    });
}

#[test]
fn values_come_back_through_staging_of_any_size() {
    let (mut rig, values) = (cramped_gpu(), random(&mut seeded(4), 31 * 333, 1.0));
    let (dense, strided) = (rig.allocate(31, 333).unwrap(), rig.put(&values, 333));
    assert!(rig.get(dense).iter().all(|&value| value == 0.0));
    rig.write(&values, dense).unwrap();
    assert!(rig.get(dense) == values && rig.get(strided) == values);
}

#[test]
fn operands_that_do_not_fit_are_refused() {
    let mut rig = cramped_gpu();
    let view = rig.allocate(2, 8).unwrap();
    let cause = |result: baton_kernels::Result<()>| result.unwrap_err().to_string();
    assert!(cause(rig.copy(baton_kernels::View { offset: 1, ..view }, 1.0, view)).contains("outside its buffer"));
    assert!(cause(rig.gather(view, &[0, 2], view)).contains("a row is past"));
    assert!(cause(rig.scale_rows(view, view)).contains("is not 2x1"));
    assert!(cause(rig.allocate(1 << 40, 1 << 40).map(drop)).starts_with("out of memory"));
}
