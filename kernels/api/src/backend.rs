//! Defines the trait through which a model computes on a device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kv::{BlockTable, KvMemory, PageId, PageLayout};
use baton_protocol::{OutputSpec, RowOutput, StateWork};

use crate::state::check_states;
use crate::tile::PAGE_TOKENS;
use crate::{
    Activation, Attention, Compression, Convolution, ConvolutionInputs, Epilogue, KeyIndex, KeyPooling, KvPlace,
    MatrixId, MatrixPart, MatrixRecurrence, ModelShapes, NgramTables, Norm, Result, Rotary, Routing, StageOpener,
    StagedMatrices, Storage, StreamWork, View, require,
};

/// A packed matrix as a run of bytes. Those of one matrix can be written to any other of the same form, on any back end
/// of the same arithmetic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixImage {
    pub form: String,
    pub bytes: usize,
}

/// A back end keeps the tokens of this many of a step's samples, for [`RowToken::Sampled`].
pub const KEPT_SAMPLES: usize = 1 << 16;

/// The token that a row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowToken {
    Known(u32),
    /// The token of the latest sample with this number, which the host need not have waited for. A step's samples are
    /// numbered from 0, in the order in which they are asked for.
    Sampled(u32),
}

/// An embedding table, or one rank's share of it. The table is a dense matrix, so a tied head is stored once.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub table: MatrixId,
    /// The table's first row is for this id.
    pub first_id: u32,
    pub vocabulary: usize,
    pub scale: f32,
}

impl Lookup {
    pub fn whole(table: MatrixId, vocabulary: usize, scale: f32) -> Self {
        Self { table, first_id: 0, vocabulary, scale }
    }

    pub fn check(&self, tokens: &[RowToken]) -> Result<()> {
        for &token in tokens {
            let (index, limit) = match token {
                RowToken::Known(id) => (id, self.vocabulary),
                RowToken::Sampled(number) => (number, KEPT_SAMPLES),
            };
            require!((index as usize) < limit, "index {index} is outside a table of {limit} rows");
        }
        Ok(())
    }
}

/// Consecutive tokens of one sequence. A step's rows are its sequences' tokens, in order.
#[derive(Clone, Copy, Debug)]
pub struct SequenceRows<'a> {
    /// This affects no result, but lets a back end keep the sequence's tables from step to step.
    pub sequence: (u64, u32),
    /// The position of the first token.
    pub start: usize,
    pub tokens: usize,
    /// The sequence's block table in each attention group. Layer numbers [count through](baton_kv::PageLayout::locate)
    /// the groups.
    pub tables: &'a [BlockTable],
    pub state: &'a StateWork,
    /// The rows of each range, such as an image's, may see each other. Ranges count from the first of these rows, rise,
    /// and do not overlap.
    pub bidirectional: &'a [Range<usize>],
}

impl<'a> SequenceRows<'a> {
    /// Makes rows of a sequence that has no recurrent state.
    pub fn new(start: usize, tokens: usize, tables: &'a [BlockTable]) -> Self {
        static NO_STATE: StateWork = StateWork { from: Vec::new(), saves: Vec::new() };
        Self { sequence: (0, 0), start, tokens, tables, state: &NO_STATE, bidirectional: &[] }
    }

    /// Cuts the rows into runs at the ends of the bidirectional ranges, and says of each whether it is one of those.
    pub fn runs(&self) -> Result<Vec<(Range<usize>, bool)>> {
        let (mut runs, mut done) = (Vec::new(), 0);
        for range in self.bidirectional {
            let fits = done <= range.start && range.start <= range.end && range.end <= self.tokens;
            require!(fits, "{:?} are not rising ranges of {} rows", self.bidirectional, self.tokens);
            runs.extend([(done..range.start, false), (range.clone(), true)]);
            done = range.end;
        }
        runs.push((done..self.tokens, false));
        runs.retain(|(rows, _)| !rows.is_empty());
        Ok(runs)
    }

