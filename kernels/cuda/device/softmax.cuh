// Defines the arithmetic of paged attention, which every attention kernel shares.
//
// The queries that share a KV head are numbered token * group + head, and a warp works on 16 of them. Keys are taken in
// steps of 64 at absolute positions, with an online softmax that starts afresh at every multiple of 256. These segments
// are merged from left to right. A step or segment that a query cannot see changes none of its bits.
//
// Lane 4g + t holds queries g (half 0) and g + 8 (half 1).
#pragma once
#include "common.cuh"

constexpr u32 STEP_PAGES = 4, STEP_KEYS = STEP_PAGES * PAGE_TOKENS, SEGMENT_STEPS = 4;
// This lies below any score. It is finite so that the difference of two empty maxima is 0.
constexpr float LOWEST = -1e30f;
constexpr float LOG2_E = 1.44269504f;

// A block's queries, all of one sequence. A task with no tokens only fills a graph's grid up.
struct Task {
    u32 first_row, start, tokens, block_table, first_query;
    // The block goes through only this segment, or through all if it is NONE.
    u32 segment;
    // If each segment has a block, a segment's result is left at its number plus this. The sum may wrap.
    u32 partial;
};

// Grid: (tasks times KV heads).
struct Attention {
    Rows queries, output, sinks;
    Layer layer;
    const Task* tasks;
    const u32* block_tables;
    float4* partials;
    // These count the segments that have left their result. They are zero between launches.
    u32* arrivals;
    u32 kv_heads, heads, group, output_dim, causal, window, skipped_keys;
    // Capped scores are multiplied by `growth` times the logarithm of the query's position, where that is above 1.
    float growth, scale, soft_cap;

    DEVICE Task task() const { return tasks[blockIdx.x / kv_heads]; }
    DEVICE u32 kv_head() const { return blockIdx.x % kv_heads; }
    DEVICE const char* page(Task task, u32 index) const {
        return layer.head(block_tables[task.block_table + index], kv_head());
    }

    DEVICE u32 position(Task task, u32 query) const {
        return task.start + min((task.first_query + query) / group, task.tokens - 1);
    }
    // Returns the last key that one of the task's queries sees.
    DEVICE u32 last_key(Task task, u32 query) const {
        return causal ? position(task, query) : task.start + task.tokens - 1;
    }
    // No query of the task sees an earlier page, and the block table may begin only here.
    DEVICE u32 first_page(Task task) const { return first_key(position(task, 0)) / PAGE_TOKENS; }
    DEVICE u32 first_key(u32 position) const {
        return max(position - min(position, window - 1), min(position, skipped_keys));
    }

    // A query is absent if it lies past the sequence's end or past the last head.
    struct Place {
        u32 row, head;
        bool present;
    };
    DEVICE Place place(Task task, u32 query) const {
        u32 token = (task.first_query + query) / group;
        u32 head = kv_head() * group + (task.first_query + query) % group;
        return {task.first_row + token, head, token < task.tokens && head < heads};
    }
};

// The scores of one page, as two `mma` tiles whose columns interleave. A lane has tokens 4t..4t + 4.
struct Scores {
    float tiles[2][4];

    DEVICE float& at(u32 half, u32 token) { return tiles[token % 2][half * 2 + token / 2]; }

    // `low` and `high` are dimension pairs t and t + 4 of tokens 2g and 2g + 1.
    DEVICE void add(uint4 queries, uint2 low, uint2 high) {
        mma(tiles[0], queries, {low.x, high.x});
        mma(tiles[1], queries, {low.y, high.y});
    }
    DEVICE uint4 to_bf16() {
        return {to_bf16_pair(at(0, 0), at(0, 1)), to_bf16_pair(at(1, 0), at(1, 1)), to_bf16_pair(at(0, 2), at(0, 3)),
                to_bf16_pair(at(1, 2), at(1, 3))};
    }
};

// Weighted values of 32 dimensions, as four tiles whose columns interleave. A lane has dimensions 8t..8t + 8.
struct Sums {
    float tiles[4][4];

    DEVICE float& at(u32 half, u32 dim) { return tiles[dim % 4][half * 2 + dim / 4]; }

