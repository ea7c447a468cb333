//! The stand-in holds a capture to the real driver's rules, so that graphs which pass here break none of them.

use std::ptr::null_mut;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::{result, sys};

use crate::gpu::gpu;
use crate::rig::Rig;

/// Two streams and an event, with a byte on the device and a pinned one.
struct Scene {
    main: sys::CUstream,
    side: sys::CUstream,
    event: sys::CUevent,
    device: u64,
    host: *mut u8,
    _context: Rig,
}

impl Scene {
    fn capturing(mode: CUstreamCaptureMode) -> Self {
        baton_cuda_stand_in::load().expect("this needs the stand-in");
        let (_context, stream) = (gpu(), || result::stream::create(result::stream::StreamKind::NonBlocking).unwrap());
        let (main, side) = (stream(), stream());
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap();
        // SAFETY: the context is current, and the handles are alive.
        unsafe {
            let (device, host) = (result::malloc_sync(1).unwrap(), result::malloc_host(1, 0).unwrap().cast());
            assert_eq!(sys::cuEventRecord(event, side), CUDA_SUCCESS);
            assert_eq!(sys::cuStreamBeginCapture_v2(main, mode), CUDA_SUCCESS);
            Self { main, side, event, device, host, _context }
        }
    }

    fn follow(&self, waiting: sys::CUstream, other: sys::CUstream) -> CUresult {
        // SAFETY: the handles are alive.
        unsafe {
            assert_eq!(sys::cuEventRecord(self.event, other), CUDA_SUCCESS);
            sys::cuStreamWaitEvent(waiting, self.event, 0)
        }
    }

    fn end(&self) -> Result<sys::CUgraphExec, CUresult> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: each call writes one handle.
        unsafe {
            sys::cuStreamEndCapture(self.main, &mut graph).result().map_err(|error| error.0)?;
            assert_eq!(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), CUDA_SUCCESS);
        }
        Ok(executable)
    }
}

#[test]
fn stand_in_a_call_that_a_capture_forbids_fails_and_spoils_it() {
    type ForbiddenCall = fn(&Scene) -> CUresult;
    // SAFETY: the handles and addresses are alive, and the calls are refused.
    let calls: [(ForbiddenCall, _); 8] = unsafe {
        [
            (|it| sys::cuStreamSynchronize(it.main), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (|it| sys::cuStreamSynchronize(it.side), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (|_| sys::cuMemAlloc_v2(&mut 0, 8), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (|_| sys::cuMemHostAlloc(&mut null_mut(), 8, 0), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (|it| sys::cuMemFree_v2(it.device), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
            (|it| sys::cuStreamWaitEvent(it.main, it.event, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
            (|it| (it.follow(it.side, it.main), sys::cuEventSynchronize(it.event)).1, CUDA_ERROR_CAPTURED_EVENT),
            (
                |it| (it.follow(it.side, it.main), sys::cuStreamEndCapture(it.side, &mut null_mut())).1,
                CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
            ),
        ]
    };
    for (index, (call, refusal)) in calls.into_iter().enumerate() {
        let scene = Scene::capturing(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        assert_eq!((call(&scene), scene.end()), (refusal, Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)), "call {index}");
    }
}

#[test]
fn stand_in_a_stream_that_joins_a_capture_must_be_waited_for_before_its_end() {
    for is_joined in [false, true] {
        let scene = Scene::capturing(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        assert_eq!(scene.follow(scene.side, scene.main), CUDA_SUCCESS);
        // SAFETY: the byte is allocated.
        assert_eq!(unsafe { sys::cuMemsetD8Async(scene.device, 1, 1, scene.side) }, CUDA_SUCCESS);
        if is_joined {
            assert_eq!(scene.follow(scene.main, scene.side), CUDA_SUCCESS);
        }
        assert_eq!(scene.end().err(), (!is_joined).then_some(CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
    }
}

#[test]
fn stand_in_another_thread_may_allocate_and_wait_during_a_capture() {
    let scene = Scene::capturing(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    std::thread::spawn(|| drop(gpu())).join().unwrap();
    assert!(scene.end().is_ok());
}

#[test]
fn stand_in_a_graph_runs_only_when_launched_and_with_the_arguments_of_its_capture() {
    let scene @ Scene { main, device, host, .. } = Scene::capturing(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    // SAFETY: both bytes are allocated, and the pinned one is touched only while the stream is idle.
    unsafe {
        sys::cuMemsetD8Async(device, 7, 1, main).result().unwrap();
        sys::cuMemcpyDtoHAsync_v2(host.cast(), device, 1, main).result().unwrap();
        let graph = scene.end().unwrap();
        for is_launched in [false, true, true] {
            host.write(0);
            sys::cuMemsetD8Async(device, 9, 1, main).result().unwrap();
            if is_launched {
                sys::cuGraphLaunch(graph, main).result().unwrap();
            }
            sys::cuStreamSynchronize(main).result().unwrap();
            assert_eq!(host.read(), if is_launched { 7 } else { 0 });
        }
    }
}
