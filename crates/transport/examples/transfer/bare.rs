//! The least that moves pages over a path: no tickets, no checksums, no commit, and over UCX no sleeping.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use baton_kv::{Arena, PageId};
use baton_transport::Config;
use baton_transport::ucx::{Context, Endpoint, Header, Inventory, Medium, Worker};

const WINDOW: u64 = 16;

pub fn with_page<T>(arena: &Arena, page: PageId, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let start = arena.page(page).expect("a page of the pool");
    // SAFETY: the page lies in the arena, and passes do not overlap.
    work(unsafe { std::slice::from_raw_parts_mut(start, arena.layout().page_bytes()) })
}

fn context(medium: Medium, arena: &Arc<Arena>) -> Result<Arc<Context>> {
    Ok(Arc::new(Context::new(medium, &Inventory::take()?, &Config::default(), arena)?))
}

pub enum Sender {
    Socket(TcpStream),
    Ucx(Endpoint, Medium),
}

impl Sender {
    pub fn connect(medium: Option<Medium>, arena: &Arc<Arena>, address: &[u8]) -> Result<Self> {
        let Some(medium) = medium else {
            let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_le_bytes(address.try_into()?)))?;
            socket.set_nodelay(true)?;
            return Ok(Self::Socket(socket));
        };
        Ok(Self::Ucx(Endpoint::connect(context(medium, arena)?, address, None)?, medium))
    }

    pub fn send(&mut self, arena: &Arena, pages: &[PageId]) -> Result<()> {
        match self {
            Self::Socket(socket) => {
                pages.iter().try_for_each(|&page| with_page(arena, page, |bytes| socket.write_all(bytes)))?;
            }
            Self::Ucx(endpoint, medium) => {
                for &page in pages {
                    with_page(arena, page, |bytes| {
                        bytes.chunks(medium.piece_limit()).try_for_each(|piece| {
                            retire_down_to(endpoint, WINDOW - 1)?;
                            // SAFETY: the arena outlives the endpoint, and the sender's pages never change.
                            anyhow::Ok(unsafe { endpoint.message(Header::default(), piece) }?)
                        })
                    })?;
                }
                retire_down_to(endpoint, 0)?;
            }
        }
        Ok(())
    }
}

fn retire_down_to(endpoint: &mut Endpoint, in_flight: u64) -> Result<()> {
    while endpoint.issued() - endpoint.retired() > in_flight {
        endpoint.progress()?;
    }
    Ok(())
}

pub enum Receiver {
    Socket(TcpStream),
    Ucx(Worker),
}

impl Receiver {
    pub fn listen(medium: Option<Medium>, arena: &Arc<Arena>, tell_address: impl FnOnce(&[u8])) -> Result<Self> {
        let Some(medium) = medium else {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            tell_address(&listener.local_addr()?.port().to_le_bytes());
            return Ok(Self::Socket(listener.accept()?.0));
        };
        let worker = Worker::new(context(medium, arena)?)?;
        tell_address(&worker.address()?);
        Ok(Self::Ucx(worker))
    }

    pub fn receive(&mut self, arena: &Arena, pages: &[PageId]) -> Result<()> {
        match self {
            Self::Socket(socket) => {
                pages.iter().try_for_each(|&page| with_page(arena, page, |bytes| socket.read_exact(bytes)))?;
            }
            Self::Ucx(worker) => {
                let (page_bytes, mut done) = (arena.layout().page_bytes(), 0);
                while done < pages.len() * page_bytes {
                    worker.progress(|_, piece| {
                        let (page, start) = (pages[done / page_bytes], done % page_bytes);
                        with_page(arena, page, |bytes| bytes[start..][..piece.len()].copy_from_slice(piece));
                        done += piece.len();
                    });
                }
            }
        }
        Ok(())
    }
}
