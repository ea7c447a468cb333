//! Implements the vector type for AVX-512, as one 512-bit register.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};

use super::math;
use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Zmm<const VNNI: bool, const BF16: bool>(__m512);

// SAFETY: the type is sixteen floats, with no padding.
unsafe impl<const VNNI: bool, const BF16: bool> Zeroable for Zmm<VNNI, BF16> {}
// SAFETY: the type is sixteen floats, with no padding.
unsafe impl<const VNNI: bool, const BF16: bool> Pod for Zmm<VNNI, BF16> {}

impl<const VNNI: bool, const BF16: bool> Zmm<VNNI, BF16> {
    intrinsics! {
        fn ints(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn from_ints(ints: __m512i) -> Self { Self(_mm512_castsi512_ps(ints)) }
        fn halves(self) -> __m512bh { transmute::<__m512, __m512bh>(self.0) }
    }
}

/// Returns a mask that stays within a slice of this length.
#[inline(always)]
fn leading(length: usize) -> u16 {
    (1 << (length % LANES)) - 1
}

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl<const VNNI: bool, const BF16: bool> $operator for Zmm<VNNI, BF16> {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )*};
}
operators!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

macro_rules! implement {
    ($vnni:literal, $bf16:literal, $features:literal) => {
        impl Simd for Zmm<$vnni, $bf16> {
            const WIDE: bool = true;
            const BF16: bool = $bf16;
            const BYTES: bool = $vnni;
            type Floats = Zmm<$bf16, $bf16>;

            #[inline(always)]
            fn enter<R>(body: impl FnOnce() -> R) -> R {
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,popcnt", enable = $features)]
                #[inline(never)]
                fn compiled<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: only `dispatch` names this type, and only once these features were detected.
                unsafe { compiled(body) }
            }

            intrinsics! {
                fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
                fn mul_add(self, factor: Self, addend: Self) -> Self {
                    Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
                }
                fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
                fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
                fn at_least(self, floor: Self) -> u16 { _mm512_cmp_ps_mask::<_CMP_GE_OQ>(self.0, floor.0) }
                fn keep_at_least(self, floor: Self) -> Self { Self(_mm512_maskz_mov_ps(self.at_least(floor), self.0)) }
                fn and(self, other: Self) -> Self { Self::from_ints(_mm512_and_si512(self.ints(), other.ints())) }
                fn or(self, other: Self) -> Self { Self::from_ints(_mm512_or_si512(self.ints(), other.ints())) }
                fn shift_left(self, bits: u32) -> Self {
                    Self::from_ints(_mm512_sllv_epi32(self.ints(), _mm512_set1_epi32(bits as i32)))
                }
                fn shift_right(self, bits: u32) -> Self {
                    Self::from_ints(_mm512_srlv_epi32(self.ints(), _mm512_set1_epi32(bits as i32)))
                }
                fn int_to_float(self) -> Self { Self(_mm512_cvtepi32_ps(self.ints())) }
                fn from_e4m3(codes: [u8; LANES]) -> Self {
                    let spread = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(codes)));
                    Self(_mm512_cvtph_ps(_mm256_and_si256(spread, _mm256_set1_epi16(!0x4000))))
                }
                fn e2m1_to_float(self) -> Self {
                    let values = [
                        0.0, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 1.5, -0.0, -0.125, -0.25, -0.375, -0.5, -0.75, -1.0, -1.5f32,
                    ];
                    Self(_mm512_permutexvar_ps(self.ints(), Self::load(&values).0))
                }
                fn from_i8(bytes: [i8; 2 * LANES]) -> Self { Self::from_ints(_mm512_cvtepi8_epi16(cast(bytes))) }
                fn add_i16(self, other: Self) -> Self { Self::from_ints(_mm512_add_epi16(self.ints(), other.ints())) }
                fn sub_i32(self, other: Self) -> Self { Self::from_ints(_mm512_sub_epi32(self.ints(), other.ints())) }
                fn dot_i16(self, a: Self, b: Self) -> Self {
                    Self::from_ints(_mm512_add_epi32(self.ints(), _mm512_madd_epi16(a.ints(), b.ints())))
                }
                fn dot_bytes(self, unsigned: Self, signed: Self) -> Self {
                    assert!(Self::BYTES);
                    Self::from_ints(_mm512_dpbusd_epi32(self.ints(), unsigned.ints(), signed.ints()))
                }
                fn dot_bf16(self, a: Self, b: Self) -> Self {
                    assert!(Self::BF16);
                    Self(_mm512_dpbf16_ps(self.0, a.halves(), b.halves()))
                }
                fn to_bf16(self, next: Self) -> Self {
                    assert!(Self::BF16);
                    Self(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(next.0, self.0)))
                }
                fn load_short(values: &[f32], fill: f32) -> Self {
                    Self(_mm512_mask_loadu_ps(_mm512_set1_ps(fill), leading(values.len()), values.as_ptr()))
                }
                fn store_short(self, values: &mut [f32]) -> () {
                    _mm512_mask_storeu_ps(values.as_mut_ptr(), leading(values.len()), self.0)
                }
                fn compress(self, mask: u16) -> Self { Self(_mm512_mask_compress_ps(self.0, mask, self.0)) }
                fn coarse_exp2(self) -> Self {
                    if !Self::BF16 {
                        return math::exp2(self);
                    }
                    // The polynomial is a minimax fit on [0, 1], and scaling supplies the power of the integer part.
                    let fraction = Self(_mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0));
                    let power = math::polynomial(fraction, &[0.077_067_04, 0.227_645, 0.695_116_8, 1.0]);
                    Self(_mm512_scalef_ps(power.0, self.0))
                }
                fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
                fn greatest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
            }
        }
    };
}
implement!(false, false, "avx512f");
implement!(true, false, "avx512vnni");
implement!(true, true, "avx512vnni,avx512bf16");
