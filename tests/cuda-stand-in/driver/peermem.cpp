// This is preloaded in place of NVIDIA's nvidia-peermem module, so that an RDMA device may pin device memory, which the
// host still cannot touch.
#include <dlfcn.h>

#include <cstdint>

#include "device.h"

extern "C" EXPORT void* ibv_reg_mr_iova2(void* domain, void* address, size_t bytes, uint64_t target, unsigned access) {
    // UCX has loaded the library, but not into the global scope.
    static void* verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    static auto real = reinterpret_cast<decltype(&ibv_reg_mr_iova2)>(dlsym(verbs, "ibv_reg_mr_iova2"));
    void* region;
    stand_in::expose([&] { region = real(domain, address, bytes, target, access); });
    return region;
}
