// The product's kernels, compiled for the CPU. This file takes the place of intrinsics.cuh and of CUDA's built-ins.
// It has no variables of its own that start as zero, so its .bss section is the kernels' shared memory.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "simt.h"

namespace {

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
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

unsigned to_bf16(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

struct MmaOperands {
    float c[4];
    uint4 a;
    uint2 b;
};

// The fragments are laid out as in the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type".
void multiply_fragments(void* const* lanes) {
    using Row = float __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], c[16];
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
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned k = 0; k < 16; k++) c[row] += a[row][k] * b[k];
    }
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

#include "all.cu"

}  // namespace
