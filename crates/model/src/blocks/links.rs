//! Moves activations between the members of a group.

use std::collections::HashSet;
use std::ops::Range;

use baton_kernels::{Backend, View};

use crate::{Collective, Error, Result, Shard};

pub struct ShardLinks {
    pub shard: Shard,
    collective: Option<Box<dyn Collective>>,
    /// If set, the ranks' devices gather among themselves and not through the host.
    linked: bool,
    staging: Vec<f32>,
}

impl ShardLinks {
    pub fn new(shard: Shard) -> Self {
        Self { shard, collective: None, linked: false, staging: Vec::new() }
    }

    /// Checks that the ranks compute alike, and links their devices if the back end can.
    pub fn link(&mut self, backend: &mut dyn Backend, collective: Box<dyn Collective>) -> Result<()> {
        let Shard { rank, ranks, .. } = self.shard;
        let collective = self.collective.insert(collective);
        if ranks == 1 {
            return Ok(());
        }
        let mut gather = |own: &[u8]| {
            let parts: Vec<_> = (0..ranks).map(|rank| rank * own.len()..(rank + 1) * own.len()).collect();
            let mut all = own.repeat(ranks);
            collective.all_gather(&mut all, &parts).map(|()| all)
        };
        let own = backend.arithmetic();
        let digest = *blake3::hash(own.as_bytes()).as_bytes();
        if let Some(other) = gather(&digest)?.chunks(digest.len()).position(|theirs| theirs != digest) {
            return Err(Error::Peer(format!("rank {rank} computes with {own}, and rank {other} with something else")));
        }
        let gpus = gather(blake3::hash(backend.gpu_identity().unwrap_or_default().as_bytes()).as_bytes())?;
        if gpus.chunks(blake3::OUT_LEN).collect::<HashSet<_>>().len() < ranks {
            if rank == 0 && backend.gpu_identity().is_some() {
                tracing::warn!("ranks share a GPU, which NCCL does not allow, so they gather slowly through the host");
            }
            return Ok(());
        }
        self.linked = backend.join(rank, ranks, &mut |bytes| {
            let all = gather(bytes).map_err(|error| baton_kernels::Error::Device(error.to_string()))?;
            bytes.copy_from_slice(&all[..bytes.len()]);
            Ok(())
        })?;
        Ok(())
    }

    fn stage(&mut self, view: View) -> Result<(&mut dyn Collective, &mut [f32])> {
        let collective =
            self.collective.as_deref_mut().ok_or_else(|| Error::Peer("this engine has no group".into()))?;
        self.staging.resize(view.len().max(self.staging.len()), 0.0);
        Ok((collective, &mut self.staging[..view.len()]))
    }

    /// Completes a view of which rank `r` has computed `columns[r]`. The ranges cover the view, in order.
    pub fn all_gather(&mut self, backend: &mut dyn Backend, view: View, columns: &[Range<usize>]) -> Result<()> {
        let Shard { rank, ranks, .. } = self.shard;
        if ranks == 1 {
            return Ok(());
        }
        if self.linked {
            return Ok(backend.all_gather(view, columns)?);
        }
        let (collective, staging) = self.stage(view)?;
        let scaled = |part: &Range<usize>, factor: usize| part.start * factor..part.end * factor;
        backend.fetch(view.columns(columns[rank].clone()), &mut staging[scaled(&columns[rank], view.rows)])?;
        let bytes: Vec<_> = columns.iter().map(|part| scaled(part, view.rows * size_of::<f32>())).collect();
        collective.all_gather(bytemuck::cast_slice_mut(staging), &bytes)?;
        for (_, part) in columns.iter().enumerate().filter(|(other, _)| *other != rank) {
            backend.write(&staging[scaled(part, view.rows)], view.columns(part.clone()))?;
        }
        Ok(())
    }

    pub fn send(&mut self, backend: &mut dyn Backend, view: View) -> Result<()> {
        let (collective, staging) = self.stage(view)?;
        backend.fetch(view, staging)?;
        collective.send(bytemuck::cast_slice(staging))
    }

    pub fn receive(&mut self, backend: &mut dyn Backend, view: View) -> Result<()> {
        let (collective, staging) = self.stage(view)?;
        collective.receive(bytemuck::cast_slice_mut(staging))?;
        Ok(backend.write(staging, view)?)
    }
}
