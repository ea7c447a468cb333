// A stand-in for cuBLASLt. It takes only D = A^T * B + beta * D in bfloat16, and refuses what the header rules out.
//
// Like the real one, it suggests algorithms with other bits among the good ones. STAND_IN_CUBLAS makes it worse: with
// `own-bits` they agree with each other but only the last with `mma`, and with `erratic` all differ at 13 rows.
#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "device.h"
#include "tensor_core.h"

namespace {

enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { FLOAT32 = 0, BFLOAT16 = 14 };
enum Kind : uint64_t { SPLIT_K = 1, SLICED, CHAIN, WIDE_CHAIN, LEGACY };

constexpr int COMPUTE_32F = 68, ILLEGAL_ADDRESS = 700;
constexpr uint64_t WORKSPACE_BYTES = 256;

struct Handle {
    int device;
};

struct Operation {
    int32_t transpose_a = 0;
};

struct Layout {
    int type;
    uint64_t rows, columns;
    int64_t leading;

    size_t element_bytes() const { return type == BFLOAT16 ? 2 : 4; }
    size_t bytes() const { return ((columns - 1) * leading + rows) * element_bytes(); }
    bool is_aligned() const { return leading * element_bytes() % 16 == 0 && rows * element_bytes() % 16 == 0; }
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = 7, alignments[4] = {256, 256, 256, 256};
};

struct Algorithm {
    uint64_t kind, alignment, type, unused[5];
};

struct Suggestion {
    Algorithm algorithm;
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
};

bool is_mode(std::string_view mode) {
    const char* set = std::getenv("STAND_IN_CUBLAS");
    return set && set == mode;
}

template <class T> int take(T& attribute, const void* value, size_t bytes) {
    return bytes == sizeof(T) ? (std::memcpy(&attribute, value, bytes), SUCCESS) : INVALID_VALUE;
}

int check(const Operation* operation, const Layout* a, const Layout* b, const Layout* c, const Layout* d) {
    if (operation->transpose_a != 1 || a->rows != b->rows || d->rows != a->columns || d->columns != b->columns)
        return INVALID_VALUE;
    bool is_aligned = a->is_aligned() && b->is_aligned() && d->is_aligned();
    return a->type == BFLOAT16 && b->type == BFLOAT16 && c == d && is_aligned ? SUCCESS : NOT_SUPPORTED;
}

// Groups of 16 inputs go to `chains` sums in turn, which are added at the end.
void multiply(const uint16_t* weights, Layout a, const uint16_t* input, Layout b, bool accumulate, char* output,
              Layout d, unsigned chains) {
    size_t inputs = (a.rows + 15) / 16 * 16;
    std::vector<float> rows(b.columns * inputs);
    for (size_t row = 0; row < b.columns; row++) {
        std::transform(input + row * b.leading, input + row * b.leading + b.rows, &rows[row * inputs],
                       stand_in::from_bf16);
    }
    std::vector<stand_in::Doubles8> eight(inputs);
    for (size_t first = 0; first < d.rows; first += 8) {
        size_t count = std::min<size_t>(8, d.rows - first);
        for (size_t i = 0; i < count; i++) {
            for (size_t k = 0; k < a.rows; k++) eight[k][i] = stand_in::from_bf16(weights[(first + i) * a.leading + k]);
        }
        for (size_t row = 0; row < d.columns; row++) {
            stand_in::Floats8 sums[3] = {};
            for (size_t k = 0; k < inputs; k += 16)
                stand_in::add_products(sums[k / 16 % chains], &rows[row * inputs + k], &eight[k]);
            for (size_t i = 0; i < count; i++) {
                float sum = sums[0][i] + sums[1][i] + sums[2][i];
                size_t at = row * d.leading + first + i;
                if (d.type == BFLOAT16) {
                    uint16_t& target = reinterpret_cast<uint16_t*>(output)[at];
                    target = stand_in::to_bf16(accumulate ? sum + stand_in::from_bf16(target) : sum);
                } else {
                    float& target = reinterpret_cast<float*>(output)[at];
                    target = accumulate ? sum + target : sum;
                }
            }
        }
    }
}

}  // namespace

#define API extern "C" EXPORT int

extern "C" EXPORT size_t cublasLtGetVersion() { return MAJOR * 10000 + 100; }
extern "C" EXPORT const char* cublasLtGetStatusString(int) { return "refused by the stand-in for cuBLASLt"; }

API cublasLtCreate(Handle** handle) {
    if (stand_in::current_device() < 0) return NOT_INITIALIZED;
    return *handle = new Handle{stand_in::current_device()}, SUCCESS;
}

API cublasLtDestroy(Handle* handle) { return delete handle, SUCCESS; }

