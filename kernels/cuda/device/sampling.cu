// Draws tokens and scores them, so that logits stay on the device. One block serves one read.
//
// A token's mass is a fixed-point integer, so its sums are the same in any order.
#include "common.cuh"

constexpr u32 SAMPLING_THREADS = 512, SAMPLING_WARPS = SAMPLING_THREADS / WARP;
constexpr u32 DIGIT_BITS = 7, DIGITS = 1 << DIGIT_BITS, ID_BITS = 24, ID_MASK = (1 << ID_BITS) - 1;
// No penalty outweighs a ban, and no ban the grammar: if bans leave nothing, a token that it allows is taken.
constexpr float EXTREME = 1e37f, BANNED = -2 * EXTREME;

struct Adjustment {
    u32 id;
    float bias, repetition, penalty;
};

// `mask`, `adjustments` and `ids` are offsets into the launch's words, and `result` is one into its results.
struct Read {
    double uniform;
    u32 row;
    // NONE to draw one.
    u32 token;
    float temperature, top_p, min_p;
    u32 top_k, mask, mask_words, adjustments, adjustment_count;
    u32 scored, top, ids, id_count, result, padding;
};

// Followed by a logprob for each wanted id, then the likeliest (id, logprob) pairs in no order.
struct Reading {
    u32 token, rank;
    float logprob, entropy;
};

// Sorts as the value does, then by falling id.
DEVICE u64 unique_key(const float* values, u32 id) { return u64(sort_key(values[id])) << ID_BITS | (ID_MASK - id); }

DEVICE u64 best_key(const float* values, u32 count) {
    u64 best = 0;
    for (u32 id = threadIdx.x; id < count; id += blockDim.x) best = max(best, unique_key(values, id));
    return block_reduce(best, Max{});
}

// A column for each lane, so that a warp's additions do not collide.
struct Histogram {
    u64 by_lane[DIGITS][WARP], totals[DIGITS];
};

struct One {
    DEVICE u64 operator()(u32) const { return 1; }
};

// The highest key at and above which the weights add up to `wanted`, found a digit at a time.
template <class Key, class Weight>
DEVICE u64 threshold(Histogram& histogram, u32 count, u32 key_bits, u64 wanted, Key key, Weight weight) {
    u64 prefix = 0;
    for (int shift = (key_bits - 1) / DIGIT_BITS * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (u32 digit = warp(); digit < DIGITS; digit += SAMPLING_WARPS) histogram.by_lane[digit][lane()] = 0;
        __syncthreads();
        for (u32 id = threadIdx.x; id < count; id += blockDim.x) {
            u64 head = key(id) >> shift;
            if (head >> DIGIT_BITS == prefix) atomicAdd(&histogram.by_lane[head % DIGITS][lane()], weight(id));
        }
        __syncthreads();
        if (threadIdx.x < DIGITS) {
            u64 total = 0;
            for (u32 i = 0; i < WARP; i++) total += histogram.by_lane[threadIdx.x][(lane() + i) % WARP];
            histogram.totals[threadIdx.x] = total;
        }
        __syncthreads();
        u32 digit = DIGITS - 1;
        for (; digit > 0 && histogram.totals[digit] < wanted; digit--) wanted -= histogram.totals[digit];
        prefix = prefix << DIGIT_BITS | digit;
    }
    return prefix;
}

template <class Weight> DEVICE u64 total_weight(u32 count, Weight weight) {
    u64 total = 0;
    for (u32 id = threadIdx.x; id < count; id += blockDim.x) total += weight(id);
    return block_reduce(total, Sum{});
}

// The first id at which the running weight exceeds `target`. Each round narrows the range to one warp's share.
template <class Weight> DEVICE u32 walk(u32 count, u64 target, Weight weight) {
    __shared__ u64 of_warp[SAMPLING_WARPS];
    u32 first = 0, end = count;
    while (end - first > 1) {
        u32 share = (end - first + SAMPLING_WARPS - 1) / SAMPLING_WARPS, mine = first + warp() * share;
        u64 sum = 0;
        for (u32 id = mine + lane(); id < min(mine + share, end); id += WARP) sum += weight(id);
        sum = warp_reduce(sum, Sum{});
        if (lane() == 0) of_warp[warp()] = sum;
        __syncthreads();
        for (u32 other = 0; first + share < end && of_warp[other] <= target; first += share) target -= of_warp[other++];
        end = min(first + share, end);
        __syncthreads();
    }
    return first;
}

