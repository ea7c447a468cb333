//! The least that moves pages over a path: no tickets, no checksums, no commit, and over UCX no sleeping.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use baton_kv::{Arena, PageId};
use baton_transport::TransportConfig;
use baton_transport::ucx::{Inventory, Medium, MessageHeader, UcxContext, UcxEndpoint, UcxWorker};

const WINDOW: u64 = 16;

pub fn with_page<T>(arena: &Arena, page: PageId, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let start = arena.page(page).expect("a page of the pool");
    // SAFETY: the page lies in the arena, and passes do not overlap.
    work(unsafe { std::slice::from_raw_parts_mut(start, arena.layout().page_bytes()) })
}

fn context(medium: Medium) -> Result<Arc<UcxContext>> {
    Ok(Arc::new(UcxContext::for_messages(medium, &Inventory::take()?, &TransportConfig::default())?))
}

/// The socket carries the pages if there is no UCX path, and in any case one byte to say that all have arrived.
pub struct Sender {
    socket: TcpStream,
    ucx: Option<(UcxEndpoint, Medium)>,
}

impl Sender {
    pub fn connect(medium: Option<Medium>, address: &[u8]) -> Result<Self> {
        let (port, worker) = address.split_at(2);
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_le_bytes(port.try_into()?)))?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(medium.is_some())?;
        // SAFETY: the address comes from this program's own receiver.
        let connect = |medium| anyhow::Ok((unsafe { UcxEndpoint::connect(context(medium)?, worker, &[]) }?, medium));
        Ok(Self { socket, ucx: medium.map(connect).transpose()? })
    }

    pub fn send(&mut self, arena: &Arena, pages: &[PageId]) -> Result<()> {
        let Some((endpoint, medium)) = &mut self.ucx else {
            pages.iter().try_for_each(|&page| with_page(arena, page, |bytes| self.socket.write_all(bytes)))?;
            return Ok(self.socket.read_exact(&mut [0])?);
        };
        for &page in pages {
            with_page(arena, page, |bytes| {
                for piece in bytes.chunks(medium.message_limit()) {
                    while endpoint.issued() - endpoint.retired() >= WINDOW {
                        endpoint.progress()?;
                    }
                    // SAFETY: the arena outlives the endpoint, and the sender's pages never change.
                    unsafe { endpoint.message(MessageHeader::default(), piece)? };
                }
                anyhow::Ok(())
            })?;
        }
        while self.socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            endpoint.progress()?;
        }
        Ok(())
    }
}

pub struct Receiver {
    socket: TcpStream,
    worker: Option<UcxWorker>,
}

impl Receiver {
    pub fn listen(medium: Option<Medium>, tell_address: impl FnOnce(&[u8])) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let worker = medium.map(|medium| anyhow::Ok(UcxWorker::new(context(medium)?)?)).transpose()?;
        let address = worker.as_ref().map(UcxWorker::address).transpose()?.unwrap_or_default();
        tell_address(&[&listener.local_addr()?.port().to_le_bytes()[..], &address].concat());
        Ok(Self { socket: listener.accept()?.0, worker })
    }

    pub fn receive(&mut self, arena: &Arena, pages: &[PageId]) -> Result<()> {
        if let Some(worker) = &mut self.worker {
            let (page_bytes, mut done) = (arena.layout().page_bytes(), 0);
            while done < pages.len() * page_bytes {
                worker.progress(|_, piece| {
                    let (page, start) = (pages[done / page_bytes], done % page_bytes);
                    with_page(arena, page, |bytes| bytes[start..][..piece.len()].copy_from_slice(piece));
                    done += piece.len();
                });
            }
        } else {
            pages.iter().try_for_each(|&page| with_page(arena, page, |bytes| self.socket.read_exact(bytes)))?;
        }
        Ok(self.socket.write_all(&[0])?)
    }
}
