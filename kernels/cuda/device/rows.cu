// Operations on rows of activations. Unless a kernel says otherwise, the grid is (rows, blocks of columns).
#include "common.cuh"

// Copies or adds. Either list of rows may be null, which stands for 0, 1, 2 and so on.
KERNEL(move_rows, 256, Rows input, const u32* from, Rows output, const u32* to, float scale, u32 accumulate) {
    u32 row = blockIdx.x, column = grid_column();
    if (column >= output.columns) return;
    float value = input[from ? from[row] : row][column] * scale;
    float& target = output[to ? to[row] : row][column];
    target = accumulate ? target + value : value;
}

KERNEL(scale_rows, 256, Rows factors, Rows output) {
    if (grid_column() < output.columns) output[blockIdx.x][grid_column()] *= factors[blockIdx.x][0];
}

enum Activation : u32 { SILU, GELU, GELU_TANH, QUICK_GELU, SIGMOID, SOFT_CAP };

DEVICE float activation(Activation kind, float cap, float x) {
    switch (kind) {
        case SILU: return x * sigmoid(x);
        case GELU: return 0.5f * x * (1.f + erff(x * 0.70710678f));
        case GELU_TANH: return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case QUICK_GELU: return x * sigmoid(1.702f * x);
        case SIGMOID: return sigmoid(x);
        default: return cap * tanhf(x / cap);
    }
}

KERNEL(activate, 256, Rows input, Rows up, Rows output, Activation kind, float cap) {
    u32 row = blockIdx.x, column = grid_column();
    if (column >= output.columns) return;
    float value = activation(kind, cap, input[row][column]);
    output[row][column] = up.data ? value * up[row][column] : value;
}

// Grid: (rows, runs of `width` columns).
KERNEL(normalize, 256, Rows input, Rows weight, Rows bias, Rows output, u32 width, u32 centred, float epsilon) {
    u32 first = blockIdx.y * width, first_weight = weight.columns == width ? 0 : first;
    const float* values = input[blockIdx.x] + first;
    float mean = 0.f, squares = 0.f;
    if (centred) {
        for (u32 i = threadIdx.x; i < width; i += blockDim.x) mean += values[i];
        mean = block_reduce(mean, Sum{}) / width;
    }
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) squares = fmaf(values[i] - mean, values[i] - mean, squares);
    float factor = 1.f / sqrtf(block_reduce(squares, Sum{}) / width + epsilon);
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
        float value = (values[i] - mean) * factor * weight.data[first_weight + i];
        output[blockIdx.x][first + i] = bias.data ? value + bias.data[first_weight + i] : value;
    }
}
