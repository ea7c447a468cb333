//! What the router's own routes and middleware share.

use std::sync::Arc;

use baton_dialects::Api;
use baton_request::RequestService;
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::cluster_api::ClusterAdapter;
use crate::front_args::FrontArgs;
use crate::keys::Keys;

pub struct RouterState {
    pub cluster: Cluster,
    pub args: FrontArgs,
    pub keys: Keys,
    pub api: Arc<Api>,
    pub shutdown: CancellationToken,
}

impl RouterState {
    pub fn new(cluster: Cluster, args: FrontArgs, shutdown: CancellationToken) -> anyhow::Result<Arc<Self>> {
        let keys = Keys::new(&args, cluster.usage().clone())?;
        let requests =
            RequestService::new(Arc::new(ClusterAdapter::new(cluster.clone(), &args)), &args.requests, &args.sandbox)?;
        cluster.register_metrics(|registry| requests.register_metrics(registry));
        let api = Api::new(requests, args.requests.max_body_bytes, args.read_timeout);
        let api = Arc::new(api.with_keep_alive(args.keep_alive(), args.keep_alive_early));
        Ok(Arc::new(Self { cluster, args, keys, api, shutdown }))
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
