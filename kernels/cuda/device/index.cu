// Chooses the keys that each row of sparse attention sees, and copies those into pages of their own.
#include "entries.cuh"
#include "softmax.cuh"

constexpr u32 SCORE_THREADS = 128, SCORED_KEYS = 1024, CHOOSE_THREADS = 256, GATHER_THREADS = 256;

struct SparseRow {
    u32 row, position, block_table;
};

// The grid's first axis counts through some rows, and within each through the layer's heads.
struct Sparse {
    Rows chosen;
    Layer layer;
    const SparseRow* rows;
    const u32* block_tables;
    u32 kv_heads, block, top;
    // Unless this is 0 the keys are entries, and a row's position is the number of its last.
    u32 ratio;
    u32 pooled, padding;

    DEVICE SparseRow row() const { return rows[blockIdx.x / kv_heads]; }
    DEVICE u32 kv_head() const { return blockIdx.x % kv_heads; }
    // These two are `Sparsity`'s `ends_pool` and `blocks`.
    DEVICE bool ends_pool(SparseRow row) const { return pooled && (row.position + 1) % block == 0; }
    DEVICE u32 count(SparseRow row) const { return min(row.position / block + 1, top - u32(ends_pool(row))); }
    DEVICE float* blocks(SparseRow row) const { return chosen.floats(row.row) + kv_head() * top; }
    DEVICE const char* head(SparseRow row, u32 position) const {
        return layer.head(block_tables[row.block_table + position / PAGE_TOKENS], kv_head());
    }
};

// Returns one pair of dimensions of two entries, from `first` on. The last stands for those after it.
DEVICE uint2 index_entries(const Sparse& sparse, SparseRow row, u32 first, u32 pair) {
    auto of = [&](u32 number) {
        Entry entry =
            find_entry(sparse.layer, sparse.block_tables, row.block_table, min(number, row.position), sparse.ratio);
        return entry.pair(sparse.layer, pair);
    };
    return {of(first), of(first + 1)};
}

// Returns one pair of dimensions of tokens 2g and 2g + 1 of a key tile.
DEVICE uint2 index_keys(const Layer& layer, const char* head, u32 pair) {
    u32 g = lane() / 4;
    if (2 * pair >= layer.key_dim) return {};
    if (!layer.is_fp8) return reinterpret_cast<const uint2*>(head)[pair * 8 + g];
    u32 codes = reinterpret_cast<const u32*>(head)[pair * 8 + g];
    u32 scales = reinterpret_cast<const u16*>(head + layer.fp8_scales(false))[g];
    return {from_fp8_pair(__byte_perm(codes, 0, 0x4140), __byte_perm(scales, 0, 0x4040)),
            from_fp8_pair(__byte_perm(codes, 0, 0x4342), __byte_perm(scales, 0, 0x4141))};
}

// Gives each row and head `width` scores. A warp takes one page at a time, with 16 query heads at a time. Shared memory
// has a row for each query head: its pairs of dimensions, filled up with zeros, and then its weight.
// Grid: (rows times heads, runs of SCORED_KEYS keys).
KERNEL(score_keys, SCORE_THREADS, Sparse sparse, Rows queries, Rows weights, float* scores, u32 heads, u32 width) {
    SparseRow row = sparse.row();
    u32 first_key = blockIdx.y * SCORED_KEYS, dims = sparse.layer.key_dim;
    if (row.position + sparse.pooled < sparse.top * sparse.block || first_key > row.position) return;
    // With four more words in a row, the eight rows of a fragment share no bank.
    u32 pairs = (dims + 15) / 16 * 8, stride = pairs + 4, padded_heads = (heads + 15) / 16 * 16;
    u32* staged = reinterpret_cast<u32*>(dynamic_shared());
    for (u32 index = threadIdx.x; index < padded_heads * stride; index += SCORE_THREADS) {
        u32 head = sparse.kv_head() * heads + index / stride, pair = index % stride, word = 0;
        if (index / stride < heads && 2 * pair < dims) {
            u32 column = head * dims + 2 * pair;
            word = to_bf16_pair(queries.get(row.row, column), queries.get(row.row, column + 1));
        } else if (index / stride < heads && pair == pairs && weights.data) {
            word = __float_as_uint(weights.get(row.row, head));
        }
        staged[index] = word;
    }
    __syncthreads();

    u32 g = lane() / 4, t = lane() % 4, end = min(first_key + SCORED_KEYS, row.position + 1);
    for (u32 key = first_key + warp() * PAGE_TOKENS; key < end; key += SCORE_THREADS / WARP * PAGE_TOKENS) {
        const char* tile = sparse.ratio ? nullptr : sparse.head(row, key);
        auto keys = [&](u32 pair) {
            return tile ? index_keys(sparse.layer, tile, pair) : index_entries(sparse, row, key + 2 * g, pair);
        };
        float sums[4] = {};
        for (u32 head = g; head < padded_heads; head += 16) {
            const u32 *low = staged + head * stride, *high = low + 8 * stride;
            Scores products = {};
            for (u32 pair = t; pair < pairs; pair += 8) {
                products.add({low[pair], high[pair], low[pair + 4], high[pair + 4]}, keys(pair), keys(pair + 4));
            }
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                float sum = fmaf(fmaxf(products.at(0, i), 0.f), __uint_as_float(low[pairs]), sums[i]);
                sum = fmaf(fmaxf(products.at(1, i), 0.f), __uint_as_float(high[pairs]), sum);
                sums[i] = weights.data ? sum : head == 0 ? products.at(0, i) : 0.f;
            }
        }
#pragma unroll
        for (u32 i = 0; i < 12; i++) sums[i % 4] += __shfl_xor_sync(ALL_LANES, sums[i % 4], 4 << i / 4);
        float4* own = reinterpret_cast<float4*>(scores + u64(blockIdx.x) * width + key);
        if (g == 0) own[t] = {sums[0], sums[1], sums[2], sums[3]};
    }
}

