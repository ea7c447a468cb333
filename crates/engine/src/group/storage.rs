//! Whole pages for storage, which the leader puts together from its ranks' slices and cuts up for them.
//!
//! They travel one at a time, on connections and threads of their own, so no step waits for them.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use baton_kv::{KvMemory, PageId, PageLayout, PagePart, PageSlice, WholePages};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::links::{LeaderLinks, loss_of};
use super::protocol;

#[derive(Serialize, Deserialize)]
enum SliceRequest {
    /// The reply's payload is the rank's slice of the page.
    Read(PageId),
    /// The payload is the rank's slice of the page.
    Write(PageId),
}

type SliceReply = Result<(), String>;

/// Answers the leader's requests on a rank, until the connection ends.
pub fn serve_slices(leader: &TcpStream, memory: &Arc<KvMemory>) -> io::Result<()> {
    let mut slice = vec![0; memory.page_bytes()];
    loop {
        let (outcome, payload) = match protocol::receive(leader)? {
            (SliceRequest::Read(page), _) => (memory.read_page(page, &mut slice), &slice[..]),
            (SliceRequest::Write(page), bytes) => (memory.write_page(page, &bytes), &[][..]),
        };
        let reply: SliceReply = outcome.map_err(|error| error.to_string());
        protocol::send(leader, &reply, if reply.is_ok() { payload } else { &[] })?;
    }
}

pub struct RankPages {
    links: Arc<LeaderLinks>,
    page_bytes: usize,
    /// Where each rank's slice lies in a whole page.
    parts: Vec<PagePart>,
    /// Of the ranks that hold the same slice, only the first is read.
    readers: Vec<usize>,
    streams: Mutex<Vec<TcpStream>>,
}

impl RankPages {
    pub fn new(links: Arc<LeaderLinks>, whole: &PageLayout, slices: &[PageSlice], streams: Vec<TcpStream>) -> Self {
        let part = |slice| PageSlice::whole(whole).part(slice, whole.head_bytes()).expect("a slice lies in the page");
        Self {
            links,
            page_bytes: whole.page_bytes(),
            parts: slices.iter().map(part).collect(),
            readers: (0..slices.len()).filter(|&member| !slices[..member].contains(&slices[member])).collect(),
            streams: Mutex::new(streams),
        }
    }

    /// Makes a request of all `members` at once, and returns their payloads. A broken connection fails the group.
    fn ask(
        &self,
        members: &[usize],
        request: &SliceRequest,
        payload: impl Fn(usize) -> Vec<u8>,
    ) -> io::Result<Vec<Vec<u8>>> {
        let lost = |member, error| io::Error::other(self.links.fail(loss_of(member, &error)));
        let streams = self.streams.lock();
        if self.links.has_failed() {
            return Err(io::Error::other("the group has ended"));
        }
        for &member in members {
            protocol::send(&streams[member], request, &payload(member)).map_err(|error| lost(member, error))?;
        }
        // Every reply is read even if one is a refusal, so that the connections stay in step.
        let reply = |&member: &usize| protocol::receive(&streams[member]).map_err(|error| lost(member, error));
        let replies: Vec<(SliceReply, Vec<u8>)> = members.iter().map(reply).collect::<io::Result<_>>()?;
        replies.into_iter().map(|(reply, bytes)| reply.map(|()| bytes).map_err(io::Error::other)).collect()
    }
}

impl WholePages for RankPages {
    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn read_page(&self, page: PageId, to: &mut [u8]) -> io::Result<()> {
        for (&member, slice) in
            self.readers.iter().zip(self.ask(&self.readers, &SliceRequest::Read(page), |_| Vec::new())?)
        {
            let part = self.parts[member];
            if slice.len() != part.bytes() {
                return Err(io::Error::other(format!(
                    "rank {member} gave {} bytes, not {}",
                    slice.len(),
                    part.bytes()
                )));
            }
            part.runs().zip(slice.chunks(part.run_bytes())).for_each(|(run, bytes)| to[run].copy_from_slice(bytes));
        }
        Ok(())
    }

    fn write_page(&self, page: PageId, from: &[u8]) -> io::Result<()> {
        let slice = |member: usize| self.parts[member].runs().map(|run| &from[run]).collect::<Vec<_>>().concat();
        self.ask(&Vec::from_iter(0..self.parts.len()), &SliceRequest::Write(page), slice).map(drop)
    }
}
