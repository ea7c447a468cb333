// All that only a GPU's compiler understands. The stand-in driver has its own version of this file.
#ifndef BATON_INTRINSICS
#define BATON_INTRINSICS

#define KERNEL(name, threads, ...) extern "C" __global__ void __launch_bounds__(threads, 1) name(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

DEVICE uint4* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return memory;
}

// Rounds to nearest even.
DEVICE unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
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
