// Holds all that only a GPU's compiler understands. The stand-in driver has its own version of this file.
#ifndef BATON_INTRINSICS
#define BATON_INTRINSICS

#define KERNEL(name, threads, ...) extern "C" __global__ void __launch_bounds__(threads, 1) name(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

DEVICE uint4* dynamic_shared() {
    extern __shared__ __align__(128) uint4 memory[];
    return memory;
}

// Rounds to nearest even.
DEVICE unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Computes a * b + c for both halves of bfloat16 pairs, rounded once.
DEVICE unsigned fma_bf16_pair(unsigned a, unsigned b, unsigned c) {
    unsigned pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// Computes 2^x in one instruction. It is exactly 1 at 0, and 0 far below.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// Starts to copy `bytes` from global memory, and fills the rest of the 16 with zeros. `from` is valid even for 0.
DEVICE void copy_async(uint4* to, const uint4* from, unsigned bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

// Closes a group of this thread's copies, which may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest PENDING groups. Other threads see the bytes only after a barrier.
template <unsigned PENDING> DEVICE void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices of bfloat16 from shared memory, by a whole warp. Lanes 8m..8m + 8 name the rows of matrix
// m, and each lane gets pair lane % 4 of row lane / 4 of every matrix.
DEVICE uint4 load_matrices(const uint4* row) {
    uint4 pairs;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(unsigned(__cvta_generic_to_shared(row)))
                 : "memory");
    return pairs;
}

// c (16 x 8) += a (16 x 16) times b (16 x 8), in bfloat16 pairs, by a whole warp. With g = lane / 4 and
// t = lane % 4, a lane holds
//   a: row g, row g + 8 at k = 2t and 2t + 1; then the same rows at k = 2t + 8 and 2t + 9
//   b: column g at k = 2t and 2t + 1; then at k = 2t + 8 and 2t + 9
//   c: row g, then row g + 8, at columns 2t and 2t + 1
DEVICE void mma(float (&c)[4], uint4 a, uint2 b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

#endif
