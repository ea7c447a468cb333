//! Two `baton serve` processes as the prefill and decode servers of a gateway, which the tests play.

use baton_tests::{Host, Model, Port, Program, Reply, Router, prompt, until, within};
use baton_wire::Security;
use baton_wire::internal::TicketClaim;
use baton_wire::internal::ticket_desk_client::TicketDeskClient;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tonic::Code;

const SECRET: &str = "secret-of-the-pair";
const COMPLETIONS: &str = "/v1/completions";

async fn server(model: &Model, secret: &str, flags: &[&str]) -> Router {
    Router::serve(model, &[&["--accept-handoffs", "--cluster-secret", secret], flags].concat()).await
}

fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn completion(seed: u64, length: usize) -> Value {
    json!({"prompt": prompt(seed, length), "max_tokens": 8, "ignore_eos": true, "seed": 5, "logprobs": 1})
}

/// Sends vLLM's prefill leg, and gives the field that its reply adds to the decode leg.
async fn ticket(prefill: &Router, body: &Value) -> Value {
    let leg =
        with(body, json!({"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": true, "remote_host": null}}));
    json!({"kv_transfer_params": prefill.post(COMPLETIONS, &leg).await.ok()["kv_transfer_params"]})
}

fn room(port: impl Into<Value>, room: impl Into<Value>) -> Value {
    json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": port.into(), "bootstrap_room": room.into()})
}

async fn received(server: &Router) -> u64 {
    server.workers().await.iter().map(|worker| worker["transfer"]["bytes_received"].as_u64().unwrap()).sum()
}

#[track_caller]
fn assert_refused(reply: Reply, status: u16, reason: &str) {
    assert!(reply.status == status && reply.text.contains(reason), "{reply:?}");
}

