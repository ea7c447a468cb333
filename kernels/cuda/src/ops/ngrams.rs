//! Launches the hashing of n-grams, which also reads and saves the step's states, and then each head's lookup.

use baton_kernels::{Lookup, NgramTables, Result, RowToken, View, require};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::matmul::{SAMPLED, embed_listed, token_words};
use crate::device::CudaDevice;
use crate::driver::{DeviceAddress, LaunchShape};
use crate::kernels::parameters;
use crate::matrices::Matrices;
use crate::pool::GpuPagePool;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuNgrams {
    /// These are the multipliers, the heads and the tokens.
    lists: [DeviceAddress; 3],
    sampled: DeviceAddress,
    longest: u32,
    head_count: u32,
    kv_heads: u32,
    boundary: u32,
}

pub fn embed_ngrams(
    device: &mut CudaDevice,
    (pool, matrices): (&GpuPagePool, &Matrices),
    (tokens, sampled): (&[RowToken], DeviceAddress),
    ngrams: &NgramTables,
    output: View,
) -> Result<()> {
    let (rows, count) = (pool.rows, ngrams.heads.len());
    let width = ngrams.check(&pool.layout, rows, pool.states.pages, output)?;
    require!(tokens.len() == rows, "{} tokens for {output:?}", tokens.len());
    Lookup::whole(ngrams.heads[0].table, NgramTables::MOST_IDS, 1.0).check(tokens)?;
    let tables = ngrams.heads.iter().map(|head| matrices.get(head.table)).collect::<Result<Vec<_>>>()?;
    require!(tables.iter().all(|table| table.outputs < SAMPLED as usize), "a table of n-grams has too many rows");
    let heads = ngrams.heads.iter().zip(&tables).map(|(head, table)| [head.tokens as u32, table.outputs as u32]);
    let (heads, words) = (Vec::from_iter(heads), token_words(tokens));

    let found = device.workspace.reserve(&mut device.queue, count * rows * size_of::<u32>())?;
    let lists = [cast_slice(ngrams.multipliers), cast_slice(&heads), cast_slice(&words)];
    let operands = GpuNgrams {
        lists: device.arguments.stage(&mut device.queue, lists)?,
        sampled,
        longest: ngrams.multipliers.len() as u32,
        head_count: count as u32,
        kv_heads: pool.layout.kv_heads as u32,
        boundary: ngrams.boundary,
    };
    let plan = pool.states.address(&mut device.queue)?;
    let parameters = parameters![operands, pool.layer_states(ngrams.state), plan, rows as u32, found];
    let shape = LaunchShape::looping([pool.states.chunks, 1], count * rows);
    device.queue.launch(&device.kernels.hash_ngrams, shape, parameters)?;
    for (number, (head, table)) in ngrams.heads.iter().zip(tables).enumerate() {
        let (lookup, ids) = (Lookup::whole(head.table, table.outputs, ngrams.scale), number * rows * size_of::<u32>());
        embed_listed(device, table, &lookup, [found + ids, sampled], output.head(number, count, width))?;
    }
    Ok(())
}
