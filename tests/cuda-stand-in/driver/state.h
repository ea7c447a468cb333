// Holds what the stand-in driver's calls share: streams, memory and the lock over both.
#pragma once

#include <chrono>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "device.h"
#include "memory.h"

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
};

struct Queue {
    std::deque<std::function<int()>> work;
    uint64_t queued = 0, finished = 0;
    int failure = SUCCESS;
};
using Stream = std::shared_ptr<Queue>;

// A point in a stream.
struct Event {
    Stream stream;
    uint64_t position = 0;
    // When the stream got there, unless the event was made without timing.
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

// The counters are per thread, as are the faults, so that tests do not see each other's.
struct Counters {
    uint64_t allocations, synchronizations, launches, stream_waits, bytes_to_device, bytes_to_host;
};
inline thread_local Counters counters;
// The bytes are counted by the size of the allocation that they came from.
inline thread_local std::map<uint64_t, uint64_t> streamed_bytes;
inline thread_local bool copies_land_early;
inline thread_local std::string removed_barrier;
inline thread_local int64_t removed_wait = -1;
inline thread_local int device = -1;

inline std::mutex driver;
inline bool initialized;
// The devices whose primary context has been opened.
inline std::set<int> retained;
inline Allocations device_memory(true), pinned_memory(false);

inline long setting(const char* name, long fallback) {
    const char* value = std::getenv(name);
    return value ? std::atol(value) : fallback;
}

// Tells whether a variable's list, separated by commas, has the name.
inline bool is_listed(const char* variable, const std::string& name) {
    const char* list = std::getenv(variable);
    return list && (',' + std::string(list) + ',').find(',' + name + ',') != std::string::npos;
}

inline int device_count() { return setting("STAND_IN_DEVICES", 4); }
inline size_t total_memory() { return setting("STAND_IN_MEMORY_MB", 2048) << 20; }

inline int reach(const Event& event) {
    if (!event.stream) return SUCCESS;
    Queue& queue = *event.stream;
    for (; queue.finished < event.position; queue.finished++) {
        auto work = std::move(queue.work.front());
        queue.work.pop_front();
        if (queue.failure == SUCCESS) queue.failure = work();
    }
    return queue.failure;
}

inline int synchronize(const Event& event) {
    counters.synchronizations++;
    device_memory.open();
    int status = reach(event);
    device_memory.close();
    return status;
}

// Baton names a stream in every call, so the default stream is refused.
inline int push(Stream* stream, std::function<int()> work) {
    if (!stream) return INVALID_HANDLE;
    (*stream)->work.push_back(std::move(work));
    (*stream)->queued++;
    return SUCCESS;
}

// Pageable memory is refused: a real driver would copy it synchronously.
inline int copy(void* to, const Allocations& to_space, const void* from, const Allocations& from_space, size_t bytes,
                Stream* stream) {
    auto valid = [=, &to_space, &from_space] { return to_space.holds(to, bytes) && from_space.holds(from, bytes); };
    if (!valid()) return INVALID_VALUE;
    return push(stream, [=] { return valid() ? (std::memcpy(to, from, bytes), SUCCESS) : ILLEGAL_ADDRESS; });
}

inline int allocate(Allocations& space, void** address, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    counters.allocations++;
    *address = space.allocate(bytes);
    return *address ? SUCCESS : OUT_OF_MEMORY;
}

#define API extern "C" EXPORT int
#define NEEDS_INIT                 \
    std::lock_guard lock(driver);  \
    if (!initialized) return NOT_INITIALIZED
#define NEEDS_CONTEXT \
    NEEDS_INIT;       \
    if (device < 0) return INVALID_CONTEXT
