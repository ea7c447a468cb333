//! Workers on one machine share their packed weights and their cores.

use std::fs;

use baton_tests::{Ask, Cluster, Host, Model, Router, prompt, single_worker_answers, until};
use rustix::process::Signal;

use crate::serve::{pids, signal};

/// The inode of the shared weights that a process has mapped.
fn weights_of(pid: u32) -> Option<String> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let line = maps.lines().find(|line| line.contains("memfd:baton") && line.contains("-weights-"))?;
    let fields: Vec<_> = line.split_whitespace().collect();
    assert_eq!(fields[1], "r--s", "{line}");
    Some(fields[4].to_owned())
}

/// Whether the process may have huge pages, in the kernel's words.
fn huge_pages_of(pid: u32) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find(|line| line.starts_with("THP_enabled")).map(String::from)
}

/// The clock ticks that a process's helper threads have computed for.
fn helper_ticks(pid: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok());
    let ticks = |stat: String| stat.split_once("(kernel-")?.1.split(' ').nth(12)?.parse::<u64>().ok();
    stats.filter_map(ticks).sum()
}

#[tokio::test]
async fn one_copy_of_the_weights_outlives_all_the_children_of_serve() {
    let (model, ask) = (Model::tiny(), Ask::new(prompt(1, 100)));
    let private = Router::serve(&model, &["--private-weights"]).await;
    let expected = private.generate(&ask).await;
    assert_eq!(Vec::from_iter(pids(&private).await.into_iter().map(weights_of)), [None, None]);

    let serve = Router::serve(&model, &["--disaggregate", "always"]).await;
    let first = pids(&serve).await;
    let copy = weights_of(first[0]);
    assert!(copy.is_some() && copy == weights_of(first[1]));
    assert_eq!(huge_pages_of(first[0]), huge_pages_of(std::process::id()));
    first.iter().for_each(|&pid| signal(pid, Signal::KILL));
    until("successors", async || pids(&serve).await.iter().filter(|pid| !first.contains(pid)).count() == 2).await;
    assert!(pids(&serve).await.into_iter().all(|pid| weights_of(pid) == copy));
    serve.answers("/ready").await;
    assert_eq!(serve.generate(&ask).await.choices, expected.choices);
}

#[tokio::test]
async fn separate_workers_share_only_equal_weights_and_do_without_a_frozen_holder() {
    let (model, ask) = (Model::tiny(), Ask::new(prompt(1, 100)));
    let cluster = Cluster::start(&model, &["--disaggregate", "always"]).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    let copy = weights_of(prefill.pid());
    assert!(copy.is_some() && copy == weights_of(decode.pid()));
    let expected = cluster.router.generate(&ask).await;

    let quantized = Router::serve(&model, &["--quantize", "int8"]).await;
    assert_ne!(weights_of(pids(&quantized).await[0]), copy);

    [&prefill, &decode].iter().for_each(|worker| worker.freeze());
    let alone = Router::serve(&model, &[]).await;
    [&prefill, &decode].iter().for_each(|worker| worker.thaw());
    assert!(alone.process.log().contains("cannot share the weights"));
    assert_eq!(alone.generate(&ask).await.choices, expected.choices);

    // Other weights of the same size, under the same name.
    let file = |model: &Model| format!("{}/model.safetensors", model.path());
    fs::copy(file(&Model::tiny_sibling()), file(&model)).unwrap();
    let rewritten = Router::serve(&model, &[]).await;
    assert!(rewritten.generate(&ask).await.difference(&expected).is_some());
    cluster.finish().await;
}

#[tokio::test]
async fn each_worker_of_a_pair_computes_on_the_cores_that_the_other_leaves() {
    assert!(std::thread::available_parallelism().unwrap().get() >= 2, "this test needs two cores");
    let (model, ask) = (Model::real(), |seed| Ask::new(prompt(seed, 64)).tokens(16));
    let program = model.served_by("serve").under(&["env", "--unset=BATON_THREADS"]);
    let serve = Router::spawn(Host::LOOPBACK, program.flag("--disaggregate", "always"));
    serve.answers("/ready").await;
    let workers = pids(&serve).await;
    let before = Vec::from_iter(workers.iter().copied().map(helper_ticks));
    let mut answers = Vec::new();
    until("borrowed cores", async || {
        answers.push(serve.generate(&ask(answers.len() as _)).await);
        workers.iter().zip(&before).all(|(&pid, &before)| helper_ticks(pid) > before)
    })
    .await;
    assert_eq!(answers[0].choices, single_worker_answers(&model, &[ask(0)]).await[0].choices);
}
