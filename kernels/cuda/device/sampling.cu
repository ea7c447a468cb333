// Samples tokens and scores them, so that logits stay on the device.
//
// The vocabulary is cut into parts, and the grid is (specs, parts). A launch leaves its findings for the next, and the
// host makes only the launches that some spec needs. Probabilities are summed as integers, so their order does not
// matter.
#include "common.cuh"

constexpr u32 SAMPLING_THREADS = 256, SAMPLING_WARPS = SAMPLING_THREADS / WARP, PART_TOKENS = 4096;
constexpr u32 DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS, ID_BITS = 24, ID_MASK = (1 << ID_BITS) - 1;
// These values keep any penalty from outweighing a ban, and any ban from outweighing the grammar. If bans leave
// nothing, a token that the grammar allows is taken.
constexpr float EXTREME = 1e37f, BANNED = -2 * EXTREME;

// A threshold is found one digit of its key at a time, and each digit has a histogram. These are the indices of each
// search's first histogram.
enum Search : u32 { TOP_K = 0, TOP_P = 4, TOP_LOGPROBS = 8, HISTOGRAMS = 15 };

// Logprobs are taken from the raw logits, or after the temperature, or after the filters too.
enum LogprobsMode : u32 { RAW = 0, SCALED = 1, PROCESSED = 2 };

struct Adjustment {
    u32 id;
    float bias, repetition, penalty;
};

// `mask`, `adjustments` and `ids` are offsets into the launch's words, and `result` is one into its results.
struct OutputSpec {
    double uniform;
    u32 row;
    // This is the token to score, or NONE to sample one.
    u32 token;
    // A `top_k` of 0 is no limit.
    float temperature, top_p, min_p;
    u32 top_k, mask, mask_words, adjustments, adjustment_count;
    u32 scored, top, ids, id_count, result;
    // The token is also kept under this sample number, unless it is NONE.
    u32 number;
    LogprobsMode mode;
    u32 padding;

    // A given token needs the sample's distribution only to be scored by it.
    DEVICE bool has_distribution() const { return token == NONE || mode != RAW; }
    DEVICE bool is_adjusted() const { return mask != NONE || adjustment_count > 0; }
};

// A result is followed by a logprob for each wanted id, and then by the likeliest (id, logprob) pairs in no order.
struct Result {
    u32 token, rank;
    float logprob, entropy;
};

// These describe some logits: their maximum, the sum of exp(x - top), and that sum weighted by x - top. Differences
// are divided by the temperature.
struct LogitSums {
    float top, sum, moment;
};

// What is known of one part of a spec's row.
struct Part {
    // These two describe the adjusted logits.
    u64 best_key, mass;
    // The second is of the logits that logprobs are taken from, unless those are the raw ones.
    LogitSums raw, scaled;
    // In part 0, this counts the likeliest tokens that have been listed.
    u32 listed, padding;
};

struct Sampling {
    // `scratch` has a row for each spec, for its adjusted logits.
    Rows logits, scratch;
    const OutputSpec* specs;
    const u32* words;
    u32* results;
    u32* sampled;
    Part* all_parts;
    u64* all_histograms;

    DEVICE const OutputSpec& spec() const { return specs[blockIdx.x]; }
    DEVICE const float* plain() const { return logits.floats(spec().row); }
    DEVICE const float* adjusted() const { return spec().is_adjusted() ? scratch.floats(blockIdx.x) : plain(); }
    DEVICE u32 part_count() const { return (logits.columns + PART_TOKENS - 1) / PART_TOKENS; }
    DEVICE Part* parts() const { return all_parts + blockIdx.x * part_count(); }
    DEVICE u64* histogram(u32 index) const { return all_histograms + (blockIdx.x * HISTOGRAMS + index) * DIGITS; }
    DEVICE Result* result() const { return reinterpret_cast<Result*>(results + spec().result); }

