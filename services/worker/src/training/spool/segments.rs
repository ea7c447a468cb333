//! Moves segments of files over the transport, as pages of a small memory that no request uses.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use baton_kv::{KvMemory, KvType, PageId, PageLayout};
use baton_transport::{Moved, TransferError, TransferEvent, Transport, TransportConfig};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::spawn_blocking;

/// Both ends must agree on a page's size, so it is part of the worker protocol.
const PAGE_BYTES: usize = 512 << 10;
const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 16, kv_heads: 4, key_dim: 128, value_dim: 128, kv_type: KvType::Bf16 };
const SEGMENT_PAGES: usize = 16;
pub const SEGMENT_BYTES: usize = SEGMENT_PAGES * PAGE_BYTES;
/// This many segments move at once in each direction.
pub const SEGMENTS_AT_ONCE: usize = 4;

/// A range of an open file.
pub struct FileSegment {
    pub file: Arc<File>,
    pub offset: u64,
    pub bytes: usize,
}

impl FileSegment {
    /// Gives the offset in the file and the length of each page's part.
    fn pieces(&self) -> impl Iterator<Item = (u64, usize)> {
        let piece = |start: usize| (self.offset.saturating_add(start as u64), PAGE_BYTES.min(self.bytes - start));
        (0..self.bytes).step_by(PAGE_BYTES).map(piece)
    }
}

/// The buffers of one direction, each known by its first page.
struct BufferPool {
    free: Mutex<Vec<usize>>,
    turns: Arc<Semaphore>,
}

impl BufferPool {
    fn new(first_page: usize) -> Arc<Self> {
        let free = (0..SEGMENTS_AT_ONCE).map(|index| first_page + index * SEGMENT_PAGES).collect();
        Arc::new(Self { free: Mutex::new(free), turns: Arc::new(Semaphore::new(SEGMENTS_AT_ONCE)) })
    }

    async fn take(self: &Arc<Self>, bytes: usize) -> Result<SegmentBuffer> {
        ensure!((1..=SEGMENT_BYTES).contains(&bytes), "a segment has 1 to {SEGMENT_BYTES} bytes");
        let turn = self.turns.clone().acquire_owned().await?;
        let first = self.free.lock().pop().expect("each turn has a buffer");
        let pages = (first..first + bytes.div_ceil(PAGE_BYTES)).map(|page| PageId(page as u32)).collect();
        Ok(SegmentBuffer { pool: self.clone(), pages, _turn: turn })
    }
}

struct SegmentBuffer {
    pool: Arc<BufferPool>,
    pages: Vec<PageId>,
    _turn: OwnedSemaphorePermit,
}

impl Drop for SegmentBuffer {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.pages[0].index());
    }
}

type SegmentEnd = (SegmentBuffer, Result<Moved, TransferError>);
/// A buffer stays here until its transfer's event, which is the fence, even if nobody waits for that any more.
type OpenSegments = Mutex<HashMap<u64, (SegmentBuffer, oneshot::Sender<SegmentEnd>)>>;

/// Dropping it cancels the transfer.
struct SegmentTransfer<'a> {
    transport: &'a Transport,
    id: u64,
    end: oneshot::Receiver<SegmentEnd>,
}

impl SegmentTransfer<'_> {
    async fn finish(mut self) -> Result<(SegmentBuffer, Moved)> {
        let (buffer, result) = (&mut self.end).await?;
        let moved = result?;
        ensure!(moved.pages == buffer.pages.len(), "the segment is incomplete");
        Ok((buffer, moved))
    }
}

impl Drop for SegmentTransfer<'_> {
    fn drop(&mut self) {
        self.transport.cancel(self.id);
    }
}

pub struct SegmentMover {
    transport: Transport,
    memory: Arc<KvMemory>,
    outgoing: Arc<BufferPool>,
    incoming: Arc<BufferPool>,
    open: Arc<OpenSegments>,
    last_id: AtomicU64,
}

impl SegmentMover {
    pub fn start(config: TransportConfig) -> Result<Self> {
        let pages = SEGMENTS_AT_ONCE * SEGMENT_PAGES;
        let (memory, open) = (Arc::new(KvMemory::host(LAYOUT, 2 * pages)?), Arc::<OpenSegments>::default());
        let ending = open.clone();
        let transport = Transport::start(config, memory.clone(), move |event| {
            let (TransferEvent::Sent { id, result } | TransferEvent::Received { id, result }) = event;
            if let Some((buffer, end)) = ending.lock().remove(&id) {
                let _ = end.send((buffer, result));
            }
        })?;
        let (outgoing, incoming) = (BufferPool::new(0), BufferPool::new(pages));
        Ok(Self { transport, memory, outgoing, incoming, open, last_id: AtomicU64::new(0) })
    }

