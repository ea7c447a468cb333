//! Ids and logprobs do not depend on the route, the batch, the cache or preemption.

use baton_tests::{Answer, Ask, Cluster, Model, prompt, single_worker_answers};

const POOL: [&str; 2] = ["--kv-tokens", "4096"];

/// Prompts of ragged lengths in three families that share a prefix, half greedy and half seeded.
fn crowd(count: u64, prompt_length: usize, answer_length: u32) -> Vec<Ask> {
    let ask = |index: u64| {
        let own = prompt(100 + index, prompt_length * (1 + index as usize % 5) / 3 + index as usize);
        let ask = Ask::new([prompt(index % 3, 40), own].concat()).tokens(answer_length);
        match index % 4 {
            1 => ask.seeded(index),
            3 => ask.seeded(index).penalized().choices(2),
            _ => ask,
        }
    };
    let asks: Vec<Ask> = (0..count).map(ask).collect();
    let demand: usize = asks.iter().map(|ask| ask.0.token_ids.len() - 40 + answer_length as usize).sum();
    assert!(demand > 4096, "the crowd must not fit in the pool");
    asks
}

/// Returns the transport that the decode worker reports.
async fn split_equals_single(model: &Model, asks: &[Ask], flags: &[&str]) -> String {
    let split = async {
        let cluster = Cluster::split(model).await;
        let (_prefill, decode) = cluster.pair(&[&POOL, flags].concat()).await;
        let answers = cluster.router.generate_all(asks).await;
        assert_eq!(cluster.router.figure(&decode, "/pages/total").await, 4096 / 16);
        assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
        let transport = cluster.router.view(&decode).await["transfer"]["transport"].as_str().unwrap().to_owned();
        cluster.finish().await;
        (answers, transport)
    };
    let ((answers, transport), expected) = tokio::join!(split, single_worker_answers(model, asks));
    Answer::assert_all_same(&answers, &expected);
    transport
}

#[tokio::test]
async fn the_real_model_answers_alike_alone_and_in_a_loaded_split_cluster() {
    split_equals_single(&Model::real(), &crowd(16, 260, 20), &["--threads", "2"]).await;
}

#[tokio::test]
async fn a_crowd_that_outgrows_the_pool_answers_alike_over_tcp() {
    assert_eq!(split_equals_single(&Model::tiny(), &crowd(32, 150, 400), &["--transport", "tcp"]).await, "tcp");
}

#[tokio::test]
async fn a_crowd_that_outgrows_the_pool_answers_alike_over_ucx() {
    let transport = split_equals_single(&Model::tiny(), &crowd(32, 150, 400), &["--transport", "ucx"]).await;
    assert!(transport.starts_with("ucx/"), "{transport}");
}
