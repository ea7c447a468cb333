//! The HTTP port: the dialects' routes and the router's own, each behind the same guard.

mod address;
mod admin;
mod event_sources;
mod guard;
mod health;
mod origins;
mod status;
mod table;
mod training;

use std::collections::HashSet;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::routing::{MethodFilter, get, on};
use baton_dialects::{HttpError, RouteSpec};
use baton_request::{ApiError, ErrorKind};
use guard::RouteGuard;

use crate::front_args::FrontArgs;
use crate::state::RouterState;

pub fn routes(state: &Arc<RouterState>) -> Router {
    let (guard, mut router) = (Arc::new(RouteGuard::new(state.clone())), Router::new());
    let mut known_paths = HashSet::new();
    for route in table::all_routes(state) {
        let (RouteSpec { paths, methods, .. }, guard) = (&route.spec, guard.clone());
        let filters = methods.iter().filter_map(|method| MethodFilter::try_from(method.clone()).ok());
        let (paths, filter) = (*paths, filters.reduce(MethodFilter::or).unwrap_or(MethodFilter::GET));
        let route = Arc::new(route);
        let wrong_method = {
            let route = route.clone();
            async move || route.refuse(&ApiError::new(ErrorKind::WrongMethod, "this route takes another method"))
        };
        let handler = on(filter, async move |request: Request| guard.serve(&route, request).await);
        for &path in paths {
            // Routes may share a path, which can have only one fallback.
            let handler = handler.clone();
            let handler = if known_paths.insert(path) { handler.fallback(wrong_method.clone()) } else { handler };
            router = router.route(path, handler);
        }
    }
    let router =
        router.fallback(async || HttpError::new(ErrorKind::NotFound, "no such route; GET /openapi.json lists them"));
    // This turns the handlers into services now, which axum would otherwise do again for each request.
    with_paths_and_cors(router.with_state(()), &state.args)
}

/// Answers the connections that are past the limit. It still serves `/health`, since load must not fail a liveness
/// probe.
pub fn overflow_routes(args: &FrontArgs, refusal: ApiError) -> Router {
    let (close, refusal) = ([(CONNECTION, HeaderValue::from_static("close"))], HttpError::from(refusal));
    let routes = Router::new().route("/health", get(close.clone())).fallback(async move || (close, refusal));
    with_paths_and_cors(routes, args)
}

fn with_paths_and_cors(routes: Router, args: &FrontArgs) -> Router {
    let routes = address::with_other_paths(routes, args.root_path.as_deref().unwrap_or_default());
    origins::with_cors(routes, &args.allow_origins)
}
