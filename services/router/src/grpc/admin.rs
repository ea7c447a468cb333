//! The methods of `baton.v1.Admin`. A call gets here only with an admin key.

use std::sync::Arc;

use baton_dialects::{GrpcResult, call_identity, call_memory, grpc_status};
use baton_request::{ApiError, ErrorKind, join_salts};
use baton_routing::Refusal;
use baton_wire::v1;
use baton_wire::v1::admin_server::Admin;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status};

use super::kv_events::KvEventStream;
use super::rollout::{read_change, rollout_message};
use super::training::{memory_parts, pause_mode, training_state, training_status};
use crate::cluster::{ServedModel, TrainedModel, UpdateRequest, WorkerView};
use crate::state::RouterState;

const SUBSCRIPTIONS: usize = 16;

pub struct AdminService {
    state: Arc<RouterState>,
    subscriptions: Arc<Semaphore>,
}

impl AdminService {
    pub fn new(state: Arc<RouterState>) -> Self {
        Self { state, subscriptions: Arc::new(Semaphore::new(SUBSCRIPTIONS)) }
    }

    fn resolve(&self, name: &str) -> Result<ServedModel, Status> {
        self.state.cluster.resolve(Some(name)).map_err(|refusal| grpc_status(ApiError::of_model(refusal)))
    }

    fn trained(&self, name: &str) -> Result<TrainedModel, Status> {
        self.state.cluster.training(Some(name)).map_err(|refusal| grpc_status(ApiError::of_model(refusal)))
    }
}

fn adapter_status(refusal: Refusal) -> Status {
    grpc_status(ApiError::from(refusal).respell(|field| field.trim_start_matches("lora_").into()))
}

