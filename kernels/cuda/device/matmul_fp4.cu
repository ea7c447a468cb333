// Lists the variants of the product with FP4 weights. matmul.cuh explains the numbers.
#include "matmul.cuh"

MATMUL(matmul_fp4_8x32, FP4, 8, 32, 1, 4, 8, 4)
MATMUL(matmul_fp4_16x64, FP4, 16, 64, 1, 4, 4, 4)
MATMUL(matmul_fp4_32x32, FP4, 32, 32, 1, 4, 4, 4)
MATMUL(matmul_fp4_64x64, FP4, 64, 64, 1, 4, 2, 4)
MATMUL(matmul_fp4_128x128, FP4, 128, 128, 1, 4, 1, 4)
