//! One row of the table of routes, from which both the router and its OpenAPI document are built.

use std::sync::Arc;

use axum::body::{HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use schemars::JsonSchema;

use super::body::without_body;
use super::openapi::{Describe, describe};
use super::origins::check_site;
use crate::front::{Access, ApiError, Front, Identity, Kind, add_rate_limit_headers, log_refusal};
use crate::memory::{Charge, paid_bytes};
use crate::request::{REQUEST_ID_HEADER, limits};

/// Counts what the cluster's own metrics cannot see: requests refused before they reach it.
pub type ResponseCounts = Family<ResponseLabels, Counter>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
pub struct ResponseLabels {
    route: &'static str,
    status: u16,
}

pub struct Route {
    pub methods: &'static [Method],
    pub paths: &'static [&'static str],
    pub access: Access,
    pub summary: &'static str,
    /// The groups of fields that make up the body.
    pub request: Vec<Describe>,
    pub reply: Option<Describe>,
    pub may_stream: bool,
    pub handler: MethodRouter<Arc<Front>>,
}

impl Route {
    /// The handler runs, and the body is read, only if the caller has `access`.
    pub fn new<T: 'static>(
        access: Access,
        methods: &'static [Method],
        paths: &'static [&'static str],
        handler: impl Handler<T, Arc<Front>>,
        summary: &'static str,
    ) -> Self {
        let guarded = async move |State(front): State<Arc<Front>>, mut request: Request| {
            let identity = front.keys.identify(request.headers());
            request.extensions_mut().insert(identity.clone());
            let request_id = request.headers().get(REQUEST_ID_HEADER).cloned();
            let mut response = match admit(&front, &identity, request, access) {
                Ok(request) if request.method() == Method::GET => {
                    let view = handler.call(request, front.clone()).await;
                    pay_for_view(&front, &identity, view).await.into_response()
                }
                Ok(request) => {
                    // What the handler makes of the body stays paid for until it returns.
                    let _memory = request.extensions().get::<Charge>().cloned();
                    handler.call(request, front.clone()).await
                }
                Err(error) => error.into_response(),
            };
            if let Some(id) = request_id {
                response.headers_mut().entry(REQUEST_ID_HEADER).or_insert(id);
            }
            if access != Access::Open && !response.status().is_success() {
                log_refusal(
                    paths[0],
                    response.status().as_str(),
                    response.headers().get(REQUEST_ID_HEADER),
                    identity.name(),
                );
            }
            add_rate_limit_headers(&identity.quota, response.headers_mut());
            front
                .responses
                .get_or_create(&ResponseLabels { route: paths[0], status: response.status().as_u16() })
                .inc();
            response
        };
        let filters = methods.iter().filter_map(|method| MethodFilter::try_from(method.clone()).ok());
        let handler = on(filters.reduce(MethodFilter::or).unwrap_or(MethodFilter::GET), guarded);
        Self { methods, paths, access, summary, request: Vec::new(), reply: None, may_stream: false, handler }
    }

    pub fn reads<T: JsonSchema>(mut self) -> Self {
        self.request.push(describe::<T>);
        self
    }

    pub fn replies<T: JsonSchema>(self) -> Self {
        Self { reply: Some(describe::<T>), ..self }
    }

    pub fn streams<T: JsonSchema>(self) -> Self {
        Self { may_stream: true, ..self.replies::<T>() }
    }
}

/// One HTTP/2 connection can ask for thousands of copies of `/metrics` and read none.
async fn pay_for_view(front: &Front, identity: &Identity, view: Response) -> Result<Response, ApiError> {
    let bytes = view.body().size_hint().lower() as usize;
    if bytes <= limits::REQUEST_BYTES {
        return Ok(view);
    }
    let memory = front.view_memory.open(identity.tenant.clone());
    // Even the largest view can be served while no other is waiting.
    let paid = memory.add(bytes.min(limits::VIEW_BYTES / 2));
    paid.map_err(|_| ApiError::new(Kind::Overloaded, "too many replies to GET are waiting to be read"))?;
    let (head, body) = view.into_parts();
    let body = to_bytes(body, usize::MAX).await.map_err(|error| ApiError::new(Kind::Internal, error))?;
    Ok(Response::from_parts(head, paid_bytes(body, memory).into()))
}

fn admit(front: &Front, identity: &Identity, mut request: Request, needed: Access) -> Result<Request, ApiError> {
    let checked = match needed {
        Access::Open => Ok(()),
        _ => check_site(&front.args.allow_origins, request.headers()).and_then(|()| identity.access.require(needed)),
    };
    match checked {
        Ok(()) if request.method() != Method::GET => {
            request.extensions_mut().insert(front.memory.open(identity.tenant.clone()));
            Ok(request)
        }
        _ => {
            let request = without_body(request);
            checked.map(|()| request)
        }
    }
}
