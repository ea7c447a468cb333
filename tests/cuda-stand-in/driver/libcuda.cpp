// A stand-in for the CUDA driver, as strict as NVIDIA's documentation allows a real one to be.
// Queued work runs only when something waits for it, and then only the work that the wait covers.
#include <elf.h>

#include <cstdio>
#include <string>
#include <thread>

#include "simt.h"
#include "state.h"

namespace {

// A module's handle on a kernel.
struct Function {
    const simt::Kernel* kernel;
    size_t most_shared_bytes = 48 << 10;
};

struct Module {
    std::string image;
    std::map<std::string, Function> functions;
};

long capability() { return setting("STAND_IN_CAPABILITY", 90); }

// As in the CUDA programming guide's table of compute capabilities.
int most_shared_bytes() {
    return (capability() == 90 || capability() == 100 ? 227 : capability() == 80 ? 163 : 99) << 10;
}

bool launch_shape_valid(dim3 grid, dim3 block, size_t shared_bytes, const Function& function) {
    bool grid_valid = grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16;
    bool whole_warps = block.x && block.x % simt::WARP == 0 && block.y == 1 && block.z == 1;
    return grid_valid && whole_warps && block.x <= function.kernel->max_threads &&
           shared_bytes <= function.most_shared_bytes;
}

}  // namespace

int stand_in::enqueue(void* stream, std::function<int()> work) {
    std::lock_guard lock(driver);
    return push(static_cast<Stream*>(stream), std::move(work));
}

bool stand_in::is_capturing(void* stream) {
    std::lock_guard lock(driver);
    return stream && (*static_cast<Stream*>(stream))->capture;
}

void stand_in::step_aside(const std::function<void()>& wait) {
    device_memory.close();
    driver.unlock();
    wait();
    driver.lock();
    device_memory.open();
}

void stand_in::expose(const std::function<void()>& pin) {
    std::lock_guard lock(driver);
    device_memory.open();
    pin();
    device_memory.close();
}

int stand_in::current_device() { return device; }
bool stand_in::on_device(const void* address, size_t bytes) { return device_memory.holds(address, bytes); }

bool stand_in::stream_from(const void* address, size_t bytes) {
    auto allocation = device_memory.around(address, bytes);
    streamed_bytes[allocation.size()] += bytes;
    return allocation.data();
}

int stand_in::planted_fault(const char* kernel) {
    while (is_listed("STAND_IN_HANGING", kernel)) std::this_thread::sleep_for(std::chrono::seconds(1));
    return is_listed("STAND_IN_FAULTING", kernel) ? ILLEGAL_ADDRESS : SUCCESS;
}

// Controls for tests.

API standInStreamedBytes(uint64_t* size_then_bytes) {
    return *size_then_bytes = streamed_bytes[*size_then_bytes], SUCCESS;
}
API standInLandCopiesEarly(int early) { return copies_land_early = early, SUCCESS; }
API standInCounters(Counters* out) { return *out = counters, SUCCESS; }
API standInRemoveBarrier(const char* site) { return removed_barrier = site, SUCCESS; }
API standInRefuseGraphs(int refuses) { return refuses_graphs = refuses, SUCCESS; }
API standInIdle(uint64_t memory_bytes) { return idle_memory = memory_bytes, SUCCESS; }

// Devices and contexts.

API cuInit(unsigned flags) {
    std::lock_guard lock(driver);
    if (flags) return INVALID_VALUE;
    initialized = device_count() > 0;
    return initialized ? SUCCESS : NO_DEVICE;
}

API cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER_VERSION", 12080), SUCCESS; }

API cuGetErrorString(int status, const char** text) {
    *text = status == OUT_OF_MEMORY ? "out of memory"
            : status == NO_DEVICE   ? "no CUDA-capable device is detected"
                                    : "refused by the stand-in driver";
    return SUCCESS;
}

API cuDeviceGetCount(int* count) {
    NEEDS_INIT;
    return *count = device_count(), SUCCESS;
}

