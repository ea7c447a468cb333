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
        let (rank, ranks) = self.shard.peer();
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

    fn collective(&mut self) -> Result<&mut dyn Collective> {
        Ok(self.stage(0)?.0)
    }

    fn stage(&mut self, floats: usize) -> Result<(&mut dyn Collective, &mut [f32])> {
        let collective =
            self.collective.as_deref_mut().ok_or_else(|| Error::Peer("this engine has no group".into()))?;
        self.staging.resize(floats.max(self.staging.len()), 0.0);
        Ok((collective, &mut self.staging[..floats]))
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
        let (collective, staging) = self.stage(view.len())?;
        let scaled = |part: &Range<usize>, factor: usize| part.start * factor..part.end * factor;
        backend.fetch(view.columns(columns[rank].clone()), &mut staging[scaled(&columns[rank], view.rows)])?;
        let bytes: Vec<_> = columns.iter().map(|part| scaled(part, view.rows * size_of::<f32>())).collect();
        collective.all_gather(bytemuck::cast_slice_mut(staging), &bytes)?;
        for (_, part) in columns.iter().enumerate().filter(|(other, _)| *other != rank) {
            backend.write(&staging[scaled(part, view.rows)], view.columns(part.clone()))?;
        }
        Ok(())
    }

    /// Returns the words of every rank of the stage, end to end. All ranks give equally many.
    pub fn gather_on_host(&mut self, own: &[u64]) -> Result<Vec<u64>> {
        let (ranks, bytes) = (self.shard.peer().1, size_of_val(own));
        let (mut all, parts) = (own.repeat(ranks), Vec::from_iter((0..ranks).map(|it| it * bytes..(it + 1) * bytes)));
        self.collective()?.all_gather(bytemuck::cast_slice_mut(&mut all), &parts)?;
        Ok(all)
    }

    pub fn trade_on_host(&mut self, outgoing: &[Vec<u8>], incoming: &mut [Vec<u8>]) -> Result<()> {
        let outgoing = Vec::from_iter(outgoing.iter().map(Vec::as_slice));
        self.collective()?.all_to_all(&outgoing, &mut Vec::from_iter(incoming.iter_mut().map(Vec::as_mut_slice)))
    }

    /// Gives `sent[r]` to rank `r` of the stage, and fills `received[r]` from it. Rows have no gaps between them.
    pub fn all_to_all(&mut self, backend: &mut dyn Backend, sent: &[View], received: &[View]) -> Result<()> {
        let own = self.shard.peer().0;
        if !sent[own].is_empty() {
            backend.copy(sent[own], 1.0, received[own])?;
        }
        if self.linked {
            return Ok(backend.all_to_all(sent, received)?);
        }
        let floats = |(rank, view): (usize, &View)| if rank == own { 0 } else { view.len() };
        let lengths = Vec::from_iter(sent.iter().enumerate().chain(received.iter().enumerate()).map(floats));
        let (collective, mut staging) = self.stage(lengths.iter().sum())?;
        let cut = |&length: &usize| staging.split_off_mut(..length).expect("the parts add up");
        let mut parts = Vec::from_iter(lengths.iter().map(cut));
        let (outgoing, incoming) = parts.split_at_mut(sent.len());
        for (&view, part) in sent.iter().zip(outgoing.iter_mut()).filter(|(_, part)| !part.is_empty()) {
            backend.fetch(view, part)?;
        }
        collective.all_to_all(
            &Vec::from_iter(outgoing.iter().map(|part| bytemuck::cast_slice::<f32, u8>(part))),
            &mut Vec::from_iter(incoming.iter_mut().map(|part| bytemuck::cast_slice_mut::<f32, u8>(part))),
        )?;
        for (&view, part) in received.iter().zip(incoming.iter()).filter(|(_, part)| !part.is_empty()) {
            backend.write(part, view)?;
        }
        Ok(())
    }

    pub fn send(&mut self, backend: &mut dyn Backend, view: View) -> Result<()> {
        let (collective, staging) = self.stage(view.len())?;
        backend.fetch(view, staging)?;
        collective.send(bytemuck::cast_slice(staging))
    }

    pub fn receive(&mut self, backend: &mut dyn Backend, view: View) -> Result<()> {
        let (collective, staging) = self.stage(view.len())?;
        collective.receive(bytemuck::cast_slice_mut(staging))?;
        Ok(backend.write(staging, view)?)
    }
}
