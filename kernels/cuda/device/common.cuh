// Types and reductions that several kernels use. A struct that is a parameter has a twin in the host code.
#pragma once
#include "intrinsics.cuh"

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32, ALL_LANES = 0xffffffff, NONE = 0xffffffff, PAGE_TOKENS = 16;

// Rows of floats. An absent operand has no data.
struct Rows {
    float* data;
    u32 stride, columns;

    DEVICE float* operator[](u32 row) const { return data + u64(row) * stride; }
};

// One layer of a pool of pages, in the tile order of the `tile` module. Strides count bytes.
struct Layer {
    char* data;
    u64 page_stride;
    u32 key_dim, value_dim;

    DEVICE u32 key_bytes() const { return PAGE_TOKENS * key_dim * 2; }
    DEVICE u32 head_bytes() const { return PAGE_TOKENS * (key_dim + value_dim) * 2; }
    DEVICE char* head(u32 page, u32 head) const { return data + page * page_stride + head * head_bytes(); }
};

// Rows that share an expert: `count` entries of the slots sorted by expert, from `first`.
struct Tile {
    u32 expert, first, count;
};

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp() { return threadIdx.x / WARP; }
DEVICE u32 grid_column() { return blockIdx.y * blockDim.x + threadIdx.x; }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// An integer that sorts as the float does, with NaN as low as minus infinity.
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

// Over each run of LANES lanes, all of which get the result.
template <u32 LANES = WARP, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
#pragma unroll
    for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// In an order that depends only on the block's size. Every thread gets the result.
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
