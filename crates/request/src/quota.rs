//! Tracks what one key may still ask of this router. Callers pass the time in, so tests need no clock.
//!
//! Requests and tokens each count against a bucket that holds one minute's allowance and refills evenly.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{ApiError, ErrorKind};

const MINUTE: Duration = Duration::from_secs(60);

/// A limit of `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuotaLimits {
    pub requests_per_minute: Option<u64>,
    pub tokens_per_minute: Option<u64>,
    pub max_concurrent_requests: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaLimit {
    Requests,
    Tokens,
    Concurrency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaExceeded {
    pub limit: QuotaLimit,
    pub allowed: u64,
    pub wanted: u64,
    /// How long until the request would fit. It is `None` if no wait would help.
    pub wait: Option<Duration>,
}

impl From<QuotaExceeded> for ApiError {
    fn from(QuotaExceeded { limit, allowed, wanted, wait }: QuotaExceeded) -> Self {
        let (setting, counted) = match limit {
            QuotaLimit::Requests => ("requests_per_minute", "one for each choice of each prompt"),
            QuotaLimit::Concurrency => ("max_concurrent_requests", "one for each choice of each prompt"),
            QuotaLimit::Tokens => ("tokens_per_minute", "its prompts, and `max_tokens` for each choice"),
        };
        let facts = format!("this key's `{setting}` is {allowed}, and the request needs {wanted} ({counted})");
        let retry_after = wait.map(|wait| whole_seconds(wait).max(1));
        let reason = match retry_after {
            Some(seconds) => format!("rate limit reached: {facts}; try again in {seconds} s"),
            None => format!("request too large: {facts}, so it can never fit"),
        };
        let mut error = Self::new(ErrorKind::RateLimited, reason);
        error.retry_after = retry_after;
        error
    }
}

/// Rounds up, so that a client who waits this long has waited enough.
pub fn whole_seconds(time: Duration) -> u64 {
    time.as_secs_f64().ceil() as u64
}

/// The state of a bucket, as the rate-limit headers tell it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketLevel {
    pub limit: u64,
    pub remaining: u64,
    pub full_in: Duration,
}

#[derive(Debug, Default)]
struct TokenBucket {
    per_minute: Option<u64>,
    /// What has been used and not yet refilled. It passes `per_minute` if requests use more than they reserved.
    spent: f64,
    /// What is reserved and not yet used. It does not refill, or giving it back later would give it twice.
    reserved: u64,
}

impl TokenBucket {
    fn refill(&mut self, elapsed: Duration) {
        let left = |rate: u64| (self.spent - rate as f64 * elapsed.div_duration_f64(MINUTE)).max(0.0);
        self.spent = self.per_minute.map_or(0.0, left);
    }

    fn taken(&self) -> f64 {
        self.spent + self.reserved as f64
    }

    fn check(&self, limit: QuotaLimit, wanted: u64) -> Result<(), QuotaExceeded> {
        let Some(allowed) = self.per_minute else { return Ok(()) };
        let lacking = self.taken() + wanted as f64 - allowed as f64;
        if lacking <= 0.0 {
            return Ok(());
        }
        let wait = (wanted <= allowed).then(|| MINUTE.mul_f64(lacking / allowed as f64));
        Err(QuotaExceeded { limit, allowed, wanted, wait })
    }

    fn standing(&self) -> Option<BucketLevel> {
        let limit = self.per_minute?;
        let remaining = (limit as f64 - self.taken()).max(0.0) as u64;
        Some(BucketLevel { limit, remaining, full_in: MINUTE.mul_f64(self.taken() / limit as f64) })
    }
}

#[derive(Debug, Default)]
struct QuotaState {
    requests: TokenBucket,
    tokens: TokenBucket,
    max_open: Option<u64>,
    open: u64,
    refilled: Option<Instant>,
}

impl QuotaState {
    fn check_open(&self, wanted: u64) -> Result<(), QuotaExceeded> {
        let Some(allowed) = self.max_open.filter(|&allowed| self.open + wanted > allowed) else { return Ok(()) };
        // Nobody knows when a running request will end, so the wait is nominal.
        let wait = (wanted <= allowed).then_some(Duration::from_secs(1));
        Err(QuotaExceeded { limit: QuotaLimit::Concurrency, allowed, wanted, wait })
    }
}

/// One key's quota. It outlives a reload of the key file, which only changes its limits.
#[derive(Debug, Default)]
pub struct Quota(Mutex<QuotaState>);

impl Quota {
    pub fn set_limits(&self, limits: QuotaLimits, now: Instant) {
        let mut state = self.at(now);
        state.requests.per_minute = limits.requests_per_minute;
        state.tokens.per_minute = limits.tokens_per_minute;
        state.max_open = limits.max_concurrent_requests;
    }

    pub fn tokens_per_minute(&self) -> Option<u64> {
        self.0.lock().tokens.per_minute
    }

    /// Gives the level of the request bucket and of the token bucket, where they are limited.
    pub fn standing(&self, now: Instant) -> [Option<BucketLevel>; 2] {
        let state = self.at(now);
        [state.requests.standing(), state.tokens.standing()]
    }

