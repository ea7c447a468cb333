//! Measures this machine's read bandwidth and peak arithmetic, and prints them as one line of JSON.

use baton_cpu::Isa;
use baton_cpu::roofline::Roofline;
use clap::Parser;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// The default is the fastest that the machine has.
    #[arg(long)]
    isa: Option<Isa>,
    /// How much memory a read covers: use the size of the model's weights.
    #[arg(long, default_value_t = 270)]
    megabytes: usize,
}

/// Returns the median of several samples, in billions.
fn median(sample: impl Fn() -> Option<f64>) -> Option<f64> {
    let mut samples = (0..31).map(|_| sample()).collect::<Option<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Some((samples[samples.len() / 2] / 1e8).round() / 10.0)
}

fn main() -> baton_kernels::Result<()> {
    let args = Args::parse();
    let probe = Roofline::new(args.threads, args.isa, args.megabytes * 1_000_000)?;
    let limits = serde_json::json!({
        "isa": args.isa.unwrap_or_else(Isa::best).name(),
        "threads": args.threads,
        "read_gb_per_s": median(|| Some(probe.read_bandwidth())),
        "float_gflop_per_s": median(|| Some(probe.float_peak())),
        "int8_gop_per_s": median(|| probe.int8_peak()),
    });
    println!("{limits}");
    Ok(())
}
