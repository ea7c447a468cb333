//! The checks of a model: whether it loads, and what memory it needs. They read no weights.

use std::path::Path;

use anyhow::Result;
use baton_engine::{ModelNeeds, ServingPlan};
use indicatif::{HumanBytes, HumanCount};

use super::args::ModelArgs;
use super::report::Severity::{Note, Problem};
use super::report::{CheckResult, DoctorReport};

pub async fn examine(args: &ModelArgs, report: &mut DoctorReport) -> Result<()> {
    let Some(model) = &args.model else { return Ok(()) };
    let folder = crate::hub::small_files(model, args.revision.as_deref()).await;
    let (needs, warnings) = match folder.and_then(|folder| read_needs(&folder, args)) {
        Ok(found) => found,
        Err(error) => {
            let advice = "A worker with this model and these flags would not start.";
            return report.add("model", CheckResult::new(Problem, format!("{error:#}"), advice));
        }
    };
    let ModelNeeds { model_type, inputs, max_length, weight_bytes, token_bytes, sequence_bytes, .. } = &needs;
    let parameters = HumanCount(needs.parameters);
    let about = if needs.may_be_more { "at least" } else { "about" };
    let length = HumanCount(*max_length as u64);
    report.add("model", CheckResult::good(format!("{model_type} loads; it takes {inputs}, up to {length} tokens")))?;
    report.add(
        "weights",
        CheckResult::good(format!("{about} {}, for {parameters} parameters", HumanBytes(*weight_bytes))),
    )?;
    let kv = match (HumanBytes(*token_bytes), HumanBytes(*sequence_bytes)) {
        (_, HumanBytes(0)) => "none".to_owned(),
        (token, sequence) => format!("{sequence} for a sequence of {length} tokens; each further token adds {token}"),
    };
    report.add("kv", CheckResult::good(kv))?;
    for warning in warnings {
        report.add("chat", CheckResult::new(Note, warning, "The model still serves completions."))?;
    }
    report.add("fit", fit(needs.rank_bytes, about, args.plan))
}

/// Also returns what a worker would warn of.
fn read_needs(folder: &Path, args: &ModelArgs) -> Result<(ModelNeeds, Vec<String>)> {
    let (needs, files) = (ModelNeeds::read(folder, args.plan)?, baton_text::TextFiles::read(folder)?);
    baton_worker::read_generation(folder, &files, args.overrides.as_ref())?;
    Ok((needs, baton_worker::chat_warnings(&files)))
}

/// This is never a problem, since the model may be meant for another machine.
fn fit(rank_bytes: u64, about: &str, plan: ServingPlan) -> CheckResult {
    let gpus = baton_cuda::probe().map(|found| found.gpus).unwrap_or_default();
    let (needed, place, available) = match gpus.iter().map(|gpu| gpu.memory_bytes).min() {
        Some(bytes) => (rank_bytes, "on each GPU", Some(bytes)),
        None => (
            rank_bytes.saturating_mul((plan.ranks * plan.stages) as u64),
            "of host memory",
            baton_worker::host_memory_bytes(),
        ),
    };
    let seen = format!("a worker needs {about} {} {place}, for its weights and that sequence", HumanBytes(needed));
    match available.map(|bytes| bytes as u64).filter(|&bytes| bytes < needed) {
        None => CheckResult::good(seen),
        Some(bytes) => {
            let ways =
                "a lower --max-model-len, --kv-type fp8, a quantized checkpoint, or more devices with --tp or --pp";
            CheckResult::new(Note, seen, format!("This machine has {}. Try {ways}.", HumanBytes(bytes)))
        }
    }
}
