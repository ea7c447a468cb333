// Prepares a product's input, finishes its output, and looks up embeddings.
#include "product.cuh"

// Rounds input rows to bfloat16, in the order of the packed columns. Grid: the rows of all tiles.
KERNEL(pack_input, 256, Product product, uint4* packed) {
    Tile tile = product.tile(blockIdx.x / product.tile_rows);
    u32 index = blockIdx.x % product.tile_rows, octets = product.shape.steps * STEP / 8;
    if (index >= tile.count) return;
    const u32* order = product.weights(tile).order;
    u32 row = product.input_row(tile, index);
    for (u32 octet = threadIdx.x; octet < octets; octet += blockDim.x) {
        Octet values;
        if (order) {
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                u32 column = order[octet * 8 + i];
                values[i] = column == NONE ? 0.f : product.input.get(row, column);
            }
        } else {
            values = product.input.load(row, octet * 8, product.input.columns);
        }
        packed[u64(blockIdx.x) * octets + octet] = values.to_bf16();
    }
}

// Applies the epilogue to sums that cuBLASLt could not put in the output itself. Grid: (rows, blocks of columns).
KERNEL(finish_product, 256, Product product, Rows sums) {
    u32 column = grid_column(), end = product.shape.outputs;
    if (column < end) product.finish(blockIdx.x, column, sums.load(blockIdx.x, column, end));
}

// This bit marks a token as the number of a sample.
constexpr u32 SAMPLED = 1u << 31;

// This rank has `id_count` ids from `first_id` on, and other ids give -0. The launch has the band of them that begins
// `band_start` later, and leaves the rows of other bands alone. Grid: (rows, blocks of columns).
KERNEL(embed, 256, Matrix table, Shape shape, const u32* tokens, const u32* sampled, Rows output, u32 first_id,
       u32 id_count, u32 band_start, float scale) {
    u32 token = tokens[blockIdx.x], column = grid_column();
    u32 index = (token & SAMPLED ? sampled[token - SAMPLED] : token) - first_id, id = index - band_start;
    if (column >= output.columns) return;
    if (index >= id_count)
        output.store(blockIdx.x, column, output.columns, {{-0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f}});
    if (id >= shape.outputs) return;
    Octet values;
#pragma unroll
    for (u32 i = 0; i < 8; i += 2) {
        u32 pair = weight_pair(table, shape, id, column + i);
        values[i] = low_half(pair) * scale, values[i + 1] = high_half(pair) * scale;
    }
    output.store(blockIdx.x, column, output.columns, values);
}