DEVICE void adjust(const float* logits, u32 count, const Read& read, const u32* words, float* adjusted) {
    for (u32 id = threadIdx.x; id < count; id += blockDim.x) {
        bool allowed = read.mask == NONE || (id / 32 < read.mask_words && words[read.mask + id / 32] >> id % 32 & 1);
        adjusted[id] = allowed ? logits[id] : -infinity();
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < read.adjustment_count; i += blockDim.x) {
        Adjustment change = reinterpret_cast<const Adjustment*>(words + read.adjustments)[i];
        if (adjusted[change.id] == -infinity()) continue;
        float biased = adjusted[change.id] + change.bias;
        float value = (biased > 0.f ? biased / change.repetition : biased * change.repetition) - change.penalty;
        adjusted[change.id] = change.penalty == infinity() ? BANNED : fminf(fmaxf(value, -EXTREME), EXTREME);
    }
    __syncthreads();
}

DEVICE u32 draw(Histogram& histogram, const float* values, u32 count, const Read& read) {
    u64 best = best_key(values, count);
    float top = from_sort_key(best >> ID_BITS);
    if (read.temperature <= 0.f || fabsf(top) > EXTREME) return ID_MASK - (best & ID_MASK);

    u64 lowest_key = sort_key(-EXTREME);
    float lowest_share = 0.f;
    auto key = [&](u32 id) { return u64(sort_key(values[id])); };
    auto mass = [&](u32 id) {
        float share = expf((values[id] - top) / read.temperature);
        return key(id) >= lowest_key && share >= lowest_share ? u64(share * 0x1p38f) : 0;
    };
    if (read.top_k > 0 && read.top_k < count) {
        lowest_key = max(lowest_key, threshold(histogram, count, 32, read.top_k, key, One{}));
    }
    if (read.top_p < 1.f) {
        u64 wanted = max(u64(1), u64(ceil(double(read.top_p) * double(total_weight(count, mass)))));
        lowest_key = threshold(histogram, count, 32, wanted, key, mass);
    }
    lowest_share = fminf(read.min_p, 1.f);
    u64 total = total_weight(count, mass);
    return walk(count, min(total - 1, u64(read.uniform * double(total))), mass);
}

DEVICE void score(Histogram& histogram, const float* logits, u32 count, const Read& read, const u32* ids, u32 token,
                  Reading* reading) {
    __shared__ u32 listed;
    if (threadIdx.x == 0) listed = 0;
    float top = from_sort_key(best_key(logits, count) >> ID_BITS), sum = 0.f, moment = 0.f;
    u32 likelier = 0;
    for (u32 id = threadIdx.x; id < count; id += blockDim.x) {
        float share = expf(logits[id] - top);
        if (share > 0.f) sum += share, moment = fmaf(share, logits[id] - top, moment);
        likelier += logits[id] > logits[token];
    }
    sum = block_reduce(sum, Sum{}), moment = block_reduce(moment, Sum{}), likelier = block_reduce(likelier, Sum{});
    auto logprob = [&](u32 id) { return logits[id] - top - logf(sum); };
    if (threadIdx.x == 0) *reading = {token, likelier + 1, logprob(token), logf(sum) - moment / sum};

    float* rest = reinterpret_cast<float*>(reading + 1);
    for (u32 i = threadIdx.x; i < read.id_count; i += blockDim.x) rest[i] = logprob(ids[i]);
    if (read.top == 0) return;
    auto key = [&](u32 id) { return unique_key(logits, id); };
    u64 lowest_key = threshold(histogram, count, 32 + ID_BITS, read.top, key, One{});
    for (u32 id = threadIdx.x; id < count; id += blockDim.x) {
        if (key(id) < lowest_key) continue;
        float* pair = rest + read.id_count + 2 * atomicAdd(&listed, 1u);
        *reinterpret_cast<u32*>(pair) = id, pair[1] = logprob(id);
    }
}

// Grid: reads. `scratch` has a row for each.
KERNEL(read_logits, SAMPLING_THREADS, Rows logits, Rows scratch, const Read* reads, const u32* words, u32* results) {
    __shared__ Histogram histogram;
    const Read& read = reads[blockIdx.x];
    const float* row = logits[read.row];
    u32 token = read.token;
    if (token == NONE) {
        bool plain = read.mask == NONE && read.adjustment_count == 0;
        if (!plain) adjust(row, logits.columns, read, words, scratch[blockIdx.x]);
        token = draw(histogram, plain ? row : scratch[blockIdx.x], logits.columns, read);
    }
    Reading* reading = reinterpret_cast<Reading*>(results + read.result);
    if (read.scored) {
        score(histogram, row, logits.columns, read, words + read.ids, token, reading);
    } else if (threadIdx.x == 0) {
        *reading = {token, 0, 0.f, 0.f};
    }
}
