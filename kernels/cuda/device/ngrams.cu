// Hashes each row's n-grams, and keeps a sequence's latest tokens in its state. It follows `operands.cu`, whose `embed`
// then looks the rows up.
#include "states.cuh"

constexpr u32 MOST_NGRAM_TOKENS = 8;

// `heads` has each head's tokens, and the rows of its table.
struct Ngrams {
    const u64* multipliers;
    const uint2* heads;
    const u32 *tokens, *sampled;
    u32 longest, head_count, kv_heads, boundary;
};

// Lists the table row of each head and row, head after head. The block reads the whole state before it saves any, so a
// save may replace the old one. Grid: chunks.
KERNEL(hash_ngrams, 256, Ngrams ngrams, States states, const u32* plan, u32 rows, u32* found) {
    __shared__ u32 kept[MOST_NGRAM_TOKENS];
    u32 first_row = plan[2 * rows + blockIdx.x], state_tokens = ngrams.longest - 1;
    ChunkRecord record(plan, first_row, states);
    if (threadIdx.x < state_tokens) {
        kept[threadIdx.x] = record.from() ? u32(*states.at(record.from(), 0, threadIdx.x)) : 0;
    }
    __syncthreads();
    // Returns the id plus 1 of the token that lies `back` before one of the chunk's, or 0 if there is none.
    auto earlier = [&](u32 token, u32 back) {
        if (back > token) return kept[back - token - 1];
        u32 word = ngrams.tokens[first_row + token - back];
        return (word & SAMPLED ? ngrams.sampled[word - SAMPLED] : word) + 1;
    };

    for (u32 task = threadIdx.x; task < record.tokens() * ngrams.head_count; task += blockDim.x) {
        u32 token = task % record.tokens(), head = task / record.tokens();
        u64 hash = (earlier(token, 0) - 1) * ngrams.multipliers[0];
        bool has_ended = false;
        for (u32 back = 1; back < ngrams.heads[head].x; back++) {
            u32 id = earlier(token, back) - 1;
            has_ended = has_ended || id == NONE || id == ngrams.boundary;
            hash ^= (has_ended ? ngrams.boundary : id) * ngrams.multipliers[back];
        }
        found[head * rows + first_row + token] = u32(hash % ngrams.heads[head].y);
    }
    for (u32 save = 0; save < record.saves(); save++) {
        for (u32 task = threadIdx.x; task < ngrams.kv_heads * state_tokens; task += blockDim.x) {
            u32 back = task % state_tokens, token = record.save_tokens(save) - 1;
            *states.at(record.save_pages(save), task / state_tokens, back) = float(earlier(token, back));
        }
    }
}
