//! Storing keys and values, and cutting attention into tasks for warps.

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Error, Result, View};
use baton_kv::{KvType, PageLayout};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::{Device, NONE};
use crate::buffers::{FLOAT, Rows};
use crate::driver::{Address, Shape};
use crate::kernels::{WARP, parameters};
use crate::pool::{Layer, Pool, Run};
use crate::queue::Scratch;

/// These two are as in `device/attention.cu`.
const SEGMENT_TOKENS: usize = 256;
const TASK_QUERIES: usize = 16;
/// A longer chunk has enough tasks without splitting its keys.
const MOST_TOKENS_TO_SPLIT: usize = 16;
/// What a block may have without asking the driver for more.
const SHARED_BYTES: usize = 48 << 10;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Rotary {
    table: Rows,
    start: u32,
    interleaved: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Task {
    first_row: u32,
    start: u32,
    tokens: u32,
    page_table: u32,
    first_query: u32,
    first_segment: u32,
    end_segment: u32,
    partial: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Attention {
    tasks: Address,
    page_tables: Address,
    partials: Address,
    task_count: u32,
    heads: u32,
    group: u32,
    first_head: u32,
    output_dim: u32,
    causal: u32,
    window: u32,
    scale: f32,
    soft_cap: f32,
    padding: u32,
}

/// A task for each 16 queries of the run, over all its keys.
fn whole_tasks(run: Run, group: usize) -> impl Iterator<Item = Task> {
    let end_segment = (run.start + run.tokens).div_ceil(SEGMENT_TOKENS) as u32;
    let [first_row, start, tokens, page_table] =
        [run.first_row, run.start, run.tokens, run.page_table].map(|n| n as u32);
    (0..tokens * group as u32).step_by(TASK_QUERIES).map(move |first_query| Task {
        first_row,
        start,
        tokens,
        page_table,
        first_query,
        first_segment: 0,
        end_segment,
        partial: NONE,
    })
}

/// The tasks to run, and those to merge afterwards. Keys are split only while there is room for partial results,
/// which affects speed alone.
fn cut(runs: &[Run], group: usize, partial_capacity: usize) -> (Vec<Task>, Vec<Task>) {
    let (mut tasks, mut merges, mut partials) = (Vec::new(), Vec::new(), 0);
    for task in runs.iter().flat_map(|&run| whole_tasks(run, group)) {
        let (segments, few_tokens) = (task.end_segment, task.tokens as usize <= MOST_TOKENS_TO_SPLIT);
        if few_tokens && segments > 1 && (partials + segments) as usize <= partial_capacity {
            let part = |index| Task { first_segment: index, end_segment: index + 1, partial: partials + index, ..task };
            tasks.extend((0..segments).map(part));
            merges.push(Task { partial: partials, ..task });
            partials += segments;
        } else {
            tasks.push(task);
        }
    }
    (tasks, merges)
}

/// A step's tasks, which its layers share.
#[derive(Clone, Copy)]
struct Staged {
    group: usize,
    output_dim: usize,
    tasks: (Address, usize),
    merges: (Address, usize),
}

pub(crate) struct Tasks {
    lists: Scratch,
    staged: Option<Staged>,
}

impl Tasks {
    pub fn new(lists: Scratch) -> Self {
        Self { lists, staged: None }
    }

    pub fn clear(&mut self) {
        self.staged = None;
    }

    fn stage(&mut self, device: &mut Device, pool: &Pool, group: usize, output_dim: usize) -> Result<Staged> {
        if let Some(staged) = self.staged.filter(|staged| (staged.group, staged.output_dim) == (group, output_dim)) {
            return Ok(staged);
        }
        let partial_bytes = pool.layout.kv_heads * TASK_QUERIES * (output_dim + 2) * FLOAT;
        let (tasks, merges) = cut(&pool.plan.runs, group, device.workspace.bytes() / partial_bytes);
        let lists = self.lists.stage(&mut device.queue, [cast_slice(&tasks), cast_slice(&merges)])?;
        Ok(*self.staged.insert(Staged {
            group,
            output_dim,
            tasks: (lists[0], tasks.len()),
            merges: (lists[1], merges.len()),
        }))
    }

    pub fn attend(
        &mut self,
        device: &mut Device,
        pool: &Pool,
        queries: View,
        settings: &baton_kernels::Attention,
        output: View,
    ) -> Result<()> {
        let PageLayout { kv_heads, key_dim, value_dim, .. } = pool.layout;
        let baton_kernels::Attention { group, first_head, .. } = *settings;
        let heads = queries.columns / key_dim;
        require!(heads > 0 && first_head + heads <= kv_heads * group, "{heads} query heads do not fit {settings:?}");
        require!(settings.window != Some(0), "the attention window is empty");
        let output_dim = if value_dim == 0 { (output.columns / heads).min(key_dim) } else { value_dim };
        require!(output_dim > 0 && output_dim % 2 == 0, "an output head cannot be {output_dim} wide");
        let queries = device.buffers.shaped(queries, pool.plan.rows, heads * key_dim)?;
        let output = device.buffers.shaped(output, pool.plan.rows, heads * output_dim)?;

        let Staged { tasks, merges, .. } = self.stage(device, pool, group, output_dim)?;
        let attention = Attention {
            tasks: tasks.0,
            page_tables: pool.plan.page_tables,
            partials: device.workspace.reserve(&mut device.queue, 0)?,
            task_count: tasks.1 as u32,
            heads: heads as u32,
            group: group as u32,
            first_head: first_head as u32,
            output_dim: output_dim as u32,
            causal: 1,
            window: settings.window.and_then(|window| window.try_into().ok()).unwrap_or(NONE),
            scale: settings.scale,
            soft_cap: settings.soft_cap.unwrap_or(0.0),
            padding: 0,
        };
        device.run_tasks(queries, (pool.layer(settings.layer)?, kv_heads), attention, output)?;
        let shape = Shape::looping([merges.1, kv_heads], TASK_QUERIES * output_dim);
        let parameters = parameters![Attention { tasks: merges.0, ..attention }, output];
        device.queue.launch(&device.kernels.merge_segments, shape, parameters)
    }
}

impl Device {
    fn run_tasks(
        &self,
        queries: Rows,
        (layer, kv_heads): (Layer, usize),
        attention: Attention,
        output: Rows,
    ) -> Result<()> {
        let query_bytes = TASK_QUERIES * (layer.key_dim as usize).next_multiple_of(16) * 2;
        let warps = (SHARED_BYTES / query_bytes).min(4);
        if warps == 0 {
            return Err(Error::Unsupported(format!(
                "the CUDA kernels cannot attend over {} dimensions",
                layer.key_dim
            )));
        }
        let output_dim = attention.output_dim as usize;
        let (kernel, slice) =
            if output_dim <= 64 { (&self.kernels.attend_64, 64) } else { (&self.kernels.attend_128, 128) };
        let grid = [(attention.task_count as usize).div_ceil(warps), kv_heads, output_dim.div_ceil(slice)];
        let shape = Shape { grid, threads: warps * WARP, shared_bytes: warps * query_bytes };
        self.queue.launch(kernel, shape, parameters![queries, layer, attention, output])
    }

    pub fn rotate_and_store(
        &self,
        pool: &Pool,
        layer: usize,
        rotary: Option<baton_kernels::Rotary>,
        [queries, keys]: [View; 2],
        values: Option<View>,
    ) -> Result<()> {
        let (PageLayout { kv_heads, key_dim, value_dim, .. }, rows) = (pool.layout, pool.plan.rows);
        require!(values.is_some() == (value_dim > 0), "values must be given exactly if pages hold them");
        let rotary = rotary.map_or(Ok(Rotary::default()), |baton_kernels::Rotary { table, start, interleaved }| {
            require!(table.columns % 2 == 0 && start + table.columns <= key_dim, "{rotary:?} does not fit a head");
            let table = self.buffers.shaped(table, rows, table.columns)?;
            Ok(Rotary { table, start: start as u32, interleaved: interleaved.into() })
        })?;
        let parameters = parameters![
            self.buffers.shaped(queries, rows, queries.columns / key_dim * key_dim)?,
            self.buffers.shaped(keys, rows, kv_heads * key_dim)?,
            self.buffers.optional(values, rows, kv_heads * value_dim)?,
            rotary,
            pool.layer(layer)?,
            pool.plan.places,
        ];
        let shape = Shape::looping([rows, 1], queries.columns.max(keys.columns) / 2);
        self.queue.launch(&self.kernels.rotate_and_store, shape, parameters)?;
        pool.write_back(&self.queue, &self.kernels, layer)
    }

    /// Puts the keys and values in temporary pages, where the paged kernel can read them.
    pub fn attend_all(&mut self, qkv: [View; 3], heads: usize, scale: f32, output: View) -> Result<()> {
        let (View { rows, columns, .. }, dim) = (output, output.columns / heads.max(1));
        require!(dim > 0 && dim % 2 == 0 && heads * dim == columns, "{columns} columns are not {heads} even heads");
        qkv.iter().try_for_each(|&view| self.buffers.shaped(view, rows, columns).map(drop))?;
        let tasks: Vec<_> = whole_tasks(Run { first_row: 0, start: 0, tokens: rows, page_table: 0 }, 1).collect();
        let task_count = tasks.len() as u32;
        // Serves both as the rows' places and as the page table.
        let counting: Vec<u32> = (0..rows as u32).collect();
        let [tasks, counting] = self.arguments.stage(&mut self.queue, [cast_slice(&tasks), cast_slice(&counting)])?;

        let (page_tokens, kv_type) = (PAGE_TOKENS, KvType::Bf16);
        let layout = PageLayout { page_tokens, layers: 1, kv_heads: 1, key_dim: dim, value_dim: dim, kv_type };
        let (at_once, pages) =
            self.workspace.batch(&mut self.queue, heads, layout.pages_for(rows) * layout.page_bytes())?;
        for first in (0..heads).step_by(at_once) {
            let kv_heads = at_once.min(heads - first);
            let part = |view: View| self.buffers.rows(view.columns(first * dim..(first + kv_heads) * dim));
            let layer = Layer::new(pages, &PageLayout { kv_heads, ..layout }, 0);
            let parameters =
                parameters![Rows::default(), part(qkv[1])?, part(qkv[2])?, Rotary::default(), layer, counting];
            self.queue.launch(&self.kernels.rotate_and_store, Shape::looping([rows, 1], kv_heads * dim), parameters)?;
            let attention = Attention {
                tasks,
                page_tables: counting,
                task_count,
                heads: kv_heads as u32,
                group: 1,
                output_dim: dim as u32,
                window: NONE,
                scale,
                ..Attention::default()
            };
            self.run_tasks(part(qkv[0])?, (layer, kv_heads), attention, part(output)?)?;
        }
        Ok(())
    }
}
