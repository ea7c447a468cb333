// Lists the variants of the product with bfloat16 weights. matmul.cuh explains the numbers.
#include "matmul.cuh"

MATMUL(matmul_bf16_8x32, BF16, 8, 32, 1, 4, 4, 4)
MATMUL(matmul_bf16_16x64, BF16, 16, 64, 1, 4, 2, 4)
MATMUL(matmul_bf16_32x32, BF16, 32, 32, 1, 4, 2, 4)
MATMUL(matmul_bf16_64x64, BF16, 64, 64, 1, 4, 1, 4)
// A fourth stage would not fit in the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
MATMUL(matmul_bf16_128x128, BF16, 128, 128, 2, 4, 1, 3)
