//! Reads the labels of a classification head, and the activation that turns its logits into scores.

use std::collections::BTreeMap;
use std::path::Path;

use baton_protocol::{Classifier, LabelActivation};

use super::ConfigFields;
use crate::Result;

/// A worker sends the labels to every router, in its description.
const MOST_LABELS: usize = 1 << 15;

/// Returns `None` unless the architecture classifies sequences.
pub fn read_classifier(top: &ConfigFields, architectures: &[String], folder: &Path) -> Result<Option<Classifier>> {
    if !architectures.iter().any(|name| name.ends_with("ForSequenceClassification")) {
        return Ok(None);
    }
    let labels = labels(top)?;
    let activation = match (named_activation(top, folder)?, top.optional::<String>("problem_type")?.as_deref()) {
        (Some(named), _) => named,
        (None, Some("regression")) => LabelActivation::Identity,
        (None, Some("single_label_classification") | None) if labels.len() > 1 => LabelActivation::Softmax,
        (None, Some("single_label_classification" | "multi_label_classification") | None) => LabelActivation::Sigmoid,
        (None, Some(_)) => return Err(top.unsupported("problem_type")),
    };
    Ok(Some(Classifier { labels, activation }))
}

fn labels(top: &ConfigFields) -> Result<Vec<String>> {
    let mut names: BTreeMap<usize, String> = top.optional("id2label")?.unwrap_or_default();
    let (key, count) = match top.optional_size("num_labels")? {
        Some(count) => ("num_labels", count),
        None => ("id2label", if names.is_empty() { 2 } else { names.len() }),
    };
    if count > MOST_LABELS {
        return Err(top.invalid(key, &format!("gives more than {MOST_LABELS} labels")));
    }
    Ok((0..count).map(|index| names.remove(&index).unwrap_or_else(|| format!("LABEL_{index}"))).collect())
}

/// sentence-transformers has kept this in three places. The latest comes first.
fn named_activation(top: &ConfigFields, folder: &Path) -> Result<Option<LabelActivation>> {
    let own_file = ConfigFields::read_optional(folder, "config_sentence_transformers.json")?;
    let section = top.section("sentence_transformers")?;
    let places = own_file.iter().chain(&section).map(|fields| (fields, "activation_fn"));
    for (fields, key) in places.chain([(top, "sbert_ce_default_activation_function")]) {
        let Some(class) = fields.optional::<String>(key)? else { continue };
        return match class.strip_prefix("torch.nn.").and_then(|class| class.rsplit('.').next()) {
            Some("Identity") => Ok(Some(LabelActivation::Identity)),
            Some("Sigmoid") => Ok(Some(LabelActivation::Sigmoid)),
            Some("Softmax") => Ok(Some(LabelActivation::Softmax)),
            _ => Err(fields.unsupported(key)),
        };
    }
    Ok(None)
}
