//! The client that sends a costly request, and judges what comes back.

use std::fmt;
use std::time::Duration;

use baton_tests::{Exchange, Protocol, Router};
use bytes::Bytes;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::case::{Case, Manner};
use super::stage::WRITE_TIMEOUT;

const WINDOW: u32 = 4 << 20;
/// Enough of a reply's end to hold an error event.
const TAIL_BYTES: usize = 8 << 10;

pub enum Outcome {
    Served {
        bytes: usize,
    },
    Refused(String),
    /// The router dropped a client that stalled.
    Dropped,
    HungUp,
    Wrong(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Served { bytes } => write!(formatter, "served {} KiB", bytes.div_ceil(1024)),
            Self::Refused(message) => write!(formatter, "refused: {message:.160}"),
            Self::Dropped => write!(formatter, "dropped"),
            Self::HungUp => write!(formatter, "hung up"),
            Self::Wrong(what) => write!(formatter, "{what:.400}"),
        }
    }
}

pub async fn send(router: &Router, case: &Case, body: Bytes) -> Outcome {
    let stalls = case.wish.manner == Manner::Stalls;
    let window = if stalls { 1 } else { WINDOW };
    let exchange = async {
        let mut exchange = Exchange::open(router, case.protocol, case.dialect.path(), body, window).await?;
        if exchange.status != 200 {
            let error: Value = serde_json::from_slice(&exchange.rest().await?).unwrap_or_default();
            let is_clients = matches!(exchange.status, 400 | 413 | 429);
            return Ok(refusal(is_clients, exchange.status, error["message"].as_str().unwrap_or_default()));
        }
        let first = exchange.chunk().await?.unwrap_or_default();
        Ok(if stalls { stall(&exchange).await } else { read(exchange, case.protocol, &first).await })
    };
    exchange.await.unwrap_or_else(|status: Status| {
        let is_clients = matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted);
        refusal(is_clients, status.code(), status.message())
    })
}

/// A limit is named by its number, its flag or the word itself.
fn refusal(is_clients_error: bool, status: impl fmt::Debug, message: &str) -> Outcome {
    let reason = message.split_once(": ").map_or(message, |(_field, reason)| reason);
    let names_limit = reason.contains(char::is_numeric) || reason.contains("--") || reason.contains("limit");
    match is_clients_error && names_limit {
        true => Outcome::Refused(message.to_owned()),
        false => Outcome::Wrong(format!("not a 4xx that names a limit: {status:?}, {message}")),
    }
}

async fn read(mut exchange: Exchange, protocol: Protocol, first: &[u8]) -> Outcome {
    let (mut bytes, mut tail) = (first.len(), first.to_vec());
    loop {
        match exchange.chunk().await {
            Ok(Some(chunk)) => {
                bytes += chunk.len();
                tail.extend_from_slice(&chunk);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            Ok(None) => break,
            Err(status) => return Outcome::Wrong(format!("an error after a 200: {}", status.message())),
        }
    }
    let tail = String::from_utf8_lossy(&tail);
    let end = if first.starts_with(b"data:") { &["data: [DONE]"][..] } else { &["}", "]"] };
    match tail.split_once("\ndata: {\"error\"").or_else(|| Some(("", tail.strip_prefix("data: {\"error\"")?))) {
        _ if protocol == Protocol::Grpc => Outcome::Served { bytes },
        Some((_, error)) => Outcome::Wrong(format!("an error after a 200{}", error.trim_end())),
        None if end.iter().any(|end| tail.trim_end().ends_with(end)) => Outcome::Served { bytes },
        None => Outcome::Wrong("the reply was cut short".to_owned()),
    }
}

async fn stall(exchange: &Exchange) -> Outcome {
    let Some(connection) = &exchange.connection else {
        // On HTTP/1 the kernel may take the whole reply, and the close cannot be seen without reading.
        sleep(WRITE_TIMEOUT).await;
        return Outcome::HungUp;
    };
    let deadline = Instant::now() + 10 * WRITE_TIMEOUT;
    while !connection.is_closed() {
        if Instant::now() > deadline {
            return Outcome::Wrong("a client that stalled was not dropped".to_owned());
        }
        sleep(Duration::from_millis(50)).await;
    }
    Outcome::Dropped
}
