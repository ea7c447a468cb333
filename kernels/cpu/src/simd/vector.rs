//! Defines the operations that every vector type has, and the macros that kernels are written with.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

pub const LANES: usize = 16;

/// One vector has this many bytes, and so has one cache line.
pub const LINE: usize = 64;

/// Evaluates `$body` in a function compiled for `$vector`'s instruction set.
macro_rules! enter {
    ($vector:ident, $body:expr $(,)?) => {
        $vector::enter(
            #[inline(always)]
            || $body,
        )
    };
}

/// Spells out a loop of at most 8 rounds. An array stays in registers only if every index into it is a constant, and
/// the compiler does not unroll long bodies itself.
macro_rules! unrolled {
    ($index:ident in $count:expr, $body:block) => {
        const { assert!($count <= 8) };
        $crate::simd::unrolled!(@each $index, $count, $body, 0 1 2 3 4 5 6 7);
    };
    (@each $index:ident, $count:expr, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*};
}

pub(crate) use {enter, unrolled};

/// Lanes are floats, except where a method says that it reads their bits as something else.
pub trait Simd: Pod + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// The register file holds 32 of these vectors, rather than 8.
    const WIDE: bool = false;
    /// The set has [`dot_bf16`](Self::dot_bf16) and [`to_bf16`](Self::to_bf16).
    const BF16: bool = false;
    /// The set has [`dot_bytes`](Self::dot_bytes).
    const BYTES: bool = false;
    /// The set's `dot_bytes` subtracts 128 from each unsigned byte first.
    const SIGNED_BYTES: bool = false;

    /// The type to use for float work, so that sets which differ only for bytes share its code.
    type Floats: Simd;

    /// Runs `body` in a function of its own that is compiled for this instruction set.
    fn enter<R>(body: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;
    /// Returns `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Returns the greater lanes, and `other`'s where either is NaN.
    fn max(self, other: Self) -> Self;
    /// Returns the lesser lanes, and `other`'s where either is NaN.
    fn min(self, other: Self) -> Self;
    /// Bit `i` is set if lane `i` is at least `floor`'s.
    fn at_least(self, floor: Self) -> u16;
    /// Zeroes the lanes below `floor`.
    fn keep_at_least(self, floor: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;

    /// Converts lanes that hold `i32`.
    fn int_to_float(self) -> Self;
    /// Returns the values of finite E4M3 codes, over 256.
    fn from_e4m3(codes: [u8; LANES]) -> Self;
    /// Returns the value of the E2M1 code in each lane's lowest four bits, over 4.
    #[inline(always)]
    fn e2m1_to_float(self) -> Self {
        // Read as a normal float, the two least codes would be too large, and the line puts them right.
        let normal = self.shift_left(22).and(Self::splat_bits(7 << 22)).or(Self::splat(0.125));
        let magnitude = normal.min(normal + normal - Self::splat(0.25));
        magnitude.or(self.shift_left(28).and(Self::splat(-0.0)))
    }
    /// Widens 32 bytes to the `i16` halves of the lanes, in order.
    fn from_i8(bytes: [i8; 2 * LANES]) -> Self;

    /// Returns the low 16 bits of each lane.
    #[inline(always)]
    fn low_halves(self) -> [i16; LANES] {
        let mut halves = [0; LANES];
        for (half, lane) in halves.iter_mut().zip(self.to_array()) {
            *half = lane.to_bits() as i16;
        }
        halves
    }

    fn add_i16(self, other: Self) -> Self;
    fn sub_i32(self, other: Self) -> Self;

    /// Adds to each `i32` lane the two products of its `i16` halves in `a` and `b`.
    fn dot_i16(self, a: Self, b: Self) -> Self;

    /// Adds to each `i32` lane the four products of its bytes.
    fn dot_bytes(self, _unsigned: Self, _signed: Self) -> Self {
        unreachable!("guarded by BYTES")
    }

    /// Adds to each lane the two products of its bfloat16 halves in `a` and `b`.
    fn dot_bf16(self, _a: Self, _b: Self) -> Self {
        unreachable!("guarded by BF16")
    }

    /// Rounds 32 floats to bfloat16, in order.
    fn to_bf16(self, _next: Self) -> Self {
        unreachable!("guarded by BF16")
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn splat_bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat_bits(0x7fff_ffff))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        bytemuck::cast(self)
    }

    /// Returns the sum of the lanes, in a fixed order.
    fn sum(self) -> f32;
    fn greatest(self) -> f32;

    /// Loads fewer than 16 values, and puts `fill` in the other lanes.
    #[inline(always)]
    fn load_short(values: &[f32], fill: f32) -> Self {
        let mut lanes = [fill; LANES];
        lanes[..values.len()].copy_from_slice(values);
        bytemuck::cast(lanes)
    }

    #[inline(always)]
    fn store_short(self, values: &mut [f32]) {
        values.copy_from_slice(&self.to_array()[..values.len()]);
    }

    /// Moves the lanes of `mask` to the front, in order. The other lanes end up with any values.
    #[inline(always)]
    fn compress(self, mask: u16) -> Self {
        let (mut kept, mut count) = ([0.0; LANES], 0);
        for (lane, value) in self.to_array().into_iter().enumerate() {
            kept[count % LANES] = value;
            count += usize::from(mask >> lane & 1);
        }
        bytemuck::cast(kept)
    }

    /// Returns `2^x` within 1e-4, for a result that is about to be rounded to bfloat16. Minus infinity gives exactly 0.
    fn coarse_exp2(self) -> Self;

    /// Returns the first 16 values, with `fill` in place of any that are missing.
    #[inline(always)]
    fn load_or(values: &[f32], fill: f32) -> Self {
        match values.first_chunk::<LANES>() {
            Some(whole) => bytemuck::cast(*whole),
            None => Self::load_short(values, fill),
        }
    }

    #[inline(always)]
    fn load(values: &[f32]) -> Self {
        Self::load_or(values, 0.0)
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        match values.first_chunk_mut::<LANES>() {
            Some(whole) => *whole = self.to_array(),
            None => self.store_short(values),
        }
    }

    /// # Safety
    /// `source` must have 64 readable bytes.
    #[inline(always)]
    unsafe fn read(source: *const u8) -> Self {
        // SAFETY: the caller promises the bytes, and any bits are a valid vector.
        unsafe { source.cast::<Self>().read_unaligned() }
    }
}

/// Starts loading a line into the caches. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Defines inlined methods whose bodies are intrinsics of the implementing type's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: only `dispatch` names the type, and only once its instruction set was detected.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
