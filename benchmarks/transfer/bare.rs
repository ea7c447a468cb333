//! The least that moves pages over a path: no tickets, no checksums, no commit, and over UCX no sleeping.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use baton_kv::{KvMemory, PageId};
use baton_transport::TransportConfig;
use baton_transport::ucx::{Inventory, Medium, MessageHeader, UcxContext, UcxEndpoint, UcxWorker, message_context};

const WINDOW: u64 = 16;
const ON_HOST: &str = "the pages are in host memory";

fn context(medium: Medium) -> Result<Arc<UcxContext>> {
    Ok(Arc::new(message_context(medium, &Inventory::take()?, &TransportConfig::default())?))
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

    pub fn send(&mut self, memory: &Arc<KvMemory>, pages: &[PageId]) -> Result<()> {
        let Some((endpoint, medium)) = &mut self.ucx else {
            for &page in pages {
                self.socket.write_all(memory.read(page)?.host().expect(ON_HOST))?;
            }
            return Ok(self.socket.read_exact(&mut [0])?);
        };
        for &page in pages {
            for piece in memory.read(page)?.host().expect(ON_HOST).chunks(medium.message_limit()) {
                while endpoint.issued() - endpoint.retired() >= WINDOW {
                    endpoint.progress()?;
                }
                // SAFETY: the memory outlives the endpoint, and the sender's pages never change.
                unsafe { endpoint.message(MessageHeader::default(), piece)? };
            }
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

    pub fn receive(&mut self, memory: &Arc<KvMemory>, pages: &[PageId]) -> Result<()> {
        if let Some(worker) = &mut self.worker {
            let (page_bytes, mut done) = (memory.layout().page_bytes(), 0);
            while done < pages.len() * page_bytes {
                worker.progress(|_, piece| {
                    let (page, start) = (pages[done / page_bytes], done % page_bytes);
                    memory.write(page).expect("passes do not overlap").copy_from(start, piece).expect(ON_HOST);
                    done += piece.len();
                });
            }
        } else {
            for &page in pages {
                self.socket.read_exact(memory.write(page)?.host_mut().expect(ON_HOST))?;
            }
        }
        Ok(self.socket.write_all(&[0])?)
    }
}
