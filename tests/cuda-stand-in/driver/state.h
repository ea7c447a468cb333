// Holds what the stand-in driver's calls share: streams, memory and the lock over both.
#pragma once

#include <chrono>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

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
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
};

using Work = std::function<int()>;

struct Queue {
    std::deque<Work> work;
    uint64_t queued = 0, finished = 0;
    int failure = SUCCESS;
    // While this is set, work goes into the capture, after the nodes with the numbers in `follows`.
    std::shared_ptr<struct Capture> capture;
    std::set<size_t> follows;
};
using Stream = std::shared_ptr<Queue>;

enum CaptureMode { GLOBAL = 0, THREAD_LOCAL = 1, RELAXED = 2 };

struct Capture {
    Capture(CaptureMode mode, std::thread::id thread) : mode(mode), thread(thread) {}

    // A call that breaks a rule fails, and spoils the capture.
    int refuse(int status) { return is_invalid = true, status; }

    CaptureMode mode;
    std::thread::id thread;
    // The first of these began the capture. There are none once it has ended.
    std::vector<Stream> streams;
    std::vector<Work> nodes;
    bool is_invalid = false;
};

// A point in a stream.
struct Event {
    Stream stream;
    uint64_t position = 0;
    // When the stream got there, unless the event was made without timing.
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
    // An event that was recorded during a capture stands for these nodes instead.
    std::shared_ptr<Capture> capture;
    std::set<size_t> follows;
};

// The counters are per thread, as are the faults, so that tests do not see each other's.
struct Counters {
    uint64_t allocations, synchronizations, launches, bytes_to_device, bytes_to_host;
    uint64_t captures, graph_launches, graphs, rdma_flushes;
};
inline thread_local Counters counters;
// The bytes are counted by the size of the allocation that they came from.
inline thread_local std::map<uint64_t, uint64_t> streamed_bytes;
inline thread_local bool copies_land_early, refuses_graphs;
inline thread_local std::string removed_barrier;
inline thread_local int device = -1;

inline std::mutex driver;
inline bool initialized;
// The devices whose primary context has been opened.
inline std::set<int> retained;
inline std::set<std::shared_ptr<Capture>> captures;
// If this is not 0, the device has this much memory, which is never touched, and drops all work.
inline size_t idle_memory;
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
inline size_t total_memory() { return idle_memory ? idle_memory : setting("STAND_IN_MEMORY_MB", 2048) << 20; }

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

inline void join(const Stream& stream, const std::shared_ptr<Capture>& capture) {
    stream->capture = capture;
    capture->streams.push_back(stream);
}

// Allocating, freeing and waiting are forbidden to a thread that captures, and in the global mode to all threads.
inline int check_no_capture() {
    int status = SUCCESS;
    for (auto& capture : captures) {
        bool is_own = capture->thread == std::this_thread::get_id();
        if (capture->mode == GLOBAL || (capture->mode == THREAD_LOCAL && is_own))
            status = capture->refuse(CAPTURE_UNSUPPORTED);
    }
    return status;
}

inline int synchronize(const Event& event) {
    if (event.capture) return event.capture->refuse(CAPTURED_EVENT);
    if (int status = check_no_capture()) return status;
    counters.synchronizations++;
    if (idle_memory) return SUCCESS;
    device_memory.open();
    int status = reach(event);
    device_memory.close();
    return status;
}

// Baton names a stream in every call, so the default stream is refused.
inline int push(Stream* stream, Work work) {
    if (!stream) return INVALID_HANDLE;
    if (auto& capture = (*stream)->capture) {
        if (capture->is_invalid) return CAPTURE_INVALIDATED;
        (*stream)->follows.insert(capture->nodes.size());
        return capture->nodes.push_back(std::move(work)), SUCCESS;
    }
    if (idle_memory) return SUCCESS;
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
    if (int status = check_no_capture()) return status;
    counters.allocations++;
    *address = space.allocate(bytes, !idle_memory);
    return *address ? SUCCESS : OUT_OF_MEMORY;
}

inline int release(Allocations& space, void* address) {
    if (int status = check_no_capture()) return status;
    return space.release(address) ? SUCCESS : INVALID_VALUE;
}

#define API extern "C" EXPORT int
#define NEEDS_INIT                 \
    std::lock_guard lock(driver);  \
    if (!initialized) return NOT_INITIALIZED
#define NEEDS_CONTEXT \
    NEEDS_INIT;       \
    if (device < 0) return INVALID_CONTEXT
