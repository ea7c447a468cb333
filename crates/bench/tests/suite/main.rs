mod figures;
mod loads;
mod runs;
mod stored;

use baton_bench::BenchArgs;
use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: BenchArgs,
}

fn args(line: &str) -> BenchArgs {
    Command::try_parse_from(["bench"].into_iter().chain(line.split_whitespace())).unwrap().args
}