API cublasLtMatmulDescCreate(Operation** operation, int compute_type, int scale_type) {
    return compute_type == COMPUTE_32F && scale_type == FLOAT32 ? (*operation = new Operation, SUCCESS) : NOT_SUPPORTED;
}

API cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
    constexpr int TRANSA = 3;
    return attribute == TRANSA ? take(operation->transpose_a, value, bytes) : NOT_SUPPORTED;
}

API cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, SUCCESS; }

API cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    if ((type != FLOAT32 && type != BFLOAT16) || rows == 0 || columns == 0 || leading < int64_t(rows))
        return INVALID_VALUE;
    return *layout = new Layout{type, rows, columns, leading}, SUCCESS;
}

API cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
API cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }
API cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, SUCCESS; }

API cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
    constexpr int MAX_WORKSPACE = 1, REDUCTION_SCHEMES = 3, ALIGNMENT_A = 5, ALIGNMENT_D = 8;
    if (attribute == MAX_WORKSPACE) return take(preference->workspace_bytes, value, bytes);
    if (attribute == REDUCTION_SCHEMES) return take(preference->reduction_schemes, value, bytes);
    if (attribute < ALIGNMENT_A || attribute > ALIGNMENT_D) return NOT_SUPPORTED;
    return take(preference->alignments[attribute - ALIGNMENT_A], value, bytes);
}

API cublasLtMatmulAlgoGetHeuristic(Handle* handle, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Preference* preference, int wanted, Suggestion* suggestions, int* count) {
    if (handle->device != stand_in::current_device()) return NOT_INITIALIZED;
    if (int status = check(operation, a, b, c, d)) return status;
    *count = 0;
    for (Kind kind : {SPLIT_K, SLICED, CHAIN, WIDE_CHAIN, LEGACY}) {
        if (kind > CHAIN && !is_mode("own-bits")) break;
        bool is_allowed =
            preference->workspace_bytes >= WORKSPACE_BYTES && (kind != SPLIT_K || preference->reduction_schemes);
        if (!is_allowed || *count == wanted) continue;
        uint64_t alignment = *std::max_element(preference->alignments, preference->alignments + 4);
        suggestions[(*count)++] = {{kind, alignment, uint64_t(d->type)}, WORKSPACE_BYTES, SUCCESS};
    }
    return SUCCESS;
}

API cublasLtMatmulAlgoConfigGetAttribute(const Algorithm* algorithm, int attribute, int32_t* value, size_t bytes,
                                         size_t* written) {
    constexpr int SPLITK_NUM = 2;
    if (attribute != SPLITK_NUM || bytes != sizeof *value) return INVALID_VALUE;
    return *value = algorithm->kind == SPLIT_K ? 2 : 1, *written = bytes, SUCCESS;
}

API cublasLtMatmul(Handle* handle, Operation* operation, const float* alpha, const uint16_t* weights, Layout* a,
                   const uint16_t* input, Layout* b, const float* beta, const char* old, Layout* c, char* output,
                   Layout* d, const Algorithm* algorithm, char* workspace, size_t workspace_bytes, void* stream) {
    if (handle->device != stand_in::current_device()) return NOT_INITIALIZED;
    if (int status = check(operation, a, b, c, d)) return status;
    // With no algorithm the real one would choose by the number of rows, and one that splits sums must never run.
    if (!algorithm || algorithm->kind == SPLIT_K || workspace_bytes < WORKSPACE_BYTES || uintptr_t(workspace) % 256)
        return INVALID_VALUE;
    bool is_aligned = (uintptr_t(weights) | uintptr_t(input) | uintptr_t(output)) % algorithm->alignment == 0;
    if (!is_aligned || algorithm->type != uint64_t(d->type) || *alpha != 1 || (*beta != 0 && *beta != 1) ||
        old != output) {
        return NOT_SUPPORTED;
    }
    unsigned chains = algorithm->kind == SLICED || (is_mode("erratic") && b->columns == 13) ? 2 : 1;
    if (is_mode("own-bits") && algorithm->kind != LEGACY) chains = 3;
    auto work = [=, a = *a, b = *b, d = *d, accumulate = *beta != 0] {
        if (int status = stand_in::planted_fault("cublaslt")) return status;
        bool is_inside = stand_in::on_device(input, b.bytes()) && stand_in::on_device(output, d.bytes());
        if (!is_inside || !stand_in::stream_from(weights, a.bytes())) return ILLEGAL_ADDRESS;
        return multiply(weights, a, input, b, accumulate, output, d, chains), 0;
    };
    return stand_in::enqueue(stream, work) == 0 ? SUCCESS : EXECUTION_FAILED;
}
