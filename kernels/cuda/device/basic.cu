// Gathers all the kernels that have no variants into one unit. No unit needs a CUDA header, so NVRTC alone can compile
// them.
#include "checksum.cu"
#include "compression.cu"
#include "convolution.cu"
#include "defining.cu"
#include "experts.cu"
#include "index.cu"
#include "operands.cu"
#include "pages.cu"
#include "recurrence.cu"
#include "rows.cu"
#include "sampling.cu"
