//! Sends each slot to a rank that holds its expert whole, and brings the output back.
//!
//! Outputs return unrounded and unsummed, and the rank that routed a row sums them in slot order. So the bits do not
//! depend on where an expert lies.

use std::ops::Range;

use baton_kernels::{Backend, View, gate_halves};

use super::ForwardPass;
use crate::scratch::ModelScratch;
use crate::shard::{ExpertShare, share};
use crate::spread::{ExpertBuffers, SlotRun, SpreadLayer, rounds};
use crate::{Result, ensure};

/// A rank's slots, sorted by expert, on their way out.
struct RoutedSlots {
    input: View,
    top_k: usize,
    /// Each expert's slots that have not left yet.
    waiting: Vec<Vec<u32>>,
    /// The slots that have left, in the order in which their outputs come back.
    sent: Vec<u32>,
}

impl RoutedSlots {
    /// Waits for the back end's choice.
    fn fetch(pass: &mut ForwardPass, layer: usize, input: View) -> Result<Self> {
        let own = &pass.experts.layers[layer].own;
        let (top_k, slots) = (own.top_k, input.rows * own.top_k);
        let (list, mut chosen) = (pass.view(own.combined, slots).reshape(input.rows, top_k), vec![0.0; slots]);
        let mut waiting = vec![Vec::new(); own.count];
        pass.backend.list_experts(list)?;
        pass.backend.fetch(list, &mut chosen)?;
        chosen.into_iter().zip(0..).for_each(|(expert, slot)| waiting[expert as usize].push(slot));
        Ok(Self { input, top_k, waiting, sent: Vec::new() })
    }

    fn counts(&self) -> Vec<u64> {
        self.waiting.iter().map(|slots| slots.len() as u64).collect()
    }

    /// Takes the slots of these runs, and returns their places among the sent ones.
    fn take(&mut self, runs: &[SlotRun]) -> Range<usize> {
        let first = self.sent.len();
        for run in runs {
            let waiting = &mut self.waiting[run.expert];
            self.sent.extend(waiting.drain(waiting.len() - run.slots..));
        }
        first..self.sent.len()
    }

    /// Copies the inputs of some sent slots.
    fn gather(&self, backend: &mut dyn Backend, places: Range<usize>, output: View) -> Result<()> {
        let rows = Vec::from_iter(self.sent[places].iter().map(|slot| slot / self.top_k as u32));
        if rows.is_empty() { Ok(()) } else { Ok(backend.gather(self.input, &rows, output)?) }
    }
}

/// Computes this rank's share of the weighted sum of the experts that the back end has chosen.
pub fn run(pass: &mut ForwardPass, layer: usize, input: View, own_output: View) -> Result<()> {
    let mut routed = RoutedSlots::fetch(pass, layer, input)?;
    let (own, slots) = (&pass.experts.layers[layer].own, input.rows * routed.top_k);
    let [combined, ordered] =
        [own.combined, own.buffers.outputs].map(|buffer| pass.view(buffer, slots).reshape(slots, own_output.columns));
    if !pass.links.shard.has_own_rows() {
        exchange_shared_rows(pass, layer, &mut routed, combined)?;
    } else if let Some((_, counts)) = meet(pass, Some((layer, routed.counts())))? {
        exchange_own_rows(pass, layer, &counts, Some(&mut routed))?;
    }
    let mut places = vec![0; slots];
    routed.sent.iter().zip(0..).for_each(|(&slot, place)| places[slot as usize] = place);
    pass.backend.gather(combined, &places, ordered)?;
    Ok(pass.backend.mix_experts(ordered, own_output)?)
}

/// Runs this rank's experts for the others until all have called this. A rank calls it when it has no more rows to send,
/// whether it had none, left the layers early, or has been through them all.
pub fn serve_others(pass: &mut ForwardPass) -> Result<()> {
    if pass.links.shard.has_own_rows() && !pass.experts.layers.is_empty() {
        while let Some((layer, counts)) = meet(pass, None)? {
            pass.note_progress();
            exchange_own_rows(pass, layer, &counts, None)?;
        }
    }
    Ok(())
}

/// Tells the ranks which layer this one has reached, with its slots for each expert. Returns the layer of those that
/// still have rows, and the counts of every rank.
fn meet(pass: &mut ForwardPass, reached: Option<(usize, Vec<u64>)>) -> Result<Option<(usize, Vec<Vec<u64>>)>> {
    let mut own = vec![0; 1 + pass.experts.layers.iter().map(|layer| layer.own.count).max().unwrap_or(0)];
    if let Some((layer, counts)) = reached {
        own[0] = layer as u64 + 1;
        own[1..][..counts.len()].copy_from_slice(&counts);
    }
    let all = pass.links.gather_on_host(&own)?;
    let mut layers = all.chunks(own.len()).filter_map(|theirs| (theirs[0] as usize).checked_sub(1));
    let Some(layer) = layers.next() else { return Ok(None) };
    let is_shared = layer < pass.experts.layers.len() && layers.all(|other| other == layer);
    ensure!(is_shared, Peer, "the ranks have reached the experts of different layers");
    Ok(Some((layer, all.chunks(own.len()).map(|theirs| theirs[1..].to_vec()).collect())))
}

