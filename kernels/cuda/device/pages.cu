// Writing keys and values: into the device's pool, and from there into the host's arena.
#include "common.cuh"

struct Rotary {
    Rows table;
    u32 start, interleaved;
};

DEVICE void rotate(Rows heads, u32 head_dim, Rotary rotary) {
    u32 pairs = rotary.table.columns / 2;
    const float* table = rotary.table[blockIdx.x];
    for (u32 i = threadIdx.x; i < heads.columns / head_dim * pairs; i += blockDim.x) {
        u32 pair = i % pairs;
        float* first = heads[blockIdx.x] + i / pairs * head_dim + rotary.start + (rotary.interleaved ? 2 * pair : pair);
        float* second = first + (rotary.interleaved ? 1 : pairs);
        float a = *first, b = *second, cosine = table[pair], sine = table[pairs + pair];
        *first = a * cosine - b * sine;
        *second = b * cosine + a * sine;
    }
}

// A row's place is its page in the pool times 16, plus its token in that page. Grid: rows.
KERNEL(rotate_and_store, 256, Rows queries, Rows keys, Rows values, Rotary rotary, Layer layer, const u32* places) {
    if (rotary.table.data) {
        rotate(queries, layer.key_dim, rotary);
        rotate(keys, layer.key_dim, rotary);
        __syncthreads();
    }
    u32 row = blockIdx.x, page = places[row] / PAGE_TOKENS, token = places[row] % PAGE_TOKENS;
    for (u32 column = 2 * threadIdx.x; column < keys.columns; column += 2 * blockDim.x) {
        u32* tile = reinterpret_cast<u32*>(layer.head(page, column / layer.key_dim));
        tile[column % layer.key_dim / 2 * PAGE_TOKENS + token] = to_bf16_pair(keys[row][column], keys[row][column + 1]);
    }
    for (u32 column = threadIdx.x; column < values.columns; column += blockDim.x) {
        u16* tile = reinterpret_cast<u16*>(layer.head(page, column / layer.value_dim) + layer.key_bytes());
        tile[(token / 2 * layer.value_dim + column % layer.value_dim) * 2 + token % 2] =
            u16(to_bf16_pair(values[row][column], 0.f));
    }
}

// Tokens `first..end` of a page.
struct Written {
    u32 pool_page, arena_page, first, end;
};

// Copies each 8 bytes that hold a written token. The other token in them is the same on both sides already.
// Grid: (written pages, KV heads).
KERNEL(write_back, 256, Layer pool, Layer arena, const Written* pages) {
    Written page = pages[blockIdx.x];
    const uint2* from = reinterpret_cast<const uint2*>(pool.head(page.pool_page, blockIdx.y));
    uint2* to = reinterpret_cast<uint2*>(arena.head(page.arena_page, blockIdx.y));
    u32 key_words = pool.key_bytes() / 8;
    for (u32 word = threadIdx.x; word < pool.head_bytes() / 8; word += blockDim.x) {
        u32 token_pair = word < key_words ? word % (PAGE_TOKENS / 2) : (word - key_words) / (pool.value_dim / 2);
        if (2 * token_pair + 1 >= page.first && 2 * token_pair < page.end) to[word] = from[word];
    }
}
