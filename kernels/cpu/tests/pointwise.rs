//! Tests norms, activations and copies.

use std::f64::consts::PI;

use baton_kernels::{Activation, Norm, NormKind};

use crate::rig::{Rig, bits, random, seeded, widened};

#[test]
fn norms_match_plain_arithmetic() {
    let mut rng = seeded(1);
    for (kind, width, weights) in [(NormKind::Rms, 150, 150), (NormKind::Rms, 25, 25), (NormKind::Layer, 50, 150)] {
        let input: Vec<f32> = random(&mut rng, 200 * 150, 3.0).iter().map(|value| value + 1.0).collect();
        let [weight, bias] = [(); 2].map(|()| random(&mut rng, weights, 1.0));
        let layer = kind == NormKind::Layer;
        let mut expected = widened(&input);
        for (run, values) in expected.chunks_mut(width).enumerate() {
            let mean = if layer { values.iter().sum::<f64>() / width as f64 } else { 0.0 };
            let spread = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / width as f64 + 0.25).sqrt();
            for (index, value) in (run * width % weights..).zip(values) {
                *value =
                    (*value - mean) / spread * f64::from(weight[index]) + if layer { bias[index].into() } else { 0.0 };
            }
        }
        for mut rig in Rig::all(3) {
            let bias = layer.then(|| rig.put(&bias, weights));
            let norm = Norm { kind, width, epsilon: 0.25, weight: rig.put(&weight, weights), bias };
            let (input, output) = (rig.put(&input, 150), rig.blank(200, 150));
            rig.norm(input, &norm, output).unwrap();
            rig.assert_near(output, &expected, 1e-6, "norm");
            let row = input.rows(77..78);
            rig.norm(row, &norm, row).unwrap();
            assert_eq!(bits(&rig.get(row)), bits(&rig.get(output.rows(77..78))));
        }
    }
}

/// The normal distribution function, by the midpoint rule.
fn normal_below(x: f64) -> f64 {
    let step = x.clamp(-9.0, 9.0) / 4000.0;
    0.5 + (0..4000).map(|i| (-0.5 * ((f64::from(i) + 0.5) * step).powi(2)).exp()).sum::<f64>() * step
        / (2.0 * PI).sqrt()
}

fn activated(activation: Activation, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => x * normal_below(x),
        Activation::GeluTanh => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::QuickGelu => x * sigmoid(1.702 * x),
        Activation::Sigmoid => sigmoid(x),
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
        Activation::Clamp { least, most } => x.clamp(least.into(), most.into()),
        Activation::ReluSquared => x.max(0.0).powi(2),
        Activation::ClampedSwiglu { slope, limit } => {
            x.min(limit.into()) * sigmoid(f64::from(slope) * x.min(limit.into()))
        }
        Activation::ClampedSilu(limit) => x.min(limit.into()) * sigmoid(x.min(limit.into())),
    }
}

fn gated(activation: Activation, x: f32, up: f32) -> f64 {
    let up = match activation {
        Activation::ClampedSwiglu { limit, .. } => up.clamp(-limit, limit) + 1.0,
        Activation::ClampedSilu(limit) => up.clamp(-limit, limit),
        _ => up,
    };
    activated(activation, x.into()) * f64::from(up)
}

#[test]
fn activations_match_their_definitions_wherever_a_value_lies() {
    use Activation::*;
    let (swiglu, clamp) = (ClampedSwiglu { slope: 1.3, limit: 0.75 }, Clamp { least: -0.5, most: 2.0 });
    let mut rng = seeded(2);
    for (activation, range) in [Silu, Gelu, GeluTanh, QuickGelu, Sigmoid, SoftCap(3.0), ReluSquared, swiglu, clamp]
        .into_iter()
        .chain([ClampedSilu(0.75)])
        .flat_map(|a| [(a, 6.0), (a, 1e4)])
    {
        let [input, up] = [range, 1.0].map(|range| random(&mut rng, 3 * 45, range));
        let expected: Vec<f64> = input.iter().zip(&up).map(|(&x, &up)| gated(activation, x, up)).collect();
        for mut rig in Rig::all(1) {
            let (input, up, output) = (rig.put(&input, 45), rig.put(&up, 45), rig.blank(3, 45));
            rig.activate(input, activation, Some(up), output).unwrap();
            rig.assert_near(output, &expected, 1e-6, &format!("{activation:?}"));
            let [input, up, output] = [input, up, output].map(|view| view.columns(21..44));
            rig.activate(input, activation, Some(up), input).unwrap();
            assert_eq!(bits(&rig.get(input)), bits(&rig.get(output)));
        }
    }
}

#[test]
fn rows_are_gathered_scaled_and_added() {
    for mut rig in Rig::all(1) {
        let (table, picked) = (rig.put(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 2), rig.blank(2, 2));
        rig.gather(table, &[2, 0], picked).unwrap();
        assert_eq!(rig.get(picked), [5.0, 6.0, 1.0, 2.0]);
        let factors = rig.put(&[2.0, -1.0], 1);
        rig.scale_rows(factors, picked).unwrap();
        rig.add(picked, 0.5, table.rows(1..3)).unwrap();
        assert_eq!(rig.get(table), [1.0, 2.0, 8.0, 10.0, 4.5, 5.0]);
        rig.add(table.columns(0..1), 2.0, table.columns(1..2)).unwrap();
        rig.copy(table.rows(0..1), 3.0, table.rows(2..3)).unwrap();
        assert_eq!(rig.get(table), [1.0, 4.0, 8.0, 26.0, 3.0, 12.0]);
    }
}
