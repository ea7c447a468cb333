// Lists the variants of the product with int8 weights. matmul.cuh explains the numbers.
#include "matmul.cuh"

MATMUL(matmul_int8_8x32, INT8, 8, 32, 1, 4, 4, 5)
MATMUL(matmul_int8_16x64, INT8, 16, 64, 1, 4, 2, 5)
MATMUL(matmul_int8_32x32, INT8, 32, 32, 1, 4, 2, 5)
MATMUL(matmul_int8_64x64, INT8, 64, 64, 1, 4, 1, 5)
// A fourth stage would not fit in the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
MATMUL(matmul_int8_128x128, INT8, 128, 128, 1, 4, 1, 3)
