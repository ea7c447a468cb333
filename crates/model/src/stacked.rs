//! Takes one expert's projection out of the tensors in which a checkpoint stacks all the experts of a layer.

use std::borrow::Cow;
use std::thread;

use crate::formats::StoredProjection;
use crate::tensors::{Tensor, Tensors};
use crate::{Result, ensure};

/// A transposition takes this many columns at a time, so that it uses all of each cache line that it reads.
const COLUMNS_AT_ONCE: usize = 64;
const ELEMENTS_WORTH_A_THREAD: usize = 1 << 18;

pub struct StackedProjection<'a> {
    /// Its outputs and inputs are those of one expert, and its tensors those of all.
    pub all: StoredProjection<'a>,
    pub experts: usize,
    /// An expert's matrices are `[inputs][outputs]`.
    pub transposed: bool,
    /// The gate's outputs alternate with the up projection's.
    pub interleaved: bool,
}

impl<'a> StackedProjection<'a> {
    /// `shape` is one expert's outputs and inputs.
    pub fn find(tensors: &'a Tensors, name: &str, experts: usize, shape: [usize; 2]) -> Self {
        // A stack that is no module of its own has tensors such as `down_proj`, `down_proj_scale_inv` and
        // `down_proj_bias`.
        let all = StoredProjection::find(name, shape, |suffix| {
            let shortened = suffix.strip_prefix("weight").map(|rest| format!("{name}{rest}"));
            let mut names = [format!("{name}.{suffix}"), format!("{name}_{suffix}")].into_iter().chain(shortened);
            names.find_map(|name| tensors.find(&name))
        });
        Self { all, experts, transposed: false, interleaved: false }
    }

    pub fn exists(&self) -> bool {
        !self.all.tensors.is_empty()
    }

    /// Tells whether the shape shows that the weights are transposed, which a square one cannot.
    pub fn looks_transposed(&self) -> bool {
        let StoredProjection { outputs, inputs, .. } = self.all;
        outputs != inputs && self.all.peek("weight").is_some_and(|all| all.shape() == [self.experts, inputs, outputs])
    }

    /// Gives `read` one expert as `[outputs][inputs]`, with the gate's outputs first. Without `needs_weights`, its
    /// matrices may have only the right shapes.
    pub fn with_expert<T>(
        &mut self,
        number: usize,
        needs_weights: bool,
        read: impl FnOnce(&mut StoredProjection) -> Result<T>,
    ) -> Result<T> {
        let contents = self.all.tensors.iter().map(|&(_, tensor)| self.contents(tensor, number, needs_weights));
        let contents = contents.collect::<Result<Vec<_>>>()?;
        let tensors = self.all.tensors.iter().zip(&contents);
        let mut expert = StoredProjection {
            name: self.all.name.clone(),
            outputs: self.all.outputs,
            inputs: self.all.inputs,
            has_halves: self.all.has_halves,
            tensors: tensors
                .map(|(&(suffix, all), (shape, bytes))| (suffix, all.with_contents(shape, bytes)))
                .collect(),
            read: Vec::new(),
        };
        let result = read(&mut expert);
        self.all.read = expert.read;
        result
    }

    /// Returns the shape and the bytes of one expert's part of a tensor.
    fn contents(&self, all: Tensor<'a>, number: usize, needs_weights: bool) -> Result<(Vec<usize>, Cow<'a, [u8]>)> {
        let (name, found, experts) = (all.name, all.shape(), self.experts);
        // One scale may serve all experts.
        if found.iter().all(|&length| length == 1) && found.len() <= 1 {
            return Ok((Vec::new(), all.bytes().into()));
        }
        let fits = found[0] == experts && !all.bytes().is_empty() && all.dtype().bitsize() >= 8;
        ensure!(fits, Malformed, "tensor {name} has shape {found:?}, which does not stack {experts} experts");
        let own = all.item(number);
        let (mut shape, mut bytes) = (own.shape().to_vec(), Cow::from(own.bytes()));
        let is_needed = needs_weights || shape.len() < 2;
        if let (true, &[rows, columns]) = (self.transposed, &shape[..]) {
            shape.reverse();
            if is_needed {
                bytes = transposed(&bytes, rows, bytes.len() / (rows * columns)).into();
            }
        }
        if let (true, Some(&rows @ 2..)) = (self.interleaved, shape.first()) {
            let is_by_output = rows == self.all.outputs;
            ensure!(is_by_output, Unsupported, "tensor {name} is in blocks, and its gate and up outputs alternate");
            if is_needed {
                let side = |first| bytes.chunks(bytes.len() / rows).skip(first).step_by(2);
                let halves = side(0).chain(side(1)).collect::<Vec<_>>().concat();
                bytes = halves.into();
            }
        }
        Ok((shape, bytes))
    }
}

/// Transposes a matrix whose elements have `width` bytes.
pub fn transposed(bytes: &[u8], rows: usize, width: usize) -> Vec<u8> {
    match width {
        1 => transpose::<1>(bytes, rows),
        2 => transpose::<2>(bytes, rows),
        4 => transpose::<4>(bytes, rows),
        // No format has wider elements, so the tensor's type will be refused.
        _ => bytes.to_vec(),
    }
}

/// Transposes a matrix whose elements have `N` bytes, on all cores.
fn transpose<const N: usize>(bytes: &[u8], rows: usize) -> Vec<u8> {
    let stored = bytes.as_chunks::<N>().0;
    let (columns, mut transposed) = (stored.len() / rows, vec![[0; N]; stored.len()]);
    let fill = |first: usize, part: &mut [[u8; N]]| {
        for (first, part) in (first..).step_by(COLUMNS_AT_ONCE).zip(part.chunks_mut(COLUMNS_AT_ONCE * rows)) {
            for (row, elements) in stored.chunks(columns).enumerate() {
                part[row..].iter_mut().step_by(rows).zip(&elements[first..]).for_each(|(to, from)| *to = *from);
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let share = columns.div_ceil(cores).max(ELEMENTS_WORTH_A_THREAD / rows).next_multiple_of(COLUMNS_AT_ONCE);
    thread::scope(|scope| {
        for (index, part) in transposed.chunks_mut(share * rows).enumerate() {
            scope.spawn(move || fill(index * share, part));
        }
    });
    transposed.into_flattened()
}
