//! Defines how each weight format lies in a panel, and how one step along the inputs is multiplied.
//!
//! A panel holds 16 outputs, one in each lane, so an output's chain of operations does not depend on its neighbours.
//! Along the inputs a panel is cut into groups, each with its own scale. A group consists of blocks, and a block of 16
//! steps.

use baton_kernels::Fp4;

use crate::simd::math::ROUNDER;
use crate::simd::{LANES, LINE, Simd};

pub const STEPS: usize = 16;
pub const FP4_GROUP_INPUTS: usize = 256;

/// What a format needs to know about one row's activations in one group.
pub type GroupStats = [f32; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanelKind {
    Bf16,
    /// Weights that were quantized as they loaded.
    Int8,
    Int4,
    Fp8,
    /// A checkpoint's own 8-bit integers.
    StoredInt8,
    Fp4,
}

impl PanelKind {
    pub const fn block_inputs(self) -> usize {
        if matches!(self, Self::Int8) { 4 * STEPS } else { 2 * STEPS }
    }

    pub const fn block_lines(self) -> usize {
        match self {
            Self::Bf16 | Self::Int8 => 16,
            Self::Fp8 | Self::StoredInt8 => 8,
            Self::Int4 | Self::Fp4 => 4,
        }
    }

    /// A quantized group starts with a line of scales. FP4 has a byte for every 16 inputs besides.
    pub const fn header_lines(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Fp4 => 1 + FP4_GROUP_INPUTS / Fp4::GROUP / 4,
            _ => 1,
        }
    }
}

/// A step's weights or activations. With a native instruction they fit in the first vector. Without one, each element
/// is widened and takes twice the space.
pub type Operand<V> = [V; 2];

pub trait PanelFormat {
    const KIND: PanelKind;
    /// If set, tiles read a copy that [`expand`](Self::expand) makes. The two constants below then describe that copy.
    const EXPANDS: bool = false;
    const HEADER_LINES: usize = Self::KIND.header_lines();
    const BLOCK_LINES: usize = Self::KIND.block_lines();

    /// Rewrites one stored group, which may be short.
    fn expand<V: Simd>(_kind: PanelKind, _stored: &[V], _group: &mut [V]) {
        unreachable!("guarded by EXPANDS")
    }

    /// Returns the weights of step `4 * n + step`, where `quarter` points at the block's `n`th quarter.
    ///
    /// # Safety
    /// `quarter` must point at a quarter of a block.
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V>;

    /// Applies the scales that a format has within a group, to the weights of the group's `quarter`th quarter.
    ///
    /// # Safety
    /// `header` must point at a group that has such a quarter.
    #[inline(always)]
    unsafe fn scaled<V: Simd>(weights: Operand<V>, _header: *const u8, _quarter: usize) -> Operand<V> {
        weights
    }

    /// Adds a group's `products` to `sum`.
    fn finish<V: Simd>(products: V, header: V, stats: &GroupStats, sum: V) -> V;

    #[inline(always)]
    fn is_native<V: Simd>() -> bool {
        V::BF16
    }

    /// Returns how many floats one row's packed activations take for one step.
    #[inline(always)]
    fn step_floats<V: Simd>() -> usize {
        if Self::is_native::<V>() { 1 } else { 2 }
    }

    /// Returns a group's stats as they are before its blocks are packed.
    #[inline(always)]
    fn initial_stats<V: Simd>(_values: &[f32]) -> GroupStats {
        GroupStats::default()
    }

    /// Converts one block of activations, which may be short, and adds to its group's stats.
    #[inline(always)]
    fn pack<V: Simd>(values: &[f32], packed: &mut [f32], _stats: &mut GroupStats) {
        pack_floats::<V>(values, packed);
    }

    /// Returns the value that a group's products are added to.
    ///
    /// # Safety
    /// `header` must point at a group.
    #[inline(always)]
    unsafe fn start<V: Simd>(_stats: &GroupStats, _header: *const u8) -> V {
        V::zero()
    }

