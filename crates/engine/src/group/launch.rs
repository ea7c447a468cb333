//! Starts the ranks that run on this host as child processes, and ends them.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{GroupShape, JoinToken};
use crate::EngineOptions;

/// How long ranks that were told to stop get before they are killed.
const GRACE: Duration = Duration::from_secs(1);

/// Dropping it ends the ranks.
pub struct LocalRanks(Vec<Child>);

impl LocalRanks {
    /// Starts `command` once for each config, and writes the config to its standard input.
    pub fn start(command: &mut Command, configs: impl Iterator<Item = RankConfig>) -> io::Result<Self> {
        let mut ranks = Self(Vec::new());
        for config in configs {
            let mut child = command.stdin(Stdio::piped()).spawn()?;
            let input = child.stdin.take();
            ranks.0.push(child);
            let bytes = postcard::to_stdvec(&config).map_err(io::Error::other)?;
            if let Some(mut input) = input {
                input.write_all(&bytes)?;
            }
        }
        Ok(ranks)
    }

    /// The exit status of a rank that has ended, if any has.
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

/// All that a rank's process is told when it starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankConfig {
    /// The leader's address, as `host:port`.
    pub leader: String,
    pub token: JoinToken,
    pub shape: GroupShape,
    pub member: usize,
    /// Whether this rank prints why the group ended. One process on each host does so, and on the leader's host that is
    /// the leader.
    pub reports: bool,
    pub model: PathBuf,
    pub drafter: Option<baton_model::DrafterSource>,
    /// Only a rank that has its own sequences runs a draft model.
    pub draft: Option<PathBuf>,
    pub options: EngineOptions,
    /// If it advertises no address, the rank listens where it reaches the leader from.
    pub transport: baton_transport::TransportConfig,
}

impl RankConfig {
    /// Reads, in the rank's process, what [`LocalRanks::start`] wrote.
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}
