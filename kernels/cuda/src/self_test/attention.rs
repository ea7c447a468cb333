//! Tests the attention kernels for one shape of head, on a whole chunk and on the same tokens one by one.

use std::sync::Arc;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{HeadShape, Result};
use baton_kv::{KvType, PageLayout};

use super::tester::{ACTIVATIONS, BitPattern, Tester};
use crate::buffers::{FLOAT, GpuRows};
use crate::driver::DeviceAllocation;
use crate::findings::VariantVerdict;
use crate::ops::attention::{AttentionLaunch, GpuAttention, attend_once, most_partials};
use crate::pool::{GpuLayer, GpuRun};
use crate::variants::{AttentionKernel, AttentionPhase};

/// These tokens are also tried as decode steps. They cross from one segment to the next.
const SINGLE_TOKENS: usize = 8;
/// The kernels are tried plain, with a window and a growing cap, and in both directions.
const SETTINGS: [fn(&mut GpuAttention); 3] =
    [|_| {}, |it| (it.window, it.soft_cap, it.growth) = (101, 3.0, 0.25), |it| it.causal = 0];
const FP8_CODES: BitPattern = BitPattern(u32::MAX, 0);
/// With these scales the widest code stands for about 2, 4, 8 or 16.
const FP8_SCALES: BitPattern = BitPattern(0x0303_0303, 0x7070_7070);

struct AttentionCase {
    shape: HeadShape,
    layout: PageLayout,
    chunk: GpuRun,
    pages: DeviceAllocation,
    block_table: DeviceAllocation,
    queries: DeviceAllocation,
    /// This holds the defining kernel's output for each setting, and then a variant's.
    outputs: DeviceAllocation,
}

impl AttentionCase {
    fn new(tester: &mut Tester, shape: HeadShape) -> Result<Self> {
        // A larger GPU gets more work, so that its blocks run side by side.
        let size = 1 + tester.device().hardware.multiprocessors / 16;
        let tokens = (150 * size).div_ceil(shape.group).max(SINGLE_TOKENS + 1);
        let chunk = GpuRun { first_row: 0, start: 256 * size - SINGLE_TOKENS / 2, tokens, block_table: 0 };
        let HeadShape { key_dim, value_dim, output_dim, group, kv_type } = shape;
        let (page_tokens, kv_heads) = (PAGE_TOKENS, 1 + size);
        let layout = PageLayout { page_tokens, layers: 1, kv_heads, key_dim, value_dim, kv_type };
        let table: Vec<u32> = (0..layout.pages_for(chunk.start + tokens) as u32).rev().collect();
        let case = Self {
            shape,
            layout,
            chunk,
            pages: tester.allocate(table.len() * layout.page_bytes())?,
            block_table: tester.allocate(size_of_val(&table[..]))?,
            queries: tester.allocate(tokens * kv_heads * group * key_dim * 2)?,
            outputs: tester.allocate((SETTINGS.len() + 1) * tokens * kv_heads * group * output_dim * FLOAT)?,
        };
        tester.device().queue.upload(&table, case.block_table.address())?;
        let elements = if kv_type == KvType::Fp8 { FP8_CODES } else { ACTIVATIONS };
        tester.fill_random(case.pages.address(), case.pages.bytes(), 4, elements)?;
        if kv_type == KvType::Fp8 {
            let (cells, tiles) = (table.len() * kv_heads, layout.tiles_bytes());
            tester.fill_runs(
                case.pages.address() + tiles,
                cells,
                [layout.head_bytes() - tiles, tiles],
                6,
                FP8_SCALES,
            )?;
        }
        tester.fill_random(case.queries.address(), case.queries.bytes(), 5, ACTIVATIONS)?;
        let defining = tester.variants.defining_attention.clone();
        (0..SETTINGS.len()).try_for_each(|setting| case.attend(tester, &defining, &[chunk], setting, setting))?;
        Ok(case)
    }

    fn output(&self, index: usize) -> GpuRows {
        let columns = self.layout.kv_heads * self.shape.group * self.shape.output_dim;
        GpuRows::dense(self.outputs.address(), columns, false).skip(index * self.chunk.tokens)
    }

    fn attend(
        &self,
        tester: &mut Tester,
        kernel: &Arc<AttentionKernel>,
        runs: &[GpuRun],
        setting: usize,
        output: usize,
    ) -> Result<()> {
        let (shape, layout, output) = (self.shape, self.layout, self.output(output));
        let queries = GpuRows::dense(self.queries.address(), layout.kv_heads * shape.group * shape.key_dim, true);
        let pages = (GpuLayer::new(self.pages.address(), &layout, 0), layout.kv_heads);
        let mut attention = GpuAttention::new([queries, output], shape, pages, self.block_table.address());
        attention.scale = 2.0 / (shape.key_dim as f32).sqrt();
        SETTINGS[setting](&mut attention);
        // Only a run that is cut into pieces has its keys split too, so both ways are tried.
        let most_partials = if runs.len() > 1 { most_partials(tester.device(), kernel, layout.kv_heads) } else { 0 };
        let mut launch = AttentionLaunch::new(kernel.clone());
        runs.iter().for_each(|&run| launch.add(run, shape.group, most_partials));
        tester.spoil(output, self.chunk.tokens)?;
        attend_once(tester.device(), launch, attention)
    }

    fn passes(&self, tester: &mut Tester, kernel: &Arc<AttentionKernel>) -> Result<bool> {
        let GpuRun { start, tokens, .. } = self.chunk;
        let piece = |first_row| {
            let tokens = if first_row < SINGLE_TOKENS { 1 } else { tokens - first_row };
            GpuRun { first_row, start: start + first_row, tokens, block_table: 0 }
        };
        let (whole, pieces): (_, Vec<_>) = ([self.chunk], (0..=SINGLE_TOKENS).map(piece).collect());
        for (runs, setting) in [(&whole[..], 0), (&whole, 2), (&pieces, 0), (&pieces, 1)] {
            self.attend(tester, kernel, runs, setting, SETTINGS.len())?;
            tester.compare(self.output(SETTINGS.len()), self.output(setting), tokens, 0.0)?;
        }
        tester.all_matched()
    }
}

/// Goes through each phase's variants, best first, until one passes.
pub(super) fn test(tester: &mut Tester, shape: HeadShape) -> Result<()> {
    let case = AttentionCase::new(tester, shape)?;
    for phase in [AttentionPhase::Decode, AttentionPhase::Prefill] {
        for kernel in tester.variants.attention_for(shape, phase).cloned().collect::<Vec<_>>() {
            let (name, rows) = (kernel.function.name, case.chunk.tokens);
            let passes = tester.trying(name, rows, |tester| case.passes(tester, &kernel))?;
            tester.found(name, rows, if passes { VariantVerdict::Equal } else { VariantVerdict::Differs });
            if passes {
                break;
            }
        }
    }
    tester.device().queue.drain()
}
