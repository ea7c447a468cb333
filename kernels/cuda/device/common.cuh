// Defines the types and reductions that several kernels use. The host mirrors each struct that is a parameter.
#pragma once
#include "intrinsics.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32, ALL_LANES = 0xffffffff, NONE = 0xffffffff, PAGE_TOKENS = 16;

DEVICE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE float round_to_bf16(float value) { return low_half(to_bf16_pair(value, 0.f)); }

// Eight neighbouring values of a row, which is what one thread loads or stores at a time.
struct Octet {
    float values[8];

    DEVICE float& operator[](u32 index) { return values[index]; }
    DEVICE uint4 to_bf16() const {
        return {to_bf16_pair(values[0], values[1]), to_bf16_pair(values[2], values[3]),
                to_bf16_pair(values[4], values[5]), to_bf16_pair(values[6], values[7])};
    }
};

DEVICE Octet octet_of(float4 a, float4 b) { return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}; }

// Rows of float32 or bfloat16. An absent operand has no data.
struct Rows {
    char* data;
    u32 stride, columns, is_bf16, padding;

    DEVICE char* address(u32 row, u32 column) const { return data + ((u64(row) * stride + column) << (2 - is_bf16)); }
    // This is only for rows that the host has checked to be float32.
    DEVICE float* floats(u32 row) const { return reinterpret_cast<float*>(data) + u64(row) * stride; }

    DEVICE float get(u32 row, u32 column) const {
        const char* at = address(row, column);
        return is_bf16 ? low_half(*reinterpret_cast<const u16*>(at)) : *reinterpret_cast<const float*>(at);
    }

    DEVICE void set(u32 row, u32 column, float value) const {
        char* at = address(row, column);
        if (is_bf16) {
            *reinterpret_cast<u16*>(at) = u16(to_bf16_pair(value, 0.f));
        } else {
            *reinterpret_cast<float*>(at) = value;
        }
    }

    // Columns from `end` on read as zero.
    DEVICE Octet load(u32 row, u32 column, u32 end) const {
        const char* at = address(row, column);
        if (column + 8 > end || u64(at) % 16 != 0) {
            Octet octet;
#pragma unroll
            for (u32 i = 0; i < 8; i++) octet[i] = column + i < end ? get(row, column + i) : 0.f;
            return octet;
        }
        if (!is_bf16) return octet_of(reinterpret_cast<const float4*>(at)[0], reinterpret_cast<const float4*>(at)[1]);
        uint4 pairs = *reinterpret_cast<const uint4*>(at);
        return {{low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y), low_half(pairs.z),
                 high_half(pairs.z), low_half(pairs.w), high_half(pairs.w)}};
    }

    // Columns from `end` on are left alone.
    DEVICE void store(u32 row, u32 column, u32 end, Octet octet) const {
        char* at = address(row, column);
        if (column + 8 > end || u64(at) % 16 != 0) {
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                if (column + i < end) set(row, column + i, octet[i]);
            }
        } else if (is_bf16) {
            *reinterpret_cast<uint4*>(at) = octet.to_bf16();
        } else {
            reinterpret_cast<float4*>(at)[0] = {octet[0], octet[1], octet[2], octet[3]};
            reinterpret_cast<float4*>(at)[1] = {octet[4], octet[5], octet[6], octet[7]};
        }
    }
};

// RMS norm, or layer norm if it is centred. The weights cover `width` columns that all runs share, or the whole row.
struct Norm {
    Rows weight, bias;
    u32 width, centred;
    float epsilon;
    u32 padding;

    DEVICE float factor(float squares) const { return 1.f / sqrtf(squares / width + epsilon); }

    // `values` lie `offset` columns into run number `run`.
    DEVICE Octet apply(Octet values, float mean, float factor, u32 run, u32 offset) const {
        u32 first = weight.columns == width ? 0 : run * width;
        Octet weights = weight.load(0, first + offset, first + width);
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] = (values[i] - mean) * factor * weights[i];
        if (!bias.data) return values;
        Octet biases = bias.load(0, first + offset, first + width);
#pragma unroll
        for (u32 i = 0; i < 8; i++) values[i] += biases[i];
        return values;
    }
};

DEVICE float add_up(Octet values, float sum) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) sum += values[i];
    return sum;
}

// Adds the squared distances of the first `count` values from the mean.
DEVICE float add_squares(Octet values, u32 count, float mean, float sum) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) sum = i < count ? fmaf(values[i] - mean, values[i] - mean, sum) : sum;
    return sum;
}

// One layer of a pool of pages, in the tile order of the `tile` module. Strides count bytes.
struct Layer {
    char* data;
    u64 page_stride;
    u32 key_dim, value_dim, head_stride, is_fp8;
    // A cell has this many of the heads, and then this many bytes that are not theirs.
    u32 cell_heads, gap;

    DEVICE char* head(u32 page, u32 head) const {
        return data + page * page_stride + (head * head_stride + head / cell_heads * gap);
    }
    // These return offsets within a head: of a bfloat16 value tile, and of an FP8 tile's scales.
    DEVICE u32 key_bytes() const { return PAGE_TOKENS * key_dim * 2; }
    DEVICE u32 fp8_scales(bool of_values) const { return PAGE_TOKENS * (key_dim + value_dim + of_values); }

    // Returns which of a head's elements this is. Values follow the keys.
    DEVICE u32 element(bool is_value, u32 token, u32 dim) const {
        return is_value ? PAGE_TOKENS * key_dim + (token / 2 * value_dim + dim) * 2 + token % 2
                        : (dim / 2 * PAGE_TOKENS + token) * 2 + dim % 2;
    }
};

// Returns the bfloat16 that two FP8 codes stand for, as `tile::from_fp8` does. Each half of an operand holds one byte.
// The sum carries a code's sign up to the top of its half.
DEVICE u32 from_fp8_pair(u32 codes, u32 scales) { return ((codes * 16 + 0x78007800) & 0x87f087f0) + scales * 128; }

// A tile of rows that share an expert. They are `count` entries, from `first` on, of the slots sorted by expert.
struct Tile {
    u32 expert, first, count;
};

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp() { return threadIdx.x / WARP; }
// Returns the first of this thread's eight columns, in a grid of (rows, blocks of columns).
DEVICE u32 grid_column() { return (blockIdx.y * blockDim.x + threadIdx.x) * 8; }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// Returns an integer that sorts as the float does, with NaN as low as minus infinity.
DEVICE u32 sort_key(float value) {
    u32 bits = __float_as_uint(value == value ? value + 0.f : -infinity());
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Returns where chunk `chunk` of a row of 16-byte chunks lies in shared memory, so that eight rows share no bank.
DEVICE u32 swizzled(u32 row, u32 chunks_per_row, u32 chunk) { return row * chunks_per_row + (chunk ^ row % 8); }

// Reduces over each run of LANES lanes, all of which get the result.
template <u32 LANES = WARP, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
#pragma unroll
    for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Reduces over the block, in an order that depends only on its size. Every thread gets the result.
template <class T, class Op> DEVICE T block_reduce(T value, Op op) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, op);
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = of_warp[0];
    for (u32 other = 1; other < blockDim.x / WARP; other++) value = op(value, of_warp[other]);
    __syncthreads();
    return value;
}
