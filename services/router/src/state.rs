//! What the router's own routes and middleware share.

use std::sync::Arc;

use baton_dialects::Api;
use baton_request::{HandoffApi, RequestService};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::cluster_api::ClusterAdapter;
use crate::front_args::FrontArgs;
use crate::handoffs::Handoffs;
use crate::keys::Keys;
use crate::published::CachePublisher;

pub struct RouterState {
    pub cluster: Cluster,
    pub args: FrontArgs,
    pub keys: Keys,
    pub api: Arc<Api>,
    pub gateway: GatewayParts,
    pub shutdown: CancellationToken,
}

/// What the router does for a gateway in front of it.
pub struct GatewayParts {
    pub handoffs: Option<Arc<Handoffs>>,
    pub publisher: Option<Arc<CachePublisher>>,
}

impl RouterState {
    pub fn new(
        cluster: Cluster,
        args: FrontArgs,
        gateway: GatewayParts,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Arc<Self>> {
        let keys = Keys::new(&args, cluster.usage().clone())?;
        let mut adapter = ClusterAdapter::new(cluster.clone(), &args);
        adapter.publisher.clone_from(&gateway.publisher);
        let mut requests = RequestService::new(Arc::new(adapter), &args.requests, &args.sandbox)?;
        requests.handoffs = gateway.handoffs.clone().map(|handoffs| handoffs as Arc<dyn HandoffApi>);
        cluster.register_metrics(|registry| requests.register_metrics(registry));
        let api = Api::new(requests, args.requests.max_body_bytes, args.read_timeout);
        let api = Arc::new(api.with_keep_alive(args.keep_alive(), args.keep_alive_early));
        Ok(Arc::new(Self { cluster, args, keys, api, gateway, shutdown }))
    }

    pub fn ready(&self) -> bool {
        self.cluster.ready() && !self.shutdown.is_cancelled()
    }
}

impl AsRef<Api> for RouterState {
    fn as_ref(&self) -> &Api {
        &self.api
    }
}
