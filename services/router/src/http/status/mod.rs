//! The status page. Its files hold no data, so they need no key; the routes that they call do.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use baton_dialects::{HttpError, HttpResult};
use baton_request::ErrorKind;

/// The page may load only the router's own files and routes. Trusted types make the browser refuse to parse any string
/// as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 9] = [
    ("chat.js", SCRIPT, include_str!("chat.js")),
    ("cluster.js", SCRIPT, include_str!("cluster.js")),
    ("keys.js", SCRIPT, include_str!("keys.js")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("plots.js", SCRIPT, include_str!("plots.js")),
    ("requests.js", SCRIPT, include_str!("requests.js")),
    ("show.js", SCRIPT, include_str!("show.js")),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("style.css", "text/css; charset=utf-8", include_str!("style.css")),
];

pub async fn page() -> Response {
    reply("text/html; charset=utf-8", include_str!("index.html"))
}

pub async fn file(name: Result<Path<String>, PathRejection>) -> HttpResult<Response> {
    let found = name.ok().and_then(|Path(name)| FILES.into_iter().find(|(known, ..)| *known == name));
    let (_, kind, text) =
        found.ok_or_else(|| HttpError::new(ErrorKind::NotFound, "the status page has no such file"))?;
    Ok(reply(kind, text))
}

fn reply(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
