//! Lets the CPU engines of one machine share their packed weights and their cores.

use std::hash::Hash;
use std::io;

use baton_cpu::{CoreShare, CpuBackend, Isa, SharedFile};
use baton_kernels::FileVersion;
use baton_model::{Checkpoint, Result, Shard};
use xxhash_rust::xxh3::Xxh3;

use crate::{EngineOptions, Quantize};

/// An engine that cannot reach its neighbours works alone, with the same results.
pub fn join_neighbours(
    backend: &mut CpuBackend,
    checkpoint: &Checkpoint,
    shard: Shard,
    options: &EngineOptions,
) -> Result<()> {
    // The cores come first, so that while this engine waits for the weights, the one that packs them can use its cores.
    match options.shared_cores.map(|cores| CoreShare::take(cores, options.colocated, options.colocated_index)) {
        Some(Ok(share)) => backend.share_cores(share)?,
        Some(Err(error)) => tracing::warn!("this worker cannot borrow idle cores: {error}"),
        None => {}
    }
    if options.share_weights {
        match weights_key(checkpoint, shard, options.quantize, options.isa, options.media_only)
            .and_then(SharedFile::open_weights)
        {
            Ok(file) => {
                tracing::debug!(packed = file.is_finished(), "sharing weights");
                backend.share_weights(file);
            }
            Err(error) => tracing::warn!("this worker cannot share the weights, and packs its own: {error}"),
        }
    }
    Ok(())
}

/// Keeps the weights that an engine on this machine has packed, if one has, until the result is dropped.
pub fn hold_weights(
    checkpoint: &Checkpoint,
    shard: Shard,
    quantize: Option<Quantize>,
    isa: Option<Isa>,
) -> io::Result<Option<SharedFile>> {
    SharedFile::join_weights(weights_key(checkpoint, shard, quantize, isa, false)?)
}

/// Hashes all that the packed bytes depend on, without reading a tensor. That includes the program's own file, so the
/// layout may change freely from one build to the next.
pub fn weights_key(
    checkpoint: &Checkpoint,
    shard: Shard,
    quantize: Option<Quantize>,
    isa: Option<Isa>,
    media_only: bool,
) -> io::Result<u128> {
    let program = FileVersion::from(std::fs::metadata("/proc/self/exe")?);
    let mut hasher = Xxh3::new();
    (program, checkpoint.version(), shard, quantize, isa.unwrap_or_else(Isa::best).name(), media_only)
        .hash(&mut hasher);
    Ok(hasher.digest128())
}
