//! Times the CPU kernels in whole forward passes, with no scheduler or server around them.
//!
//! The machine's limits are sampled before and after every pass, and the higher counts, so that shares stay meaningful
//! on a noisy host.

mod llama;

use std::sync::Arc;
use std::time::Instant;

use baton_cpu::roofline::Roofline;
use baton_cpu::{CpuBackend, Isa};
use baton_kernels::Result;
use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{KvType, PageId};
use baton_protocol::{LogprobsWanted, OutputSpec, Pick, Sample, SamplingParams};
use clap::Parser;
use llama::{Format, Llama, OPERATIONS, Shape, Size};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "135m")]
    size: Size,
    #[arg(long, default_value = "bf16", value_delimiter = ',')]
    formats: Vec<Format>,
    /// Each of these is timed with each format of weights.
    #[arg(long, default_value = "bf16", value_delimiter = ',')]
    kv_types: Vec<KvType>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// The default is the fastest that the machine has.
    #[arg(long)]
    isa: Option<Isa>,
    /// Prompt lengths to time.
    #[arg(long, default_value = "512,4096", value_delimiter = ',', num_args = 0..)]
    prefill: Vec<usize>,
    /// Numbers of streams to decode together.
    #[arg(long, default_value = "1,8,32", value_delimiter = ',', num_args = 0.., value_parser = clap::value_parser!(u8).range(1..=32))]
    decode: Vec<u8>,
    /// The tokens that each decoding stream already has.
    #[arg(long, default_value_t = 160)]
    context: usize,
    /// About how long to repeat each measurement.
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
}

struct Bench {
    llama: Llama,
    probe: Roofline,
    shape: Shape,
    format: Format,
    seconds: f64,
    read: OutputSpec,
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

impl Bench {
    /// Runs positions `start..end` of every sequence, in steps as large as the buffers allow.
    fn advance(&mut self, tables: &[&[PageId]], start: usize, end: usize) -> Result<()> {
        let chunk = Llama::MOST_ROWS / tables.len();
        (start..end)
            .step_by(chunk)
            .try_for_each(|start| self.llama.step(tables, start, chunk.min(end - start), &self.read))
    }

    /// Returns peak operations and bytes read, each per second.
    fn limits(&self) -> [f64; 2] {
        let int8_peak = if self.format == Format::Int8 { self.probe.int8_peak() } else { None };
        [int8_peak.unwrap_or_else(|| self.probe.float_peak()), self.probe.read_bandwidth()]
    }

    fn measure(&mut self, name: &str, sequences: usize, start: usize, tokens: usize) -> Result<()> {
        let length = (start + tokens).div_ceil(PAGE_TOKENS);
        let pages: Vec<_> = (0..(sequences * length) as u32).map(PageId).collect();
        let tables: Vec<_> = pages.chunks(length).collect();
        self.advance(&tables[..1], 0, start + tokens.min(Llama::MOST_ROWS))?;
        // This also maps every page, so that no pass pays for page faults.
        let filled = (start + tokens.min(Llama::MOST_ROWS)).div_ceil(PAGE_TOKENS);
        let copies: Vec<_> = pages[filled..].iter().map(|&page| (pages[page.index() % filled], page)).collect();
        self.llama.copy_pages(&copies)?;
        self.llama.seconds.fill(0.0);
        let operations = sequences as f64 * self.shape.operations(start, tokens);
        let bytes = self.shape.weight_bytes(self.format) + self.shape.kv_bytes(sequences * start);
        let (started, mut samples) = (Instant::now(), [const { Vec::new() }; 3]);
        while samples[0].is_empty() || started.elapsed().as_secs_f64() < self.seconds {
            let before = self.limits();
            let pass = Instant::now();
            self.advance(&tables, start, start + tokens)?;
            let elapsed = pass.elapsed().as_secs_f64();
            let after = self.limits();
            let [peak, bandwidth] = [0, 1].map(|limit| before[limit].max(after[limit]));
            let amounts = [(sequences * tokens) as f64, 100.0 * operations / peak, 100.0 * bytes / bandwidth];
            samples.iter_mut().zip(amounts).for_each(|(samples, amount)| samples.push(amount / elapsed));
        }
        let [speed, of_peak, of_bandwidth] = samples.map(median);
        print!("{name:<14}{speed:>9.0}{of_peak:>8.0}%{of_bandwidth:>10.0}%");
        let total: f64 = self.llama.seconds.iter().sum();
        self.llama.seconds.iter().for_each(|seconds| print!("{:>10.1}%", 100.0 * seconds / total));
        println!();
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let decode_pages = Llama::MOST_SEQUENCES * (args.context + 1).div_ceil(PAGE_TOKENS);
    let pages = args.prefill.iter().map(|tokens| tokens.div_ceil(PAGE_TOKENS)).fold(decode_pages, usize::max);
    // Every output does both costly things at once: nucleus sampling, and logprobs.
    let params = Arc::new(SamplingParams { temperature: 1.0, top_p: 0.95, ..SamplingParams::default() });
    let pick = Pick::Sample(Sample { params, ..Sample::default() });
    let read = OutputSpec { pick, logprobs: Some(LogprobsWanted { top: 5, ids: Vec::new() }), ..OutputSpec::default() };
    for (&format, &kv_type) in args.formats.iter().flat_map(|format| args.kv_types.iter().map(move |kv| (format, kv))) {
        let shape = Shape::new(args.size, kv_type);
        let llama = Llama::new(
            Box::new(CpuBackend::new(args.threads, args.isa)?),
            Shape::new(args.size, kv_type),
            format,
            pages,
        )?;
        let probe = Roofline::new(args.threads, args.isa, shape.weight_bytes(format) as usize)?;
        let isa = args.isa.unwrap_or_else(Isa::best);
        let (kv, threads) = (kv_type.name(), args.threads);
        println!("\n{format:?} on {isa}, {threads} threads, {kv} KV; packed in {:.2} s", llama.load_seconds);
        let operations = OPERATIONS.map(|name| format!("{name:>11}")).concat();
        println!("{:<14}{:>9}{:>9}{:>11}{operations}", "work", "tokens/s", "of peak", "of reading");
        let mut bench = Bench { llama, probe, shape, format, seconds: args.seconds, read: read.clone() };
        for &tokens in args.prefill.iter().filter(|&&tokens| tokens > 0) {
            bench.measure(&format!("prefill {tokens}"), 1, 0, tokens)?;
        }
        for &streams in &args.decode {
            bench.measure(&format!("decode {streams}"), streams.into(), args.context, 1)?;
        }
    }
    Ok(())
}
