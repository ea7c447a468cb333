//! The ranks that run on this host, as child processes.

use std::io::{self, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::RankConfig;

/// How long ranks that were told to stop get before they are killed.
const GRACE: Duration = Duration::from_secs(1);

/// Dropping it ends the ranks.
pub struct LocalRanks(Vec<Child>);

impl LocalRanks {
    /// Starts `command` for each assignment, and writes that to its standard input.
    pub fn start(command: &mut Command, configs: impl Iterator<Item = RankConfig>) -> io::Result<Self> {
        let mut ranks = Self(Vec::new());
        for config in configs {
            let mut child = command.stdin(Stdio::piped()).spawn()?;
            let input = child.stdin.take();
            ranks.0.push(child);
            let bytes = postcard::to_stdvec(&config).map_err(io::Error::other)?;
            input.map_or(Ok(()), |mut input| input.write_all(&bytes))?;
        }
        Ok(ranks)
    }

    /// How the first rank to end did so.
    pub fn ended(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.iter_mut().find_map(|child| child.try_wait().transpose()).transpose()
    }
}

impl Drop for LocalRanks {
    fn drop(&mut self) {
        let deadline = Instant::now() + GRACE;
        for child in &mut self.0 {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            // It may have ended already.
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl RankConfig {
    /// In the rank's process: what [`LocalRanks::start`] wrote.
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}
