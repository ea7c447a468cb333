//! The link to one of Baton's own workers. No other part of the router knows the workers' protobuf messages.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use anyhow::{Context as _, anyhow, ensure};
use async_trait::async_trait;
use baton_protocol::{AbortScope, AdminCall, AdminReply, AssignmentId, Load, Order, Report};
use baton_text::TextFiles;
use baton_wire::internal::abort_relay_client::AbortRelayClient;
use baton_wire::internal::adapter_folder_client::AdapterFolderClient;
use baton_wire::internal::weights_spool_client::WeightsSpoolClient;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::{Link, MAX_MESSAGE_BYTES, Security, check_protocol, internal as proto, root_cause};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use hyper::body::{Body, Frame};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Code, Status};
use tower::ServiceExt;

use super::link::{
    AbortHandler, AdminCallError, Heartbeat, OrderQueue, ReportStream, SpoolFill, WorkerDescription, WorkerLink,
    promptly,
};
use super::model_settings::{settings_key, version_id};
use crate::blocking::poll_aside;

const ORDERS_PER_MESSAGE: usize = 64;
const MAX_TEXT_BYTES: usize = 256 << 20;
/// Decoding a report of more than this many bytes would hold up the thread's other tasks.
const LARGE_REPORT_BYTES: usize = 256 << 10;

pub struct GrpcLink(Link);

impl GrpcLink {
    pub fn open(security: &Security, address: &str) -> anyhow::Result<Arc<dyn WorkerLink>> {
        Ok(Arc::new(Self(security.connect(address)?)))
    }

