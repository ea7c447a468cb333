//! One row of the table of routes, from which both the router and its OpenAPI document are built.

use std::sync::Arc;

use axum::extract::Request;
use axum::handler::Handler;
use axum::http::Method;
use axum::response::Response;
use baton_request::{Access, ApiError};
use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::dialect::Dialect;
use super::error::{ErrorBody, error_json, error_response};
use super::handler::handle;
use crate::api::Api;

pub type Describe = fn(&mut SchemaGenerator) -> Schema;

pub fn describe<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

/// Everything about a route but its handler.
pub struct RouteSpec {
    /// The router calls the handler, and reads the body, only for a caller that has this.
    pub access: Access,
    pub methods: &'static [Method],
    /// The first path is the route's label in metrics and logs.
    pub paths: &'static [&'static str],
    pub(crate) summary: &'static str,
    /// The groups of fields that make up the body.
    pub(crate) request: Vec<Describe>,
    pub(crate) reply: Option<Describe>,
    pub(crate) error: Describe,
    pub(crate) may_stream: bool,
}

impl RouteSpec {
    pub fn get(access: Access, paths: &'static [&'static str], summary: &'static str) -> Self {
        let (methods, error): (&[Method], Describe) = (&[Method::GET], describe::<ErrorBody>);
        Self { access, methods, paths, summary, request: Vec::new(), reply: None, error, may_stream: false }
    }

    pub fn post(access: Access, paths: &'static [&'static str], summary: &'static str) -> Self {
        Self { methods: &[Method::POST], ..Self::get(access, paths, summary) }
    }

    /// Replaces the one method that the route was made with.
    pub fn methods(self, methods: &'static [Method]) -> Self {
        Self { methods, ..self }
    }

    pub fn reads<T: JsonSchema>(mut self) -> Self {
        self.request.push(describe::<T>);
        self
    }

    pub fn replies<T: JsonSchema>(self) -> Self {
        Self { reply: Some(describe::<T>), ..self }
    }

    /// Describes the route's errors, if they do not have the usual shape.
    pub fn fails<T: JsonSchema>(self) -> Self {
        Self { error: describe::<T>, ..self }
    }

    pub fn streams<T: JsonSchema>(self) -> Self {
        Self { may_stream: true, ..self.replies::<T>() }
    }

    pub fn to<T: 'static, S: Send + Sync + 'static>(
        self,
        handler: impl Handler<T, Arc<S>>,
        state: &Arc<S>,
    ) -> HttpRoute {
        let state = state.clone();
        let handler = Box::new(move |request| handler.clone().call(request, state.clone()).boxed());
        HttpRoute { spec: self, handler, error_body: error_json }
    }

    pub fn to_dialect<D: Dialect>(self, api: &Arc<Api>) -> HttpRoute {
        self.to(handle::<D>, api).with_errors_of::<D>()
    }
}

pub struct HttpRoute {
    pub spec: RouteSpec,
    handler: Box<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>,
    error_body: fn(&ApiError) -> String,
}

impl HttpRoute {
    /// Gives the refusals that come before the handler the shape of `D`'s errors.
    pub fn with_errors_of<D: Dialect>(self) -> Self {
        Self { error_body: D::error_body, ..self }
    }

    /// The request's extensions must hold the caller's `Arc<Identity>`, and unless it is a GET, a `Charge`.
    pub fn call(&self, request: Request) -> BoxFuture<'static, Response> {
        (self.handler)(request)
    }

    /// Writes a refusal that comes before the handler, such as of a wrong key, in the route's own shape.
    pub fn refuse(&self, error: &ApiError) -> Response {
        error_response(error, (self.error_body)(error))
    }
}
