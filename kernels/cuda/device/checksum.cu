// Computes CRC-64/NVME, so that pages are checked where they lie.
//
// A word is a polynomial over GF(2) with x^0 in its highest bit. Before its final inversion, the CRC of n words is the sum
// of word[i] * x^(64 (n - i)), with the first word inverted. Each thread sums every CHECKSUM_THREADS-th term.
#include "common.cuh"

constexpr u32 CHECKSUM_THREADS = 128;
constexpr u64 CRC_POLYNOMIAL = 0x9a6c9329ac4bc9b5;

struct ChecksumTables {
    // This is each value of each byte of a word, times x^(64 CHECKSUM_THREADS).
    u64 strides[8][256];
    // This is x^(64 (CHECKSUM_THREADS - thread)).
    u64 tails[CHECKSUM_THREADS];
};

struct Span {
    const u64* words;
    u64 count;
};

struct Xor {
    DEVICE u64 operator()(u64 a, u64 b) const { return a ^ b; }
};

// Grid: spans.
KERNEL(checksum, CHECKSUM_THREADS, const Span* spans, const ChecksumTables* tables, u64* checksums) {
    Span span = spans[blockIdx.x];
    u64 sum = 0;
    // The last thread gets the last word.
    for (u64 index = (threadIdx.x + span.count) % CHECKSUM_THREADS; index < span.count; index += CHECKSUM_THREADS) {
        u64 next = index == 0 ? ~span.words[0] : span.words[index];
#pragma unroll
        for (u32 byte = 0; byte < 8; byte++) next ^= tables->strides[byte][sum >> 8 * byte & 255];
        sum = next;
    }
    u64 product = 0;
    for (u64 factor = tables->tails[threadIdx.x]; sum != 0; sum <<= 1) {
        if (sum >> 63) product ^= factor;
        factor = factor >> 1 ^ (factor & 1 ? CRC_POLYNOMIAL : 0);
    }
    product = block_reduce(product, Xor{});
    if (threadIdx.x == 0) checksums[blockIdx.x] = span.count > 0 ? ~product : 0;
}