    /// Returns a group's pages from its table's first through the one with the last token, or an error if the table does
    /// not cover the rows.
    pub fn used_pages(&self, group: usize) -> Result<&'a [PageId]> {
        require!(group < self.tables.len(), "a sequence has no block table for cache group {group}");
        let (table, end) = (&self.tables[group], self.start.saturating_add(self.tokens));
        let pages = table.range().end;
        require!(end.div_ceil(PAGE_TOKENS) <= pages, "{end} tokens do not fit in {pages} pages");
        require!(table.first <= self.start / PAGE_TOKENS, "position {} is before its block table", self.start);
        Ok(&table.pages[..end.div_ceil(PAGE_TOKENS) - table.first])
    }
}

/// The work that a step does on pages, in the order of these fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct PageWork<'a> {
    /// Each pair copies its first page to its second.
    pub copies: &'a [(PageId, PageId)],
    pub sequences: &'a [SequenceRows<'a>],
}

impl PageWork<'_> {
    /// Checks that the sequences' states cannot collide, and returns how many pages the shortest has.
    pub fn state_pages(&self) -> Result<usize> {
        check_states(self.sequences.iter().map(|sequence| (sequence.start, sequence.tokens, sequence.state)))
    }
}

pub type Broadcast<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// A device with its weights, activations and KV pages.
///
/// Operations take effect in the order of their calls, but perhaps later. A step is [`begin`](Self::begin), any
/// operations, then [`submit`](Self::submit); operations that use no pages also work outside one.
///
/// An output value depends only on its own row's inputs: never on the other rows, on the other outputs that its matrix
/// holds, or on the number of threads. An output must not overlap an input unless the operation says so. Operands
/// that do not fit give an error.
pub trait Backend: Send {
    /// Names the device, for example `cpu/avx512-bf16`.
    fn device(&self) -> String;

    /// Names the arithmetic. Two back ends give the same name only if they give the same bits for the same calls.
    fn arithmetic(&self) -> String;

    /// Returns how many steps may be submitted and not yet completed.
    fn depth(&self) -> usize;

    /// Returns a counter that the back end raises during long operations, so that they are not taken for a hang.
    fn progress(&self) -> Arc<AtomicU64> {
        Arc::default()
    }

    /// Returns the free bytes on the device, or `None` if it computes in host memory.
    fn free_memory(&self) -> Result<Option<usize>>;

