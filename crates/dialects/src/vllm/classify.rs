//! vLLM's route for classifiers, `POST /classify`.

use std::io;

use baton_request::{Answer, ApiError, OutputsWanted, PooledOutput, Request, label_scores};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList, Prompts};
use crate::openai::options::ReplyOptions;
use crate::openai::pooled::read_pooled;
use crate::usage::{TimingsMs, Usage};
use crate::writer::ReplyWriter;

#[derive(Deserialize, JsonSchema)]
pub struct ClassifyFields {
    input: Prompts,
}

#[derive(Serialize, JsonSchema)]
pub struct ClassifyReply<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: LazyList<'a, Classification<'a>>,
    usage: Usage,
    timings: TimingsMs,
}

#[derive(Serialize, JsonSchema)]
struct Classification<'a> {
    index: usize,
    /// The label with the highest score.
    label: Option<&'a str>,
    /// Each label's logit, after the activation that the checkpoint names.
    probs: Vec<f32>,
    num_classes: usize,
}

pub struct Classify(ReplyOptions);

impl Dialect for Classify {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let prompts = document.read::<ClassifyFields>()?.input.0.into_vec();
        let outputs = OutputsWanted { pooled: Some(PooledOutput::Labels), ..OutputsWanted::default() };
        let request = read_pooled(document, caller, "classify-", prompts, outputs);
        request.map(|(request, options)| (request, Self(options))).map_err(|error| error.respell(spell))
    }

    fn spell(&self, field: &str) -> String {
        spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let labels = answer.model.info.task.classifier().map_or(&[][..], |classifier| &classifier.labels);
        let data = answer.prompts.iter().enumerate().map(|(index, prompt)| {
            // The logits decide, since an activation may round several scores to the same value.
            let best = labels.iter().zip(prompt.embedding()).min_by(|first, second| second.1.total_cmp(first.1));
            let label = best.map(|(label, _)| label.as_str());
            Classification { index, label, probs: label_scores(prompt, &answer.model.info), num_classes: labels.len() }
        });
        out.json(&ClassifyReply {
            id: &self.0.id,
            object: "list",
            created: self.0.created,
            model: &answer.model.name,
            data: LazyList::new(data),
            usage: Usage::of(&answer.prompts),
            timings: TimingsMs::of(&answer.prompts),
        })
    }
}

fn spell(field: &str) -> String {
    if field == "prompt" { "input" } else { field }.to_owned()
}
