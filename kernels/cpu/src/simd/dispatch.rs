//! Chooses the vector type of a detected instruction set.

/// Evaluates `$body` with `$vector` naming the instruction set's vector type.
macro_rules! dispatch {
    ($detected:expr, $vector:ident => $body:expr) => {{
        use $crate::Isa;
        match $detected.isa() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => $crate::simd::dispatch!(@with $crate::simd::avx512::Zmm<true, true>, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => $crate::simd::dispatch!(@with $crate::simd::avx512::Zmm<true, false>, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => $crate::simd::dispatch!(@with $crate::simd::avx512::Zmm<false, false>, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => $crate::simd::dispatch!(@with $crate::simd::avx2::YmmPair, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonBf16 => $crate::simd::dispatch!(@with $crate::simd::neon::Quad<true, true>, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => $crate::simd::dispatch!(@with $crate::simd::neon::Quad<true, false>, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => $crate::simd::dispatch!(@with $crate::simd::neon::Quad<false, false>, $vector, $body),
            _ => $crate::simd::dispatch!(@with $crate::simd::portable::PortableVector, $vector, $body),
        }
    }};
    (@with $type:ty, $vector:ident, $body:expr) => {{
        type $vector = $type;
        $body
    }};
}

/// Dispatches and enters in one, for a body that does vector work itself and multiplies no bytes.
macro_rules! vectorized {
    ($detected:expr, $vector:ident => $body:expr) => {
        $crate::simd::dispatch!($detected, Any => {
            type $vector = <Any as Simd>::Floats;
            $crate::simd::enter!($vector, $body)
        })
    };
}
pub(crate) use {dispatch, vectorized};
