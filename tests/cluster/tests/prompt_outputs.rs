//! A prompt's scores and hidden states, on the stream that carries other jobs' tokens too.

use baton_tests::{Cluster, Model, Worker, prompt, within};
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{Job, LogprobsWanted, Order, Orders, Prefilled, Start, event, order};
use futures::{StreamExt, stream};

/// Runs a job as a router would, and returns its events.
pub async fn run_on(worker: &Worker, job: Job, takes_prompt_outputs: bool) -> Vec<event::Kind> {
    let start = Box::new(Start { job: Some(job), takes_prompt_outputs, ..Start::default() });
    let orders = Orders { orders: vec![Order { assignment: 1, kind: Some(order::Kind::Start(start)) }] };
    let mut client = WorkerClient::connect(format!("http://{}", worker.address)).await.unwrap();
    let mut reports = client.session(stream::iter([orders]).chain(stream::pending())).await.unwrap().into_inner();
    let mut events = Vec::new();
    while !matches!(events.last(), Some(event::Kind::Ended(_))) {
        let report = within("a report", reports.message()).await.unwrap().unwrap();
        events.extend(report.events.into_iter().filter_map(|event| event.kind));
    }
    events
}

#[tokio::test]
async fn readings_come_chunk_by_chunk_unless_the_router_is_too_old() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let worker = cluster.worker("both", &["--max-prefill-tokens=64"]).await;
    let prompt_logprobs = Some(LogprobsWanted { top: 5, ids: Vec::new() });
    let job = Job { prompt: prompt(1, 1000), prompt_logprobs, hidden_states: true, ..Job::default() };
    let parts = async |in_parts| -> Vec<Box<Prefilled>> {
        let events = run_on(&worker, job.clone(), in_parts).await.into_iter();
        let parts = events.filter_map(|event| match event {
            event::Kind::PromptOutputs(part) | event::Kind::Prefilled(part) => Some(part),
            _ => None,
        });
        parts.collect()
    };
    let (whole, parts) = (parts(false).await, parts(true).await);
    assert_eq!((whole.len(), whole[0].prompt_logprobs.len(), whole[0].hidden_states.len()), (1, 999, 1000));
    assert!(parts.iter().all(|part| part.prompt_logprobs.len() <= 64 && part.hidden_states.len() <= 64));
    assert!(parts.iter().flat_map(|part| &part.prompt_logprobs).eq(&whole[0].prompt_logprobs));
    assert!(parts.iter().flat_map(|part| &part.hidden_states).eq(&whole[0].hidden_states));
    cluster.finish().await;
}