fn worker_load(worker: WorkerView) -> v1::WorkerLoad {
    let WorkerView { id, model, role, state, running, waiting, pages, adapters, weight_version, group, .. } = worker;
    v1::WorkerLoad {
        id,
        model,
        role,
        state,
        running,
        waiting,
        total_pages: pages.total as u64,
        free_pages: pages.free as u64,
        cached_pages: pages.cached as u64,
        used_pages: pages.in_use as u64,
        quarantined_pages: pages.quarantined as u64,
        adapters,
        weight_version,
        group: group.map(|group| group.id).unwrap_or_default(),
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    type SubscribeKvEventsStream = BoxStream<'static, Result<v1::KvEvent, Status>>;

    async fn get_loads(&self, call: Request<v1::GetLoadsRequest>) -> GrpcResult<v1::GetLoadsResponse> {
        let (cluster, name) = (&self.state.cluster, call.into_inner().model);
        // A model that has no worker has a load too: the requests that wait for one.
        let base = match self.resolve(&name) {
            _ if name.is_empty() => None,
            Ok(model) => Some(model.info().served_name.clone()),
            Err(status) if status.code() == tonic::Code::NotFound => return Err(status),
            Err(status) => Some(cluster.base_of(Some(&name)).ok_or(status)?),
        };
        let is_wanted = |model: &String| base.as_ref().is_none_or(|base| base == model);
        let view = cluster.view().await;
        let absent = view.absent_models.into_iter().filter(|model| is_wanted(&model.name));
        Ok(Response::new(v1::GetLoadsResponse {
            workers: view.workers.into_iter().filter(|worker| is_wanted(&worker.model)).map(worker_load).collect(),
            held_prompts: absent.map(|model| (model.name, model.held as u32)).collect(),
        }))
    }

    async fn subscribe_kv_events(
        &self,
        call: Request<v1::SubscribeKvEventsRequest>,
    ) -> GrpcResult<Self::SubscribeKvEventsStream> {
        let model = self.resolve(&call.get_ref().model)?;
        let permit = self.subscriptions.clone().try_acquire_owned().map_err(|_| {
            let reason = format!("this router has {SUBSCRIPTIONS} subscriptions to KV events, which is the limit");
            grpc_status(ApiError::new(ErrorKind::Overloaded, reason))
        })?;
        let subscription = self.state.cluster.subscribe_to_cache(&model);
        call_memory(&call).add(subscription.snapshot_bytes()).map_err(|shortage| grpc_status(shortage.into()))?;
        let events = KvEventStream::new(self.state.clone(), subscription, call.metadata().as_ref().clone(), permit);
        Ok(Response::new(stream::try_unfold(events, KvEventStream::next_event).boxed()))
    }

    async fn name_pages(&self, call: Request<v1::NamePagesRequest>) -> GrpcResult<v1::NamePagesResponse> {
        let (identity, message) = (call_identity(&call), call.into_inner());
        let model = self.resolve(&message.model)?;
        let (tokens, longest, page_tokens) = (message.token_ids.len(), model.max_length(), model.page_tokens());
        if tokens > longest as usize {
            return Err(grpc_status(ApiError::invalid("token_ids", format!("has more than {longest} token ids"))));
        }
        let mut salt = join_salts(Some(&message.cache_salt), None).map_err(grpc_status)?;
        identity.confine_salt(&mut salt);
        let name = move || Ok(model.page_names(message.token_ids, salt));
        let chains = self.state.api.requests.heavy_work().run(&identity.tenant, size_of::<u32>() * tokens, name).await;
        let chain = |names: Arc<[u64]>| v1::name_pages_response::Chain { names: names.to_vec() };
        let chains = chains.map_err(grpc_status)?.into_iter().map(chain).collect();
        Ok(Response::new(v1::NamePagesResponse { chains, page_tokens }))
    }

    async fn get_rollouts(&self, call: Request<v1::GetRolloutsRequest>) -> GrpcResult<v1::GetRolloutsResponse> {
        let rollouts = self.state.cluster.rollouts(Some(&call.get_ref().model));
        let rollouts = rollouts.map_err(|refusal| grpc_status(ApiError::of_model(refusal)))?;
        Ok(Response::new(v1::GetRolloutsResponse { rollouts: rollouts.into_iter().map(rollout_message).collect() }))
    }

    async fn change_rollout(&self, call: Request<v1::ChangeRolloutRequest>) -> GrpcResult<v1::Rollout> {
        let change = read_change(call.into_inner()).map_err(grpc_status)?;
        let rollout =
            self.state.cluster.change_rollout(&change).await.map_err(|refusal| grpc_status(refusal.into()))?;
        Ok(Response::new(rollout_message(rollout)))
    }

    async fn flush_cache(&self, call: Request<v1::FlushCacheRequest>) -> GrpcResult<v1::FlushCacheResponse> {
        let name = call.into_inner().model;
        let model = if name.is_empty() { None } else { Some(self.resolve(&name)?) };
        self.state.cluster.flush_cache(model.as_ref()).await.map_err(|refusal| grpc_status(refusal.into()))?;
        Ok(Response::new(v1::FlushCacheResponse {}))
    }

    async fn load_adapter(&self, call: Request<v1::LoadAdapterRequest>) -> GrpcResult<v1::LoadAdapterResponse> {
        let (cluster, v1::LoadAdapterRequest { name, path, model, replace }) = (&self.state.cluster, call.into_inner());
        let loaded = if replace {
            cluster.replace_adapter(Some(&model), &name, &path).await
        } else {
            cluster.load_adapter(Some(&model), &name, &path).await
        };
        loaded.map_err(adapter_status)?;
        Ok(Response::new(v1::LoadAdapterResponse {}))
    }

    async fn unload_adapter(&self, call: Request<v1::UnloadAdapterRequest>) -> GrpcResult<v1::UnloadAdapterResponse> {
        self.state.cluster.unload_adapter(&call.into_inner().name).await.map_err(adapter_status)?;
        Ok(Response::new(v1::UnloadAdapterResponse {}))
    }

    async fn pause(&self, call: Request<v1::PauseRequest>) -> GrpcResult<v1::TrainingState> {
        let (model, mode) = (self.trained(&call.get_ref().model)?, pause_mode(call.get_ref().mode)?);
        training_state(&model, model.pause(mode).await).await
    }

    async fn resume(&self, call: Request<v1::TrainingTarget>) -> GrpcResult<v1::TrainingState> {
        let model = self.trained(&call.get_ref().model)?;
        training_state(&model, model.resume().await).await
    }

    async fn update_weights(&self, call: Request<v1::UpdateWeightsRequest>) -> GrpcResult<v1::UpdateWeightsResponse> {
        let (model, message) = (self.trained(&call.get_ref().model)?, call.into_inner());
        let request = UpdateRequest {
            path: Some(message.path),
            label: Some(message.weight_version).filter(|label| !label.is_empty()),
            aborts_requests: message.abort_all_requests,
            keeps_pause: message.keep_pause,
        };
        let outcome = model.update(request).await.map_err(training_status)?;
        Ok(Response::new(v1::UpdateWeightsResponse {
            weight_version: model.version().unwrap_or_default(),
            workers: outcome.workers as u32,
            paused_requests: outcome.paused_requests,
            warnings: outcome.warnings,
        }))
    }

    async fn set_weight_version(&self, call: Request<v1::SetWeightVersionRequest>) -> GrpcResult<v1::TrainingState> {
        let (model, message) = (self.trained(&call.get_ref().model)?, call.into_inner());
        let (label, aborts_requests) = (Some(message.weight_version), message.abort_all_requests);
        let outcome = model.update(UpdateRequest { path: None, label, aborts_requests, keeps_pause: false }).await;
        training_state(&model, outcome.map(drop)).await
    }

    async fn forget_update(&self, call: Request<v1::TrainingTarget>) -> GrpcResult<v1::TrainingState> {
        let model = self.trained(&call.get_ref().model)?;
        training_state(&model, model.forget_update().await).await
    }

    async fn release_memory(&self, call: Request<v1::MemoryRequest>) -> GrpcResult<v1::TrainingState> {
        let (model, parts) = (self.trained(&call.get_ref().model)?, memory_parts(call.get_ref()));
        training_state(&model, model.release_memory(parts, None).await).await
    }

    async fn resume_memory(&self, call: Request<v1::MemoryRequest>) -> GrpcResult<v1::TrainingState> {
        let (model, parts) = (self.trained(&call.get_ref().model)?, memory_parts(call.get_ref()));
        training_state(&model, model.resume_memory(parts).await).await
    }

    async fn get_training_state(&self, call: Request<v1::TrainingTarget>) -> GrpcResult<v1::TrainingState> {
        training_state(&self.trained(&call.get_ref().model)?, Ok(())).await
    }
}
