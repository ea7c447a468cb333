//! Accepts connections, and limits their number, their time to send a request, and their time to read a reply.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use baton_dialects::error_json;
use baton_request::{ApiError, ErrorKind};
use baton_wire::{Lobby, Watched, next_connection};
use futures::TryFutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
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

use super::open_files::OpenFiles;
use super::slow_reader::{ReplyProgress, TrackedBody, WatchedStreams};

const OVERFLOW_LIFETIME: Duration = Duration::from_secs(2);
/// A client that has been silent for this long is asked whether it is still there, and has as long to answer.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// The kernel would otherwise take megabytes at a time, and a client that reads slowly would seem not to read at all.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 64 << 10;
const MAX_HEADER_BYTES: u32 = 64 << 10;
const MAX_HTTP2_STREAMS: u32 = 4096;

pub struct PortRoutes {
    pub usual: Router,
    /// Answers the connections that exceed `--max-connections` or the limit of open files.
    pub overflow: Router,
}

/// One listening port's settings, shared by its connections.
pub struct Port {
    pub routes: PortRoutes,
    pub tls: Option<Watched<ServerConfig>>,
    pub max_connections: usize,
    pub files: OpenFiles,
    pub read_timeout: Duration,
    pub write_timeout: Duration,
    /// An HTTP/2 client is pinged at least this often while it is silent.
    pub keep_alive: Option<Duration>,
    pub shutdown: CancellationToken,
}

impl Port {
    /// Accepts until shutdown. Open connections then finish their requests as tasks of `connections`.
    pub async fn accept(self, listener: TcpListener, connections: &TaskTracker) {
        let slots = Arc::new(Semaphore::new(self.max_connections));
        let mut overflow = Lobby::new(self.files.overflow);
        let port = Arc::new(self);
        while let Some(socket) = port.shutdown.run_until_cancelled(next_connection(&listener)).await {
            let port = port.clone();
            let slot = slots.clone().try_acquire_owned();
            match slot.and_then(|slot| Ok((slot, port.files.clients.clone().try_acquire_owned()?))) {
                Ok(permits) => {
                    connections.spawn(async move {
                        port.serve(socket, &port.routes.usual).await;
                        drop(permits);
                    });
                }
                Err(_) => {
                    let refuse =
                        async move { _ = timeout(OVERFLOW_LIFETIME, port.serve(socket, &port.routes.overflow)).await };
                    overflow.admit(refuse).await;
                }
            }
        }
    }

    async fn serve(&self, socket: TcpStream, routes: &Router) -> Option<()> {
        tune(&socket, self.write_timeout).ok()?;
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
        let progress = Arc::<ReplyProgress>::default();
        let service = service_fn(|request| {
            let reply = routes.clone().oneshot(request);
            reply.map_ok(|reply| reply.map(|body| TrackedBody::on_connection(body, progress.clone())))
        });
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.read_timeout)
            .max_buf_size(MAX_HEADER_BYTES as usize)
            .serve_connection(TokioIo::new(stream), service);
        // The connection is polled for every generated token. A child cancellation token keeps those polls off a lock
        // that all connections share.
        let shutdown = self.shutdown.child_token();
        let served = async {
            tokio::select! {
                biased;
                outcome = &mut connection => outcome,
                () = shutdown.cancelled() => {
                    std::pin::Pin::new(&mut connection).graceful_shutdown();
                    (&mut connection).await
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = served => outcome,
            () = progress.stalled(self.write_timeout) => return,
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
        let service = service_fn(|request| {
            used.store(true, Ordering::Relaxed);
            routes.clone().oneshot(request).map_ok(|reply| reply.map(TrackedBody::on_this_stream))
        });
        let close = self.shutdown.child_token();
        let connection = http2::Builder::new(WatchedStreams::new(self.write_timeout, close.clone()))
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_HTTP2_STREAMS)
            .max_header_list_size(MAX_HEADER_BYTES)
            // hyper's defaults would take a client that cancels all its calls at once for an attacker.
            .max_pending_accept_reset_streams(MAX_HTTP2_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .max_send_buf_size(64 << 10)
            .keep_alive_interval(self.keep_alive.map_or(KEEP_ALIVE, |interval| interval.min(KEEP_ALIVE)))
            .keep_alive_timeout(KEEP_ALIVE)
            .serve_connection(TokioIo::new(stream), service);
        let never_used = async {
            sleep(self.read_timeout).await;
            if used.load(Ordering::Relaxed) {
                std::future::pending::<Infallible>().await;
            }
        };
        tokio::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => {}
            () = never_used => {}
            () = close.cancelled() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}

fn tune(socket: &TcpStream, write_timeout: Duration) -> io::Result<()> {
    let socket = SockRef::from(socket);
    #[cfg(target_os = "linux")]
    {
        // This timeout covers the bytes that are in no reply's body: headers, resets, and what is left in the kernel.
        socket.set_tcp_user_timeout(Some(2 * write_timeout))?;
        socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    }
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))
}

fn slow_headers_reply() -> Vec<u8> {
    let error =
        ApiError::new(ErrorKind::SlowClient, "the request's headers did not arrive within --read-timeout-seconds");
    let body = error_json(&error);
    let head = "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json";
    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}
