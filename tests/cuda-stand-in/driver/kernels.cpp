// Compiles the product's kernels for the CPU. This file takes the place of intrinsics.cuh and of CUDA's built-ins. It
// has no variables of its own that start as zero, so its .bss section is the kernels' shared memory.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "simt.h"
#include "tensor_core.h"

namespace {

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

using std::max;
using std::min;

template <class T> T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

float __uint_as_float(unsigned bits) { return load<float>(&bits); }
unsigned __float_as_uint(float value) { return load<unsigned>(&value); }

template <class T> T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }

// Blocks run one after another, so memory needs no fence and no cache is stale.
void __threadfence() {}
template <class T> T __ldcg(const T* address) { return *address; }

void __syncwarp() {
    simt::meet(nullptr, [](void* const*) {});
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++)
        result |= ((low | uint64_t(high) << 32) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// For whole warps only, which is all that the kernels use.
template <class T> T __shfl_xor_sync(unsigned, T value, unsigned distance) {
    struct Operands {
        T given, taken;
        unsigned distance;
    } mine{value, value, distance};
    simt::meet(&mine, [](void* const* lanes) {
        auto of = [=](unsigned lane) { return static_cast<Operands*>(lanes[lane]); };
        for (unsigned lane = 0; lane < simt::WARP; lane++) of(lane)->taken = of(lane ^ of(lane)->distance)->given;
    });
    return mine.taken;
}

uint4* dynamic_shared() { return static_cast<uint4*>(simt::dynamic_shared()); }

unsigned to_bf16_pair(float low, float high) {
    return stand_in::to_bf16(low) | unsigned(stand_in::to_bf16(high)) << 16;
}

// Rounding to a float first could round twice, so a result that a float cannot hold is moved off the tie.
unsigned fma_bf16_pair(unsigned a, unsigned b, unsigned c) {
    auto half = [=](unsigned shift) {
        using stand_in::from_bf16;
        double exact = double(from_bf16(a >> shift)) * from_bf16(b >> shift) + from_bf16(c >> shift);
        unsigned bits = __float_as_uint(float(exact));
        if (float(exact) != exact && bits % 2 == 0) bits += std::abs(exact) > std::abs(float(exact)) ? 1 : -1;
        return __uint_as_float(bits);
    };
    return to_bf16_pair(half(0), half(16));
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

using simt::commit_copies;
using simt::copy_async;
template <unsigned PENDING> void wait_copies() { simt::wait_copies(PENDING); }

// As in the PTX manual's "Warp-level matrix load instruction: ldmatrix".
__attribute__((noinline)) uint4 load_matrices(const uint4* row) {
    struct Operands {
        const unsigned* row;
        unsigned pairs[4];
    } mine{reinterpret_cast<const unsigned*>(simt::check_shared(row) ? row : dynamic_shared())};
    simt::meet(&mine, [](void* const* lanes) {
        auto of = [=](unsigned lane) { return static_cast<Operands*>(lanes[lane]); };
        for (unsigned lane = 0; lane < simt::WARP; lane++) {
            for (unsigned matrix = 0; matrix < 4; matrix++)
                of(lane)->pairs[matrix] = of(8 * matrix + lane / 4)->row[lane % 4];
        }
    });
    return {mine.pairs[0], mine.pairs[1], mine.pairs[2], mine.pairs[3]};
}

struct MmaOperands {
    float c[4];
    uint4 a;
    uint2 b;
};

// The fragments are laid out as in the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type".
void multiply_fragments(void* const* lanes) {
    float a[16][16];
    stand_in::Doubles8 b[16];
    stand_in::Floats8 c[16];
    for (unsigned lane = 0; lane < simt::WARP; lane++) {
        auto& given = *static_cast<MmaOperands*>(lanes[lane]);
        auto element = [](const void* fragment, unsigned i) {
            return __uint_as_float(unsigned(load<uint16_t>(static_cast<const char*>(fragment) + 2 * i)) << 16);
        };
        unsigned group = lane / 4, pair = lane % 4 * 2;
        for (unsigned i = 0; i < 8; i++) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(&given.a, i);
        for (unsigned i = 0; i < 4; i++) b[pair + i % 2 + i / 2 * 8][group] = element(&given.b, i);
        for (unsigned i = 0; i < 4; i++) c[group + i / 2 * 8][pair + i % 2] = given.c[i];
    }
    float factor = 1 + simt::mma_error();
    for (unsigned row = 0; row < 16; row++) stand_in::add_products(c[row], a[row], b), c[row] *= factor;
    for (unsigned lane = 0; lane < simt::WARP; lane++) {
        float* taken = static_cast<MmaOperands*>(lanes[lane])->c;
        for (unsigned i = 0; i < 4; i++) taken[i] = c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

__attribute__((noinline)) void mma(float (&c)[4], uint4 a, uint2 b) {
    MmaOperands mine{{c[0], c[1], c[2], c[3]}, a, b};
    simt::meet(&mine, multiply_fragments);
    std::copy_n(mine.c, 4, c);
}

// Unpacks a launch's parameters, each of which lies at the next multiple of its alignment.
template <auto FUNCTION> struct Signature;

template <class... P, void (*FUNCTION)(P...)> struct Signature<FUNCTION> {
    static constexpr std::array<size_t, sizeof...(P) + 1> OFFSETS = [] {
        std::array<size_t, sizeof...(P) + 1> offsets{};
        size_t end = 0, index = 0;
        ((offsets[index] = (end + alignof(P) - 1) / alignof(P) * alignof(P), end = offsets[index++] + sizeof(P)), ...);
        offsets[index] = end;
        return offsets;
    }();

    template <size_t... I> static void define(const char* name, unsigned threads, std::index_sequence<I...>) {
        auto call = [](const char* bytes) { FUNCTION(load<P>(bytes + OFFSETS[I])...); };
        auto pointers_pass = [](const char* bytes, bool (*check)(const void*)) {
            auto passes = [=](size_t at) { return !load<void*>(bytes + at) || check(load<void*>(bytes + at)); };
            return ((!std::is_pointer_v<P> || passes(OFFSETS[I])) && ...);
        };
        simt::define({name, threads, OFFSETS.back(), call, pointers_pass});
    }

    Signature(const char* name, unsigned threads) { define(name, threads, std::index_sequence_for<P...>{}); }
};

#define BATON_INTRINSICS
#define DEVICE inline
#define KERNEL(name, threads, ...)                       \
    void name(__VA_ARGS__);                              \
    const Signature<name> name##_entry(#name, threads);  \
    void name(__VA_ARGS__)
#define __shared__ static
#define TEXT(value) #value
#define TEXT_OF(macro) TEXT(macro)
#define __syncthreads() simt::barrier(__FILE_NAME__ ":" TEXT_OF(__LINE__))

#include "attention_bf16.cu"
#include "attention_fp8.cu"
#include "basic.cu"
#include "matmul_bf16.cu"
#include "matmul_fp4.cu"
#include "matmul_fp8.cu"
#include "matmul_int4.cu"
#include "matmul_int8.cu"

}  // namespace
