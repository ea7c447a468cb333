// Defines what a product with a weight matrix is given, and how its sums reach the output.
//
// Every kernel gives an output one float32 accumulator, and feeds it groups of 16 inputs in rising order. So neither
// the tile, nor the batch, nor the slice of the matrix can change a bit.
#pragma once
#include "activation.cuh"
#include "weights.cuh"

// Grid: (tiles of rows, blocks of outputs, heads).
struct Product {
    // The input is bfloat16, in aligned rows of a multiple of 8 columns. Only `pack_input` takes any other.
    Rows input;
    // The bias has one row, or one for each expert.
    Rows output, bias;
    Matrix matrix;
    // If this is not null, it has the matrix of each expert or of each head.
    const Matrix* matrices;
    // If this is not null, the rows are slots, grouped by expert.
    const Tile* tiles;
    const u32* slots;
    Shape shape;
    u32 rows, tile_rows, slots_per_row;
    // The input has been through `pack_input`, and so has the rows of one tile after another.
    u32 is_packed;
    // The heads' columns lie this far apart.
    u32 head_inputs, head_outputs;
    float scale;
    u32 accumulate;
    // The first half of the outputs, activated, multiplies the second half. Both may be rounded to bfloat16 first.
    u32 is_gated, rounds_gate;
    Activation activation;

    DEVICE Tile tile(u32 index) const {
        return tiles ? tiles[index] : Tile{blockIdx.z, index * tile_rows, min(tile_rows, rows - index * tile_rows)};
    }
    DEVICE Matrix weights(Tile tile) const { return matrices ? matrices[tile.expert] : matrix; }
    DEVICE u32 output_row(Tile tile, u32 index) const { return tiles ? slots[tile.first + index] : tile.first + index; }
    DEVICE u32 input_row(Tile tile, u32 index) const {
        return is_packed ? blockIdx.x * tile_rows + index : output_row(tile, index) / slots_per_row;
    }

    DEVICE void finish(u32 row, u32 column, Octet sums) const {
        u32 first = blockIdx.z * head_outputs, end = first + shape.outputs;
        Octet biases = bias.data ? bias.load(tiles ? tiles[blockIdx.x].expert : 0, column, shape.outputs) : Octet{};
        Octet old = accumulate ? output.load(row, first + column, end) : Octet{};
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            float value = (bias.data ? sums[i] + biases[i] : sums[i]) * scale;
            sums[i] = accumulate ? old[i] + value : value;
        }
        output.store(row, first + column, end, sums);
    }

    DEVICE float gate(float gate, float up) const {
        return activation.gate(rounds_gate ? round_to_bf16(gate) : gate, rounds_gate ? round_to_bf16(up) : up);
    }
};
