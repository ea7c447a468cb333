//! The leader's connections to its ranks, which fail as a whole when any one does.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use baton_model::{Error, Result};
use baton_transport::{RankAgents, ReportCallback, TransferCommand};
use parking_lot::Mutex;

use super::protocol::{self, HEARTBEAT_INTERVAL, LeaderCommand, RankReply};
use crate::expert_meter::ExpertMeter;

pub struct LeaderLinks {
    streams: Vec<TcpStream>,
    /// This is held while a command is written, so that no other is written into the middle of it.
    writing: Mutex<()>,
    pub progress: Arc<AtomicU64>,
    pub expert_meter: ExpertMeter,
    /// This is set before any rank is given a transfer.
    on_report: OnceLock<ReportCallback>,
    /// Only the first failure is kept, since the others follow from it.
    failure: OnceLock<String>,
    on_failure: Box<dyn Fn(&str) + Send + Sync>,
}

impl LeaderLinks {
    pub fn new(streams: Vec<TcpStream>, on_failure: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        let (writing, progress, expert_meter, on_report, failure) = Default::default();
        Self { streams, writing, progress, expert_meter, on_report, failure, on_failure }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn fail(&self, reason: String) -> Error {
        if self.failure.set(reason).is_ok() {
            // A write that is stuck on a frozen rank ends only with the shutdown.
            self.send_last(&LeaderCommand::Failed(self.failure.wait().clone()));
            for stream in &self.streams {
                let _ = stream.shutdown(Shutdown::Both);
            }
            (self.on_failure)(self.failure.wait());
        }
        Error::Peer(self.failure.wait().clone())
    }

    /// Stops the ranks. From here on, one that leaves is no failure.
    pub fn stop(&self) {
        if self.failure.set("the group has stopped".into()).is_ok() {
            self.send_last(&LeaderCommand::Stop);
        }
    }

    /// Sends every rank its last command, without waiting long for one that is frozen.
    fn send_last(&self, command: &LeaderCommand) {
        let Some(_turn) = self.writing.try_lock_for(HEARTBEAT_INTERVAL) else { return };
        for stream in &self.streams {
            let _ =
                stream.set_write_timeout(Some(HEARTBEAT_INTERVAL)).and_then(|()| protocol::send(stream, command, &[]));
        }
    }

    pub fn send(&self, members: Range<usize>, command: &LeaderCommand) -> Result<()> {
        let frame = protocol::encode(command, &[]);
        let frame = frame.map_err(|error| self.fail(format!("cannot encode a command: {error}")))?;
        for member in members {
            let turn = self.writing.lock();
            let sent = protocol::send_encoded(&self.streams[member], &frame, &[]);
            drop(turn);
            sent.map_err(|error| self.fail(format!("lost rank {member}: {error}")))?;
        }
        Ok(())
    }

    pub fn broadcast(&self, command: &LeaderCommand) -> Result<()> {
        self.send(0..self.streams.len(), command)
    }

    /// Reads one rank's replies until it fails, and returns the reason. It waits for nothing else, so ranks can always
    /// write.
    pub fn listen(
        &self,
        member: usize,
        replies: &mpsc::Sender<RankReply>,
        prepared: &mpsc::Sender<Result<String, String>>,
    ) -> String {
        let mut progress = 0;
        loop {
            match protocol::receive(&self.streams[member]).map(|(reply, _)| reply) {
                Ok(RankReply::Heartbeat(count)) => {
                    self.progress.fetch_add(count.saturating_sub(progress), Ordering::Relaxed);
                    progress = count;
                }
                Ok(RankReply::Experts(work)) => self.expert_meter.record(member, work),
                Ok(RankReply::Transfer(report)) => match self.on_report.get() {
                    Some(on_report) => on_report(report),
                    None => return format!("rank {member} spoke out of turn"),
                },
                Ok(RankReply::Failed(reason)) => return format!("rank {member}: {reason}"),
                Ok(RankReply::Prepared(answer)) => _ = prepared.send(answer),
                Ok(reply) => _ = replies.send(reply),
                Err(error) => return loss_of(member, &error),
            }
        }
    }

    /// Connects the worker's transport to those of the ranks. Call it once.
    pub fn agents(self: &Arc<Self>, on_report: ReportCallback) -> io::Result<RemoteAgents> {
        self.on_report.get_or_init(|| on_report);
        let (links, (orders, queue)) = (self.clone(), mpsc::channel::<(usize, TransferCommand)>());
        let relay = move || {
            queue.iter().try_for_each(|(rank, command)| links.send(rank..rank + 1, &LeaderCommand::Transfer(command)))
        };
        std::thread::Builder::new().name("kv-orders".into()).spawn(relay)?;
        Ok(RemoteAgents(orders))
    }
}

/// Says why a read from a rank failed.
pub fn loss_of(member: usize, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::WouldBlock => format!("rank {member} fell silent"),
        _ => format!("lost rank {member}: {error}"),
    }
}

/// Queues commands for a thread that writes them, so that a frozen rank holds up no caller. Each answers to a transfer,
/// and the scheduler bounds those.
pub struct RemoteAgents(mpsc::Sender<(usize, TransferCommand)>);

impl RankAgents for RemoteAgents {
    fn order(&self, rank: usize, command: TransferCommand) {
        // If the thread is gone, so is the group.
        let _ = self.0.send((rank, command));
    }
}
