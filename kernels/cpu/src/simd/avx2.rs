//! Implements the vector type for AVX2, as two 256-bit registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};

use super::math;
use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct YmmPair(__m256, __m256);

/// Applies an expression to the low registers of the named pairs, then to the high ones.
macro_rules! each {
    ($($name:ident = $pair:expr),+ => $body:expr) => {
        YmmPair({ $(let $name = $pair.0;)+ $body }, { $(let $name = $pair.1;)+ $body })
    };
}

/// Folds the 16 lanes into one, halving at each step.
macro_rules! reduce {
    ($pair:expr, $wide:ident, $narrow:ident) => {{
        let eight = $wide($pair.0, $pair.1);
        let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for YmmPair {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { each!(a = self, b = other => $intrinsic(a, b)) } }
        }
    )*};
}
operators!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

/// Adds `i32` lanes in assembly. The compiler would otherwise regroup a tile's sums, and then run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn accumulate(mut sum: __m256, more: __m256i) -> __m256 {
    // SAFETY: it touches only the registers that it names.
    unsafe {
        asm!("vpaddd {0}, {0}, {1}", inout(ymm_reg) sum, in(ymm_reg) more, options(pure, nomem, nostack, preserves_flags))
    };
    sum
}

impl YmmPair {
    intrinsics! {
        fn leading(length: usize) -> Self {
            let lanes: Self = cast([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15i32]);
            each!(lane = lanes => cast(_mm256_cmpgt_epi32(_mm256_set1_epi32((length % LANES) as i32), cast(lane))))
        }
    }
}

impl Simd for YmmPair {
    type Floats = Self;

    #[inline(always)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,popcnt")]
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
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            each!(a = self, b = factor, c = addend => _mm256_fmadd_ps(a, b, c))
        }
        fn max(self, other: Self) -> Self { each!(a = self, b = other => _mm256_max_ps(a, b)) }
        fn min(self, other: Self) -> Self { each!(a = self, b = other => _mm256_min_ps(a, b)) }
        fn at_least(self, floor: Self) -> u16 {
            let Self(low, high) = each!(a = self, b = floor => _mm256_cmp_ps::<_CMP_GE_OQ>(a, b));
            (_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u16
        }
        fn keep_at_least(self, floor: Self) -> Self {
            each!(a = self, b = floor => _mm256_and_ps(a, _mm256_cmp_ps::<_CMP_GE_OQ>(a, b)))
        }
        fn and(self, other: Self) -> Self { each!(a = self, b = other => _mm256_and_ps(a, b)) }
        fn or(self, other: Self) -> Self { each!(a = self, b = other => _mm256_or_ps(a, b)) }
        fn shift_left(self, bits: u32) -> Self {
            each!(a = self => cast(_mm256_sllv_epi32(cast(a), _mm256_set1_epi32(bits as i32))))
        }
        fn shift_right(self, bits: u32) -> Self {
            each!(a = self => cast(_mm256_srlv_epi32(cast(a), _mm256_set1_epi32(bits as i32))))
        }
        fn int_to_float(self) -> Self { each!(a = self => _mm256_cvtepi32_ps(cast(a))) }
        fn from_e4m3(codes: [u8; LANES]) -> Self {
            let spread = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(codes)));
            let halves = _mm256_and_si256(spread, _mm256_set1_epi16(!0x4000));
            let (low, high) = (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            Self(_mm256_cvtph_ps(low), _mm256_cvtph_ps(high))
        }
        fn e2m1_to_float(self) -> Self {
            let magnitudes: __m256 = cast([0.0, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 1.5f32]);
            let signs = self.shift_left(28).and(Self::splat(-0.0));
            each!(codes = self => _mm256_permutevar8x32_ps(magnitudes, cast(codes))).or(signs)
        }
        fn from_i8(bytes: [i8; 2 * LANES]) -> Self {
            let [low, high] = cast(bytes);
            Self(cast(_mm256_cvtepi8_epi16(low)), cast(_mm256_cvtepi8_epi16(high)))
        }
        fn low_halves(self) -> [i16; LANES] {
            let Self(low, high) = self.and(Self::splat_bits(0xffff));
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(cast(low), cast(high))))
        }
        fn add_i16(self, other: Self) -> Self { each!(a = self, b = other => cast(_mm256_add_epi16(cast(a), cast(b)))) }
        fn sub_i32(self, other: Self) -> Self { each!(a = self, b = other => cast(_mm256_sub_epi32(cast(a), cast(b)))) }
        fn dot_i16(self, a: Self, b: Self) -> Self {
            each!(sum = self, a = a, b = b => accumulate(sum, _mm256_madd_epi16(cast(a), cast(b))))
        }
        fn load_short(values: &[f32], fill: f32) -> Self {
            let starts = (values.as_ptr(), values.as_ptr().wrapping_add(8));
            each!(start = starts, mask = Self::leading(values.len()) => {
                _mm256_blendv_ps(_mm256_set1_ps(fill), _mm256_maskload_ps(start, cast(mask)), mask)
            })
        }
        fn store_short(self, values: &mut [f32]) -> () {
            let (start, mask) = (values.as_mut_ptr(), Self::leading(values.len()));
            _mm256_maskstore_ps(start, cast(mask.0), self.0);
            _mm256_maskstore_ps(start.wrapping_add(8), cast(mask.1), self.1);
        }
        fn sum(self) -> f32 { reduce!(self, _mm256_add_ps, _mm_add_ps) }
        fn greatest(self) -> f32 { reduce!(self, _mm256_max_ps, _mm_max_ps) }
    }
}
