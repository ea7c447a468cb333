// Lists the variants of the product with 4-bit weights. matmul.cuh explains the numbers.
#include "matmul.cuh"

MATMUL(matmul_int4_8x32, INT4, 8, 32, 1, 4, 8, 4)
MATMUL(matmul_int4_16x64, INT4, 16, 64, 1, 4, 4, 4)
MATMUL(matmul_int4_32x32, INT4, 32, 32, 1, 4, 4, 4)
MATMUL(matmul_int4_64x64, INT4, 64, 64, 1, 4, 2, 4)
MATMUL(matmul_int4_128x128, INT4, 128, 128, 1, 4, 1, 4)
