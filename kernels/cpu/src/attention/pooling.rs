//! Pools the index keys of each block that a row ends.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{KeyPooling, KvHeads, Result, View, require};

use crate::buffers::CpuBuffers;
use crate::cell;
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::pages::{SequenceRun, StepPages};
use crate::pointwise;
use crate::simd::{Simd, math, vectorized};
use crate::thread_pool::ThreadPool;

pub fn pool_keys(
    pages: &StepPages,
    (buffers, isa, pool): (&CpuBuffers, DetectedIsa, &ThreadPool),
    pooling: &KeyPooling,
    keys: View,
) -> Result<()> {
    let kv = pages.heads(pooling.place)?;
    let gates = pooling.gates.map(|(place, _)| pages.heads(place)).transpose()?;
    pooling.check(&kv, gates.as_ref(), pages.rows(), keys)?;
    let is_whole = pages.runs.iter().all(|run| pages.first_position(run, kv.group) == 0);
    require!(is_whole, "an index sees keys before its block table");
    let (block, dim) = (pooling.block, kv.layout.key_dim);
    let bias = buffers.optional_input(pooling.gates.map(|(_, bias)| bias), [block, dim], keys)?;
    let weight = buffers.optional_input(pooling.norm.map(|norm| norm.weight), [1, dim], keys)?;
    let keys = buffers.resolve(keys)?;

    let ends = pages.runs.iter().flat_map(|run| {
        (run.start + 1..=run.end()).filter(move |end| end.is_multiple_of(block)).map(move |end| (run, end))
    });
    let ends = Vec::from_iter(ends);
    pool.run_ranges(ends.len(), 1, &|tasks| {
        with_scratch([block * dim; 2], |[stored, logits]| {
            let (stored, logits) = (&mut stored[..block * dim], &mut logits[..block * dim]);
            for &(run, end) in &ends[tasks] {
                // SAFETY: each row is in one task, and no input overlaps the keys.
                let row = unsafe { keys.get_mut(run.first_row + end - 1 - run.start) };
                for (head, key) in row.chunks_mut(dim).enumerate() {
                    read_block(pages, run, (&kv, head), end - block, stored);
                    logits.fill(0.0);
                    if let Some((gates, bias)) = gates.as_ref().zip(bias.as_ref()) {
                        read_block(pages, run, (gates, head), end - block, logits);
                        for (token, logits) in logits.chunks_mut(dim).enumerate() {
                            logits.iter_mut().zip(bias.get(token)).for_each(|(logit, bias)| *logit += bias);
                        }
                    }
                    vectorized!(isa, V => {
                        math::softmax_mean::<V>(stored, logits, key);
                        if let Some((norm, weight)) = pooling.norm.as_ref().zip(weight.as_ref()) {
                            pointwise::normalize::<V>(key, norm, weight.get(0), None);
                        }
                    });
                }
            }
        });
    });
    Ok(())
}

/// Fills `keys` with one head's stored keys, from position `first` on.
fn read_block(pages: &StepPages, run: &SequenceRun, (kv, head): (&KvHeads, usize), first: usize, keys: &mut [f32]) {
    for (position, key) in (first..).zip(keys.chunks_mut(kv.layout.key_dim)) {
        let tiles = pages.tiles_from(run, position / PAGE_TOKENS, kv, head).next();
        let tiles = tiles.expect("a block ends within its run");
        // SAFETY: the step holds the run's pages, and nothing writes to them meanwhile.
        unsafe { cell::read_key(&kv.layout, tiles, position % PAGE_TOKENS, key) };
    }
}