    // `first` and `second` are token pairs 2t and 2t + 1 of a page, at dimensions 4g..4g + 4.
    DEVICE void add(uint4 weights, uint4 first, uint4 second) {
        mma(tiles[0], weights, {first.x, second.x});
        mma(tiles[1], weights, {first.y, second.y});
        mma(tiles[2], weights, {first.z, second.z});
        mma(tiles[3], weights, {first.w, second.w});
    }
};

// A softmax in progress over 32 * BLOCKS dimensions of the values. Scores are in base 2.
template <u32 BLOCKS> struct Softmax {
    float top[2] = {LOWEST, LOWEST}, total[2] = {};
    Sums sums[BLOCKS] = {};

    // Turns a step's scores into weights, and scales what has been summed so far to match. `is_edge` may be false if
    // all 16 queries see all the keys. Queries that are not causal see up to `last_key`.
    DEVICE void weigh(Scores (&scores)[STEP_PAGES], const Attention& attention, u32 step, const u32 (&positions)[2],
                      u32 last_key, bool is_edge) {
        auto each = [&](auto change) {
#pragma unroll
            for (u32 i = 0; i < STEP_PAGES * 8; i++)
                change(scores[i / 8].at(i / 4 % 2, i % 4), i / 4 % 2, i / 8 * PAGE_TOKENS + i % 4);
        };
        if (attention.soft_cap > 0.f) {
            float inner = attention.scale / attention.soft_cap, outer[2];
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                float growth = fmaxf(1.f, logf(float(max(positions[half], 1u))) * attention.growth);
                outer[half] = attention.soft_cap * LOG2_E * growth;
            }
            each([&](float& score, u32 half, u32) { score = tanhf(score * inner) * outer[half]; });
        } else {
            float factor = attention.scale * LOG2_E;
            each([=](float& score, u32, u32) { score *= factor; });
        }
        if (is_edge) {
            each([&](float& score, u32 half, u32 offset) {
                u32 key = step * STEP_KEYS + lane() % 4 * 4 + offset;
                u32 last = attention.causal ? positions[half] : last_key;
                if (key > last || key < attention.first_key(positions[half])) score = -infinity();
            });
        }
        float highest[2] = {top[0], top[1]};
        each([&](float& score, u32 half, u32) { highest[half] = fmaxf(highest[half], score); });
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            highest[half] = warp_reduce<4>(highest[half], Max{});
            float decay = fast_exp2(top[half] - highest[half]);
            top[half] = highest[half], total[half] *= decay;
#pragma unroll
            for (u32 i = 0; i < BLOCKS * 8; i++) sums[i / 8].at(half, i % 8) *= decay;
        }
        each([&](float& score, u32 half, u32) { total[half] += score = fast_exp2(score - top[half]); });
    }

    // Merges the next segment in. Merging one into an empty softmax changes none of its bits.
    DEVICE void merge(Softmax& segment) {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            float highest = fmaxf(top[half], segment.top[half]);
            float before = fast_exp2(top[half] - highest), added = fast_exp2(segment.top[half] - highest);
            auto blend = [=](float& merged, float value) { merged = fmaf(value, added, merged * before); };
            top[half] = highest;
            blend(total[half], segment.total[half]);
#pragma unroll
            for (u32 i = 0; i < BLOCKS * 8; i++)
                blend(sums[i / 8].at(half, i % 8), segment.sums[i / 8].at(half, i % 8));
        }
    }

    // Writes the output of the warp's queries, which begin at the task's `first_query`th.
    DEVICE void finish(const Attention& attention, Task task, u32 first_query, u32 first_dim) {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            float sum = warp_reduce<4>(total[half], Sum{});
            Attention::Place place = attention.place(task, first_query + half * 8 + lane() / 4);
            if (attention.sinks.data && place.present)
                sum += fast_exp2(fmaf(attention.sinks.floats(0)[place.head], LOG2_E, -top[half]));
            float factor = 1.f / sum;
            u32 first = place.head * attention.output_dim;
#pragma unroll
            for (u32 block = 0; block < BLOCKS; block++) {
                Octet values;
#pragma unroll
                for (u32 i = 0; i < 8; i++) values[i] = sums[block].at(half, i) * factor;
                u32 column = first + first_dim + block * 32 + lane() % 4 * 8;
                if (place.present) attention.output.store(place.row, column, first + attention.output_dim, values);
            }
        }
    }
};
