//! The standard health service. Unlike tonic's, its watches end when the router stops, so they hold up no shutdown.

use std::sync::Arc;
use std::time::Duration;

use baton_wire::v1::inference_server::SERVICE_NAME;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use super::Reply;
use crate::front::Front;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub struct Health(pub Arc<Front>);

/// The server as a whole is healthy until it stops; the named service follows `/ready`.
fn status(front: &Front, service: &str) -> ServingStatus {
    match service {
        "" if !front.shutdown.is_cancelled() => ServingStatus::Serving,
        SERVICE_NAME if front.ready() => ServingStatus::Serving,
        "" | SERVICE_NAME => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}

struct Watch {
    front: Arc<Front>,
    service: String,
    told: Option<ServingStatus>,
}

impl Watch {
    async fn next_change(mut self) -> Option<(Result<HealthCheckResponse, Status>, Self)> {
        loop {
            let is_last_look = self.front.shutdown.is_cancelled();
            let status = status(&self.front, &self.service);
            if self.told.replace(status) != Some(status) {
                return Some((Ok(HealthCheckResponse { status: status.into() }), self));
            }
            if is_last_look {
                return None;
            }
            self.front.shutdown.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await;
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, call: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        match status(&self.0, &call.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(&self, call: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        let watch = Watch { front: self.0.clone(), service: call.into_inner().service, told: None };
        Ok(Response::new(stream::unfold(watch, Watch::next_change).boxed()))
    }
}