API cuDeviceGet(int* handle, int ordinal) {
    NEEDS_INIT;
    return *handle = ordinal, ordinal >= 0 && ordinal < device_count() ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceGetName(char* name, int length, int) {
    NEEDS_INIT;
    return std::snprintf(name, length, "Stand-in GPU"), SUCCESS;
}

API cuDeviceTotalMem_v2(size_t* bytes, int) {
    NEEDS_INIT;
    return *bytes = total_memory(), SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    constexpr int PCI_BUS = 33, PCI_DEVICE = 34, PCI_DOMAIN = 50, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
    constexpr int MULTIPROCESSORS = 16, L2_BYTES = 38, MOST_SHARED_BYTES = 97;
    constexpr int RDMA_FLUSH_OPTIONS = 117, RDMA_WRITES_ORDERING = 118, BY_HOST = 1, FOR_OWNER = 100;
    NEEDS_INIT;
    switch (attribute) {
        case MULTIPROCESSORS: return *value = setting("STAND_IN_MULTIPROCESSORS", 4), SUCCESS;
        case L2_BYTES: return *value = 64 << 10, SUCCESS;
        case MOST_SHARED_BYTES: return *value = most_shared_bytes(), SUCCESS;
        case RDMA_FLUSH_OPTIONS: return *value = BY_HOST, SUCCESS;
        // Only the odd devices order a NIC's writes themselves, so that one process has both kinds.
        case RDMA_WRITES_ORDERING: return *value = ordinal % 2 * FOR_OWNER, SUCCESS;
        case PCI_BUS: return *value = 0x80 + ordinal, SUCCESS;
        case PCI_DEVICE:
        case PCI_DOMAIN: return *value = 0, SUCCESS;
        case CAPABILITY_MAJOR: return *value = capability() / 10, SUCCESS;
        case CAPABILITY_MINOR: return *value = capability() % 10, SUCCESS;
        default: return INVALID_VALUE;
    }
}

API cuDevicePrimaryCtxRetain(intptr_t* context, int ordinal) {
    NEEDS_INIT;
    retained.insert(ordinal);
    return *context = ordinal + 1, SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int) {
    NEEDS_INIT;
    return SUCCESS;
}

API cuCtxSetCurrent(intptr_t context) {
    NEEDS_INIT;
    return device = context - 1, SUCCESS;
}

// Memory.

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    NEEDS_CONTEXT;
    return *total = total_memory(), *free = *total - device_memory.used, SUCCESS;
}

API cuMemAlloc_v2(void** address, size_t bytes) {
    NEEDS_CONTEXT;
    return bytes > total_memory() - device_memory.used ? OUT_OF_MEMORY : allocate(device_memory, address, bytes);
}

API cuMemFree_v2(void* address) {
    NEEDS_CONTEXT;
    return release(device_memory, address);
}

API cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    NEEDS_CONTEXT;
    return allocate(pinned_memory, address, bytes);
}

API cuMemFreeHost(void* address) {
    NEEDS_CONTEXT;
    return release(pinned_memory, address);
}

API cuMemHostRegister_v2(void* address, size_t bytes, unsigned flags) {
    constexpr unsigned PORTABLE = 1, DEVICE_MAP = 2;
    NEEDS_CONTEXT;
    if (bytes == 0 || flags & ~(PORTABLE | DEVICE_MAP)) return INVALID_VALUE;
    if (int status = check_no_capture()) return status;
    counters.allocations++;
    return pinned_memory.adopt(address, bytes) ? SUCCESS : ALREADY_REGISTERED;
}

API cuMemHostUnregister(void* address) {
    NEEDS_CONTEXT;
    return release(pinned_memory, address);
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    NEEDS_CONTEXT;
    counters.bytes_to_device += bytes;
    return copy(to, device_memory, from, pinned_memory, bytes, stream);
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    NEEDS_CONTEXT;
    counters.bytes_to_host += bytes;
    return copy(to, pinned_memory, from, device_memory, bytes, stream);
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    NEEDS_CONTEXT;
    return copy(to, device_memory, from, device_memory, bytes, stream);
}

API cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
    NEEDS_CONTEXT;
    if (!device_memory.holds(to, bytes)) return INVALID_VALUE;
    return push(stream, [=] { return std::memset(to, value, bytes), SUCCESS; });
}

API cuFlushGPUDirectRDMAWrites(int target, int scope) {
    constexpr int CURRENT_CONTEXT = 0, TO_OWNER = 100, TO_ALL_DEVICES = 200;
    NEEDS_CONTEXT;
    if (target != CURRENT_CONTEXT || (scope != TO_OWNER && scope != TO_ALL_DEVICES)) return INVALID_VALUE;
    return counters.rdma_flushes++, SUCCESS;
}

// Streams and events.

API cuStreamCreate(Stream** stream, unsigned) {
    NEEDS_CONTEXT;
    return *stream = new Stream(std::make_shared<Queue>()), SUCCESS;
}

