//! A dialect of content blocks, in the manner of Anthropic's Messages, over a cluster that plays a script.
//!
//! It is written with this crate's public items alone, and uses what OpenAI's dialects do not: named events, an opening
//! and a closing event, state of its own, no terminator, and its own errors.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use baton_dialects::{Api, Caller, Dialect, HttpRoute, JsonDocument, ReplyWriter, RouteSpec};
use baton_protocol::{Finish, Job, ModelInfo, Token};
use baton_request::{
    AbortTarget, Access, Answer, ApiError, ChoiceUpdate, ClusterApi, Conversation, Delivery, Identity, JobStream,
    ModelText, OutputsWanted, Prompt, Rejection, Request, RequestArgs, RequestItem, RequestService, ResolvedModel,
    SandboxArgs, SubmitOptions, TextWanted, limits,
};
use baton_routing::{JobEvent, JobSummary, Refusal};
use baton_text::{Delta, TextFiles};
use clap::Parser;
use futures::Stream;
use serde::Deserialize;
use serde_json::{Value, json};

const SCRIPT: &str = concat!(
    "<think>Look it up.</think>One moment.",
    r#"<tool_call>{"name": "find", "arguments": {"city": "Oslo"}}</tool_call>"#,
    "Asked."
);

#[derive(Deserialize)]
struct BlockFields {
    text: String,
    #[serde(default)]
    stream: bool,
    /// Makes every event this much longer.
    #[serde(default)]
    padding: usize,
}

#[derive(Default)]
struct Blocks {
    padding: String,
    /// The kind of the block that is open, and how many blocks have begun.
    open: &'static str,
    count: usize,
}

fn kind_and_text(delta: &Delta) -> (&'static str, &str) {
    match delta {
        Delta::Reasoning(text) => ("thinking", text),
        Delta::Content(text) => ("text", text),
        Delta::ToolCall { name, .. } => ("call", name),
        Delta::ToolArguments { text, .. } => ("arguments", text),
    }
}

impl Dialect for Blocks {
    const TERMINATOR: Option<&str> = None;
    const ERROR_EVENT: Option<&str> = Some("error");

    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let fields: BlockFields = document.read()?;
        let conversation = Conversation {
            messages: vec![json!({ "role": "user", "content": fields.text })],
            tools: vec![json!({ "function": { "name": "find" } })],
            ..Conversation::default()
        };
        let item = RequestItem {
            id: caller.request_id(None, "")?,
            prompt: Prompt::Chat(Box::new(conversation)),
            outputs: Arc::new(OutputsWanted { text: TextWanted::Required("messages"), ..OutputsWanted::default() }),
            ..RequestItem::default()
        };
        let delivery = if fields.stream { Delivery::Incremental } else { Delivery::Whole };
        let dialect = Self { padding: " ".repeat(fields.padding), ..Self::default() };
        Ok((Request { model: None, items: vec![item], delivery }, dialect))
    }

    fn spell(&self, field: &str) -> String {
        field.replace("messages", "text")
    }

    fn error_body(error: &ApiError) -> String {
        json!({ "problem": error.to_string() }).to_string()
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        out.json(&Vec::from_iter(answer.prompts[0].choices[0].produced.deltas.iter().map(kind_and_text)))
    }

    fn write_start(&mut self, answer: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        events.named_event("start", &json!({ "model": answer.model.name, "padding": self.padding }))
    }

    fn write_update(&mut self, answer: &Answer, update: ChoiceUpdate, events: &mut ReplyWriter) -> io::Result<()> {
        let (mut open, mut count) = (self.open, self.count);
        for (kind, text) in answer.choice(update).produced.deltas.iter().map(kind_and_text) {
            if kind != open {
                events.named_event("block", &json!({ "index": count, "kind": kind }))?;
                (open, count) = (kind, count + 1);
            }
            events.named_event("delta", &json!({ "text": text, "padding": self.padding }))?;
        }
        (self.open, self.count) = (open, count);
        Ok(())
    }

    fn write_end(&mut self, _: &Answer, events: &mut ReplyWriter) -> io::Result<()> {
        events.named_event("stop", &json!({ "blocks": self.count, "padding": self.padding }))
    }
}

#[derive(Clone, Copy)]
enum Fault {
    FailsAfter(usize),
    /// The first job is aborted before its prompt is computed, and the others run on.
    FirstIsAborted,
}

/// Answers every job with the tokens of [`SCRIPT`], unless a fault cuts in.
struct ScriptedCluster {
    text: Arc<ModelText>,
    fault: Option<Fault>,
    submitted: AtomicUsize,
}

struct ScriptedJob(std::vec::IntoIter<JobEvent>);

impl Stream for ScriptedJob {
    type Item = JobEvent;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<JobEvent>> {
        Poll::Ready(self.0.next())
    }
}

