// Computes paged attention, with keys and values passing through a ring of tiles in shared memory.
//
// A team of TEAM_WARPS warps works on 16 queries: each warp scores some of a step's pages, and sums some of the values'
// dimensions. Decoding has one team in a block, and a block for each segment. Prefill has many teams in a block, which
// share each tile. Heads narrower than KEY_DIM and VALUE_DIM are filled up with zeros. In MLA the values are the
// leading dimensions of the keys, so a step has one tile instead of two. FP8 tiles become bfloat16 in the ring.
#pragma once
#include "softmax.cuh"

// What a page's cells hold.
enum Cells { Bf16Heads, Bf16Latent, Fp8Heads, Fp8Latent };

template <Cells CELLS, u32 KEY_DIM, u32 VALUE_DIM, u32 TEAMS, u32 TEAM_WARPS, u32 SLOTS> struct Attend {
    static constexpr bool LATENT = CELLS == Bf16Latent || CELLS == Fp8Latent;
    static constexpr bool IS_FP8 = CELLS == Fp8Heads || CELLS == Fp8Latent;
    static constexpr u32 THREADS = TEAMS * TEAM_WARPS * WARP, STEP_TILES = LATENT ? 1 : 2;
    static constexpr u32 WARP_PAGES = STEP_PAGES / TEAM_WARPS, WARP_BLOCKS = VALUE_DIM / 32 / TEAM_WARPS;
    // Shared memory holds the ring, the queries, and the scores that a team's warps exchange. Sizes count 16-byte
    // chunks.
    static constexpr u32 PAGE_CHUNKS = KEY_DIM * 2, TILE_CHUNKS = STEP_PAGES * PAGE_CHUNKS, QUERY_CHUNKS = KEY_DIM / 8;
    static constexpr u32 QUERIES_AT = SLOTS * TILE_CHUNKS, SCORES_AT = QUERIES_AT + TEAMS * 16 * QUERY_CHUNKS;

    static_assert(KEY_DIM % 64 == 0 && WARP_BLOCKS * TEAM_WARPS * 32 == VALUE_DIM, "the warps share the head equally");
    static_assert(LATENT ? VALUE_DIM <= KEY_DIM : VALUE_DIM == KEY_DIM && SLOTS >= 2, "a slot holds either tile");

    using State = Softmax<WARP_BLOCKS>;

    static DEVICE u32 team() { return warp() / TEAM_WARPS; }
    static DEVICE u32 member() { return warp() % TEAM_WARPS; }

    // These two keep the loads of `score` and `add_values` free of bank conflicts.
    static DEVICE u32 key_place(u32 chunk) { return chunk ^ (chunk / 8 % 2 * 6); }
    static DEVICE u32 value_place(u32 pair, u32 chunk) { return pair * (VALUE_DIM / 4) + (chunk ^ (pair & 6)); }

    // A quarter of the threads takes each page of an FP8 tile, in runs of 16 codes. A run becomes two chunks. Its thread
    // copies it to the place of one of them and later expands it there, which takes no other memory and no barrier.
    // Meanwhile the page's scales wait in the other chunk of the thread's first run.
    struct Fp8Tile {
        static constexpr u32 PAGE_THREADS = THREADS / STEP_PAGES, ROUNDS = KEY_DIM / PAGE_THREADS;
        static constexpr u32 PAIR_RUNS = VALUE_DIM / 8;
        static_assert(ROUNDS * PAGE_THREADS == KEY_DIM, "the threads share a page equally");

        const Layer& layer;
        uint4* tile;
        bool is_values;

        static DEVICE u32 page() { return threadIdx.x / PAGE_THREADS; }
        static DEVICE u32 run(u32 round) { return round * PAGE_THREADS + threadIdx.x % PAGE_THREADS; }
        // Every other four threads take their two chunks in reverse, so that eight threads share no bank.
        static DEVICE u32 side(u32 turn) { return turn ^ threadIdx.x / 4 % 2; }

        DEVICE uint4& chunk(u32 run, u32 turn) const {
            u32 place = is_values ? value_place(run / PAIR_RUNS, run % PAIR_RUNS * 2 + side(turn))
                                  : key_place(run * 2 + side(turn));
            return tile[page() * PAGE_CHUNKS + place];
        }
        DEVICE bool is_stored(u32 run) const {
            return is_values ? run % PAIR_RUNS < layer.value_dim / 8 : run < layer.key_dim;
        }

        // Stale tokens get a scale of 0, which makes any code finite.
        DEVICE void copy(const char* head, int tokens) const {
            const uint4* scales = reinterpret_cast<const uint4*>(head + layer.fp8_scales(is_values));
            const uint4* codes = reinterpret_cast<const uint4*>(head) + (is_values ? layer.key_dim : 0);
            copy_async(&chunk(run(0), 1), scales, min(max(tokens, 0), int(PAGE_TOKENS)));
            // Heads of 512 would spill on sm_120 if this loop or the turns below were unrolled.
#pragma unroll KEY_DIM == 512 ? 1 : ROUNDS
            for (u32 round = 0; round < ROUNDS; round++) {
                u32 own = run(round);
                u32 index = is_values ? own / PAIR_RUNS * (layer.value_dim / 8) + own % PAIR_RUNS : own;
                const uint4* from = codes + min(index, (is_values ? layer.value_dim : layer.key_dim) - 1);
                copy_async(&chunk(own, 0), from, is_stored(own) && tokens > 0 ? 16 : 0);
            }
        }

        // A run of keys is one pair of dimensions of eight tokens. A run of values is eight dimensions of one pair of
        // tokens.
        DEVICE uint4 to_bf16(uint2 codes, uint4 scales, u32 run, u32 turn) const {
            u32 quad = is_values ? run / PAIR_RUNS / 2 : threadIdx.x % 2 * 2 + side(turn);
            u32 four = quad < 2 ? (quad == 0 ? scales.x : scales.y) : (quad == 2 ? scales.z : scales.w);
            auto pair = [&](u32 index) {
                u32 tokens = is_values ? 0x4140 + run / PAIR_RUNS % 2 * 0x202 : 0x4040 + index * 0x101;
                return from_fp8_pair(__byte_perm(index < 2 ? codes.x : codes.y, 0, 0x4140 + index % 2 * 0x202),
                                     __byte_perm(four, 0, tokens));
            };
            return {pair(0), pair(1), pair(2), pair(3)};
        }

        DEVICE void expand() const {
            uint4 scales = chunk(run(0), 1);
            // Prefill has no registers to spare for the addresses of an unrolled loop.
#pragma unroll TEAMS == 1 && ROUNDS <= 4 ? ROUNDS : 1
            for (u32 round = 0; round < ROUNDS; round++) {
                u32 own = run(round);
                if (!is_stored(own)) {
                    chunk(own, 1) = {};
                    continue;
                }
                uint4 codes = chunk(own, 0);
#pragma unroll KEY_DIM == 512 ? 1 : 2
                for (u32 turn = 0; turn < 2; turn++) {
                    uint2 eight = side(turn) == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
                    chunk(own, turn) = to_bf16(eight, scales, own, turn);
                }
            }
        }
    };

    // The ring holds the tiles of a run of steps, in order. Tokens past `last_key` are stale and may be NaN, so they
    // become zeros. So do the pages before `first_seen`, which may belong to another sequence by now.
    struct Ring {
        const Attention& attention;
        Task task;
        u32 first_step, tiles, first_seen, last_key;

        DEVICE const char* head(u32 page) const {
            return attention.page(task, min(max(page, first_seen), last_key / PAGE_TOKENS));
        }
        DEVICE int tokens(u32 page) const { return page < first_seen ? 0 : int(last_key + 1 - page * PAGE_TOKENS); }

        DEVICE uint4* slot(u32 tile) const { return dynamic_shared() + tile % SLOTS * TILE_CHUNKS; }

        DEVICE void start(u32 tile, bool is_values) const {
            u32 first_page = (first_step + tile / STEP_TILES) * STEP_PAGES;
            if (tile < tiles && IS_FP8) {
                u32 page = first_page + Fp8Tile::page();
                Fp8Tile{attention.layer, slot(tile), is_values}.copy(head(page), tokens(page));
            } else if (tile < tiles) {
                const char* heads[STEP_PAGES];
#pragma unroll
                for (u32 page = 0; page < STEP_PAGES; page++) heads[page] = head(first_page + page);
#pragma unroll
                for (u32 page = 0; page < STEP_PAGES; page++) {
                    int stored = tokens(first_page + page);
                    uint4* to = slot(tile) + page * PAGE_CHUNKS;
                    is_values ? copy_values(heads[page], stored, to) : copy_keys(heads[page], stored, to);
                }
            }
            commit_copies();
        }

        // A chunk is one pair of dimensions of four tokens.
        DEVICE void copy_keys(const char* head, int tokens, uint4* to) const {
            u32 bytes = min(max(tokens - int(threadIdx.x % 4 * 4), 0), 4) * 4;
#pragma unroll
            for (u32 done = 0; done < PAGE_CHUNKS; done += THREADS) {
                u32 chunk = done + threadIdx.x;
                bool is_stored = chunk < attention.layer.key_dim * 2;
                const uint4* from = reinterpret_cast<const uint4*>(head) + (is_stored ? chunk : 0);
                if (done + THREADS <= PAGE_CHUNKS || chunk < PAGE_CHUNKS)
                    copy_async(to + key_place(chunk), from, is_stored ? bytes : 0);
            }
        }

        // A chunk is four dimensions of one pair of tokens.
        DEVICE void copy_values(const char* head, int tokens, uint4* to) const {
            u32 stored = attention.layer.value_dim / 4;
            const uint4* values = reinterpret_cast<const uint4*>(head + attention.layer.key_bytes());
#pragma unroll
            for (u32 done = 0; done < PAGE_CHUNKS; done += THREADS) {
                u32 pair = (done + threadIdx.x) / (VALUE_DIM / 4), chunk = threadIdx.x % (VALUE_DIM / 4);
                bool is_stored = int(pair * 2) < tokens && chunk < stored;
                const uint4* from = values + (is_stored ? pair * stored + chunk : 0);
                if (done + THREADS <= PAGE_CHUNKS || pair < 8)
                    copy_async(to + value_place(pair, chunk), from, is_stored ? 16 : 0);
            }
        }

        // Clears the stale token that shares a pair with the last key, in the chunks that this thread copied.
        DEVICE void clear_odd_token(uint4* tile) const {
            for (u32 index = threadIdx.x; index < PAGE_CHUNKS; index += THREADS) {
                u32 pair = index / (VALUE_DIM / 4), page = last_key / PAGE_TOKENS % STEP_PAGES;
                if (pair * 2 != last_key % PAGE_TOKENS) continue;
                uint4& words = tile[page * PAGE_CHUNKS + value_place(pair, index % (VALUE_DIM / 4))];
                words = {words.x & 0xffff, words.y & 0xffff, words.z & 0xffff, words.w & 0xffff};
            }
        }

        // Waits for a tile, and refills the slot of the one before it.
        DEVICE const uint4* take(u32 tile, bool is_values) const {
            if constexpr (SLOTS == 1) {
                __syncthreads();
                start(tile, is_values);
            }
            wait_copies<SLOTS == 1 ? 0 : SLOTS - 2>();
            if constexpr (IS_FP8) {
                Fp8Tile{attention.layer, slot(tile), is_values}.expand();
            } else if (is_values && first_step + tile / 2 == last_key / STEP_KEYS) {
                clear_odd_token(slot(tile));
            }
            __syncthreads();
            if constexpr (SLOTS > 1) start(tile + SLOTS - 1, !LATENT && is_values == (SLOTS % 2 == 1));
            return slot(tile);
        }
    };

    static DEVICE void stage_queries(const Attention& attention, Task task) {
        u32 dims = attention.layer.key_dim;
        for (u32 index = threadIdx.x; index < TEAMS * 16 * QUERY_CHUNKS; index += THREADS) {
            u32 query = index / QUERY_CHUNKS, chunk = index % QUERY_CHUNKS;
            Attention::Place place = attention.place(task, query);
            u32 first = place.head * dims;
            Octet values = place.present ? attention.queries.load(place.row, first + chunk * 8, first + dims) : Octet{};
            dynamic_shared()[QUERIES_AT + swizzled(query, QUERY_CHUNKS, chunk)] = values.to_bf16();
        }
    }

    static DEVICE void score(const uint4* keys, u32 key_dim, Scores (&scores)[WARP_PAGES]) {
        const uint4* queries = dynamic_shared() + QUERIES_AT;
        keys += member() * WARP_PAGES * PAGE_CHUNKS;
        auto add_64_dims = [&](u32 first_dim) {
#pragma unroll
            for (u32 dim = 0; dim < 64; dim += 16) {
                u32 chunk = swizzled(team() * 16 + lane() % 16, QUERY_CHUNKS, dim / 8 + lane() / 16);
                uint4 query = load_matrices(queries + first_dim / 8 + chunk);
#pragma unroll
                for (u32 page = 0; page < WARP_PAGES; page++) {
                    const uint4* own =
                        keys + page * PAGE_CHUNKS + (first_dim + dim) * 2 + key_place(lane() % 4 * 4 + lane() / 8);
                    const uint2* pairs = reinterpret_cast<const uint2*>(own) + lane() / 4 % 2;
                    scores[page].add(query, pairs[0], pairs[32]);
                }
            }
        };
        if constexpr (KEY_DIM <= 128) {
#pragma unroll
            for (u32 dim = 0; dim < KEY_DIM; dim += 64) add_64_dims(dim);
        } else {
#pragma unroll 1
            for (u32 dim = 0; dim < key_dim; dim += 64) add_64_dims(dim);
        }
    }

    static DEVICE void add_values(const uint4* values, Scores (&weights)[STEP_PAGES], State& state) {
#pragma unroll
        for (u32 page = 0; page < STEP_PAGES; page++) {
            uint4 rounded = weights[page].to_bf16();
            const uint4* tile = values + page * PAGE_CHUNKS;
#pragma unroll
            for (u32 b = 0; b < WARP_BLOCKS; b++) {
                u32 block = member() * WARP_BLOCKS + b, t = lane() % 4, g = lane() / 4;
                if constexpr (LATENT) {
                    // A key tile pairs dimensions, and the product needs pairs of tokens.
                    uint4 p = tile[block * 64 + key_place(g * 8 + t)], q = tile[block * 64 + key_place(g * 8 + 4 + t)];
                    auto low = [](u32 a, u32 b) { return __byte_perm(a, b, 0x5410); };
                    auto high = [](u32 a, u32 b) { return __byte_perm(a, b, 0x7632); };
                    state.sums[b].add(rounded, {low(p.x, p.y), high(p.x, p.y), low(q.x, q.y), high(q.x, q.y)},
                                      {low(p.z, p.w), high(p.z, p.w), low(q.z, q.w), high(q.z, q.w)});
                } else {
                    state.sums[b].add(rounded, tile[value_place(2 * t, block * 8 + g)],
                                      tile[value_place(2 * t + 1, block * 8 + g)]);
                }
            }
        }
    }

    // Returns where a lane's scores of one page wait for the rest of its team.
    static DEVICE float4& exchanged(u32 page, u32 tile) {
        return reinterpret_cast<float4*>(dynamic_shared() +
                                         SCORES_AT)[((team() * STEP_PAGES + page) * 2 + tile) * WARP + lane()];
    }

    // Leaves this segment's result in global memory. The warp that comes last merges all of them, and returns true.
    static DEVICE bool merge_segments(const Attention& attention, Task task, u32 first, u32 end, State& state) {
        constexpr u32 WORDS = 1 + WARP_BLOCKS * 4;
        auto index = [&](u32 segment) {
            return ((task.partial + segment) * attention.kv_heads + attention.kv_head()) * TEAM_WARPS + member();
        };
        auto partial = [&](u32 segment) { return attention.partials + u64(index(segment)) * WORDS * WARP + lane(); };
        bool has_query = task.first_query + lane() / 4 < task.tokens * attention.group;
        if (has_query) {
            float4* own = partial(task.segment);
            own[0] = {state.top[0], state.top[1], state.total[0], state.total[1]};
#pragma unroll
            for (u32 i = 0; i < WARP_BLOCKS * 4; i++) {
                const float* tile = state.sums[i / 4].tiles[i % 4];
                own[(1 + i) * WARP] = {tile[0], tile[1], tile[2], tile[3]};
            }
        }
        __threadfence();
        __syncwarp();
        u32 arrived = lane() == 0 ? atomicAdd(attention.arrivals + index(first), 1u) + 1 : 0;
        if (warp_reduce(arrived, Max{}) < end - first) return false;
        __threadfence();
        if (lane() == 0) attention.arrivals[index(first)] = 0;

        state = {};
#pragma unroll WARP_BLOCKS == 1 ? 4 : 1
        for (u32 segment = has_query ? first : end; segment < end; segment++) {
            const float4* theirs = partial(segment);
            float4 head = __ldcg(theirs);
            State next = {{head.x, head.y}, {head.z, head.w}};
#pragma unroll
            for (u32 i = 0; i < WARP_BLOCKS * 4; i++) {
                float4 values = __ldcg(theirs + (1 + i) * WARP);
                float* tile = next.sums[i / 4].tiles[i % 4];
                tile[0] = values.x, tile[1] = values.y, tile[2] = values.z, tile[3] = values.w;
            }
            state.merge(next);
        }
        return true;
    }

    static DEVICE void run(const Attention& attention) {
        Task task = attention.task();
        if (task.tokens == 0) return;
        u32 last_key = attention.last_key(task, TEAMS * 16 - 1);
        u32 first_step = attention.first_key(attention.position(task, 0)) / STEP_KEYS,
            end_step = last_key / STEP_KEYS + 1;
        u32 first_segment = first_step / SEGMENT_STEPS, end_segment = (end_step - 1) / SEGMENT_STEPS + 1;
        bool is_split = TEAMS == 1 && task.segment != NONE;
        if (is_split) {
            if (task.segment < first_segment || task.segment >= end_segment) return;
            first_step = max(first_step, task.segment * SEGMENT_STEPS);
            end_step = min(end_step, (task.segment + 1) * SEGMENT_STEPS);
        }
        u32 tiles = (end_step - first_step) * STEP_TILES;
        Ring ring = {attention, task, first_step, tiles, attention.first_page(task), last_key};
#pragma unroll
        for (u32 tile = 0; tile + 1 < SLOTS; tile++) ring.start(tile, !LATENT && tile % 2 == 1);
        stage_queries(attention, task);

        u32 first_query = team() * 16, first_dim = member() * WARP_BLOCKS * 32;
        u32 earliest = attention.position(task, first_query), latest = attention.position(task, first_query + 15);
        u32 positions[2] = {attention.position(task, first_query + lane() / 4),
                            attention.position(task, first_query + 8 + lane() / 4)};
        bool has_queries = task.first_query + first_query < task.tokens * attention.group;
        State merged, segment;
#pragma unroll 1
        for (u32 step = first_step; step < end_step; step++) {
            u32 tile = (step - first_step) * STEP_TILES, first_key = step * STEP_KEYS;
            bool sees_keys = has_queries && (first_key <= latest || !attention.causal);
            const uint4* keys = ring.take(tile, false);
            Scores own[WARP_PAGES] = {}, scores[STEP_PAGES];
            if (sees_keys) score(keys, attention.layer.key_dim, own);
#pragma unroll
            for (u32 i = 0; i < WARP_PAGES * 2 && TEAM_WARPS > 1; i++) {
                const float* s = own[i / 2].tiles[i % 2];
                exchanged(member() * WARP_PAGES + i / 2, i % 2) = {s[0], s[1], s[2], s[3]};
            }
            if constexpr (LATENT) __syncthreads();
            const uint4* values = LATENT ? keys : ring.take(tile + 1, true);
            if (sees_keys && first_dim < attention.output_dim) {
#pragma unroll
                for (u32 i = 0; i < STEP_PAGES * 2; i++) {
                    float* s = scores[i / 2].tiles[i % 2];
                    const float* mine = own[i / 2 % WARP_PAGES].tiles[i % 2];
                    float4 taken =
                        TEAM_WARPS > 1 ? exchanged(i / 2, i % 2) : float4{mine[0], mine[1], mine[2], mine[3]};
                    s[0] = taken.x, s[1] = taken.y, s[2] = taken.z, s[3] = taken.w;
                }
                bool is_edge = first_key + STEP_KEYS - 1 > earliest || first_key < attention.first_key(latest);
                segment.weigh(scores, attention, step, positions, last_key, is_edge);
                add_values(values, scores, segment);
            }
            if ((step + 1) % SEGMENT_STEPS == 0 || step + 1 == end_step) merged.merge(segment), segment = {};
        }
        if (first_dim >= attention.output_dim) return;
        if constexpr (TEAMS == 1) {
            bool has_others = is_split && end_segment - first_segment > 1;
            if (has_others && !merge_segments(attention, task, first_segment, end_segment, merged)) return;
        }
        merged.finish(attention, task, first_query, first_dim);
    }
};

// The host reads its table of variants from the lines that use this, so each must be one line of plain values.
#define ATTEND(name, cells, key_dim, value_dim, teams, team_warps, slots)            \
    KERNEL(name, teams * team_warps * WARP, Attention attention) {                   \
        Attend<cells, key_dim, value_dim, teams, team_warps, slots>::run(attention); \
    }
