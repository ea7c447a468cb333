//! Runs the self-test in a child process, and holds the code of both sides. A fault ruins a CUDA context and a wrong
//! barrier hangs, so the parent notes which variant was running, and starts another child without it.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use baton_kernels::{Error, Result};
use serde::{Deserialize, Serialize};

use super::record::{SelfTestRecord, Subject};
use super::suite;
use super::tester::{OpenReference, TestEvent, Tester};
use crate::CudaOptions;
use crate::findings::{VariantFinding, VariantVerdict};

/// The command with which a child is started.
pub const CHILD_COMMAND: &str = "gpu-self-test";
/// NVIDIA's libraries may print too, so the child's own lines are marked.
const MARK: &str = "baton-self-test ";
/// Opening the GPU, compiling and running the defining kernels may take this many times a variant's deadline.
const DEADLINES_TO_PREPARE: u32 = 20;
/// A killed child may take this long to leave the GPU.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct ChildRequest {
    gpu: usize,
    cache: Option<PathBuf>,
    variants: Option<Vec<String>>,
    subjects: Vec<Subject>,
    dropped: Vec<String>,
}

/// Does the child's whole work. It reads its request from standard input, and never returns.
pub fn run_child(reference: OpenReference) -> ! {
    let mut report = |event: TestEvent| {
        // A closed pipe means that the parent has gone.
        let _ = writeln!(io::stdout(), "{MARK}{}", serde_json::to_string(&event).expect("an event is plain data"));
    };
    let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    let Ok(ChildRequest { gpu, cache, variants, subjects, dropped }) = serde_json::from_str(&line) else {
        eprintln!("error: only a worker can start the self-test");
        process::exit(2)
    };
    // A hung kernel must not keep the GPU after the parent has gone.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    });
    let failure = match Tester::open(
        &CudaOptions { gpu, cache, variants, ..CudaOptions::default() },
        reference,
        &dropped,
        &mut report,
    ) {
        Ok(mut tester) => suite::run(&mut tester, &subjects).err().map(|error| TestEvent::Failed(error.to_string())),
        Err(error) => Some(TestEvent::CannotOpen(error.to_string())),
    };
    if let Some(failure) = failure {
        report(failure);
    }
    process::exit(0)
}

/// Tests what the record lacks. Each child but the last drops a variant, which bounds their number.
pub(super) fn supervise(
    program: &Path,
    options: &CudaOptions,
    deadline: Duration,
    reference: OpenReference,
    subjects: &[Subject],
    record: &mut SelfTestRecord,
) -> Result<()> {
    while let missing = record.missing(subjects)
        && !missing.is_empty()
    {
        let dropped = record.dropped.iter().map(|finding| finding.variant.clone()).collect();
        let CudaOptions { gpu, cache, variants, .. } = options.clone();
        let started = RunningChild::start(program, &ChildRequest { gpu, cache, variants, subjects: missing, dropped });
        let mut child = started.map_err(|error| failed(format_args!("cannot start {}: {error}", program.display())))?;
        if let Some(reason) = child.follow(record, subjects, deadline)? {
            tracing::warn!("the kernels are tested in this process, since a second cannot use the GPU: {reason}");
            drop(child);
            return suite::run_here(options, reference, subjects, record);
        }
    }
    Ok(())
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("the GPU's self-test failed: {cause}"))
}

struct RunningChild {
    process: Child,
    events: mpsc::Receiver<TestEvent>,
}

impl RunningChild {
    fn start(program: &Path, request: &ChildRequest) -> io::Result<Self> {
        let mut process =
            Command::new(program).arg(CHILD_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (output, (sender, events)) = (process.stdout.take().expect("it is piped"), mpsc::sync_channel(16));
        thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            let mut events =
                lines.filter_map(|line| serde_json::from_str(String::from_utf8_lossy(&line).split_once(MARK)?.1).ok());
            events.try_for_each(|event| sender.send(event).ok())
        });
        let mut running = Self { process, events };
        writeln!(running.process.stdin.as_mut().expect("it is piped"), "{}", serde_json::to_string(request)?)?;
        Ok(running)
    }

    /// Returns when all is tested or a variant has been dropped, or with the reason why the child has no GPU.
    fn follow(
        &mut self,
        record: &mut SelfTestRecord,
        subjects: &[Subject],
        deadline: Duration,
    ) -> Result<Option<String>> {
        let mut trying: Option<VariantFinding> = None;
        while !record.missing(subjects).is_empty() {
            let timeout = if trying.is_some() { deadline } else { deadline * DEADLINES_TO_PREPARE };
            let (verdict, cause) = match self.events.recv_timeout(timeout) {
                Ok(TestEvent::Trying(finding)) => {
                    trying = Some(finding);
                    continue;
                }
                Ok(TestEvent::Idle) => {
                    trying = None;
                    continue;
                }
                Ok(TestEvent::Done { subject, findings, cublas_reference }) => {
                    record.add(subject, findings, cublas_reference);
                    continue;
                }
                Ok(TestEvent::CannotOpen(reason)) => return Ok(Some(reason)),
                Ok(TestEvent::Failed(cause)) => (VariantVerdict::Faulted, cause),
                Err(RecvTimeoutError::Disconnected) => (VariantVerdict::Faulted, "its process died".into()),
                Err(RecvTimeoutError::Timeout) => (VariantVerdict::Hung, format!("it was silent for {timeout:?}")),
            };
            let culprit =
                trying.filter(|finding| !record.is_dropped(&finding.variant)).ok_or_else(|| failed(&cause))?;
            record.dropped.push(VariantFinding { verdict, cause: Some(cause), ..culprit });
            break;
        }
        Ok(None)
    }
}

impl Drop for RunningChild {
    /// The child's memory on the GPU is free only once it has gone.
    fn drop(&mut self) {
        const POLL: Duration = Duration::from_millis(5);
        let _ = self.process.kill();
        for _ in 0..EXIT_TIMEOUT.as_millis() / POLL.as_millis() {
            if !matches!(self.process.try_wait(), Ok(None)) {
                return;
            }
            thread::sleep(POLL);
        }
    }
}
