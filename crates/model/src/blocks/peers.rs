//! Activations on their way between the members of a group.

use std::ops::Range;

use baton_kernels::{Backend, View};

use crate::{Collective, Error, Result, Shard};

pub struct Peers {
    pub shard: Shard,
    collective: Option<Box<dyn Collective>>,
    staging: Vec<f32>,
}

impl Peers {
    pub fn new(shard: Shard, collective: Option<Box<dyn Collective>>) -> Self {
        Self { shard, collective, staging: Vec::new() }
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
