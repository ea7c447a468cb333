//! The gRPC service: it checks what comes in, and passes it to the engine thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use baton_engine::EngineInfo;
use baton_kv::PageName;
use baton_sched::{Offer, Room};
use baton_text::TextFiles;
use baton_wire::internal::worker_server::{Worker, WorkerServer};
use baton_wire::internal::{
    AdminReply, AdminRequest, DescribeRequest, FilePiece, InspectRequest, Load, OfferReply, Orders, PageOffer,
    ProbeReply, ProbeRequest, Report, TextFilesRequest, WorkerInfo, order,
};
use baton_wire::{MAX_MESSAGE_BYTES, check_pairing};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};

use crate::inbox::{Call, Inbox, Input, Order, SessionId, Wanted};
use crate::probe::Prober;
use crate::request::{Request, room_id};
use crate::status;

const HEARTBEAT: Duration = Duration::from_millis(500);
const FILE_PIECE_BYTES: usize = 1 << 20;
/// Reports that a router may leave unread before its session is dropped.
const UNREAD_REPORTS: usize = 8192;
/// Messages of orders that may wait for the engine. Past it, sessions are not read.
const WAITING_ORDERS: usize = 4096;
/// Offers and admin calls that may be open at once.
const OPEN_CALLS: usize = 8192;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    card: Arc<WorkerInfo>,
    info: Arc<EngineInfo>,
    files: TextFiles,
    inbox: Inbox,
    status: Arc<status::Status>,
    prober: Prober,
    orders: Arc<Semaphore>,
    calls: Semaphore,
    last_id: AtomicU64,
}

impl Service {
    pub fn new(
        card: Arc<WorkerInfo>,
        info: EngineInfo,
        files: TextFiles,
        inbox: Inbox,
        status: Arc<status::Status>,
        prober: Prober,
    ) -> Self {
        let (orders, calls) = (Arc::new(Semaphore::new(WAITING_ORDERS)), Semaphore::new(OPEN_CALLS));
        Self { card, info: Arc::new(info), files, inbox, status, prober, orders, calls, last_id: AtomicU64::new(0) }
    }

    pub fn card(&self) -> Arc<WorkerInfo> {
        self.card.clone()
    }

    pub fn inbox(&self) -> Inbox {
        self.inbox.clone()
    }

    pub fn into_routes(self) -> Routes {
        Routes::new(WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    fn wanted(&self, offer: &PageOffer) -> Result<Wanted, String> {
        if offer.sender_id != self.card.id {
            return Err("another worker now has this address".into());
        }
        let receiver = offer.receiver.as_ref().ok_or("the offer does not describe its worker")?;
        check_pairing(&self.card, receiver).map_err(|mismatch| mismatch.to_string())?;
        let first_page = offer.first_page as usize;
        if offer.room.is_empty() {
            let names = offer.names.as_chunks().0.iter().copied().map(PageName).collect();
            return Ok(Wanted::Prefix { names, first_page });
        }
        Ok(Wanted::Room(Offer { room: Room { id: room_id(&offer.room)?, tokens: offer.tokens as usize }, first_page }))
    }
}

fn stopping() -> Status {
    Status::unavailable("the worker is stopping")
}

fn too_many_calls() -> Status {
    Status::resource_exhausted("the worker has too many open calls")
}

/// Tells the engine when a call is dropped before its answer.
struct Withdrawal<'a>(&'a Inbox, Option<u64>);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.1 {
            self.0.send(Input::Withdrawn(call));
        }
    }
}

#[tonic::async_trait]
impl Worker for Service {
    type TextFilesStream = BoxStream<'static, Result<FilePiece, Status>>;
    type SessionStream = BoxStream<'static, Result<Report, Status>>;

    async fn describe(&self, _: tonic::Request<DescribeRequest>) -> Reply<WorkerInfo> {
        Ok(Response::new(WorkerInfo { role: self.status.load().role, ..WorkerInfo::clone(&self.card) }))
    }

    async fn text_files(&self, _: tonic::Request<TextFilesRequest>) -> Reply<Self::TextFilesStream> {
        let pieces = self.files.files().flat_map(|(name, data)| {
            data.chunks(FILE_PIECE_BYTES).map(move |data| Ok(FilePiece { name: name.into(), data: data.into() }))
        });
        Ok(Response::new(stream::iter(pieces.collect::<Vec<_>>()).boxed()))
    }

    async fn session(&self, request: tonic::Request<Streaming<Orders>>) -> Reply<Self::SessionStream> {
        let session = SessionId(self.new_id());
        let (sender, reports) = mpsc::channel(UNREAD_REPORTS);
        self.inbox.send(Input::Opened(session, sender));

        let (mut incoming, inbox, info, permits) =
            (request.into_inner(), self.inbox.clone(), self.info.clone(), self.orders.clone());
        let card = self.card();
        tokio::spawn(async move {
            while let Ok(Some(Orders { orders })) = incoming.message().await {
                let checked = orders.into_iter().filter_map(|order| match order.kind? {
                    order::Kind::Start(start) => {
                        Some((order.assignment, Order::Start(Request::new(*start, &info, &card).map(Box::new))))
                    }
                    order::Kind::Cancel(cancel) => Some((order.assignment, Order::Cancel { choice: cancel.choice })),
                });
                let checked = checked.collect();
                let Ok(permit) = permits.clone().acquire_owned().await else { break };
                inbox.send(Input::Orders(session, checked, permit));
            }
            inbox.send(Input::Closed(session));
        });

        // The engine's first report must come first: it holds the load and the cache's snapshot.
        let state = (reports, self.status.clone(), false);
        let reports = stream::unfold(state, async |(mut reports, status, greeted)| {
            loop {
                match tokio::time::timeout(HEARTBEAT, reports.recv()).await {
                    Ok(report) => return Some((Ok(report?), (reports, status, true))),
                    Err(_) if greeted && status.is_advancing() => {
                        return Some((Ok(Report::default()), (reports, status, true)));
                    }
                    Err(_) => {}
                }
            }
        });
        Ok(Response::new(reports.boxed()))
    }

    async fn inspect(&self, _: tonic::Request<InspectRequest>) -> Reply<Load> {
        Ok(Response::new(self.status.load()))
    }

    async fn administer(&self, request: tonic::Request<AdminRequest>) -> Reply<AdminReply> {
        let _open = self.calls.try_acquire().map_err(|_| too_many_calls())?;
        let kind =
            request.into_inner().kind.ok_or_else(|| Status::unimplemented("this worker does not know that call"))?;
        let (reply, answer) = oneshot::channel();
        self.inbox.send(Input::Admin(kind, reply));
        Ok(Response::new(answer.await.map_err(|_| stopping())??))
    }

    async fn offer(&self, request: tonic::Request<PageOffer>) -> Reply<OfferReply> {
        let _open = self.calls.try_acquire().map_err(|_| too_many_calls())?;
        let offer = request.into_inner();
        let wanted = self.wanted(&offer).map_err(Status::failed_precondition)?;
        let (id, (reply, answer)) = (self.new_id(), oneshot::channel());
        self.inbox.send(Input::Offered { call: Call { id, reply }, wanted, ticket: offer.ticket });
        let mut withdrawal = Withdrawal(&self.inbox, Some(id));
        let answer = answer.await;
        withdrawal.1 = None;
        answer.map_err(|_| stopping())?.map_err(Status::aborted)?;
        Ok(Response::new(OfferReply {}))
    }

    async fn probe(&self, request: tonic::Request<ProbeRequest>) -> Reply<ProbeReply> {
        self.prober.send(request.into_inner().tickets).await.map(Response::new)
    }
}
