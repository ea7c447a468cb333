//! Times launches on the device.

use std::cell::RefCell;

use baton_kernels::Result;
use serde::Serialize;

use super::{CudaEvent, CudaStream};

/// All launches of one kernel.
#[derive(Clone, Debug, Serialize)]
pub struct KernelTime {
    pub name: String,
    pub launches: usize,
    pub seconds: f64,
}

/// A kernel's name, and the events before and after it.
type TimedLaunch = (&'static str, [CudaEvent; 2]);

thread_local! {
    /// This is `Some` only within [`profile`].
    static LAUNCHES: RefCell<Option<Vec<TimedLaunch>>> = const { RefCell::new(None) };
}

/// Times each launch that this thread makes within `work`, and lists the kernels in the order of their first launch.
/// The events between launches keep them from overlapping, so the times add up to a little more than a plain run's.
/// No step is replayed as a graph meanwhile.
pub fn profile<T>(work: impl FnOnce() -> T) -> Result<(T, Vec<KernelTime>)> {
    let outer = LAUNCHES.replace(Some(Vec::new()));
    let result = work();
    let mut kernels: Vec<KernelTime> = Vec::new();
    for (name, [start, end]) in LAUNCHES.replace(outer).unwrap_or_default() {
        let seconds = end.seconds_since(&start)?;
        match kernels.iter_mut().find(|kernel| kernel.name == name) {
            Some(kernel) => (kernel.launches, kernel.seconds) = (kernel.launches + 1, kernel.seconds + seconds),
            None => kernels.push(KernelTime { name: name.into(), launches: 1, seconds }),
        }
    }
    Ok((result, kernels))
}

pub(crate) fn is_profiling() -> bool {
    LAUNCHES.with_borrow(Option::is_some)
}

pub(super) fn launch<T>(stream: &CudaStream, name: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    if !is_profiling() {
        return call();
    }
    let events = [CudaEvent::timed(&stream.context)?, CudaEvent::timed(&stream.context)?];
    stream.record(&events[0])?;
    let result = call()?;
    stream.record(&events[1])?;
    LAUNCHES.with_borrow_mut(|launches| launches.as_mut().map(|launches| launches.push((name, events))));
    Ok(result)
}
