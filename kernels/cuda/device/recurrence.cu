// Computes gated DeltaNet, KDA and Mamba2 from each sequence's recurrent state, and saves the states that a step asks for.
#include "states.cuh"

// `heads` and `groups` count those of one KV head.
struct Recurrence {
    Rows inputs, controls, parameters, output;
    u32 heads, groups, key_dim, value_dim, is_delta;
    float length_epsilon;
    // Under KDA each row of a matrix has a decay of its own, whose logarithm is above the floor.
    u32 decays_by_row;
    float decay_floor;
};

// A warp holds a strip of a head's matrix: each lane has four columns of every eighth row.
constexpr u32 STRIP_COLUMNS = 16, STRIP_LANE_ROWS = 8, MOST_KEY_DIM = 256, MOST_VALUE_DIM = 128, STAGED_TOKENS = 8;

// What all strips of a head need of one token. `gain` multiplies what it writes, and `overlap` is its query times its key.
struct StagedToken {
    float query[MOST_KEY_DIM], key[MOST_KEY_DIM], value[MOST_VALUE_DIM], decays[MOST_KEY_DIM];
    float decay, gain, overlap;
};

// A whole warp calls this.
DEVICE void stage_token(const Recurrence& recurrence, u32 row, u32 head, StagedToken& staged) {
    u32 heads = recurrence.heads, groups = recurrence.groups, key_dim = recurrence.key_dim;
    u32 first = head / heads * (2 * groups * key_dim + heads * recurrence.value_dim);
    u32 queries = first + head % heads / (heads / groups) * key_dim;
    u32 values = first + 2 * groups * key_dim + head % heads * recurrence.value_dim;
    float query_squares = 0.f, key_squares = 0.f, overlap = 0.f;
    for (u32 dim = lane(); dim < key_dim; dim += WARP) {
        float query = staged.query[dim] = recurrence.inputs.get(row, queries + dim);
        float key = staged.key[dim] = recurrence.inputs.get(row, queries + groups * key_dim + dim);
        query_squares = fmaf(query, query, query_squares);
        key_squares = fmaf(key, key, key_squares);
        overlap = fmaf(query, key, overlap);
    }
    for (u32 dim = lane(); dim < recurrence.value_dim; dim += WARP) {
        staged.value[dim] = recurrence.inputs.get(row, values + dim);
    }
    overlap = warp_reduce(overlap, Sum{});

    float biased = recurrence.controls.get(row, head) + recurrence.parameters.get(1, head);
    float step = fmaxf(biased, 0.f) + log1pf(expf(-fabsf(biased))), gain = step;
    if (recurrence.is_delta) {
        float query_scale = 1.f / sqrtf((warp_reduce(query_squares, Sum{}) + recurrence.length_epsilon) * key_dim);
        float key_scale = 1.f / sqrtf(warp_reduce(key_squares, Sum{}) + recurrence.length_epsilon);
        for (u32 dim = lane(); dim < key_dim; dim += WARP) {
            staged.query[dim] *= query_scale;
            staged.key[dim] *= key_scale;
        }
        overlap *= query_scale * key_scale;
        gain = sigmoid(recurrence.controls.get(row, recurrence.controls.columns - recurrence.parameters.columns + head));
    }
    float rate = recurrence.parameters.get(0, head);
    for (u32 dim = lane(); recurrence.decays_by_row && dim < key_dim; dim += WARP) {
        float control = recurrence.controls.get(row, head * key_dim + dim);
        staged.decays[dim] = expf(recurrence.decay_floor * sigmoid(rate * control));
    }
    if (lane() > 0) return;
    staged.decay = recurrence.decays_by_row ? 1.f : expf(-rate * step);
    staged.gain = gain;
    staged.overlap = overlap;
}

DEVICE float4 times(float4 values, float factor) {
    return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
}

DEVICE float4 times_plus(float4 values, float factor, float4 sums) {
    return {fmaf(values.x, factor, sums.x), fmaf(values.y, factor, sums.y), fmaf(values.z, factor, sums.z),
            fmaf(values.w, factor, sums.w)};
}

// Adds up each column over the lanes that hold its rows, and returns column `lane() / 4 % 4` of this lane's four. Each of
// the first two exchanges halves the columns that a lane goes on with.
DEVICE float sum_over_rows(float4 sums) {
    bool is_upper = lane() & 8, is_odd = lane() & 4;
    float even = (is_upper ? sums.z : sums.x) + __shfl_xor_sync(ALL_LANES, is_upper ? sums.x : sums.z, 8);
    float odd = (is_upper ? sums.w : sums.y) + __shfl_xor_sync(ALL_LANES, is_upper ? sums.y : sums.w, 8);
    float half = (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, 4);
    return half + __shfl_xor_sync(ALL_LANES, half, 16);
}

