//! Times the CUDA kernels in whole forward passes, with no scheduler or server around them.

#[allow(dead_code)] // Its clock on each operation would time only the queueing here.
mod llama;

use std::time::Instant;

use baton_cuda::{CudaBackend, Options};
use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{Backend, Draw, Pick, Read, Result};
use baton_kv::PageId;
use clap::Parser;
use llama::{Format, Llama, Shape, Size};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "3b")]
    size: Size,
    #[arg(long, default_value = "bf16,int8,int4,fp8", value_delimiter = ',')]
    formats: Vec<Format>,
    /// Streams to decode together.
    #[arg(long, default_value = "1,8,32", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=32))]
    decode: Vec<u8>,
    /// The tokens in a prompt, and that each decoding stream already has.
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u16).range(1..=512))]
    prompt: u16,
    /// About how long to repeat each measurement.
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (shape, prompt) = (Shape::new(args.size), usize::from(args.prompt));
    let length = (prompt + 1).div_ceil(PAGE_TOKENS);
    let most = usize::from(args.decode.iter().copied().max().unwrap_or(1));
    let pages: Vec<_> = (0..(most * length) as u32).map(PageId).collect();
    let tables: Vec<_> = pages.chunks(length).collect();
    let read = Read { pick: Pick::Sample(Draw::default()), ..Read::default() };

    for &format in &args.formats {
        let backend = CudaBackend::new(&Options::default())?;
        println!(
            "\n{format:?} on {}\n{:<14}{:>10}{:>10}{:>10}",
            backend.device(),
            "work",
            "tokens/s",
            "TFLOP/s",
            "GB/s"
        );
        let mut llama = Llama::new(Box::new(backend), Shape::new(args.size), format, pages.len())?;
        tables.chunks(1).try_for_each(|table| llama.step(table, 0, prompt, &read))?;

        let decodes = args.decode.iter().map(|&streams| (format!("decode {streams}"), streams.into(), prompt, 1));
        for (name, streams, start, tokens) in [(format!("prefill {prompt}"), 1, 0, prompt)].into_iter().chain(decodes) {
            let (started, mut passes) = (Instant::now(), 0);
            while passes == 0 || started.elapsed().as_secs_f64() < args.seconds {
                llama.step(&tables[..streams], start, tokens, &read)?;
                passes += 1;
            }
            let operations = streams as f64 * shape.operations(start, tokens);
            let bytes = shape.weight_bytes(format) + shape.kv_bytes(streams * start);
            let [speed, flops, reading] = [(streams * tokens) as f64, operations / 1e12, bytes / 1e9]
                .map(|amount| amount * f64::from(passes) / started.elapsed().as_secs_f64());
            println!("{name:<14}{speed:>10.0}{flops:>10.1}{reading:>10.0}");
        }
    }
    Ok(())
}
