// Schedules a block's threads as fibers, and implements their barriers and asynchronous copies.
#include "simt.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#ifndef __x86_64__
#error "The stand-in driver switches fibers in x86-64 assembly."
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Every `__shared__` variable; build.sh gathers them in this section.
extern char __start_device_shared[], __stop_device_shared[];

// Saves this fiber's stack in `from` and resumes `to`. swapcontext would make two system calls.
extern "C" void switch_fiber(void** from, void* to);
asm(R"(
    .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace simt {
namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned SAVED_REGISTERS = 6;
// The size is not a power of two, so that the stacks' tops fall in different cache sets.
constexpr size_t STACK_BYTES = (32 << 10) + 320;
constexpr int POISON = 0xff;

enum class State { Ready, AtWarp, AtBarrier, Done };

struct Copy {
    void* to;
    const void* from;
    unsigned bytes, group;

    void land() const { std::memset(to, 0, 16), std::memcpy(to, from, bytes); }
};

struct Fiber {
    void* stack;
    State state;
    unsigned groups;
};

struct Warp {
    unsigned arrived;
    Combine combine;
    void* operands[WARP];
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
alignas(128) unsigned char shared[SHARED_LIMIT + 16];
Fiber fibers[MAX_THREADS];
std::vector<Copy> copies[MAX_THREADS];
Warp warps[MAX_THREADS / WARP];
void* scheduler;
const Kernel* kernel;
const Launch* launch;
unsigned current, backwards;
bool diverged, strayed;
// Decides, after each barrier, whether warps and lanes go forwards or backwards. Its seed is fixed.
std::minstd_rand coin;

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> table;
    return table;
}

// Resumes a ready lane of the warp that `thread` is in, if there is one.
bool resume_lane(void** from, unsigned thread) {
    for (unsigned step = 1; step <= WARP; step++) {
        unsigned next = thread / WARP * WARP + (backwards ? thread - step : thread + step) % WARP;
        if (fibers[next].state != State::Ready) continue;
        current = threadIdx.x = next;
        switch_fiber(from, fibers[next].stack);
        return true;
    }
    return false;
}

void suspend(State state) {
    Fiber& self = fibers[current];
    self.state = state;
    if (!resume_lane(&self.stack, current)) switch_fiber(&self.stack, scheduler);
}

void fiber_main() {
    kernel->call(launch->parameters);
    suspend(State::Done);
}

// Each warp runs as far as it can before the next starts, which is what exposes a missing barrier.
bool run_block() {
    unsigned threads = blockDim.x;
    for (unsigned thread = 0; thread < threads; thread++) {
        void** top = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES) - 2;
        *top = reinterpret_cast<void*>(fiber_main);
        fibers[thread] = {top - SAVED_REGISTERS, State::Ready, 0};
        copies[thread].clear();
        warps[thread / WARP].arrived = 0;
    }
    for (bool waiting = true; waiting;) {
        backwards = coin() & 1;
        for (unsigned first = 0; first < threads; first += WARP) {
            resume_lane(&scheduler, backwards ? threads - WARP - first : first + WARP - 1);
        }
        waiting = false;
        for (unsigned thread = 0; thread < threads; thread++) {
            State& state = fibers[thread].state;
            if (state == State::AtWarp) return false;
            if (state == State::AtBarrier) state = State::Ready, waiting = true;
        }
    }
    return !diverged && !strayed;
}

}  // namespace

void define(Kernel kernel) { kernels()[kernel.name] = kernel; }

const Kernel* find(const char* name) {
    auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

bool run(const Kernel& to_run, const Launch& with) {
    kernel = &to_run, launch = &with, gridDim = with.grid, blockDim = with.block, diverged = strayed = false;
    std::memset(__start_device_shared, POISON, __stop_device_shared - __start_device_shared);
    std::memset(shared, POISON, with.dynamic_shared_bytes + 16);
    // The last block goes first, since a GPU promises no order.
    for (blockIdx.z = gridDim.z; blockIdx.z-- > 0;) {
        for (blockIdx.y = gridDim.y; blockIdx.y-- > 0;) {
            for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
                if (!run_block()) return false;
            }
        }
    }
    const unsigned char* end = shared + with.dynamic_shared_bytes;
    return std::all_of(end, end + 16, [](unsigned char byte) { return byte == POISON; });
}

void barrier(const char* site) {
    if (*launch->removed_barrier && std::strcmp(site, launch->removed_barrier) == 0) return;
    suspend(State::AtBarrier);
}

void meet(void* operands, Combine combine) {
    Warp& warp = warps[current / WARP];
    diverged |= warp.arrived > 0 && warp.combine != combine;
    warp.combine = combine;
    warp.operands[current % WARP] = operands;
    if (++warp.arrived < WARP || diverged) return suspend(State::AtWarp);
    warp.arrived = 0;
    combine(warp.operands);
    for (unsigned lane = 0; lane < WARP; lane++) fibers[current / WARP * WARP + lane].state = State::Ready;
}

void* dynamic_shared() { return shared; }

bool check_shared(const void* address) {
    size_t offset = static_cast<const unsigned char*>(address) - shared;
    strayed |= offset % 16 != 0 || offset >= launch->dynamic_shared_bytes;
    return !strayed;
}

void copy_async(void* to, const void* from, unsigned bytes) {
    strayed |= bytes > 16 || uintptr_t(from) % 16 != 0 || !launch->may_copy_from(from, bytes);
    if (!check_shared(to)) return;
    Copy copy{to, from, bytes, fibers[current].groups};
    if (launch->copies_land_early) return copy.land();
    std::memset(to, POISON, 16);
    copies[current].push_back(copy);
}

void commit_copies() { fibers[current].groups++; }

void wait_copies(unsigned pending_groups) {
    std::erase_if(copies[current], [=](const Copy& copy) {
        bool is_due = copy.group + pending_groups < fibers[current].groups;
        return is_due && (copy.land(), true);
    });
}

float mma_error() { return launch->mma_error; }

}  // namespace simt
