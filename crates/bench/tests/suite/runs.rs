//! Whole runs against a small server that speaks the protocol awkwardly.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_bench::plan::CostProfile;
use baton_bench::{BenchReport, measure, run};
use serde_json::{Value, json};

use crate::args;

type Prompts = Arc<Mutex<Vec<String>>>;

/// `ending` gives the last event of the nth request. Events are cut into pieces of 7 bytes.
async fn serve(ending: fn(usize) -> &'static str) -> (String, Prompts) {
    let prompts = Prompts::default();
    let seen = prompts.clone();
    let complete = async move |headers: HeaderMap, Json(request): Json<Value>| {
        if headers.get("authorization").is_none_or(|key| key != "Bearer key") {
            return Err((StatusCode::UNAUTHORIZED, Json(json!({"error": {"message": "wrong key"}}))));
        }
        let (prompt, tokens) = (request["prompt"].as_str().unwrap(), request["max_tokens"].as_u64().unwrap());
        let mut seen = seen.lock().unwrap();
        seen.push(prompt.into());
        let usage = json!({"prompt_tokens": prompt.matches(' ').count(), "completion_tokens": tokens});
        let text = format!(
            ": hello\n\n{}data:{}\n\ndata: {}\n\n{}",
            "data: {\"choices\": [{\"text\": \"é\"}], \"usage\": null}\r\n\r\n".repeat(tokens as usize),
            json!({"choices": [{"text": "", "finish_reason": "length"}]}),
            json!({"choices": [], "usage": usage}),
            ending(seen.len() - 1),
        );
        let pieces: Vec<_> = text.as_bytes().chunks(7).map(|piece| Ok::<_, Infallible>(piece.to_vec())).collect();
        Ok(Body::from_stream(futures::stream::iter(pieces)))
    };
    let models = async || Json(json!({"data": [{"id": "tiny", "max_model_len": 66}]}));
    let app = Router::new().route("/v1/completions", post(complete)).route("/v1/models", get(models));
    (listen(app).await + "/v1", prompts)
}

async fn listen(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, app).await });
    url
}

const DONE: &str = "data: [DONE]\n\n";

async fn bench(url: &str, flags: &str) -> BenchReport {
    measure(url, &args(&format!("{url} --api-key key {flags}"))).await.unwrap()
}

#[tokio::test]
async fn prompts_share_their_prefixes_and_nothing_else() {
    let (url, prompts) = serve(|_| DONE).await;
    let flags =
        "--load shared-prefix --prefixes 2 --requests 3 --prompt-tokens 40 --prefix-tokens 20 --output-tokens 5";
    let report = bench(&url, flags).await;
    assert_eq!((&*report.model, report.completed, report.prompt_tokens, report.output_tokens), ("tiny", 3, 120, 15));
    assert_eq!(report.token_gap_ms.unwrap().count, 12);
    for flags in [flags.to_owned(), format!("{flags} --reuse-prompts"), format!("{flags} --reuse-prompts")] {
        bench(&url, &flags).await;
    }
    let prompts = prompts.lock().unwrap();
    let words = |index: usize| prompts[index].split_whitespace().collect::<Vec<_>>();
    assert!(words(1)[..20] == words(3)[..20] && words(1)[20..] != words(3)[20..] && words(1)[..20] != words(2)[..20]);
    assert!(words(1) != words(5) && words(9) == words(13));
}

#[tokio::test]
async fn failures_are_counted_by_cause() {
    let (url, _) = serve(|n| [DONE, "", "data: {\"error\": {\"message\": \"worker lost\"}}\n\n"][n % 3]).await;
    let report = bench(&url, "--load poisson --rate 1000 --requests 6 --output-tokens 2").await;
    assert_eq!(
        (report.completed, report.errors["worker lost"], report.errors["the stream ended without [DONE]"]),
        (2, 2, 2)
    );
    let refused = format!("{:#}", measure(&url, &args(&url)).await.unwrap_err());
    assert!(refused.ends_with("401 Unauthorized: wrong key"), "{refused}");
}

#[tokio::test]
async fn a_profile_reads_the_cluster_view_under_the_urls_path() {
    let models = async || Json(json!({"data": [{"id": "tiny"}]}));
    let view = async || Json(json!({"workers": [{"role": "decode"}, {"role": "both"}]}));
    let app = Router::new().route("/llm/v1/models", get(models)).route("/llm/v1/cluster", get(view));
    let error = CostProfile::measure(&format!("{}/llm", listen(app).await), None, None).await.unwrap_err();
    assert!(error.to_string().ends_with("one worker or group that decodes, not 2"), "{error:#}");
}

#[tokio::test]
async fn a_mixed_load_ends_by_itself() {
    let (url, _) = serve(|_| DONE).await;
    let report = bench(&url, "--load mixed --duration-seconds 0.25 --rate 10 --concurrency 1 --prompt-tokens 9").await;
    assert_eq!((report.seconds, report.failed, report.first_token_ms.unwrap().count), (0.25, 0, 3));
}

#[tokio::test]
async fn a_replay_is_saved_and_plotted_beside_another() {
    let ((url, _), folder) = (serve(|_| DONE).await, tempfile::tempdir().unwrap());
    let [trace, saved, plot] =
        ["t.jsonl", "a.json", "p.svg"].map(|name| folder.path().join(name).display().to_string());
    let line = r#"{"timestamp": 0, "input_length": 512, "output_length": 8, "hash_ids": [1]}"#;
    std::fs::write(&trace, format!("\u{feff}{line}\r\n")).unwrap();
    run(args(&format!("{url} --api-key key --trace {trace} --label <a&b> --output {saved}"))).await.unwrap();
    assert_eq!(BenchReport::read(saved.as_ref()).unwrap().prompt_tokens, 64);

    run(args(&format!("{url} --api-key key --trace {trace} --label next --compare {saved} --plot {plot}")))
        .await
        .unwrap();
    let svg = std::fs::read_to_string(&plot).unwrap();
    assert!(svg.contains("&lt;a&amp;b&gt;") && svg.contains("next"));
    let error = format!("{:#}", run(args(&format!("--compare {trace}"))).await.unwrap_err());
    assert!(error.contains("not a saved run"), "{error}");
}
