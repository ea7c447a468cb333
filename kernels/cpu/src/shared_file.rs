//! Shares a file in memory among one user's processes on a machine, which find it by its name.
//!
//! The name is an abstract Unix socket. Whoever holds the file also holds that socket, and hands both to each process
//! that connects. So the file outlives its maker, goes with its last holder, and leaves nothing to clean up.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, geteuid, getrlimit};

/// Holders that give no answer for this long are taken to be frozen.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(5);

pub struct SharedFile {
    name: String,
    held: Arc<HeldFile>,
    /// Closing the stream ends the thread.
    server: Option<(UnixStream, JoinHandle<()>)>,
}

struct HeldFile {
    file: File,
    listener: UnixListener,
}

enum HolderReply {
    Nobody,
    /// The file's maker is alive, but has not finished it.
    NotYet,
    Here(HeldFile),
}

impl SharedFile {
    /// Opens the file for the packed weights that `key` identifies. No other names are public, so that a caller cannot
    /// have one file serve as weights and as something writable.
    pub fn open_weights(key: u128) -> io::Result<Self> {
        Self::open(&weights_name(key))
    }

    /// Joins the file for those weights if an engine has finished packing them.
    pub fn join_weights(key: u128) -> io::Result<Option<Self>> {
        Self::join(&weights_name(key))
    }

    /// Joins the file of that name, or else makes an empty one. Others wait for a new file until it is
    /// [finished](Self::finish) or dropped.
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        // Growing a file past this limit would end the process with a signal.
        if getrlimit(Resource::Fsize).current.is_some() {
            return Err(io::Error::other("the size of this process's files is limited"));
        }
        let address = address(name);
        let mut answered = Instant::now();
        while answered.elapsed() < REPLY_TIMEOUT {
            match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&address)?) {
                Ok(listener) => {
                    let file = memfd_create(&address, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into();
                    return Self::hold(name, HeldFile { file, listener });
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
            match ask(&address)? {
                HolderReply::Nobody => {}
                HolderReply::NotYet => answered = Instant::now(),
                HolderReply::Here(held) => return Self::hold(name, held),
            }
            thread::sleep(PAUSE);
        }
        Err(timed_out())
    }

    /// Joins the file of that name if there is a finished one.
    fn join(name: &str) -> io::Result<Option<Self>> {
        match ask(&address(name))? {
            HolderReply::Here(held) => Self::hold(name, held).map(Some),
            HolderReply::Nobody | HolderReply::NotYet => Ok(None),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn file(&self) -> &File {
        &self.held.file
    }

    pub fn is_finished(&self) -> bool {
        self.held.is_finished()
    }

    /// Fixes the file's length, and lets others join.
    pub(crate) fn finish(&self) -> io::Result<()> {
        Ok(fcntl_add_seals(self.file(), SealFlags::GROW | SealFlags::SHRINK)?)
    }

    fn hold(name: &str, held: HeldFile) -> io::Result<Self> {
        // Every holder wakes for a connection, and only one gets it.
        held.listener.set_nonblocking(true)?;
        let (held, (open, closed)) = (Arc::new(held), UnixStream::pair()?);
        let thread = thread::Builder::new().name("shared-file".into()).spawn({
            let held = held.clone();
            move || held.serve_until(&closed)
        })?;
        Ok(Self { name: name.into(), held, server: Some((open, thread)) })
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        if let Some((open, thread)) = self.server.take() {
            drop(open);
            let _ = thread.join();
        }
    }
}

impl HeldFile {
    fn is_finished(&self) -> bool {
        fcntl_get_seals(&self.file).is_ok_and(|seals| seals.contains(SealFlags::GROW))
    }

    fn serve_until(&self, closed: &UnixStream) {
        loop {
            let mut events = [PollFd::new(closed, PollFlags::IN), PollFd::new(&self.listener, PollFlags::IN)];
            if poll(&mut events, None).is_ok() && !events[0].revents().is_empty() {
                return;
            }
            match self.listener.accept() {
                // A caller that gets nothing asks again, or does without.
                Ok((caller, _)) => _ = self.send_to(&caller),
                Err(_) => thread::sleep(PAUSE),
            }
        }
    }

    fn send_to(&self, caller: &UnixStream) -> io::Result<()> {
        require_same_user(caller)?;
        if self.is_finished() {
            let files = [self.file.as_fd(), self.listener.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&files));
            net::sendmsg(caller, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        }
        Ok(())
    }
}

pub(crate) fn weights_name(key: u128) -> String {
    format!("weights-{key:032x}")
}

fn address(name: &str) -> String {
    format!("baton-{}-{name}", geteuid().as_raw())
}

fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("its holders gave no answer for {REPLY_TIMEOUT:?}"))
}

