//! Copies hot experts from their home ranks into the spares of others, a piece after each step.
//!
//! The packed bytes travel, so a copy computes exactly as its original, and no checkpoint is read. Every rank follows
//! every copy's progress, so all begin to use it in the same step.

use baton_kernels::{Backend, MatrixId};

use super::ShardLinks;
use crate::Result;
use crate::shard::{ExpertShare, owner};
use crate::spread::{ExpertCopy, HeldExperts, SpreadLayer};

/// After one step, a rank sends at most this much and receives at most this much.
const PIECE_BYTES: usize = 4 << 20;

/// Allocates the spares that are missing. Each is packed like the rank's first expert.
pub fn allocate_spares(backend: &mut dyn Backend, table: &mut HeldExperts) -> Result<()> {
    for layer in &mut table.layers {
        for (spares, own) in layer.spares.iter_mut().zip(&layer.own.projections) {
            while spares.len() < table.share.spares {
                spares.push(backend.blank_like(own.matrices[0])?);
            }
        }
    }
    Ok(())
}

pub fn free_spares(backend: &mut dyn Backend, table: &mut HeldExperts) {
    for spares in table.layers.iter_mut().flat_map(|layer| &mut layer.spares) {
        spares.drain(..).for_each(|spare| backend.free_matrix(spare));
    }
}

/// Does the next bounded piece of the work. Every rank of the stage must call it after every step.
pub fn advance(backend: &mut dyn Backend, links: &mut ShardLinks, table: &mut HeldExperts) -> Result<()> {
    if table.share.spares == 0 || table.layers.is_empty() {
        return Ok(());
    }
    if table.queue.moving.is_empty() && table.queue.waiting.is_empty() {
        table.place_next_layer();
        let layer = &mut table.layers[table.queue.layer];
        if !table.queue.waiting.is_empty() && !is_packed_alike(backend, links, layer)? {
            if table.share.rank == 0 {
                tracing::warn!("the experts of a layer are quantized in different ways, so they get no copies");
            }
            layer.is_mixed = true;
            table.queue.waiting.clear();
        }
    }
    let (layer, queue) = (table.queue.layer, &mut table.queue);
    if queue.moving.is_empty() {
        let mut last_rank = None;
        queue.moving = queue.waiting.extract_if(.., |copy| last_rank.replace(copy.rank) != Some(copy.rank)).collect();
        queue.moving.iter().for_each(|&copy| table.layers[layer].placement.vacate(copy));
    }
    if queue.moving.is_empty() { Ok(()) } else { move_piece(backend, links, table) }
}

/// Tells whether the layer's experts and spares, on all ranks, have one form.
fn is_packed_alike(backend: &dyn Backend, links: &mut ShardLinks, layer: &SpreadLayer) -> Result<bool> {
    let mut forms = Vec::new();
    for projection in 0..2 {
        let images = layer.matrices(projection).into_iter().map(|matrix| backend.matrix_image(matrix));
        forms.extend(images.map(|image| Ok((projection, image?.form))).collect::<Result<Vec<_>>>()?);
    }
    forms.dedup();
    let own = [forms.len() as u64, xxhash_rust::xxh3::xxh3_64(format!("{forms:?}").as_bytes())];
    Ok(links.gather_on_host(&own)?.chunks(own.len()).all(|theirs| theirs == [2, own[1]]))
}

fn move_piece(backend: &mut dyn Backend, links: &mut ShardLinks, table: &mut HeldExperts) -> Result<()> {
    let (queue, ExpertShare { rank, ranks, .. }) = (&mut table.queue, table.share);
    let layer = &mut table.layers[queue.layer];
    let (count, home) = (layer.own.count, layer.placement.home(rank));
    let source = |copy: &ExpertCopy| owner(count, copy.expert, ranks);
    let matrices: Vec<MatrixId> = layer.matrices(queue.projection);
    let bytes = backend.matrix_image(matrices[0])?.bytes;
    let sent_by = |rank| queue.moving.iter().filter(|copy| source(copy) == rank).count();
    let piece = (PIECE_BYTES / (0..ranks).map(sent_by).max().unwrap_or(1)).min(bytes - queue.offset);

    let (mut outgoing, mut incoming) = (vec![Vec::new(); ranks], vec![Vec::new(); ranks]);
    for copy in queue.moving.iter().filter(|copy| source(copy) == rank) {
        outgoing[copy.rank] = vec![0; piece];
        backend.read_image(matrices[copy.expert - home.start], queue.offset, &mut outgoing[copy.rank])?;
    }
    let arriving = queue.moving.iter().copied().find(|copy| copy.rank == rank);
    if let Some(copy) = &arriving {
        incoming[source(copy)] = vec![0; piece];
    }
    links.trade_on_host(&outgoing, &mut incoming)?;
    if let Some(copy) = &arriving {
        backend.write_image(matrices[home.len() + copy.spare], queue.offset, &incoming[source(copy)])?;
    }

    queue.offset += piece;
    if queue.offset == bytes {
        (queue.projection, queue.offset) = (queue.projection + 1, 0);
    }
    if queue.projection < layer.own.projections.len() {
        return Ok(());
    }
    if let Some(ExpertCopy { spare, expert, .. }) = arriving {
        for projection in &layer.own.projections {
            let Some(bias) = projection.bias else { continue };
            let (values, row) = (&projection.all_biases[expert * bias.columns..][..bias.columns], home.len() + spare);
            backend.write(values, bias.rows(row..row + 1))?;
        }
        table.work.copies_loaded += 1;
    }
    queue.projection = 0;
    queue.moving.drain(..).for_each(|copy| layer.placement.fill(copy));
    Ok(())
}
