// Defines how weight matrices lie in memory, and what each stored weight stands for.
//
// Outputs are padded to a multiple of 8, and inputs to whole steps of 64. BF16 is row-major, as cuBLASLt needs it. The
// other formats are [8 outputs][step][lane], where lane 4g + t holds what `mma` wants of it: for output g, the pairs of
// inputs at 2t, 2t + 8 and so on up to 2t + 56.
#pragma once
#include "common.cuh"

constexpr u32 STEP = 64;
// The inputs that one scale covers are a multiple of this many.
constexpr u32 HALF_STEP = 32;

enum Format : u32 { BF16, INT8, INT4, FP8, FP4 };

// The scale of FP4 weights is the float with these bits, and a byte in bits 20 to 27.
constexpr u32 FP4_SCALE_BASE = 96 << 23;

struct Matrix {
    const uint4* codes;
    // The scales are [8 outputs][group][output]. Each is a float32, except for INT4: there the upper half is the
    // scale's first bfloat16, the next 12 bits begin a bfloat16 with the remainder, and the last 4 are the zero point.
    // A group of FP4 is a step, whose word has a byte for every 16 inputs. One more group holds each output's factor.
    const u32* scales;
    // This lists the input that each packed column stands for, or NONE. It is null if the inputs are in order.
    const u32* order;
};

struct Shape {
    Format format;
    u32 outputs, steps, half_steps_per_group, groups;

    DEVICE u32 last_eight() const { return (outputs - 1) / 8; }
    // Returns where the eight outputs' scales begin.
    DEVICE u32 scales(u32 eight, u32 half_step) const {
        return (eight * groups + min(half_step / half_steps_per_group, groups - 1)) * 8;
    }
};

// Returns what the sum of an output with FP4 weights is multiplied by.
DEVICE float fp4_factor(Matrix matrix, Shape shape, u32 output) {
    return __uint_as_float(matrix.scales[((output / 8 + 1) * shape.groups - 1) * 8 + output % 8]);
}

// E2M1's fields, moved into a float's, give the value over 2^126.
DEVICE float decode_e2m1(u32 code) { return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f; }

// Returns `code` minus `zero`, without the slow conversion from integers.
DEVICE float difference(u32 code, u32 zero) {
    return __uint_as_float(0x4b000000 | code) - __uint_as_float(0x4b000000 | zero);
}

DEVICE float decode_byte(Format format, u32 word, u32 byte, u32 scale) {
    if (format == INT8) return difference(word >> 8 * byte & 255, 128) * __uint_as_float(scale);
    // E4M3's fields, moved into a float's, give the value over 2^120.
    u32 bits = u32(int(word << (24 - 8 * byte)) >> 4) & 0x87f00000;
    return __uint_as_float(bits) * 0x1p120f * __uint_as_float(scale);
}

// Returns two neighbouring weights of an output, from the even column `column`, as bfloat16. This defines every format.
DEVICE u32 weight_pair(Matrix matrix, Shape shape, u32 output, u32 column) {
    const u32* words = reinterpret_cast<const u32*>(matrix.codes);
    if (shape.format == BF16) return words[(u64(output) * shape.steps * STEP + column) / 2];
    u64 place = (u64(output / 8) * shape.steps + column / STEP) * WARP + output % 8 * 4 + column % 8 / 2;
    u32 pair = column % STEP / 8, scale = matrix.scales[shape.scales(output / 8, column / HALF_STEP) + output % 8];
    if (shape.format == INT8 || shape.format == FP8) {
        u32 word = words[place * 4 + pair / 2], byte = pair % 2 * 2;
        return to_bf16_pair(decode_byte(shape.format, word, byte, scale),
                            decode_byte(shape.format, word, byte + 1, scale));
    }
    u32 codes = words[place * 2 + pair / 4] >> pair % 4 * 4;
    if (shape.format == FP4) {
        float factor = __uint_as_float((scale >> pair / 2 * 8 & 255) << 20 | FP4_SCALE_BASE);
        return to_bf16_pair(decode_e2m1(codes) * factor, decode_e2m1(codes >> 16) * factor);
    }
    float factor = high_half(scale) + low_half(scale & 0xfff0);
    return to_bf16_pair(difference(codes & 15, scale & 15) * factor, difference(codes >> 16 & 15, scale & 15) * factor);
}

// Returns a lane's four pairs of half a step, from 4-bit codes. Only the last operation rounds, so each is what
// `weight_pair` gives.
DEVICE uint4 decode_nibbles(u32 codes, u32 scale) {
    // The bfloat16 of 128 has a last place of 1, so a code in its low bits adds to it.
    constexpr u32 PLUS_128 = 0x43004300, MINUS_128 = 0xc300c300, ONES = 0x3f803f80, MINUS_ZEROS = 0x80008000;
    u32 high = __byte_perm(scale, 0, 0x3232), low = __byte_perm(scale, 0, 0x1010);
    u32 remainder = low & 0xfff0fff0, minus_zero = (low & 0x000f000f) | MINUS_128;
    auto pair = [=](u32 shift) {
        u32 steps = fma_bf16_pair((codes >> shift & 0x000f000f) | PLUS_128, ONES, minus_zero);
        return fma_bf16_pair(steps, high, fma_bf16_pair(steps, remainder, MINUS_ZEROS));
    };
    return {pair(0), pair(4), pair(8), pair(12)};
}

// Returns a lane's four pairs of half a step, from FP4 codes and the two lowest bytes of `scales`. Nothing rounds.
DEVICE uint4 decode_fp4(u32 codes, u32 scales) {
    // As in `decode_e2m1`, the moved codes lack a factor of 2^126, which the scales make up for.
    constexpr u32 BASES = ((FP4_SCALE_BASE >> 16) + (126 << 7)) * 0x10001, MINUS_ZEROS = 0x80008000;
    u32 first = (scales & 255) * 0x100010 + BASES, second = (scales >> 8 & 255) * 0x100010 + BASES;
    auto pair = [=](u32 shift, u32 factors) {
        u32 both = codes >> shift;
        return fma_bf16_pair((both & 0x00070007) << 6 | (both & 0x00080008) << 12, factors, MINUS_ZEROS);
    };
    return {pair(0, first), pair(4, first), pair(8, second), pair(12, second)};
}

// Returns a lane's four pairs of half a step, from 8-bit codes.
DEVICE uint4 decode_bytes(Format format, u32 first, u32 second, u32 scale) {
    auto pair = [=](u32 word, u32 byte) {
        return to_bf16_pair(decode_byte(format, word, byte, scale), decode_byte(format, word, byte + 1, scale));
    };
    return {pair(first, 0), pair(first, 2), pair(second, 0), pair(second, 2)};
}