/// An abstract socket has no permissions, so any user can connect to it, or take its name first.
fn require_same_user(peer: &UnixStream) -> io::Result<()> {
    if net::sockopt::socket_peercred(peer)?.uid == geteuid() {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::PermissionDenied, "another user has taken its name"))
    }
}

fn ask(address: &str) -> io::Result<HolderReply> {
    let holder =
        UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?);
    // The timeout for writing also bounds the wait to connect.
    holder.set_write_timeout(Some(REPLY_TIMEOUT))?;
    holder.set_read_timeout(Some(REPLY_TIMEOUT))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut exchange = || {
        net::connect(&holder, &SocketAddrUnix::new_abstract_name(address.as_bytes())?)?;
        require_same_user(&holder)?;
        io::Result::Ok(net::recvmsg(&holder, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?)
    };
    match exchange() {
        Ok(received) if received.bytes == 0 => return Ok(HolderReply::NotYet),
        Ok(_) => {}
        Err(error) => {
            use io::ErrorKind::{ConnectionRefused, ConnectionReset, Interrupted, WouldBlock};
            return match error.kind() {
                ConnectionRefused | ConnectionReset | Interrupted => Ok(HolderReply::Nobody),
                WouldBlock => Err(timed_out()),
                _ => Err(error),
            };
        }
    }
    let files: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => Vec::new(),
    };
    let [file, listener] = files.try_into().map_err(|_| io::Error::other("too many files are open"))?;
    Ok(HolderReply::Here(HeldFile { file: OwnedFd::into(file), listener: OwnedFd::into(listener) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unique(label: &str) -> String {
        format!("test-{label}-{}", std::process::id())
    }

    fn length(shared: &SharedFile) -> u64 {
        shared.file().metadata().unwrap().len()
    }

    #[test]
    fn a_file_outlives_its_maker_and_goes_with_its_last_holder() {
        let name = unique("life");
        let maker = SharedFile::open(&name).unwrap();
        maker.file().set_len(7).unwrap();
        assert!(SharedFile::join(&name).unwrap().is_none());
        maker.finish().unwrap();
        let second = SharedFile::open(&name).unwrap();
        drop(maker);
        let third = SharedFile::join(&name).unwrap().unwrap();
        assert_eq!((length(&third), third.is_finished()), (7, true));
        drop((second, third));
        assert!(SharedFile::join(&name).unwrap().is_none());
        assert_eq!(length(&SharedFile::open(&name).unwrap()), 0);
    }

    #[test]
    fn a_waiter_never_gets_an_unfinished_file() {
        for is_finished in [true, false] {
            let name = unique(&format!("wait-{is_finished}"));
            let maker = SharedFile::open(&name).unwrap();
            let waiter = thread::spawn(move || SharedFile::open(&name).unwrap());
            maker.file().set_len(7).unwrap();
            let _kept = is_finished.then(move || maker.finish().map(|()| maker).unwrap());
            assert_eq!(length(&waiter.join().unwrap()), if is_finished { 7 } else { 0 });
        }
    }

    #[test]
    fn a_frozen_holder_is_given_up() {
        let name = unique("frozen");
        let _frozen = UnixListener::bind_addr(&SocketAddr::from_abstract_name(address(&name)).unwrap()).unwrap();
        assert_eq!(SharedFile::open(&name).err().unwrap().kind(), io::ErrorKind::TimedOut);
    }
}