API cuStreamDestroy_v2(Stream* stream) {
    NEEDS_CONTEXT;
    return delete stream, SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    NEEDS_CONTEXT;
    if (!stream) return INVALID_HANDLE;
    if ((*stream)->capture) return (*stream)->capture->refuse(CAPTURE_UNSUPPORTED);
    return synchronize({*stream, (*stream)->queued});
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
    NEEDS_CONTEXT;
    if (!event || flags) return INVALID_VALUE;
    if (!stream) return INVALID_HANDLE;
    auto own = (*stream)->capture;
    if (!event->capture) {
        if (own) return event->stream ? own->refuse(CAPTURE_ISOLATION) : SUCCESS;
        return push(stream, [point = *event] { return reach(point); });
    }
    if (!captures.contains(event->capture)) return INVALID_VALUE;
    if (own && own != event->capture) return own->refuse(event->capture->refuse(CAPTURE_MERGE));
    if (!own) join(*stream, event->capture);
    return (*stream)->follows.insert(event->follows.begin(), event->follows.end()), SUCCESS;
}

API cuEventCreate(Event** event, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    NEEDS_CONTEXT;
    *event = new Event;
    if (!(flags & DISABLE_TIMING)) (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
    return SUCCESS;
}

API cuEventDestroy_v2(Event* event) {
    NEEDS_CONTEXT;
    return delete event, SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) {
    NEEDS_CONTEXT;
    if (!stream) return INVALID_HANDLE;
    if (auto& capture = (*stream)->capture) return *event = {{}, 0, event->time, capture, (*stream)->follows}, SUCCESS;
    if (event->time) push(stream, [time = event->time] { return *time = std::chrono::steady_clock::now(), SUCCESS; });
    return *event = {*stream, (*stream)->queued, event->time}, SUCCESS;
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    constexpr int NOT_READY = 600;
    NEEDS_CONTEXT;
    if (!start->time || !end->time || !start->stream || !end->stream) return INVALID_HANDLE;
    if (start->stream->finished < start->position || end->stream->finished < end->position) return NOT_READY;
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), SUCCESS;
}

API cuEventSynchronize(Event* event) {
    NEEDS_CONTEXT;
    return synchronize(*event);
}

// Modules and launches. The image must be a cubin that has the kernel, but g++'s build of it is what runs.

API cuModuleLoadData(Module** module, const char* image) {
    NEEDS_CONTEXT;
    Elf64_Ehdr header;
    std::memcpy(&header, image, sizeof header);
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) return INVALID_IMAGE;
    return *module = new Module{{image, header.e_shoff}}, SUCCESS;
}

API cuModuleUnload(Module* module) {
    NEEDS_CONTEXT;
    return delete module, SUCCESS;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
    NEEDS_CONTEXT;
    bool in_image = module->image.find(".text." + std::string(name) + '\0') != std::string::npos;
    if (!simt::find(name) || !in_image) return NOT_FOUND;
    return *function = &module->functions.try_emplace(name, Function{simt::find(name)}).first->second, SUCCESS;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_BYTES = 8;
    NEEDS_CONTEXT;
    if (attribute != MAX_DYNAMIC_SHARED_BYTES || value < 0 || value > most_shared_bytes()) return INVALID_VALUE;
    return function->most_shared_bytes = value, SUCCESS;
}

API cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** separate,
                   void** extra) {
    constexpr intptr_t END = 0, BUFFER_POINTER = 1, BUFFER_SIZE = 2;
    NEEDS_CONTEXT;
    const simt::Kernel* kernel = function->kernel;
    dim3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
    auto key = [=](int index) { return reinterpret_cast<intptr_t>(extra[index]); };
    if (separate || !extra || key(0) != BUFFER_POINTER || key(2) != BUFFER_SIZE || key(4) != END) return INVALID_VALUE;
    std::string parameters(static_cast<char*>(extra[1]), *static_cast<size_t*>(extra[3]));
    if (parameters.size() != kernel->parameter_bytes) return INVALID_VALUE;
    if (!launch_shape_valid(grid, block, shared_bytes, *function)) return INVALID_VALUE;
    counters.launches++;
    return push(stream, [=, removed = removed_barrier, early = copies_land_early] {
        auto on_device = [](const void* address) { return device_memory.holds(address, 0); };
        if (!kernel->pointers_pass(parameters.data(), on_device)) return int(ILLEGAL_ADDRESS);
        if (int status = stand_in::planted_fault(kernel->name)) return status;
        // A wrong kernel is off in the last bits, and a broken one by far.
        float error = is_listed("STAND_IN_WRONG", kernel->name) ? 0x1p-22f : is_listed("STAND_IN_BROKEN", kernel->name);
        simt::Launch launch{grid,  block, shared_bytes,         parameters.data(), removed.c_str(),
                            early, error, stand_in::stream_from};
        return int(simt::run(*kernel, launch) ? SUCCESS : LAUNCH_FAILED);
    });
}
