// Paged attention on tensor cores.
//
// The queries that share a KV head are numbered token * group + head, and a warp takes 16 of them. It goes through
// the keys a page at a time with an online softmax, which starts afresh at every multiple of 256 positions. These
// segments are merged from left to right: by the same warp in a chunk, and by `merge_segments` when decoding gives
// each segment its own warp. A page or segment that a query cannot see changes none of its bits.
#include "common.cuh"

constexpr u32 SEGMENT_PAGES = 16;
// Below any score. It is finite so that the difference of two empty maxima is 0.
constexpr float LOWEST = -1e30f;

// Sixteen queries of one sequence, and the segments of its keys to go through.
struct Task {
    u32 first_row, start, tokens, page_table;
    u32 first_query, first_segment, end_segment;
    // Where to leave the result for `merge_segments`, or NONE if it is final.
    u32 partial;
};

struct Attention {
    const Task* tasks;
    const u32* page_tables;
    // [partial][KV head][query][output_dim, then maximum and sum]
    float* partials;
    u32 task_count, heads, group, first_head, output_dim, causal, window;
    float scale, soft_cap;
    u32 padding;

    DEVICE float* partial(u32 index, u32 query) const {
        return partials + ((u64(index) * gridDim.y + blockIdx.y) * 16 + query) * (output_dim + 2);
    }
    DEVICE u32 position(Task task, u32 query) const {
        return task.start + (causal ? min((task.first_query + query) / group, task.tokens - 1) : task.tokens - 1);
    }
    // One of the task's queries in `rows`. Null past the sequence's end, or for a head on another rank.
    DEVICE float* locate(Rows rows, Task task, u32 query, u32 head_dim) const {
        u32 token = (task.first_query + query) / group;
        u32 head = blockIdx.y * group + (task.first_query + query) % group - first_head;
        return token < task.tokens && head < heads ? rows[task.first_row + token] + head * head_dim : nullptr;
    }
};

// A softmax's running maximum and sum.
struct Softmax {
    float top = LOWEST, sum = 0.f;
};

// How to merge a segment's weighted values into those of the segments before it.
struct Blend {
    float before, added;

    DEVICE Blend(Softmax& total, Softmax segment) {
        float top = fmaxf(total.top, segment.top);
        before = expf(total.top - top), added = expf(segment.top - top);
        total = {top, (*this)(total.sum, segment.sum)};
    }
    DEVICE float operator()(float total, float segment) const { return fmaf(segment, added, total * before); }
};

// Both products below put two tiles side by side with their columns interleaved. So a lane has columns 4t..4t + 4,
// of query g (half 0) and query g + 8 (half 1).
struct Products {
    float tiles[2][4];

    DEVICE float& at(u32 half, u32 column) { return tiles[column % 2][half * 2 + column / 2]; }
};

// Each lane keeps its part of the queries in shared memory, which no other lane reads.
DEVICE const uint4* stage_queries(Rows queries, const Attention& attention, Task task, u32 key_dim) {
    u32 steps = (key_dim + 15) / 16;
    uint4* staged = dynamic_shared() + warp() * steps * WARP + lane();
    const float* upper = attention.locate(queries, task, lane() / 4, key_dim);
    const float* lower = attention.locate(queries, task, lane() / 4 + 8, key_dim);
    auto pair = [=](const float* query, u32 dim) {
        return query && dim < key_dim ? to_bf16_pair(query[dim], query[dim + 1]) : 0;
    };
    for (u32 step = 0; step < steps; step++) {
        u32 dim = step * 16 + lane() % 4 * 2;
        staged[step * WARP] = {pair(upper, dim), pair(lower, dim), pair(upper, dim + 8), pair(lower, dim + 8)};
    }
    return staged;
}

DEVICE Products score_page(const uint4* queries, const char* head, u32 key_dim) {
    const uint2* keys = reinterpret_cast<const uint2*>(head) + lane() / 4;
    auto load = [=](u32 pair) { return pair < key_dim / 2 ? keys[pair * (PAGE_TOKENS / 2)] : uint2{0, 0}; };
    Products scores = {};
#pragma unroll 4
    for (u32 step = 0; step * 16 < key_dim; step++) {
        uint2 low = load(step * 8 + lane() % 4), high = load(step * 8 + lane() % 4 + 4);
        mma(scores.tiles[0], queries[step * WARP], {low.x, high.x});
        mma(scores.tiles[1], queries[step * WARP], {low.y, high.y});
    }
    return scores;
}

// Tokens 4t..4t + 4 in pairs: at dimension `dim` in x and y, and at the next in z and w.
DEVICE uint4 load_values(const char* head, Layer layer, u32 dim) {
    if (layer.value_dim == 0) {
        uint4 k = reinterpret_cast<const uint4*>(head)[dim / 2 * (PAGE_TOKENS / 4) + lane() % 4];
        return {(k.x & 0xffff) | k.y << 16, (k.z & 0xffff) | k.w << 16, k.x >> 16 | (k.y & 0xffff0000),
                k.z >> 16 | (k.w & 0xffff0000)};
    }
    const uint2* values = reinterpret_cast<const uint2*>(head + layer.key_bytes()) + lane() % 4 * layer.value_dim;
    uint2 first = values[dim / 2], second = values[(layer.value_dim + dim) / 2];
    return {first.x, second.x, first.y, second.y};
}

// Turns one query's scores into weights, and returns the factor for what it has summed so far.
DEVICE float weigh(Products& scores, u32 half, Softmax& softmax, const Attention& attention, u32 key, u32 position) {
    float top = softmax.top;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        float score = scores.at(half, i) * attention.scale;
        if (attention.soft_cap > 0.f) score = attention.soft_cap * tanhf(score / attention.soft_cap);
        bool seen = key + i <= position && position - (key + i) < attention.window;
        scores.at(half, i) = seen ? score : -infinity();
        top = fmaxf(top, scores.at(half, i));
    }
    top = warp_reduce<4>(top, Max{});
    float decay = expf(softmax.top - top);
    softmax = {top, softmax.sum * decay};