    /// Sends the segment to the ticket's issuer.
    pub async fn send(&self, segment: FileSegment, ticket: &[u8]) -> Result<()> {
        let (buffer, memory) = (self.outgoing.take(segment.bytes).await?, self.memory.clone());
        let read = move || -> Result<SegmentBuffer> {
            for (&page, (offset, bytes)) in buffer.pages.iter().zip(segment.pieces()) {
                let mut page = memory.write(page)?;
                segment.file.read_exact_at(&mut page.host_mut().context("no host memory")?[..bytes], offset)?;
            }
            Ok(buffer)
        };
        let (transfer, pages) = self.begin(spawn_blocking(read).await??);
        self.transport.open(transfer.id, ticket);
        self.transport.send(transfer.id, pages);
        self.transport.commit(transfer.id);
        transfer.finish().await.map(drop)
    }

    /// Has `ask` take a ticket to the sender, and writes what arrives into the segment. Gives the path that it took.
    pub async fn receive<F: Future<Output = Result<()>>>(
        &self,
        segment: FileSegment,
        ask: impl FnOnce(Vec<u8>) -> F,
    ) -> Result<Arc<str>> {
        let (transfer, pages) = self.begin(self.incoming.take(segment.bytes).await?);
        ask(self.transport.accept(transfer.id, pages)).await?;
        let ((buffer, moved), memory) = (transfer.finish().await?, self.memory.clone());
        let write = move || -> Result<()> {
            for (&page, (offset, bytes)) in buffer.pages.iter().zip(segment.pieces()) {
                segment.file.write_all_at(&memory.read(page)?.host().context("no host memory")?[..bytes], offset)?;
            }
            Ok(())
        };
        spawn_blocking(write).await??;
        Ok(moved.path)
    }

    fn begin(&self, buffer: SegmentBuffer) -> (SegmentTransfer<'_>, Vec<PageId>) {
        let (id, pages, (ended, end)) =
            (self.last_id.fetch_add(1, Ordering::Relaxed), buffer.pages.clone(), oneshot::channel());
        self.open.lock().insert(id, (buffer, ended));
        (SegmentTransfer { transport: &self.transport, id, end }, pages)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use anyhow::bail;
    use baton_transport::TransportKind;

    use super::*;

    #[tokio::test]
    async fn segments_arrive_whole_after_more_failures_than_there_are_buffers() {
        assert_eq!(LAYOUT.page_bytes(), PAGE_BYTES);
        let config = TransportConfig { kind: TransportKind::Tcp, ..TransportConfig::default() };
        let [sender, receiver] = &[(); 2].map(|()| SegmentMover::start(config.clone()).unwrap());
        let contents: Vec<u8> = (0..SEGMENT_BYTES + 3).map(|index| (index % 251) as u8).collect();
        let [from, to] = [(); 2].map(|()| Arc::new(tempfile::tempfile().unwrap()));
        (&*from).write_all(&contents).unwrap();
        let segment =
            |file: &Arc<File>, offset: usize, bytes| FileSegment { file: file.clone(), offset: offset as u64, bytes };
        let copy = async |offset, bytes| {
            let source = segment(&from, offset, bytes);
            receiver
                .receive(segment(&to, offset, bytes), |ticket| async move { sender.send(source, &ticket).await })
                .await
        };

        for _ in 0..2 * SEGMENTS_AT_ONCE {
            assert!(receiver.receive(segment(&to, 0, 1), |_| async { bail!("the peer is gone") }).await.is_err());
            assert!(sender.send(segment(&from, 0, 1), b"no ticket").await.is_err());
            assert!(copy(contents.len(), 1).await.is_err());
        }
        assert!(copy(0, 0).await.is_err() && copy(0, SEGMENT_BYTES + 1).await.is_err());
        tokio::try_join!(copy(0, SEGMENT_BYTES), copy(SEGMENT_BYTES, 3)).unwrap();
        let mut arrived = vec![0; contents.len()];
        to.read_exact_at(&mut arrived, 0).unwrap();
        assert!(arrived == contents && to.metadata().unwrap().len() == contents.len() as u64);
    }
}
