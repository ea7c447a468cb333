//! A model's description, from a worker to a router.

use baton_protocol::{Classifier, ExpertShape, LabelActivation, ModelInfo, ModelTask, SamplingDefaults};

use crate::internal as proto;
use crate::internal::classifier::Activation;

impl From<SamplingDefaults> for proto::SamplingDefaults {
    fn from(defaults: SamplingDefaults) -> Self {
        Self {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            frequency_penalty: defaults.frequency_penalty,
            presence_penalty: defaults.presence_penalty,
            max_tokens: defaults.max_tokens,
        }
    }
}

impl From<Classifier> for proto::Classifier {
    fn from(Classifier { labels, activation }: Classifier) -> Self {
        let activation = match activation {
            LabelActivation::Identity => Activation::Identity,
            LabelActivation::Sigmoid => Activation::Sigmoid,
            LabelActivation::Softmax => Activation::Softmax,
        };
        Self { labels, activation: activation.into() }
    }
}

impl From<proto::Classifier> for Classifier {
    fn from(classifier: proto::Classifier) -> Self {
        let activation = match classifier.activation() {
            Activation::Identity => LabelActivation::Identity,
            Activation::Sigmoid => LabelActivation::Sigmoid,
            Activation::Softmax => LabelActivation::Softmax,
        };
        Self { labels: classifier.labels, activation }
    }
}

impl From<ExpertShape> for proto::ExpertShape {
    fn from(ExpertShape { layers, top_k, count }: ExpertShape) -> Self {
        Self { layers, top_k, count }
    }
}

impl From<proto::Model> for ModelInfo {
    fn from(model: proto::Model) -> Self {
        let defaults = model.defaults.unwrap_or_default();
        Self {
            served_name: model.served_name,
            aliases: model.aliases,
            source: model.source,
            model_type: model.model_type,
            architectures: model.architectures,
            vocab_size: model.vocab_size,
            hidden_size: model.hidden_size,
            max_length: model.max_length,
            eos_ids: model.eos_ids,
            defaults: SamplingDefaults {
                temperature: defaults.temperature,
                top_k: defaults.top_k,
                top_p: defaults.top_p,
                min_p: defaults.min_p,
                repetition_penalty: defaults.repetition_penalty,
                frequency_penalty: defaults.frequency_penalty,
                presence_penalty: defaults.presence_penalty,
                max_tokens: defaults.max_tokens,
            },
            suppressed_ids: model.suppressed_ids,
            most_tokens: model.most_tokens,
            task: match model.classifier {
                Some(classifier) => ModelTask::Classify(classifier.into()),
                None if model.headless => ModelTask::Embed,
                None => ModelTask::Generate,
            },
            is_encoder: model.is_encoder,
            unnormalized: model.unnormalized,
            is_foreign: false,
            experts: model.experts.map(|proto::ExpertShape { layers, top_k, count }| ExpertShape {
                layers,
                top_k,
                count,
            }),
        }
    }
}
