//! Runs on real processes that are too long, or too dependent on timing, to be tests.

mod chaos;
mod costly;
mod network;
mod overload;
mod pause;
mod update;

use baton_engine_stand_in::{StandIn, StandInArgs};
use clap::Parser;

/// Breaks and overloads a cluster of the `baton` beside this program, or of BATON_TEST_BINARY
#[derive(Parser)]
enum Drill {
    /// Inject faults and change weights under load, in network namespaces, and compare every answer with a single worker's
    Chaos(chaos::ChaosArgs),
    /// Send costly legal requests, and check that they hurt neither a process nor another client
    Costly(costly::CostlyArgs),
    /// Measure how long a stream pauses when its decode worker is killed or frozen
    Pause(pause::PauseArgs),
    /// Measure how long a stream pauses for an update of the weights, beside the time to load them
    Update(update::UpdateArgs),
    /// Measure goodput and memory at up to ten times the cluster's capacity
    Overload(overload::OverloadArgs),
    /// Run a stand-in for a server of vLLM or SGLang, until it is killed
    Engine(StandInArgs),
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    match Drill::parse() {
        Drill::Chaos(args) => chaos::run(args).await,
        Drill::Costly(args) => costly::run(args).await,
        Drill::Pause(args) => pause::run(args).await,
        Drill::Update(args) => update::run(args).await,
        Drill::Overload(args) => overload::run(args).await,
        Drill::Engine(args) => {
            let engine = StandIn::start(args).await.expect("the stand-in cannot start");
            println!("{}", engine.url);
            std::future::pending().await
        }
    }
}
