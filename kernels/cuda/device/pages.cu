// Writes keys and values into the device's pool, and keeps its block tables up to date.
#include "common.cuh"

constexpr u32 STORE_THREADS = 256;

struct Rotary {
    Rows table;
    u32 start, interleaved;
};

// A block's share of one row: whole heads, with a thread for each eight dimensions.
struct Heads {
    u32 dims, threads_per_head, head, first_dim;
    // Threads past the last head only join the barriers.
    bool active;

    DEVICE Heads(u32 dims, u32 columns, u32 block) : dims(dims), threads_per_head((dims + 7) / 8) {
        u32 per_block = blockDim.x / threads_per_head, index = threadIdx.x / threads_per_head;
        head = block * per_block + index, first_dim = threadIdx.x % threads_per_head * 8;
        active = index < per_block && head * dims < columns;
    }
    DEVICE u32 first_thread() const { return threadIdx.x - first_dim / 8; }
    DEVICE Octet load(Rows rows) const {
        return active ? rows.load(blockIdx.x, head * dims + first_dim, (head + 1) * dims) : Octet{};
    }
    // Reduces a value over the threads of a head, starting from 0. Each use needs a `scratch` of its own.
    template <class T, class Op> DEVICE T reduce(T value, T* scratch, Op op) const {
        scratch[threadIdx.x] = value;
        __syncthreads();
        value = 0;
        for (u32 other = 0; active && other < threads_per_head; other++)
            value = op(value, scratch[first_thread() + other]);
        return value;
    }
    DEVICE float sum(float value, float* scratch) const { return reduce(value, scratch, Sum{}); }
};

DEVICE Octet normalize_head(Octet values, const Heads& heads, const Norm& norm) {
    __shared__ float sums[STORE_THREADS], squares[STORE_THREADS];
    float mean = norm.centred ? heads.sum(add_up(values, 0.f), sums) / heads.dims : 0.f;
    float factor = norm.factor(heads.sum(add_squares(values, heads.dims - heads.first_dim, mean, 0.f), squares));
    return heads.active ? norm.apply(values, mean, factor, heads.head, heads.first_dim) : values;
}

DEVICE Octet rotate_head(Octet values, const Heads& heads, const Rotary& rotary) {
    __shared__ float unrotated[8][STORE_THREADS];
#pragma unroll
    for (u32 i = 0; i < 8; i++) unrotated[i][threadIdx.x] = values[i];
    __syncthreads();
    u32 pairs = rotary.table.columns / 2;
    const float* table = rotary.table.floats(blockIdx.x);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        u32 index = heads.first_dim + i - rotary.start;
        if (!heads.active || index >= 2 * pairs) continue;
        bool is_second = rotary.interleaved ? index % 2 : index >= pairs;
        u32 distance = rotary.interleaved ? 1 : pairs,
            pair = rotary.interleaved ? index / 2 : index - is_second * pairs;
        u32 partner = is_second ? heads.first_dim + i - distance : heads.first_dim + i + distance;
        float turned = unrotated[partner % 8][heads.first_thread() + partner / 8] * table[pairs + pair];
        values[i] = values[i] * table[pair] + (is_second ? turned : -turned);
    }
    return values;
}

// Stores a head as codes and a scale, as `tile::to_fp8` and `tile::fp8_scale` define them.
DEVICE void store_fp8(Octet values, const Heads& heads, const Layer& layer, bool is_value, u32 page, u32 token) {
    __shared__ u32 of_thread[STORE_THREADS];
    u32 magnitudes[8], widest = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        u32 bits = __float_as_uint(values[i]) & 0x7fffffff;
        magnitudes[i] = min((bits + 0x7ffff + (bits >> 20 & 1)) >> 20, 0x7ffu);
        if (heads.first_dim + i < heads.dims) widest = max(widest, magnitudes[i]);
    }
    u32 scale = max(heads.reduce(widest, of_thread, Max{}) >> 3, 15u) - 15;
    if (!heads.active) return;
    u8* head = reinterpret_cast<u8*>(layer.head(page, heads.head));
    if (heads.first_dim == 0) head[layer.fp8_scales(is_value) + token] = u8(scale);
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        u32 code = (__float_as_uint(values[i]) >> 24 & 0x80) | (max(magnitudes[i], scale * 8) - scale * 8);
        if (heads.first_dim + i < heads.dims) head[layer.element(is_value, token, heads.first_dim + i)] = u8(code);
    }
}

struct Projections {
    Rows queries, keys, values;
    Norm query_norm, key_norm;
    u32 query_blocks, key_blocks;
};

// Normalizes and rotates heads, leaves the queries in place, and stores the keys and values. A row's place is its page
// in the pool times 16, plus its token in that page. Grid: (rows, blocks of queries, then of keys, then of values).
KERNEL(rotate_and_store, STORE_THREADS, Projections rows, Rotary rotary, Layer layer, const u32* places) {
    // Queries alone come with no places.
    u32 place = places ? places[blockIdx.x] : 0, page = place / PAGE_TOKENS, token = place % PAGE_TOKENS;
    if (blockIdx.y >= rows.query_blocks + rows.key_blocks) {
        Heads heads(layer.value_dim, rows.values.columns, blockIdx.y - rows.query_blocks - rows.key_blocks);
        Octet values = heads.load(rows.values);
        if (layer.is_fp8) return store_fp8(values, heads, layer, true, page, token);
        if (!heads.active) return;
        u16* head = reinterpret_cast<u16*>(layer.head(page, heads.head));
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 dim = heads.first_dim + i;
            if (dim < heads.dims) head[layer.element(true, token, dim)] = u16(to_bf16_pair(values[i], 0.f));
        }
        return;
    }
    bool is_query = blockIdx.y < rows.query_blocks;
    Rows source = is_query ? rows.queries : rows.keys;
    Norm norm = is_query ? rows.query_norm : rows.key_norm;
    Heads heads(layer.key_dim, source.columns, is_query ? blockIdx.y : blockIdx.y - rows.query_blocks);
    Octet values = heads.load(source);
    if (norm.weight.data) values = normalize_head(values, heads, norm);
    if (rotary.table.data) values = rotate_head(values, heads, rotary);
    if (layer.is_fp8 && !is_query) return store_fp8(values, heads, layer, false, page, token);
    if (!heads.active) return;
    u32 first_column = heads.head * heads.dims;
    if (is_query) return source.store(blockIdx.x, first_column + heads.first_dim, first_column + heads.dims, values);
    u32* tile = reinterpret_cast<u32*>(layer.head(page, heads.head));
#pragma unroll
    for (u32 i = 0; i < 8; i += 2) {
        u32 dim = heads.first_dim + i;
        if (dim < heads.dims) tile[dim / 2 * PAGE_TOKENS + token] = to_bf16_pair(values[i], values[i + 1]);
    }
}

// Each change is an index and its new value. Grid: blocks that share the changes.
KERNEL(set_entries, 256, u32* entries, const uint2* changes, u32 count) {
    u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) entries[changes[index].x] = changes[index].y;
}
