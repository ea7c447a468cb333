//! Accepting connections and bounding what each can hold: a slot, time to send a request, and time to read a reply.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use baton_wire::Watched;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::error::{ApiError, Kind};

/// Connections past the limit that are still told so. Beyond these, they are just closed.
const OVERFLOW_CONNECTIONS: usize = 256;
const OVERFLOW_LIFETIME: Duration = Duration::from_secs(2);
/// A client that takes no byte for this long is disconnected, which cancels its requests.
const WRITE_STALL: Duration = Duration::from_secs(60);
const MAX_HEADER_BYTES: u32 = 64 << 10;
const MAX_HTTP2_STREAMS: u32 = 4096;

/// One listening port's settings, shared by its connections.
pub struct Port {
    pub routes: Router,
    /// Answers the connections that exceed `max_connections`.
    pub overflow: Router,
    pub tls: Option<Watched<ServerConfig>>,
    pub max_connections: usize,
    pub read_timeout: Duration,
    pub shutdown: CancellationToken,
}

impl Port {
    /// Accepts until shutdown. Open connections then finish their requests as tasks of `connections`.
    pub async fn accept(self, listener: TcpListener, connections: &TaskTracker) {
        let slots = Arc::new(Semaphore::new(self.max_connections));
        let overflow_slots = Arc::new(Semaphore::new(OVERFLOW_CONNECTIONS));
        let port = Arc::new(self);
        while let Some(accepted) = port.shutdown.run_until_cancelled(listener.accept()).await {
            let socket = match accepted {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let port = port.clone();
            if let Ok(slot) = slots.clone().try_acquire_owned() {
                connections.spawn(async move {
                    port.serve(socket, &port.routes).await;
                    drop(slot);
                });
            } else if let Ok(slot) = overflow_slots.clone().try_acquire_owned() {
                connections.spawn(async move {
                    let _ = timeout(OVERFLOW_LIFETIME, port.serve(socket, &port.overflow)).await;
                    drop(slot);
                });
            }
        }
    }

    async fn serve(&self, socket: TcpStream, routes: &Router) -> Option<()> {
        tune(&socket).ok()?;
        // The rarer kinds of connection are boxed, so that the commonest does not carry their size.
        if let Some(tls) = &self.tls {
            return Box::pin(self.serve_tls(tls, socket, routes)).await;
        }
        let mut start = [0; 2];
        self.opening(socket.peek(&mut start)).await?;
        // No HTTP/1 method that we serve starts like the HTTP/2 preface.
        if &start == b"PR" {
            Box::pin(self.serve_http2(socket, routes)).await;
        } else {
            self.serve_http1(socket, routes).await;
        }
        Some(())
    }

    async fn serve_tls(&self, tls: &Watched<ServerConfig>, socket: TcpStream, routes: &Router) -> Option<()> {
        let stream = self.opening(TlsAcceptor::from(tls.current()).accept(socket)).await?;
        if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            self.serve_http2(stream, routes).await;
        } else {
            self.serve_http1(stream, routes).await;
        }
        Some(())
    }

    async fn opening<T>(&self, step: impl Future<Output = io::Result<T>>) -> Option<T> {
        self.shutdown.run_until_cancelled(timeout(self.read_timeout, step)).await?.ok()?.ok()
    }

    async fn serve_http1(&self, stream: impl AsyncRead + AsyncWrite + Unpin, routes: &Router) {
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.read_timeout)
            .max_buf_size(MAX_HEADER_BYTES as usize)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        // The connection is polled for every token; a token of its own keeps that off a lock that all share.
        let shutdown = self.shutdown.child_token();
        let outcome = tokio::select! {
            biased;
            outcome = &mut connection => outcome,
            () = shutdown.cancelled() => {
                std::pin::Pin::new(&mut connection).graceful_shutdown();
                (&mut connection).await
            }
        };
        if outcome.is_err_and(|error| error.is_timeout()) {
            let parts = connection.into_parts();
            if !parts.read_buf.is_empty() {
                let _ = timeout(OVERFLOW_LIFETIME, parts.io.into_inner().write_all(&slow_headers_reply())).await;
            }
        }
    }

    async fn serve_http2(&self, stream: impl AsyncRead + AsyncWrite + Unpin, routes: &Router) {
        let used = AtomicBool::new(false);
        let service = hyper::service::service_fn(|request| {
            used.store(true, Ordering::Relaxed);
            routes.clone().oneshot(request)
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_HTTP2_STREAMS)
            .max_header_list_size(MAX_HEADER_BYTES)
            // A client that cancels all its calls at once is no attacker.
            .max_pending_accept_reset_streams(MAX_HTTP2_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .max_send_buf_size(64 << 10)
            .keep_alive_interval(WRITE_STALL)
            .keep_alive_timeout(WRITE_STALL)
            .serve_connection(TokioIo::new(stream), service);
        let never_used = async {
            sleep(self.read_timeout).await;
            if used.load(Ordering::Relaxed) {
                std::future::pending::<Infallible>().await;
            }
        };
        let shutdown = self.shutdown.child_token();
        tokio::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => {}
            () = never_used => {}
            () = shutdown.cancelled() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let socket = SockRef::from(socket);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(WRITE_STALL))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(WRITE_STALL))
}

fn slow_headers_reply() -> Vec<u8> {
    let error = ApiError::new(Kind::SlowClient, "the request's headers did not arrive within --read-timeout-seconds");
    let body = crate::http::error_json(&error);
    let head = "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json";
    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}
