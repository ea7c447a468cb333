//! Turns the vectors of pooled prompts into the scores of labels and of pairs.

use baton_protocol::{LabelActivation, ModelInfo};

use super::prompt::PromptAnswer;
use crate::request::PooledOutput;

/// Gives a classified prompt's score for each label.
pub fn label_scores(prompt: &PromptAnswer, model: &ModelInfo) -> Vec<f32> {
    let classifier = model.task.classifier().filter(|_| prompt.outputs.use_activation != Some(false));
    classifier.map_or(LabelActivation::Identity, |classifier| classifier.activation).apply(prompt.embedding())
}

/// Gives each pair's score, with the answer that has its document.
pub fn pair_scores<'a>(
    prompts: &'a [PromptAnswer],
    model: &'a ModelInfo,
) -> impl Iterator<Item = (f32, &'a PromptAnswer)> {
    let mut query = None;
    prompts.iter().filter_map(move |prompt| {
        if prompt.outputs.pooled == Some(PooledOutput::Query) {
            query = Some(prompt.embedding());
            return None;
        }
        let score = match query {
            Some(query) => cosine(query, prompt.embedding()),
            None => label_scores(prompt, model).first().copied().unwrap_or(f32::NAN),
        };
        Some((score, prompt))
    })
}

/// Both embeddings have unit length.
fn cosine(first: &[f32], second: &[f32]) -> f32 {
    let products = first.iter().zip(second).map(|(&first, &second)| f64::from(first) * f64::from(second));
    products.sum::<f64>() as f32
}
