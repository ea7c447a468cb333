//! Plans a step's paged attention once for each kind of layer, and runs it.

use std::cmp::Reverse;
use std::ops::Range;

use baton_kernels::{Attention, EntryReach, HeadShape, Result, Sparsity, View, require};
use baton_kv::PageLayout;

use super::attention::{AttentionLaunch, GpuAttention, SEGMENT_TOKENS, most_partials, run_some_tasks, run_tasks};
use super::compression::GpuEntrySources;
use super::index::{GpuSparse, SparseRow, length_bucket};
use crate::device::{CudaDevice, NONE};
use crate::driver::DeviceAddress;
use crate::pool::{GpuLayer, GpuPagePool, GpuRun, GroupPlan};
use crate::variants::AttentionPhase;

/// A run of more tokens than this is treated as a prompt.
const MOST_DECODE_TOKENS: usize = 16;

/// Layers that agree in these have the same tasks.
#[derive(Clone, Copy, PartialEq)]
struct LayerKind {
    cache_group: usize,
    kv_heads: usize,
    shape: HeadShape,
    window: Option<usize>,
    bidirectional: bool,
    sparsity: Option<Sparsity>,
    entries: Option<EntryReach>,
}

/// Rows that attend to copies of their chosen keys, which `at_once` of them at a time have in the workspace.
struct GatheredRows {
    count: usize,
    at_once: usize,
    /// Each row has this many pages there.
    pages: usize,
    rows: DeviceAddress,
    block_table: DeviceAddress,
    /// Each row has equally many of its tasks.
    launch: AttentionLaunch,
}

impl GatheredRows {
    /// `keys` gives a row's keys from its position, and no row of any step with the same graph has more than `most_keys`.
    fn new(
        device: &mut CudaDevice,
        runs: &[GpuRun],
        layout: &PageLayout,
        shape: HeadShape,
        most_keys: usize,
        keys: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let pages = layout.pages_for(most_keys);
        let rows = SparseRow::all(runs);
        let (at_once, _) = device.workspace.batch(&mut device.queue, rows.len(), pages * layout.page_bytes())?;
        let mut launch = AttentionLaunch::new(device.variants.attention(shape, AttentionPhase::Decode));
        for (index, row) in rows.iter().enumerate() {
            let (start, block_table) = (keys(row.position as usize) - 1, (index % at_once * pages) as u32);
            launch.add(GpuRun { first_row: row.row as usize, start, tokens: 1, block_table }, shape.group, 0);
        }
        launch.staged = device.queue.keep(&launch.tasks)?;
        let block_table = device.queue.keep(&Vec::from_iter(0..(at_once * pages) as u32))?;
        Ok(Self { count: rows.len(), at_once, pages, rows: device.queue.keep(&rows)?, block_table, launch })
    }

    fn run(
        &self,
        device: &mut CudaDevice,
        gather: impl Fn(&CudaDevice, Range<usize>, usize, GpuLayer) -> Result<()>,
        layout: &PageLayout,
        attention: GpuAttention,
    ) -> Result<()> {
        let layer = GpuLayer::new(device.workspace.address(), layout, 0);
        for first in (0..self.count).step_by(self.at_once) {
            let (end, each) = (self.count.min(first + self.at_once), self.launch.tasks.len() / self.count);
            gather(device, first..end, self.pages, layer)?;
            let attention = GpuAttention { layer, block_tables: self.block_table, ..attention };
            run_some_tasks(device, &self.launch, first * each..end * each, attention)?;
        }
        Ok(())
    }
}

/// A step's launches, which its layers share.
#[derive(Default)]
pub(crate) struct AttentionPlan(Vec<(LayerKind, Vec<AttentionLaunch>, Option<GatheredRows>)>);

impl AttentionPlan {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn plan(device: &mut CudaDevice, pages: &GroupPlan, kind: LayerKind) -> Result<Vec<AttentionLaunch>> {
        let Some([causal, ranges]) = pages.pieces.as_ref().filter(|_| kind.bidirectional) else {
            return Self::plan_causal(device, &pages.runs, kind);
        };
        let kernel = device.variants.attention(kind.shape, AttentionPhase::Prefill);
        let mut launch = AttentionLaunch::new(kernel);
        launch.is_bidirectional = true;
        ranges.iter().for_each(|&run| launch.add(run, kind.shape.group, 0));
        launch.staged = device.queue.keep(&launch.tasks)?;
        let mut launches = Self::plan_causal(device, causal, kind)?;
        launches.push(launch);
        Ok(launches)
    }

    /// The start of a prompt chooses all its keys, and reads them in place. Decoding never does, so its graph is one.
    fn plan_sparse(
        device: &mut CudaDevice,
        runs: &[GpuRun],
        layout: &PageLayout,
        kind: LayerKind,
        sparsity: Sparsity,
    ) -> Result<(Vec<AttentionLaunch>, GatheredRows)> {
        let (mut in_place, mut gathered) = (Vec::new(), Vec::new());
        for run in runs {
            let whole = sparsity.most_keys().saturating_sub(run.start).min(run.tokens);
            let whole = if run.tokens > MOST_DECODE_TOKENS { whole } else { 0 };
            in_place.extend((whole > 0).then(|| run.part(0..whole)));
            gathered.push(run.part(whole..run.tokens));
        }
        let launches = if in_place.is_empty() { Vec::new() } else { Self::plan_causal(device, &in_place, kind)? };
        let most_keys = length_bucket(&mut device.queue, &gathered).min(sparsity.most_keys());
        Ok((launches, GatheredRows::new(device, &gathered, layout, kind.shape, most_keys, |at| sparsity.keys(at))?))
    }

