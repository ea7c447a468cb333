//! The span of each job, with a child for each of its phases.

use std::time::{Duration, SystemTime};

use baton_protocol::{Role, Route};
use baton_sched::{JobSpec, WorkerJobId};
use baton_wire::{continue_trace, record_phase, tracing_enabled};
use rustc_hash::FxHashMap;
use tracing::{Span, info_span};

struct JobTrace {
    span: Span,
    /// What the phases after the queue and before decoding are called on the job's route.
    phases: &'static [&'static str],
    /// When the last recorded phase ended.
    phase_start: SystemTime,
}

/// It stays empty unless traces are exported.
pub struct JobTraces {
    open: FxHashMap<WorkerJobId, JobTrace>,
    has_encoder_role: bool,
}

impl JobTraces {
    pub fn new(role: Role) -> Self {
        Self { open: FxHashMap::default(), has_encoder_role: role == Role::Encoder }
    }

    /// `age` is how long ago the job's order came.
    pub fn start(&mut self, job: WorkerJobId, spec: &JobSpec, age: Duration) {
        if !tracing_enabled() {
            return;
        }
        let request_id = &spec.job().request_id;
        let (span, phases): (_, &[_]) = match spec.route() {
            _ if self.has_encoder_role => (info_span!(parent: None, "encoder", request_id), &[]),
            Route::Local => (info_span!(parent: None, "worker", request_id), &["prefill"]),
            Route::Export(..) => (info_span!(parent: None, "prefill worker", request_id), &["prefill", "transfer"]),
            Route::Import(..) => (info_span!(parent: None, "decode worker", request_id), &["import"]),
        };
        continue_trace(&span, &spec.assignment.traceparent);
        self.open.insert(job, JobTrace { span, phases, phase_start: SystemTime::now() - age });
    }

    pub fn prefilled(&mut self, job: WorkerJobId, queue: Duration, prefill: Duration, transfer: Duration) {
        let Some(trace) = self.open.get_mut(&job) else { return };
        for (name, time) in ["queue"].iter().chain(trace.phases).zip([queue, prefill, transfer]) {
            record_phase(&trace.span, name, trace.phase_start, time);
            trace.phase_start += time;
        }
    }

    pub fn end(&mut self, job: WorkerJobId, has_generated: bool) {
        if let Some(JobTrace { span, phase_start, .. }) = self.open.remove(&job)
            && has_generated
        {
            record_phase(&span, "decode", phase_start, phase_start.elapsed().unwrap_or_default());
        }
    }
}
