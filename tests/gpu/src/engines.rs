//! Compares the answers of whole engines with transformers, and with themselves.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use baton_fixtures::{Driver, Fixture, Outcome, Sequence};
use baton_kernels::tile::PAGE_TOKENS;
use baton_protocol::RowOutput;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::report;
use crate::setup::Setup;

/// The last tokens of a sequence, which run one at a time.
const DECODED: usize = 3;

fn pool_tokens(lengths: impl Iterator<Item = usize>) -> usize {
    lengths.map(|length| length.next_multiple_of(PAGE_TOKENS)).sum()
}

pub fn accuracy(setup: &Setup, folders: &[PathBuf]) -> Result<()> {
    for folder in folders {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        report::attempt("accuracy", &name, || {
            let fixture = Fixture::at(folder);
            let options = setup.engine_options(pool_tokens(fixture.cases.iter().map(|case| case.tokens.len())));
            let outputs = fixture.run(&mut Driver::load(folder, &options)?, setup.sizes.prefill)?;
            match fixture.judge(&Outcome::of(&fixture, &outputs)) {
                Ok(errors) => report::judged("accuracy", true, json!({"case": name, "errors": errors})),
                Err(errors) => report::judged("accuracy", false, json!({"case": name, "reason": errors})),
            }
            Ok(())
        });
    }
    Ok(())
}

/// Every position's hidden state and logprobs must have the bits that they have when their sequence runs alone.
pub fn invariance(setup: &Setup, model: &Path) -> Result<()> {
    let (sizes, mut random) = (&setup.sizes, StdRng::seed_from_u64(0));
    let sequence = |&length: &usize| Sequence {
        tokens: (0..length).map(|_| random.random_range(0..sizes.model.vocab as u32)).collect(),
        prompt_length: length - DECODED,
        ..Sequence::default()
    };
    let sequences: Vec<_> = sizes.sequences.iter().map(sequence).collect();
    let options = setup.engine_options(pool_tokens(sizes.sequences.iter().copied()));

    let (mut driver, mut alone) = (Driver::load(model, &options)?, Vec::new());
    for sequence in sequences.chunks(1) {
        alone.extend(driver.score(sequence, sizes.prefill)?.concat());
    }
    ensure!(alone.len() == sizes.sequences.iter().sum::<usize>(), "only {} positions were read", alone.len());

    for chunk in [sizes.prefill].iter().chain(&sizes.chunks) {
        compare(&format!("batched in chunks of {chunk}"), &alone, || Ok(driver.score(&sequences, *chunk)?));
    }
    drop(driver);
    compare("two ranks", &alone, || Ok(Driver::group(model, &options, 2, 1)?.score(&sequences, sizes.prefill)?));
    Ok(())
}

fn compare(case: &str, alone: &[RowOutput], run: impl FnOnce() -> Result<Vec<Vec<RowOutput>>>) {
    report::attempt("invariance", case, || {
        let found = run()?.concat();
        ensure!(found.len() == alone.len(), "{} of {} positions were read", found.len(), alone.len());
        let differing: Vec<_> = (0..alone.len()).filter(|&index| found[index] != alone[index]).collect();
        ensure!(differing.is_empty(), "{} of {} positions differ, from {}", differing.len(), alone.len(), differing[0]);
        report::judged("invariance", true, json!({"case": case, "positions": alone.len()}));
        Ok(())
    });
}
