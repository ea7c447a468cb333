//! Implements [`Backend`] for the CPU. Each operation checks its operands, and then runs its kernel at once.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{
    Activation, Attention, Backend, Compression, Convolution, ConvolutionInputs, Epilogue, Error, KeyIndex, KeyPooling,
    KvHeads, KvPlace, Lookup, MatrixId, MatrixImage, MatrixPart, MatrixRecurrence, NgramTables, Norm, PageWork, Result,
    Rotary, Routing, RowToken, SequenceRows, StageOpener, StagedMatrices, Storage, StreamWork, View, gate_halves,
    gate_in_two_steps, require,
};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use baton_protocol::{OutputSpec, Pick, RowOutput};

use crate::attention::{KeyChooser, PagedAttention, pool_keys};
use crate::buffers::{CpuBuffers, CpuRows};
use crate::compression::{CpuCompression, store_entries};
use crate::convolution::CpuConvolution;
use crate::cores::{CoreShare, CoreUse};
use crate::isa::{DetectedIsa, Isa};
use crate::matmul::{CpuProduct, PackedMatrix, ProductEnd, image, matmul, matmul_each};
use crate::memory::{CpuScratch, with_scratch};
use crate::moe::ExpertRoutes;
use crate::pages::StepPages;
use crate::parked::ParkedModel;
use crate::recurrence::CpuRecurrence;
use crate::simd::{LANES, Simd, vectorized};
use crate::stage::{self, PackedModel};
use crate::thread_pool::ThreadPool;
use crate::weight_memory::WeightMemory;
use crate::{SharedFile, ngrams, pointwise, sampler, streams};

/// Raise this with any change that alters a result's bits: it keeps pages of different builds apart.
const KERNEL_VERSION: u32 = 2;

/// Fewer floats than this are not worth handing to another thread.
const TASK_FLOATS: usize = 8192;

pub struct CpuBackend {
    isa: DetectedIsa,
    pool: ThreadPool,
    buffers: CpuBuffers,
    weights: WeightMemory,
    matrices: Vec<Option<PackedMatrix>>,
    /// This many leading matrices are the model's own, and adapters' follow. They are `None` while they are parked.
    model_matrices: usize,
    fingerprint: String,
    parked: Option<ParkedModel>,
    pages: Option<StepPages>,
    routes: ExpertRoutes,
    /// If these are set, the products of experts use them in place of the routes.
    assigned: Option<ExpertRoutes>,
    scratch: CpuScratch,
    outputs: Vec<RowOutput>,
    submitted: Option<Vec<RowOutput>>,
    /// The latest token of each sample number. The current step has replaced the first `samples` of them.
    sampled: Vec<u32>,
    samples: usize,
}

impl CpuBackend {
    /// `threads` includes the calling thread. Without `isa`, the fastest instruction set that the machine has is used.
    pub fn new(threads: usize, isa: Option<Isa>) -> Result<Self> {
        require!(threads > 0, "the CPU back end needs at least one thread");
        Ok(Self {
            isa: DetectedIsa::new(isa.unwrap_or_else(Isa::best))?,
            pool: ThreadPool::new(threads)?,
            buffers: CpuBuffers::default(),
            weights: WeightMemory::default(),
            matrices: Vec::new(),
            model_matrices: 0,
            fingerprint: String::new(),
            parked: None,
            pages: None,
            routes: ExpertRoutes::default(),
            assigned: None,
            scratch: CpuScratch::default(),
            outputs: Vec::new(),
            submitted: None,
            sampled: Vec::new(),
            samples: 0,
        })
    }

    /// Replaces the fixed number of threads with as many as the other engines on this machine leave cores for.
    pub fn share_cores(&mut self, core_share: CoreShare) -> Result<()> {
        self.pool = ThreadPool::with_core_share(core_share)?;
        Ok(())
    }

    /// Keeps the matrices that are loaded before [`finish_weights`](Backend::finish_weights) in `file`, where another
    /// engine may have packed them already. All who open it must load the same ones, in the same order.
    pub fn share_weights(&mut self, file: SharedFile) {
        self.weights = WeightMemory::shared(file);
    }

