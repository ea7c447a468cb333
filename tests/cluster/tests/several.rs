//! Calls that must find their target among several routers or several models.

use baton_tests::{Ask, Cluster, Model, prompt, until};
use baton_wire::v1::{AbortRequest, FinishReason};
use serde_json::json;

#[tokio::test]
async fn an_abort_reaches_a_request_through_any_router() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    let other = cluster.another_router(&[]).await;
    tokio::join!(other.sees(&prefill), other.sees(&decode));
    let open = async |id: &str| {
        let mut ask = Ask::new(prompt(1, 40)).sampling(|sampling| sampling.max_tokens = None);
        ask.0.request_id = id.to_owned();
        let mut stream = cluster.router.open(&ask).await;
        stream.read(1).await;
        stream
    };
    let abort = async |request_ids: &[&str], all| {
        let request = AbortRequest { request_ids: request_ids.iter().map(|&id| id.to_owned()).collect(), all };
        other.grpc.clone().abort(request).await.unwrap().into_inner().aborted
    };
    let aborts = async {
        let (named, bystander) = tokio::join!(open("named"), open("bystander"));
        assert_eq!(abort(&["named", "unknown"], false).await, 1);
        assert_eq!(named.finish().await.choices[0].finish, FinishReason::Abort);
        until("one request to be left", async || other.figure(&decode, "/running").await == 1).await;
        assert_eq!(abort(&[], true).await, 1);
        assert_eq!(bystander.finish().await.choices[0].finish, FinishReason::Abort);
    };
    decode.crawl(aborts).await;
    decode.thaw();
    assert_eq!(cluster.router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn each_model_has_its_own_names_template_and_cache() {
    let folder = tempfile::tempdir().unwrap();
    let [for_all, for_big] = ["all", "big"].map(|text| {
        let path = folder.path().join(text);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    });
    let flags = [
        ["--chat-template", &for_all],
        ["--model-chat-template", &format!("big={for_big}")],
        ["--tool-call-parser", "mistral"],
        ["--model-tool-call-parser", "big=llama"],
    ];
    let cluster = Cluster::start(&Model::tiny(), flags.as_flattened()).await;
    let router = &cluster.router;
    let (small, big) = tokio::join!(
        cluster.worker("both", &["--served-model-name", "small"]),
        cluster.worker("both", &["--served-model-name", "big,large"]),
    );

    for (asked, first_name, template, parser) in
        [("small", "small", "all", "mistral"), ("large", "big", "big", "llama")]
    {
        let messages = json!([{ "role": "user", "content": "Hi" }]);
        let chat = json!({ "model": asked, "messages": messages, "max_tokens": 40, "ignore_eos": true, "return_prompt_text": true });
        let reply = router.post("/v1/chat/completions", &chat).await.ok();
        assert_eq!((&reply["model"], &reply["prompt_text"]), (&json!(first_name), &json!(template)));
        assert_eq!(router.get(&format!("/model_info?model={asked}")).await.ok()["tool_call_parser"], parser);
    }

    router.settle().await;
    assert_eq!(router.get("/flush_cache?model=absent").await.status, 404);
    assert!(router.figure(&big, "/pages/cached").await > 0);
    assert_eq!(router.get("/flush_cache?model=big").await.status, 200);
    assert_eq!(router.figure(&big, "/pages/cached").await, 0);
    assert!(router.figure(&small, "/pages/cached").await > 0);
    cluster.finish().await;
}
