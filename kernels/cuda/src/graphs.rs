//! Decides whether a recording is replayed as a graph, captured, or launched command by command.
//!
//! NCCL demands that the ranks of a group decide alike. So the decision depends only on the order in which equal keys
//! come, and never on time or on free memory.

use std::collections::VecDeque;

use baton_kernels::{Error, Result};

use crate::driver::{CudaGraph, CudaStream};
use crate::recording::Recording;

const MOST_GRAPHS: usize = 128;
/// A recording is captured when it comes again within this many other new ones. Its first, eager run lets the driver,
/// cuBLASLt and NCCL load what they need.
const MOST_CANDIDATES: usize = 32;
/// A capture costs about as much as a step, so a graph is replaced at most once in this many.
const STEPS_BETWEEN_EVICTIONS: usize = 64;

#[derive(Default)]
pub(crate) struct GraphCache {
    /// The most recently used comes first. Unequal keys differ early, so a search costs about one comparison.
    graphs: VecDeque<(Vec<u64>, CudaGraph)>,
    candidates: VecDeque<Vec<u64>>,
    steps_since_capture: usize,
    has_failed: bool,
}

impl GraphCache {
    pub fn run(&mut self, recording: &Recording, stream: &CudaStream) -> Result<()> {
        self.steps_since_capture += 1;
        let found = self.graphs.iter().position(|(key, _)| key == recording.key() && recording.is_whole());
        let entry = match found {
            Some(index) => self.graphs.remove(index),
            None => self.capture(recording, stream)?,
        };
        let Some(entry) = entry else { return recording.issue(stream) };
        self.graphs.push_front(entry);
        self.graphs[0].1.launch(stream)
    }

    /// Returns nothing if the recording should run eagerly this time.
    fn capture(&mut self, recording: &Recording, stream: &CudaStream) -> Result<Option<(Vec<u64>, CudaGraph)>> {
        let Some(index) = self.candidates.iter().position(|key| key == recording.key()) else {
            self.candidates.truncate(MOST_CANDIDATES - 1);
            self.candidates.push_front(recording.key().to_vec());
            return Ok(None);
        };
        let has_room = self.graphs.len() < MOST_GRAPHS || self.steps_since_capture >= STEPS_BETWEEN_EVICTIONS;
        if !has_room || !recording.is_whole() || self.has_failed {
            return Ok(None);
        }
        self.graphs.truncate(MOST_GRAPHS - 1);
        self.steps_since_capture = 0;
        match CudaGraph::capture(stream, || recording.issue(stream)) {
            Ok(graph) => Ok(self.candidates.remove(index).map(|key| (key, graph))),
            // The other ranks have captured this step, so this one may not run it eagerly.
            Err(error) if recording.gathers() => Err(Error::Device(format!("{error}; pass --no-cuda-graphs"))),
            Err(error) => {
                tracing::warn!("no more CUDA graphs will be captured, so decoding may be slower: {error}");
                self.has_failed = true;
                Ok(None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{CudaContext, DeviceAllocation};
    use crate::recording::DeviceCommand;

    #[test]
    fn stand_in_graphs_and_captures_are_bounded_however_many_shapes_recur() {
        let stand_in = baton_cuda_stand_in::load().expect("this needs the stand-in");
        let context = CudaContext::open(&crate::probe().unwrap().gpus[0]).unwrap();
        let (stream, memory) = (CudaStream::new(&context).unwrap(), DeviceAllocation::new(&context, 999, "").unwrap());
        let mut cache = GraphCache::default();
        let mut run = |bytes: usize| {
            let mut recording = Recording::default();
            recording.push(DeviceCommand::Fill { address: memory.address(), bytes, byte: 0 });
            let before = stand_in.counters().graph_launches;
            cache.run(&recording, &stream).unwrap();
            stand_in.counters().graph_launches > before
        };
        assert_eq!([1, 1, 1].map(&mut run), [false, true, true]);
        let (shapes, steps) = (2..MOST_GRAPHS + 200, 3 * 199);
        for bytes in shapes {
            assert!(!run(bytes));
            run(bytes);
            assert!(run(1), "the graph that is in use was dropped");
        }
        let counters = stand_in.counters();
        let captures = MOST_GRAPHS + steps / STEPS_BETWEEN_EVICTIONS;
        assert_eq!((counters.graphs as usize, counters.captures as usize), (MOST_GRAPHS, captures));
    }
}