    #[inline(always)]
    fn dot<V: Simd>(sum: V, weights: Operand<V>, inputs: Operand<V>) -> V {
        if V::BF16 {
            sum.dot_bf16(weights[0], inputs[0])
        } else {
            weights[1].mul_add(inputs[1], weights[0].mul_add(inputs[0], sum))
        }
    }
}

/// Multiplies every row by every panel for one step. Matmul and attention share this routine.
///
/// # Safety
/// `inputs` must point at a step of packed activations for each of `R` rows, `row_stride` floats apart.
#[inline(always)]
pub unsafe fn multiply<V: Simd, F: PanelFormat, const R: usize, const P: usize>(
    sums: &mut [[V; P]; R],
    weights: [Operand<V>; P],
    inputs: *const f32,
    row_stride: usize,
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller promises a step of activations for this row.
        let inputs = unsafe {
            let first = inputs.add(row * row_stride);
            [V::splat(*first), V::splat(*first.add(F::step_floats::<V>() - 1))]
        };
        for panel in 0..P {
            sums[panel] = F::dot(sums[panel], weights[panel], inputs);
        }
    }
}

/// Turns lanes of two bfloat16 each into an operand.
#[inline(always)]
pub fn pairs<V: Simd>(bits: V) -> Operand<V> {
    if V::BF16 { [bits; 2] } else { [bits.shift_left(16), bits.and(V::splat_bits(0xffff_0000))] }
}

/// Writes up to 32 values as activations, and returns the lane sums of what they became.
#[inline(always)]
pub fn pack_floats<V: Simd>(values: &[f32], packed: &mut [f32]) -> V {
    let (low, high) = (V::load(values), V::load(values.get(LANES..).unwrap_or_default()));
    store_floats(low, high, packed)
}

#[inline(always)]
pub fn store_floats<V: Simd>(low: V, high: V, packed: &mut [f32]) -> V {
    if V::BF16 {
        let bits = low.to_bf16(high);
        bits.store(&mut packed[..LANES]);
        bits.shift_left(16) + bits.and(V::splat_bits(0xffff_0000))
    } else {
        low.store(&mut packed[..LANES]);
        high.store(&mut packed[LANES..2 * LANES]);
        low + high
    }
}

/// A step is one line, with two bfloat16 in each lane.
pub struct Bf16Panel;

impl PanelFormat for Bf16Panel {
    const KIND: PanelKind = PanelKind::Bf16;

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is four lines.
        pairs(unsafe { V::read(quarter.add(step * LINE)) })
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, _header: V, _stats: &GroupStats, sum: V) -> V {
        sum + products
    }
}

/// One line holds four steps. Step `s` is nibble `s` of each half of a lane. The header's lanes are scales whose lowest
/// four bits are the zero point.
///
/// Widening each code to a float would cost more than reading it from memory. So codes are multiplied in pairs of 16
/// bits: as bfloat16 if there is an instruction for that, and otherwise as integers, by activations in fixed point. The
/// stats are the unit of that fixed point, and the activations' sum.
pub struct Int4Panel;

impl Int4Panel {
    /// This many products of a code and 16 bits cannot overflow 32 bits.
    const SAFE_SUM: usize = 4096;
}

impl PanelFormat for Int4Panel {
    const KIND: PanelKind = PanelKind::Int4;

    #[inline(always)]
    fn is_native<V: Simd>() -> bool {
        true
    }

