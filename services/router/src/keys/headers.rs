//! The `x-ratelimit-*` headers, which tell a key's limits to its callers as OpenAI does.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use baton_request::{Quota, whole_seconds};

pub const RATE_LIMIT_HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

pub fn add_rate_limit_headers(quota: &Quota, headers: &mut HeaderMap) {
    for (names, standing) in RATE_LIMIT_HEADERS.into_iter().zip(quota.standing(Instant::now())) {
        let Some(standing) = standing else { continue };
        let reset = HeaderValue::try_from(spell(standing.full_in)).expect("it has only digits and letters");
        let values = [standing.limit.into(), standing.remaining.into(), reset];
        headers.extend(names.map(HeaderName::from_static).into_iter().zip(values));
    }
}

/// Writes a time in the form `20ms`, `7s` or `6m0s`.
fn spell(time: Duration) -> String {
    match (time.as_millis(), whole_seconds(time)) {
        (millis @ 1..1000, _) => format!("{millis}ms"),
        (0, _) => "0s".to_owned(),
        (_, seconds @ ..60) => format!("{seconds}s"),
        (_, seconds) => format!("{}m{}s", seconds / 60, seconds % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_spelled_as_openai_does() {
        let spelled = [0, 20, 1000, 6001, 59_500, 361_000].map(|millis| spell(Duration::from_millis(millis)));
        assert_eq!(spelled, ["0s", "20ms", "1s", "7s", "1m0s", "6m1s"]);
    }
}
