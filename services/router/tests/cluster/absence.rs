//! Models that have no worker.

use std::time::Instant;

use baton_router::cluster::Arrival;
use futures::FutureExt;

use super::*;

async fn ask(router: &Router, model: &str, mut options: SubmitOptions) -> Result<JobSummary, Refusal> {
    let arrival = Arrival { model: Some(model), request_ids: &["r"], bytes: 1 };
    let model = router.cluster.admit(arrival, &mut options).await?;
    Ok(router.submit_to(&model, &job(40, 1, 4), options)?.finish().await)
}

fn waiting(timeout: Duration) -> SubmitOptions {
    SubmitOptions { queue_timeout: Some(timeout), ..SubmitOptions::default() }
}

#[tokio::test]
async fn a_model_without_workers_stays_known_and_holds_the_requests_that_ask() {
    let router = Router::start(&[]);
    drop(router.add(Role::Both).await);
    eventually(async || !router.cluster.ready()).await;
    let _other = router.connect(Worker::start(mock::worker_info("other", Role::Both), "127.0.0.1:0")).await;
    router.assert_metric(r#"baton_workers{model="m",role="both"} 0.0"#);
    let at_once = ask(&router, "m", SubmitOptions::default()).now_or_never();
    assert!(matches!(at_once, Some(Err(Refusal::Unavailable(_)))));
    assert!(matches!(ask(&router, "m", waiting(Duration::from_millis(20))).await, Err(Refusal::Unavailable(_))));
    router.assert_metric(r#"baton_requests_total{model="m",outcome="unavailable"} 2"#);
    assert!(router.cluster.recent_requests()[0].queue_ms >= 20.0);
    assert!(matches!(ask(&router, "third", waiting(TIMEOUT)).await, Err(Refusal::NotFound(_))));

    let scale_up = async {
        router.shows(r#"baton_requests_held{model="m"} 1.0"#).await;
        let seen = Instant::now();
        router.assert_metric(r#"baton_requests_open{model="m"} 1.0"#);
        router.assert_metric(r#"vllm:num_requests_waiting{model_name="m"} 1.0"#);
        assert_eq!(router.cluster.view().await.absent_models[0].held, 1);
        let mut info = mock::worker_info("m", Role::Both);
        info.pairing.as_mut().unwrap().weights = "new".into();
        let worker = Worker::start(info, "127.0.0.1:0");
        (seen.elapsed(), router.connect(worker).await)
    };
    let (summary, (waited, worker)) = tokio::join!(ask(&router, "m", waiting(TIMEOUT)), scale_up);
    assert!(summary.unwrap().timings.queue >= waited);
    assert!(Duration::from_millis(worker.starts()[0].queue_ms.into()) <= TIMEOUT - waited);
    router.assert_metric(r#"baton_requests_held{model="m"} 0.0"#);
}

#[tokio::test]
async fn a_held_request_can_be_aborted_cancelled_or_turned_away() {
    let router = Router::start(&["--known-models", "m", "--wait-for-workers"]);
    assert_eq!(router.cluster.declared_but_absent(), ["m"]);
    let abort = async {
        router.shows(r#"baton_requests_held{model="m"} 1.0"#).await;
        router.abort("r")
    };
    let (verdict, aborted) = tokio::join!(ask(&router, "m", SubmitOptions::default()), abort);
    assert!(matches!((verdict, aborted), (Err(Refusal::Unavailable(_)), 1)));

    let now = Instant::now();
    for deadline in [now + 10 * TIMEOUT, now] {
        let options = SubmitOptions { call: Some(now..deadline), ..SubmitOptions::default() };
        assert!(ask(&router, "m", options).now_or_never().is_none());
    }
    let huge = Arrival { model: None, request_ids: &["r"], bytes: 1 << 30 };
    assert!(router.cluster.admit(huge, &mut SubmitOptions::default()).await.is_err());
    let ends = router.cluster.recent_requests();
    let outcomes = Vec::from_iter(ends.iter().map(|request| &*request.outcome));
    assert_eq!(outcomes, ["overloaded", "timed_out", "cancelled", "aborted"]);
    assert!(ends.iter().all(|request| request.model == "m" && request.first_token_ms.is_none()));
    router.assert_metric(r#"baton_requests_held{model="m"} 0.0"#);
}

#[tokio::test]
async fn a_request_by_another_name_is_demand_for_the_base_model() {
    let router = Router::start(&[]);
    let mut info = mock::worker_info("m", Role::Both);
    info.model.as_mut().unwrap().aliases = vec!["alias".into()];
    let worker = router.connect(Worker::start(info, "127.0.0.1:0")).await;
    router.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    let names = ["alias", "poet", "m:poet"];
    for name in names {
        ask(&router, name, SubmitOptions::default()).await.unwrap();
    }
    drop(worker);
    eventually(async || !router.cluster.ready()).await;
    for name in names {
        ask(&router, name, SubmitOptions::default()).await.unwrap_err();
    }
    router.assert_metric(r#"baton_requests_total{model="m",outcome="unavailable"} 3"#);
}