    /// A nibble in the low bits of the bfloat16 128 makes it `128 + code`. `finish` takes the offset out again.
    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is one line.
        let codes = unsafe { V::read(quarter) }.shift_right(4 * step as u32).and(V::splat_bits(0x000f_000f));
        [if V::BF16 { codes.or(V::splat_bits(0x4300_4300)) } else { codes }; 2]
    }

    /// The unit is a power of two, so scaling adds no rounding of its own.
    #[inline(always)]
    fn initial_stats<V: Simd>(values: &[f32]) -> GroupStats {
        if V::BF16 {
            return GroupStats::default();
        }
        let mut widest = V::zero();
        for chunk in values.chunks(LANES) {
            widest = V::load(chunk).abs().max(widest);
        }
        let least = widest.greatest() / f32::from(i16::MAX) * values.len().div_ceil(Self::SAFE_SUM) as f32;
        let power_below = f32::from_bits(least.to_bits() & f32::INFINITY.to_bits());
        [(2.0 * power_below).max(f32::MIN_POSITIVE), 0.0]
    }

    #[inline(always)]
    fn pack<V: Simd>(values: &[f32], packed: &mut [f32], [unit, total]: &mut GroupStats) {
        if V::BF16 {
            *total += pack_floats::<V>(values, packed).sum();
            return;
        }
        let (mut sums, per_unit) = (V::zero(), V::splat(unit.recip()));
        let halves = &mut bytemuck::cast_slice_mut::<_, [i16; LANES]>(packed)[..2];
        for (half, values) in halves.iter_mut().zip([values, values.get(LANES..).unwrap_or_default()]) {
            let rounded = V::load(values).mul_add(per_unit, V::splat(ROUNDER));
            sums = sums + (rounded - V::splat(ROUNDER));
            *half = rounded.low_halves();
        }
        *total += sums.sum();
    }

    #[inline(always)]
    fn dot<V: Simd>(sum: V, weights: Operand<V>, inputs: Operand<V>) -> V {
        if V::BF16 { sum.dot_bf16(weights[0], inputs[0]) } else { sum.dot_i16(weights[0], inputs[0]) }
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, &[unit, total]: &GroupStats, sum: V) -> V {
        let (zero, scale) = (header.and(V::splat_bits(15)), header.and(V::splat_bits(!15)));
        if V::BF16 {
            zero.shift_left(16).or(V::splat(128.0)).mul_add(V::splat(-total), products).mul_add(scale, sum)
        } else {
            zero.int_to_float().mul_add(V::splat(-total), products.int_to_float()).mul_add(scale * V::splat(unit), sum)
        }
    }
}

/// A step is one line, with four bytes in each lane. Each byte is its weight plus 128. A group is one block, and
/// activations are quantized in the same groups. The integer sums are exact, with or without an instruction for bytes.
pub struct Int8Panel;

