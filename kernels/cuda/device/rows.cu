// Holds the operations on rows of activations. Unless a kernel says otherwise, the grid is (rows, blocks of columns).
#include "activation.cuh"

// Copies or adds the input rows that `from` lists. If it is null, they are 0, 1, 2 and so on.
KERNEL(move_rows, 256, Rows input, const u32* from, Rows output, float scale, u32 accumulate) {
    u32 column = grid_column(), end = output.columns;
    if (column >= end) return;
    Octet values = input.load(from ? from[blockIdx.x] : blockIdx.x, column, end);
    Octet old = accumulate ? output.load(blockIdx.x, column, end) : Octet{};
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] = accumulate ? old[i] + values[i] * scale : values[i] * scale;
    output.store(blockIdx.x, column, end, values);
}

// Puts the parts of an all-gather, each of `gridDim.x` rows, in their columns. Part z has `bounds[2z]..bounds[2z + 1]`,
// or with no bounds the parts lie side by side. Grid: (rows, blocks of columns, parts).
KERNEL(place_parts, 256, Rows parts, const u32* bounds, Rows output) {
    u32 first = bounds ? bounds[2 * blockIdx.z] : blockIdx.z * parts.columns, column = grid_column();
    u32 end = bounds ? bounds[2 * blockIdx.z + 1] : first + parts.columns;
    if (first + column >= end) return;
    output.store(blockIdx.x, first + column, end, parts.load(blockIdx.z * gridDim.x + blockIdx.x, column, end - first));
}

KERNEL(scale_rows, 256, Rows factors, Rows output) {
    u32 row = blockIdx.x, column = grid_column();
    if (column >= output.columns) return;
    Octet values = output.load(row, column, output.columns);
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] *= factors.get(row, 0);
    output.store(row, column, output.columns, values);
}

KERNEL(activate, 256, Rows input, Rows up, Rows output, Activation activation) {
    u32 row = blockIdx.x, column = grid_column(), end = output.columns;
    if (column >= end) return;
    Octet values = input.load(row, column, end), factors = up.data ? up.load(row, column, end) : Octet{};
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] = up.data ? activation.gate(values[i], factors[i]) : activation(values[i]);
    output.store(row, column, end, values);
}

DEVICE void normalize_run(Rows input, const Norm& norm, Rows output, bool accumulate) {
    u32 row = blockIdx.x, first = blockIdx.y * norm.width, end = first + norm.width;
    u32 own = first + threadIdx.x * 8, stride = blockDim.x * 8;
    float mean = 0.f, squares = 0.f;
    if (norm.centred) {
        for (u32 column = own; column < end; column += stride) mean = add_up(input.load(row, column, end), mean);
        mean = block_reduce(mean, Sum{}) / norm.width;
    }
    for (u32 column = own; column < end; column += stride) {
        squares = add_squares(input.load(row, column, end), end - column, mean, squares);
    }
    float factor = norm.factor(block_reduce(squares, Sum{}));
    for (u32 column = own; column < end; column += stride) {
        Octet values = norm.apply(input.load(row, column, end), mean, factor, blockIdx.y, column - first);
        if (accumulate) {
            Octet old = output.load(row, column, end);
#pragma unroll
            for (u32 i = 0; i < 8; i++) values[i] += old[i];
        }
        output.store(row, column, end, values);
    }
}

// Normalizes one run of columns. Grid: (rows, runs of the norm's width).
KERNEL(normalize, 512, Rows input, Norm norm, Rows output) { normalize_run(input, norm, output, false); }

// Adds a block's normalized output to the residual stream, and normalizes that for the next block. A thread reads only
// the sums that it wrote itself. Grid: rows.
KERNEL(add_normalized, 512, Rows delta, Norm norm, Rows residual, Norm next_norm, Rows normed) {
    normalize_run(delta, norm, residual, true);
    if (normed.data) normalize_run(residual, next_norm, normed, false);
}
