// UCX's CUDA module links against NVML, and does without it when it has nothing more than this.
#include "device.h"

extern "C" EXPORT const char* nvmlErrorString(int) { return "the stand-in has no NVML"; }
