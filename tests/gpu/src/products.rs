//! Times products for each format, matrix and number of rows.

use anyhow::Result;
use baton_kernels::{Backend, Epilogue};
use serde_json::json;

use crate::matrices::{self, Format};
use crate::report;
use crate::setup::Setup;
use crate::timing::{random_rows, seconds_a_round, wait_for};

pub fn time(setup: &Setup) -> Result<()> {
    for format in Format::ALL {
        report::attempt("product", format.name(), || time_format(setup, format));
    }
    Ok(())
}

fn time_format(setup: &Setup, format: Format) -> Result<()> {
    let (sizes, mut backend) = (&setup.sizes, setup.backend()?);
    let layer = matrices::load_layer(&mut backend, sizes.model, format, sizes.rotation_bytes)?;
    let seconds: f64 = layer.iter().map(|matrix| matrix.load_seconds).sum();
    report::measured("layer load", json!({"format": format.name(), "seconds": seconds}));
    backend.prepare(&setup.shapes(Vec::new()))?;

    for matrix in layer {
        let input = random_rows(&mut backend, sizes.prefill, matrix.inputs)?;
        let output = backend.allocate(sizes.prefill, matrix.outputs)?.bf16();
        for &rows in &sizes.product_rows {
            let (input, output) = (input.rows(0..rows), output.rows(0..rows));
            let round = seconds_a_round(sizes, |rounds| {
                for &copy in matrix.copies.iter().cycle().take(rounds * matrix.copies.len()) {
                    backend.matmul(input, copy, Epilogue::STORE, output)?;
                }
                wait_for(&mut backend, output)
            })?;
            let seconds = round / matrix.copies.len() as f64;
            report::measured(
                "product",
                json!({"by": "baton", "format": format.name(), "matrix": matrix.name, "rows": rows, "seconds": seconds}),
            );
        }
    }
    Ok(())
}
