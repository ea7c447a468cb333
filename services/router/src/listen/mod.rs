//! The two listening ports, and the limits on their connections.

mod connection;
mod open_files;
mod slow_reader;

use std::net::SocketAddr;

use anyhow::Context;
use baton_request::{ApiError, ErrorKind};
use connection::Port;
pub use connection::PortRoutes;
use open_files::OpenFiles;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::front_args::FrontArgs;

const LISTEN_BACKLOG: u32 = 4096;

pub struct Listeners {
    http: TcpListener,
    grpc: TcpListener,
    files: OpenFiles,
}

impl Listeners {
    pub fn bind(args: &FrontArgs) -> anyhow::Result<Self> {
        let listen = |port, flag| {
            let address = SocketAddr::new(args.host, port);
            listen(address).with_context(|| format!("cannot listen on {address} ({flag})"))
        };
        Ok(Self {
            http: listen(args.port, "--port")?,
            grpc: listen(args.grpc_port, "--grpc-port")?,
            files: OpenFiles::share_out(args.max_connections),
        })
    }

    /// Gives the error for a connection that is past the limits.
    pub fn refusal(&self) -> ApiError {
        ApiError::new(ErrorKind::Unavailable, &self.files.refusal)
    }

    /// Accepts on both ports until `shutdown`, and returns the connections that are still finishing their requests.
    pub async fn accept(
        self,
        http: PortRoutes,
        grpc: PortRoutes,
        args: &FrontArgs,
        shutdown: &CancellationToken,
        on_listening: impl FnOnce(SocketAddr, SocketAddr),
    ) -> anyhow::Result<TaskTracker> {
        let pem = args.tls_cert.as_deref().zip(args.tls_key.as_deref());
        let tls = pem.map(|(certificate, key)| baton_wire::front_tls(certificate, key)).transpose()?;
        let port = |routes| Port {
            routes,
            tls: tls.clone(),
            max_connections: args.max_connections,
            files: self.files.clone(),
            read_timeout: args.read_timeout,
            write_timeout: args.write_timeout,
            keep_alive: args.keep_alive(),
            shutdown: shutdown.clone(),
        };
        on_listening(self.http.local_addr()?, self.grpc.local_addr()?);
        let connections = TaskTracker::new();
        tokio::join!(port(http).accept(self.http, &connections), port(grpc).accept(self.grpc, &connections));
        connections.close();
        Ok(connections)
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}