// Gives each lane all four of its columns again.
DEVICE float4 spread_over_rows(float own) {
    bool is_upper = lane() & 8, is_odd = lane() & 4;
    float beside = __shfl_xor_sync(ALL_LANES, own, 4), even = is_odd ? beside : own, odd = is_odd ? own : beside;
    float far_even = __shfl_xor_sync(ALL_LANES, even, 8), far_odd = __shfl_xor_sync(ALL_LANES, odd, 8);
    return {is_upper ? far_even : even, is_upper ? far_odd : odd, is_upper ? even : far_even, is_upper ? odd : far_odd};
}

// A block takes one head through a whole chunk, with its matrix in registers. Each thread saves only what it loaded, so a
// save may replace the old state. The query reads the old matrix, and what the token itself writes is added afterwards.
template <u32 MOST_ROWS> DEVICE void recur(const Recurrence& recurrence, const States& states, const u32* plan, u32 rows) {
    __shared__ StagedToken staged[STAGED_TOKENS];
    constexpr u32 HELD = MOST_ROWS / STRIP_LANE_ROWS, HELD_STRIDE = STRIP_LANE_ROWS * STRIP_COLUMNS;
    u32 first_row = plan[2 * rows + blockIdx.x], head = blockIdx.y, kv_head = head / recurrence.heads;
    u32 held = recurrence.key_dim / STRIP_LANE_ROWS, column = warp() * STRIP_COLUMNS + lane() % 4 * 4 + lane() / 4 % 4;
    u32 first_float =
        (head % recurrence.heads * recurrence.value_dim + warp() * STRIP_COLUMNS) * recurrence.key_dim + 4 * lane();
    ChunkRecord record(plan, first_row, states);
    float skip = recurrence.parameters.get(2, head);

    float4 strip[HELD];
    const u32* from = record.from();
#pragma unroll
    for (u32 i = 0; i < HELD; i++) {
        strip[i] = {0.f, 0.f, 0.f, 0.f};
        if (from && i < held) {
            strip[i] = *reinterpret_cast<const float4*>(states.at(from, kv_head, first_float + i * HELD_STRIDE));
        }
    }

    for (u32 token = 0; token < record.tokens(); token++) {
        if (token % STAGED_TOKENS == 0) {
            __syncthreads();
            for (u32 i = warp(); i < STAGED_TOKENS && token + i < record.tokens(); i += blockDim.x / WARP) {
                stage_token(recurrence, first_row + token + i, head, staged[i]);
            }
            __syncthreads();
        }
        const StagedToken& now = staged[token % STAGED_TOKENS];
        const float *query = now.query + lane() / 4, *key = now.key + lane() / 4;
        float4 reads{0.f, 0.f, 0.f, 0.f}, recalls{0.f, 0.f, 0.f, 0.f};
#pragma unroll
        for (u32 i = 0; i < HELD; i++) {
            if (i >= held) continue;
            if (recurrence.decays_by_row) strip[i] = times(strip[i], now.decays[lane() / 4 + i * STRIP_LANE_ROWS]);
            reads = times_plus(strip[i], query[i * STRIP_LANE_ROWS], reads);
            recalls = times_plus(strip[i], key[i * STRIP_LANE_ROWS], recalls);
        }
        float decay = now.decay, value = now.value[column];
        float written = (value - (recurrence.is_delta ? sum_over_rows(recalls) * decay : 0.f)) * now.gain;
        float output = fmaf(written, now.overlap, fmaf(value, skip, sum_over_rows(reads) * decay));
        if (lane() < STRIP_COLUMNS) recurrence.output.set(first_row + token, head * recurrence.value_dim + column, output);
        float4 writes = spread_over_rows(written);
#pragma unroll
        for (u32 i = 0; i < HELD; i++) {
            if (i < held) strip[i] = times_plus(writes, key[i * STRIP_LANE_ROWS], times(strip[i], decay));
        }

        for (u32 save = 0; save < record.saves(); save++) {
            if (record.save_tokens(save) != token + 1) continue;
            const u32* to = record.save_pages(save);
#pragma unroll
            for (u32 i = 0; i < HELD; i++) {
                if (i < held) *reinterpret_cast<float4*>(states.at(to, kv_head, first_float + i * HELD_STRIDE)) = strip[i];
            }
        }
    }
}

// Grid: (chunks, heads), with a warp for each strip. Most models have short keys, and so need half the registers.
KERNEL(recur_128, 256, Recurrence recurrence, States states, const u32* plan, u32 rows) {
    recur<128>(recurrence, states, plan, rows);
}

KERNEL(recur_256, 256, Recurrence recurrence, States states, const u32* plan, u32 rows) {
    recur<MOST_KEY_DIM>(recurrence, states, plan, rows);
}
