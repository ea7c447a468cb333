//! What the HTTP dialects share: the path from a body to a reply, errors, and the table of routes.

mod body;
mod dialect;
mod error;
mod events;
mod handler;
mod handoff;
mod keep_alive;
mod openapi;
mod query;
mod route;

pub use body::{RequestBody, read_fields, without_body};
pub use dialect::Dialect;
pub use error::{HttpError, HttpResult, error_json};
pub use handler::Identified;
pub use openapi::openapi_document;
pub use query::named_model;
pub use route::{HttpRoute, RouteSpec};