/// Each rank has rows of its own, or none. Whole rows go out, and whole outputs come back.
fn exchange_own_rows(
    pass: &mut ForwardPass,
    layer: usize,
    counts: &[Vec<u64>],
    mut routed: Option<&mut RoutedSlots>,
) -> Result<()> {
    let ForwardPass { backend, links, scratch, experts, .. } = pass;
    let (split, ExpertShare { rank, ranks, .. }) = (experts.split(layer, counts), experts.share);
    let layer = &experts.layers[layer];
    let own = &layer.own;
    for round in rounds(counts, &split, own.capacity) {
        let leaving = Vec::from_iter(round.iter().copied().filter(|run| run.source == rank));
        let arriving = Vec::from_iter(round.iter().copied().filter(|run| run.target == rank));
        let (sent, received) = (tally(&leaving, ranks, |run| run.target), tally(&arriving, ranks, |run| run.source));
        let places = routed.as_mut().map_or(0..0, |routed| routed.take(&leaving));
        // The experts' outputs overwrite this only once it has been sent.
        let outgoing = scratch.view(own.buffers.outputs.bf16(), places.len());
        if let Some(routed) = &routed {
            routed.gather(*backend, places.clone(), outgoing)?;
        }
        let inputs = scratch.view(own.dispatched.bf16(), received.iter().sum());
        links.all_to_all(*backend, &cut(outgoing, &sent), &cut(inputs, &received))?;
        let outputs = multiply(*backend, scratch, layer, &arriving, inputs)?;
        let combined = scratch.view(own.combined, places.end).rows(places);
        links.all_to_all(*backend, &cut(outputs, &received), &cut(combined, &sent))?;
    }
    Ok(())
}

/// All ranks have the same rows, so no input travels. Each rank gets back its own columns of every output.
fn exchange_shared_rows(pass: &mut ForwardPass, layer: usize, routed: &mut RoutedSlots, combined: View) -> Result<()> {
    let ForwardPass { backend, links, scratch, experts, .. } = pass;
    let counts = [routed.counts()];
    let (split, ExpertShare { rank, ranks, .. }) = (experts.split(layer, &counts), experts.share);
    let layer = &experts.layers[layer];
    // One step's slots fit in one round.
    let runs = rounds(&counts, &split, layer.own.capacity).concat();
    routed.take(&runs);
    let computed = tally(&runs, ranks, |run| run.target);
    let (first, slots) = (computed[..rank].iter().sum::<usize>(), computed[rank]);
    let inputs = scratch.view(layer.own.dispatched.bf16(), slots);
    routed.gather(*backend, first..first + slots, inputs)?;
    let own_runs = Vec::from_iter(runs.into_iter().filter(|run| run.target == rank));
    let outputs = multiply(*backend, scratch, layer, &own_runs, inputs)?;

    // A link takes only rows without gaps between them.
    let (packed, mut parts) = (scratch.view(layer.own.dispatched, slots).reshape(1, outputs.len()), Vec::new());
    for columns in (0..ranks).map(|other| share(outputs.columns, other, ranks)) {
        let part = packed.columns(slots * columns.start..slots * columns.end).reshape(slots, columns.len());
        if !part.is_empty() {
            backend.copy(outputs.columns(columns), 1.0, part)?;
        }
        parts.push(part);
    }
    links.all_to_all(*backend, &parts, &cut(combined, &computed))
}

/// Runs the experts of these runs, which have one row of `inputs` for each slot, and returns their outputs.
fn multiply(
    backend: &mut dyn Backend,
    scratch: &ModelScratch,
    layer: &SpreadLayer,
    runs: &[SlotRun],
    inputs: View,
) -> Result<View> {
    let (own, ExpertBuffers { projected, activated, outputs }) = (&layer.own, layer.own.buffers);
    let [projected, activated, outputs] = [projected, activated, outputs].map(|it| scratch.view(it, inputs.rows));
    if runs.is_empty() {
        return Ok(outputs);
    }
    let positions = runs.iter().flat_map(|run| {
        let position = layer.placement.position(run.target, run.expert).expect("slots go to an expert's holders");
        std::iter::repeat_n(position as u32, run.slots)
    });
    let ([first, last], [first_bias, last_bias]) =
        ([0, 1].map(|projection| layer.matrices(projection)), own.projections.each_ref().map(|it| it.bias));
    backend.assign_experts(&Vec::from_iter(positions), first.len())?;
    let is_gated = projected.columns > activated.columns;
    if is_gated && first_bias.is_none() {
        backend.gated_expert_matmul(inputs, &first, own.activation, projected, activated)?;
    } else {
        backend.expert_matmul(inputs, &first, first_bias, projected)?;
        match is_gated {
            true => gate_halves(backend, projected, own.activation, activated)?,
            false => backend.activate(projected, own.activation, None, activated)?,
        }
    }
    backend.expert_matmul(activated, &last, last_bias, outputs)?;
    Ok(outputs)
}

/// Sums the runs' slots by rank.
fn tally(runs: &[SlotRun], ranks: usize, rank_of: impl Fn(&SlotRun) -> usize) -> Vec<usize> {
    let mut slots = vec![0; ranks];
    runs.iter().for_each(|run| slots[rank_of(run)] += run.slots);
    slots
}

/// Cuts a view into parts with these numbers of rows.
fn cut(view: View, rows: &[usize]) -> Vec<View> {
    let mut end = 0;
    let part = |&count: &usize| {
        end += count;
        view.rows(end - count..end)
    };
    rows.iter().map(part).collect()
}
