//! The routes that look at or change the router and its cluster, added to those of the dialects.

use std::sync::{Arc, OnceLock};

use axum::extract::State;
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use baton_dialects::{HttpRoute, RouteSpec, openapi_document};
use baton_request::Access::{Admin, Client, Open};

use super::{admin, event_sources, health, status, training};
use crate::cluster::{ClusterView, RolloutChange, RolloutView, Rollouts};
use crate::state::RouterState;

pub fn all_routes(state: &Arc<RouterState>) -> Vec<HttpRoute> {
    let probe = Arc::new(health::GenerationProbe::new(state.clone()));
    let mut routes = baton_dialects::routes(&state.api);
    routes.extend([
        RouteSpec::get(Admin, &["/flush_cache"], "Drop the workers' cached pages")
            .methods(&[Method::GET, Method::POST])
            .to(admin::flush_cache, state),
        RouteSpec::get(Open, &["/health_generate"], "Whether a worker gives a token")
            .to(health::health_generate, &probe),
        RouteSpec::get(Open, &["/"], "The status page").to(status::page, state),
        RouteSpec::get(Open, &["/status/{file}"], "The status page's scripts and styles").to(status::file, state),
        RouteSpec::get(Open, &["/health"], "Whether the router is making progress").to(health::health, state),
        RouteSpec::get(Open, &["/ready"], "Whether the router can serve now").to(health::ready, state),
        RouteSpec::get(Open, &["/metrics"], "Prometheus metrics").to(health::metrics, state),
        RouteSpec::get(Open, &["/version"], "Baton's version").replies::<health::Version>().to(health::version, state),
        RouteSpec::get(Client, &["/kv_event_sources"], "Where KV events are published")
            .to(event_sources::kv_event_sources, state),
        RouteSpec::get(Open, &["/openapi.json"], "This document").to(openapi, state),
        RouteSpec::get(Admin, &["/v1/cluster"], "Every worker's state")
            .replies::<ClusterView>()
            .to(admin::cluster, state),
        RouteSpec::get(Admin, &["/v1/cluster/requests"], "The phases of recent requests")
            .replies::<admin::RecentRequests>()
            .to(admin::recent_requests, state),
        RouteSpec::get(Admin, &["/v1/cluster/rollout"], "Each model's versions and their shares")
            .replies::<Rollouts>()
            .to(admin::rollouts, state),
        RouteSpec::post(Admin, &["/v1/cluster/rollout"], "Hold, try, promote or roll back a version")
            .reads::<RolloutChange>()
            .replies::<RolloutView>()
            .to(admin::change_rollout, state),
        RouteSpec::post(Admin, &["/v1/cluster/workers/{id}/role"], "Change a worker's role")
            .methods(&[Method::POST, Method::PUT])
            .reads::<admin::RoleFields>()
            .replies::<admin::RoleFields>()
            .to(admin::set_role, state),
        RouteSpec::post(Admin, &["/v1/cluster/workers/{id}/cordon"], "Take a worker out")
            .replies::<admin::Cordon>()
            .to(admin::set_cordon::<true>, state),
        RouteSpec::post(Admin, &["/v1/cluster/workers/{id}/uncordon"], "Take it back")
            .replies::<admin::Cordon>()
            .to(admin::set_cordon::<false>, state),
        RouteSpec::post(Admin, &["/v1/load_lora_adapter", "/load_lora_adapter"], "Load an adapter")
            .reads::<admin::LoadAdapter>()
            .replies::<admin::Success>()
            .to(admin::load_adapter, state),
        RouteSpec::post(Admin, &["/v1/unload_lora_adapter", "/unload_lora_adapter"], "Unload an adapter")
            .reads::<admin::UnloadAdapter>()
            .replies::<admin::Success>()
            .to(admin::unload_adapter, state),
    ]);
    routes.extend(training::routes(state));
    routes
}

async fn openapi(State(state): State<Arc<RouterState>>) -> impl IntoResponse {
    static DOCUMENT: OnceLock<String> = OnceLock::new();
    let document = DOCUMENT.get_or_init(|| openapi_document(&all_routes(&state)).to_string());
    ([(CONTENT_TYPE, "application/json")], document.as_str())
}
