//! What happens around every route's handler: the key is checked, memory is accounted, and the reply is counted.

use std::sync::Arc;

use axum::body::{HttpBody, to_bytes};
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use baton_dialects::{HttpRoute, REQUEST_ID_HEADER, without_body};
use baton_request::{Access, ApiError, ErrorKind, Identity, MemoryBudget, limits, paid_bytes};
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use super::origins::check_site;
use crate::keys::add_rate_limit_headers;
use crate::refusal_log::log_refusal;
use crate::state::RouterState;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ResponseLabels {
    route: &'static str,
    status: u16,
}

pub struct RouteGuard {
    state: Arc<RouterState>,
    /// Pays for the replies to GET. Some of those need no key, so they stay out of the budget for requests.
    view_memory: Arc<MemoryBudget>,
    /// Also counts what the cluster's own metrics cannot see: requests that are refused before they reach it.
    responses: Family<ResponseLabels, Counter>,
}

impl RouteGuard {
    pub fn new(state: Arc<RouterState>) -> Self {
        let responses = Family::default();
        state.cluster.register_metrics(|registry| {
            registry.register("http_responses", "Replies by route and status", responses.clone())
        });
        Self { state, view_memory: MemoryBudget::new(limits::VIEW_BYTES), responses }
    }

    pub async fn serve(&self, route: &HttpRoute, request: Request) -> Response {
        let identity = self.state.keys.identify(request.headers());
        let request_id = request.headers().get(REQUEST_ID_HEADER).cloned();
        let mut response = self.call(route, &identity, request).await.unwrap_or_else(|error| route.refuse(&error));

        if let Some(id) = request_id {
            response.headers_mut().entry(REQUEST_ID_HEADER).or_insert(id);
        }
        let (label, status) = (route.spec.paths[0], response.status());
        if route.spec.access != Access::Open && !status.is_success() {
            log_refusal(label, status.as_str(), response.headers().get(REQUEST_ID_HEADER), identity.name());
        }
        add_rate_limit_headers(&identity.quota, response.headers_mut());
        self.responses.get_or_create(&ResponseLabels { route: label, status: status.as_u16() }).inc();
        response
    }

    async fn call(
        &self,
        route: &HttpRoute,
        identity: &Arc<Identity>,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        if route.spec.access != Access::Open {
            let site = check_site(&self.state.args.allow_origins, request.headers());
            if let Err(error) = site.and_then(|()| identity.access.require(route.spec.access)) {
                drop(without_body(request));
                return Err(error);
            }
        }
        request.extensions_mut().insert(identity.clone());
        if request.method() == Method::GET {
            return self.charge_for_view(identity, route.call(without_body(request)).await).await;
        }
        // This clone keeps whatever the handler makes of the body paid for until the handler returns.
        let memory = self.state.api.requests.memory.open(identity.tenant.clone());
        request.extensions_mut().insert(memory.clone());
        Ok(route.call(request).await)
    }

    /// Charges for a large reply to GET, since one HTTP/2 connection can ask for thousands of copies of `/metrics` and
    /// read none.
    async fn charge_for_view(&self, identity: &Identity, view: Response) -> Result<Response, ApiError> {
        let bytes = view.body().size_hint().lower() as usize;
        if bytes <= limits::REQUEST_BYTES {
            return Ok(view);
        }
        let memory = self.view_memory.open(identity.tenant.clone());
        // The cap lets even the largest view be served while no other is waiting.
        let paid = memory.add(bytes.min(limits::VIEW_BYTES / 2));
        paid.map_err(|_| ApiError::new(ErrorKind::Overloaded, "too many replies to GET are waiting to be read"))?;
        let (head, body) = view.into_parts();
        let body = to_bytes(body, usize::MAX).await.map_err(|error| ApiError::new(ErrorKind::Internal, error))?;
        Ok(Response::from_parts(head, paid_bytes(body, memory).into()))
    }
}