#[tokio::test]
async fn both_kinds_of_handoff_move_kv_once_and_change_no_answer() {
    let (model, port) = (Model::tiny(), Port::reserve());
    let flags = ["--bootstrap-port", &port.to_string(), "--handoff-timeout-seconds", "120"];
    let (prefill, decode, plain) = tokio::join!(
        server(&model, SECRET, &flags),
        server(&model, SECRET, &[]),
        Router::serve(&model, &["--prefill", "0", "--decode", "0", "--both", "1"]),
    );
    let mut pages = 0;
    // The last token of a prompt is the decode worker's to run.
    let mut assert_moved = async |prompt_tokens: &[u64]| {
        pages += prompt_tokens.iter().map(|tokens| (tokens - 1).div_ceil(16)).sum::<u64>();
        until("the pages to be counted", async || received(&decode).await >= pages * Model::TINY_PAGE_BYTES).await;
        assert_eq!(received(&decode).await, pages * Model::TINY_PAGE_BYTES);
    };
    // Without the flag the fields are ignored, so this server gives one worker's answer to the very same body.
    let same = async |body: &Value| {
        let ours = decode.post(COMPLETIONS, body).await.ok();
        assert_eq!(ours["choices"], plain.post(COMPLETIONS, body).await.ok()["choices"]);
        ours["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };

    let body = completion(1, 100);
    let issued = ticket(&prefill, &body).await;
    for other in [completion(2, 100), with(&body, json!({"cache_salt": "other"}))] {
        assert_refused(decode.post(COMPLETIONS, &with(&other, issued.clone())).await, 400, "another prompt");
    }
    assert_eq!(same(&with(&body, issued.clone())).await, 0);
    assert_moved(&[100]).await;
    assert_refused(decode.post(COMPLETIONS, &with(&body, issued)).await, 400, "has been used");

    // A ticket holds no pages, so it outlives them. The count of cached tokens is the prefill leg's.
    let body = json!({"prompt": [prompt(3, 5), prompt(4, 40)], "n": 2, "max_tokens": 4, "seed": 1, "logprobs": 1});
    prefill.post(COMPLETIONS, &body).await.ok();
    let issued = ticket(&prefill, &body).await;
    prefill.settle().await;
    assert_eq!(prefill.get("/flush_cache").await.status, 200);
    assert_eq!(same(&with(&body, issued)).await, 32);
    assert_moved(&[5, 40]).await;

    let body = with(&completion(5, 70), room(port.number, i64::MAX));
    let (_, leg) = tokio::join!(same(&body), prefill.post(COMPLETIONS, &body));
    assert_eq!(leg.ok()["usage"]["completion_tokens"], 1);
    assert_moved(&[70]).await;
    for server in [&prefill, &decode] {
        assert_refused(server.post(COMPLETIONS, &body).await, 400, "has been used");
    }
    prefill.post(COMPLETIONS, &with(&completion(6, 70), room(port.number, 6))).await.ok();
    let stranger = with(&completion(7, 70), room(port.number, 6));
    assert_refused(decode.post(COMPLETIONS, &stranger).await, 400, "bootstrap_room: belongs to another prompt");

    // A gateway joins the prompt logprobs of both legs, so only one of them may give any.
    let scored = json!({"input_ids": prompt(8, 20), "return_logprob": true, "logprob_start_len": 0,
        "sampling_params": {"max_new_tokens": 2, "temperature": 0}});
    let scored = with(&scored, room(json!([port.number]), json!([8])));
    let scores = async |server: &Router| {
        server.post("/generate", &scored).await.ok()["meta_info"]["input_token_logprobs"].clone()
    };
    assert_eq!(scores(&prefill).await, json!([]));
    assert_eq!(scores(&decode).await, scores(&plain).await);
    let echoed = with(&with(&completion(9, 20), json!({"echo": true})), room(port.number, 9));
    prefill.post(COMPLETIONS, &echoed).await.ok();
    same(&echoed).await;

    let foreign = json!({"kv_transfer_params": {"do_remote_prefill": true, "remote_engine_id": "e", "remote_port": 1}});
    let streamed = json!({"stream": true, "kv_transfer_params": {"do_remote_decode": true}});
    let path = with(&room(port.number, 1), json!({"bootstrap_host": "127.0.0.1/path"}));
    for (fields, reason) in [(foreign, "not a ticket of Baton's"), (streamed, "stream: "), (path, "bootstrap_host: ")] {
        assert_refused(decode.post(COMPLETIONS, &with(&completion(1, 20), fields)).await, 400, reason);
    }
    plain.post(COMPLETIONS, &with(&completion(1, 20), json!({"bootstrap_room": {}}))).await.ok();
    assert_eq!(plain.process.log().matches("pass --accept-handoffs").count(), 1);
    assert_eq!(decode.failovers().await, 0);
    assert_eq!(decode.metric("baton_handoff_legs_total{outcome=\"claimed\"}").await, 3.0);
    prefill.settle().await;

    // The decode server can do without a prefill server that has died, if it knows that it is not that one itself.
    let body = completion(10, 50);
    let issued = ticket(&prefill, &body).await;
    prefill.process.kill();
    same(&with(&body, issued)).await;
    assert_refused(decode.post(COMPLETIONS, &with(&body, room(port.number, 10))).await, 503, "--bootstrap-port");
    assert_moved(&[]).await;
    decode.settle().await;
}

#[tokio::test]
async fn strangers_get_nothing_and_what_is_unused_expires() {
    let (model, port) = (Model::tiny(), Port::reserve());
    let flags = ["--bootstrap-port", &port.to_string(), "--handoff-timeout-seconds", "0.2"];
    let (prefill, stranger) = tokio::join!(server(&model, SECRET, &flags), server(&model, "another-secret", &[]));
    let body = completion(1, 100);
    let issued = ticket(&prefill, &body).await;
    for fields in [issued.clone(), room(port.number, 1)] {
        assert_refused(stranger.post(COMPLETIONS, &with(&body, fields)).await, 400, "another cluster secret");
    }
    let link = Security::default().connect(&Host::LOOPBACK.address(&port).to_string()).unwrap();
    let name = issued["kv_transfer_params"]["remote_request_id"].as_str().unwrap().to_owned();
    let claim = TicketDeskClient::new(link).claim(TicketClaim { name, ..TicketClaim::default() }).await;
    assert_eq!(claim.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(received(&stranger).await, 0);

    // A claim for another prompt leaves the ticket, so only time can end it.
    let probe = with(&completion(2, 100), issued);
    until("the ticket to expire", async || prefill.post(COMPLETIONS, &probe).await.text.contains("has expired")).await;
    until("its memory to be free", async || prefill.metric("baton_request_memory_bytes ").await == 0.0).await;

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let lured = with(&body, room(listener.local_addr().unwrap().port(), 987_654_321));
    let listen = async {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        let (head, mut body) = connection.accept().await.unwrap().unwrap().0.into_parts();
        tokio::select! {
            data = body.data() => (head, data.unwrap().unwrap()),
            _ = connection.accept() => panic!("the caller made another call, or left"),
        }
    };
    let (reply, (head, data)) = tokio::join!(prefill.post(COMPLETIONS, &lured), within("the call", listen));
    assert_refused(reply, 503, "no Baton");
    // All that an address of the client's choice is sent is a message of 16 random bytes.
    assert_eq!((&data[..7], data.len()), (&[0, 0, 0, 0, 18, 10, 16][..], 7 + 16));
    assert!(head.headers.keys().all(|name| ["te", "content-type", "user-agent"].contains(&name.as_str())), "{head:?}");
}

#[tokio::test]
async fn flags_that_cannot_work_are_refused_before_the_model_is_read() {
    for (flags, reason) in [
        (&["--accept-handoffs"][..], "needs --cluster-secret"),
        (&["--accept-handoffs", "--cluster-secret", "s", "--host", "0.0.0.0"], "--advertise must say"),
        (&["--bootstrap-port", "8998"], "needs --accept-handoffs"),
        (&["--kv-events-config", r#"{"endpiont": "tcp://*:1"}"#], "endpiont"),
        (&["--kv-events-config", r#"{"endpoint": "ipc:///events"}"#], "tcp://HOST:PORT"),
    ] {
        let (status, log) = Program::baton("serve").arg("/no/such/model").args(flags).output().await;
        assert!(!status.success() && log.contains(reason), "{log}");
    }
}