    fn keep(&mut self, matrix: PackedMatrix) -> MatrixId {
        let free = (self.model_matrices..self.matrices.len()).find(|&index| self.matrices[index].is_none());
        let index = free.unwrap_or_else(|| {
            self.matrices.push(None);
            self.matrices.len() - 1
        });
        self.matrices[index] = Some(matrix);
        MatrixId(index as u32)
    }

    fn install(&mut self, model: PackedModel) {
        self.matrices.iter_mut().zip(model.matrices).for_each(|(slot, matrix)| *slot = Some(matrix));
        (self.weights, self.fingerprint, self.parked) = (model.memory, model.fingerprint, None);
        self.pool.end_step();
    }

    /// Multiplies each slot by its expert's matrix, which has this many `outputs`. `finish` is given an expert's number.
    fn multiply_experts(
        &mut self,
        input: View,
        experts: &[MatrixId],
        outputs: usize,
        finish: impl Fn(usize) -> ProductEnd,
        output: View,
    ) -> Result<()> {
        let routes = self.assigned.as_ref().unwrap_or(&self.routes);
        let slots = routes.slots.len();
        require!(experts.len() == routes.experts, "{} matrices for {} experts", experts.len(), routes.experts);
        require!(output.rows == slots, "{output:?} for {slots} slots");
        for &expert in experts {
            let matrix = find(&self.matrices, expert)?;
            require!(matrix.outputs == outputs, "{} outputs for {output:?}", matrix.outputs);
            require!(matrix.inputs == input.columns, "{} inputs for {input:?}", matrix.inputs);
        }
        let (rows, slots_per_input) = if input.rows == slots { (slots, 1) } else { (routes.rows(), routes.top_k) };
        let (input, output) =
            (self.buffers.input(input, [rows, input.columns], output)?, self.buffers.resolve(output)?);
        let (chosen, mut products) = (routes.products(slots_per_input), Vec::new());
        for (expert, chosen) in routes.by_expert(&chosen) {
            let product = CpuProduct { input, output, chosen: Some(chosen), finish: finish(expert) };
            products.push((product, find(&self.matrices, experts[expert])?));
        }
        matmul_each(products, self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    /// Calls `task` on each row of the output, in parallel. Rows first take the values of `initial`, if given.
    fn each_row(
        &self,
        initial: Option<CpuRows>,
        output: View,
        task: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) -> Result<()> {
        let output = self.buffers.resolve(output)?;
        self.pool.run_ranges(output.count, TASK_FLOATS / output.columns.max(1), &|rows| {
            for row in rows {
                // SAFETY: each row is in one range, and no input overlaps the output.
                let values = unsafe { output.get_mut(row) };
                if let Some(initial) = &initial {
                    values.copy_from_slice(initial.get(row));
                }
                task(row, values);
            }
        });
        Ok(())
    }
}

fn find(matrices: &[Option<PackedMatrix>], id: MatrixId) -> Result<&PackedMatrix> {
    matrices.get(id.0 as usize).and_then(Option::as_ref).ok_or_else(|| Error::Invalid(format!("no matrix {}", id.0)))
}

fn token_id(token: RowToken, sampled: &[u32]) -> u32 {
    match token {
        RowToken::Known(id) => id,
        RowToken::Sampled(number) => sampled.get(number as usize).copied().unwrap_or(0),
    }
}

fn attached(pages: &Option<StepPages>) -> Result<&StepPages> {
    pages.as_ref().ok_or_else(|| Error::Invalid("no pages are attached".into()))
}

fn pages_with(pages: &Option<StepPages>, place: KvPlace) -> Result<(&StepPages, KvHeads)> {
    let pages = pages.as_ref().ok_or_else(|| Error::Invalid(format!("no pages for layer {}", place.layer)))?;
    Ok((pages, pages.heads(place)?))
}

fn check_indices(indices: &[u32], limit: usize, expected: usize) -> Result<()> {
    require!(indices.len() == expected, "{} indices for {expected} rows", indices.len());
    let outside = indices.iter().find(|&&index| index as usize >= limit);
    outside.map_or(Ok(()), |index| Err(Error::Invalid(format!("index {index} is outside a table of {limit} rows"))))
}

impl Backend for CpuBackend {
    fn device(&self) -> String {
        format!("cpu/{}", self.isa.isa())
    }

    fn progress(&self) -> Arc<AtomicU64> {
        self.pool.progress().clone()
    }

    fn arithmetic(&self) -> String {
        format!("{}/{}/v{KERNEL_VERSION}", self.device(), std::env::consts::ARCH)
    }

    fn depth(&self) -> usize {
        1
    }

    fn free_memory(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn load_matrix(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<MatrixId> {
        let matrix = PackedMatrix::pack(parts, storage, self.isa, &self.pool, &mut self.weights)?;
        Ok(self.keep(matrix))
    }

    fn reads_matrices(&self) -> bool {
        !self.weights.is_packed()
    }

    fn finish_weights(&mut self, fingerprint: &dyn Fn() -> String) -> Result<String> {
        self.pool.end_step();
        (self.model_matrices, self.fingerprint) = (self.matrices.len(), self.weights.finish(fingerprint)?);
        Ok(self.fingerprint.clone())
    }

    fn stage_opener(&self) -> StageOpener {
        stage::opener(self.isa, self.pool.most_threads())
    }

    /// Successors of parked matrices stay in memory: writing them out could fail, and a trainer resumes next.
    fn replace_matrices(&mut self, staged: StagedMatrices, _progress: &AtomicU64) -> Result<()> {
        let model = staged.downcast::<PackedModel>().ok().filter(|model| model.matrices.len() == self.model_matrices);
        self.install(*model.ok_or_else(|| Error::Invalid("the matrices were staged for another model".into()))?);
        Ok(())
    }

    fn release_matrices(&mut self, progress: &AtomicU64) -> Result<()> {
        if self.parked.is_none() {
            let own = &mut self.matrices[..self.model_matrices];
            self.parked = Some(ParkedModel::write(own.iter().flatten(), &self.weights, &self.fingerprint, progress)?);
            own.fill_with(|| None);
            self.weights = WeightMemory::default();
        }
        Ok(())
    }

    fn resume_matrices(&mut self, progress: &AtomicU64) -> Result<()> {
        let Some(parked) = &self.parked else { return Ok(()) };
        let model = parked.read(&self.pool, progress).inspect_err(|_| self.pool.end_step())?;
        self.install(model);
        Ok(())
    }

    fn free_matrix(&mut self, matrix: MatrixId) {
        if let Some(slot) = self.matrices.get_mut(matrix.0 as usize) {
            *slot = None;
        }
    }

    fn blank_like(&mut self, matrix: MatrixId) -> Result<MatrixId> {
        let blank = image::blank_like(find(&self.matrices, matrix)?, &mut self.weights, &self.pool)?;
        Ok(self.keep(blank))
    }

    fn matrix_image(&self, matrix: MatrixId) -> Result<MatrixImage> {
        find(&self.matrices, matrix).map(image::describe)
    }

    fn read_image(&mut self, matrix: MatrixId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        image::read(find(&self.matrices, matrix)?, offset, bytes)
    }

    fn write_image(&mut self, MatrixId(id): MatrixId, offset: usize, bytes: &[u8]) -> Result<()> {
        match self.matrices.get_mut(id as usize) {
            Some(Some(matrix)) if id as usize >= self.model_matrices => image::write(matrix, offset, bytes),
            _ => Err(Error::Invalid(format!("matrix {id} cannot be overwritten"))),
        }
    }

    fn allocate(&mut self, rows: usize, columns: usize) -> Result<View> {
        self.buffers.allocate(rows, columns)
    }

    fn attach(&mut self, layout: PageLayout, pages: usize) -> Result<Arc<KvMemory>> {
        let refused = |error| Error::OutOfMemory(format!("cannot reserve memory for {pages} KV pages: {error}"));
        let memory = Arc::new(KvMemory::host(layout, pages).map_err(refused)?);
        self.pages = Some(StepPages::new(memory.clone())?);
        Ok(memory)
    }

    fn begin(&mut self, work: PageWork) -> Result<()> {
        self.outputs.clear();
        self.samples = 0;
        // A sequence that goes on by one token, and perhaps some draft tokens, has a client waiting for it.
        let has_streams = work.sequences.iter().any(|it| it.start > 0 && it.tokens <= 1 + PAGE_TOKENS);
        self.pool.begin_step(if has_streams { CoreUse::Streams } else { CoreUse::Prompts });
        match &mut self.pages {
            Some(pages) => pages.begin(work),
            None if work.sequences.is_empty() && work.copies.is_empty() => Ok(()),
            None => Err(Error::Invalid("no pages are attached".into())),
        }
    }

    fn submit(&mut self) -> Result<()> {
        require!(self.submitted.is_none(), "the previous step was not completed");
        (self.submitted, self.samples) = (Some(std::mem::take(&mut self.outputs)), 0);
        if let Some(pages) = &mut self.pages {
            pages.end();
        }
        self.pool.end_step();
        Ok(())
    }

    fn complete(&mut self) -> Result<Vec<RowOutput>> {
        self.submitted.take().ok_or_else(|| Error::Invalid("no step was submitted".into()))
    }

    fn write(&mut self, values: &[f32], output: View) -> Result<()> {
        require!(values.len() == output.len(), "{} values for {output:?}", values.len());
        self.each_row(None, output, &|row, output| {
            output.copy_from_slice(&values[row * output.len()..][..output.len()])
        })
    }

    fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()> {
        require!(values.len() == input.len(), "{} values for {input:?}", values.len());
        let input = self.buffers.resolve(input)?;
        values
            .chunks_mut(input.columns.max(1))
            .enumerate()
            .for_each(|(row, values)| values.copy_from_slice(input.get(row)));
        Ok(())
    }

    fn copy(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        self.each_row(self.buffers.input_unless_output(input, output)?, output, &|_, row| pointwise::scale(row, scale))
    }

    fn add(&mut self, input: View, scale: f32, output: View) -> Result<()> {
        let (isa, input) = (self.isa, self.buffers.input(input, [output.rows, output.columns], output)?);
        self.each_row(
            None,
            output,
            &|row, output| vectorized!(isa, V => pointwise::add::<V>(input.get(row), scale, output)),
        )
    }

    fn scale_rows(&mut self, input: View, output: View) -> Result<()> {
        let factors = self.buffers.input(input, [output.rows, 1], output)?;
        self.each_row(None, output, &|row, output| pointwise::scale(output, factors.get(row)[0]))
    }

    fn gather(&mut self, input: View, rows: &[u32], output: View) -> Result<()> {
        check_indices(rows, input.rows, output.rows)?;
        let input = self.buffers.input(input, [input.rows, output.columns], output)?;
        self.each_row(None, output, &|row, output| output.copy_from_slice(input.get(rows[row] as usize)))
    }

    fn embed(&mut self, lookup: &Lookup, tokens: &[RowToken], output: View) -> Result<()> {
        let (table, sampled) = (find(&self.matrices, lookup.table)?, &self.sampled);
        require!(table.is_dense(), "an embedding table cannot come from a quantized checkpoint");
        require!(table.inputs == output.columns, "embeddings of {} values for {output:?}", table.inputs);
        require!(tokens.len() == output.rows, "{} tokens for {output:?}", tokens.len());
        lookup.check(tokens)?;
        self.each_row(None, output, &|row, output| match token_id(tokens[row], sampled).wrapping_sub(lookup.first_id)
            as usize
        {
            index if index < table.outputs => table.unpack_row(index, lookup.scale, output),
            _ => output.fill(-0.0),
        })
    }

    fn norm(&mut self, input: View, norm: &Norm, output: View) -> Result<()> {
        require!(norm.width > 0 && output.columns.is_multiple_of(norm.width), "runs of {} in {output:?}", norm.width);
        let shape = [1, if norm.weight.columns == norm.width { norm.width } else { output.columns }];
        let (isa, weight) = (self.isa, self.buffers.input(norm.weight, shape, output)?);
        let bias = self.buffers.optional_input(norm.bias, shape, output)?;
        self.each_row(self.buffers.input_unless_output(input, output)?, output, &|_, row| {
            let bias = bias.as_ref().map(|bias| bias.get(0));
            vectorized!(isa, V => pointwise::normalize::<V>(row, norm, weight.get(0), bias));
        })
    }

    fn mix_streams(&mut self, work: &StreamWork) -> Result<()> {
        streams::run(work, &self.buffers, self.isa, &self.pool)
    }

    fn matmul(&mut self, input: View, matrix: MatrixId, epilogue: Epilogue, output: View) -> Result<()> {
        let matrix = find(&self.matrices, matrix)?;
        require!(matrix.outputs == output.columns, "{} outputs for {output:?}", matrix.outputs);
        let product = CpuProduct {
            input: self.buffers.input(input, [output.rows, matrix.inputs], output)?,
            output: self.buffers.resolve(output)?,
            chosen: None,
            finish: ProductEnd::Linear {
                bias: self.buffers.optional_input(epilogue.bias, [1, matrix.outputs], output)?,
                scale: epilogue.scale,
                accumulate: epilogue.accumulate,
            },
        };
        matmul(&product, matrix, self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    fn gated_matmul(
        &mut self,
        input: View,
        id: MatrixId,
        activation: Activation,
        projected: View,
        output: View,
    ) -> Result<()> {
        let matrix = find(&self.matrices, id)?;
        require!(matrix.outputs == 2 * output.columns, "{} gate and up outputs for {output:?}", matrix.outputs);
        if !matrix.splits_in_halves() {
            return gate_in_two_steps(self, input, id, activation, projected, output);
        }
        let input = self.buffers.input(input, [output.rows, matrix.inputs], output)?;
        let product = CpuProduct {
            input,
            output: self.buffers.resolve(output)?,
            chosen: None,
            finish: ProductEnd::Gated(activation),
        };
        matmul(&product, matrix, self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    fn activate(&mut self, input: View, activation: Activation, up: Option<View>, output: View) -> Result<()> {
        let (isa, input) = (self.isa, self.buffers.input_unless_output(input, output)?);
        let up = self.buffers.optional_input(up, [output.rows, output.columns], output)?;
        self.each_row(None, output, &|row, output| {
            let [input, up] = [&input, &up].map(|rows| rows.as_ref().map(|rows| rows.get(row)));
            vectorized!(isa, V => pointwise::activate::<V>(input, activation, up, output));
        })
    }

    fn rotate(&mut self, heads: View, head_dim: usize, rotary: Rotary) -> Result<()> {
        rotary.check(heads, head_dim)?;
        let (isa, table) = (self.isa, self.buffers.input(rotary.table, [heads.rows, rotary.table.columns], heads)?);
        self.each_row(None, heads, &|row, heads| {
            vectorized!(isa, V => {
                for head in heads.chunks_mut(head_dim) {
                    pointwise::rotate(&mut head[rotary.start..], table.get(row), rotary.interleaved);
                }
            });
        })
    }

    fn rotate_and_store(
        &mut self,
        place: KvPlace,
        rotary: Option<Rotary>,
        queries: View,
        keys: View,
        values: Option<View>,
    ) -> Result<()> {
        let (isa, (pages, heads)) = (self.isa, pages_with(&self.pages, place)?);
        let (rows, PageLayout { kv_heads, key_dim, value_dim, .. }) = (pages.rows(), heads.layout);
        require!(queries.rows == rows && queries.columns.is_multiple_of(key_dim), "{queries:?} for {rows} rows");
        require!(values.is_some() == (value_dim > 0), "values do not match pages with {value_dim} value dimensions");
        let beside_both = |view: View, columns: usize| {
            self.buffers.input(view, [rows, columns], keys).and(self.buffers.input(view, [rows, columns], queries))
        };
        let values = values.map(|values| beside_both(values, kv_heads * value_dim)).transpose()?;
        let table = rotary.map(|Rotary { table, start, .. }| {
            let fits = table.columns.is_multiple_of(2) && start + table.columns <= key_dim;
            require!(fits, "cannot rotate {} dimensions from {start} of {key_dim}", table.columns);
            beside_both(table, table.columns)
        });
        let rotation = table.transpose()?.zip(rotary);
        let keys = self.buffers.input(keys, [rows, kv_heads * key_dim], queries)?;
        self.each_row(None, queries, &|row, queries| {
            // SAFETY: each row has one task, and no other operand overlaps the keys.
            let keys = unsafe { keys.get_mut(row) };
            vectorized!(isa, V => {
                if let Some((table, rotary)) = &rotation {
                    for head in queries.chunks_mut(key_dim).chain(keys.chunks_mut(key_dim)) {
                        pointwise::rotate(&mut head[rotary.start..], table.get(row), rotary.interleaved);
                    }
                }
                pages.store(row, &heads, keys, values.as_ref().map_or(&[], |values| values.get(row)));
            });
        })
    }

    fn compress(&mut self, tails: View, compression: &Compression, output: View) -> Result<()> {
        CpuCompression::new(attached(&self.pages)?, compression, &self.buffers, tails, output)?
            .run(self.isa, &self.pool);
        Ok(())
    }

    fn store_entries(&mut self, keys: View, place: KvPlace, ratio: usize) -> Result<()> {
        store_entries(attached(&self.pages)?, &self.buffers, keys, place, ratio)
    }

    fn pool_keys(&mut self, pooling: &KeyPooling, keys: View) -> Result<()> {
        pool_keys(attached(&self.pages)?, (&self.buffers, self.isa, &self.pool), pooling, keys)
    }

    fn choose_keys(&mut self, queries: View, index: &KeyIndex) -> Result<()> {
        let pages = attached(&self.pages)?;
        KeyChooser::new(pages, index, &self.buffers, queries)?.run(self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    fn attend(&mut self, queries: View, attention: &Attention, output: View) -> Result<()> {
        let (pages, _) = pages_with(&self.pages, attention.place)?;
        let attend = PagedAttention::new(pages, attention, &self.buffers, queries, output)?;
        attend.run(self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    fn attend_all(&mut self, [queries, keys, values]: [View; 3], heads: usize, scale: f32, output: View) -> Result<()> {
        require!(heads > 0 && output.columns.is_multiple_of(heads), "{heads} heads in {output:?}");
        let (tokens, dim) = (keys.rows, output.columns / heads);
        require!(output.rows <= tokens, "{} queries for {tokens} keys", output.rows);
        let shape = [tokens, output.columns];
        let (keys, values) = (self.buffers.input(keys, shape, output)?, self.buffers.input(values, shape, output)?);
        // The paged kernel serves here too, over pages that last for this call.
        let kv_type = KvType::Bf16;
        let layout =
            PageLayout { page_tokens: PAGE_TOKENS, layers: 1, kv_heads: heads, key_dim: dim, value_dim: dim, kv_type };
        let tables = [(0..layout.pages_for(tokens) as u32).map(PageId).collect()];
        let memory =
            KvMemory::host(layout, layout.pages_for(tokens)).map_err(|error| Error::OutOfMemory(error.to_string()))?;
        let mut pages = StepPages::new(Arc::new(memory))?;
        pages.begin(PageWork { sequences: &[SequenceRows::new(0, tokens, &tables)], ..PageWork::default() })?;
        let attention = Attention { bidirectional: true, ..Attention::new(KvPlace::whole(0), 1, scale) };
        let kv = pages.heads(attention.place)?;
        self.pool.run_ranges(tokens, PAGE_TOKENS, &|rows| {
            rows.for_each(|row| pages.store(row, &kv, keys.get(row), values.get(row)))
        });
        // Each query sees all keys, so any position will do for it.
        let all = 0..output.rows;
        let last = SequenceRows::new(tokens - output.rows, output.rows, &tables);
        let sequences = &[SequenceRows { bidirectional: std::slice::from_ref(&all), ..last }];
        pages.begin(PageWork { sequences, ..PageWork::default() })?;
        let attend = PagedAttention::new(&pages, &attention, &self.buffers, queries, output)?;
        attend.run(self.isa, &self.pool, &mut self.scratch);
        Ok(())
    }

    fn convolve(&mut self, inputs: ConvolutionInputs, convolution: &Convolution, output: View) -> Result<()> {
        let pages = attached(&self.pages)?;
        CpuConvolution::new(pages, convolution, &self.buffers, inputs, output)?.run(self.isa, &self.pool);
        Ok(())
    }

    fn recur(&mut self, inputs: View, controls: View, recurrence: &MatrixRecurrence, output: View) -> Result<()> {
        let pages = attached(&self.pages)?;
        CpuRecurrence::new(pages, recurrence, &self.buffers, [inputs, controls], output)?.run(self.isa, &self.pool);
        Ok(())
    }

    fn embed_ngrams(&mut self, tables: &NgramTables, tokens: &[RowToken], output: View) -> Result<()> {
        let matrices = tables.heads.iter().map(|head| find(&self.matrices, head.table)).collect::<Result<Vec<_>>>()?;
        let ids = Vec::from_iter(tokens.iter().map(|&token| token_id(token, &self.sampled)));
        ngrams::embed(attached(&self.pages)?, (&self.buffers, &self.pool), &ids, (tables, &matrices), output)
    }

    fn route(&mut self, logits: View, routing: &Routing) -> Result<()> {
        (self.routes, self.assigned) = (ExpertRoutes::new(&self.buffers, logits, routing, &self.pool)?, None);
        Ok(())
    }

    fn assign_experts(&mut self, chosen: &[u32], experts: usize) -> Result<()> {
        ExpertRoutes::assigned(chosen, experts).map(|routes| self.assigned = Some(routes))
    }

    fn list_experts(&mut self, output: View) -> Result<()> {
        let (routes, top_k) = (&self.routes, self.routes.top_k);
        require!([output.rows, output.columns] == [routes.rows(), top_k], "{output:?} for {} rows", routes.rows());
        self.each_row(None, output, &|row, output| {
            for (number, &(expert, _)) in output.iter_mut().zip(&routes.slots[row * top_k..]) {
                *number = expert as f32;
            }
        })
    }

    fn expert_matmul(&mut self, input: View, experts: &[MatrixId], bias: Option<View>, output: View) -> Result<()> {
        let bias = self.buffers.optional_input(bias, [experts.len(), output.columns], output)?;
        let finish =
            |expert| ProductEnd::Linear { bias: bias.map(|bias| bias.only(expert)), scale: 1.0, accumulate: false };
        self.multiply_experts(input, experts, output.columns, finish, output)
    }

    fn gated_expert_matmul(
        &mut self,
        input: View,
        experts: &[MatrixId],
        activation: Activation,
        projected: View,
        output: View,
    ) -> Result<()> {
        if experts.iter().all(|&expert| find(&self.matrices, expert).is_ok_and(PackedMatrix::splits_in_halves)) {
            return self.multiply_experts(
                input,
                experts,
                2 * output.columns,
                |_| ProductEnd::Gated(activation),
                output,
            );
        }
        self.expert_matmul(input, experts, None, projected)?;
        gate_halves(self, projected, activation, output)
    }

    fn mix_experts(&mut self, input: View, output: View) -> Result<()> {
        let (isa, routes) = (self.isa, &self.routes);
        require!(output.rows == routes.rows(), "{output:?} for {} routed rows", routes.rows());
        let input = self.buffers.input(input, [routes.slots.len(), output.columns], output)?;
        self.each_row(None, output, &|row, output| {
            output.fill(0.0);
            vectorized!(isa, V => for slot in row * routes.top_k..(row + 1) * routes.top_k {
                pointwise::add::<V>(input.get(slot), routes.slots[slot].1, output);
            });
        })
    }

    fn compute_outputs(&mut self, logits: Option<View>, hidden: View, specs: &[(usize, &OutputSpec)]) -> Result<()> {
        for &(row, spec) in specs {
            let has_logits = logits.is_some_and(|logits| row < logits.rows && logits.columns > 0);
            require!(has_logits || !spec.needs_logits(), "no logits for row {row}");
            require!(row < hidden.rows || !spec.hidden, "no hidden state for row {row}");
        }
        let logits = logits.map(|logits| self.buffers.resolve(logits)).transpose()?;
        let (isa, hidden, first) = (self.isa, self.buffers.resolve(hidden)?, self.outputs.len());
        self.outputs.resize(first + specs.len(), RowOutput::default());
        self.pool.run_each(self.outputs[first..].iter_mut().zip(specs), |_, (output, (row, spec))| {
            if let Some(logits) = &logits
                && spec.needs_logits()
            {
                **output = with_scratch(
                    [logits.columns + LANES; 3],
                    |spaces| vectorized!(isa, V => sampler::row_output::<V>(logits.get(*row), spec, spaces)),
                );
            }
            output.hidden = spec.hidden.then(|| hidden.get(*row).to_vec());
        });
        for (output, (_, spec)) in self.outputs[first..].iter().zip(specs) {
            if let Pick::Sample(_) = spec.pick {
                self.sampled.resize(self.sampled.len().max(self.samples + 1), 0);
                self.sampled[self.samples] = output.token;
                self.samples += 1;
            }
        }
        Ok(())
    }
}

/// Opens the back end that a GPU's self-test compares with. It is portable, so its results are the same on every host.
pub fn reference_backend() -> Result<Box<dyn Backend>> {
    Ok(Box::new(CpuBackend::new(1, Some(Isa::Portable))?))
}
