//! The gRPC service: it checks what comes in, and passes it to the engine thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use baton_kv::PageName;
use baton_protocol::{Assignment, AssignmentId, Room, TrainingCall};
use baton_sched::{Address, ConnectionId, JobSpec, Offer, Wanted, WorkerInput, WorkerModel};
use baton_text::TextFiles;
use baton_transport::OfferedPart;
use baton_wire::internal::abort_relay_server::AbortRelayServer;
use baton_wire::internal::worker_server::{Worker, WorkerServer};
use baton_wire::internal::{
    AdminReply, AdminRequest, DescribeRequest, FilePiece, InspectRequest, Load, OfferReply, Order, Orders, PageOffer,
    ProbeReply, ProbeRequest, Report, Role, TextFilesRequest, WorkerInfo, admin_request, order,
};
use baton_wire::{MAX_MESSAGE_BYTES, check_pairing, room_id};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};

use crate::abort_relay::AbortRelayService;
use crate::encoder_service::EncoderService;
use crate::inbox::{EngineInbox, EngineMessage, OfferCall};
use crate::peers::with_weights;
use crate::probe::Prober;
use crate::slicing;
use crate::status::{HEARTBEAT, WorkerStatus};
use crate::training::{WeightsSpool, spool_service};

const FILE_PIECE_BYTES: usize = 1 << 20;
/// How many reports a router may leave unread before its connection is dropped.
const UNREAD_REPORTS: usize = 8192;
/// How many messages of orders may wait for the engine. Past that, connections are not read.
const WAITING_ORDERS: usize = 4096;
/// How many offers and admin calls may be open at once.
const OPEN_CALLS: usize = 8192;

type GrpcReply<T> = Result<Response<T>, Status>;

pub struct WorkerService {
    worker: Arc<WorkerInfo>,
    model: Arc<WorkerModel>,
    files: TextFiles,
    inbox: EngineInbox,
    status: Arc<WorkerStatus>,
    prober: Prober,
    spool: Option<Arc<WeightsSpool>>,
    orders: Arc<Semaphore>,
    calls: Semaphore,
    last_id: AtomicU64,
}

impl WorkerService {
    pub fn new(
        worker: Arc<WorkerInfo>,
        model: WorkerModel,
        files: TextFiles,
        inbox: EngineInbox,
        status: Arc<WorkerStatus>,
        prober: Prober,
        spool: Option<Arc<WeightsSpool>>,
    ) -> Self {
        let (orders, calls) = (Arc::new(Semaphore::new(WAITING_ORDERS)), Semaphore::new(OPEN_CALLS));
        Self {
            worker,
            model: Arc::new(model),
            files,
            inbox,
            status,
            prober,
            spool,
            orders,
            calls,
            last_id: AtomicU64::new(0),
        }
    }

    pub fn worker(&self) -> Arc<WorkerInfo> {
        self.worker.clone()
    }

    pub fn inbox(&self) -> EngineInbox {
        self.inbox.clone()
    }

    pub fn into_routes(self) -> Routes {
        let relay = AbortRelayServer::new(AbortRelayService::default()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (spool, places) = (self.spool.clone(), self.worker.max_running as usize);
        let encoder = (self.worker.role() == Role::Encoder)
            .then(|| EncoderService::server(self.model.clone(), places, self.inbox.clone(), self.status.clone()));
        let routes =
            Routes::new(WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES)).add_service(relay);
        let routes = encoder.into_iter().fold(routes, Routes::add_service);
        spool.into_iter().fold(routes, |routes, spool| routes.add_service(spool_service(spool)))
    }

    /// The worker's role and weights may have changed since it started.
    fn description(&self) -> WorkerInfo {
        let load = self.status.load();
        WorkerInfo { role: Role::from(load.role).into(), ..with_weights(&self.worker, &load.weights.digest) }
    }

    fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    fn check_offer(&self, offer: &PageOffer) -> Result<(Offer, Vec<OfferedPart>), String> {
        if offer.sender_id != self.worker.id {
            return Err("another worker now has this address".into());
        }
        let receiver = offer.receiver.as_ref().ok_or("the offer does not describe its worker")?;
        check_pairing(&self.description(), receiver).map_err(|mismatch| mismatch.to_string())?;
        let wanted = if offer.room.is_empty() {
            Wanted::Prefix(offer.names.as_chunks().0.iter().copied().map(PageName).collect())
        } else {
            Wanted::Room(Room { id: room_id(&offer.room)?, tokens: offer.tokens as usize })
        };
        Ok((Offer { wanted, first_page: offer.first_page as usize }, slicing::parts_of(offer, receiver, &self.worker)?))
    }
}

