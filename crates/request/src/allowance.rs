//! Holds a request to what its key allows: once before it is prepared, and again when its tokens are known.

use std::time::Instant;

use baton_protocol::Job;

use crate::answer::AnswerFormat;
use crate::cluster::ClusterApi;
use crate::error::{ApiError, ErrorKind};
use crate::identity::Identity;
use crate::quota::QuotaReservation;
use crate::request::{Prompt, Request, RequestItem};
use crate::submit_options::SubmitOptions;
use crate::{limits, require};

/// A choice with no `max_tokens` reserves this many. Reserving its whole context would let few such requests run at
/// once.
const EXPECTED_TOKENS: u64 = 256;

/// Checks the workers and the version that a call names. A version may be held back from clients, so naming one takes
/// the same right as naming a worker.
pub fn check_pins(options: &SubmitOptions, identity: &Identity) -> Result<(), ApiError> {
    // Each prompt of a batch gets a copy of the pins, so they are bounded before the cluster looks them up.
    let (pins, limit) = (&options.pin, limits::REQUEST_ID_BYTES);
    require!(pins.len() <= limits::PINNED_WORKERS, "worker", "a request can pin two workers at most");
    require!(pins.iter().all(|id| id.len() <= limit), "worker", "an id is longer than {limit} bytes");
    if !identity.may_pin && options.version.is_some() {
        return Err(ApiError::new(ErrorKind::Forbidden, "only an admin key may choose a version"));
    }
    if !identity.may_pin && !pins.is_empty() {
        return Err(ApiError::new(ErrorKind::Forbidden, "only an admin key may choose workers").at("worker"));
    }
    Ok(())
}

/// Restricts the request to its key's models and cache.
pub fn restrict_to_key(request: &mut Request, identity: &Identity, cluster: &dyn ClusterApi) -> Result<(), ApiError> {
    request.model = identity.models.choose(cluster, request.model.as_deref())?;
    for item in &mut request.items {
        identity.confine_salt(&mut item.cache_salt);
    }
    Ok(())
}

/// Counts each choice of each prompt as one request against the key's limits.
pub fn reserve_requests(request: &Request, identity: &Identity) -> Result<QuotaReservation, ApiError> {
    let requests = request.items.iter().map(choice_count).sum();
    let refusal = |exceeded| ApiError::from(exceeded).refusing(request.items.iter().map(tokens_known_now).sum());
    identity.quota.admit(requests, Instant::now()).map_err(refusal)
}

/// An `n` that is out of range counts as one here. Validation refuses it by name later.
fn choice_count(item: &RequestItem) -> u64 {
    let n = item.settings.sampling.choices();
    if (1..=limits::CHOICES).contains(&n) { n as u64 } else { 1 }
}

/// A text prompt counts as nothing, because a request that is being refused is not worth tokenizing.
fn tokens_known_now(item: &RequestItem) -> u64 {
    let prompt = if let Prompt::Tokens(ids) = &item.prompt { ids.len() as u64 } else { 0 };
    prompt + choice_count(item) * u64::from(item.settings.sampling.max_tokens.unwrap_or(0))
}

/// Reserves the prompts' tokens and each choice's `max_tokens`. Choices that state no `max_tokens` share what this
/// leaves of a minute's tokens, and their jobs are cut to that share.
pub fn reserve_tokens(
    jobs: &mut [(Job, AnswerFormat)],
    identity: &Identity,
    reservation: &QuotaReservation,
) -> Result<(), ApiError> {
    let Some(limit) = identity.quota.tokens_per_minute() else { return Ok(()) };
    let (mut wanted, mut unbounded_jobs) = (0, Vec::new());
    for (job, format) in jobs {
        let is_stated = format.settings.sampling.max_tokens.is_some();
        let least = if is_stated { job.max_tokens } else { job.min_tokens.max(1) };
        wanted += job.prompt.len() as u64 + job.choices.len() as u64 * u64::from(least);
        if !is_stated {
            unbounded_jobs.push((job, u64::from(least)));
        }
    }
    let unbounded_choices: u64 = unbounded_jobs.iter().map(|(job, _)| job.choices.len() as u64).sum();
    let share = limit.saturating_sub(wanted) / unbounded_choices.max(1);
    for (job, least) in unbounded_jobs {
        let most = u64::from(job.max_tokens).min(least + share);
        wanted += job.choices.len() as u64 * most.min(EXPECTED_TOKENS).saturating_sub(least);
        job.max_tokens = most as u32;
    }
    reservation.reserve(wanted, Instant::now()).map_err(|exceeded| ApiError::from(exceeded).refusing(wanted))
}
