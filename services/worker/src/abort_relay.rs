//! Passes an abort from one router to all the others, which have no other way to hear of it.

use std::sync::Arc;
use std::time::Duration;

use baton_wire::internal::abort_relay_server::AbortRelay;
use baton_wire::internal::{AbortReceipt, RelayedAbort};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

/// How many aborts may wait for one router. One that is this far behind is frozen, and misses the later ones.
const UNREAD_ABORTS: usize = 256;
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(2);

type ReceiptSender = oneshot::Sender<AbortReceipt>;
type PassedAbort = (Arc<RelayedAbort>, ReceiptSender);

#[derive(Default)]
pub struct AbortRelayService {
    listeners: Mutex<Vec<mpsc::Sender<PassedAbort>>>,
}

struct AbortListener {
    aborts: mpsc::Receiver<PassedAbort>,
    receipts: Streaming<AbortReceipt>,
    /// The caller of the last abort that was sent.
    caller: Option<ReceiptSender>,
}

impl AbortListener {
    async fn next_abort(mut self) -> Option<(Result<RelayedAbort, Status>, Self)> {
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(self.receipts.message().await.ok()??);
        }
        loop {
            let (abort, caller) = tokio::select! {
                passed = self.aborts.recv() => passed?,
                // No receipt is due, so the router has closed the stream.
                _ = self.receipts.message() => return None,
            };
            // Once its call has returned, an abort could hit a new request that has the same id.
            if !caller.is_closed() {
                self.caller = Some(caller);
                return Some((Ok(Arc::unwrap_or_clone(abort)), self));
            }
        }
    }
}

#[tonic::async_trait]
impl AbortRelay for AbortRelayService {
    type ListenStream = BoxStream<'static, Result<RelayedAbort, Status>>;

    async fn listen(&self, call: Request<Streaming<AbortReceipt>>) -> Result<Response<Self::ListenStream>, Status> {
        let (sender, aborts) = mpsc::channel(UNREAD_ABORTS);
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| !listener.is_closed());
        listeners.push(sender);
        let listener = AbortListener { aborts, receipts: call.into_inner(), caller: None };
        Ok(Response::new(stream::unfold(listener, AbortListener::next_abort).boxed()))
    }

    async fn relay(&self, call: Request<RelayedAbort>) -> Result<Response<AbortReceipt>, Status> {
        let abort = Arc::new(call.into_inner());
        let mut receipts = Vec::new();
        for listener in self.listeners.lock().iter() {
            let (caller, receipt) = oneshot::channel();
            if listener.try_send((abort.clone(), caller)).is_ok() {
                receipts.push(timeout(RECEIPT_TIMEOUT, receipt));
            }
        }
        let in_time = join_all(receipts).await.into_iter().flatten().flatten();
        Ok(Response::new(AbortReceipt { aborted: in_time.flat_map(|receipt| receipt.aborted).collect() }))
    }
}