#pragma unroll
    for (u32 i = 0; i < 4; i++) softmax.sum += scores.at(half, i) = expf(scores.at(half, i) - top);
    return decay;
}

// Keeps the tokens of a pair that come no later than `last`. Later ones are stale, and may be NaN.
DEVICE u32 pair_mask(u32 key, u32 last) { return key < last ? 0xffffffff : key == last ? 0xffff : 0; }

// A warp computes 16 * SIXTEENS dimensions of the output. Grid: (tasks / warps, KV heads, slices of the output).
template <u32 SIXTEENS> DEVICE void attend(Rows queries, Layer layer, Attention attention, Rows output) {
    u32 index = blockIdx.x * (blockDim.x / WARP) + warp(), first_dim = blockIdx.z * SIXTEENS * 16;
    if (index >= attention.task_count) return;
    Task task = attention.tasks[index];
    const uint4* staged = stage_queries(queries, attention, task, layer.key_dim);
    u32 positions[2] = {attention.position(task, lane() / 4), attention.position(task, lane() / 4 + 8)};
    u32 earliest = attention.position(task, 0), last = attention.position(task, 15);
    u32 first_page = (earliest - min(earliest, attention.window - 1)) / PAGE_TOKENS;

    Softmax total[2];
    Products totals[SIXTEENS] = {};
    for (u32 segment = max(task.first_segment, first_page / SEGMENT_PAGES); segment < task.end_segment; segment++) {
        Softmax softmax[2];
        Products sums[SIXTEENS] = {};
        u32 end_page = min((segment + 1) * SEGMENT_PAGES, last / PAGE_TOKENS + 1);
        for (u32 page = max(segment * SEGMENT_PAGES, first_page); page < end_page; page++) {
            const char* head = layer.head(attention.page_tables[task.page_table + page], blockIdx.y);
            u32 key = page * PAGE_TOKENS + lane() % 4 * 4;
            Products p = score_page(staged, head, layer.key_dim);
            float decay[2] = {weigh(p, 0, softmax[0], attention, key, positions[0]),
                              weigh(p, 1, softmax[1], attention, key, positions[1])};
            uint4 weights = {to_bf16_pair(p.at(0, 0), p.at(0, 1)), to_bf16_pair(p.at(1, 0), p.at(1, 1)),
                             to_bf16_pair(p.at(0, 2), p.at(0, 3)), to_bf16_pair(p.at(1, 2), p.at(1, 3))};
            u32 low = pair_mask(key, last), high = pair_mask(key + 2, last);
#pragma unroll
            for (u32 s = 0; s < SIXTEENS; s++) {
                if (first_dim + s * 16 >= attention.output_dim) break;
                uint4 v = load_values(head, layer, min(first_dim + s * 16 + lane() / 4 * 2, attention.output_dim - 2));
#pragma unroll
                for (u32 i = 0; i < 8; i++) sums[s].at(i / 4, i % 4) *= decay[i / 4];
                mma(sums[s].tiles[0], weights, {v.x & low, v.y & high});
                mma(sums[s].tiles[1], weights, {v.z & low, v.w & high});
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            Blend blend(total[half], {softmax[half].top, warp_reduce<4>(softmax[half].sum, Sum{})});
#pragma unroll
            for (u32 i = 0; i < SIXTEENS * 4; i++) {
                totals[i / 4].at(half, i % 4) = blend(totals[i / 4].at(half, i % 4), sums[i / 4].at(half, i % 4));
            }
        }
    }

#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        u32 query = lane() / 4 + half * 8;
        float* target = attention.locate(output, task, query, attention.output_dim);
        if (!target) continue;
        float factor = 1.f / total[half].sum;
        if (task.partial != NONE) {
            target = attention.partial(task.partial, query), factor = 1.f;
            if (first_dim == 0 && lane() % 4 == 0) {
                target[attention.output_dim] = total[half].top, target[attention.output_dim + 1] = total[half].sum;
            }
        }
#pragma unroll
        for (u32 i = 0; i < SIXTEENS * 4; i++) {
            u32 dim = first_dim + i / 4 * 16 + lane() % 4 * 4 + i % 4;
            if (dim < attention.output_dim) target[dim] = totals[i / 4].at(half, i % 4) * factor;
        }
    }
}

KERNEL(attend_64, 128, Rows queries, Layer layer, Attention attention, Rows output) {
    attend<4>(queries, layer, attention, output);
}

KERNEL(attend_128, 128, Rows queries, Layer layer, Attention attention, Rows output) {
    attend<8>(queries, layer, attention, output);
}

// Each task here has one partial result for each of its segments, from `partial` on. Grid: (tasks, KV heads).
KERNEL(merge_segments, 256, Attention attention, Rows output) {
    Task task = attention.tasks[blockIdx.x];
    for (u32 i = threadIdx.x; i < 16 * attention.output_dim; i += blockDim.x) {
        u32 query = i / attention.output_dim, dim = i % attention.output_dim;
        float* target = attention.locate(output, task, query, attention.output_dim);
        if (!target) continue;
        Softmax total;
        float value = 0.f;
        for (u32 segment = 0; segment < task.end_segment; segment++) {
            const float* partial = attention.partial(task.partial + segment, query);
            Blend blend(total, {partial[attention.output_dim], partial[attention.output_dim + 1]});
            value = blend(value, partial[dim]);
        }
        target[dim] = value * (1.f / total.sum);
    }
}
