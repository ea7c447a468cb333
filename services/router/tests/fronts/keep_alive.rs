//! Tests that silent replies outlive a proxy's idle timeout.

use std::net::SocketAddr;
use std::time::Duration;

use baton_wire::internal::Outcome;
use baton_wire::v1::GenerateRequest;
use baton_wire::v1::inference_client::InferenceClient;
use reqwest::Response;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::Served;

const FLAGS: &str = "--keep-alive-seconds 0.05 --keep-alive-early";
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_millis(1500);

/// Starts a proxy that closes a connection once no byte has passed for [`IDLE_TIMEOUT`].
async fn proxy(server: SocketAddr) -> SocketAddr {
    async fn relay(mut client: TcpStream, server: SocketAddr) -> Option<()> {
        let mut server = TcpStream::connect(server).await.ok()?;
        let (mut up, mut down) = ([0; 4096], [0; 4096]);
        loop {
            let (bytes, to) = tokio::select! {
                biased;
                count = client.read(&mut up) => (&up[..count.ok()?], &mut server),
                count = timeout(IDLE_TIMEOUT, server.read(&mut down)) => (&down[..count.ok()?.ok()?], &mut client),
            };
            to.write_all(Some(bytes).filter(|bytes| !bytes.is_empty())?).await.ok()?;
        }
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server));
        }
    });
    address
}

fn body(stream: bool) -> Value {
    json!({ "prompt": [5], "max_tokens": 4, "stream": stream })
}

/// Sends a stream, a whole request and a gRPC call through proxies. The worker is silent before the first token, and
/// again after the second.
async fn through_proxies(flags: &str) -> (Option<String>, Option<String>, bool) {
    let served = Served::start(flags).await;
    let (http, grpc) = (proxy(served.http).await, proxy(served.grpc_address).await);
    served.controls.lock().frozen = true;
    served.controls.lock().hold_at = Some(2);
    let post = async |stream| {
        let reply = served.client.post(format!("http://{http}/v1/completions")).json(&body(stream)).send().await;
        reply.ok()?.error_for_status().unwrap().text().await.ok()
    };
    let call = async {
        let mut client = InferenceClient::connect(format!("http://{grpc}")).await.unwrap();
        let mut replies = client.generate(GenerateRequest { token_ids: vec![5], ..Default::default() }).await?;
        while replies.get_mut().message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    let worker = async {
        sleep(SILENCE).await;
        served.controls.lock().frozen = false;
        sleep(SILENCE).await;
        served.controls.lock().hold_at = None;
    };
    let (stream, whole, call, ()) = tokio::join!(post(true), post(false), call, worker);
    (stream, whole, call.is_ok())
}

#[tokio::test]
async fn silent_replies_pass_a_proxy_only_with_keep_alives() {
    let ((stream, whole, called), without) =
        tokio::join!(through_proxies(FLAGS), through_proxies("--keep-alive-seconds 0"));
    assert_eq!(without, (None, None, false));
    let (stream, whole) = (stream.unwrap(), whole.unwrap());
    let mut kinds: Vec<_> = stream.split_terminator("\n\n").map(|event| event.split(' ').next().unwrap()).collect();
    kinds.dedup();
    assert!(kinds.starts_with(&[":", "data:", ":", "data:"]) && stream.ends_with("data: [DONE]\n\n"), "{stream}");
    assert!(whole.starts_with("  ") && called);
    assert_eq!(serde_json::from_str::<Value>(&whole).unwrap()["usage"]["completion_tokens"], 4);
}

/// Gives all that came of a body, and whether it ended well.
async fn read(mut reply: Response) -> (String, bool) {
    let mut text = String::new();
    loop {
        match reply.chunk().await {
            Ok(Some(bytes)) => text += str::from_utf8(&bytes).unwrap(),
            end => return (text, end.is_ok()),
        }
    }
}

#[tokio::test]
async fn a_late_refusal_is_an_event_or_breaks_the_reply() {
    let served = Served::start(FLAGS).await;
    for stream in [true, false] {
        served.controls.lock().frozen = true;
        served.controls.lock().refusals = vec![Outcome::Overloaded; 100];
        let reply = served.post("/v1/completions").json(&body(stream)).send().await.unwrap();
        assert!(reply.status() == 200 && reply.headers().contains_key("x-request-id"));
        served.controls.lock().frozen = false;
        let (text, ended_well) = read(reply).await;
        let error = text.lines().find_map(|line| line.strip_prefix("data: ")).unwrap_or(&text);
        assert_eq!(serde_json::from_str::<Value>(error).unwrap()["error"]["code"], 429);
        assert_eq!((ended_well, text.ends_with("data: [DONE]\n\n")), (stream, stream));
    }
}

#[tokio::test]
async fn without_early_keep_alives_a_late_refusal_has_its_status() {
    let served = Served::start("--keep-alive-seconds 0.05").await;
    for stream in [true, false] {
        served.controls.lock().frozen = true;
        served.controls.lock().refusals = vec![Outcome::Overloaded; 100];
        let thaw = async {
            sleep(Duration::from_millis(300)).await;
            served.controls.lock().frozen = false;
        };
        let (reply, ()) = tokio::join!(served.post("/v1/completions").json(&body(stream)).send(), thaw);
        let reply = reply.unwrap();
        assert!(reply.status() == 429 && reply.headers().contains_key("retry-after"));
    }
}

#[tokio::test]
async fn a_hang_up_during_keep_alives_ends_the_request() {
    let served = Served::start(FLAGS).await;
    served.controls.lock().hold_at = Some(2);
    let running = async |count| {
        while served.controls.lock().load.running != count {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let reply = served.post("/v1/completions").json(&body(false)).send().await.unwrap();
    timeout(super::TIMEOUT, running(1)).await.unwrap();
    drop(reply);
    timeout(super::TIMEOUT, running(0)).await.unwrap();
}
