// Weighs, collapses and updates several residual streams, which lie side by side in a row.
#include "common.cuh"

constexpr u32 MOST_STREAMS = 8, BALANCE_THREADS = MOST_STREAMS * MOST_STREAMS;

// Reduces `count` entries of the matrix, one entry of which each thread has. They lie `stride` apart from `first` on.
template <class Op> DEVICE float reduce_line(float own, u32 first, u32 stride, u32 count, Op op) {
    __shared__ float entries[BALANCE_THREADS];
    entries[threadIdx.x] = own;
    __syncthreads();
    float result = entries[first];
    for (u32 entry = 1; entry < count; entry++) result = op(result, entries[first + entry * stride]);
    __syncthreads();
    return result;
}

// Threads past the matrix repeat its last entry. Grid: rows.
KERNEL(balance_streams, BALANCE_THREADS, Rows weights, Rows parameters, u32 count, u32 rounds, float epsilon) {
    u32 row = blockIdx.x, own = threadIdx.x;
    auto affine = [=](u32 column) {
        return fmaf(weights.get(row, column), parameters.get(0, column), parameters.get(1, column));
    };
    if (own < count) weights.set(row, own, sigmoid(affine(own)) + epsilon);
    if (weights.columns == count) return;
    if (own < count) weights.set(row, count + own, affine(count + own));

    u32 index = min(own, count * count - 1), column = index % count, first = index - column;
    float entry = affine(2 * count + index);
    entry = expf(entry - reduce_line(entry, first, 1, count, Max{}));
    entry = entry / reduce_line(entry, first, 1, count, Sum{}) + epsilon;
    for (u32 turn = 1; turn < 2 * rounds; turn++) {
        entry /= reduce_line(entry, turn % 2 ? column : first, turn % 2 ? count : 1, count, Sum{}) + epsilon;
    }
    if (own == index) weights.set(row, 2 * count + own, entry);
}

// Grid: (rows, blocks of one stream's columns).
KERNEL(collapse_streams, 256, Rows streams, Rows weights, Rows output, u32 count) {
    u32 row = blockIdx.x, column = grid_column(), width = output.columns;
    if (column >= width) return;
    Octet sums{};
    for (u32 stream = 0; stream < count; stream++) {
        Octet values = streams.load(row, stream * width + column, (stream + 1) * width);
        float weight = weights.data ? weights.get(row, stream) : 1.f / count;
#pragma unroll
        for (u32 i = 0; i < 8; i++) sums[i] = fmaf(values[i], weight, sums[i]);
    }
    output.store(row, column, width, sums);
}

// A thread has one column of every stream, so it may change them in place. Grid: (rows, blocks of one stream's columns).
KERNEL(update_streams, 256, Rows delta, Rows logits, Rows matrix, Rows streams) {
    u32 row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, width = delta.columns, count = logits.columns;
    if (column >= width) return;
    float added = delta.get(row, column), old[MOST_STREAMS];
#pragma unroll
    for (u32 source = 0; source < MOST_STREAMS; source++) {
        old[source] = source < count ? streams.get(row, source * width + column) : 0.f;
    }
    for (u32 target = 0; target < count; target++) {
        float sum = 2.f * sigmoid(logits.get(row, target)) * added;
        if (!matrix.data) sum += streams.get(row, target * width + column);
#pragma unroll
        for (u32 source = 0; source < MOST_STREAMS; source++) {
            if (matrix.data && source < count) sum = fmaf(old[source], matrix.get(row, source * count + target), sum);
        }
        streams.set(row, target * width + column, sum);
    }
}

// Grid: (rows, streams).
KERNEL(gate_streams, 256, Rows queries, Rows keys, Rows value, Rows output) {
    u32 row = blockIdx.x, width = value.columns, first = blockIdx.y * width;
    float score = 0.f;
    for (u32 column = first + threadIdx.x; column < first + width; column += blockDim.x) {
        score = fmaf(queries.get(row, column), keys.get(row, column), score);
    }
    score = block_reduce(score, Sum{}) / sqrtf(float(width));
    float gate = sigmoid(score < 0.f ? -sqrtf(-score) : sqrtf(score));
    for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
        output.set(row, first + column, value.get(row, column) * gate);
    }
}
