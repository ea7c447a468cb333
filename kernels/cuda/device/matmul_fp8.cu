// Lists the variants of the product with FP8 weights. matmul.cuh explains the numbers.
#include "matmul.cuh"

MATMUL(matmul_fp8_8x32, FP8, 8, 32, 1, 4, 4, 5)
MATMUL(matmul_fp8_16x64, FP8, 16, 64, 1, 4, 2, 5)
MATMUL(matmul_fp8_32x32, FP8, 32, 32, 1, 4, 2, 5)
MATMUL(matmul_fp8_64x64, FP8, 64, 64, 1, 4, 1, 5)
// A fourth stage would not fit in the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
MATMUL(matmul_fp8_128x128, FP8, 128, 128, 1, 4, 1, 3)
