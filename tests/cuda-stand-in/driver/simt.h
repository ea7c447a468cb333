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
constexpr size_t SHARED_LIMIT = 227 << 10;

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
    // An asynchronous copy lands as it starts. Otherwise its target is spoilt then, and filled only by its wait.
    bool copies_land_early;
    // The share by which every `mma` is too large.
    float mma_error;
    bool (*may_copy_from)(const void* address, size_t bytes);
};

// False if a block's threads wait for each other in vain, overrun their shared memory, or copy from outside an
// allocation.
bool run(const Kernel& kernel, const Launch& launch);

void barrier(const char* site);

// Waits for all 32 lanes, each of which brings its operands. The last to come calls `combine`.
using Combine = void (*)(void* const* operands);
void meet(void* operands, Combine combine);

void* dynamic_shared();

// Fails the launch unless these 16 bytes are in its dynamic shared memory.
bool check_shared(const void* address);

// `cp.async` and its groups, for the calling thread.
void copy_async(void* to, const void* from, unsigned bytes);
void commit_copies();
void wait_copies(unsigned pending_groups);

float mma_error();

}  // namespace simt
