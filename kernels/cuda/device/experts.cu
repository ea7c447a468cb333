// Chooses experts, groups slots by expert, and mixes the experts' outputs.
#include "common.cuh"

constexpr u32 MAX_EXPERTS = 1024;

struct Routing {
    const float *bias, *expert_scales;
    Rows fixed;
    enum Scoring : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS } scoring;
    u32 top_k, groups, top_groups, group_score_experts, normalize;
    float scale;
    u32 padding;
};

// Counts the keys that beat key `index`. Ties go to the lowest index, so no two counts are equal.
DEVICE u32 rank_among(const u32* keys, u32 count, u32 index) {
    u32 rank = 0;
    for (u32 other = 0; other < count; other++) {
        rank += keys[other] > keys[index] || (keys[other] == keys[index] && other < index);
    }
    return rank;
}

// Zeroes the keys of the experts outside the best groups.
DEVICE void keep_best_groups(u32* keys, u32 experts, Routing routing) {
    __shared__ u32 group_keys[MAX_EXPERTS];
    u32 size = experts / routing.groups;
    for (u32 group = threadIdx.x; group < routing.groups; group += blockDim.x) {
        const u32* members = keys + group * size;
        float score = 0.f;
        for (u32 member = 0; member < size; member++) {
            bool counts = rank_among(members, size, member) < routing.group_score_experts;
            if (counts) score += from_sort_key(members[member]);
        }
        group_keys[group] = sort_key(score);
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        if (rank_among(group_keys, routing.groups, expert / size) >= routing.top_groups) keys[expert] = 0;
    }
    __syncthreads();
}

// Chooses the experts of one row. Grid: rows.
KERNEL(route, 256, Rows logits, Routing routing, u32* chosen, float* weights) {
    __shared__ float scores[MAX_EXPERTS], best[MAX_EXPERTS], factors[MAX_EXPERTS];
    __shared__ u32 keys[MAX_EXPERTS];
    const float* row = logits.floats(blockIdx.x);
    u32 experts = logits.columns, first_slot = blockIdx.x * routing.top_k;

    float top = -infinity(), total = 0.f;
    if (routing.scoring == Routing::SOFTMAX) {
        for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) top = fmaxf(top, row[expert]);
        top = block_reduce(top, Max{});
        for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) total += expf(row[expert] - top);
        total = block_reduce(total, Sum{});
    }
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        float logit = row[expert];
        scores[expert] = routing.scoring == Routing::SOFTMAX   ? expf(logit - top) / total
                         : routing.scoring == Routing::SIGMOID ? sigmoid(logit)
                                                               : sqrtf(fmaxf(logit, 0.f) + log1pf(expf(-fabsf(logit))));
        keys[expert] = sort_key(routing.bias ? scores[expert] + routing.bias[expert] : scores[expert]);
    }
    __syncthreads();
    if (routing.groups > 1) keep_best_groups(keys, experts, routing);

    // With fixed experts a thread takes a slot, and otherwise an expert.
    for (u32 index = threadIdx.x; index < (routing.fixed.data ? routing.top_k : experts); index += blockDim.x) {
        u32 expert = index, rank = index;
        if (routing.fixed.data) {
            expert = u32(fminf(fmaxf(routing.fixed.floats(blockIdx.x)[index], 0.f), float(experts - 1)));
        } else {
            rank = rank_among(keys, experts, expert);
        }
        if (rank >= routing.top_k) continue;
        chosen[first_slot + rank] = expert, best[rank] = scores[expert];
        factors[rank] = routing.expert_scales ? routing.expert_scales[expert] : 1.f;
    }
    __syncthreads();
    for (u32 rank = threadIdx.x; rank < routing.top_k; rank += blockDim.x) {
        float sum = 1e-20f;
        for (u32 other = 0; other < routing.top_k; other++) sum += best[other];
        weights[first_slot + rank] = (routing.normalize ? best[rank] / sum : best[rank]) * routing.scale * factors[rank];
    }
}

// Writes the numbers of one row's experts as floats. Grid: rows.
KERNEL(list_experts, 256, const u32* chosen, Rows output) {
    for (u32 rank = threadIdx.x; rank < output.columns; rank += blockDim.x)
        output.floats(blockIdx.x)[rank] = float(chosen[blockIdx.x * output.columns + rank]);
}

// Sorts the slots by expert and cuts them into tiles, in one block. The tiles left over are empty. The order within an
// expert depends on timing, but no output depends on that order.
KERNEL(group_slots, 256, const u32* chosen, u32* sorted, Tile* tiles, u32 slots, u32 experts, u32 tile_rows,
       u32 tile_count) {
    __shared__ u32 counts[MAX_EXPERTS], next[MAX_EXPERTS];
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < slots; slot += blockDim.x) atomicAdd(&counts[chosen[slot]], 1u);
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 tile = 0;
        for (u32 expert = 0, first = 0; expert < experts; first += counts[expert++]) {
            next[expert] = first;
            for (u32 done = 0; done < counts[expert]; done += tile_rows) {
                tiles[tile++] = {expert, first + done, min(tile_rows, counts[expert] - done)};
            }
        }
        while (tile < tile_count) tiles[tile++] = {0, 0, 0};
    }
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < slots; slot += blockDim.x) sorted[atomicAdd(&next[chosen[slot]], 1u)] = slot;
}

// Sums each row's slots by their weights. Grid: (rows, blocks of columns).
KERNEL(mix_experts, 256, Rows input, const float* weights, Rows output, u32 top_k) {
    u32 column = grid_column();
    if (column >= output.columns) return;
    Octet sums = {};
    for (u32 slot = blockIdx.x * top_k; slot < (blockIdx.x + 1) * top_k; slot++) {
        Octet values = input.load(slot, column, output.columns);
#pragma unroll
        for (u32 i = 0; i < 8; i++) sums[i] = fmaf(values[i], weights[slot], sums[i]);
    }
    output.store(blockIdx.x, column, output.columns, sums);
}
