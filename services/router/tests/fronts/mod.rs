//! Tests of the HTTP and gRPC ports, over a mock worker. `tests/clients` drives them with real clients and real workers.

mod fuzz;
mod keep_alive;
mod memory;
mod overload;
mod training_outputs;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use baton_mock_worker::{self as mock, Controls, Mock};
use baton_router::{Discovery, RouterArgs, StaticWorkers};
use baton_text::TextFiles;
use baton_wire::Security;
use baton_wire::internal::{Role, WorkerInfo};
use baton_wire::v1::inference_client::InferenceClient;
use clap::Parser;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

const TIMEOUT: Duration = Duration::from_secs(60);
const VOCABULARY: u32 = 2048;
const CONTEXT: u32 = 256;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    router: RouterArgs,
}

#[test]
#[ignore = "the routers of these tests start it, where they would start `baton sandbox`"]
fn child() {
    baton_router::run_child()
}

/// A router and its one worker, which end with the test's runtime.
struct Served {
    http: SocketAddr,
    grpc_address: SocketAddr,
    client: reqwest::Client,
    grpc: InferenceClient<Channel>,
    controls: Arc<Mutex<Controls>>,
}

impl Served {
    async fn start(flags: &str) -> Self {
        Self::with_context(flags, CONTEXT).await
    }

    async fn with_context(flags: &str, context: u32) -> Self {
        Self::with_worker(flags, |info| info.model.as_mut().unwrap().max_length = context).await
    }

    async fn with_worker(flags: &str, change: impl FnOnce(&mut WorkerInfo)) -> Self {
        let mut info = mock::worker_info("m", Role::Both);
        let model = info.model.as_mut().unwrap();
        (model.vocab_size, model.max_length, model.eos_ids) = (VOCABULARY, CONTEXT, vec![2]);
        model.hidden_size = 64;
        change(&mut info);
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/fixtures/llava");
        let files = TextFiles::read(&folder).unwrap();
        info.pairing.as_mut().unwrap().tokenizer = files.fingerprint();
        let worker = Mock::new(info, files, Controls { starts: Some(Vec::new()), ..Controls::default() });
        let controls = worker.controls.clone();
        let (listener, workers) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), StaticWorkers::new(1));
        workers.add(listener.local_addr().unwrap());
        tokio::spawn(worker.serve(listener, Security::default()));

        let flags = format!("router --port 0 --grpc-port 0 --worker-timeout-ms 60000 {flags}");
        let mut args = Flags::parse_from(flags.split_whitespace()).router;
        args.front.sandbox.child_arguments = ["--ignored", "--exact", "fronts::child"].map(String::from).into();
        let (listening, addresses) = oneshot::channel();
        let on_listening = |http, grpc| listening.send((http, grpc)).unwrap();
        let discovery = Discovery::Static(workers);
        tokio::spawn(baton_router::run(args, Security::default(), discovery, on_listening, CancellationToken::new()));
        let (http, grpc) = addresses.await.unwrap();
        let client = reqwest::Client::builder().no_proxy().timeout(TIMEOUT).build().unwrap();
        let ready = async {
            while !client.get(format!("http://{http}/ready")).send().await.unwrap().status().is_success() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(TIMEOUT, ready).await.expect("the router never became ready");
        Self {
            http,
            grpc_address: grpc,
            client,
            grpc: InferenceClient::connect(format!("http://{grpc}")).await.unwrap(),
            controls,
        }
    }

    fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(format!("http://{}{path}", self.http))
    }
}