impl JobStream for ScriptedJob {
    fn cancel_choice(&self, _: u32) {}
}

#[tonic::async_trait]
impl ClusterApi for ScriptedCluster {
    fn models(&self) -> Vec<ResolvedModel> {
        Vec::from_iter(self.resolve(None))
    }

    fn absent_models(&self) -> Vec<String> {
        Vec::new()
    }

    fn resolve(&self, _: Option<&str>) -> Result<ResolvedModel, Refusal> {
        Ok(ResolvedModel {
            name: "m".into(),
            is_adapter: false,
            info: ModelInfo { vocab_size: 2048, eos_ids: vec![2], ..ModelInfo::default() },
            weights_version: String::new(),
            version: "v1".into(),
            base_aliases: Vec::new(),
            max_length: 256,
            text: self.text.clone(),
            tokenizer: self.text.tokenizer.clone(),
            handle: Box::new(()),
        })
    }

    fn base_of(&self, _: Option<&str>) -> Option<String> {
        None
    }

    async fn admit(&self, _: &Request, _: usize, _: &mut SubmitOptions) -> Result<ResolvedModel, Refusal> {
        self.resolve(None)
    }

    fn submit(&self, model: &ResolvedModel, _: Job, _: SubmitOptions) -> Result<Box<dyn JobStream>, Refusal> {
        let ids = model.tokenizer.as_ref().unwrap().encode(SCRIPT, false, usize::MAX).unwrap();
        let mut events = vec![JobEvent::Prompt(Box::default())];
        events.extend(ids.into_iter().map(|id| JobEvent::Token(Token { id, ..Token::default() })));
        events.push(JobEvent::Token(Token { id: 2, finish: Some(Finish::Stop), ..Token::default() }));
        events.push(JobEvent::Done(Box::default()));
        match (self.fault, self.submitted.fetch_add(1, Ordering::Relaxed)) {
            (Some(Fault::FailsAfter(count)), _) => {
                events.insert(count, JobEvent::Failed(Refusal::Unavailable("the worker is gone".into())));
            }
            (Some(Fault::FirstIsAborted), 0) => {
                events = vec![JobEvent::Done(Box::new(JobSummary { aborted: true, ..JobSummary::default() }))];
            }
            _ => {}
        }
        Ok(Box::new(ScriptedJob(events.into_iter())))
    }

    async fn abort(&self, _: AbortTarget<'_>) -> Result<usize, ApiError> {
        Ok(0)
    }

    fn count_rejection(&self, _: Rejection) {}
}

#[test]
#[ignore = "the other tests start it, where a router would start `baton sandbox`"]
fn child() {
    baton_request::run_child()
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    requests: RequestArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
}

fn api(fault: Option<Fault>) -> Arc<Api> {
    let mut flags = Flags::parse_from(["test", "--reasoning-parser", "think", "--tool-call-parser", "hermes"]);
    flags.sandbox.child_arguments = ["--ignored", "--exact", "child"].map(String::from).into();
    let files = TextFiles::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/fixtures/llava"));
    let cluster = ScriptedCluster {
        text: Arc::new(ModelText::new(files.unwrap()).unwrap()),
        fault,
        submitted: AtomicUsize::new(0),
    };
    let requests = RequestService::new(Arc::new(cluster), &flags.requests, &flags.sandbox).unwrap();
    Arc::new(Api::new(requests, 1 << 20, Duration::from_secs(60)))
}

async fn call(api: &Api, route: &HttpRoute, body: Value) -> (u16, String) {
    let identity = Arc::new(Identity::unnamed(Access::Client));
    let mut request = axum::extract::Request::new(Body::from(body.to_string()));
    request.extensions_mut().insert(api.requests.memory.open(identity.tenant.clone()));
    request.extensions_mut().insert(identity);
    let response = route.call(request).await;
    let status = response.status().as_u16();
    (status, String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap())
}

async fn post(fault: Option<Fault>, body: Value) -> (u16, String) {
    let api = api(fault);
    call(&api, &RouteSpec::post(Access::Client, &["/blocks"], "").to_dialect::<Blocks>(&api), body).await
}

async fn post_to(path: &str, fault: Option<Fault>, body: Value) -> Value {
    let api = api(fault);
    let route = baton_dialects::routes(&api).into_iter().find(|route| route.spec.paths == [path]).unwrap();
    serde_json::from_str(&call(&api, &route, body).await.1).unwrap()
}

/// Gives the name and data of each event. Every event must have a name.
fn events(stream: &str) -> Vec<(&str, Value)> {
    let mut events = Vec::new();
    for event in stream.split_terminator("\n\n") {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        events.push((name, serde_json::from_str(data).unwrap()));
    }
    events
}

