//! The spool's gRPC service, for routers and for other workers. No step waits for it.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, ensure};
use baton_wire::internal::weights_spool_server::{self, WeightsSpoolServer};
use baton_wire::internal::{
    FillSpoolReply, FillSpoolRequest, IntroduceReply, IntroduceRequest, ListSpoolReply, ListSpoolRequest,
    SendSegmentReply, SendSegmentRequest,
};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::copies::WeightsSpool;
use super::fetch::SEGMENT_TIMEOUT;
use super::folder::{is_checkpoint_file, list_files};
use super::segments::FileSegment;

/// How many fills may run or wait. A fill goes on when its caller hangs up.
const OPEN_FILLS: usize = 4;
const OPEN_PEER_CALLS: usize = 256;

type SpoolReply<T> = Result<Response<T>, Status>;

pub struct SpoolService {
    spool: Arc<WeightsSpool>,
    fills: Arc<Semaphore>,
    peer_calls: Semaphore,
}

pub fn spool_service(spool: Arc<WeightsSpool>) -> WeightsSpoolServer<SpoolService> {
    let (fills, peer_calls) = (Arc::new(Semaphore::new(OPEN_FILLS)), Semaphore::new(OPEN_PEER_CALLS));
    WeightsSpoolServer::new(SpoolService { spool, fills, peer_calls })
}

impl SpoolService {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&WeightsSpool) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let spool = self.spool.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&spool)).await;
        outcome.map_err(|error| Status::internal(error.to_string()))?.map_err(failed)
    }
}

fn failed(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

fn busy<E>(_: E) -> Status {
    Status::resource_exhausted("the worker's spool has too many open calls")
}

#[tonic::async_trait]
impl weights_spool_server::WeightsSpool for SpoolService {
    async fn introduce(&self, call: Request<IntroduceRequest>) -> SpoolReply<IntroduceReply> {
        self.spool.note_peers(call.into_inner().peers);
        Ok(Response::new(IntroduceReply {}))
    }

    async fn fill(&self, call: Request<FillSpoolRequest>) -> SpoolReply<FillSpoolReply> {
        let open = self.fills.clone().try_acquire_owned().map_err(busy)?;
        let FillSpoolRequest { path, digest, peers } = call.into_inner();
        let fill = move |spool: &WeightsSpool| {
            let _open = open;
            spool.note_peers(peers);
            spool.fill(&path, digest.as_deref())
        };
        Ok(Response::new(FillSpoolReply { digest: self.blocking(fill).await? }))
    }

    async fn list(&self, call: Request<ListSpoolRequest>) -> SpoolReply<ListSpoolReply> {
        let _open = self.peer_calls.try_acquire().map_err(busy)?;
        let list = move |spool: &WeightsSpool| {
            let copy = spool.folder.copy(&call.get_ref().digest)?;
            ensure!(copy.exists(), "it has no copy of those weights");
            list_files(&copy)
        };
        Ok(Response::new(ListSpoolReply { files: self.blocking(list).await? }))
    }

    async fn send(&self, call: Request<SendSegmentRequest>) -> SpoolReply<SendSegmentReply> {
        let _open = self.peer_calls.try_acquire().map_err(busy)?;
        let SendSegmentRequest { digest, name, offset, bytes, ticket } = call.into_inner();
        let open = move |spool: &WeightsSpool| {
            ensure!(is_checkpoint_file(&name), "`{name:.200}` is no file of a checkpoint");
            File::open(spool.folder.copy(&digest)?.join(&name)).with_context(|| format!("cannot open {name:.200}"))
        };
        let segment = FileSegment { file: Arc::new(self.blocking(open).await?), offset, bytes: bytes as usize };
        let sent = timeout(SEGMENT_TIMEOUT, self.spool.mover.send(segment, &ticket)).await;
        sent.context("the segment was not taken in time").flatten().map_err(failed)?;
        Ok(Response::new(SendSegmentReply {}))
    }
}
