// Computes products on tensor cores, with both operands passing through a ring of stages in shared memory.
//
// A block computes ROWS x OUTPUTS, and its warps form a grid of ROW_WARPS x OUTPUT_WARPS over that. A stage holds STEPS
// steps of 64 inputs. The weights are the narrow operand of `mma`, so that a few rows still spread over many warps.
#pragma once
#include "product.cuh"

template <Format FORMAT, u32 ROWS, u32 OUTPUTS, u32 ROW_WARPS, u32 OUTPUT_WARPS, u32 STEPS, u32 STAGES> struct Matmul {
    static constexpr u32 THREADS = ROW_WARPS * OUTPUT_WARPS * WARP, EIGHTS = OUTPUTS / 8;
    static constexpr u32 WARP_ROWS = ROWS / ROW_WARPS, WARP_SIXTEENS = (WARP_ROWS + 15) / 16;
    static constexpr u32 WARP_EIGHTS = EIGHTS / OUTPUT_WARPS;

    // A stage is its inputs, codes and scales, counted here in 16-byte chunks. Inputs and codes are copied as lines
    // that are contiguous in global memory: a row, or for quantized codes eight outputs.
    static constexpr u32 ROW_CHUNKS = STEPS * 8;
    static constexpr u32 STEP_CODES = FORMAT == BF16 ? 8 : FORMAT == INT4 || FORMAT == FP4 ? 16 : 32;
    static constexpr u32 CODE_LINES = FORMAT == BF16 ? OUTPUTS : EIGHTS, LINE_CODES = STEPS * STEP_CODES;
    static constexpr u32 CODES_AT = ROWS * ROW_CHUNKS, SCALES_AT = CODES_AT + CODE_LINES * LINE_CODES;
    static constexpr u32 SCALE_CHUNKS = FORMAT == BF16 ? 0 : EIGHTS * STEPS * 4,
                         STAGE_CHUNKS = SCALES_AT + SCALE_CHUNKS;
    static constexpr u32 INPUT_COPIES = ROWS * ROW_CHUNKS / THREADS, CODE_COPIES = CODE_LINES * LINE_CODES / THREADS;
    // The sums pass through the ring's memory at the end, padded against bank conflicts.
    static constexpr u32 SUMS_STRIDE = OUTPUTS + 8;

    static_assert(THREADS % ROW_CHUNKS == 0 && INPUT_COPIES * THREADS == CODES_AT, "threads share the inputs equally");
    static_assert(THREADS % LINE_CODES == 0 && CODE_COPIES * THREADS == SCALES_AT - CODES_AT, "and the codes too");
    static_assert(SCALE_CHUNKS <= THREADS, "a thread copies at most one chunk of scales");
    static_assert(STAGES >= 2 && ROWS * SUMS_STRIDE <= STAGES * STAGE_CHUNKS * 4, "the sums fit in the ring");

    // Returns which eight outputs of the matrix are the block's `index`th. Past the end the last eight are repeated,
    // and not stored.
    static DEVICE u32 eight(const Product& product, u32 index) {
        u32 first_up = index < EIGHTS / 2 ? 0 : product.shape.outputs / 16;
        u32 gated = first_up + blockIdx.y * (EIGHTS / 2) + index % (EIGHTS / 2);
        return min(product.is_gated ? gated : blockIdx.y * EIGHTS + index, product.shape.last_eight());
    }

    // Tracks what one thread copies into each stage.
    struct Loader {
        const uint4 *inputs, *codes;
        const u32* scales;
        u32 input_rows[INPUT_COPIES], code_lines[CODE_COPIES], scale_eight;

        DEVICE Loader(const Product& product, Tile tile) {
            Matrix matrix = product.weights(tile);
            inputs = reinterpret_cast<const uint4*>(product.input.address(0, blockIdx.z * product.head_inputs));
            codes = matrix.codes, scales = matrix.scales, scale_eight = eight(product, threadIdx.x / (STEPS * 4));
#pragma unroll
            for (u32 i = 0; i < INPUT_COPIES; i++) {
                u32 row = (threadIdx.x + i * THREADS) / ROW_CHUNKS;
                input_rows[i] = row < tile.count ? product.input_row(tile, row) : NONE;
            }
#pragma unroll
            for (u32 i = 0; i < CODE_COPIES; i++) {
                u32 line = (threadIdx.x + i * THREADS) / LINE_CODES;
                code_lines[i] = FORMAT == BF16 ? eight(product, line / 8) * 8 + line % 8 : eight(product, line);
            }
        }

        // Rows past the tile's end keep whatever the stage held, which reaches only sums that are not stored.
        DEVICE void start(const Product& product, u32 first_step, uint4* stage) const {
            u32 chunk = first_step * 8 + threadIdx.x % ROW_CHUNKS;
            bool has_inputs = chunk * 8 < product.input.columns;
#pragma unroll
            for (u32 i = 0; i < INPUT_COPIES; i++) {
                uint4* to =
                    stage + swizzled((threadIdx.x + i * THREADS) / ROW_CHUNKS, ROW_CHUNKS, threadIdx.x % ROW_CHUNKS);
                const uint4* from = inputs + u64(input_rows[i]) * (product.input.stride / 8) + (has_inputs ? chunk : 0);
                if (input_rows[i] != NONE) copy_async(to, from, has_inputs ? 16 : 0);
            }
            u32 place = threadIdx.x % LINE_CODES, code = first_step * STEP_CODES + place;
            u32 line_length = product.shape.steps * STEP_CODES;
#pragma unroll
            for (u32 i = 0; i < CODE_COPIES; i++) {
                u32 line = (threadIdx.x + i * THREADS) / LINE_CODES;
                u32 to = FORMAT == BF16 ? swizzled(line, LINE_CODES, place) : line * LINE_CODES + place;
                if (code < line_length)
                    copy_async(stage + CODES_AT + to, codes + u64(code_lines[i]) * line_length + code, 16);
            }
            if constexpr (FORMAT != BF16) {
                u32 at = product.shape.scales(scale_eight, first_step * 2 + threadIdx.x % (STEPS * 4) / 2);
                const uint4* from = reinterpret_cast<const uint4*>(scales + at) + threadIdx.x % 2;
                if (threadIdx.x < SCALE_CHUNKS) copy_async(stage + SCALES_AT + threadIdx.x, from, 16);
            }
        }
    };

    // Returns this lane's weights of eight outputs, for half of one of the stage's steps.
    static DEVICE uint4 weights(const uint4* stage, u32 eight, u32 step, u32 half) {
        const uint4* codes = stage + CODES_AT;
        if constexpr (FORMAT == BF16) {
            return load_matrices(codes +
                                 swizzled(eight * 8 + lane() % 8, LINE_CODES, step * 8 + half * 4 + lane() / 8));
        } else {
            u32 index = eight * STEPS + step;
            u32 scale = reinterpret_cast<const u32*>(stage + SCALES_AT)[(index * 2 + half) * 8 + lane() / 4];
            if constexpr (STEP_CODES == 16) {
                u32 word = reinterpret_cast<const u32*>(codes)[(index * WARP + lane()) * 2 + half];
                return FORMAT == INT4 ? decode_nibbles(word, scale) : decode_fp4(word, scale >> 16 * half);
            } else {
                uint2 words = reinterpret_cast<const uint2*>(codes)[(index * WARP + lane()) * 2 + half];
                return decode_bytes(FORMAT, words.x, words.y, scale);
            }
        }
    }

    using Sums = float[WARP_SIXTEENS][WARP_EIGHTS][4];

    static DEVICE u32 first_row() { return warp() / OUTPUT_WARPS * WARP_ROWS; }
    static DEVICE u32 first_eight() { return warp() % OUTPUT_WARPS * WARP_EIGHTS; }

    static DEVICE void multiply_step(const uint4* stage, u32 step, Sums& sums) {
        // The largest tile has no registers to spare for decoding both halves of 8-bit or FP4 weights at once.
#pragma unroll WARP_ROWS == 128 && (STEP_CODES == 32 || FORMAT == FP4) ? 1 : 2
        for (u32 half = 0; half < 2; half++) {
            uint4 w[WARP_EIGHTS];
#pragma unroll
            for (u32 e = 0; e < WARP_EIGHTS; e++) w[e] = weights(stage, first_eight() + e, step, half);
            u32 chunk = step * 8 + half * 4;
            // Eight rows are the upper half of an `mma`, so one load covers two of them.
            uint4 few =
                ROWS == 8 ? load_matrices(stage + swizzled(lane() % 8, ROW_CHUNKS, chunk + lane() / 8)) : uint4{};
#pragma unroll
            for (u32 k = 0; k < 2; k++) {
#pragma unroll
                for (u32 s = 0; s < WARP_SIXTEENS; s++) {
                    u32 at = swizzled(first_row() + s * 16 + lane() % 16, ROW_CHUNKS, chunk + k * 2 + lane() / 16);
                    uint4 x = ROWS > 8 ? load_matrices(stage + at)
                              : k      ? uint4{few.z, 0, few.w, 0}
                                       : uint4{few.x, 0, few.y, 0};
#pragma unroll
                    for (u32 e = 0; e < WARP_EIGHTS; e++)
                        mma(sums[s][e], x, k ? uint2{w[e].z, w[e].w} : uint2{w[e].x, w[e].y});
                }
            }
        }
    }

    static DEVICE void apply_factors(const Product& product, Tile tile, Sums& sums) {
#pragma unroll
        for (u32 e = 0; e < WARP_EIGHTS; e++) {
            u32 output = eight(product, first_eight() + e) * 8 + lane() % 4 * 2;
#pragma unroll
            for (u32 i = 0; i < 2; i++) {
                float factor = fp4_factor(product.weights(tile), product.shape, output + i);
#pragma unroll
                for (u32 s = 0; s < WARP_SIXTEENS; s++) sums[s][e][i] *= factor, sums[s][e][i + 2] *= factor;
            }
        }
    }

    // The sums go through shared memory, which gives each thread neighbouring outputs and lets a gate see another
    // warp's values.
    static DEVICE void finish(const Product& product, Tile tile, Sums& sums) {
        float* staged = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
        for (u32 eight_rows = 0; eight_rows < WARP_ROWS / 8; eight_rows++) {
#pragma unroll
            for (u32 e = 0; e < WARP_EIGHTS; e++) {
                u32 row = first_row() + eight_rows * 8 + lane() / 4, column = (first_eight() + e) * 8 + lane() % 4 * 2;
                const float* pair = sums[eight_rows / 2][e] + eight_rows % 2 * 2;
                *reinterpret_cast<float2*>(staged + row * SUMS_STRIDE + column) = {pair[0], pair[1]};
            }
        }
        __syncthreads();
        if (product.is_gated) {
            for (u32 index = threadIdx.x; index < tile.count * (OUTPUTS / 2); index += THREADS) {
                u32 row = index / (OUTPUTS / 2), place = index % (OUTPUTS / 2),
                    column = blockIdx.y * (OUTPUTS / 2) + place;
                const float* gate = staged + row * SUMS_STRIDE + place;
                if (column >= product.output.columns) continue;
                product.output.set(product.output_row(tile, row), column, product.gate(gate[0], gate[OUTPUTS / 2]));
            }
            return;
        }
        for (u32 index = threadIdx.x; index < tile.count * EIGHTS; index += THREADS) {
            u32 row = index / EIGHTS, place = index % EIGHTS * 8, column = blockIdx.y * OUTPUTS + place;
            const float4* values = reinterpret_cast<const float4*>(staged + row * SUMS_STRIDE + place);
            if (column >= product.shape.outputs) continue;
            product.finish(product.output_row(tile, row), column, octet_of(values[0], values[1]));
        }
    }

    static DEVICE void run(const Product& product) {
        Tile tile = product.tile(blockIdx.x);
        if (tile.count == 0) return;
        Loader loader(product, tile);
        u32 steps = product.shape.steps;
        auto stage = [](u32 index) { return dynamic_shared() + index % STAGES * STAGE_CHUNKS; };
        auto load = [&](u32 index) {
            if (index * STEPS < steps) loader.start(product, index * STEPS, stage(index));
            commit_copies();
        };
#pragma unroll 1
        for (u32 index = 0; index < STAGES - 1; index++) load(index);

        Sums sums = {};
#pragma unroll 1
        for (u32 index = 0; index * STEPS < steps; index++) {
            wait_copies<STAGES - 2>();
            // This stage has arrived for every thread, and every warp has left the one that is refilled.
            __syncthreads();
            load(index + STAGES - 1);
            if (STEPS == 1 || (index + 1) * STEPS <= steps) {
#pragma unroll
                for (u32 step = 0; step < STEPS; step++) multiply_step(stage(index), step, sums);
            } else {
#pragma unroll 1
                for (u32 step = 0; index * STEPS + step < steps; step++) multiply_step(stage(index), step, sums);
            }
        }
        __syncthreads();
        if constexpr (FORMAT == FP4) apply_factors(product, tile, sums);
        finish(product, tile, sums);
    }
};

// The host reads its table of variants from the lines that use this, so each must be one line of plain numbers.
#define MATMUL(name, format, rows, outputs, row_warps, output_warps, steps, stages)         \
    KERNEL(name, row_warps * output_warps * WARP, Product product) {                        \
        Matmul<format, rows, outputs, row_warps, output_warps, steps, stages>::run(product); \
    }
