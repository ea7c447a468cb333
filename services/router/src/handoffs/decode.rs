//! The decode router's side: it claims a ticket, and learns from which workers its jobs can import their pages.

use baton_protocol::{Job, Peer};
use baton_request::{HandoffLeg, PromptImport};
use baton_routing::HandoffHalf;
use baton_wire::internal::ticket_desk_client::TicketDeskClient;
use baton_wire::internal::{ExportGrant, TicketClaim};
use baton_wire::{Link, room_id};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::prefill::MOST_EXPORTS;

/// Lists the jobs that need nothing of their prompts but the pages. Scores and states come only from computing them.
pub fn importable(jobs: &[Job]) -> Vec<u32> {
    let needs_only_pages = |job: &Job| {
        let wants_outputs = job.prompt_logprobs.is_some() || job.hidden_states || job.routed_experts_from.is_some();
        !wants_outputs && !job.choices.is_empty() && job.prompt.len() > 1
    };
    (0..).zip(jobs).take(MOST_EXPORTS).filter(|(_, job)| needs_only_pages(job)).map(|(place, _)| place).collect()
}

pub async fn claim(link: Link, claim: TicketClaim) -> Result<HandoffLeg, Status> {
    let mut call = TicketDeskClient::new(link).claim(claim).await?.into_inner();
    let grants = call.message().await?.ok_or_else(|| Status::internal("the claim got no answer"))?.grants;
    let import = |grant: ExportGrant| {
        let peer = Peer { id: grant.worker_id, address: grant.worker_address };
        let half = HandoffHalf::Import(room_id(&grant.room).ok()?, peer);
        Some(PromptImport { prompt: grant.prompt as usize, half, cached_tokens: grant.cached_tokens })
    };
    let open = tokio::spawn(async move { drop(call.message().await) });
    let imports = grants.into_iter().filter_map(import).collect();
    Ok(HandoffLeg::Decode { imports, claim: Box::new(AbortOnDropHandle::new(open)) })
}
