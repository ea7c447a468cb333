//! Implements the vector type for NEON, as four 128-bit registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};

use super::math;
use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Quad<const DOT: bool, const BF16: bool>([float32x4_t; 4]);

// SAFETY: the type is sixteen floats, with no padding.
unsafe impl<const DOT: bool, const BF16: bool> Zeroable for Quad<DOT, BF16> {}
// SAFETY: the type is sixteen floats, with no padding.
unsafe impl<const DOT: bool, const BF16: bool> Pod for Quad<DOT, BF16> {}

/// Applies an expression to each of the four registers of the named vectors, which it may read as any type.
macro_rules! each {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        Self([
            { $(let $name = cast($vector.0[0]);)+ cast($body) },
            { $(let $name = cast($vector.0[1]);)+ cast($body) },
            { $(let $name = cast($vector.0[2]);)+ cast($body) },
            { $(let $name = cast($vector.0[3]);)+ cast($body) },
        ])
    };
}

/// Defines a function for an instruction that stable Rust has no intrinsic for. It adds to `sum`.
macro_rules! instruction {
    ($name:ident, $feature:literal, $line:literal) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            // SAFETY: it touches only the registers that it names.
            unsafe { asm!($line, inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)) };
            sum
        }
    };
}
instruction!(sdot, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b");
instruction!(bfdot, "bf16", "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h");

/// Rounds eight floats to bfloat16, in order.
#[target_feature(enable = "bf16")]
#[inline]
fn narrow(low: float32x4_t, high: float32x4_t) -> float32x4_t {
    let halves;
    // SAFETY: it touches only the registers that it names.
    unsafe {
        asm!(
            "bfcvtn {0:v}.4h, {1:v}.4s",
            "bfcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack),
        );
    }
    halves
}

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl<const DOT: bool, const BF16: bool> $operator for Quad<DOT, BF16> {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { each!(a = self, b = other => $intrinsic(a, b)) } }
        }
    )*};
}
operators!(Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

macro_rules! implement {
    ($dot:literal, $bf16:literal, $features:literal) => {
        impl Simd for Quad<$dot, $bf16> {
            const BF16: bool = $bf16;
            const BYTES: bool = $dot;
            const SIGNED_BYTES: bool = $dot;
            type Floats = Quad<$bf16, $bf16>;

            #[inline(always)]
            fn enter<R>(body: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                #[inline(never)]
                fn compiled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: only `dispatch` names this type, and only once these features were detected.
                unsafe { compiled(body) }
            }

            #[inline(always)]
            fn coarse_exp2(self) -> Self {
                math::exp2(self)
            }

            intrinsics! {
                fn splat(value: f32) -> Self { Self([vdupq_n_f32(value); 4]) }
                fn mul_add(self, factor: Self, addend: Self) -> Self {
                    each!(a = self, b = factor, c = addend => vfmaq_f32(c, a, b))
                }
                fn max(self, other: Self) -> Self { each!(a = self, b = other => vbslq_f32(vcgtq_f32(a, b), a, b)) }
                fn min(self, other: Self) -> Self { each!(a = self, b = other => vbslq_f32(vcltq_f32(a, b), a, b)) }
                fn at_least(self, floor: Self) -> u16 {
                    let bits: Self = cast(const {
                        let (mut bits, mut lane) = ([0u32; LANES], 0);
                        while lane < LANES {
                            bits[lane] = 1 << lane;
                            lane += 1;
                        }
                        bits
                    });
                    let set = each!(a = self, b = floor, bit = bits => vandq_u32(vcgeq_f32(a, b), bit));
                    let [a, b, c, d] = cast(set);
                    vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d))) as u16
                }
                fn keep_at_least(self, floor: Self) -> Self {
                    each!(a = self, b = floor => vandq_u32(vreinterpretq_u32_f32(a), vcgeq_f32(a, b)))
                }
                fn and(self, other: Self) -> Self { each!(a = self, b = other => vandq_u32(a, b)) }
                fn or(self, other: Self) -> Self { each!(a = self, b = other => vorrq_u32(a, b)) }
                fn shift_left(self, bits: u32) -> Self { each!(a = self => vshlq_u32(a, vdupq_n_s32(bits as i32))) }
                fn shift_right(self, bits: u32) -> Self { each!(a = self => vshlq_u32(a, vdupq_n_s32(-(bits as i32)))) }
                fn int_to_float(self) -> Self { each!(a = self => vcvtq_f32_s32(a)) }
                fn from_e4m3(codes: [u8; LANES]) -> Self {
                    let codes: int8x16_t = cast(codes);
                    let (low, high) = (vmovl_s8(vget_low_s8(codes)), vmovl_high_s8(codes));
                    let signed: Self = cast([
                        vmovl_s16(vget_low_s16(low)),
                        vmovl_high_s16(low),
                        vmovl_s16(vget_low_s16(high)),
                        vmovl_high_s16(high),
                    ]);
                    // In a float's fields the code is its value times 2^-120, subnormal codes included.
                    signed.shift_left(20).and(Self::splat_bits(0x87f0_0000)) * Self::splat((1u128 << 112) as f32)
                }
                fn from_i8(bytes: [i8; 2 * LANES]) -> Self {
                    let [a, b]: [int8x16_t; 2] = cast(bytes);
                    cast([vmovl_s8(vget_low_s8(a)), vmovl_high_s8(a), vmovl_s8(vget_low_s8(b)), vmovl_high_s8(b)])
                }
                fn add_i16(self, other: Self) -> Self { each!(a = self, b = other => vaddq_s16(a, b)) }
                fn sub_i32(self, other: Self) -> Self { each!(a = self, b = other => vsubq_s32(a, b)) }
                fn dot_i16(self, a: Self, b: Self) -> Self {
                    each!(sum = self, a = a, b = b => {
                        vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
                    })
                }
                fn dot_bytes(self, weights: Self, inputs: Self) -> Self {
                    assert!(Self::BYTES);
                    let sign = vdupq_n_u8(0x80);
                    each!(sum = self, a = weights, b = inputs => sdot(sum, cast(veorq_u8(a, sign)), b))
                }
                fn dot_bf16(self, a: Self, b: Self) -> Self {
                    assert!(Self::BF16);
                    each!(sum = self, a = a, b = b => bfdot(sum, a, b))
                }
                fn to_bf16(self, next: Self) -> Self {
                    assert!(Self::BF16);
                    let ([a, b, c, d], [e, f, g, h]) = (self.0, next.0);
                    Self([narrow(a, b), narrow(c, d), narrow(e, f), narrow(g, h)])
                }
                fn sum(self) -> f32 {
                    let [a, b, c, d] = self.0;
                    let four = vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d));
                    vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
                }
                fn greatest(self) -> f32 {
                    let [a, b, c, d] = self.0;
                    vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a, c), vmaxnmq_f32(b, d)))
                }
            }
        }
    };
}
implement!(false, false, "neon");
implement!(true, false, "neon,dotprod");
implement!(true, true, "neon,dotprod,bf16");
