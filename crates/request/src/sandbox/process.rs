//! One child, seen from the router, which holds it to the limits of each task.
//!
//! The router reads what a running child has used from `/proc`, and so can kill it at once and name the cause. The
//! kernel's own limits are coarser. They are set a little higher, for when the router itself gets no processor.
//! A program that the child starts inherits those, and what it uses counts as the child's.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process_group, prlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufStream};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use super::child::PANICKED;
use super::task::PROGRAM_MARK;
use crate::memory::Shortage;

const POLL: Duration = Duration::from_millis(10);
/// A child that uses no processor time for this long has been stopped from outside.
const MAX_STANDSTILL: Duration = Duration::from_secs(30);
/// The address limit allows this much extra for ranges that are reserved and mostly never touched: the grammar
/// compiler's stack, and the allocator's arenas.
const SPARE_ADDRESS_BYTES: u64 = 1 << 30;
const LOADING: TaskLimits = TaskLimits { processor_time: Duration::from_secs(60), bytes: 8 << 30 };

#[derive(Clone, Copy)]
pub struct TaskLimits {
    pub processor_time: Duration,
    /// The memory that the task may take on top of what the child's models take.
    pub bytes: u64,
}

/// Why a task gave no reply. Its child is of no further use.
#[derive(Debug)]
pub enum TaskFailure {
    OutOfTime,
    OutOfMemory,
    /// The stack overflowed, or the kernel refused memory.
    Aborted,
    Panicked,
    /// The task has taken more memory than the budget of all requests can spare.
    Unpaid(Shortage),
    /// The task's client has hung up.
    Abandoned,
    /// The task is no longer brief, and no long slot is free.
    Postponed,
    /// The child could not be started, or was ended by something other than its task.
    Lost(io::Error),
}

