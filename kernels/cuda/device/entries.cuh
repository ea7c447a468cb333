// Finds the entries of compressed attention in their pages, as `EntryHeads` lays them out.
#pragma once
#include "common.cuh"

struct Entry {
    u8 *elements, *scale;

    // `position` is that of the entry's last token, which lies in `page`.
    DEVICE Entry(const Layer& layer, u32 page, u32 position, u32 ratio) {
        u8* head = reinterpret_cast<u8*>(layer.head(page, 0));
        u32 index = position % PAGE_TOKENS / ratio, per_page = (PAGE_TOKENS - 1) / ratio + 1;
        elements = head + index * layer.key_dim * (2 - layer.is_fp8);
        scale = head + per_page * layer.key_dim + index;
    }

    // Returns one pair of dimensions as bfloat16.
    DEVICE u32 pair(const Layer& layer, u32 pair) const {
        if (2 * pair >= layer.key_dim) return 0;
        if (!layer.is_fp8) return reinterpret_cast<const u32*>(elements)[pair];
        return from_fp8_pair(__byte_perm(reinterpret_cast<const u16*>(elements)[pair], 0, 0x4140), *scale * 0x10001u);
    }
};

// `table` is the index of the sequence's page number 0 among the block tables.
DEVICE Entry find_entry(const Layer& layer, const u32* block_tables, u32 table, u32 number, u32 ratio) {
    u32 position = (number + 1) * ratio - 1;
    return Entry(layer, block_tables[table + position / PAGE_TOKENS], position, ratio);
}
