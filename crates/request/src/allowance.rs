//! Holds a request to what its caller's key allows: before it is prepared, and again once its tokens are known.

use std::sync::Arc;
use std::time::Instant;

use super::{Caller, Item, Prepared, Prompt, Request, limits};
use crate::cluster::ServedModel;
use crate::front::{ApiError, Front, Identity, Kind};
use crate::quota::QuotaReservation;

/// What a choice with no `max_tokens` reserves. To reserve its whole context would let few such requests run at once.
const EXPECTED_TOKENS: u64 = 256;

impl Request {
    /// Prepares it, if the key allows it. `caller.options` then holds its reservation.
    pub(super) async fn prepare_for(
        mut self,
        front: &Arc<Front>,
        caller: &mut Caller,
        bytes: usize,
    ) -> Result<(ServedModel, Vec<Prepared>), ApiError> {
        let reservation = self.admit(front, caller)?;
        let (name, models) = (self.model.clone(), &caller.identity.models);
        let (model, mut batch) = match self.prepare(front, &mut caller.options, bytes).await {
            // The cluster's own words would list every model.
            Err(error) if error.kind == Kind::NotFound => Err(models.not_found(&front.cluster, name.as_deref())),
            outcome => outcome,
        }?;
        models.confirm(&front.cluster, name.as_deref(), &model)?;
        reserve_tokens(&caller.identity, &reservation, &mut batch)?;
        Ok((model, batch))
    }

    /// Picks among the key's models, salts for its cache, and takes its places.
    fn admit(&mut self, front: &Front, caller: &mut Caller) -> Result<Arc<QuotaReservation>, ApiError> {
        let identity = &caller.identity;
        self.model = identity.models.choose(&front.cluster, self.model.as_deref())?;
        if !identity.may_pin && !caller.options.pin.is_empty() {
            return Err(ApiError::new(Kind::Forbidden, "only an admin key may choose workers").at("worker"));
        }
        if identity.private_cache {
            // A caller's own salt is empty or starts with a digit, so none equals these. No name has a bracket.
            let name = &identity.tenant.name;
            self.items.iter_mut().for_each(|item| item.cache_salt = format!("key({name}){}", item.cache_salt));
        }
        let requests = self.items.iter().map(Item::choices).sum();
        let asked = || self.items.iter().map(Item::tokens_known_now).sum();
        let reservation = identity.quota.admit(requests, Instant::now());
        let reservation = Arc::new(reservation.map_err(|exceeded| ApiError::from(exceeded).refusing(asked()))?);
        caller.options.reservation = Some(reservation.clone());
        Ok(reservation)
    }
}

impl Item {
    /// An `n` that is out of range counts as one, and is refused by name later.
    fn choices(&self) -> u64 {
        Some(self.settings.sampling.choices()).filter(|n| (1..=limits::CHOICES).contains(n)).unwrap_or(1) as u64
    }

    /// A text is not tokenized only to be refused.
    fn tokens_known_now(&self) -> u64 {
        let prompt = if let Prompt::Tokens(ids) = &self.prompt { ids.len() as u64 } else { 0 };
        prompt + self.choices() * u64::from(self.settings.sampling.max_tokens.unwrap_or(0))
    }
}

/// Reserves the prompts and each choice's `max_tokens`. Choices without one share what that leaves of a minute's tokens.
fn reserve_tokens(identity: &Identity, reservation: &QuotaReservation, batch: &mut [Prepared]) -> Result<(), ApiError> {
    let Some(limit) = identity.quota.tokens_per_minute() else { return Ok(()) };
    let is_stated = |prepared: &Prepared| prepared.settings.sampling.max_tokens.is_some();
    let choices = |prepared: &Prepared| prepared.job.choices.len() as u64;
    let least = |it: &Prepared| u64::from(if is_stated(it) { it.job.max_tokens } else { it.job.min_tokens.max(1) });

    let needed: u64 = batch.iter().map(|it| it.job.prompt.len() as u64 + choices(it) * least(it)).sum();
    let unbounded: u64 = batch.iter().filter(|it| !is_stated(it)).map(choices).sum();
    let share = limit.saturating_sub(needed) / unbounded.max(1);
    let mut wanted = needed;
    for prepared in batch.iter_mut().filter(|it| !is_stated(it)) {
        let most = u64::from(prepared.job.max_tokens).min(least(prepared) + share);
        wanted += choices(prepared) * most.min(EXPECTED_TOKENS).saturating_sub(least(prepared));
        prepared.job.max_tokens = most as u32;
    }
    reservation.reserve(wanted, Instant::now()).map_err(|exceeded| ApiError::from(exceeded).refusing(wanted))
}

/// For a call that only converts `prompts` texts or lists of ids. It counts as open until the reservation is dropped.
pub fn admit_tokenizing(
    front: &Front,
    identity: &Identity,
    name: Option<&str>,
    prompts: usize,
) -> Result<(ServedModel, QuotaReservation), ApiError> {
    let model = front.resolve(identity, name)?;
    let reservation = identity.quota.admit(prompts as u64, Instant::now()).map_err(ApiError::from);
    Ok((model, reservation.inspect_err(|error| front.note_refusal(identity, error, None, name))?))
}
