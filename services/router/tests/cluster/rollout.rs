//! Changing a model's weights, settings and adapters under requests.

use baton_router::cluster::{Arrival, RolloutAction, RolloutChange};
use futures::future::try_join_all;

use super::*;

fn with_template(template: &str, eos: u32) -> Worker {
    let mut info = mock::worker_info("m", Role::Both);
    info.model.as_mut().unwrap().eos_ids = vec![eos];
    Worker::with_files(info, TextFiles::from_pieces([("chat_template.jinja".into(), template.into())]), "127.0.0.1:0")
}

/// Gives the version that each of some sessions gets.
async fn versions(router: &Router) -> Vec<ServedModel> {
    let admit = async |affinity| {
        let arrival = Arrival { model: None, request_ids: &["r"], bytes: 0 };
        router.cluster.admit(arrival, &mut SubmitOptions { affinity: Some(affinity), ..SubmitOptions::default() }).await
    };
    try_join_all((0..300).map(admit)).await.unwrap()
}

fn settings(model: &ServedModel) -> (&[u8], u32) {
    (model.text().files.get("chat_template.jinja").unwrap(), model.info().eos_ids[0])
}

#[tokio::test]
async fn routers_agree_on_shares_that_follow_the_workers_and_each_version_keeps_its_settings() {
    for (template, eos) in [("new", 1), ("old", 2)] {
        let (router, late) = (Router::start(&[]), Router::start(&[]));
        let old = router.connect(with_template("old", 1)).await;
        let new = late.connect(router.connect(with_template(template, eos)).await).await;
        let newer = late.connect(router.connect(with_template(template, eos)).await).await;
        let old = late.connect(old).await;
        let (ours, theirs) = (versions(&router).await, versions(&late).await);
        assert!(ours.iter().map(settings).eq(theirs.iter().map(settings)));
        let (of_new, of_old): (Vec<_>, Vec<_>) = ours.iter().partition(|it| settings(it) == (template.as_bytes(), eos));
        assert!((170..230).contains(&of_new.len()), "{}", of_new.len());

        router.submit_to(of_old[0], &job(9, 1, 2), SubmitOptions::default()).unwrap().finish().await;
        assert_eq!([&old, &new, &newer].map(|worker| worker.starts().len()), [1, 0, 0]);

        // Without etcd a step holds for this router alone.
        let version = Some(of_old[0].version_name().to_string());
        let step =
            RolloutChange { step: RolloutAction::Promote, model: None, version, percent: None, if_revision: None };
        router.cluster.change_rollout(&step).await.unwrap();
        assert!(versions(&router).await.iter().all(|model| settings(model) == (&b"old"[..], 1)));
        assert_eq!(router.state_of(&new).await.unwrap(), "standby");
    }
}

#[tokio::test]
async fn a_request_caught_by_a_change_of_weights_runs_on_the_new_ones_if_its_tokens_fit() {
    for same_tokenizer in [true, false] {
        let router = Router::start(&[]);
        let old = router.add(Role::Both).await;
        let resolved = router.cluster.resolve(None).unwrap();
        let mut info = mock::worker_info("m", Role::Both);
        let pairing = info.pairing.as_mut().unwrap();
        pairing.weights = "new".into();
        if !same_tokenizer {
            pairing.tokenizer = "new".into();
        }
        let new = router.connect(Worker::start(info, "127.0.0.1:0")).await;

        let submit = |options| router.submit_to(&resolved, &job(40, 1, 4), options).unwrap();
        old.controls().load.draining = true;
        let mut sent = submit(SubmitOptions::default());
        eventually(async || router.cluster.has_left(&resolved)).await;
        let mut tokenized = submit(SubmitOptions::default());
        for reader in [&mut sent, &mut tokenized] {
            let end = reader.end().await.map_err(|refusal| refusal.to_string().contains("has another tokenizer"));
            assert_eq!(end.map(drop), if same_tokenizer { Ok(()) } else { Err(true) });
        }
        let version = Some(resolved.version_name().to_string());
        let refusal = submit(SubmitOptions { version, ..SubmitOptions::default() }).end().await.unwrap_err();
        assert!(refusal.to_string().contains("no worker serves the version"), "{refusal}");
        assert_eq!(new.starts().len(), if same_tokenizer { 2 } else { 0 });
    }
}

#[tokio::test]
async fn a_new_version_gets_the_adapters_of_the_old() {
    let router = Router::start(&[]);
    let old = router.add(Role::Both).await;
    router.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    let new = router.connect(with_template("new", 1)).await;
    drop(old);
    eventually(async || router.cluster.view().await.workers.len() == 1).await;
    eventually(async || router.cluster.resolve(Some("poet")).is_ok()).await;
    let poet = router.cluster.resolve(Some("poet")).unwrap();
    router.submit_to(&poet, &job(9, 1, 2), SubmitOptions::default()).unwrap().finish().await;
    assert_eq!(new.starts().len(), 1);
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