    // Visits this thread's tokens of the block's part. Their loads do not wait for each other.
    template <class Visit> DEVICE void each_token(const float* values, Visit visit) const {
        constexpr u32 COUNT = PART_TOKENS / SAMPLING_THREADS;
        u32 first = blockIdx.y * PART_TOKENS + threadIdx.x;
        float own[COUNT];
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) own[i] = values[min(first + i * SAMPLING_THREADS, logits.columns - 1)];
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            if (first + i * SAMPLING_THREADS < logits.columns) visit(first + i * SAMPLING_THREADS, own[i]);
        }
    }
};

// Returns a key that sorts as the value does, and then by falling id.
DEVICE u64 unique_key(u32 id, float value) { return u64(sort_key(value)) << ID_BITS | (ID_MASK - id); }

// Finds the highest key at and above which the weights add up to `wanted`, and returns its first digits. Every warp
// finds it alone.
DEVICE u64 threshold(const u64* histograms, u32 digits, u64 wanted) {
    constexpr u32 LANE_DIGITS = DIGITS / WARP;
    u64 prefix = 0;
    for (u32 digit = 0; digit < digits; digit++) {
        const u64* own = histograms + (digit + 1) * DIGITS - 1 - lane() * LANE_DIGITS;
        u64 total = 0, above = 0, passed = 0;
        for (int i = 0; i < int(LANE_DIGITS); i++) total += own[-i];
#pragma unroll
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            u64 other = __shfl_xor_sync(ALL_LANES, total, distance);
            above += lane() & distance ? other : 0, total += other;
        }
        u32 skipped = 0;
        for (int i = 0; i < int(LANE_DIGITS); i++) {
            if ((above += own[-i]) < wanted) skipped++, passed += own[-i];
        }
        wanted -= warp_reduce(passed, Sum{});
        prefix = prefix << DIGIT_BITS | (DIGITS - 1 - min(warp_reduce(skipped, Sum{}), DIGITS - 1));
    }
    return prefix;
}

// The distribution that a token is sampled from, narrowed by one filter after another.
struct Distribution {
    u64 best_key = 0;
    float top, temperature, lowest_share = 0.f;
    u32 lowest_key = sort_key(-EXTREME);

    DEVICE Distribution(const Sampling& sampling) : temperature(sampling.spec().temperature) {
        for (u32 part = lane(); part < sampling.part_count(); part += WARP)
            best_key = max(best_key, sampling.parts()[part].best_key);
        best_key = warp_reduce(best_key, Max{}), top = from_sort_key(best_key >> ID_BITS);
    }
    DEVICE bool is_greedy() const { return temperature <= 0.f || fabsf(top) > EXTREME; }
    DEVICE bool keeps(float value) const {
        return sort_key(value) >= lowest_key &&
               (lowest_share == 0.f || expf((value - top) / temperature) >= lowest_share);
    }
    DEVICE u64 mass(float value) const {
        float share = expf((value - top) / temperature);
        return sort_key(value) >= lowest_key && share >= lowest_share ? u64(share * 0x1p38f) : 0;
    }

    DEVICE void apply_top_k(const Sampling& sampling) {
        u32 top_k = sampling.spec().top_k;
        if (top_k > 0) lowest_key = max(lowest_key, u32(threshold(sampling.histogram(TOP_K), 4, top_k)));
    }
    // The first histogram holds the whole mass.
    DEVICE u64 top_p_digits(const Sampling& sampling, u32 digits) const {
        u64 total = 0;
        for (u32 digit = lane(); digits > 0 && digit < DIGITS; digit += WARP) total += sampling.histogram(TOP_P)[digit];
        u64 wanted = u64(ceil(double(sampling.spec().top_p) * double(warp_reduce(total, Sum{}))));
        return threshold(sampling.histogram(TOP_P), digits, max(u64(1), wanted));
    }
    DEVICE void apply_all(const Sampling& sampling) {
        apply_top_k(sampling);
        if (sampling.spec().top_p < 1.f) lowest_key = u32(top_p_digits(sampling, 4));
        lowest_share = fminf(sampling.spec().min_p, 1.f);
    }
};

