// Products with weight matrices, on tensor cores.
//
// Both operands are stored as [8 rows][step][row][32 inputs], so that a warp reads one step of eight rows at once
// and each lane gets eight neighbouring inputs. Warp w of a block sums steps w, w + 4, w + 8 and so on, and the four
// sums are added in order. Every tile shape does this, so an output does not depend on the batch.
#include "common.cuh"

constexpr u32 STEP = 32, MATMUL_WARPS = 4;

enum Format : u32 { BF16, INT8, INT4, FP8 };

// Its outputs are padded to a multiple of 16.
struct Matrix {
    const void* codes;
    // [8 rows][group][row]. INT4 keeps its zero point in the lowest four bits.
    const float* scales;
    // The input that each packed column stands for, or NONE. Null if they are in order.
    const u32* order;
};

struct Shape {
    u32 outputs, steps, steps_per_group, groups;
};

// What a launch multiplies: consecutive rows by one matrix, or else each tile's slots by its expert.
struct Batch {
    Matrix matrix;
    const Matrix* experts;
    const Tile* tiles;
    const u32* slots;
    u32 rows, tile_rows;

    DEVICE Tile tile(u32 index) const {
        return tiles ? tiles[index] : Tile{0, index * tile_rows, min(tile_rows, rows - index * tile_rows)};
    }
    DEVICE Matrix weights(Tile tile) const { return tiles ? experts[tile.expert] : matrix; }
    DEVICE u32 row(Tile tile, u32 index) const { return tiles ? slots[tile.first + index] : tile.first + index; }
};

// `code` minus `zero`, without the slow conversion from integers.
DEVICE float difference(u32 code, u32 zero) {
    return __uint_as_float(0x4b000000 | code) - __uint_as_float(0x4b000000 | zero);
}

// The eight weights that lane `place` holds of one step of eight rows, as bfloat16.
template <Format FORMAT> DEVICE uint4 load_weights(Matrix matrix, Shape shape, u32 eight, u32 step, u32 place) {
    u64 index = (u64(eight) * shape.steps + step) * WARP + place;
    if constexpr (FORMAT == BF16) {
        return static_cast<const uint4*>(matrix.codes)[index];
    } else {
        u32 group = eight * shape.groups + step / shape.steps_per_group;
        u32 scale = __float_as_uint(matrix.scales[group * 8 + place / 4]);
        u64 codes = FORMAT == INT4 ? static_cast<const u32*>(matrix.codes)[index]
                                   : static_cast<const u64*>(matrix.codes)[index];
        float w[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 code = FORMAT == INT4 ? codes >> 4 * i & 15 : codes >> 8 * i & 255;
            if (FORMAT == INT4) w[i] = difference(code, scale & 15) * __uint_as_float(scale & ~15u);
            if (FORMAT == INT8) w[i] = difference(code, 128) * __uint_as_float(scale);
            // E4M3's fields, moved into a float's, give the value over 2^120.
            if (FORMAT == FP8) {
                w[i] = __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f * __uint_as_float(scale);
            }
        }
        return {to_bf16_pair(w[0], w[1]), to_bf16_pair(w[2], w[3]), to_bf16_pair(w[4], w[5]), to_bf16_pair(w[6], w[7])};
    }
}

// Rounds input rows to bfloat16, in the operands' order. Grid: the rows of all tiles.
KERNEL(pack_input, 256, Rows input, Batch batch, uint4* packed, u32 steps, u32 slots_per_row) {
    u32 packed_row = blockIdx.x, index = packed_row % batch.tile_rows;
    Tile tile = batch.tile(packed_row / batch.tile_rows);
    if (index >= tile.count) return;
    const u32* order = batch.weights(tile).order;
    const float* values = input[batch.row(tile, index) / slots_per_row];
    for (u32 run = threadIdx.x; run < steps * 4; run += blockDim.x) {
        float x[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            u32 column = order ? order[run * 8 + i] : run * 8 + i;
            x[i] = column < input.columns ? values[column] : 0.f;
        }
        packed[(u64(packed_row / 8) * steps + run / 4) * WARP + packed_row % 8 * 4 + run % 4] = {
            to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]), to_bf16_pair(x[6], x[7])};
    }
}

struct Epilogue {
    const float* bias;
    float scale;
    u32 accumulate;
};