    /// Admits all of `requests` or none. They count as open until the reservation is dropped.
    pub fn admit(self: &Arc<Self>, requests: u64, now: Instant) -> Result<QuotaReservation, QuotaExceeded> {
        let mut state = self.at(now);
        let refusals = [state.requests.check(QuotaLimit::Requests, requests).err(), state.check_open(requests).err()];
        if let Some(worst) = refusals.into_iter().flatten().max_by_key(|it| it.wait.unwrap_or(Duration::MAX)) {
            return Err(worst);
        }
        state.requests.spent += requests as f64;
        state.open += requests;
        Ok(QuotaReservation { quota: self.clone(), requests, tokens: AtomicU64::new(0) })
    }

    fn at(&self, now: Instant) -> MutexGuard<'_, QuotaState> {
        let mut state = self.0.lock();
        // Threads read the clock before they get the lock, so their times can arrive out of order.
        let before = state.refilled.unwrap_or(now);
        state.refilled = Some(before.max(now));
        state.requests.refill(now.saturating_duration_since(before));
        state.tokens.refill(now.saturating_duration_since(before));
        state
    }
}

/// One call's share of a quota. Dropping it closes its requests, and gives back the tokens that it did not use.
#[derive(Debug)]
pub struct QuotaReservation {
    quota: Arc<Quota>,
    requests: u64,
    /// The tokens that are reserved and not yet used. This changes only under the quota's lock.
    tokens: AtomicU64,
}

impl QuotaReservation {
    /// Reserves tokens, in place of any that were reserved before. If they are refused, the call's requests are given
    /// back too, so that they do not count against its retry.
    pub fn reserve(&self, tokens: u64, now: Instant) -> Result<(), QuotaExceeded> {
        let mut state = self.quota.at(now);
        state.tokens.reserved -= self.tokens.swap(0, Relaxed);
        if let Err(exceeded) = state.tokens.check(QuotaLimit::Tokens, tokens) {
            state.requests.spent = (state.requests.spent - self.requests as f64).max(0.0);
            return Err(exceeded);
        }
        state.tokens.reserved += tokens;
        self.tokens.store(tokens, Relaxed);
        Ok(())
    }

    /// Counts tokens that were used, whether or not they were reserved.
    pub fn spend(&self, tokens: u64, now: Instant) {
        let mut state = self.quota.at(now);
        let covered = tokens.min(self.tokens.load(Relaxed));
        self.tokens.fetch_sub(covered, Relaxed);
        state.tokens.reserved -= covered;
        state.tokens.spent += tokens as f64;
    }
}

impl Drop for QuotaReservation {
    fn drop(&mut self) {
        let mut state = self.quota.0.lock();
        state.open -= self.requests;
        state.tokens.reserved -= *self.tokens.get_mut();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(limits: QuotaLimits) -> (Arc<Quota>, impl Fn(u64) -> Instant) {
        let (quota, start) = (Arc::<Quota>::default(), Instant::now());
        quota.set_limits(limits, start);
        (quota, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn requests_refill_evenly_up_to_one_minutes_worth() {
        let (quota, at) = quota(QuotaLimits { requests_per_minute: Some(4), ..QuotaLimits::default() });
        assert!(quota.admit(3, at(0)).is_ok());
        assert_eq!(quota.admit(3, at(0)).unwrap_err().wait, Some(Duration::from_secs(30)));
        assert!(quota.admit(3, at(29)).is_err() && quota.admit(3, at(31)).is_ok());
        assert_eq!(quota.admit(5, at(9000)).unwrap_err().wait, None);
        assert!(quota.admit(4, at(9000)).is_ok() && quota.admit(1, at(9000)).is_err());
    }

    #[test]
    fn tokens_are_settled_to_what_was_used() {
        let limits =
            QuotaLimits { requests_per_minute: Some(10), tokens_per_minute: Some(600), ..QuotaLimits::default() };
        let (quota, at) = quota(limits);
        let remaining = |seconds| quota.standing(at(seconds)).map(|standing| standing.unwrap().remaining);
        let long = quota.admit(1, at(0)).unwrap();
        long.reserve(400, at(0)).unwrap();
        long.reserve(500, at(0)).unwrap();
        assert_eq!(quota.admit(1, at(600)).unwrap().reserve(101, at(600)).unwrap_err().limit, QuotaLimit::Tokens);
        long.spend(200, at(600));
        assert_eq!(remaining(600), [10, 100]);
        drop(long);
        assert_eq!(remaining(600), [10, 400]);

        quota.admit(1, at(600)).unwrap().spend(1000, at(600));
        assert_eq!((remaining(660)[1], remaining(690)[1]), (0, 300));
    }

    #[test]
    fn a_new_limit_counts_what_is_already_open() {
        let (quota, at) = quota(QuotaLimits::default());
        let open = quota.admit(2, at(0)).unwrap();
        quota.set_limits(QuotaLimits { max_concurrent_requests: Some(2), ..QuotaLimits::default() }, at(0));
        assert_eq!(quota.admit(1, at(0)).unwrap_err().limit, QuotaLimit::Concurrency);
        drop(open);
        assert_eq!(quota.admit(3, at(0)).unwrap_err().wait, None);
        assert!(quota.admit(2, at(0)).is_ok());
    }
}
