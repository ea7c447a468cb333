//! Holds each answer against a single worker that runs the version which the answer names.

use std::ops::Range;

use baton_tests::{Answer, Ask, Choice, Model, Router, single_worker};
use baton_wire::v1::{FinishReason, TokenLogprobs};

use super::changes::{ChangesMet, VERSIONS, WeightsChange};

pub struct References {
    pub asks: Vec<Ask>,
    /// Each version has a single worker, and that worker's answer to each request.
    versions: [(Router, Vec<Answer>); 2],
}

/// How an answer that has passed was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnswerKind {
    /// It is whole, and from this one version.
    Whole(usize),
    Aborted,
    /// A trainer's pause took it from one version to the other.
    Crossed,
}

impl References {
    pub async fn new(models: &[Model; 2], asks: Vec<Ask>) -> Self {
        let reference = async |model| {
            let worker = single_worker(model).await;
            let answers = worker.generate_each_alone(&asks).await;
            (worker, answers)
        };
        let (first, second) = tokio::join!(reference(&models[0]), reference(&models[1]));
        let differ = |(one, other): (&Answer, &Answer)| one.difference(other).is_some();
        assert!(first.1.iter().zip(&second.1).all(differ), "the versions cannot be told apart");
        Self { asks, versions: [first, second] }
    }

    /// Panics unless this is a right answer to request number `index`, given the changes that it has met.
    pub async fn check(&self, index: usize, answer: &Answer, met: &ChangesMet) -> AnswerKind {
        let has_met = |change| met.changes.contains(&change);
        let spans: Vec<_> = answer.choices.iter().map(spans_of).collect();
        let context = format!("request {index} met {:?}, and has the spans {spans:?}", met.changes);
        let named = [0, 1].map(|version| spans.iter().flatten().any(|(other, _)| *other == version));
        let is_crossed = named == [true, true] || spans.iter().any(|spans| spans.len() > 1);
        let is_aborted = answer.choices.iter().any(|choice| choice.finish == FinishReason::Abort);
        assert!(!is_crossed || has_met(WeightsChange::Retract) || has_met(WeightsChange::Keep), "mixed: {context}");
        assert!(!is_aborted || has_met(WeightsChange::Abort), "aborted unasked: {context}");

        if !is_crossed && !is_aborted {
            let version = usize::from(named[1]);
            assert!(version == met.version_before || !met.changes.is_empty(), "outdated: {context}");
            assert_eq!(answer.difference(&self.versions[version].1[index]), None, "{context}");
            return AnswerKind::Whole(version);
        }
        for (number, (choice, spans)) in answer.choices.iter().zip(spans).enumerate() {
            for (version, range) in spans {
                if range.start == 0 {
                    let expected = &self.versions[version].1[index].choices[number].logprobs;
                    assert_eq!(Some(&choice.logprobs[range.clone()]), expected.get(range), "{context}");
                } else if !has_met(WeightsChange::Keep) {
                    // No single worker can give the tokens that follow pages of other weights.
                    let scored = self.score(version, index, choice, range.clone()).await;
                    assert_eq!(scores(&choice.logprobs[range]), scored, "{context}");
                }
            }
        }
        if is_crossed { AnswerKind::Crossed } else { AnswerKind::Aborted }
    }

    /// Scores these tokens of a choice under one version alone, with all that precedes them as the prompt.
    async fn score(&self, version: usize, index: usize, choice: &Choice, range: Range<usize>) -> Vec<(u32, f32)> {
        let prompt = &self.asks[index].0.token_ids;
        let ask = Ask::new([prompt, &choice.ids[..range.end]].concat()).tokens(1).scoring_prompt();
        let scored = self.versions[version].0.generate(&ask).await.prompt.unwrap().logprobs;
        scores(&scored[scored.len() - range.len()..])
    }
}

fn scores(tokens: &[TokenLogprobs]) -> Vec<(u32, f32)> {
    tokens.iter().map(|token| (token.token_id, token.logprob)).collect()
}

/// Gives each span's version and tokens, and checks that the spans cover the choice.
fn spans_of(choice: &Choice) -> Vec<(usize, Range<usize>)> {
    let (mut spans, mut covered) = (Vec::new(), 0);
    for span in &choice.spans {
        let version = VERSIONS.iter().position(|name| *name == span.version);
        assert_eq!(span.start as usize, covered, "{:?}", choice.spans);
        spans.push((version.unwrap_or_else(|| panic!("no version is called {span:?}")), covered..span.end as usize));
        covered = span.end as usize;
    }
    assert_eq!(covered, choice.ids.len(), "{:?}", choice.spans);
    spans
}
