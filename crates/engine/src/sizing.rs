//! Sizes an engine's steps and its page pool, where the options leave that to the device.

use baton_kv::{CacheGroups, PageLayout};
use baton_model::{BatchLimits, Result, ensure};

use crate::options::{EngineOptions, KvCapacity};

/// A tiny model would otherwise get millions of pages, whose bookkeeping alone costs memory and start-up time.
const MOST_AUTO_HOST_PAGES: usize = 1 << 16;
const MOST_AUTO_GPU_PAGES: usize = 1 << 19;

const CPU_BATCH: BatchLimits = BatchLimits { running: 128, prefill_tokens: 512 };
/// Each row gives the limits for an engine with at least that many GiB of GPU memory. Activations and logits take
/// memory in proportion.
const GPU_BATCHES: [(usize, BatchLimits); 3] = [
    (60, BatchLimits { running: 512, prefill_tokens: 8192 }),
    (30, BatchLimits { running: 256, prefill_tokens: 4096 }),
    (10, BatchLimits { running: 256, prefill_tokens: 2048 }),
];

pub fn batch_limits(options: &EngineOptions, gpu_bytes: Option<usize>) -> BatchLimits {
    let row = GPU_BATCHES.into_iter().find(|&(least, _)| gpu_bytes.is_some_and(|bytes| bytes >> 30 >= least));
    let default = row.map_or(CPU_BATCH, |(_, batch)| batch);
    BatchLimits {
        running: options.max_running.unwrap_or(default.running),
        prefill_tokens: options.max_prefill_tokens.unwrap_or(default.prefill_tokens),
    }
}

/// Returns how many pages the pool has. `running_pages` is the most that running sequences could ever hold.
pub fn pool_size(
    options: &EngineOptions,
    groups: CacheGroups,
    whole: &PageLayout,
    own: &PageLayout,
    device_bytes: Option<usize>,
    running_pages: usize,
) -> Result<usize> {
    let pages = match (options.kv, device_bytes) {
        (KvCapacity::Tokens(tokens), _) => groups.pool_pages(tokens),
        (KvCapacity::Bytes(bytes), _) => bytes / whole.page_bytes(),
        (KvCapacity::Auto { .. }, Some(free)) => {
            // With few or short sequences, the prefix cache still gets as many pages as on a CPU.
            let useful = running_pages.clamp(MOST_AUTO_HOST_PAGES, MOST_AUTO_GPU_PAGES);
            useful.min(free / 10 * 9 / own.page_bytes())
        }
        (KvCapacity::Auto { host_bytes }, None) => (host_bytes / whole.page_bytes()).min(MOST_AUTO_HOST_PAGES),
    };
    let least = groups.pool_pages(1);
    ensure!(
        pages >= least,
        Unsupported,
        "the KV pool must have at least {} bytes, for one page of tokens; see --kv-memory",
        least * whole.page_bytes()
    );
    ensure!(u32::try_from(pages).is_ok(), Unsupported, "a KV pool of {pages} pages is too large");
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use baton_kv::KvType;

    use super::*;

    #[test]
    fn batches_grow_with_the_gpu_unless_they_are_given() {
        let sizes = |options: &EngineOptions, mebibytes: Option<usize>| {
            let batch = batch_limits(options, mebibytes.map(|size| size << 20));
            (batch.running, batch.prefill_tokens)
        };
        let devices = [None, Some(2048), Some(23_028), Some(40_960), Some(81_559)];
        let found = devices.map(|device| sizes(&EngineOptions::default(), device));
        assert_eq!(found, [(128, 512), (128, 512), (256, 2048), (256, 4096), (512, 8192)]);
        assert_eq!(sizes(&EngineOptions { max_running: Some(7), ..Default::default() }, Some(81_559)), (7, 8192));
    }

    #[test]
    fn the_default_pool_fills_a_gpu_if_that_could_be_useful_however_little_memory_the_host_has() {
        let kv = KvCapacity::Auto { host_bytes: 0 };
        let bytes = |layers, kv_heads, running_pages| {
            let layout =
                PageLayout { page_tokens: 16, layers, kv_heads, key_dim: 128, value_dim: 128, kv_type: KvType::Bf16 };
            let options = EngineOptions { kv, ..Default::default() };
            pool_size(&options, CacheGroups::default(), &layout, &layout, Some(60 << 30), running_pages).unwrap()
                * layout.page_bytes()
        };
        assert_eq!(bytes(32, 8, 512 * 8192), 54 << 30);
        assert_eq!([1, 512 * 256, 512 * 8192].map(|pages| bytes(2, 1, pages)), [1 << 30, 2 << 30, 8 << 30]);
    }
}
