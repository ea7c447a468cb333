// Makes and stores the entries of compressed attention, and copies a row's entries and window into pages of their own.
#include "entries.cuh"

// A step's rows in some neighbouring cache groups.
struct GroupRows {
    // Each row has its sequence and its position.
    const uint2* rows;
    // Each sequence has the index of its page number 0 among the block tables, for each of the groups.
    const u32 *origins, *block_tables;
    u32 groups, padding;

    DEVICE u32 position(u32 row) const { return rows[row].y; }
    DEVICE u32 origin(u32 row, u32 group) const { return origins[rows[row].x * groups + group]; }
    DEVICE u32 page(u32 row, u32 group, u32 position) const {
        return block_tables[origin(row, group) + position / PAGE_TOKENS];
    }
};

// A layer's tails, which start at column `first` of the first group's cells.
struct Tails {
    GroupRows step;
    Layer slot;
    u32 first, cell_columns;

    DEVICE u16* at(u32 row, u32 position, u32 column) const {
        u32 page = step.page(row, (first + column) / cell_columns, position);
        u32 index = position % PAGE_TOKENS * cell_columns + (first + column) % cell_columns;
        return reinterpret_cast<u16*>(slot.head(page, 0)) + index;
    }
};

// Grid: rows.
KERNEL(store_tails, 256, Tails tails, Rows inputs) {
    u32 row = blockIdx.x, position = tails.step.position(row);
    for (u32 column = threadIdx.x; column < inputs.columns; column += blockDim.x)
        *tails.at(row, position, column) = u16(to_bf16_pair(inputs.get(row, column), 0.f));
}

// A thread takes one dimension through an entry's tokens, in rising order. Grid: (rows, blocks of dimensions).
KERNEL(weigh_tails, 256, Tails tails, Rows position_bias, Rows output, u32 ratio, u32 halves) {
    u32 row = blockIdx.x, dim = blockIdx.y * blockDim.x + threadIdx.x, end = tails.step.position(row) + 1;
    if (dim >= output.columns) return;
    if (end % ratio != 0) return output.set(row, dim, 0.f);
    float peak = -infinity(), total = 0.f, sum = 0.f;
    for (u32 position = end - min(end, halves * ratio); position < end; position++) {
        u32 column = dim + (halves > 1 && position + ratio >= end ? output.columns : 0);
        float gate = low_half(*tails.at(row, position, position_bias.columns + column));
        gate += position_bias.get(position % ratio, column);
        float higher = fmaxf(peak, gate), fade = expf(peak - higher), weight = expf(gate - higher);
        sum = fmaf(weight, low_half(*tails.at(row, position, column)), sum * fade);
        total = fmaf(total, fade, weight), peak = higher;
    }
    output.set(row, dim, sum / total);
}

// Returns what `tile::short_magnitude` does.
DEVICE u32 short_magnitude(float value) {
    u32 bits = __float_as_uint(value) & 0x7fffffff;
    return min((bits + 0x7ffff + (bits >> 20 & 1)) >> 20, 0x7ffu);
}

// Grid: rows.
KERNEL(store_entries, 256, GroupRows step, Layer layer, Rows keys, u32 ratio) {
    u32 row = blockIdx.x, position = step.position(row);
    if ((position + 1) % ratio != 0) return;
    Entry entry(layer, step.page(row, 0, position), position, ratio);
    if (!layer.is_fp8) {
        for (u32 dim = threadIdx.x; dim < keys.columns; dim += blockDim.x)
            reinterpret_cast<u16*>(entry.elements)[dim] = u16(to_bf16_pair(keys.get(row, dim), 0.f));
        return;
    }
    u32 widest = 0;
    for (u32 dim = threadIdx.x; dim < keys.columns; dim += blockDim.x)
        widest = max(widest, short_magnitude(keys.get(row, dim)));
    u32 scale = max(block_reduce(widest, Max{}) >> 3, 15u) - 15;
    if (threadIdx.x == 0) *entry.scale = u8(scale);
    for (u32 dim = threadIdx.x; dim < keys.columns; dim += blockDim.x) {
        float value = keys.get(row, dim);
        u32 magnitude = max(short_magnitude(value), scale * 8) - scale * 8;
        entry.elements[dim] = u8((__float_as_uint(value) >> 24 & 0x80) | magnitude);
    }
}

// What a row's keys are gathered from. The first of the step's groups has the entries, and the second the window.
struct EntrySources {
    GroupRows step;
    Layer entries, recent;
    Rows chosen;
    u32 ratio, top, window, padding;
};

// `Pair` holds two of a tile's elements. A key's pairs lie `stride` apart.
template <class Pair> DEVICE void spread_key(const u8* source, u32 stride, u32 dims, u8* tile, u32 token) {
    for (u32 pair = threadIdx.x / PAGE_TOKENS; pair < dims / 2; pair += blockDim.x / PAGE_TOKENS)
        reinterpret_cast<Pair*>(tile)[pair * PAGE_TOKENS + token] = reinterpret_cast<const Pair*>(source)[pair * stride];
}

// Fills one page of `gathered`, in which each row has as many pages as the grid's second axis. Grid: (rows, pages).
KERNEL(gather_entries, 256, EntrySources from, Layer gathered, u32 first_row) {
    u32 row = first_row + blockIdx.x, end = from.step.position(row) + 1, complete = end / from.ratio;
    u32 entries = min(complete, from.top), keys = entries + min(end, from.window);
    u32 token = threadIdx.x % PAGE_TOKENS, key = blockIdx.y * PAGE_TOKENS + token, stride = 1;
    if (key >= keys) return;
    const u8 *source, *scale;
    if (key < entries) {
        // A number that no index wrote must not lead outside the sequence.
        u32 number = from.chosen.data ? u32(fminf(fmaxf(from.chosen.floats(row)[key], 0.f), float(complete - 1))) : key;
        Entry entry = find_entry(from.entries, from.step.block_tables, from.step.origin(row, 0), number, from.ratio);
        source = entry.elements, scale = entry.scale;
    } else {
        u32 position = end + key - keys;
        const u8* head = reinterpret_cast<const u8*>(from.recent.head(from.step.page(row, 1, position), 0));
        source = head + position % PAGE_TOKENS * 2 * (2 - gathered.is_fp8), stride = PAGE_TOKENS;
        scale = head + gathered.fp8_scales(false) + position % PAGE_TOKENS;
    }
    u8* tile = reinterpret_cast<u8*>(gathered.head(blockIdx.x * gridDim.y + blockIdx.y, 0));
    if (!gathered.is_fp8) return spread_key<u32>(source, stride, gathered.key_dim, tile, token);
    spread_key<u16>(source, stride, gathered.key_dim, tile, token);
    if (threadIdx.x < PAGE_TOKENS) tile[gathered.fp8_scales(false) + token] = *scale;
}
