// Pools the index keys of each block that a row ends. It follows `index.cu`.
#include "common.cuh"

// Returns one dimension of a key that lies in `layer`'s pages.
DEVICE float stored_key(const Sparse& sparse, const Layer& layer, u32 position, u32 dim) {
    const char* head = layer.head(sparse.block_tables[sparse.row().block_table + position / PAGE_TOKENS], sparse.kv_head());
    u32 token = position % PAGE_TOKENS, element = layer.element(false, token, dim);
    if (!layer.is_fp8) return low_half(reinterpret_cast<const u16*>(head)[element]);
    const u8* bytes = reinterpret_cast<const u8*>(head);
    return low_half(from_fp8_pair(bytes[element], bytes[layer.fp8_scales(false) + token]));
}

// A thread has one dimension. Without a bias there are no gates. Grid: (rows times heads).
KERNEL(pool_keys, 512, Sparse sparse, Layer gates, Rows bias, Norm norm, Rows keys) {
    SparseRow row = sparse.row();
    if ((row.position + 1) % sparse.block != 0) return;
    u32 first = row.position + 1 - sparse.block, dims = sparse.layer.key_dim, dim = min(threadIdx.x, dims - 1);
    float greatest = -infinity(), sum = 0.f, total = 0.f;
    for (u32 token = 0; token < sparse.block; token++) {
        float logit = bias.data ? stored_key(sparse, gates, first + token, dim) + bias.get(token, dim) : 0.f;
        float raised = fmaxf(greatest, logit), kept = expf(greatest - raised), weight = expf(logit - raised);
        sum = fmaf(stored_key(sparse, sparse.layer, first + token, dim), weight, sum * kept);
        total = fmaf(total, kept, weight);
        greatest = raised;
    }
    float key = sum / total;
    if (norm.weight.data) {
        key *= norm.factor(block_reduce(threadIdx.x < dims ? key * key : 0.f, Sum{})) * norm.weight.get(0, dim);
    }
    if (threadIdx.x < dims) keys.set(row.row, sparse.kv_head() * dims + dim, key);
}
