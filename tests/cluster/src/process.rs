//! A child process with a log.

use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::pin;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;
use tokio::time::timeout;

use crate::{Port, until};

const LOG_LINES_SHOWN: usize = 60;
const CRAWL_SLICE: Duration = Duration::from_millis(2);
const CRAWL_PAUSE: Duration = Duration::from_millis(8);

/// Where a server listens.
#[derive(Clone, Copy)]
pub struct Host {
    pub ip: IpAddr,
    /// A process whose network namespace to join.
    pub namespace_of: Option<u32>,
}

impl Host {
    pub const LOOPBACK: Self = Self { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), namespace_of: None };
    pub const LOOPBACK_V6: Self = Self { ip: IpAddr::V6(Ipv6Addr::LOCALHOST), namespace_of: None };

    pub fn address(&self, port: &Port) -> SocketAddr {
        SocketAddr::new(self.ip, port.number)
    }

    pub fn url(&self, port: &Port) -> String {
        format!("http://{}", self.address(port))
    }
}

/// A command line that can be started more than once.
#[derive(Clone)]
pub struct Program {
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    input: String,
}

impl Program {
    /// Another project's program, found on the path.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { words: vec![program.as_ref().into()], variables: Vec::new(), input: String::new() }
    }

    pub fn baton(subcommand: &str) -> Self {
        Self::new(Self::baton_path()).arg(subcommand)
    }

    /// `BATON_TEST_BINARY`, or else the binary that was built with these tests.
    pub fn baton_path() -> PathBuf {
        let binary = env::var_os("BATON_TEST_BINARY").map(PathBuf::from).unwrap_or_else(|| {
            let ours = env::current_exe().unwrap();
            let folder = ours.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap();
            folder.join("baton")
        });
        assert!(binary.is_file(), "{} is missing: run scripts/test, which builds it", binary.display());
        binary
    }

    pub fn arg(self, word: impl AsRef<OsStr>) -> Self {
        self.args(&[word])
    }

    pub fn args(mut self, words: &[impl AsRef<OsStr>]) -> Self {
        self.words.extend(words.iter().map(|word| word.as_ref().into()));
        self
    }

    pub fn flag(self, name: &str, value: impl ToString) -> Self {
        self.args(&[name, &value.to_string()])
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// A few lines for its standard input.
    pub fn input(mut self, text: &str) -> Self {
        self.input = text.to_owned();
        self
    }

    /// Starts it through a program, such as `prlimit`, that then becomes it.
    pub fn under(mut self, launcher: &[&str]) -> Self {
        self.words.splice(..0, launcher.iter().map(OsString::from));
        self
    }

    pub fn on(self, host: Host) -> Self {
        match host.namespace_of {
            Some(pid) => self.under(&["nsenter", &format!("--net=/proc/{pid}/ns/net")]),
            None => self,
        }
    }

    /// The process is killed when the calling thread ends, so a killed test leaves nothing behind.
    pub fn start(self, name: &str) -> Process {
        let log = NamedTempFile::new().unwrap();
        Process { name: name.to_owned(), child: Mutex::new(self.spawn(&log)), program: self, log }
    }

    /// Runs it to its end, and returns all that it printed.
    pub async fn output(self) -> (ExitStatus, String) {
        let process = self.start("command");
        (process.wait().await, process.log())
    }

    fn spawn(&self, log: &NamedTempFile) -> Child {
        let log = OpenOptions::new().append(true).open(log).unwrap();
        let mut command = Command::new("setpriv");
        // At a lower priority than the test, whose faults must land while a stream is still running.
        command.args(["--pdeathsig", "KILL", "nice", "-n", "5"]).args(&self.words);
        let is_setting =
            |name: &OsStr| ["BATON_", "OTEL_"].iter().any(|start| name.to_string_lossy().starts_with(start));
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(name)) {
            command.env_remove(name);
        }
        command.envs(self.variables.iter().cloned()).stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        let mut child = command.spawn().expect("setpriv is missing: install util-linux");
        // A program that has already failed shows that in its exit status.
        let _ = child.stdin.take().unwrap().write_all(self.input.as_bytes());
        child
    }
}

/// Lets a process run only in short slices until `future` is done, and leaves it frozen. A small model would otherwise
/// finish a stream before the test could interrupt it.
pub async fn crawl<T>(pid: Pid, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        kill_process(pid, Signal::STOP).unwrap();
        if let Ok(value) = timeout(CRAWL_PAUSE, &mut future).await {
            return value;
        }
        kill_process(pid, Signal::CONT).unwrap();
        // Blocking, so that it is frozen whenever the test's own code runs.
        thread::sleep(CRAWL_SLICE);
    }
}

/// Dropping it kills the process, and fails the test if the process ever panicked.
pub struct Process {
    name: String,
    program: Program,
    child: Mutex<Child>,
    log: NamedTempFile,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child().id()
    }

    /// Standard output and standard error, of every start so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn is_running(&self) -> bool {
        self.child().try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "{} has ended", self.name);
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// See [`crawl`].
    pub async fn crawl<T>(&self, future: impl Future<Output = T>) -> T {
        assert!(self.is_running(), "{} has ended", self.name);
        crawl(Pid::from_raw(self.pid() as i32).unwrap(), future).await
    }

    pub fn kill(&self) {
        let mut child = self.child();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    /// Sends SIGTERM, and expects a clean end.
    pub async fn stop(&self) {
        self.signal(Signal::TERM);
        let status = self.wait().await;
        assert!(status.success(), "{} ended with {status}", self.name);
    }

    pub async fn wait(&self) -> ExitStatus {
        until(&format!("{} to end", self.name), async || !self.is_running()).await;
        self.child().wait().unwrap()
    }

    /// Kills it if need be, and starts the same command line again.
    pub fn respawn(&self) {
        self.kill();
        *self.child() = self.program.spawn(&self.log);
    }

    /// Like [`until`], but fails at once if the process ends.
    pub async fn until(&self, what: &str, mut condition: impl AsyncFnMut() -> bool) {
        let what = format!("{} {what}", self.name);
        until(&what, async || {
            assert!(self.is_running(), "it ended while we waited for {what}");
            condition().await
        })
        .await;
    }

    /// The ids of the processes that it has started and not yet waited for.
    pub fn children(&self) -> Vec<u32> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let lists = threads.map(|thread| fs::read_to_string(thread.path().join("children")).unwrap_or_default());
        lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    }

    pub fn resident_bytes(&self) -> u64 {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.pid())).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64
    }

    /// The processor time that its threads of this name have used.
    pub fn thread_time(&self, name: &str) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let ticks = threads.filter_map(|thread| {
            let stat = fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
            let fields = stat.split_once(&format!("({name}) "))?.1.split(' ');
            Some(fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
        });
        Duration::from_millis(1000 * ticks.sum::<u64>() / rustix::param::clock_ticks_per_second())
    }

    /// Waits until those threads rest, and returns their [time](Self::thread_time).
    pub async fn final_thread_time(&self, name: &str) -> Duration {
        loop {
            let before = self.thread_time(name);
            tokio::time::sleep(Duration::from_millis(300)).await;
            if self.thread_time(name) == before {
                return before;
            }
        }
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        let panicked = log.contains("panicked at");
        if thread::panicking() || panicked {
            let lines: Vec<&str> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
            eprintln!("---- {} (pid {}) ----\n{}", self.name, self.pid(), tail.join("\n"));
        }
        assert!(thread::panicking() || !panicked, "{} panicked", self.name);
    }
}
