// Defines how the stand-in's tensor cores round, which its `mma` and its cuBLASLt share.
#pragma once

#include <cstdint>
#include <cstring>

namespace stand_in {

using Floats8 = float __attribute__((vector_size(32)));
using Doubles8 = double __attribute__((vector_size(64)));

inline float from_bf16(uint16_t half) {
    uint32_t bits = uint32_t(half) << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

inline uint16_t to_bf16(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Adds 16 products to each of 8 sums. As on a GPU they are added in a wider format and rounded once, so it shows in the
// bits which products went together.
inline void add_products(Floats8& sums, const float* a, const Doubles8* b) {
    Doubles8 wide = __builtin_convertvector(sums, Doubles8);
    for (unsigned k = 0; k < 16; k++) wide += double(a[k]) * b[k];
    sums = __builtin_convertvector(wide, Floats8);
}

}  // namespace stand_in
