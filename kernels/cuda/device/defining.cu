// Holds the kernels that define products and attention, and those with which the self-test compares the fast variants
// to them.
//
// The defining kernels read every operand straight from global memory, take any shape, and serve wherever no fast
// variant can.
#include "product.cuh"
#include "softmax.cuh"

// A warp computes 16 rows of 8 outputs.
KERNEL(matmul_defining, 128, Product product) {
    Tile tile = product.tile(blockIdx.x);
    u32 eight = blockIdx.y * (blockDim.x / WARP) + warp(), g = lane() / 4, t = lane() % 4;
    if (tile.count == 0 || eight > product.shape.last_eight()) return;
    Matrix matrix = product.weights(tile);
    auto weights = [&](u32 column) { return weight_pair(matrix, product.shape, eight * 8 + g, column); };
    auto inputs = [&](u32 index, u32 column) {
        if (index >= tile.count || column >= product.input.columns) return 0u;
        u32 row = product.input_row(tile, index);
        return *reinterpret_cast<const u32*>(product.input.address(row, blockIdx.z * product.head_inputs + column));
    };
    float sums[4] = {};
    for (u32 k = 2 * t; k < product.shape.steps * STEP; k += 16) {
        mma(sums, {inputs(g, k), inputs(g + 8, k), inputs(g, k + 8), inputs(g + 8, k + 8)},
            {weights(k), weights(k + 8)});
    }
    if (product.shape.format == FP4) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) sums[i] *= fp4_factor(matrix, product.shape, eight * 8 + 2 * t + i % 2);
    }
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        Octet row;
#pragma unroll
        for (u32 i = 0; i < 8; i++) row[i] = warp_reduce<4>(t == i / 2 ? sums[half * 2 + i % 2] : 0.f, Sum{});
        u32 index = g + half * 8;
        if (t == 0 && index < tile.count) product.finish(product.output_row(tile, index), eight * 8, row);
    }
}

// A warp computes 32 dimensions for 16 queries. Grid: (tasks times KV heads, blocks of dimensions).
KERNEL(attend_defining, 32, Attention attention) {
    Task task = attention.task();
    if (task.tokens == 0) return;
    u32 g = lane() / 4, t = lane() % 4, first_dim = blockIdx.y * 32, last_key = attention.last_key(task, 15);
    u32 key_dim = attention.layer.key_dim, value_dim = attention.layer.value_dim;
    u32 first_page = attention.first_page(task);
    u32 positions[2] = {attention.position(task, g), attention.position(task, g + 8)};

    auto queries = [&](u32 query, u32 dim) {
        Attention::Place place = attention.place(task, query);
        if (!place.present || dim >= key_dim) return 0u;
        u32 column = place.head * key_dim + dim;
        return to_bf16_pair(attention.queries.get(place.row, column), attention.queries.get(place.row, column + 1));
    };
    auto stored = [&](bool is_value, u32 key, u32 dim) {
        if (key / PAGE_TOKENS < first_page) return 0u;
        const u8* head = reinterpret_cast<const u8*>(attention.page(task, key / PAGE_TOKENS));
        u32 token = key % PAGE_TOKENS, index = attention.layer.element(is_value, token, dim);
        if (!attention.layer.is_fp8) return u32(reinterpret_cast<const u16*>(head)[index]);
        return from_fp8_pair(head[index], head[attention.layer.fp8_scales(is_value) + token]);
    };
    auto key_at = [&](u32 key, u32 dim) { return key > last_key || dim >= key_dim ? 0 : stored(false, key, dim); };
    auto value_at = [&](u32 key, u32 dim) {
        if (key > last_key || dim >= attention.output_dim) return 0u;
        return stored(value_dim > 0, key, dim);
    };
    auto keys = [&](u32 key, u32 dim) {
        return uint2{key_at(key, dim) | key_at(key, dim + 1) << 16, key_at(key + 1, dim) | key_at(key + 1, dim + 1)
                                                                                               << 16};
    };
    auto values = [&](u32 key) {
        auto pair = [&](u32 i) {
            return value_at(key, first_dim + 4 * g + i) | value_at(key + 1, first_dim + 4 * g + i) << 16;
        };
        return uint4{pair(0), pair(1), pair(2), pair(3)};
    };

    Softmax<1> merged, segment;
    for (u32 step = attention.first_key(attention.position(task, 0)) / STEP_KEYS; step <= last_key / STEP_KEYS;
         step++) {
        Scores scores[STEP_PAGES] = {};
        for (u32 first = 0; first < key_dim; first += 16) {
            u32 dim = first + 2 * t;
            uint4 query = {queries(g, dim), queries(g + 8, dim), queries(g, dim + 8), queries(g + 8, dim + 8)};
#pragma unroll
            for (u32 page = 0; page < STEP_PAGES; page++) {
                u32 key = step * STEP_KEYS + page * PAGE_TOKENS + 2 * g;
                scores[page].add(query, keys(key, dim), keys(key, dim + 8));
            }
        }
        segment.weigh(scores, attention, step, positions, last_key, true);
#pragma unroll
        for (u32 page = 0; page < STEP_PAGES; page++) {
            u32 key = step * STEP_KEYS + page * PAGE_TOKENS + 4 * t;
            segment.sums[0].add(scores[page].to_bf16(), values(key), values(key + 2));
        }
        if ((step + 1) % SEGMENT_STEPS == 0 || step == last_key / STEP_KEYS) merged.merge(segment), segment = {};
    }
    merged.finish(attention, task, 0, first_dim);
}

// Fills memory with words that are random in the bits of `varied`, and have those of `fixed` set. It skips `gap` words
// after each `run`.
KERNEL(fill_random, 256, u32* words, u64 count, u64 run, u64 gap, u32 seed, u32 varied, u32 fixed) {
    for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        u64 state = (index + (u64(seed) << 40)) * 0x9e3779b97f4a7c15;
        state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
        words[index + index / run * gap] = (u32(state >> 32) & varied) | fixed;
    }
}

// Sets the flag if a value lies more than `tolerance` from the expected one, once that is rounded to the same type.
// Grid: blocks that share the rows.
KERNEL(find_difference, 256, Rows found, Rows expected, u32 rows, float tolerance, u32* flag) {
    bool differs = false;
    for (u32 row = blockIdx.x; row < rows; row += gridDim.x) {
        for (u32 column = threadIdx.x * 8; column < found.columns; column += blockDim.x * 8) {
            Octet ours = found.load(row, column, found.columns), theirs = expected.load(row, column, found.columns);
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                differs |= !(fabsf(ours[i] - (found.is_bf16 ? round_to_bf16(theirs[i]) : theirs[i])) <= tolerance);
            }
        }
    }
    if (differs) *flag = 1;
}
