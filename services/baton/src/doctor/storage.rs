//! The check on the Redis server that holds pages.

use baton_store::{RedisMemory, RedisUrl, check_redis};

use super::report::CheckResult;
use super::report::Severity::{Note, Problem};

const EVICTION_ADVICE: &str = "Give the server a maxmemory, and set maxmemory-policy to allkeys-lru.";

pub fn examine(url: RedisUrl) -> CheckResult {
    let seen = format!("{url} stores entries");
    match check_redis(url.clone()) {
        Err(error) => {
            let advice =
                "Check --cache-redis, and that the server has free memory and allows SET, STRLEN, GETRANGE and DEL.";
            CheckResult::new(Problem, format!("{url}: {error}"), advice)
        }
        Ok(None) => CheckResult::new(Note, format!("{seen}, and does not say how it evicts"), EVICTION_ADVICE),
        Ok(Some(RedisMemory { max_bytes: 0, .. })) => {
            CheckResult::new(Note, format!("{seen}, with no limit on its memory"), EVICTION_ADVICE)
        }
        Ok(Some(RedisMemory { policy, .. })) if policy == "noeviction" => {
            CheckResult::new(Problem, format!("{seen}, but will refuse them once it is full"), EVICTION_ADVICE)
        }
        Ok(Some(RedisMemory { policy, .. })) => CheckResult::good(format!("{seen}, and evicts by {policy}")),
    }
}