fn expected_blocks() -> Value {
    json!([
        ["thinking", "Look it up."],
        ["text", "One moment."],
        ["call", "find"],
        ["arguments", r#"{"city": "Oslo"}"#],
        ["text", "Asked."],
    ])
}

#[tokio::test]
async fn a_whole_reply_has_reasoning_text_and_a_call_in_order() {
    let (status, body) = post(None, json!({ "text": "Hi" })).await;
    assert_eq!((status, serde_json::from_str::<Value>(&body).unwrap()), (200, expected_blocks()));
}

#[tokio::test]
async fn a_stream_has_the_same_blocks_even_if_its_events_are_written_twice() {
    for padding in [0, limits::PIECE_BYTES] {
        let (status, body) = post(None, json!({ "text": "Hi", "stream": true, "padding": padding })).await;
        let events = events(&body);
        let [("start", start), middle @ .., ("stop", stop)] = &events[..] else { panic!("{body:.2000}") };
        assert_eq!((status, &start["model"], &stop["blocks"]), (200, &json!("m"), &json!(5)));

        let mut blocks: Vec<(&Value, String)> = Vec::new();
        for (name, data) in middle {
            if *name == "block" {
                assert_eq!(data["index"], blocks.len());
                blocks.push((&data["kind"], String::new()));
            } else {
                blocks.last_mut().unwrap().1 += data["text"].as_str().unwrap();
            }
        }
        assert_eq!(json!(blocks), expected_blocks());
    }
}

#[tokio::test]
async fn errors_have_the_dialects_shape_before_and_during_a_stream() {
    let streamed = json!({ "text": "Hi", "stream": true });
    assert_eq!(post(None, json!({})).await, (400, r#"{"problem":"text: is required"}"#.into()));
    assert_eq!(
        post(Some(Fault::FailsAfter(0)), streamed.clone()).await,
        (503, r#"{"problem":"the worker is gone"}"#.into())
    );
    let (status, body) = post(None, json!({ "text": "Hi ".repeat(1000), "stream": true })).await;
    assert!(status == 400 && body.starts_with(r#"{"problem":"text: this model's maximum context"#), "{body}");

    let (status, body) = post(Some(Fault::FailsAfter(20)), streamed).await;
    let events = events(&body);
    assert_eq!((status, events[0].0, events[1].0), (200, "start", "block"));
    assert_eq!(events.last(), Some(&("error", json!({ "problem": "the worker is gone" }))));

    let route = RouteSpec::post(Access::Client, &["/blocks"], "").to_dialect::<Blocks>(&api(None));
    let refusal = route.refuse(&Access::Client.require(Access::Admin).unwrap_err());
    assert_eq!(to_bytes(refusal.into_body(), usize::MAX).await.unwrap(), r#"{"problem":"this needs the admin key"}"#);
}

#[tokio::test]
async fn openai_chat_flattens_the_same_answer() {
    let body =
        json!({ "messages": [{ "role": "user", "content": "Hi" }], "tools": [{ "function": { "name": "find" } }] });
    let reply = post_to("/v1/chat/completions", None, body).await;
    let message = &reply["choices"][0]["message"];
    assert_eq!((&message["reasoning"], &message["content"]), (&json!("Look it up."), &json!("One moment.Asked.")));
    assert_eq!(message["tool_calls"][0]["function"], json!({ "name": "find", "arguments": r#"{"city": "Oslo"}"# }));
}

#[tokio::test]
async fn an_abort_also_ends_the_prompts_that_wait_outside_the_cluster() {
    for (fault, stopped) in [(None, 0..200), (Some(Fault::FirstIsAborted), 1..128)] {
        let reply = post_to("/v1/completions", fault, json!({ "prompt": vec![[5]; 200] })).await;
        for index in 0..200 {
            let expected = if stopped.contains(&index) { "stop" } else { "abort" };
            assert_eq!(reply["choices"][index]["finish_reason"], expected, "prompt {index}");
        }
    }
}

#[tokio::test]
async fn a_response_tells_of_a_failure_in_mid_stream_and_of_an_abort() {
    let api = api(Some(Fault::FailsAfter(20)));
    let route = baton_dialects::routes(&api).into_iter().find(|route| route.spec.paths == ["/v1/responses"]).unwrap();
    let (status, body) = call(&api, &route, json!({ "input": "Hi", "stream": true })).await;
    let events = events(&body);
    let [("response.created", created), .., ("response.failed", failed)] = &events[..] else { panic!("{body}") };
    assert_eq!((status, &failed["sequence_number"]), (200, &json!(events.len() - 1)));
    assert_eq!((&failed["response"]["id"], &failed["response"]["model"]), (&created["response"]["id"], &json!("m")));
    assert_eq!(failed["response"]["error"], json!({ "code": "server_error", "message": "the worker is gone" }));

    let aborted = post_to("/v1/responses", Some(Fault::FirstIsAborted), json!({ "input": "Hi" })).await;
    assert_eq!((&aborted["status"], &aborted["output"]), (&json!("cancelled"), &json!([])));
}