    fn client(&self) -> WorkerClient<Link> {
        WorkerClient::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn relay_client(&self) -> AbortRelayClient<Link> {
        AbortRelayClient::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[async_trait]
impl WorkerLink for GrpcLink {
    async fn describe(&self) -> anyhow::Result<WorkerDescription> {
        let info = self.client().describe(proto::DescribeRequest {}).await.map_err(cause)?.into_inner();
        check_protocol(info.protocol)?;
        let generation_settings = generation_settings(&info).context("it does not describe its model")?;
        Ok(WorkerDescription { info: info.into(), generation_settings })
    }

    async fn text_files(&self) -> anyhow::Result<TextFiles> {
        let reply = promptly(self.client().text_files(proto::TextFilesRequest {})).await?;
        let (mut stream, mut pieces, mut bytes) = (reply.map_err(cause)?.into_inner(), Vec::new(), 0);
        while let Some(piece) = promptly(stream.message()).await?.map_err(cause)? {
            bytes += piece.name.len() + piece.data.len() + 1;
            ensure!(bytes <= MAX_TEXT_BYTES, "they are larger than {MAX_TEXT_BYTES} bytes");
            pieces.push((piece.name, piece.data));
        }
        Ok(TextFiles::from_pieces(pieces))
    }

    async fn connect(&self, orders: OrderQueue, heartbeat: Heartbeat) -> anyhow::Result<ReportStream> {
        let batches = UnboundedReceiverStream::new(orders).ready_chunks(ORDERS_PER_MESSAGE).map(encode_orders);
        let report_bytes = Arc::new(AtomicUsize::new(0));
        let watched = self.0.clone().map_response({
            let bytes = report_bytes.clone();
            move |response: hyper::Response<_>| response.map(|body| ReportBody { body, heartbeat, bytes })
        });
        let mut client = WorkerClient::new(watched).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let messages = client.session(batches).await.map_err(cause)?.into_inner();
        let mut reports = messages.map(|message| message.map(Report::from).map_err(cause));
        let poll_report = move |context: &mut Context| {
            // A report is decoded in the poll that brings its last bytes.
            let is_large = report_bytes.load(Ordering::Relaxed) > LARGE_REPORT_BYTES;
            let report = ready!(poll_aside(is_large, || reports.poll_next_unpin(context)));
            report_bytes.store(0, Ordering::Relaxed);
            Poll::Ready(report)
        };
        Ok(stream::poll_fn(poll_report).boxed())
    }

    async fn inspect(&self) -> anyhow::Result<Load> {
        Ok(self.client().inspect(proto::InspectRequest {}).await.map_err(cause)?.into_inner().into())
    }

    async fn administer(&self, call: AdminCall) -> Result<AdminReply, AdminCallError> {
        match self.client().administer(proto::AdminRequest::from(call)).await {
            Ok(reply) => Ok(reply.into_inner().into()),
            Err(status) => Err(admin_error(status)),
        }
    }

    async fn introduce_peers(&self, peers: Vec<String>) -> Result<bool, AdminCallError> {
        match WeightsSpoolClient::new(self.0.clone()).introduce(proto::IntroduceRequest { peers }).await {
            Err(status) if status.code() == Code::Unimplemented => Ok(false),
            reply => reply.map(|_| true).map_err(admin_error),
        }
    }

    async fn fill_spool(&self, fill: SpoolFill) -> Result<Option<String>, AdminCallError> {
        let request = proto::FillSpoolRequest { path: fill.path, digest: fill.digest, peers: fill.peers };
        Ok(WeightsSpoolClient::new(self.0.clone()).fill(request).await.map_err(admin_error)?.into_inner().digest)
    }

    async fn find_adapter(&self, name: &str) -> anyhow::Result<Option<String>> {
        match AdapterFolderClient::new(self.0.clone()).find(proto::FindAdapterRequest { name: name.into() }).await {
            Ok(reply) => Ok(reply.into_inner().base_model),
            Err(status) if status.code() == Code::Unimplemented => Ok(None),
            Err(status) => Err(cause(status)),
        }
    }

    async fn relay_abort(&self, id: u64, scope: AbortScope) -> anyhow::Result<Vec<String>> {
        let AbortScope { request_ids, all, owner } = scope;
        let receipt = self.relay_client().relay(proto::RelayedAbort { id, request_ids, all, owner }).await;
        Ok(receipt.map_err(cause)?.into_inner().aborted)
    }

    async fn listen_for_aborts(&self, handler: AbortHandler) -> anyhow::Result<BoxFuture<'static, ()>> {
        let (receipts, queue) = mpsc::channel(1);
        let mut aborts = self.relay_client().listen(ReceiverStream::new(queue)).await.map_err(cause)?.into_inner();
        Ok(Box::pin(async move {
            while let Ok(Some(proto::RelayedAbort { id, request_ids, all, owner })) = aborts.message().await {
                let aborted = handler(id, AbortScope { request_ids, all, owner });
                if receipts.send(proto::AbortReceipt { aborted }).await.is_err() {
                    break;
                }
            }
        }))
    }
}

/// Workers may differ in where they keep the model, what else they call it and how much context they allow. Its
/// experts follow from its weights, and workers of earlier releases do not list them.
fn generation_settings(info: &proto::WorkerInfo) -> Option<Vec<u8>> {
    let model = proto::Model { source: String::new(), aliases: Vec::new(), max_length: 0, ..info.model.clone()? };
    Some(proto::Model { experts: None, ..model }.encode_to_vec())
}

/// Gives the id that routers give this worker's version, unless they would have to fetch its files for that.
pub fn version_id_of(info: &proto::WorkerInfo) -> Option<String> {
    let key = settings_key(&info.text_digest, &generation_settings(info)?);
    (!info.text_digest.is_empty()).then_some(version_id(&info.pairing.as_ref()?.weights, &key))
}

fn encode_orders(orders: Vec<(AssignmentId, Order)>) -> proto::Orders {
    let encode = |(id, order): (AssignmentId, Order)| proto::Order { assignment: id.0, kind: Some(order.into()) };
    proto::Orders { orders: orders.into_iter().map(encode).collect() }
}

fn admin_error(status: Status) -> AdminCallError {
    match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition => AdminCallError::Rejected(root_cause(&status)),
        Code::Internal => AdminCallError::Failed(root_cause(&status)),
        _ => AdminCallError::Unreachable(root_cause(&status)),
    }
}

fn cause(status: Status) -> anyhow::Error {
    anyhow!(root_cause(&status))
}

/// The body of the report stream. Each piece of it counts as a heartbeat.
struct ReportBody<B> {
    body: B,
    heartbeat: Heartbeat,
    /// The bytes that have come since the last whole report.
    bytes: Arc<AtomicUsize>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for ReportBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.heartbeat.beat();
        if let Some(Ok(frame)) = &frame {
            self.bytes.fetch_add(frame.data_ref().map_or(0, Bytes::len), Ordering::Relaxed);
        }
        Poll::Ready(frame)
    }
}
