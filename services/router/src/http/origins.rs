//! Decides which other sites' pages may call the router from a browser.

use std::time::Duration;

use axum::Router;
use axum::http::header::{AUTHORIZATION, ORIGIN, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use baton_dialects::{REQUEST_ID_HEADER, VERSION_HEADER};
use baton_request::{ApiError, ErrorKind};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::api_key::API_KEY_HEADER;
use crate::keys::RATE_LIMIT_HEADERS;

const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

fn is_allowed(allowed: &[String], origin: &HeaderValue) -> bool {
    allowed.iter().any(|allowed| allowed == "*" || origin == allowed)
}

pub fn with_cors(routes: Router, allowed: &[String]) -> Router {
    if allowed.is_empty() {
        return routes;
    }
    let allowed = allowed.to_vec();
    let ours = [REQUEST_ID_HEADER, VERSION_HEADER, "x-should-retry"]
        .into_iter()
        .chain(RATE_LIMIT_HEADERS.into_iter().flatten());
    let readable: Vec<_> = [RETRY_AFTER].into_iter().chain(ours.map(HeaderName::from_static)).collect();
    routes.layer(
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| is_allowed(&allowed, origin)))
            .allow_methods([Method::GET, Method::POST, Method::PUT])
            // OpenAI's clients add headers of their own, and `*` would not cover `Authorization`.
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(readable)
            .max_age(PREFLIGHT_LIFETIME),
    )
}

/// Refuses a cross-site request that has no key. Any page in the operator's browser could otherwise post to a router on
/// loopback.
pub fn check_site(allowed: &[String], headers: &HeaderMap) -> Result<(), ApiError> {
    let is_foreign = headers.get("sec-fetch-site").is_some_and(|site| site == "cross-site")
        && !headers.get(ORIGIN).is_some_and(|origin| is_allowed(allowed, origin));
    if is_foreign && !headers.contains_key(AUTHORIZATION) && !headers.contains_key(API_KEY_HEADER) {
        let reason =
            "a request from another site's page needs an `Authorization` or `x-api-key` header, or --allow-origins";
        return Err(ApiError::new(ErrorKind::Forbidden, reason));
    }
    Ok(())
}
