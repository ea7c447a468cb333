//! Reads a checkpoint with what transformers computes from it. `make.py` describes the fields.

use std::fs;
use std::path::{Path, PathBuf};

use baton_engine::Result;
use baton_protocol::RowOutput;
use serde::Deserialize;

use crate::{Driver, Sequence};

#[derive(Clone, Debug, Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub folder: PathBuf,
    pub cases: Vec<Case>,
    pub bfloat16: Errors,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// These are the logprobs of the last tokens.
    pub logprobs: Vec<f32>,
    pub embedding: Vec<f32>,
    pub adapter: Option<String>,
    pub image: Option<CaseImage>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct CaseImage {
    pub file: String,
    pub text: String,
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Errors {
    pub mean: f32,
    pub max: f32,
    embedding: f32,
}

/// What Baton computed for a case.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// These line up with [`Case::logprobs`], but may stop early.
    pub logprobs: Vec<f32>,
    /// The embedding need not be normalized.
    pub embedding: Vec<f32>,
}

impl Case {
    /// Returns the position whose output gives the first of the logprobs.
    pub fn first_output(&self) -> usize {
        self.tokens.len() - 1 - self.logprobs.len()
    }
}

impl Outcome {
    /// Makes the outcomes from the outputs of [`Fixture::run`].
    pub fn of(fixture: &Fixture, outputs: &[Vec<RowOutput>]) -> Vec<Self> {
        let outcome = |(case, outputs): (&Case, &Vec<RowOutput>)| Self {
            logprobs: outputs.iter().filter_map(|output| Some(output.logprobs.as_ref()?.logprob)).collect(),
            embedding: outputs[case.prompt_length - 1 - case.first_output()].hidden.clone().unwrap(),
        };
        fixture.cases.iter().zip(outputs).map(outcome).collect()
    }
}

impl Fixture {
    /// `BATON_TEST_FIXTURES` may list, with commas, the only ones to run.
    pub fn all() -> Vec<Self> {
        if let Ok(names) = std::env::var("BATON_TEST_FIXTURES") {
            return names.split(',').map(Self::named).collect();
        }
        let folders = fs::read_dir(crate::path("fixtures")).unwrap();
        let mut all: Vec<_> = folders.map(|entry| Self::at(&entry.unwrap().path())).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn named(name: &str) -> Self {
        Self::at(&crate::path("fixtures").join(name))
    }

    pub fn at(folder: &Path) -> Self {
        let expected = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        Self { name: folder.file_name().unwrap().to_string_lossy().into(), folder: folder.to_owned(), ..expected }
    }

    /// Runs all cases in one batch, each with its adapter and its image.
    pub fn run(&self, driver: &mut Driver, chunk_tokens: usize) -> Result<Vec<Vec<RowOutput>>> {
        let sequences = self.sequences(driver)?;
        driver.score(&sequences, chunk_tokens)
    }

    pub fn sequences(&self, driver: &mut Driver) -> Result<Vec<Sequence>> {
        let sequence = |case: &Case| {
            let adapter =
                case.adapter.as_ref().map(|name| driver.load_adapter(&self.folder.join("adapters").join(name)));
            let mut sequence = Sequence {
                tokens: case.tokens.clone(),
                prompt_length: case.prompt_length,
                first_output: case.first_output(),
                adapter: adapter.transpose()?.map(|adapter| adapter.id),
                ..Sequence::default()
            };
            if let Some(CaseImage { file, start, end, .. }) = &case.image {
                driver.add_image(&mut sequence, &fs::read(self.folder.join(file)).unwrap(), *start..*end)?;
            }
            Ok(sequence)
        };
        self.cases.iter().map(sequence).collect()
    }

    /// Passes outcomes that are within twice transformers' own bfloat16 error. Either way the text gives the errors.
    pub fn judge(&self, outcomes: &[Outcome]) -> Result<String, String> {
        assert_eq!(outcomes.len(), self.cases.len());
        let (mut errors, mut embedding) = (Vec::new(), Vec::new());
        for (case, outcome) in self.cases.iter().zip(outcomes) {
            assert!(
                outcome.logprobs.len() + case.first_output() >= case.prompt_length,
                "{}: too few logprobs",
                self.name
            );
            assert_eq!(outcome.embedding.len(), case.embedding.len());
            errors.extend(case.logprobs.iter().zip(&outcome.logprobs).map(|(exact, ours)| (exact - ours).abs()));
            let length = norm(outcome.embedding.iter().copied());
            embedding
                .push(norm(case.embedding.iter().zip(&outcome.embedding).map(|(exact, ours)| exact - ours / length)));
        }
        let largest = |values: &[f32]| values.iter().copied().max_by(f32::total_cmp).unwrap();
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        let (ours, theirs) = (Errors { mean, max: largest(&errors), embedding: largest(&embedding) }, self.bfloat16);
        let report = format!("{}: {ours:.4?}, and in transformers' bfloat16 {theirs:.4?}", self.name);
        let pairs = [(ours.mean, theirs.mean), (ours.max, theirs.max), (ours.embedding, theirs.embedding)];
        if pairs.iter().all(|(ours, theirs)| (0.0..=2.0 * theirs).contains(ours)) { Ok(report) } else { Err(report) }
    }
}

fn norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}