// Finds the lowest chosen score a byte at a time, and then lists the blocks above it and the first ones that equal it.
// A block's score replaces that of its first key. Grid: (rows times heads).
KERNEL(choose_blocks, CHOOSE_THREADS, Sparse sparse, u32* scores, u32 width, u32 local_blocks) {
    __shared__ u32 counts[CHOOSE_THREADS], ties[CHOOSE_THREADS];
    SparseRow row = sparse.row();
    u32 blocks = row.position / sparse.block + 1;
    float* chosen = sparse.blocks(row);
    if (blocks <= sparse.count(row)) {
        for (u32 block = threadIdx.x; block < blocks; block += CHOOSE_THREADS) chosen[block] = float(block);
        return;
    }
    scores += u64(blockIdx.x) * width;
    if (sparse.ends_pool(row)) local_blocks = 0;
    for (u32 block = threadIdx.x; block < blocks; block += CHOOSE_THREADS) {
        u32 best = 0, first = block * sparse.block, end = min(first + sparse.block, row.position + 1);
        for (u32 key = sparse.pooled ? end - 1 : first; key < end; key++)
            best = max(best, sort_key(__uint_as_float(scores[key])));
        scores[first] = block + local_blocks >= blocks ? NONE : best;
    }

    u32 lowest = 0, wanted = sparse.count(row);
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (u32 block = threadIdx.x; block < blocks; block += CHOOSE_THREADS) {
            u32 digits = scores[block * sparse.block] >> shift;
            if (digits >> 8 == lowest) atomicAdd(counts + digits % 256, 1u);
        }
        __syncthreads();
        u32 digit = 255;
        while (counts[digit] < wanted) wanted -= counts[digit--];
        lowest = lowest << 8 | digit;
        __syncthreads();
    }

    u32 each = (blocks + CHOOSE_THREADS - 1) / CHOOSE_THREADS, above = 0, equal = 0;
    u32 first = threadIdx.x * each, end = min(first + each, blocks);
    for (u32 block = first; block < end; block++) {
        u32 score = scores[block * sparse.block];
        above += score > lowest, equal += score == lowest;
    }
    counts[threadIdx.x] = above, ties[threadIdx.x] = equal;
    __syncthreads();
    above = equal = 0;
    for (u32 other = 0; other < threadIdx.x && first < end; other++) above += counts[other], equal += ties[other];
    for (u32 block = first; block < end; block++) {
        u32 score = scores[block * sparse.block];
        if (score > lowest || (score == lowest && equal < wanted)) chosen[above + min(equal, wanted)] = float(block);
        above += score > lowest, equal += score == lowest;
    }
}

// `Pair` holds two of a tile's elements. A token without a source is left stale.
template <class Element, class Pair>
DEVICE void gather_tiles(const Layer& layer, const char* const* sources, const u32* tokens, char* target) {
    for (u32 index = threadIdx.x; index < layer.key_dim / 2 * PAGE_TOKENS; index += GATHER_THREADS) {
        u32 token = index % PAGE_TOKENS;
        const Pair* source = reinterpret_cast<const Pair*>(sources[token]);
        if (source) reinterpret_cast<Pair*>(target)[index] = source[index - token + tokens[token]];
    }
    for (u32 index = threadIdx.x; index < layer.value_dim * PAGE_TOKENS; index += GATHER_THREADS) {
        u32 token = index / (2 * layer.value_dim) * 2 + index % 2, dim = index / 2 % layer.value_dim;
        const Element* source = reinterpret_cast<const Element*>(sources[token]);
        Element* own = reinterpret_cast<Element*>(target) + layer.element(true, token, dim);
        if (source) *own = source[layer.element(true, tokens[token], dim)];
    }
}

// Fills one head of one page of `gathered`, in which each row has as many pages as the grid's second axis.
// Grid: (rows times heads, pages).
KERNEL(gather_keys, GATHER_THREADS, Sparse sparse, Layer gathered) {
    __shared__ const char* sources[PAGE_TOKENS];
    __shared__ u32 tokens[PAGE_TOKENS];
    SparseRow row = sparse.row();
    u32 own_block = row.position / sparse.block;
    u32 keys = (sparse.count(row) - 1) * sparse.block + row.position % sparse.block + 1;
    if (blockIdx.y * PAGE_TOKENS >= keys) return;
    char* target = gathered.head(blockIdx.x / sparse.kv_heads * gridDim.y + blockIdx.y, sparse.kv_head());
    if (threadIdx.x < PAGE_TOKENS) {
        u32 key = blockIdx.y * PAGE_TOKENS + threadIdx.x;
        sources[threadIdx.x] = nullptr;
        if (key < keys) {
            // A number that no index wrote must not lead outside the sequence.
            u32 block = u32(fminf(fmaxf(sparse.blocks(row)[key / sparse.block], 0.f), float(own_block)));
            u32 position = min(block * sparse.block + key % sparse.block, row.position), token = position % PAGE_TOKENS;
            const char* source = sparse.head(row, position);
            sources[threadIdx.x] = source, tokens[threadIdx.x] = token;
            for (u32 tile = 0; gathered.is_fp8 && tile <= u32(gathered.value_dim > 0); tile++)
                target[gathered.fp8_scales(tile) + threadIdx.x] = source[gathered.fp8_scales(tile) + token];
        }
    }
    __syncthreads();
    if (gathered.is_fp8) return gather_tiles<u8, u16>(gathered, sources, tokens, target);
    gather_tiles<u16, u32>(gathered, sources, tokens, target);
}