// The logits that a spec's logprobs are taken from.
struct Scored {
    const float* values;
    Distribution distribution;
    bool is_raw;
    float temperature;

    DEVICE Scored(const Sampling& sampling) : distribution(sampling), is_raw(sampling.spec().mode == RAW) {
        bool is_scaled = !is_raw && !distribution.is_greedy();
        values = is_raw ? sampling.plain() : sampling.adjusted();
        temperature = is_scaled ? distribution.temperature : 1.f;
        if (is_scaled && sampling.spec().mode == PROCESSED) distribution.apply_all(sampling);
    }
    DEVICE float logit(float value) const { return is_raw || distribution.keeps(value) ? value : -infinity(); }
};

// Sums up the block's part of `values`, each as `logit` gives it.
template <class Logit>
DEVICE LogitSums sum_part(const Sampling& sampling, const float* values, float temperature, Logit logit) {
    LogitSums sums = {-infinity(), 0.f, 0.f};
    sampling.each_token(values, [&](u32, float value) { sums.top = fmaxf(sums.top, logit(value)); });
    sums.top = block_reduce(sums.top, Max{});
    sampling.each_token(values, [&](u32, float value) {
        float distance = (logit(value) - sums.top) / temperature, share = expf(distance);
        if (share > 0.f) sums.sum += share, sums.moment = fmaf(share, distance, sums.moment);
    });
    sums.sum = block_reduce(sums.sum, Sum{}), sums.moment = block_reduce(sums.moment, Sum{});
    return sums;
}

// Turns logits into logprobs, and gives their entropy.
struct Normalizer {
    float top = -infinity(), temperature, log_sum, entropy;

    DEVICE Normalizer(const Sampling& sampling, bool is_raw, float temperature) : temperature(temperature) {
        auto of = [&](u32 part) { return is_raw ? &sampling.parts()[part].raw : &sampling.parts()[part].scaled; };
        for (u32 part = lane(); part < sampling.part_count(); part += WARP) top = fmaxf(top, of(part)->top);
        top = warp_reduce(top, Max{});
        float sum = 0.f, moment = 0.f;
        for (u32 part = lane(); part < sampling.part_count(); part += WARP) {
            const LogitSums* sums = of(part);
            float distance = (sums->top - top) / temperature, share = expf(distance);
            if (share > 0.f) sum += sums->sum * share, moment += fmaf(sums->sum, distance, sums->moment) * share;
        }
        sum = warp_reduce(sum, Sum{});
        log_sum = logf(sum), entropy = log_sum - warp_reduce(moment, Sum{}) / sum;
    }
    DEVICE float logprob(float logit) const {
        return logit == -infinity() ? logit : (logit - top) / temperature - log_sum;
    }
};

DEVICE void adjust(const Sampling& sampling) {
    const OutputSpec& spec = sampling.spec();
    const u32* words = sampling.words;
    float* adjusted = sampling.scratch.floats(blockIdx.x);
    sampling.each_token(sampling.plain(), [&](u32 id, float logit) {
        bool allowed = spec.mask == NONE || (id / 32 < spec.mask_words && words[spec.mask + id / 32] >> id % 32 & 1);
        adjusted[id] = allowed ? logit : -infinity();
    });
    __syncthreads();
    for (u32 i = threadIdx.x; i < spec.adjustment_count; i += blockDim.x) {
        Adjustment change = reinterpret_cast<const Adjustment*>(words + spec.adjustments)[i];
        if (change.id / PART_TOKENS != blockIdx.y || adjusted[change.id] == -infinity()) continue;
        float biased = adjusted[change.id] + change.bias;
        float value = (biased > 0.f ? biased / change.repetition : biased * change.repetition) - change.penalty;
        adjusted[change.id] = change.penalty == infinity() ? BANNED : fminf(fmaxf(value, -EXTREME), EXTREME);
    }
    __syncthreads();
}

