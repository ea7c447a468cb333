//! Wraps a back end with shorthands for moving values in and out.

use std::ops::{Deref, DerefMut};

use baton_cpu::{CpuBackend, Isa};
use baton_kernels::{Backend, Floats, MatrixId, MatrixPart, Storage, View, Weights};
use half::bf16;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub struct Rig(pub Box<dyn Backend>);

impl Rig {
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self(Box::new(CpuBackend::new(threads, Some(isa)).unwrap()))
    }

    /// Makes a rig for each instruction set.
    pub fn all(threads: usize) -> impl Iterator<Item = Self> {
        Isa::available().into_iter().map(move |isa| Self::new(isa, threads))
    }

    /// A view with NaN on both sides, which spoils the result of a kernel that reads past a row.
    pub fn blank(&mut self, rows: usize, columns: usize) -> View {
        let wide = self.allocate(rows, columns + 3).unwrap();
        self.write(&vec![f32::NAN; wide.len()], wide).unwrap();
        wide.columns(1..columns + 1)
    }

    pub fn put(&mut self, values: &[f32], columns: usize) -> View {
        let view = self.blank(values.len() / columns, columns);
        self.write(values, view).unwrap();
        view
    }

    pub fn get(&mut self, view: View) -> Vec<f32> {
        let mut values = vec![0.0; view.len()];
        self.fetch(view, &mut values).unwrap();
        values
    }

    pub fn dense(&mut self, weights: &[f32], inputs: usize, storage: Storage) -> MatrixId {
        let part = MatrixPart::whole(Weights::Dense(Floats::from_f32(weights)), weights.len() / inputs, inputs);
        self.load_matrix(&[part], storage).unwrap()
    }

    /// Compares a view with `expected`, allowing `tolerance` times its greatest magnitude.
    #[track_caller]
    pub fn assert_near(&mut self, view: View, expected: &[f64], tolerance: f64, case: &str) {
        let found = self.get(view);
        assert_eq!(found.len(), expected.len());
        let bound = tolerance * expected.iter().fold(0.0, |widest, value| value.abs().max(widest));
        for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
            let near = (f64::from(found) - expected).abs() <= bound;
            assert!(near, "{}, {case}: value {index} is {found}, not {expected}", self.device());
        }
    }
}

impl Deref for Rig {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.0
    }
}

pub fn seeded(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

/// Values within `±range` that bfloat16 holds exactly, so that rounding an operand hides no error.
pub fn random(rng: &mut StdRng, count: usize, range: f32) -> Vec<f32> {
    (0..count).map(|_| bf16::from_f32(rng.random_range(-range..range)).to_f32()).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
