//! Captures a stream's work as a graph, and launches that.

use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::Result;
use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::{CudaContext, CudaStream, DriverHandle, DriverResult};

/// An executable graph. It has the arguments and addresses that its work had when it was captured.
pub(crate) struct CudaGraph {
    context: Arc<CudaContext>,
    handle: DriverHandle<sys::CUgraphExec_st>,
}

impl CudaGraph {
    /// Captures what `work` queues on the stream, none of which runs. `work` may neither wait nor allocate.
    pub fn capture(stream: &CudaStream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        // In this mode the threads that move pages may go on waiting for their own streams.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (raw_stream, mut graph, mut handle) = (stream.bind()?, null_mut(), null_mut());
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamBeginCapture_v2(raw_stream, mode) }.or_cannot("begin a graph")?;
        let queued = work();
        // SAFETY: the call writes one handle. It is made even after an error, since only it makes the stream usable.
        let ended = unsafe { sys::cuStreamEndCapture(raw_stream, &mut graph) }.or_cannot("capture a graph");
        let made = queued.and(ended).and_then(|()| {
            // SAFETY: the graph is alive, and the call writes one handle.
            unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0) }.or_cannot("instantiate a graph")
        });
        if !graph.is_null() {
            // SAFETY: the graph is destroyed once, and the executable one does not need it.
            unsafe { sys::cuGraphDestroy(graph) };
        }
        made.map(|()| Self { context: stream.context.clone(), handle: DriverHandle(handle) })
    }

    pub fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both are alive, and a graph touches only device memory.
        unsafe { sys::cuGraphLaunch(self.handle.0, stream.bind()?) }.or_cannot("launch a graph")
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the graph is destroyed once. The driver lets a launch that is under way finish first.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.handle.0) });
    }
}