// Applies masks and penalties, and sums up each part.
KERNEL(scan_logits, SAMPLING_THREADS, Sampling sampling) {
    Part part = {};
    if (sampling.spec().has_distribution()) {
        if (sampling.spec().is_adjusted()) adjust(sampling);
        sampling.each_token(sampling.adjusted(),
                            [&](u32 id, float value) { part.best_key = max(part.best_key, unique_key(id, value)); });
        part.best_key = block_reduce(part.best_key, Max{});
    }
    if (sampling.spec().scored) part.raw = sum_part(sampling, sampling.plain(), 1.f, [](float logit) { return logit; });
    if (threadIdx.x == 0) sampling.parts()[blockIdx.y] = part;
}

// Fills the histogram of a search's next digit, from the keys that have the digits found so far.
KERNEL(count_digit, SAMPLING_THREADS, Sampling sampling, Search search, u32 digit) {
    // The counts are spread over several columns, so that a warp's additions seldom collide.
    constexpr u32 COLUMNS = 16;
    __shared__ u64 counts[COLUMNS][DIGITS + 1];
    const OutputSpec& spec = sampling.spec();
    Distribution distribution(sampling);
    bool is_sampled = spec.has_distribution() && !distribution.is_greedy();
    bool is_narrowed = search == TOP_LOGPROBS && spec.mode != RAW;
    u64 prefix;
    if (search == TOP_LOGPROBS) {
        if (spec.top == 0) return;
        if (is_narrowed) distribution = Scored(sampling).distribution;
        prefix = threshold(sampling.histogram(search), digit, spec.top);
    } else if (search == TOP_K) {
        if (!is_sampled || spec.top_k == 0) return;
        prefix = threshold(sampling.histogram(search), digit, spec.top_k);
    } else {
        if (!is_sampled || !(spec.top_p < 1.f)) return;
        distribution.apply_top_k(sampling);
        prefix = distribution.top_p_digits(sampling, digit);
    }

    static_assert(DIGITS == SAMPLING_THREADS, "a thread clears and adds up one digit's counts");
    for (u32 column = 0; column < COLUMNS; column++) counts[column][threadIdx.x] = 0;
    __syncthreads();
    const float* values = search == TOP_LOGPROBS && !is_narrowed ? sampling.plain() : sampling.adjusted();
    sampling.each_token(values, [&](u32 id, float value) {
        if (is_narrowed && !distribution.keeps(value)) value = -infinity();
        // A plain sort key is the first four digits of a unique one.
        u64 head = unique_key(id, value) >> (32 + ID_BITS - (digit + 1) * DIGIT_BITS);
        if (head >> DIGIT_BITS != prefix) return;
        atomicAdd(&counts[lane() % COLUMNS][head % DIGITS], search == TOP_P ? distribution.mass(value) : 1);
    });
    __syncthreads();
    u64 total = 0;
    for (u32 column = 0; column < COLUMNS; column++) total += counts[column][threadIdx.x];
    if (total > 0) atomicAdd(sampling.histogram(search + digit) + threadIdx.x, total);
}

// Finds the mass that the filters leave in each part.
KERNEL(weigh_logits, SAMPLING_THREADS, Sampling sampling) {
    Distribution distribution(sampling);
    if (sampling.spec().token != NONE || distribution.is_greedy()) return;
    distribution.apply_all(sampling);
    u64 mass = 0;
    sampling.each_token(sampling.adjusted(), [&](u32, float value) { mass += distribution.mass(value); });
    mass = block_reduce(mass, Sum{});
    if (threadIdx.x == 0) sampling.parts()[blockIdx.y].mass = mass;
}

// Sums up each part of the logits that logprobs are taken from, unless those are the raw ones.
KERNEL(scale_logits, SAMPLING_THREADS, Sampling sampling) {
    if (sampling.spec().mode == RAW) return;
    Scored scored(sampling);
    auto sums = sum_part(sampling, scored.values, scored.temperature, [&](float value) { return scored.logit(value); });
    if (threadIdx.x == 0) sampling.parts()[blockIdx.y].scaled = sums;
}

