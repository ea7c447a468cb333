// Implements the driver calls that only UCX's CUDA module makes, so that a real UCX can register the stand-in's memory.
#include <vector>

#include "state.h"

namespace {

enum Attribute { CONTEXT = 1, MEMORY_TYPE = 2, SYNC_MEMOPS = 6, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
enum MemoryType { UNKNOWN = 0, HOST = 1, DEVICE = 2 };

thread_local std::vector<int> pushed;

MemoryType type_of(const void* address) {
    return device_memory.holds(address, 1) ? DEVICE : pinned_memory.holds(address, 1) ? HOST : UNKNOWN;
}

// All memory is said to be on the first device that was opened: a process that sends pages has one.
int describe(void* value, int attribute, const void* address) {
    int owner = retained.empty() ? 0 : *retained.begin();
    switch (attribute) {
        case CONTEXT: return *static_cast<intptr_t*>(value) = type_of(address) ? owner + 1 : 0, SUCCESS;
        case MEMORY_TYPE: return *static_cast<int*>(value) = type_of(address), SUCCESS;
        case IS_MANAGED: return *static_cast<int*>(value) = 0, SUCCESS;
        case DEVICE_ORDINAL: return *static_cast<int*>(value) = owner, SUCCESS;
        default: return INVALID_VALUE;
    }
}

}  // namespace

API cuCtxGetCurrent(intptr_t* context) { return *context = device + 1, SUCCESS; }
API cuCtxGetDevice(int* ordinal) { return *ordinal = device, device < 0 ? INVALID_CONTEXT : SUCCESS; }
API cuCtxPushCurrent_v2(intptr_t context) { return pushed.push_back(device), device = context - 1, SUCCESS; }

API cuCtxGetId(intptr_t context, uint64_t* id) {
    *id = context ? context : device + 1;
    return *id ? SUCCESS : INVALID_CONTEXT;
}

API cuCtxPopCurrent_v2(intptr_t* context) {
    if (pushed.empty()) return INVALID_CONTEXT;
    if (context) *context = device + 1;
    return device = pushed.back(), pushed.pop_back(), SUCCESS;
}

API cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* active) {
    NEEDS_INIT;
    return *flags = 0, *active = retained.contains(ordinal), SUCCESS;
}

API cuPointerGetAttribute(void* value, int attribute, const void* address) {
    NEEDS_INIT;
    return type_of(address) ? describe(value, attribute, address) : INVALID_VALUE;
}

API cuPointerGetAttributes(unsigned count, const int* attributes, void** values, const void* address) {
    NEEDS_INIT;
    for (unsigned index = 0; index < count; index++) {
        if (int status = describe(values[index], attributes[index], address)) return status;
    }
    return SUCCESS;
}

API cuPointerSetAttribute(const void*, int attribute, const void* address) {
    NEEDS_INIT;
    return attribute == SYNC_MEMOPS && type_of(address) ? SUCCESS : INVALID_VALUE;
}

API cuMemGetAddressRange_v2(const char** base, size_t* bytes, const void* address) {
    NEEDS_CONTEXT;
    auto allocation = device_memory.around(address, 1);
    return *base = allocation.data(), *bytes = allocation.size(), allocation.empty() ? NOT_FOUND : SUCCESS;
}

// UCX needs these to load. It cannot copy with them, so a page that it stages through the host fails its transfer.
#define REFUSED(name) \
    API name() { return NOT_SUPPORTED; }

REFUSED(cuDeviceGetUuid_v2) REFUSED(cuEventQuery) REFUSED(cuGetProcAddress_v2) REFUSED(cuIpcCloseMemHandle)
REFUSED(cuIpcGetMemHandle) REFUSED(cuIpcOpenMemHandle_v2) REFUSED(cuMemAddressFree) REFUSED(cuMemAddressReserve)
REFUSED(cuMemAllocManaged) REFUSED(cuMemCreate) REFUSED(cuMemExportToShareableHandle)
REFUSED(cuMemGetAllocationGranularity) REFUSED(cuMemGetAllocationPropertiesFromHandle)
REFUSED(cuMemImportFromShareableHandle) REFUSED(cuMemMap) REFUSED(cuMemPoolDestroy) REFUSED(cuMemPoolExportPointer)
REFUSED(cuMemPoolExportToShareableHandle) REFUSED(cuMemPoolImportFromShareableHandle) REFUSED(cuMemPoolImportPointer)
REFUSED(cuMemPoolSetAccess) REFUSED(cuMemRangeGetAttribute) REFUSED(cuMemRelease)
REFUSED(cuMemRetainAllocationHandle) REFUSED(cuMemSetAccess) REFUSED(cuMemUnmap) REFUSED(cuMemcpyAsync)
REFUSED(cuMemcpyHtoD_v2) REFUSED(cuStreamAddCallback)
