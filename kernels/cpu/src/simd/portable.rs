//! Implements the vector type as a plain array, which the compiler vectorizes for whatever the target has.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable};

use super::{LANES, Simd, math};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PortableVector([f32; LANES]);

impl PortableVector {
    #[inline(always)]
    fn from_fn(lane: impl Fn(usize) -> f32) -> Self {
        let mut lanes = [0.0; LANES];
        for (index, value) in lanes.iter_mut().enumerate() {
            *value = lane(index);
        }
        Self(lanes)
    }

    #[inline(always)]
    fn from_bits(lane: impl Fn(usize) -> u32) -> Self {
        Self::from_fn(|i| f32::from_bits(lane(i)))
    }

    #[inline(always)]
    fn bits(&self, index: usize) -> u32 {
        self.0[index].to_bits()
    }

    #[inline(always)]
    fn reduce(mut self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                self.0[i] = combine(self.0[i], self.0[i + half]);
            }
        }
        self.0[0]
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for PortableVector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_fn(|i| self.0[i].$method(other.0[i]))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! inlined {
    ($($method:item)*) => { $(#[inline(always)] $method)* };
}

impl Simd for PortableVector {
    type Floats = Self;

    #[inline(never)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    inlined! {
        fn splat(value: f32) -> Self { Self([value; LANES]) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            // On other targets a fused multiply-add may be a slow library call.
            if cfg!(target_arch = "aarch64") {
                Self::from_fn(|i| self.0[i].mul_add(factor.0[i], addend.0[i]))
            } else {
                self * factor + addend
            }
        }
        fn max(self, other: Self) -> Self {
            Self::from_fn(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] })
        }
        fn min(self, other: Self) -> Self {
            Self::from_fn(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] })
        }
        fn at_least(self, floor: Self) -> u16 {
            (0..LANES).fold(0, |mask, i| mask | u16::from(self.0[i] >= floor.0[i]) << i)
        }
        fn keep_at_least(self, floor: Self) -> Self {
            Self::from_fn(|i| if self.0[i] >= floor.0[i] { self.0[i] } else { 0.0 })
        }
        fn and(self, other: Self) -> Self { Self::from_bits(|i| self.bits(i) & other.bits(i)) }
        fn or(self, other: Self) -> Self { Self::from_bits(|i| self.bits(i) | other.bits(i)) }
        fn shift_left(self, bits: u32) -> Self { Self::from_bits(|i| self.bits(i) << bits) }
        fn shift_right(self, bits: u32) -> Self { Self::from_bits(|i| self.bits(i) >> bits) }
        fn int_to_float(self) -> Self { Self::from_fn(|i| self.bits(i) as i32 as f32) }
        fn from_e4m3(codes: [u8; LANES]) -> Self {
            // In a float's fields the code is its value times 2^-120, subnormal codes included.
            let moved = Self::from_bits(|i| u32::from(codes[i] & 0x80) << 24 | u32::from(codes[i] & 0x7f) << 20);
            moved * Self::splat((1u128 << 112) as f32)
        }
        fn from_i8(bytes: [i8; 2 * LANES]) -> Self {
            let mut halves = [0; 2 * LANES];
            for (half, byte) in halves.iter_mut().zip(bytes) {
                *half = i16::from(byte);
            }
            bytemuck::cast(halves)
        }
        fn add_i16(self, other: Self) -> Self {
            let [mut sums, other]: [[i16; 2 * LANES]; 2] = bytemuck::cast([self, other]);
            for (sum, other) in sums.iter_mut().zip(other) {
                *sum = sum.wrapping_add(other);
            }
            bytemuck::cast(sums)
        }
        fn sub_i32(self, other: Self) -> Self { Self::from_bits(|i| self.bits(i).wrapping_sub(other.bits(i))) }
        fn dot_i16(self, a: Self, b: Self) -> Self {
            let half = |bits: u32, shift: u32| i32::from((bits >> shift) as i16);
            let product = |i: usize, shift: u32| (half(a.bits(i), shift) * half(b.bits(i), shift)) as u32;
            Self::from_bits(|i| self.bits(i).wrapping_add(product(i, 0)).wrapping_add(product(i, 16)))
        }
        fn coarse_exp2(self) -> Self { math::exp2(self) }
        fn sum(self) -> f32 { self.reduce(|a, b| a + b) }
        fn greatest(self) -> f32 { self.reduce(f32::max) }
    }
}
