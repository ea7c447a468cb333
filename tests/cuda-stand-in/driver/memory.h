// Tracks device and pinned allocations. The caller holds the driver's lock.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <span>

class Allocations {
public:
    // Sealed memory faults when it is touched, except between `open` and `close`.
    explicit Allocations(bool sealed) : sealed(sealed) {}

    // The memory is followed closely by a page that faults. If it is poisoned, it is full of NaN patterns.
    void* allocate(size_t bytes, bool is_poisoned) {
        size_t mapped = round_up(bytes, PAGE);
        void* pages = mmap(nullptr, mapped + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (pages == MAP_FAILED) return nullptr;
        mprotect(pages, mapped, PROT_READ | PROT_WRITE);
        if (is_poisoned) std::memset(pages, 0xff, mapped);
        if (sealed) mprotect(pages, mapped, PROT_NONE);
        char* address = static_cast<char*>(pages) + mapped - round_up(bytes, ALIGNMENT);
        blocks[address] = {pages, mapped, bytes};
        used += bytes;
        return address;
    }

    // Adds memory that the caller owns. Returns false if it overlaps what is already here.
    bool adopt(void* address, size_t bytes) {
        char* start = static_cast<char*>(address);
        auto next = blocks.lower_bound(start);
        if (holds(start, 1) || (next != blocks.end() && next->first < start + bytes)) return false;
        blocks[start] = {nullptr, 0, bytes};
        used += bytes;
        return true;
    }

    bool release(const void* address) {
        auto found = blocks.find(static_cast<const char*>(address));
        if (found == blocks.end()) return false;
        if (found->second.pages) munmap(found->second.pages, found->second.mapped + PAGE);
        used -= found->second.bytes;
        blocks.erase(found);
        return true;
    }

    // Returns the allocation in which the range lies, or an empty one at null.
    std::span<const char> around(const void* address, size_t bytes) const {
        const char* start = static_cast<const char*>(address);
        auto block = blocks.upper_bound(start);
        if (block == blocks.begin()) return {};
        --block;
        if (start + bytes > block->first + block->second.bytes) return {};
        return {block->first, block->second.bytes};
    }

    bool holds(const void* address, size_t bytes) const { return around(address, bytes).data(); }

    void open() const { protect(PROT_READ | PROT_WRITE); }
    void close() const { protect(PROT_NONE); }

    size_t used = 0;

private:
    static constexpr size_t PAGE = 4096, ALIGNMENT = 256;

    struct Block {
        void* pages;
        size_t mapped, bytes;
    };

    static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

    void protect(int access) const {
        for (auto& [address, block] : blocks) mprotect(block.pages, block.mapped, access);
    }

    bool sealed;
    std::map<const char*, Block> blocks;
};