// Returns the first id at which the running mass exceeds the spec's random share of the total.
DEVICE u32 sample(const Sampling& sampling, const Distribution& distribution) {
    __shared__ u64 of_warp[SAMPLING_WARPS];
    const Part* parts = sampling.parts();
    const float* values = sampling.adjusted();
    u64 total = 0;
    for (u32 part = 0; part < sampling.part_count(); part++) total += parts[part].mass;
    u64 target = min(total - 1, u64(sampling.spec().uniform * double(total)));
    u32 part = 0;
    for (; part + 1 < sampling.part_count() && parts[part].mass <= target; part++) target -= parts[part].mass;

    // Each round narrows the range to one warp's share.
    u32 first = part * PART_TOKENS, end = min(first + PART_TOKENS, sampling.logits.columns);
    while (end - first > 1) {
        u32 share = (end - first + SAMPLING_WARPS - 1) / SAMPLING_WARPS, mine = first + warp() * share;
        u64 sum = 0;
        for (u32 id = mine + lane(); id < min(mine + share, end); id += WARP) sum += distribution.mass(values[id]);
        sum = warp_reduce(sum, Sum{});
        if (lane() == 0) of_warp[warp()] = sum;
        __syncthreads();
        for (u32 other = 0; first + share < end && of_warp[other] <= target; first += share) target -= of_warp[other++];
        end = min(first + share, end);
        __syncthreads();
    }
    return first;
}

// Writes the result, except for what `rank_logits` adds. Grid: specs.
KERNEL(pick_token, SAMPLING_THREADS, Sampling sampling) {
    const OutputSpec& spec = sampling.spec();
    Result result = {spec.token, spec.scored};
    if (spec.token == NONE) {
        Distribution distribution(sampling);
        if (distribution.is_greedy()) {
            result.token = ID_MASK - (distribution.best_key & ID_MASK);
        } else {
            distribution.apply_all(sampling);
            result.token = sample(sampling, distribution);
        }
    }
    if (spec.scored) {
        Scored scored(sampling);
        Normalizer normalizer(sampling, scored.is_raw, scored.temperature);
        auto logprob = [&](u32 id) { return normalizer.logprob(scored.logit(scored.values[id])); };
        result.logprob = logprob(result.token);
        result.entropy = scored.is_raw ? normalizer.entropy : Normalizer(sampling, true, 1.f).entropy;
        float* wanted = reinterpret_cast<float*>(sampling.result() + 1);
        for (u32 i = threadIdx.x; i < spec.id_count; i += blockDim.x) wanted[i] = logprob(sampling.words[spec.ids + i]);
    }
    if (threadIdx.x == 0) *sampling.result() = result;
    if (threadIdx.x == 0 && spec.number != NONE) sampling.sampled[spec.number] = result.token;
}

// Counts the tokens that are likelier than the picked one, and lists the likeliest.
KERNEL(rank_logits, SAMPLING_THREADS, Sampling sampling) {
    const OutputSpec& spec = sampling.spec();
    if (!spec.scored) return;
    Scored scored(sampling);
    Normalizer normalizer(sampling, scored.is_raw, scored.temperature);
    Result* result = sampling.result();
    u64 lowest_key =
        spec.top > 0 ? threshold(sampling.histogram(TOP_LOGPROBS), HISTOGRAMS - TOP_LOGPROBS, spec.top) : ~u64(0);
    float picked = scored.logit(scored.values[result->token]);
    u32 likelier = 0;
    sampling.each_token(scored.values, [&](u32 id, float value) {
        float logit = scored.logit(value);
        likelier += logit > picked;
        if (unique_key(id, logit) < lowest_key) return;
        u32* pair =
            reinterpret_cast<u32*>(result + 1) + spec.id_count + 2 * atomicAdd(&sampling.parts()[0].listed, 1u);
        pair[0] = id, pair[1] = __float_as_uint(normalizer.logprob(logit));
    });
    likelier = warp_reduce(likelier, Sum{});
    if (lane() == 0 && likelier > 0) atomicAdd(&result->rank, likelier);
}
