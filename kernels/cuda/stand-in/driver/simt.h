// Runs a CUDA kernel on the CPU: one block at a time, each of its threads a fiber.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
    unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

constexpr unsigned WARP = 32;
constexpr size_t SHARED_LIMIT = 48 << 10;

struct Kernel {
    const char* name;
    unsigned max_threads;
    size_t parameter_bytes;
    void (*call)(const char* parameters);
    // Whether every pointer parameter is null or passes the check.
    bool (*pointers_pass)(const char* parameters, bool (*check)(const void*));
};

void define(Kernel kernel);
const Kernel* find(const char* name);

struct Launch {
    dim3 grid, block;
    size_t dynamic_shared_bytes;
    const char* parameters;
    // A barrier to ignore, as "file.cu:line", or empty.
    const char* removed_barrier;
};

// False if a block's threads wait for each other in vain, or overrun their shared memory.
bool run(const Kernel& kernel, const Launch& launch);

void barrier(const char* site);

// Waits for all 32 lanes, each of which brings its operands. The last to come calls `combine`.
using Combine = void (*)(void* const* operands);
void meet(void* operands, Combine combine);

void* dynamic_shared();

}  // namespace simt
