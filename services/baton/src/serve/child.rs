//! One worker process of `serve`, seen from both ends. The child tells how its start went on its standard output.

use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use baton_wire::Probes;
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{ChildStdout, Command};

// Libraries such as UCX also print to standard output, so our lines are marked.
const READY: &str = "baton-ready ";
const ALIVE: &str = "baton-alive";
const FAILED: &str = "baton-failed ";

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A child that has not said it is healthy for this long is frozen or stuck, and is replaced.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);

/// Called in the child. It has the kernel kill this process when `parent` ends, even if this one is frozen by then.
pub fn end_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot tie this worker to `baton serve`")?;
    ensure!(getppid() == Pid::from_raw(parent), "`baton serve` has already ended");
    Ok(())
}

pub fn report_ready(addresses: &[SocketAddr]) {
    println!("{READY}{}", Vec::from_iter(addresses.iter().map(SocketAddr::to_string)).join(" "));
}

pub async fn report_health(probes: Arc<dyn Probes>) {
    // A closed pipe means that the parent has gone, and this process with it.
    while !probes.healthy() || writeln!(std::io::stdout(), "{ALIVE}").is_ok() {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
    }
}

/// Several children often fail for one reason, so the parent prints it, once.
pub fn report_failure(message: &str) {
    println!("{FAILED}{message}");
}

/// How to start a worker. Settings travel as variables, which other users cannot read as they can a command line.
pub struct WorkerLaunch {
    pub program: PathBuf,
    /// Variables that mean something else to `serve` than to a worker, such as `BATON_PORT`.
    pub unset: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

pub struct WorkerProcess {
    process: tokio::process::Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl WorkerProcess {
    /// Call on the main thread: the kernel ties the child's life to the thread that started it.
    pub fn start(launch: &WorkerLaunch, role: &str) -> Result<Self> {
        let mut command = Command::new(&launch.program);
        command.args(["worker", "--role", role, "--parent", &std::process::id().to_string()]);
        for name in &launch.unset {
            command.env_remove(name);
        }
        command.envs(launch.variables.iter().cloned()).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        // Ctrl-C must reach only the parent, which stops the workers after the last stream.
        let mut process = command.process_group(0).spawn().context("cannot start a worker process")?;
        let output = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        Ok(Self { process, output })
    }

    /// The worker's address, or those of its ranks, once it has loaded its model.
    pub async fn ready(&mut self) -> Result<Vec<SocketAddr>> {
        match next_report(&mut self.output, Duration::MAX).await? {
            Some(addresses) => Ok(addresses),
            None => bail!("a worker ended while starting ({})", self.process.wait().await?),
        }
    }

    /// Waits for the process to end, to say why it is about to, or to fall silent.
    pub async fn ended(&mut self) -> Result<ExitStatus> {
        tokio::select! {
            biased;
            Err(error) = next_report(&mut self.output, SILENCE_TIMEOUT) => Err(error),
            status = self.process.wait() => Ok(status?),
        }
    }

    /// Kills the process, unless it has ended.
    pub async fn kill(&mut self) {
        let _ = self.process.kill().await;
    }

    /// Asks the worker to drain.
    pub fn terminate(&self) {
        if let Some(pid) = self.process.id().and_then(|id| Pid::from_raw(id as i32)) {
            // It may have ended by itself in the meantime.
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}

async fn next_report(output: &mut Lines<BufReader<ChildStdout>>, timeout: Duration) -> Result<Option<Vec<SocketAddr>>> {
    while let Some(line) =
        tokio::time::timeout(timeout, output.next_line()).await.context("it is frozen or stuck")??
    {
        if let Some(addresses) = line.strip_prefix(READY) {
            return Ok(Some(addresses.split(' ').map(str::parse).collect::<Result<_, _>>()?));
        }
        match line.strip_prefix(FAILED) {
            Some(message) => bail!("{message}"),
            None if line == ALIVE => {}
            None => eprintln!("{line}"),
        }
    }
    Ok(None)
}
