//! A rank's connection to the leader of a group in lockstep.

use std::io;
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use baton_model::{Error, Result};
use parking_lot::Mutex;

use crate::group::lockstep_messages::{LockstepCommand, LockstepReply, RankStatus};
use crate::group::lost;
use crate::group::protocol::{self, HEARTBEAT_INTERVAL, LeaderCommand, RankReply, SILENCE_TIMEOUT};
use crate::group::rank::leader_lost;

/// What the leader asks of a rank's process.
pub enum LeaderEvent {
    /// This may come many times.
    Drain,
    /// All ranks have stopped, or the group has failed. End the process, even if a step is stuck on another rank.
    End(Result<()>),
}

/// All of the rank's threads share it.
pub struct LeaderLine {
    rank: usize,
    stream: Mutex<TcpStream>,
    status: Box<dyn Fn() -> RankStatus + Send + Sync>,
    pub(super) own_progress: OnceLock<Arc<AtomicU64>>,
    /// A rank that waits for another is not stuck, so its health follows the progress of all.
    pub(super) group_progress: Arc<AtomicU64>,
    /// The latest meeting that another rank has called.
    pub(super) called: AtomicU64,
    pub(super) on_call: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl LeaderLine {
    /// Starts the threads that read and that send heartbeats. Also returns where the group's id will arrive.
    pub(super) fn open(
        rank: usize,
        stream: TcpStream,
        status: impl Fn() -> RankStatus + Send + Sync + 'static,
        on_event: impl Fn(LeaderEvent) + Send + 'static,
    ) -> Result<(Arc<Self>, mpsc::Receiver<String>)> {
        stream.set_read_timeout(Some(SILENCE_TIMEOUT)).map_err(leader_lost)?;
        let line = Arc::new(Self {
            rank,
            stream: Mutex::new(stream.try_clone().map_err(leader_lost)?),
            status: Box::new(status),
            own_progress: OnceLock::new(),
            group_progress: Arc::default(),
            called: AtomicU64::new(0),
            on_call: OnceLock::new(),
        });
        let ((begun, begin), reader, reporter) = (mpsc::channel(), line.clone(), line.clone());
        std::thread::spawn(move || on_event(LeaderEvent::End(reader.listen(&stream, &begun, &on_event))));
        std::thread::spawn(move || {
            loop {
                reporter.report();
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok((line, begin))
    }

    /// A failed write needs no answer, since the thread that reads from the leader then ends the rank.
    pub(super) fn tell(&self, reply: LockstepReply) {
        let _ = protocol::send(&self.stream.lock(), &RankReply::Lockstep(reply), &[]);
    }

    /// Sends the rank's status now, ahead of the next heartbeat.
    pub fn report(&self) {
        let progress = self.own_progress.get().map_or(0, |count| count.load(Ordering::Relaxed));
        self.tell(LockstepReply::Status { rank: self.rank, progress, status: (self.status)() });
    }

    pub fn ask_to_drain(&self) {
        self.tell(LockstepReply::Drain);
    }

    /// Says how the rank's worker has ended. The leader answers with [`LeaderEvent::End`].
    pub fn finish(&self, outcome: std::result::Result<(), String>) {
        match outcome {
            Ok(()) => self.tell(LockstepReply::Stopped),
            Err(reason) => _ = protocol::send(&self.stream.lock(), &RankReply::Failed(reason), &[]),
        }
    }

    fn listen(&self, stream: &TcpStream, begin: &mpsc::Sender<String>, on_event: &impl Fn(LeaderEvent)) -> Result<()> {
        loop {
            match protocol::receive(stream).map(|(command, _)| command) {
                Ok(LeaderCommand::Lockstep(LockstepCommand::Begin(id))) => _ = begin.send(id),
                Ok(LeaderCommand::Lockstep(LockstepCommand::Heartbeat(progress))) => {
                    self.group_progress.store(progress, Ordering::Relaxed);
                }
                Ok(LeaderCommand::Lockstep(LockstepCommand::Call(meeting))) => {
                    self.called.store(meeting, Ordering::SeqCst);
                    self.on_call.get().inspect(|wake| wake());
                }
                Ok(LeaderCommand::Lockstep(LockstepCommand::Drain)) => on_event(LeaderEvent::Drain),
                Ok(LeaderCommand::Stop) => return Ok(()),
                Ok(LeaderCommand::Failed(reason)) => return Err(lost("the group has failed", reason)),
                Ok(_) => return Err(lost("the leader", "it spoke out of turn")),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(Error::Peer("the group's leader fell silent".into()));
                }
                Err(error) => return Err(leader_lost(error)),
            }
        }
    }
}
