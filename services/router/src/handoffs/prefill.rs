//! The prefill router's side: it keeps a leg's prompts under a ticket, and exports them to whoever claims that.

use std::sync::Arc;

use baton_protocol::{Job, RoomId};
use baton_request::{ApiError, HandoffTicket, PendingTicket, SubmitOptions};
use baton_routing::HandoffHalf;
use baton_wire::internal::ticket_desk_server::TicketDesk;
use baton_wire::internal::{ExportGrant, ExportGrants, TicketClaim};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use tonic::{Request, Response, Status};

use super::tickets::Tickets;
use crate::cluster::{Cluster, ServedModel};

/// The decode leg computes the later prompts of a larger batch itself.
pub const MOST_EXPORTS: usize = 128;

pub struct HeldPrompts {
    model: ServedModel,
    digest: blake3::Hash,
    /// Each has only what its pages depend on. The count of cached tokens is there once the leg has computed it.
    prompts: Vec<(Job, Option<u32>)>,
    /// This keeps the request's memory charged, which bounds what tickets hold.
    options: SubmitOptions,
}

#[derive(Clone)]
pub struct PrefillDesk {
    pub cluster: Cluster,
    pub tickets: Arc<Tickets<HeldPrompts>>,
}

impl PrefillDesk {
    pub fn issue(
        &self,
        ticket: HandoffTicket,
        field: &str,
        held: HeldPrompts,
    ) -> Result<Box<dyn PendingTicket>, ApiError> {
        self.tickets.open(&ticket.name, field)?;
        Ok(Box::new(IssuedTicket { tickets: self.tickets.clone(), ticket, held: Some(held) }))
    }
}

impl HeldPrompts {
    pub fn new(model: ServedModel, digest: blake3::Hash, jobs: &[Job], options: &SubmitOptions) -> Self {
        let bare = |job: &Job| Job {
            request_id: job.request_id.clone(),
            prompt: job.prompt.clone(),
            sampling: job.sampling.clone(),
            priority: job.priority,
            cache_salt: job.cache_salt.clone(),
            media: job.media.clone(),
            ..Job::default()
        };
        let options = SubmitOptions {
            tenant: options.tenant.clone(),
            traceparent: options.traceparent.clone(),
            memory: options.memory.clone(),
            request_key: options.request_key,
            ..SubmitOptions::default()
        };
        Self { model, digest, prompts: jobs.iter().take(MOST_EXPORTS).map(|job| (bare(job), None)).collect(), options }
    }
}

struct IssuedTicket {
    tickets: Arc<Tickets<HeldPrompts>>,
    ticket: HandoffTicket,
    held: Option<HeldPrompts>,
}

impl PendingTicket for IssuedTicket {
    fn ticket(&self) -> &HandoffTicket {
        &self.ticket
    }

    fn note_prefilled(&mut self, prompt: usize, cached_tokens: u32) {
        if let Some((_, cached)) = self.held.as_mut().and_then(|held| held.prompts.get_mut(prompt)) {
            *cached = Some(cached_tokens);
        }
    }
}

impl Drop for IssuedTicket {
    fn drop(&mut self) {
        // A gateway may hang up on a streamed leg as soon as that has begun, which is after its first prompt.
        let held = self.held.take().filter(|held| held.prompts.iter().any(|(_, cached)| cached.is_some()));
        self.tickets.settle(&self.ticket.name, held);
    }
}

#[tonic::async_trait]
impl TicketDesk for PrefillDesk {
    type ClaimStream = BoxStream<'static, Result<ExportGrants, Status>>;

    async fn claim(&self, request: Request<TicketClaim>) -> Result<Response<Self::ClaimStream>, Status> {
        let claim = request.into_inner();
        let fits = |held: &HeldPrompts| held.digest == claim.prompts_digest[..];
        let HeldPrompts { model, prompts, options, .. } =
            self.tickets.claim(&claim.name, claim.may_be_early, fits).await?;
        let has_same_weights = model.weights_version() == claim.weights_version;

        let (mut grants, mut exports) = (Vec::new(), Vec::new());
        for (prompt, (job, cached)) in (0..).zip(prompts) {
            if !has_same_weights || !claim.wanted.contains(&prompt) {
                continue;
            }
            let room = RoomId(rand::random());
            let options = SubmitOptions { half: Some(HandoffHalf::Export(room)), ..options.clone() };
            if let Ok(export) = self.cluster.submit(&model, job, options)
                && let Some(worker) = export.worker()
            {
                grants.push(ExportGrant {
                    prompt,
                    room: room.0.into(),
                    worker_id: worker.id,
                    worker_address: worker.address,
                    cached_tokens: cached.unwrap_or(0),
                });
                exports.push(export);
            }
            // Submitting hashes the prompt, and this thread carries streams too.
            tokio::task::yield_now().await;
        }
        let until_exported = stream::select_all(exports).filter_map(|_| future::ready(None));
        Ok(Response::new(stream::iter([Ok(ExportGrants { grants })]).chain(until_exported).boxed()))
    }
}
