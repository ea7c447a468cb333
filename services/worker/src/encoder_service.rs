//! An encoder's gRPC service: it checks a call, passes it to the engine thread, and streams the answer.

use std::sync::Arc;

use baton_protocol::Assignment;
use baton_sched::{JobSpec, WorkerModel};
use baton_wire::MAX_MESSAGE_BYTES;
use baton_wire::internal::encoder_server::{Encoder, EncoderServer};
use baton_wire::internal::{EmbeddingPiece, EncodeRequest};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{Semaphore, oneshot};
use tonic::{Request, Response, Status};

use crate::encoders::{EncodeCall, TILES_PER_CALL, cut_pieces};
use crate::images::MediaNews;
use crate::inbox::{EngineInbox, EngineMessage};
use crate::status::{HEARTBEAT, WorkerStatus};

pub struct EncoderService {
    model: Arc<WorkerModel>,
    inbox: EngineInbox,
    status: Arc<WorkerStatus>,
    /// The core bounds the calls that are being worked on. This also counts those whose answers are being sent.
    streams: Arc<Semaphore>,
}

impl EncoderService {
    /// The core has `places` for calls.
    pub fn server(
        model: Arc<WorkerModel>,
        places: usize,
        inbox: EngineInbox,
        status: Arc<WorkerStatus>,
    ) -> EncoderServer<Self> {
        let service = Self { model, inbox, status, streams: Arc::new(Semaphore::new(2 * places)) };
        EncoderServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn check(
        &self,
        EncodeRequest { start, arithmetic, tiles }: EncodeRequest,
    ) -> Result<(JobSpec, Vec<usize>), String> {
        if arithmetic != self.model.arithmetic {
            return Err(format!("its arithmetic is {}", self.model.arithmetic));
        }
        let assignment = Assignment::try_from(start.ok_or("the call has no job")?)?;
        let is_plain = assignment.job.media.len() == 1 && assignment.job.choices.is_empty();
        if !is_plain || !(1..=TILES_PER_CALL).contains(&tiles.len()) || !tiles.is_sorted_by(|a, b| a < b) {
            return Err(format!("a call is for 1 to {TILES_PER_CALL} tiles of one item of media, in rising order"));
        }
        Ok((JobSpec::check(assignment, &self.model)?, tiles.into_iter().map(|tile| tile as usize).collect()))
    }
}

#[tonic::async_trait]
impl Encoder for EncoderService {
    type EncodeStream = BoxStream<'static, Result<EmbeddingPiece, Status>>;

    async fn encode(&self, request: Request<EncodeRequest>) -> Result<Response<Self::EncodeStream>, Status> {
        let permit = self.streams.clone().try_acquire_owned();
        let permit = permit.map_err(|_| Status::resource_exhausted("the encoder has too many open calls"))?;
        let (spec, tiles) = self.check(request.into_inner()).map_err(Status::failed_precondition)?;
        let (reply, answer) = oneshot::channel();
        let call = EncodeCall { spec: Arc::new(spec), tiles, received: self.inbox.now(), reply };
        self.inbox.send(EngineMessage::Media(MediaNews::Called(call)));

        let parts = stream::unfold(Some((answer, self.status.clone())), async |waiting| {
            let (mut answer, status) = waiting?;
            let failure = loop {
                match tokio::time::timeout(HEARTBEAT, &mut answer).await {
                    Ok(Ok(Ok(tiles))) => return Some((stream::iter(cut_pieces(tiles).map(Ok)).boxed(), None)),
                    Ok(Ok(Err(outcome))) => break Status::aborted(outcome.to_string()),
                    Ok(Err(_)) => break Status::unavailable("the encoder is stopping"),
                    Err(_) if status.is_advancing() => {
                        return Some((stream::iter([Ok(EmbeddingPiece::default())]).boxed(), Some((answer, status))));
                    }
                    Err(_) => {}
                }
            };
            Some((stream::iter([Err(failure)]).boxed(), None))
        });
        let metrics = self.status.metrics().clone();
        let count = move |piece: &Result<EmbeddingPiece, Status>| {
            let _held = &permit;
            metrics.embeddings_moved("sent", piece.as_ref().map_or(0, |piece| piece.values.len()));
        };
        Ok(Response::new(parts.flatten().inspect(count).boxed()))
    }
}
