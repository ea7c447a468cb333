//! The `?model=` parameter, which picks a model on routes that have no body.

use axum::extract::Query;
use axum::http::Uri;
use baton_request::ApiError;
use serde::Deserialize;

#[derive(Deserialize)]
struct ModelQuery {
    model: Option<String>,
}

pub fn named_model(uri: &Uri) -> Result<Option<String>, ApiError> {
    let Query(query) = Query::<ModelQuery>::try_from_uri(uri).map_err(|error| ApiError::invalid("model", error))?;
    Ok(query.model)
}
