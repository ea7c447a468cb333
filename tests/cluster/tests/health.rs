//! `/health` follows the engine loop, and nothing else.

use std::fs;

use baton_tests::{Cluster, Model, Program, Worker, until};

use crate::workload::Workload;

const LOOP_THREAD: &str = "engine";

fn loop_thread(worker: &Worker) -> std::ffi::OsString {
    let mut threads = fs::read_dir(format!("/proc/{}/task", worker.pid())).unwrap().map(Result::unwrap);
    let is_loop = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.trim() == LOOP_THREAD)
    };
    threads.find(is_loop).expect("the worker has no loop thread").file_name()
}

#[tokio::test]
#[ignore = "needs the right to trace another process, which most desktops withhold; .ci/run runs it"]
async fn a_stuck_engine_loop_fails_health_and_loses_its_streams() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (prefill, decode) = cluster.pair(&[]).await;
    let running = decode.crawl(workload.begin(&cluster.router)).await;
    let holder = Program::new("python3").args(&["-c", include_str!("hold_thread.py")]).arg(loop_thread(&decode));
    let holder = holder.start("thread holder");
    decode.crawl(holder.until("to hold the thread", async || holder.log().contains("held"))).await;
    decode.thaw();

    running.finish().await;
    assert!(cluster.router.failovers().await > 0);
    until("/health to fail", async || decode.probes.status("/health").await == Some(503)).await;
    assert_eq!(prefill.probes.status("/health").await, Some(200));
    assert_eq!(cluster.router.status("/health").await, Some(200));

    drop(holder);
    until("/health to recover", async || decode.probes.status("/health").await == Some(200)).await;
    cluster.router.sees(&decode).await;
    cluster.finish().await;
}
