//! Follows the ready pods that match a selector.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use baton_protocol::Role;
use reqwest::{Certificate, Client, Response, Url};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::address::EngineAddress;
use crate::args::ForeignArgs;
use crate::frames::LineBuffer;
use crate::http::{EngineFault, send, whole_body};

/// llm-d's manifests set this label, so pods that were made for it need no change.
const ROLE_LABEL: &str = "llm-d.ai/role";
/// The server ends a watch after this long, and the pods are listed anew.
const WATCH_SECONDS: u64 = 60;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct FoundPods {
    pub addresses: Vec<EngineAddress>,
    /// Why the list is not being kept current. The last one stands meanwhile.
    pub outage: Option<String>,
}

#[derive(Clone)]
pub struct PodWatch {
    client: Client,
    url: Url,
    token: PathBuf,
    port: u16,
}

impl PodWatch {
    pub fn new(args: &ForeignArgs) -> anyhow::Result<Option<Self>> {
        let Some(selector) = &args.engine_selector else { return Ok(None) };
        let file = |name: &str| {
            let path = args.kubernetes_account.join(name);
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut url = args.kubernetes_api.clone().map_or_else(own_api, Ok)?;
        let namespace = args.engine_namespace.clone().map_or_else(|| file("namespace"), Ok)?;
        let path = ["api", "v1", "namespaces", namespace.trim(), "pods"];
        url.path_segments_mut().map_err(|()| anyhow!("--kubernetes-api is no URL"))?.pop_if_empty().extend(path);
        url.query_pairs_mut().append_pair("labelSelector", selector);
        let mut client = Client::builder().no_proxy().timeout(Duration::from_secs(WATCH_SECONDS + 10));
        if url.scheme() == "https" {
            client = client.tls_certs_only(Certificate::from_pem_bundle(file("ca.crt")?.as_bytes())?);
        }
        let token = args.kubernetes_account.join("token");
        Ok(Some(Self { client: client.build()?, url, token, port: args.engine_port }))
    }

    /// The watch ends when the receiver is dropped.
    pub fn watch(self) -> watch::Receiver<FoundPods> {
        let (found, receiver) = watch::channel(FoundPods::default());
        tokio::spawn(async move {
            let follow = async {
                loop {
                    if let Err(error) = self.follow(&found).await {
                        found.send_modify(|found| found.outage = Some(format!("{error:#}")));
                    }
                    sleep(RETRY_PAUSE).await;
                }
            };
            tokio::select! {
                () = follow => {}
                () = found.closed() => {}
            }
        });
        receiver
    }

    async fn follow(&self, found: &watch::Sender<FoundPods>) -> anyhow::Result<()> {
        let show = |pods: &BTreeMap<String, EngineAddress>| {
            found.send_replace(FoundPods { addresses: pods.values().cloned().collect(), outage: None });
        };
        let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let list: Value = serde_json::from_slice(&whole_body(self.get(&[]).await?).await?)?;
        let items = list["items"].as_array().context("its answer lists no pods")?;
        let mut pods = items.iter().filter_map(|pod| Some((name(pod), self.address(pod)?))).collect();
        show(&pods);

        let (version, seconds) = (list["metadata"]["resourceVersion"].as_str(), WATCH_SECONDS.to_string());
        let query = [("watch", "true"), ("resourceVersion", version.unwrap_or_default()), ("timeoutSeconds", &seconds)];
        let (mut changes, mut lines) = (self.get(&query).await?, LineBuffer::default());
        while let Some(piece) = changes.chunk().await.map_err(EngineFault::from)? {
            ensure!(lines.push(&piece), "a pod's description is too long");
            while let Some(line) = lines.next_line() {
                let change: Value = serde_json::from_slice(line)?;
                // This says that the list's version is too old, so a new list is due.
                if change["type"] == "ERROR" {
                    return Ok(());
                }
                let pod = &change["object"];
                pods.remove(&name(pod));
                pods.extend(self.address(pod).filter(|_| change["type"] != "DELETED").map(|it| (name(pod), it)));
            }
            show(&pods);
        }
        Ok(())
    }

    async fn get(&self, query: &[(&str, &str)]) -> anyhow::Result<Response> {
        let mut url = self.url.clone();
        url.query_pairs_mut().extend_pairs(query);
        let mut request = self.client.get(url);
        // The kubelet replaces the token every so often. `kubectl proxy` needs none.
        if let Ok(token) = tokio::fs::read_to_string(&self.token).await {
            request = request.bearer_auth(token.trim());
        }
        send(request).await.map_err(|fault| match fault {
            EngineFault::Refused { status, reason } => anyhow!("{reason} ({status})"),
            fault => fault.into(),
        })
    }

    fn address(&self, pod: &Value) -> Option<EngineAddress> {
        let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        if !pod["status"]["conditions"].as_array()?.iter().any(is_ready)
            || pod["metadata"]["deletionTimestamp"].is_string()
        {
            return None;
        }
        let ip: IpAddr = pod["status"]["podIP"].as_str()?.parse().ok()?;
        let containers = pod["spec"]["containers"].as_array()?;
        let mut ports = containers.iter().filter_map(|container| container["ports"].as_array()).flatten();
        let named = ports.find(|port| port["name"] == "http").and_then(|port| port["containerPort"].as_u64());
        let address = SocketAddr::new(ip, named.and_then(|port| port.try_into().ok()).unwrap_or(self.port));
        let role = pod["metadata"]["labels"][ROLE_LABEL].as_str().and_then(|role| role.parse().ok());
        Some(EngineAddress { role: role.unwrap_or(Role::Both), url: format!("http://{address}").parse().ok()? })
    }
}

fn own_api() -> anyhow::Result<Url> {
    let variable = |name| std::env::var(name).context("this is no pod, so give --kubernetes-api");
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    Ok(format!("https://{host}:{port}").parse()?)
}
