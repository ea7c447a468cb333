//! The checks of `baton-gpu/check` that need Baton's own crates. Each result is a line of JSON on standard output.
//!
//! `docs/operate/gpu-check.md` says what they show.

mod attention;
mod engines;
mod libraries;
mod matrices;
mod products;
mod report;
mod setup;
mod steps;
mod timing;
mod variants;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::setup::Setup;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    setup: Setup,
    #[command(subcommand)]
    check: Check,
}

#[derive(Subcommand)]
enum Check {
    /// Write a checkpoint with random weights
    Generate { folder: PathBuf, layers: usize },
    /// Compile the kernels, and copy the machine code into a folder
    Compile { folder: PathBuf },
    /// Time the self-test, and say whether cuBLASLt gives the defining kernel's bits
    Pinning,
    /// Compare each of Baton's own variants with its defining kernel
    Variants,
    /// Run the same sequences alone, batched, chunked and on two ranks
    Invariance { model: PathBuf },
    /// Compare checkpoints with the expected.json beside them
    Accuracy { folders: Vec<PathBuf> },
    /// Time products with a layer's matrices
    Products,
    /// Time attention
    Attention,
    /// Time whole steps and each kernel in them, and compare replayed steps with eager ones
    Steps { model: PathBuf },
    /// Run each of those steps once, for a profiler
    Launches { model: PathBuf },
    /// Gather through NCCL in a group of one
    Nccl,
}

fn main() -> Result<()> {
    let Args { setup, check } = Args::parse();
    match check {
        Check::Generate { folder, layers } => Ok(setup.sizes.model.generated(layers).write(&folder)?),
        Check::Compile { folder } => libraries::compile(&folder),
        Check::Pinning => variants::pinning(&setup),
        Check::Variants => variants::compare(&setup),
        Check::Invariance { model } => engines::invariance(&setup, &model),
        Check::Accuracy { folders } => engines::accuracy(&setup, &folders),
        Check::Products => products::time(&setup),
        Check::Attention => attention::time(&setup),
        Check::Steps { model } => steps::time(&setup, &model),
        Check::Launches { model } => steps::run_once(&setup, &model),
        Check::Nccl => libraries::nccl(&setup),
    }
}
