use baton_kernels::{Activation, Norm, NormKind};

use crate::gpu::{compare, cramped_gpu};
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
fn activations_match_the_cpu() {
    use Activation::*;
    for activation in [Silu, Gelu, GeluTanh, QuickGelu, Sigmoid, SoftCap(3.0)] {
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
fn copies_sums_and_scatters_match_the_cpu() {
    compare("rows", 0.0, |rig| {
        let rng = &mut seeded(3);
        let (table, picked) = (rig.put(&random(rng, 7 * 259, 1.0), 259), rig.blank(3, 259));
        rig.gather(table, &[6, 0, 6], picked).unwrap();
        rig.scale_rows(table.rows(1..4).columns(9..10), picked).unwrap();
        rig.scatter_add(picked, &[5, 1, 2], 0.5, table).unwrap();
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
