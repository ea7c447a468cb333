//! Traces, as an OTLP receiver gets them, and logs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use baton_engine_stand_in::StandIn;
use baton_tests::{Ask, Cluster, Host, Model, Program, Reply, Router, prompt, until};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::any_value;
use opentelemetry_proto::tonic::trace::v1::Span;
use reqwest::Method;
use serde_json::{Value, json};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

pub const TRACEPARENT: &str = "00-abababababababababababababababab-cdcdcdcdcdcdcdcd-01";

#[derive(Clone, Default)]
pub struct Receiver {
    spans: Arc<Mutex<Vec<Span>>>,
    services: Arc<Mutex<BTreeSet<String>>>,
}

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let name = batch.resource.unwrap().attributes.into_iter().find(|entry| entry.key == "service.name");
            let Some(any_value::Value::StringValue(name)) = name.and_then(|entry| entry.value?.value) else { panic!() };
            self.services.lock().unwrap().insert(name);
            self.spans.lock().unwrap().extend(batch.scope_spans.into_iter().flat_map(|scope| scope.spans));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Receiver {
    /// Gives its URL too.
    pub fn start() -> (Self, String) {
        let (receiver, incoming) = (Self::default(), TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap());
        let url = format!("http://{}", incoming.local_addr().unwrap());
        tokio::spawn(Server::builder().serve_with_incoming(TraceServiceServer::new(receiver.clone()), incoming));
        (receiver, url)
    }

    /// Each span as `parent > name`.
    pub fn edges(&self) -> BTreeSet<String> {
        let spans = self.spans.lock().unwrap();
        let name_of = |id: &[u8]| spans.iter().find(|span| span.span_id == id).map(|span| span.name.as_str());
        let edge = |span: &Span| {
            assert_eq!(span.trace_id, [0xab; 16], "{} is in another trace", span.name);
            let parent = if span.parent_span_id == [0xcd; 8] { Some("caller") } else { name_of(&span.parent_span_id) };
            format!("{} > {}", parent.unwrap_or("?"), span.name)
        };
        spans.iter().map(edge).collect()
    }
}

#[tokio::test]
async fn one_trace_continues_the_callers_across_router_and_workers_and_logs_name_the_request() {
    let (receiver, url) = Receiver::start();
    let flags = ["--otlp-endpoint", &url, "--log-format", "json"];
    let cluster = Cluster::start(&Model::tiny(), &[&flags[..], &["--disaggregate", "always"]].concat()).await;
    let _workers = cluster.pair(&flags).await;

    let body = json!({"prompt": prompt(1, 200), "max_tokens": 8, "ignore_eos": true, "cache_salt": "private-salt"});
    let request = cluster.router.request(Method::POST, "/v1/completions").json(&body);
    let request = request.header("traceparent", TRACEPARENT).header("x-request-id", "say \"hi\"");
    Reply::read(request.send().await.unwrap()).await.ok();

    let expected = [
        "caller > request",
        "request > prefill worker",
        "prefill worker > prefill",
        "prefill worker > transfer",
        "request > decode worker",
        "decode worker > decode",
    ];
    until("every span", async || expected.iter().all(|edge| receiver.edges().contains(*edge))).await;

    let log = cluster.router.process.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let ended = lines.iter().find(|line| line["message"] == "request ended").unwrap();
    assert_eq!((&ended["request_id"], &ended["generated_tokens"]), (&json!("say \"hi\""), &json!(8)));
    assert!(!log.contains("private-salt"));
    cluster.finish().await;
}

#[tokio::test]
async fn a_foreign_engine_gets_the_spans_that_a_worker_would_make() {
    let ((receiver, url), model, engine) = (Receiver::start(), Model::tiny(), StandIn::with("--kind sglang").await);
    let program = Program::baton("router").args(&["--engines", &engine.url, "--tokenizer", model.path()]);
    let router = Router::spawn(Host::LOOPBACK, program.flag("--otlp-endpoint", url));
    router.answers("/ready").await;
    let request = router.request(Method::POST, "/v1/completions").json(&json!({"prompt": "a", "max_tokens": 2}));
    Reply::read(request.header("traceparent", TRACEPARENT).send().await.unwrap()).await.ok();
    router.process.stop().await;
    let expected = ["caller > request", "request > worker", "worker > queue", "worker > prefill", "worker > decode"];
    assert!(expected.iter().all(|edge| receiver.edges().contains(*edge)), "{:?}", receiver.edges());
}

/// Serves one request under these variables and stops, which sends every span. Gives the services heard from, and the log.
async fn traced_under(variables: &[(&str, &str)]) -> (Vec<String>, String) {
    let ((receiver, url), model) = (Receiver::start(), Model::tiny());
    let program = model.served_by("serve").args(&["--prefill", "0", "--decode", "0", "--both", "1"]);
    let program = program.env("OTEL_EXPORTER_OTLP_ENDPOINT", url).env("OTEL_SERVICE_NAME", "chat");
    let router = Router::spawn(Host::LOOPBACK, variables.iter().fold(program, |it, (name, value)| it.env(name, value)));
    router.answers("/ready").await;
    router.generate(&Ask::new(prompt(1, 20))).await;
    router.process.stop().await;
    let services = receiver.services.lock().unwrap().iter().cloned().collect();
    (services, router.process.log())
}

#[tokio::test]
async fn opentelemetrys_own_variables_are_the_defaults() {
    let off = ("OTEL_TRACES_SAMPLER", "always_off");
    assert_eq!(traced_under(&[]).await.0, ["chat"]);
    assert!(traced_under(&[off]).await.0.is_empty());
    assert_eq!(traced_under(&[off, ("BATON_TRACE_RATIO", "1")]).await.0, ["chat"]);
    let (services, log) = traced_under(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")]).await;
    assert!(services.is_empty() && log.contains("only grpc is supported"), "{log}");
}