// A block computes 16 * SIXTEENS outputs of 8 * EIGHTS rows. Grid: (tiles, blocks of outputs).
template <Format FORMAT, u32 SIXTEENS, u32 EIGHTS, u32 UNROLL>
DEVICE void matmul(const uint4* packed, Batch batch, Shape shape, Epilogue epilogue, Rows output) {
    // 20 floats a row keep the stores below free of bank conflicts.
    __shared__ float of_warp[MATMUL_WARPS][EIGHTS * 8][20];
    Tile tile = batch.tile(blockIdx.x);
    if (tile.count == 0) return;
    Matrix matrix = batch.weights(tile);
    u32 first = blockIdx.y * SIXTEENS, last = (shape.outputs - 1) / 16;
    packed += u64(blockIdx.x) * EIGHTS * shape.steps * WARP + lane();

    float sums[SIXTEENS][EIGHTS][4] = {};
#pragma unroll UNROLL
    for (u32 step = warp(); step < shape.steps; step += MATMUL_WARPS) {
        uint4 upper[SIXTEENS], lower[SIXTEENS];
#pragma unroll
        for (u32 o = 0; o < SIXTEENS; o++) {
            upper[o] = load_weights<FORMAT>(matrix, shape, 2 * min(first + o, last), step, lane());
            lower[o] = load_weights<FORMAT>(matrix, shape, 2 * min(first + o, last) + 1, step, lane());
        }
#pragma unroll
        for (u32 r = 0; r < EIGHTS; r++) {
            if (r * 8 >= tile.count) break;
            uint4 x = packed[(r * shape.steps + step) * WARP];
#pragma unroll
            for (u32 o = 0; o < SIXTEENS; o++) {
                mma(sums[o][r], {upper[o].x, lower[o].x, upper[o].y, lower[o].y}, {x.x, x.y});
                mma(sums[o][r], {upper[o].z, lower[o].z, upper[o].w, lower[o].w}, {x.z, x.w});
            }
        }
    }

#pragma unroll
    for (u32 o = 0; o < SIXTEENS; o++) {
#pragma unroll
        for (u32 i = 0; i < EIGHTS * 4; i++) {
            of_warp[warp()][i / 4 * 8 + lane() % 4 * 2 + i % 2][lane() / 4 + i % 4 / 2 * 8] = sums[o][i / 4][i % 4];
        }
        __syncthreads();
        u32 place = threadIdx.x % 16, column = (first + o) * 16 + place;
        for (u32 row = threadIdx.x / 16; row < tile.count && column < shape.outputs; row += MATMUL_WARPS * 2) {
            float sum = of_warp[0][row][place];
            for (u32 other = 1; other < MATMUL_WARPS; other++) sum += of_warp[other][row][place];
            sum = (epilogue.bias ? sum + epilogue.bias[column] : sum) * epilogue.scale;
            float& target = output[batch.row(tile, row)][column];
            target = epilogue.accumulate ? target + sum : sum;
        }
        __syncthreads();
    }
}

// Grid: (rows, blocks of columns). The table holds the ids from `first_id`; rows with other ids are left alone.
template <Format FORMAT>
DEVICE void embed(Matrix table, Shape shape, const u32* ids, Rows output, u32 first_id, float scale) {
    u32 id = ids[blockIdx.x] - first_id, column = grid_column();
    if (id >= shape.outputs || column >= output.columns) return;
    uint4 run = load_weights<FORMAT>(table, shape, id / 8, column / STEP, id % 8 * 4 + column % STEP / 8);
    u32 pair = column & 4 ? (column & 2 ? run.w : run.z) : (column & 2 ? run.y : run.x);
    output[blockIdx.x][column] = __uint_as_float(column & 1 ? pair & 0xffff0000 : pair << 16) * scale;
}

#define MATMUL(name, ...)                                                                            \
    KERNEL(name, 128, const uint4* packed, Batch batch, Shape shape, Epilogue epilogue, Rows output) { \
        matmul<__VA_ARGS__>(packed, batch, shape, epilogue, output);                                 \
    }

MATMUL(matmul_bf16_narrow, BF16, 1, 4, 4)
MATMUL(matmul_int8_narrow, INT8, 1, 4, 4)
MATMUL(matmul_int4_narrow, INT4, 1, 4, 4)
MATMUL(matmul_fp8_narrow, FP8, 1, 4, 4)
MATMUL(matmul_bf16_wide, BF16, 4, 8, 1)
MATMUL(matmul_int8_wide, INT8, 4, 8, 1)
MATMUL(matmul_int4_wide, INT4, 4, 8, 1)
MATMUL(matmul_fp8_wide, FP8, 4, 8, 1)

#define EMBED(name, format)                                                                                  \
    KERNEL(name, 256, Matrix table, Shape shape, const u32* ids, Rows output, u32 first_id, float scale) { \
        embed<format>(table, shape, ids, output, first_id, scale);                                           \
    }

EMBED(embed_bf16, BF16)
EMBED(embed_int8, INT8)
