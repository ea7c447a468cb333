//! What the leader and its ranks say to each other. All of them run one version of Baton.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use baton_model::ExpertWork;
use baton_protocol::{AdapterId, MemoryParts, RowOutput, TileRows, TileSlice};
use baton_transport::{TransferCommand, TransferReport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::delta::PackedStep;
use super::lockstep_messages::{LockstepCommand, LockstepReply};
use super::{GroupShape, JoinToken};
use crate::EngineInfo;

/// A rank reports this often, whatever it is doing.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// After this much silence from one rank, the group is dead.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the hosts of a group wait for each other at the start. Some may still be downloading the model.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_GREETING_BYTES: u64 = 1024;
const MAX_FRAME_BYTES: u64 = 1 << 32;

/// The first message on every connection, to the leader or to another rank.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: String,
    pub token: JoinToken,
    pub shape: GroupShape,
    pub member: usize,
    /// Where this rank takes connections from the others.
    pub address: SocketAddr,
}

#[derive(Serialize, Deserialize)]
pub enum LeaderCommand {
    /// Every rank's address, and the token with which ranks connect to each other, and again to the leader for storage.
    Roster(Vec<SocketAddr>, JoinToken),
    Refused(String),
    Step(PackedStep),
    LoadAdapter(AdapterId, PathBuf),
    UnloadAdapter(AdapterId),
    Stop,
    /// The group has failed, for this reason.
    Failed(String),
    /// Runs a slice of the vision encoder. Only the first stage gets it.
    Encode(TileSlice),
    /// The leader now waits until this many steps have been answered in all. Until then, a rank whose device takes
    /// several steps keeps listening for the next.
    Complete(u64),
    /// This is obeyed at once, even during a step.
    Transfer(TransferCommand),
    /// Prepares the weights in a folder, beside the steps. `None` discards them, and gets no reply.
    Prepare(Option<PathBuf>),
    /// Changes to the prepared weights, which have this fingerprint.
    Commit(String),
    Release(MemoryParts),
    Resume(MemoryParts),
    Lockstep(LockstepCommand),
}

#[derive(Serialize, Deserialize)]
pub enum RankReply {
    /// The engine's progress counter.
    Heartbeat(u64),
    /// A rank that holds whole experts sends this with each heartbeat.
    Experts(ExpertWork),
    Loaded(Box<EngineInfo>),
    Transfer(TransferReport),
    /// Only the last stage's first rank gives outputs. An error means that the step was refused.
    Stepped(Result<Vec<Vec<RowOutput>>, String>),
    Adapter(Result<[u8; 32], String>),
    Failed(String),
    /// Only the first rank gives embeddings.
    Encoded(Option<TileRows>),
    /// The fingerprint of the prepared weights, or why they were refused.
    Prepared(Result<String, String>),
    Committed,
    /// What is released now, and why that is not what was asked for.
    Memory(MemoryParts, Option<String>),
    Lockstep(LockstepReply),
}

pub fn send(stream: &TcpStream, message: &impl Serialize, payload: &[u8]) -> io::Result<()> {
    send_encoded(stream, &encode(message, payload)?, payload)
}

/// Encodes all of a frame that comes before its payload.
pub fn encode(message: &impl Serialize, payload: &[u8]) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 16]).map_err(io::Error::other)?;
    let lengths = [frame.len() - 16, payload.len()].map(|length| (length as u64).to_le_bytes());
    frame[..16].copy_from_slice(lengths.as_flattened());
    Ok(frame)
}

pub fn send_encoded(mut stream: &TcpStream, frame: &[u8], payload: &[u8]) -> io::Result<()> {
    stream.write_all(frame)?;
    stream.write_all(payload)
}

pub fn receive<T: DeserializeOwned>(stream: &TcpStream) -> io::Result<(T, Vec<u8>)> {
    receive_at_most(stream, MAX_FRAME_BYTES)
}

fn receive_at_most<T: DeserializeOwned>(stream: &TcpStream, limit: u64) -> io::Result<(T, Vec<u8>)> {
    let mut lengths = [[0; 8]; 2];
    read(stream, lengths.as_flattened_mut())?;
    let [message, payload] = lengths.map(u64::from_le_bytes);
    if message.saturating_add(payload) > limit {
        return Err(io::Error::other("a message is too long"));
    }
    let (mut message, mut payload) = (vec![0; message as usize], vec![0; payload as usize]);
    read(stream, &mut message)?;
    read(stream, &mut payload)?;
    Ok((postcard::from_bytes(&message).map_err(io::Error::other)?, payload))
}

fn read(mut stream: &TcpStream, bytes: &mut [u8]) -> io::Result<()> {
    stream.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => io::Error::other("its process ended"),
        _ => error,
    })
}

/// Takes the next connection that shows `token`. `check` is called while waiting, and can end the wait.
pub fn accept(
    listener: &TcpListener,
    token: JoinToken,
    deadline: Instant,
    mut check: impl FnMut() -> io::Result<()>,
) -> io::Result<(TcpStream, Greeting)> {
    listener.set_nonblocking(true)?;
    while Instant::now() < deadline {
        check()?;
        let Ok((stream, _)) = listener.accept() else {
            std::thread::sleep(Duration::from_millis(2));
            continue;
        };
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE_TIMEOUT))?;
        match receive_at_most::<Greeting>(&stream, MAX_GREETING_BYTES) {
            Ok((greeting, _)) if token.matches(greeting.token) => return Ok((stream, greeting)),
            Ok(_) => {
                _ = send(&stream, &LeaderCommand::Refused("its cluster secret or --group-revision differs".into()), &[])
            }
            Err(_) => {}
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
