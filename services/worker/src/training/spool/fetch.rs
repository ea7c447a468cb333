//! Fetches a copy of a checkpoint from one peer.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use baton_wire::internal::weights_spool_client::WeightsSpoolClient;
use baton_wire::internal::{ListSpoolRequest, SendSegmentRequest, SpooledFile};
use baton_wire::{Link, root_cause};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;
use tonic::Status;

use super::folder::create_files;
use super::segments::{FileSegment, SEGMENT_BYTES, SEGMENTS_AT_ONCE, SegmentMover};

const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// This includes the wait behind the segments that the peer sends to others.
pub const SEGMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Fills the empty folder `to`, and gives the path that the bytes took. It blocks on files, so it is for `block_on`.
pub async fn fetch(mover: &SegmentMover, peer: Link, digest: &str, to: &Path) -> Result<Arc<str>> {
    let mut client = WeightsSpoolClient::new(peer);
    let listed = timeout(LIST_TIMEOUT, client.list(ListSpoolRequest { digest: digest.into() })).await;
    let files = listed.context("it does not answer")?.map_err(cause)?.into_inner().files;
    create_files(to, &files)?;

    let mut path_taken = Arc::default();
    for SpooledFile { name, bytes: length } in files {
        let file = Arc::new(File::options().write(true).open(to.join(&name))?);
        let receive = |offset: u64| {
            let bytes = (length - offset).min(SEGMENT_BYTES as u64) as usize;
            let (mut client, digest, name) = (client.clone(), digest.to_owned(), name.clone());
            let ask = move |ticket| async move {
                let request = SendSegmentRequest { digest, name, offset, bytes: bytes as u32, ticket };
                client.send(request).await.map(drop).map_err(cause)
            };
            let received =
                timeout(SEGMENT_TIMEOUT, mover.receive(FileSegment { file: file.clone(), offset, bytes }, ask));
            async { received.await.context("it does not answer")? }
        };
        let mut segments =
            stream::iter((0..length).step_by(SEGMENT_BYTES)).map(receive).buffer_unordered(SEGMENTS_AT_ONCE);
        while let Some(path) = segments.try_next().await? {
            path_taken = path;
        }
    }
    Ok(path_taken)
}

fn cause(status: Status) -> anyhow::Error {
    anyhow!(root_cause(&status))
}