/// Applies the orthogonal Walsh-Hadamard transform to 64 values. It is its own inverse.
///
/// It spreads an outlier over its group, where it would otherwise set the scale and round the rest to nothing. Weights
/// and activations both go through it, so their product stays the same.
#[inline(always)]
pub fn spread<V: Simd>([a, b, c, d]: [V; 4]) -> [V; 4] {
    #[inline(always)]
    fn butterfly<V: Simd, const DISTANCE: usize>(vector: V) -> V {
        let (lanes, mut partners, mut signs) = (vector.to_array(), [0.0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            partners[lane] = lanes[lane ^ DISTANCE];
            signs[lane] = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
        }
        vector.mul_add(V::load(&signs), V::load(&partners))
    }
    let (a, b, c, d) = (a + b, a - b, c + d, c - d);
    let mut vectors = [a + c, b + d, a - c, b - d];
    for vector in &mut vectors {
        let halfway = butterfly::<V, 2>(butterfly::<V, 1>(*vector));
        *vector = butterfly::<V, 8>(butterfly::<V, 4>(halfway)) * V::splat(0.125);
    }
    vectors
}

/// A group's values as multiples of one scale.
pub struct Quantized {
    /// These range from -127 to 127.
    pub multiples: [i16; 4 * LANES],
    pub scale: f32,
    total: f32,
}

impl Quantized {
    #[inline(always)]
    pub fn bytes(&self) -> [i8; 4 * LANES] {
        let mut bytes = [0; 4 * LANES];
        for (byte, &multiple) in bytes.iter_mut().zip(&self.multiples) {
            *byte = multiple as i8;
        }
        bytes
    }

    /// Returns the scale, and the bits of the integer that cancels the weights' offset and any other `excess` of the
    /// products.
    #[inline(always)]
    pub fn stats(&self, excess: i32) -> GroupStats {
        [self.scale, f32::from_bits((self.total as i32).wrapping_mul(-128).wrapping_sub(excess) as u32)]
    }
}

/// Rounds the [`spread`] of up to 64 values.
#[inline(always)]
pub fn quantize<V: Simd>(values: &[f32]) -> Quantized {
    let vectors = match values.first_chunk::<{ 4 * LANES }>() {
        Some(&whole) => bytemuck::cast(whole),
        None => {
            let mut padded = [0.0; 4 * LANES];
            padded[..values.len()].copy_from_slice(values);
            bytemuck::cast(padded)
        }
    };
    let vectors @ [a, b, c, d] = spread::<V>(vectors);
    let widest = a.abs().max(b.abs()).max(c.abs().max(d.abs()));
    let scale = (widest.greatest() / 127.0).max(f32::MIN_POSITIVE);
    let (mut total, mut multiples) = (V::zero(), [0; 4 * LANES]);
    for (vector, multiples) in vectors.into_iter().zip(multiples.as_chunks_mut::<LANES>().0) {
        let rounded = vector.mul_add(V::splat(scale.recip()), V::splat(ROUNDER));
        total = total + (rounded - V::splat(ROUNDER));
        *multiples = rounded.low_halves();
    }
    Quantized { multiples, scale, total: total.sum() }
}

impl Int8Panel {
    /// Widens bytes to 16 bits. The first vector gets each lane's first and third byte, and the second gets the others.
    #[inline(always)]
    pub fn widen<V: Simd>(bytes: V) -> Operand<V> {
        let low_bytes = V::splat_bits(0x00ff_00ff);
        [bytes.and(low_bytes), bytes.shift_right(8).and(low_bytes)]
    }

    /// Writes activations in the order of [`widen`](Self::widen).
    #[inline(always)]
    pub fn store_wide(multiples: &[i16; 4 * LANES], packed: &mut [f32]) {
        let steps = &mut bytemuck::cast_slice_mut::<_, [i16; 4]>(packed)[..STEPS];
        for (step, &[a, b, c, d]) in steps.iter_mut().zip(multiples.as_chunks().0) {
            *step = [a, c, b, d];
        }
    }
}

impl PanelFormat for Int8Panel {
    const KIND: PanelKind = PanelKind::Int8;

    #[inline(always)]
    fn is_native<V: Simd>() -> bool {
        V::BYTES
    }

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is four lines.
        let bytes = unsafe { V::read(quarter.add(step * LINE)) };
        if V::BYTES { [bytes; 2] } else { Self::widen(bytes) }
    }

    #[inline(always)]
    fn pack<V: Simd>(values: &[f32], packed: &mut [f32], stats: &mut GroupStats) {
        let quantized = quantize::<V>(values);
        *stats = quantized.stats(0);
        if V::BYTES {
            bytemuck::cast_slice_mut(packed)[..4 * LANES].copy_from_slice(&quantized.bytes());
        } else {
            Self::store_wide(&quantized.multiples, packed);
        }
    }

    #[inline(always)]
    unsafe fn start<V: Simd>(&[_, correction]: &GroupStats, _header: *const u8) -> V {
        if V::SIGNED_BYTES { V::zero() } else { V::splat(correction) }
    }

    #[inline(always)]
    fn dot<V: Simd>(sum: V, weights: Operand<V>, inputs: Operand<V>) -> V {
        if V::BYTES {
            sum.dot_bytes(weights[0], inputs[0])
        } else {
            sum.dot_i16(weights[0], inputs[0]).dot_i16(weights[1], inputs[1])
        }
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, &[scale, _]: &GroupStats, sum: V) -> V {
        products.int_to_float().mul_add(header * V::splat(scale), sum)
    }
}
