//! Placing, joining, stopping and refusing jobs while all workers are healthy.

use std::collections::HashSet;

use baton_wire::internal::start::Route;
use baton_wire::internal::{Outcome, ProtocolRange};
use futures::FutureExt;

use super::*;

#[tokio::test]
async fn both_assignments_share_a_room_and_name_each_other() {
    let router = Router::start(ALWAYS);
    let (prefill, decode) = (router.add(Role::Prefill).await, router.add(Role::Decode).await);
    let summary = router.submit(&job(40, 3, 5)).finish().await;
    assert_eq!(summary.timings.prefill, Duration::from_micros(700));

    let routes = (prefill.starts().remove(0).route, decode.starts().remove(0).route);
    let (Some(Route::Export(export)), Some(Route::Import(import))) = routes else { panic!("{routes:?}") };
    assert_eq!((export.id.len(), &export.id, export.tokens), (16, &import.id, 39));
    assert_eq!((export.peer_id, export.peer_address), (decode.id.clone(), decode.address.to_string()));
    assert_eq!(import.peer_id, prefill.id);

    let recent = router.cluster.recent_requests().remove(0);
    assert_eq!((&recent.prefill_worker, &recent.decode_worker, recent.generated_tokens), (&prefill.id, &decode.id, 15));
    router.assert_metric(r#"baton_requests_total{model="m",outcome="done"} 1"#);
    router.assert_metric(r#"baton_workers{model="m",role="decode"} 1.0"#);
}

/// This uses one worker, since tokens that overtake an exporter's report are held, and have no gaps.
#[tokio::test]
async fn gaps_are_counted_in_the_first_choice() {
    let router = Router::start(ALWAYS);
    let _worker = router.add(Role::Both).await;
    router.submit(&job(40, 3, 5)).finish().await;
    router.assert_metric(r#"baton_token_gap_seconds_count{model="m"} 4"#);
}

#[tokio::test]
async fn tokens_wait_for_the_exporters_scores() {
    let router = Router::start(ALWAYS);
    let (prefill, _decode) = (router.add(Role::Prefill).await, router.add(Role::Decode).await);
    prefill.controls().hold_exports = true;
    let mut reader = router.submit(&Job { prompt_logprobs: Some(LogprobsWanted::default()), ..job(5, 1, 8) });
    eventually(async || router.cluster.metrics().contains("baton_generated_tokens_total{model=\"m\"} 8")).await;
    assert!(reader.submitted.next().now_or_never().is_none());
    prefill.controls().hold_exports = false;
    reader.finish().await;
    let scores: Vec<_> = reader.prompt.unwrap().logprobs.iter().map(|scores| scores.logprob).collect();
    assert_eq!(scores, [-1.0, -2.0, -3.0, -4.0]);
}

#[tokio::test]
async fn rooms_differ_between_routers_prompts_and_attempts() {
    let routers = [Router::start(ALWAYS), Router::start(ALWAYS)];
    let _prefill = routers[1].connect(routers[0].add(Role::Prefill).await).await;
    let decode = routers[1].connect(routers[0].add(Role::Decode).await).await;
    decode.controls().refusals.push(Outcome::RoomFailed);
    for router in routers.iter().chain(&routers) {
        router.submit(&job(40, 3, 4)).finish().await;
    }
    let room = |start: Start| if let Some(Route::Import(room)) = start.route { room.id } else { panic!("not split") };
    assert_eq!(decode.starts().into_iter().map(room).collect::<HashSet<_>>().len(), 5);
}

#[tokio::test]
async fn dropping_aborting_and_stopping_a_choice_all_reach_the_workers() {
    let router = Router::start(ALWAYS);
    let (prefill, decode) = (router.add(Role::Prefill).await, router.add(Role::Decode).await);
    let running = |count| [&prefill, &decode].iter().all(|worker| worker.controls().load.running == count);
    prefill.controls().hold_exports = true;
    decode.controls().hold_at = Some(2);

    let reader = router.submit(&job(40, 1, 9));
    eventually(async || running(1)).await;
    drop(reader);
    eventually(async || running(0)).await;

    prefill.controls().hold_exports = false;
    let mut reader = router.submit(&job(40, 1, 9));
    reader.read(2).await;
    assert_eq!((router.abort("other"), router.abort("r")), (0, 1));
    assert!(reader.end().await.unwrap().aborted);

    let mut reader = router.submit(&job(40, 2, 9));
    reader.read(2).await;
    reader.submitted.cancel_choice(0);
    decode.controls().hold_at = None;
    assert!(!reader.end().await.unwrap().aborted);
    assert_eq!((reader.tokens[0].len(), reader.tokens[1].len()), (2, 9));
    eventually(async || running(0)).await;
    router.assert_metric(r#"baton_requests_open{model="m"} 0.0"#);
}

#[tokio::test]
async fn a_reader_that_stops_is_dropped_alone() {
    let router = Router::start(&[]);
    let worker = router.add(Role::Both).await;
    let mut stopped = router.submit(&job(4, 256, 1_000_000));
    stopped.read(1).await;
    router.submit(&job(4, 1, 50)).finish().await;
    eventually(async || worker.controls().load.running == 0).await;
    assert!(matches!(stopped.end().await, Err(Refusal::Failed(message)) if message.contains("behind")));
}

#[tokio::test]
async fn a_repeated_prompt_follows_its_cache_unless_it_is_pinned() {
    let router = Router::start(&[]);
    let workers = [router.add(Role::Both).await, router.add(Role::Both).await];
    workers.iter().for_each(|worker| worker.controls().caching = true);
    for _ in 0..4 {
        router.submit(&job(2000, 1, 2)).finish().await;
    }
    assert_eq!(workers.each_ref().map(|worker| worker.starts().len()), [4, 0]);

    let pin = |id: &str| SubmitOptions { pin: vec![id.into()], ..SubmitOptions::default() };
    router.try_submit(&job(2000, 1, 2), pin(&workers[1].id)).unwrap().finish().await;
    let source = workers[1].starts().remove(0).prefix_source.unwrap();
    assert_eq!((&source.id, source.tokens), (&workers[0].id, 1984));
    let unknown = router.try_submit(&job(9, 1, 2), pin("nobody")).err();
    assert!(matches!(unknown, Some(Refusal::Invalid { field: Some("worker"), .. })));
}

#[tokio::test]
async fn refusals_come_before_any_event() {
    let router = Router::start(&[]);
    assert!(matches!(router.cluster.resolve(Some("m")), Err(Refusal::Unavailable(_))));
    assert!(!router.cluster.ready());
    let info = WorkerInfo { max_running: 1, max_waiting: 1, kv_tokens: 64, ..mock::worker_info("m", Role::Both) };
    let worker = router.connect(Worker::start(info, "127.0.0.1:0")).await;
    assert!(router.cluster.ready());
    assert_eq!(router.cluster.resolve(None).unwrap().max_length(), 64);
    let refusal = |job| router.try_submit(&job, SubmitOptions::default()).err();
    assert!(matches!(refusal(job(60, 1, 5)), Some(Refusal::Invalid { .. })));

    worker.controls().refusals.push(Outcome::Invalid);
    let first = router.submit(&job(9, 1, 5)).step().await.unwrap();
    assert_eq!(first, Err(Refusal::Invalid { field: None, message: "OUTCOME_INVALID".into() }));

    worker.controls().hold_at = Some(1);
    let _open = [router.submit(&job(9, 1, 5)), router.submit(&job(9, 1, 5))];
    assert!(matches!(refusal(job(9, 1, 5)), Some(Refusal::Overloaded { .. })));
    router.assert_metric(r#"baton_requests_total{model="m",outcome="overloaded"} 1"#);
}

#[tokio::test]
async fn gateways_count_each_request_once_wherever_it_runs() {
    let router = Router::start(ALWAYS);
    let (prefill, decode) = (router.add(Role::Prefill).await, router.add(Role::Decode).await);
    prefill.controls().load.waiting = 7;
    prefill.controls().load.waiting_exports = 2;
    decode.controls().load.waiting = 2;
    router.shows(r#"baton_requests_waiting{model="m",role="decode"} 2.0"#).await;
    router.shows(r#"vllm:num_requests_waiting{model_name="m"} 7.0"#).await;
    prefill.controls().hold_at = Some(0);
    let _alone = router.submit(&job(40, 1, 1));
    router.shows(r#"vllm:num_requests_running{model_name="m"} 1.0"#).await;
}

#[tokio::test]
async fn several_models_are_kept_apart_also_over_ipv6() {
    let router = Router::start(&[]);
    let _first = router.add(Role::Both).await;
    let second = router.connect(Worker::start(mock::worker_info("other", Role::Both), "[::1]:0")).await;
    assert!(matches!(router.cluster.resolve(None), Err(Refusal::Invalid { field: Some("model"), .. })));
    assert!(matches!(router.cluster.resolve(Some("third")), Err(Refusal::NotFound(_))));
    let model = router.cluster.resolve(Some("other")).unwrap();
    router.submit_to(&model, &job(9, 1, 2), SubmitOptions::default()).unwrap().finish().await;
    assert_eq!(second.starts().len(), 1);

    drop((model, second));
    eventually(async || matches!(router.cluster.resolve(Some("other")), Err(Refusal::Unavailable(_)))).await;
}

#[tokio::test]
async fn a_worker_that_cannot_pair_is_refused_by_name_until_it_is_all_there_is() {
    let router = Router::start(ALWAYS);
    let decode = router.add(Role::Decode).await;
    let mut info = mock::worker_info("m", Role::Prefill);
    info.pairing.as_mut().unwrap().kv_type = "f16".into();
    let misfit = router.connect(Worker::start(info, "127.0.0.1:0")).await;
    let view = router.cluster.view().await.workers.remove(1);
    assert_eq!((&*view.state, view.reason.as_deref()), ("refused", Some("kv_type differs: f16 instead of bf16")));
    router.submit(&job(40, 1, 4)).finish().await;
    assert_eq!(misfit.starts(), []);

    drop(decode);
    eventually(async || router.state_of(&misfit).await.unwrap() == "ready").await;
    router.submit(&job(40, 1, 4)).finish().await;

    let info =
        WorkerInfo { protocol: Some(ProtocolRange { oldest: 90, newest: 91 }), ..mock::worker_info("m", Role::Both) };
    let future = Worker::start(info, "127.0.0.1:0");
    router.listed.add(future.address);
    let named = async || router.cluster.view().await.unreachable.iter().any(|it| it.error.contains("protocol differs"));
    eventually(named).await;
}
