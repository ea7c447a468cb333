//! Changing a model's weights, settings and adapters under requests.

use super::*;

fn with_template(template: &str, eos: u32) -> Worker {
    let mut info = mock::worker_info("m", Role::Both);
    info.model.as_mut().unwrap().eos_ids = vec![eos];
    Worker::with_files(info, TextFiles::from_pieces([("chat_template.jinja".into(), template.into())]), "127.0.0.1:0")
}

fn settings(router: &Router) -> Option<(Vec<u8>, u32)> {
    let model = router.cluster.resolve(None).ok()?;
    Some((model.text().files.get("chat_template.jinja")?.to_vec(), model.info().eos_ids[0]))
}

#[tokio::test]
async fn routers_agree_on_the_settings_that_most_workers_have() {
    for (template, eos) in [("new", 1), ("old", 2)] {
        let (router, late) = (Router::start(&[]), Router::start(&[]));
        let old = router.connect(with_template("old", 1)).await;
        let new = late.connect(router.connect(with_template(template, eos)).await).await;
        let old = late.connect(old).await;
        assert_eq!(settings(&router), settings(&late));

        let newer = router.connect(with_template(template, eos)).await;
        assert_eq!(settings(&router), Some((template.into(), eos)));
        let view = router.cluster.view().await;
        let warned = view.workers.iter().filter(|worker| worker.warning.is_some()).map(|worker| &worker.id);
        assert_eq!(Vec::from_iter(warned), [&old.id]);

        drop((old, new, newer));
        eventually(async || !router.cluster.ready()).await;
        let _last = router.connect(with_template("edited", eos)).await;
        assert_eq!(settings(&router), Some(("edited".into(), eos)));
    }
}

#[tokio::test]
async fn a_request_caught_by_a_change_of_weights_runs_on_the_new_ones_if_its_tokens_fit() {
    for same_tokenizer in [true, false] {
        let router = Router::start(&[]);
        let old = router.add(Role::Both).await;
        let mut info = mock::worker_info("m", Role::Both);
        let pairing = info.pairing.as_mut().unwrap();
        *(if same_tokenizer { &mut pairing.weights } else { &mut pairing.tokenizer }) = "new".into();
        let new = router.connect(Worker::start(info, "127.0.0.1:0")).await;
        router.assert_metric(r#"baton_workers_refused{model="m"} 1.0"#);

        let resolved = router.cluster.resolve(None).unwrap();
        old.controls().load.draining = true;
        let mut sent = router.submit(&job(40, 1, 4));
        router.shows(r#"baton_workers_refused{model="m"} 0.0"#).await;
        let mut tokenized = router.submit_to(&resolved, &job(40, 1, 4), SubmitOptions::default()).unwrap();
        for reader in [&mut sent, &mut tokenized] {
            assert_eq!(reader.end().await.is_ok(), same_tokenizer);
        }
        assert_eq!(new.starts().len(), if same_tokenizer { 2 } else { 0 });
    }
}

#[tokio::test]
async fn a_request_for_a_replaced_adapter_gets_its_successor() {
    let router = Router::start(&[]);
    let worker = router.add(Role::Both).await;
    router.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    let stale = router.cluster.resolve(Some("poet")).unwrap();
    worker.controls().lacks_adapter_files = true;
    assert!(router.cluster.replace_adapter(None, "poet", "v2").await.is_err());
    assert_eq!(router.cluster.resolve(Some("poet")).unwrap().adapter(), stale.adapter());
    worker.controls().lacks_adapter_files = false;
    assert!(router.cluster.replace_adapter(None, "m", "v2").await.is_err());

    router.cluster.replace_adapter(None, "poet", "v2").await.unwrap();
    router.submit_to(&stale, &job(9, 1, 2), SubmitOptions::default()).unwrap().finish().await;
    assert_eq!(worker.starts().pop().unwrap().job.unwrap().adapter.unwrap().digest, b"v2");
}