impl From<io::Error> for TaskFailure {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

/// Dropping it kills the child, and any program that the child has started.
pub struct ChildProcess {
    child: Child,
    socket: BufStream<UnixStream>,
    stat: File,
    after_loading: ProcessUsage,
    after_last_task: ProcessUsage,
}

impl ChildProcess {
    pub fn start(arguments: &[String]) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // This path is the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        // The child gets its own process group, so that Ctrl-C leaves it to serve a router that is draining. Its output
        // is dropped because it could quote a request.
        command.arg0("baton").args(arguments).process_group(0).kill_on_drop(true);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // These variables can hold the router's keys.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BATON_")) {
            command.env_remove(name);
        }
        let child = command.spawn()?;
        let stat = File::open(format!("/proc/{}/stat", child.id().unwrap_or_default()))?;
        let (socket, usage) = (BufStream::new(UnixStream::from_std(ours)?), ProcessUsage::read(&stat)?);
        let process = Self { child, socket, stat, after_loading: usage, after_last_task: usage };
        process.limit(Resource::Core, 0)?;
        Ok(process)
    }

    /// Runs a task that loads a model. The memory that it takes does not count against later tasks.
    pub async fn load(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        match self.ask(frames, LOADING, |_, _| Ok(())).await {
            Ok(_) => self.after_loading = self.after_last_task,
            Err(TaskFailure::Lost(error)) => return Err(error),
            Err(failure) => return Err(io::Error::other(format!("it could not load the model ({failure:?})"))),
        }
        Ok(())
    }

    /// Gives the memory that earlier tasks have leaked, or that the allocator has kept.
    pub fn kept_bytes(&self) -> u64 {
        self.after_last_task.resident_bytes.saturating_sub(self.after_loading.resident_bytes)
    }

    /// `watch` is told now and then how much processor time and memory the task has taken, and can stop it.
    pub async fn ask(
        &mut self,
        frames: &[impl AsRef<[u8]>],
        limits: TaskLimits,
        mut watch: impl FnMut(Duration, u64) -> Result<(), TaskFailure>,
    ) -> Result<Vec<u8>, TaskFailure> {
        let (start, loaded) = (self.after_last_task.processor_time, self.after_loading);
        self.limit(Resource::Cpu, (start + limits.processor_time).as_secs() + 2)?;
        self.limit(Resource::As, loaded.address_bytes + limits.bytes + SPARE_ADDRESS_BYTES)?;
        let resident_at_start = self.after_last_task.resident_bytes;
        let (child_id, program) = (self.child.id().unwrap_or_default(), AtomicU32::new(0));
        let supervise = async {
            let (mut used, mut last_progress) = (Duration::ZERO, Instant::now());
            loop {
                sleep(POLL).await;
                let usage = ProcessUsage::read(&self.stat)?.with_program(program.load(Ordering::Relaxed), child_id);
                if usage.processor_time > start + used {
                    (used, last_progress) = (usage.processor_time - start, Instant::now());
                }
                if usage.resident_bytes > loaded.resident_bytes + limits.bytes {
                    return Err(TaskFailure::OutOfMemory);
                } else if used > limits.processor_time {
                    return Err(TaskFailure::OutOfTime);
                } else if last_progress.elapsed() > MAX_STANDSTILL {
                    return Err(io::Error::other("it stands still").into());
                }
                watch(used, usage.resident_bytes.saturating_sub(resident_at_start))?;
            }
        };
        let converse = async {
            match exchange(&mut self.socket, frames, &program).await {
                Ok(reply) => Ok(reply),
                Err(_) => Err(cause_of_death(&mut self.child).await),
            }
        };
        let reply = tokio::select! { biased; reply = converse => reply, failure = supervise => failure }?;
        self.after_last_task = ProcessUsage::read(&self.stat)?;
        Ok(reply)
    }

    /// Returns `None` once the child has been waited for, when its id may be another's.
    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.child.id()? as i32)
    }

    fn limit(&self, resource: Resource, most: u64) -> io::Result<()> {
        let pid = self.pid().ok_or(io::ErrorKind::NotFound)?;
        let maximum = getrlimit(resource).maximum;
        prlimit(Some(pid), resource, Rlimit { current: Some(most.min(maximum.unwrap_or(most))), maximum })?;
        Ok(())
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if let Some(group) = self.pid() {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// `program` gets the id of each program that the child starts meanwhile.
async fn exchange(
    socket: &mut BufStream<UnixStream>,
    frames: &[impl AsRef<[u8]>],
    program: &AtomicU32,
) -> io::Result<Vec<u8>> {
    for frame in frames {
        socket.write_u32(frame.as_ref().len() as u32).await?;
        socket.write_all(frame.as_ref()).await?;
    }
    socket.flush().await?;
    let mut length = socket.read_u32().await?;
    while length & PROGRAM_MARK != 0 {
        program.store(length ^ PROGRAM_MARK, Ordering::Relaxed);
        length = socket.read_u32().await?;
    }
    let mut reply = vec![0; length as usize];
    socket.read_exact(&mut reply).await?;
    Ok(reply)
}

async fn cause_of_death(child: &mut Child) -> TaskFailure {
    let status = match child.wait().await {
        Ok(status) => status,
        Err(error) => return error.into(),
    };
    match status.signal().and_then(Signal::from_named_raw) {
        Some(Signal::XCPU) => TaskFailure::OutOfTime,
        Some(Signal::ABORT | Signal::SEGV | Signal::BUS) => TaskFailure::Aborted,
        _ if status.code() == Some(PANICKED) => TaskFailure::Panicked,
        _ => io::Error::other(format!("it ended with {status}")).into(),
    }
}

#[derive(Clone, Copy)]
struct ProcessUsage {
    parent: u64,
    /// This includes the programs that it has waited for.
    processor_time: Duration,
    address_bytes: u64,
    resident_bytes: u64,
}

impl ProcessUsage {
    fn read(stat: &File) -> io::Result<Self> {
        let mut buffer = [0; 1024];
        let length = stat.read_at(&mut buffer, 0)?;
        // The fields are numbered as in proc(5). The second is the name, which may hold spaces.
        let after_name = buffer[..length].rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let fields = str::from_utf8(after_name).map_err(io::Error::other)?.split_ascii_whitespace();
        let field =
            |number: usize| fields.clone().nth(number - 3).unwrap_or_default().parse::<u64>().map_err(io::Error::other);
        let ticks = field(14)? + field(15)? + field(16)? + field(17)?;
        Ok(Self {
            parent: field(4)?,
            processor_time: Duration::from_millis(ticks * 1000 / clock_ticks_per_second()),
            address_bytes: field(23)?,
            resident_bytes: field(24)? * page_size() as u64,
        })
    }

    /// Adds what a program has used, if it still runs for this child. No program has the id 0.
    fn with_program(mut self, program: u32, child: u32) -> Self {
        if program != 0
            && let Ok(usage) = File::open(format!("/proc/{program}/stat")).and_then(|stat| Self::read(&stat))
            && usage.parent == u64::from(child)
        {
            self.processor_time += usage.processor_time;
            self.resident_bytes += usage.resident_bytes;
        }
        self
    }
}
