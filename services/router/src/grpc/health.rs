//! The standard health service. Unlike tonic's, its watches end when the router stops, so they hold up no shutdown.

use std::sync::Arc;
use std::time::Duration;

use baton_dialects::GrpcResult;
use baton_wire::v1::inference_server::SERVICE_NAME;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::state::RouterState;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub struct HealthService(pub Arc<RouterState>);

/// The server as a whole is healthy until it stops; the named service follows `/ready`.
fn status(state: &RouterState, service: &str) -> ServingStatus {
    match service {
        "" if !state.shutdown.is_cancelled() => ServingStatus::Serving,
        SERVICE_NAME if state.ready() => ServingStatus::Serving,
        "" | SERVICE_NAME => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}

struct HealthWatch {
    state: Arc<RouterState>,
    service: String,
    told: Option<ServingStatus>,
}

impl HealthWatch {
    async fn next_change(mut self) -> Option<(Result<HealthCheckResponse, Status>, Self)> {
        loop {
            let is_last_look = self.state.shutdown.is_cancelled();
            let status = status(&self.state, &self.service);
            if self.told.replace(status) != Some(status) {
                return Some((Ok(HealthCheckResponse { status: status.into() }), self));
            }
            if is_last_look {
                return None;
            }
            self.state.shutdown.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await;
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, call: Request<HealthCheckRequest>) -> GrpcResult<HealthCheckResponse> {
        match status(&self.0, &call.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(&self, call: Request<HealthCheckRequest>) -> GrpcResult<Self::WatchStream> {
        let watch = HealthWatch { state: self.0.clone(), service: call.into_inner().service, told: None };
        Ok(Response::new(stream::unfold(watch, HealthWatch::next_change).boxed()))
    }
}
