// Declares what the stand-in's other libraries need of its driver.
#pragma once

#include <cstddef>
#include <functional>

#define EXPORT __attribute__((visibility("default")))

namespace stand_in {

// Queues work on a stream. It runs when something waits for it, and returns a CUresult.
EXPORT int enqueue(void* stream, std::function<int()> work);

// Tells whether work that is queued on the stream now goes into a graph.
EXPORT bool is_capturing(void* stream);

// Within queued work: lets other threads use the device while `wait` runs. Device memory is closed meanwhile.
EXPORT void step_aside(const std::function<void()>& wait);

// Runs `pin` with device memory open. A NIC that it registers the memory with keeps its access afterwards.
EXPORT void expose(const std::function<void()>& pin);

// Returns the calling thread's device, or -1.
EXPORT int current_device();

// Within queued work: whether the range lies inside one device allocation.
EXPORT bool on_device(const void* address, size_t bytes);

// Within queued work: `on_device`, and counts the bytes as read by a product or an asynchronous copy.
EXPORT bool stream_from(const void* address, size_t bytes);

// Within queued work: the CUresult of a kernel that STAND_IN_FAULTING names. One that STAND_IN_HANGING names never
// ends.
EXPORT int planted_fault(const char* kernel);

}  // namespace stand_in