    fn plan_causal(device: &mut CudaDevice, runs: &[GpuRun], kind: LayerKind) -> Result<Vec<AttentionLaunch>> {
        let LayerKind { kv_heads, shape, window, .. } = kind;
        let [mut decode, mut prefill] = [AttentionPhase::Decode, AttentionPhase::Prefill]
            .map(|phase| AttentionLaunch::new(device.variants.attention(shape, phase)));
        (decode.window, prefill.window) = (window, window);
        let most_partials = most_partials(device, &decode.kernel, kv_heads);
        let mut runs = runs.to_vec();
        runs.sort_by_key(|run| Reverse(run.start + run.tokens));
        for &run in &runs {
            let blocks = (run.tokens * shape.group).div_ceil(prefill.kernel.queries) * kv_heads;
            // A few tokens after a long cached prefix would leave most of the GPU idle.
            let is_narrow = 2 * blocks < device.hardware.multiprocessors && run.start > 2 * SEGMENT_TOKENS;
            if run.tokens <= MOST_DECODE_TOKENS || is_narrow {
                decode.add(run, shape.group, most_partials);
            } else {
                prefill.add(run, shape.group, 0);
            }
        }
        if device.queue.is_recording() {
            decode.fill_up(&mut device.queue, &runs, shape.group, most_partials);
        }
        (decode.staged, prefill.staged) = (device.queue.keep(&decode.tasks)?, device.queue.keep(&prefill.tasks)?);
        Ok(vec![decode, prefill])
    }

    pub fn attend(
        &mut self,
        device: &mut CudaDevice,
        pool: &GpuPagePool,
        queries: View,
        settings: &Attention,
        output: View,
    ) -> Result<()> {
        let (kv, layer, pages) = pool.layer(settings.place)?;
        let PageLayout { kv_heads, key_dim, value_dim, kv_type, .. } = kv.layout;
        let group = settings.group;
        let heads = queries.columns / key_dim;
        require!(heads > 0 && heads <= kv_heads * group, "{heads} query heads do not fit {settings:?}");
        require!(settings.window != Some(0), "the attention window is empty");
        let output_dim = if value_dim == 0 { (output.columns / heads).min(key_dim) } else { value_dim };
        require!(output_dim > 0 && output_dim % 2 == 0, "an output head cannot be {output_dim} wide");
        let queries = device.buffers.shaped(queries, pool.rows, heads * key_dim)?;
        let output = device.buffers.shaped(output, pool.rows, heads * output_dim)?;

        let shape = HeadShape { key_dim, value_dim, output_dim, group, kv_type };
        let reach = settings.window.unwrap_or(usize::MAX);
        require!(
            reach <= pages.widest_window,
            "a query of layer {} sees keys before its block table",
            settings.place.layer
        );
        let Attention { window, bidirectional, .. } = *settings;
        settings.check_chosen(&kv, pool.rows)?;
        let sparsity = settings.chosen.map(|chosen| chosen.sparsity);
        let entries =
            settings.entries.map(|it| settings.check_entries(it, &kv, &pool.entries(it.place, it.ratio)?.0, pool.rows));
        let entries = entries.transpose()?;
        let kind = LayerKind { cache_group: kv.group, kv_heads, shape, window, bidirectional, sparsity, entries };
        let index = self.0.iter().position(|(planned, ..)| *planned == kind).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push(match (sparsity, entries) {
                (None, None) => (kind, Self::plan(device, pages, kind)?, None),
                (None, Some(reach)) => {
                    let most_keys = reach.keys(length_bucket(&mut device.queue, &pages.runs) - 1);
                    let rows =
                        GatheredRows::new(device, &pages.runs, &kv.layout, shape, most_keys, |at| reach.keys(at))?;
                    (kind, Vec::new(), Some(rows))
                }
                (Some(sparsity), _) => {
                    let (launches, gathered) = Self::plan_sparse(device, &pages.runs, &kv.layout, kind, sparsity)?;
                    (kind, launches, Some(gathered))
                }
            });
        }
        let attention = GpuAttention {
            sinks: device.buffers.optional(settings.sinks, 1, heads)?.float32()?,
            window: window.and_then(|window| window.try_into().ok()).unwrap_or(NONE),
            skipped_keys: settings.skipped_keys.try_into().unwrap_or(NONE),
            scale: settings.scale,
            soft_cap: settings.soft_cap.unwrap_or(0.0),
            growth: settings.growth_start.map_or(0.0, |start| (start as f64).ln().recip() as f32),
            ..GpuAttention::new([queries, output], shape, (layer, kv_heads), pool.block_tables())
        };
        let (_, launches, gathered) = &self.0[index];
        if let Some((gathered, chosen)) = gathered.as_ref().zip(settings.chosen) {
            let sparse = GpuSparse::new(device, pool, (&kv, layer), chosen, gathered.rows)?;
            gathered.run(
                device,
                |device, rows, pages, to| sparse.gather(device, rows, pages, to),
                &kv.layout,
                attention,
            )?;
        }
        if let (Some(gathered), Some(given), Some(reach)) = (gathered, settings.entries, entries) {
            let from = GpuEntrySources::new(device, pool, given, reach, settings.place)?;
            let attention = GpuAttention { window: NONE, ..attention };
            gathered.run(
                device,
                |device, rows, pages, to| from.gather(device, rows, pages, to),
                &kv.layout,
                attention,
            )?;
        }
        launches.iter().try_for_each(|launch| {
            run_tasks(device, launch, GpuAttention { causal: (!launch.is_bidirectional).into(), ..attention })
        })
    }
}
