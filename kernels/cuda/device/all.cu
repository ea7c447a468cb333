// The one translation unit. It needs no CUDA header, so NVRTC alone can compile it.
#include "attention.cu"
#include "experts.cu"
#include "matmul.cu"
#include "pages.cu"
#include "rows.cu"
#include "sampling.cu"
