// Finds a layer's recurrent states in pages, and reads the list that says which ones a step uses.
#pragma once
#include "common.cuh"

// One layer's states in a pool of pages. A state has `pages` pages.
struct States {
    Layer slot;
    u32 offset, pages;

    // Returns float number `index` of a KV head's part of a state.
    DEVICE float* at(const u32* state, u32 head, u32 index) const {
        u32 place = offset + index, cell_floats = slot.head_stride / 4;
        return reinterpret_cast<float*>(slot.head(state[place / cell_floats], head)) + place % cell_floats;
    }
};

// A step's plan has two words for each row: its token's index in its chunk, and where the chunk's record lies. The first
// row of each chunk follows, and then the records. A record has the chunk's tokens, its number of saves, and the pages of
// its state (or NONE); then each save's tokens and pages.
struct ChunkRecord {
    const u32* words;
    u32 pages;

    DEVICE ChunkRecord(const u32* plan, u32 row, const States& states)
        : words(plan + plan[2 * row + 1]), pages(states.pages) {}

    DEVICE u32 tokens() const { return words[0]; }
    DEVICE u32 saves() const { return words[1]; }
    // This is null at position 0.
    DEVICE const u32* from() const { return words[2] == NONE ? nullptr : words + 2; }
    DEVICE u32 save_tokens(u32 save) const { return words[2 + pages + save * (1 + pages)]; }
    DEVICE const u32* save_pages(u32 save) const { return words + 3 + pages + save * (1 + pages); }
};
