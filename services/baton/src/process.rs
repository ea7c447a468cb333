//! What a process needs from the operating system.

use std::fmt::Display;
use std::io::IsTerminal;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Warns in the log, or on standard error in a command such as `download`, which has no log.
pub fn warn(message: impl Display) {
    if tracing::dispatcher::has_been_set() { tracing::warn!("{message}") } else { eprintln!("warning: {message}") }
}

/// Each open stream is a socket, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the open-file limit");
    }
}

/// A token that the first SIGTERM or SIGINT cancels. A second signal ends the process at once.
///
/// If the log goes to a terminal, SIGHUP means that the terminal has closed, and cancels the token too. Otherwise the
/// process only logs SIGHUP, since it may run under `nohup`, or an operator may have meant a reload.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let mut hangup = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    let has_terminal = std::io::stderr().is_terminal();
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            let kind = tokio::select! {
                _ = terminate.recv() => SignalKind::terminate(),
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = hangup.recv() => {
                    if has_terminal {
                        stopping.cancel();
                    } else {
                        tracing::warn!("SIGHUP changes nothing: key and certificate files are reloaded when they change, and all else is read at the start");
                    }
                    continue;
                }
            };
            if stopping.is_cancelled() {
                std::process::exit(128 + kind.as_raw_value());
            }
            if kind == SignalKind::interrupt() {
                tracing::info!("finishing open requests; press Ctrl-C again to stop at once");
            }
            stopping.cancel();
        }
    });
    Ok(stop)
}
