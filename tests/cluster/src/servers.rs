//! The servers of other projects that Baton works with.

use std::ops::Deref;

use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{Client, Host, Port, Process, Program};

pub struct Etcd {
    process: Process,
    pub url: String,
    data: TempDir,
    _ports: [Port; 2],
}

impl Etcd {
    pub async fn start(host: Host) -> Self {
        let [alone] = Self::members(host).await;
        alone
    }

    /// The members of one etcd cluster.
    pub async fn members<const N: usize>(host: Host) -> [Self; N] {
        let ports = [(); N].map(|()| [Port::reserve(), Port::reserve()]);
        let roster = ports.iter().map(|[clients, peers]| format!("{clients}={}", host.url(peers)));
        let roster = roster.collect::<Vec<_>>().join(",");
        // A lone member still waits out one election. Several must not take a busy machine for a lost leader.
        let election_ms = if N == 1 { 100 } else { 1000 };
        let members = ports.map(|[clients, peers]| {
            let (data, url, peer_url) = (TempDir::new().unwrap(), host.url(&clients), host.url(&peers));
            let program = Program::new("etcd")
                .flag("--name", &clients)
                .flag("--data-dir", data.path().join("etcd").display())
                .args(&["--listen-client-urls", &url, "--advertise-client-urls", &url])
                .args(&["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
                .flag("--initial-cluster", &roster)
                .flag("--heartbeat-interval", election_ms / 5)
                .flag("--election-timeout", election_ms)
                .args(&["--logger", "zap", "--log-level", "error"]);
            Self { process: program.on(host).start("etcd"), url, data, _ports: [clients, peers] }
        });
        for member in &members {
            member.answering().await;
        }
        members
    }

    pub async fn restart(&self) {
        self.respawn();
        self.answering().await;
    }

    pub async fn restart_empty(&self) {
        self.kill();
        std::fs::remove_dir_all(self.data.path().join("etcd")).unwrap();
        self.restart().await;
    }

    /// Moves the revision on and forgets all history, so that no watch can resume from before now.
    pub async fn compact(&self) {
        let client = Client::new(&self.url);
        let unrelated = json!({"key": "eA==", "value": "eA=="});
        client.post("/v3/kv/put", &unrelated).await.ok();
        let revision = client.post("/v3/kv/put", &unrelated).await.ok()["header"]["revision"].clone();
        client.post("/v3/kv/compaction", &json!({"revision": revision, "physical": true})).await.ok();
    }

    async fn answering(&self) {
        let client = Client::new(&self.url);
        self.until("to answer (Debian: etcd-server)", async || client.status("/health").await == Some(200)).await;
    }
}

impl Deref for Etcd {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

pub struct Redis {
    pub process: Process,
    pub url: String,
    _port: Port,
}

impl Redis {
    pub async fn start() -> Self {
        Self::with(&[]).await
    }

    pub async fn with(flags: &[&str]) -> Self {
        let port = Port::reserve();
        let address = Host::LOOPBACK.address(&port);
        let program =
            Program::new("redis-server").flag("--bind", address.ip()).flag("--port", &port).flag("--save", "");
        let process = program.args(flags).start("redis");
        process.until("to answer (Debian: redis-server)", async || TcpStream::connect(address).await.is_ok()).await;
        Self { process, url: format!("redis://{address}"), _port: port }
    }

    /// Removes every key, as a restart would.
    pub async fn flush(&self) {
        let (_, reply) = Program::new("redis-cli").args(&["-u", &self.url, "FLUSHALL"]).output().await;
        assert_eq!(reply.trim(), "OK");
    }
}
