//! Wall-clock times of queued work, and the random operands to do it on.

use std::time::Instant;

use anyhow::{Result, ensure};
use baton_kernels::{Backend, View};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::setup::Sizes;

/// Returns the median time of one round. `run` does the given number of rounds, and waits for them.
pub fn seconds_a_round(sizes: &Sizes, mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut time = |rounds: usize| {
        let start = Instant::now();
        run(rounds).map(|()| start.elapsed().as_secs_f64() / rounds as f64)
    };
    // The first round may also load code, so the second decides how many make a sample.
    time(1)?;
    let rounds = ((sizes.sample_seconds / time(1)?) as usize).max(1);
    let mut samples = (0..sizes.samples).map(|_| time(rounds)).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

/// Waits for the queued work, and refuses a time for work whose last row was left empty or is not finite.
pub fn wait_for(backend: &mut dyn Backend, output: View) -> Result<()> {
    let mut values = [0.0; 8];
    let last_row = output.rows(output.rows - 1..output.rows);
    backend.fetch(last_row.columns(output.columns - values.len()..output.columns), &mut values)?;
    ensure!(values.iter().all(|value| value.is_finite()) && values != [0.0; 8], "the output ends in {values:?}");
    Ok(())
}

/// Returns a bfloat16 buffer of values from -1 to 1. On zeros a GPU draws less power, and runs faster than it would in
/// use.
pub fn random_rows(backend: &mut dyn Backend, rows: usize, columns: usize) -> Result<View> {
    let view = backend.allocate(rows, columns)?.bf16();
    let mut random = StdRng::seed_from_u64(view.buffer.0.into());
    let values: Vec<f32> = (0..view.len()).map(|_| random.random_range(-1.0..1.0)).collect();
    backend.write(&values, view)?;
    Ok(view)
}