    /// Stacks the parts' outputs into one matrix. Parts have equal inputs, and may differ in format.
    fn load_matrix(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId>;

    /// Tells whether [`load_matrix`](Self::load_matrix) reads its parts. It does not while it only finds what another
    /// engine has packed.
    fn reads_matrices(&self) -> bool {
        true
    }

    /// Ends the loading of the model's own matrices, and returns their fingerprint. An engine that shares another's
    /// matrices takes the fingerprint from it, and so need not read the checkpoint.
    fn finish_weights(&mut self, fingerprint: &dyn Fn() -> String) -> Result<String>;

    /// Returns the way to pack successors of the model's own matrices. Call it once those are finished.
    fn stage_opener(&self) -> StageOpener;

    /// Gives the ids of the model's own matrices to their successors. It needs no further memory on the device.
    ///
    /// This and the next two are called with no step in flight, and raise `progress` as they go.
    fn replace_matrices(&mut self, staged: StagedMatrices, progress: &AtomicU64) -> Result<()>;

    /// Moves the model's own matrices out of the device's memory, unless they are out already. After an error they are
    /// still there.
    fn release_matrices(&mut self, progress: &AtomicU64) -> Result<()>;

    /// Brings released matrices back. After an error they are still released.
    fn resume_matrices(&mut self, progress: &AtomicU64) -> Result<()>;

    /// Waits for queued work, and forgets whatever depends on where matrices and pages lie. Call it before either is
    /// released, on every rank of a group.
    fn forget_addresses(&mut self) -> Result<()> {
        Ok(())
    }

    fn free_matrix(&mut self, matrix: MatrixId);

    /// Allocates a matrix of another's form, whose values mean nothing until its whole image has been written. Call it
    /// once the model's own matrices are finished.
    fn blank_like(&mut self, matrix: MatrixId) -> Result<MatrixId>;

    fn matrix_image(&self, matrix: MatrixId) -> Result<MatrixImage>;

    /// Copies a piece of a matrix's image to the host.
    fn read_image(&mut self, matrix: MatrixId, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Overwrites a piece of the image of a matrix that is not one of the model's own.
    fn write_image(&mut self, matrix: MatrixId, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Allocates a zeroed buffer that lives as long as the back end.
    fn allocate(&mut self, rows: usize, columns: usize) -> Result<View>;

    /// Allocates a one-row buffer that holds `values`, such as a norm's weight or a bias.
    fn constant(&mut self, values: &[f32]) -> Result<View> {
        let view = self.allocate(1, values.len())?;
        self.write(values, view)?;
        Ok(view)
    }

    /// Checks the kernels on the model's shapes, and chooses among them. Call it once, after the model's matrices are
    /// loaded. The [`arithmetic`](Self::arithmetic) is final only afterwards.
    fn prepare(&mut self, _shapes: &ModelShapes) -> Result<()> {
        Ok(())
    }

    /// Allocates the back end's pages, in place of any that it had. Transfers and storage reach them through the result.
    fn attach(&mut self, layout: PageLayout, pages: usize) -> Result<Arc<KvMemory>>;

    /// Returns a page outside the pool, if the back end can replay steps. Rows that only fill a step up may all use it.
    fn null_page(&self) -> Option<PageId> {
        None
    }

    /// Says whether the steps from now on are likely to make the same calls as earlier ones, apart from the values in
    /// their lists. A GPU then looks for a graph to replay. This affects only speed.
    fn expect_repeats(&mut self, _repeats: bool) {}

    /// Makes the step's copies, and finds its rows' places in their pages.
    ///
    /// Until the step completes, nothing else may write the pages that it reads, or use those that it writes. The CPU
    /// enforces that with guards. A GPU takes none, and relies on the step's leases.
    fn begin(&mut self, work: PageWork) -> Result<()>;

    fn submit(&mut self) -> Result<()>;

    /// Waits for the oldest submitted step, and returns its outputs in the order they were asked for. The pages that it
    /// wrote may now be read.
    fn complete(&mut self) -> Result<Vec<RowOutput>>;

    /// Copies host values, row after row, into a view.
    fn write(&mut self, values: &[f32], output: View) -> Result<()>;

    /// Waits for all earlier operations, and copies a view to the host, row after row.
    fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()>;

    /// Computes `output = input * scale`. The two may be the same view.
    fn copy(&mut self, input: View, scale: f32, output: View) -> Result<()>;

    /// Computes `output += input * scale`.
    fn add(&mut self, input: View, scale: f32, output: View) -> Result<()>;

    /// Computes `output *= input`, where `input` has one column.
    fn scale_rows(&mut self, input: View, output: View) -> Result<()>;

    /// Computes `output[i] = input[rows[i]]`.
    fn gather(&mut self, input: View, rows: &[u32], output: View) -> Result<()>;

    /// Looks up and scales each row's token. One that the table lacks gives -0.0, which changes no bit of a sum.
    fn embed(&mut self, lookup: &Lookup, tokens: &[RowToken], output: View) -> Result<()>;

    /// Normalizes each row. The input may be the same view as the output.
    fn norm(&mut self, input: View, norm: &Norm, output: View) -> Result<()>;

    /// Adds `delta`, normalized, to `residual`, then normalizes that into `next`'s view. It may overwrite `delta`.
    fn add_normalized(&mut self, delta: View, norm: &Norm, residual: View, next: Option<(&Norm, View)>) -> Result<()> {
        self.norm(delta, norm, delta)?;
        self.add(delta, 1.0, residual)?;
        next.map_or(Ok(()), |(norm, normed)| self.norm(residual, norm, normed))
    }

    /// Does one piece of the work on several residual streams.
    fn mix_streams(&mut self, work: &StreamWork) -> Result<()>;

    /// Multiplies `input` by the matrix's transpose.
    fn matmul(&mut self, input: View, matrix: MatrixId, epilogue: Epilogue, output: View) -> Result<()>;

    /// Multiplies each head by a matrix of its own. Both views are cut into equal heads, of which the matrices take and
    /// fill the leading columns. `shape` is each matrix's outputs and inputs.
    fn head_matmul(&mut self, input: View, heads: &[MatrixId], shape: [usize; 2], output: View) -> Result<()> {
        let ([outputs, inputs], count) = (shape, heads.len());
        heads.iter().enumerate().try_for_each(|(head, &matrix)| {
            self.matmul(input.head(head, count, inputs), matrix, Epilogue::STORE, output.head(head, count, outputs))
        })
    }

    /// Computes `output = activation(input)`, times `up` if given. The input may be the same view as the output.
    fn activate(&mut self, input: View, activation: Activation, up: Option<View>, output: View) -> Result<()>;

    /// Multiplies by a matrix whose gate outputs are stacked on as many up outputs, and then
    /// [activates](Self::activate) them. A back end that fuses the two gives the same bits, and may leave `projected`
    /// untouched.
    fn gated_matmul(
        &mut self,
        input: View,
        matrix: MatrixId,
        activation: Activation,
        projected: View,
        output: View,
    ) -> Result<()> {
        gate_in_two_steps(self, input, matrix, activation, projected, output)
    }

    /// Rotates each head in place. It uses no pages, and the table has a row for each row of `heads`.
    fn rotate(&mut self, heads: View, head_dim: usize, rotary: Rotary) -> Result<()>;

    /// Rotates queries in place, and stores rotated keys, and values, at the step's positions. It may overwrite `keys`.
    /// Every view has the step's rows; query and key heads are as wide as the place's keys. MLA has no values.
    fn rotate_and_store(
        &mut self,
        place: KvPlace,
        rotary: Option<Rotary>,
        queries: View,
        keys: View,
        values: Option<View>,
    ) -> Result<()>;

    /// Normalizes each query head and each key head, and then does [`rotate_and_store`](Self::rotate_and_store).
    fn norm_and_store(&mut self, place: KvPlace, norms: &[Norm; 2], rotary: Rotary, qkv: [View; 3]) -> Result<()> {
        let [queries, keys, values] = qkv;
        self.norm(queries, &norms[0], queries)?;
        self.norm(keys, &norms[1], keys)?;
        self.rotate_and_store(place, Some(rotary), queries, keys, Some(values))
    }

    /// Stores the rows' tails, which are their values and then their gates. A row of `output` becomes the entry that
    /// ends with that row, or zero if none does.
    fn compress(&mut self, tails: View, compression: &Compression, output: View) -> Result<()>;

    /// Stores the rows of `keys` with which an entry of `ratio` tokens ends.
    fn store_entries(&mut self, keys: View, place: KvPlace, ratio: usize) -> Result<()>;

    /// Replaces the `keys` of each of the step's rows that ends a block with the pool of that block's stored keys, which
    /// must include the row's own. The other rows keep theirs.
    fn pool_keys(&mut self, pooling: &KeyPooling, keys: View) -> Result<()>;

    /// Chooses the keys that each of the step's rows attends to. The rows' own index keys must have been stored.
    fn choose_keys(&mut self, queries: View, index: &KeyIndex) -> Result<()>;

    /// Attends the step's rows to their pages. An output head is `value_dim` wide; with MLA it is `output.columns /
    /// heads` wide, and the values are that many leading dimensions of the keys.
    fn attend(&mut self, queries: View, attention: &Attention, output: View) -> Result<()>;

    /// Attends every query to every key without pages, as a vision encoder does for one image. All views are equally
    /// wide. The queries and the output may have fewer rows than the keys and the values.
    fn attend_all(&mut self, qkv: [View; 3], heads: usize, scale: f32, output: View) -> Result<()>;

    /// Convolves each sequence's rows, and does its [`StateWork`]. Every view has the step's rows, and the KV heads have
    /// equal shares of the channels.
    fn convolve(&mut self, inputs: ConvolutionInputs, convolution: &Convolution, output: View) -> Result<()>;

    /// Takes each sequence's matrices through its rows, and does its [`StateWork`]. `inputs` has the
    /// [inputs](crate::RecurrentHeads::inputs) of one KV head after another. `controls` has every head's steps, and under
    /// the delta rules then every head's strength.
    fn recur(&mut self, inputs: View, controls: View, recurrence: &MatrixRecurrence, output: View) -> Result<()>;

    /// Looks up the n-grams that end at each of the step's rows, head after head, and does each sequence's [`StateWork`].
    fn embed_ngrams(&mut self, tables: &NgramTables, tokens: &[RowToken], output: View) -> Result<()>;

    /// Chooses experts for each row of router logits. The choice stays on the device until the next call. Row `r`'s
    /// choices, best first, are slots `r * top_k..(r + 1) * top_k`.
    fn route(&mut self, logits: View, routing: &Routing) -> Result<()>;

    /// Writes the numbers of each routed row's experts, best first. `output` is float32, and has `top_k` columns.
    fn list_experts(&mut self, output: View) -> Result<()>;

    /// Gives the products of experts other slots until the next choice, one for each entry of `chosen`. Listing and
    /// mixing keep to the routed slots.
    fn assign_experts(&mut self, chosen: &[u32], experts: usize) -> Result<()>;

    /// Multiplies each slot by its expert, with slots grouped by expert. `output` has a row for each slot; `input`
    /// has one for each slot, or one for each routed row. `bias` has a row for each expert.
    fn expert_matmul(&mut self, input: View, experts: &[MatrixId], bias: Option<View>, output: View) -> Result<()>;

    /// Does for each slot's expert what [`gated_matmul`](Self::gated_matmul) does for one matrix.
    fn gated_expert_matmul(
        &mut self,
        input: View,
        experts: &[MatrixId],
        activation: Activation,
        projected: View,
        output: View,
    ) -> Result<()> {
        self.expert_matmul(input, experts, None, projected)?;
        gate_halves(self, projected, activation, output)
    }

    /// Sets each routed row of `output` to the weighted sum of its slots in `input`, taken in slot order.
    fn mix_experts(&mut self, input: View, output: View) -> Result<()>;

    /// Samples and scores rows, for [`complete`](Self::complete) to return. Each spec comes with its row in the two
    /// views, which replaces [`OutputSpec::row`]. `logits` may be `None` if no spec [needs
    /// them](OutputSpec::needs_logits). Both views may be reused at once.
    fn compute_outputs(&mut self, logits: Option<View>, hidden: View, specs: &[(usize, &OutputSpec)]) -> Result<()>;

    /// Identifies the GPU, so that ranks can tell that they share one and cannot be linked.
    fn gpu_identity(&self) -> Option<String> {
        None
    }

    /// Links the devices of a tensor-parallel group, and tells whether it did. If not, the ranks gather through the
    /// host. `broadcast` replaces its argument with rank 0's.
    fn join(&mut self, _rank: usize, _ranks: usize, _broadcast: Broadcast) -> Result<bool> {
        Ok(false)
    }

    /// Gathers among linked devices. Rank `r` comes with columns `parts[r]` of the view, and every rank leaves with all
    /// parts.
    fn all_gather(&mut self, _view: View, _parts: &[Range<usize>]) -> Result<()> {
        Err(crate::Error::Unsupported(format!("{} is linked to no other device", self.device())))
    }

    /// Trades among linked devices. Each other rank `r` gets `sent[r]`, and fills `received[r]`. The views have no gaps
    /// between their rows, and may be empty.
    fn all_to_all(&mut self, _sent: &[View], _received: &[View]) -> Result<()> {
        Err(crate::Error::Unsupported(format!("{} is linked to no other device", self.device())))
    }
}

/// Does [`Backend::gated_matmul`] unfused, for back ends that can fuse only some matrices.
pub fn gate_in_two_steps(
    backend: &mut (impl Backend + ?Sized),
    input: View,
    matrix: MatrixId,
    activation: Activation,
    projected: View,
    output: View,
) -> Result<()> {
    backend.matmul(input, matrix, Epilogue::STORE, projected)?;
    gate_halves(backend, projected, activation, output)
}

/// Activates the first half of the columns, and multiplies it by the second.
pub fn gate_halves(
    backend: &mut (impl Backend + ?Sized),
    projected: View,
    activation: Activation,
    output: View,
) -> Result<()> {
    let [gate, up] =
        [0..projected.columns / 2, projected.columns / 2..projected.columns].map(|half| projected.columns(half));
    backend.activate(gate, activation, Some(up), output)
}
