//! One request on any protocol, whose reply moves only as fast as the caller reads it.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use prost::Message;
use reqwest::Method;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use crate::Router;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
    Grpc,
}

/// A message as the body of a gRPC call.
pub fn grpc_body(message: &impl Message) -> Bytes {
    let mut body = vec![0];
    body.extend((message.encoded_len() as u32).to_be_bytes());
    message.encode(&mut body).unwrap();
    body.into()
}

/// An HTTP/2 connection that answers pings. Dropping it hangs up.
pub struct Http2 {
    address: SocketAddr,
    sender: SendRequest<Bytes>,
    connection: JoinHandle<Result<(), h2::Error>>,
}

impl Http2 {
    /// Each stream may get `window` bytes ahead of its reader.
    pub async fn connect(address: SocketAddr, window: u32) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(window).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(socket).await.unwrap();
        Self { address, sender, connection: tokio::spawn(connection) }
    }

    pub fn is_closed(&self) -> bool {
        self.connection.is_finished()
    }

    /// Sends only the headers of a POST.
    pub async fn begin(&self, path: &str) -> (ResponseFuture, SendStream<Bytes>) {
        let is_grpc = path.starts_with("/baton.") || path.starts_with("/grpc.");
        let request = axum::http::Request::post(format!("http://{}{path}", self.address))
            .header("content-type", if is_grpc { "application/grpc" } else { "application/json" });
        self.sender.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), false).unwrap()
    }

    pub async fn post(&self, path: &str, body: Bytes) -> Result<Exchange, Status> {
        let (reply, mut stream) = self.begin(path).await;
        stream.send_data(body, true).map_err(broken)?;
        Exchange::of_stream(reply).await
    }
}

impl Drop for Http2 {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

/// A reply whose headers have come. A gRPC status other than `OK` is an error, and so is a broken reply, as `UNKNOWN`.
pub struct Exchange {
    pub status: u16,
    /// Set if the exchange has an HTTP/2 connection to itself.
    pub connection: Option<Http2>,
    source: Source,
}

enum Source {
    Http1(reqwest::Response),
    Http2(RecvStream),
}

impl Exchange {
    /// Posts on a new connection. `window` is for HTTP/2 and gRPC.
    pub async fn open(
        router: &Router,
        protocol: Protocol,
        path: &str,
        body: Bytes,
        window: u32,
    ) -> Result<Self, Status> {
        let address = match protocol {
            Protocol::Http1 => {
                let reply = router.request(Method::POST, path).body(body).send().await.map_err(broken)?;
                return Ok(Self { status: reply.status().as_u16(), connection: None, source: Source::Http1(reply) });
            }
            Protocol::Http2 => router.http_address,
            Protocol::Grpc => router.grpc_address,
        };
        let connection = Http2::connect(address, window).await;
        let exchange = connection.post(path, body).await?;
        Ok(Self { connection: Some(connection), ..exchange })
    }

    pub async fn of_stream(reply: ResponseFuture) -> Result<Self, Status> {
        let (head, body) = reply.await.map_err(broken)?.into_parts();
        grpc_outcome(&head.headers)?;
        Ok(Self { status: head.status.as_u16(), connection: None, source: Source::Http2(body) })
    }

    /// The next bytes, or `None` at the reply's proper end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Status> {
        let stream = match &mut self.source {
            Source::Http1(reply) => return reply.chunk().await.map_err(broken),
            Source::Http2(stream) => stream,
        };
        let Some(bytes) = stream.data().await.transpose().map_err(broken)? else {
            let trailers = stream.trailers().await.map_err(broken)?;
            return grpc_outcome(&trailers.unwrap_or_default()).map(|()| None);
        };
        stream.flow_control().release_capacity(bytes.len()).map_err(broken)?;
        Ok(Some(bytes))
    }

    pub async fn rest(&mut self) -> Result<Vec<u8>, Status> {
        let mut all = Vec::new();
        while let Some(bytes) = self.chunk().await? {
            all.extend_from_slice(&bytes);
        }
        Ok(all)
    }
}

fn grpc_outcome(headers: &axum::http::HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}

fn broken(error: impl std::fmt::Debug) -> Status {
    Status::unknown(format!("the connection broke: {error:?}"))
}
