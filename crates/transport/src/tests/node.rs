//! A transport with its memory and its events.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use baton_kv::{KvMemory, KvType, PageId, PageLayout};

use crate::ucx::Medium;
use crate::{Moved, StartError, TransferError, TransferEvent, Transport, TransportConfig, TransportKind};

/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(60);
pub const POOL: u32 = 32;
/// Five pieces in shared memory, the last of them shorter.
pub const PAGE_BYTES: usize = 300_002;

pub type Outcome = Result<Moved, TransferError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Tcp,
    SharedMemory,
    UcxTcp,
    Verbs,
}

impl Path {
    pub const ALL: [Self; 4] = [Self::Tcp, Self::SharedMemory, Self::UcxTcp, Self::Verbs];

    /// The name, or on real NICs its start.
    pub fn name(self) -> &'static str {
        ["tcp", "ucx/sysv", "ucx/tcp", "ucx/rc_"][self as usize]
    }

    pub fn config(self) -> TransportConfig {
        let kind = [TransportKind::Tcp, TransportKind::Ucx, TransportKind::Ucx, TransportKind::Rdma][self as usize];
        TransportConfig { kind, peer_timeout: LONG, ..TransportConfig::default() }
    }

    /// For tests that wait out a silence. Verbs are tested on an emulated machine, which is slow.
    pub fn with_short_timeout(self) -> TransportConfig {
        TransportConfig { peer_timeout: Duration::from_secs(if self == Self::Verbs { 15 } else { 3 }), ..self.config() }
    }

    pub fn media(self) -> &'static [Medium] {
        [&[][..], &[Medium::SharedMemory], &[Medium::Socket], &[Medium::Verbs]][self as usize]
    }
}

pub fn layout(layers: usize, kv_heads: usize, head_bytes: usize) -> PageLayout {
    PageLayout { page_tokens: 1, layers, kv_heads, key_dim: head_bytes / 2, value_dim: 0, kv_type: KvType::Bf16 }
}

pub fn ids(pages: impl IntoIterator<Item = u32>) -> Vec<PageId> {
    pages.into_iter().map(PageId).collect()
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < LONG, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub struct Node {
    pub transport: Transport,
    pub events: Receiver<TransferEvent>,
    pub memory: Arc<KvMemory>,
    mark: u8,
}

impl Node {
    /// Every page starts with contents that only this `mark` and that page have.
    pub fn new(path: Path, mark: u8) -> Self {
        Self::with(path, path.config(), mark)
    }

    pub fn with(path: Path, config: TransportConfig, mark: u8) -> Self {
        Self::sized(path, config, mark, PAGE_BYTES)
    }

    pub fn sized(path: Path, config: TransportConfig, mark: u8, page_bytes: usize) -> Self {
        Self::start(path.media(), config, mark, page_bytes).unwrap()
    }

    pub fn start(media: &[Medium], config: TransportConfig, mark: u8, page_bytes: usize) -> Result<Self, StartError> {
        let memory = KvMemory::host(layout(1, 1, page_bytes), POOL as usize).unwrap();
        Self::over(memory, media, config, mark)
    }

    pub fn over(memory: KvMemory, media: &[Medium], config: TransportConfig, mark: u8) -> Result<Self, StartError> {
        let _ = tracing_subscriber::fmt().with_ansi(false).with_test_writer().try_init();
        let memory = Arc::new(memory);
        for page in 0..POOL {
            let contents = contents(mark, page, memory.layout().page_bytes());
            memory.write(PageId(page)).unwrap().copy_from(0, &contents).unwrap();
        }
        let (announce, events) = channel();
        let transport =
            Transport::start_with(media, config, memory.clone(), Box::new(move |event| drop(announce.send(event))))?;
        Ok(Self { transport, events, memory, mark })
    }

    pub fn event(&self) -> TransferEvent {
        self.events.recv_timeout(LONG).expect("an event")
    }

    #[track_caller]
    pub fn received(&self, expected: u64) -> Outcome {
        match self.event() {
            TransferEvent::Received { id, result } if id == expected => result,
            other => panic!("expected the end of receiving {expected}, not {other:?}"),
        }
    }

    #[track_caller]
    pub fn sent(&self, expected: u64) -> Outcome {
        match self.event() {
            TransferEvent::Sent { id, result } if id == expected => result,
            other => panic!("expected the end of sending {expected}, not {other:?}"),
        }
    }

    pub fn send_all(&self, id: u64, ticket: &[u8], pages: Range<u32>) {
        self.transport.open(id, ticket);
        self.transport.send(id, ids(pages));
        self.transport.commit(id);
    }

    /// Copies `pages` to the same pages of `receiver`, and checks all of it.
    #[track_caller]
    pub fn copy_to(&self, receiver: &Node, id: u64, pages: Range<u32>) -> Moved {
        self.send_all(id, &receiver.transport.accept(id, ids(pages.clone())), pages.clone());
        let moved = self.sent(id).unwrap();
        assert_eq!(receiver.received(id).unwrap(), moved);
        assert!(pages.into_iter().all(|page| receiver.holds(page, self.mark, page)));
        moved
    }

    /// Whether `page` holds what page `source` of the node with `mark` began with.
    pub fn holds(&self, page: u32, mark: u8, source: u32) -> bool {
        self.peek(page) == contents(mark, source, self.memory.layout().page_bytes())
    }

    /// Copies a page past its guards, so that a test can watch a transfer that is under way.
    #[allow(unsafe_code)]
    pub fn peek(&self, page: u32) -> Vec<u8> {
        let length = self.memory.layout().page_bytes();
        assert!(page < POOL);
        // SAFETY: the page lies in the memory. A write may race with the copy, which tests allow for by looking again.
        unsafe { std::slice::from_raw_parts(self.memory.base().add(page as usize * length), length) }.to_vec()
    }

    pub fn is_untouched(&self, pages: impl IntoIterator<Item = u32>) -> bool {
        pages.into_iter().all(|page| self.holds(page, self.mark, page))
    }
}

/// The pattern's length is prime, so a piece at a wrong offset shows.
fn contents(mark: u8, page: u32, length: usize) -> Vec<u8> {
    let pattern: Vec<u8> = [mark, page as u8].into_iter().chain(0..249).collect();
    let mut bytes = pattern.repeat(length.div_ceil(pattern.len()));
    bytes.truncate(length);
    bytes
}
