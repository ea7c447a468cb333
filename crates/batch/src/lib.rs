//! `baton batch`: runs a file of requests in OpenAI's batch format against a router.
//!
//! The output is the only record of what is done. Each of its lines names the input and the line that it answers, so a
//! run that is killed at any moment leaves nothing that could disagree with it.

mod driver;
mod line_set;
mod lines;
mod output;
mod plan;
mod prefix;
mod progress;
mod reply;
mod request;
mod server;
mod sort;
mod window;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::driver::BatchDriver;
use self::output::{OutputFile, ResultLog};
use self::plan::WorkPlan;
use self::progress::BatchProgress;
pub use self::server::BatchEndpoint;
use self::server::BatchServer;
use self::window::{MAX_WINDOW, SendWindow};

/// How requests are sent.
#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Sending")]
pub struct SendArgs {
    /// The priority of every request; lower runs sooner, and other clients have 0 unless they ask
    #[arg(long, default_value_t = 1000, value_name = "N", allow_negative_numbers = true)]
    priority: i32,
    /// Requests that are open at once [default: about twice what the cluster can run]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_WINDOW as i64))]
    concurrency: Option<u32>,
    /// Stop once the router has been away, or has refused every request, for this long
    #[arg(long, default_value_t = 600, value_name = "SECONDS")]
    retry_seconds: u32,
    /// Count an attempt as failed after this long
    #[arg(long, default_value_t = 3600, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    request_timeout_seconds: u32,
}

/// An input and its output. Its methods block, so call them on a thread that may.
pub struct BatchFiles {
    plan: WorkPlan,
    results: ResultLog,
    output: PathBuf,
}

impl BatchFiles {
    /// Reads the input and what earlier runs wrote, and gives each bad line its error line.
    pub fn open(input: &Path, output: &Path, stop: &CancellationToken) -> Result<Self> {
        let source = File::open(input).with_context(|| format!("cannot read {}", input.display()))?;
        let file = OutputFile::lock(output)?;
        // The usual folder for temporary files is often in memory.
        let folder = output.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let mut plan = WorkPlan::read(source, folder, stop).with_context(|| input.display().to_string())?;
        let mut results = file.resume(plan.input)?;
        if results.counts.done > 0 {
            tracing::info!("resuming: {} of {} lines have a result", results.counts.done, plan.input.lines);
        }
        while let Some((line, bad)) = plan.next_bad_line(&results.earlier)? {
            results.record(line, bad.custom_id.as_deref(), &bad.error.into())?;
        }
        Ok(Self { plan, results, output: output.to_owned() })
    }

    pub fn lines_left(&self) -> u64 {
        self.plan.input.lines - self.results.counts.done
    }

    /// Sends the lines that are left. After `stop` it only waits for the requests that are open.
    pub fn send(&mut self, endpoint: BatchEndpoint, args: SendArgs, stop: &CancellationToken) -> Result<()> {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        let server = BatchServer::new(endpoint, args.priority, seconds(args.request_timeout_seconds));
        let progress = BatchProgress::new(self.plan.input.lines, self.results.counts.done);
        let window = SendWindow::new(args.concurrency);
        let driver = BatchDriver::new(&mut self.plan, &mut self.results, server, window, progress);
        Handle::current().block_on(driver.run(seconds(args.retry_seconds), stop))
    }

    /// Reports how the run ended. It fails if lines are left, or if none succeeded.
    pub fn finish(mut self, sent: Result<()>) -> Result<()> {
        let ended = sent.and(self.results.sync());
        let (lines, left, failed) = (self.plan.input.lines, self.lines_left(), self.results.counts.failed);
        let advice = || format!("stopped with {left} of {lines} lines left, which the same command will run");
        ended.with_context(advice)?;
        ensure!(left == 0, advice());
        let output = self.output.display();
        ensure!(failed < lines, "no line succeeded; {output} has the errors, and must be removed to try again");
        tracing::info!("{output} is complete: {} lines succeeded and {failed} failed", lines - failed);
        Ok(())
    }
}