/// Gives `None` for a kind of order that only a later release knows.
fn check_order(order: Order, connection: ConnectionId, model: &WorkerModel, received: Duration) -> Option<WorkerInput> {
    let address = Address { connection, assignment: AssignmentId(order.assignment) };
    Some(match order.kind? {
        order::Kind::Start(start) => {
            let spec = Assignment::try_from(*start).and_then(|assignment| JobSpec::check(assignment, model));
            WorkerInput::Start { address, spec: spec.map(Arc::new), received }
        }
        order::Kind::Cancel(cancel) => WorkerInput::Cancel { address, choice: cancel.choice },
    })
}

fn stopping() -> Status {
    Status::unavailable("the worker is stopping")
}

fn too_many_calls() -> Status {
    Status::resource_exhausted("the worker has too many open calls")
}

/// Tells the engine when a call is dropped before its answer.
struct Withdrawal<'a>(&'a EngineInbox, Option<u64>);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.1 {
            self.0.send(EngineMessage::Withdrawn(call));
        }
    }
}

#[tonic::async_trait]
impl Worker for WorkerService {
    type TextFilesStream = BoxStream<'static, Result<FilePiece, Status>>;
    type SessionStream = BoxStream<'static, Result<Report, Status>>;

    async fn describe(&self, _: tonic::Request<DescribeRequest>) -> GrpcReply<WorkerInfo> {
        Ok(Response::new(self.description()))
    }

    async fn text_files(&self, _: tonic::Request<TextFilesRequest>) -> GrpcReply<Self::TextFilesStream> {
        let pieces = self.files.files().flat_map(|(name, data)| {
            data.chunks(FILE_PIECE_BYTES).map(move |data| Ok(FilePiece { name: name.into(), data: data.into() }))
        });
        Ok(Response::new(stream::iter(pieces.collect::<Vec<_>>()).boxed()))
    }

    async fn session(&self, request: tonic::Request<Streaming<Orders>>) -> GrpcReply<Self::SessionStream> {
        let connection = ConnectionId(self.new_id());
        let (sender, reports) = mpsc::channel(UNREAD_REPORTS);
        self.inbox.send(EngineMessage::Connected(connection, sender));

        let mut incoming = request.into_inner();
        let (inbox, model, permits) = (self.inbox.clone(), self.model.clone(), self.orders.clone());
        tokio::spawn(async move {
            while let Ok(Some(Orders { orders })) = incoming.message().await {
                let inputs = orders
                    .into_iter()
                    .filter_map(|order| check_order(order, connection, &model, inbox.now()))
                    .collect();
                let Ok(permit) = permits.clone().acquire_owned().await else { break };
                inbox.send(EngineMessage::Orders(inputs, permit));
            }
            inbox.send_input(WorkerInput::Disconnected(connection));
        });

        // No heartbeat goes before the engine's first report, which holds the load and the cache's snapshot.
        let state = (reports, self.status.clone(), false);
        let reports = stream::unfold(state, async |(mut reports, status, greeted)| {
            loop {
                match tokio::time::timeout(HEARTBEAT, reports.recv()).await {
                    Ok(report) => return Some((Ok(report?.into()), (reports, status, true))),
                    Err(_) if greeted && status.is_advancing() => {
                        return Some((Ok(Report::default()), (reports, status, true)));
                    }
                    Err(_) => {}
                }
            }
        });
        Ok(Response::new(reports.boxed()))
    }

    async fn inspect(&self, _: tonic::Request<InspectRequest>) -> GrpcReply<Load> {
        Ok(Response::new(self.status.load().into()))
    }

    async fn administer(&self, request: tonic::Request<AdminRequest>) -> GrpcReply<AdminReply> {
        let _open = self.calls.try_acquire().map_err(|_| too_many_calls())?;
        let unknown = || Status::unimplemented("this worker does not know that call");
        let (reply, answer) = oneshot::channel();
        self.inbox.send(match request.into_inner().kind.ok_or_else(unknown)? {
            admin_request::Kind::Training(call) => {
                EngineMessage::Training(Option::<TrainingCall>::from(call).ok_or_else(unknown)?, reply)
            }
            kind => EngineMessage::Admin(kind, reply),
        });
        Ok(Response::new(answer.await.map_err(|_| stopping())??))
    }

    async fn offer(&self, request: tonic::Request<PageOffer>) -> GrpcReply<OfferReply> {
        let _open = self.calls.try_acquire().map_err(|_| too_many_calls())?;
        let offer = request.into_inner();
        let (checked, parts) = self.check_offer(&offer).map_err(Status::failed_precondition)?;
        let (id, (reply, answer)) = (self.new_id(), oneshot::channel());
        self.inbox.send(EngineMessage::Offered(checked, parts, OfferCall { id, reply }));
        let mut withdrawal = Withdrawal(&self.inbox, Some(id));
        let answer = answer.await;
        withdrawal.1 = None;
        answer.map_err(|_| stopping())?.map_err(Status::aborted)?;
        Ok(Response::new(OfferReply {}))
    }

    async fn probe(&self, request: tonic::Request<ProbeRequest>) -> GrpcReply<ProbeReply> {
        self.prober.send(request.into_inner().tickets).await.map(Response::new)
    }
}
