//! Handoffs between two routers, when a gateway of vLLM or SGLang sends each a leg of one request.
//!
//! The prefill leg runs as an ordinary request, and leaves a ticket. The decode leg's router claims that at the other's
//! bootstrap port, which starts an export from the prefix cache there. Its own job is the import of the same room.

mod args;
mod decode;
mod locate;
mod prefill;
mod tickets;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
pub use args::HandoffArgs;
use async_trait::async_trait;
use baton_protocol::Job;
use baton_request::{
    ApiError, ErrorKind, HandoffApi, HandoffAsked, HandoffLeg, HandoffTicket, HeavyWork, ResolvedModel, SubmitOptions,
    require,
};
use baton_wire::internal::TicketClaim;
use baton_wire::internal::handoff_locator_server::HandoffLocatorServer;
use baton_wire::internal::ticket_desk_server::TicketDeskServer;
use baton_wire::{Security, root_cause};
use locate::{LOCATE_BYTES, Located, Locator, Unlocated, join_address};
use prefill::{HeldPrompts, PrefillDesk};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tickets::Tickets;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;
use tonic::service::Routes;

use crate::cluster::{Cluster, ServedModel};
use crate::cluster_api::served;

const OUTCOMES: [&str; 4] = ["issued", "claimed", "computed", "refused"];

pub struct Handoffs {
    /// Where other routers reach this one.
    host: String,
    port: u16,
    locator: Arc<Locator>,
    desk: PrefillDesk,
    legs: Family<[(&'static str, &'static str); 1], Counter>,
    _server: AbortOnDropHandle<()>,
}

impl Handoffs {
    /// Gives `None` without `--accept-handoffs`.
    pub async fn start(
        args: &HandoffArgs,
        listen: IpAddr,
        security: Security,
        cluster: Cluster,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        args.check(listen, security.secret().is_some())?;
        if !args.accept_handoffs {
            return Ok(None);
        }
        let listener = TcpListener::bind((listen, args.bootstrap_port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on --bootstrap-port {}", args.bootstrap_port))?;
        let host = args.advertise.as_ref().map_or(listen.to_string(), |host| host.trim_matches(['[', ']']).to_owned());
        let port = listener.local_addr()?.port();
        let address = join_address(&host, port);
        security.connect(&address).ok().context("--advertise takes a host's name or address, without a port")?;
        tracing::info!(address, "accepting handoffs");

        let legs = Family::<_, Counter>::default();
        OUTCOMES.into_iter().for_each(|outcome| drop(legs.get_or_create(&[("outcome", outcome)])));
        let help = "Legs of requests that a gateway has split, by what became of their ticket";
        cluster.register_metrics(|registry| registry.register("handoff_legs", help, legs.clone()));

        let locator = Arc::new(Locator::new(security.clone(), address));
        let desk = PrefillDesk { cluster, tickets: Tickets::new(args.handoff_timeout) };
        let open = HandoffLocatorServer::from_arc(locator.clone()).max_decoding_message_size(LOCATE_BYTES);
        let routes = security.guard(Routes::new(TicketDeskServer::new(desk.clone()))).add_service(open);
        let server = tokio::spawn(async move {
            if let Err(error) = security.listen(listener, routes, std::future::pending()).await {
                tracing::error!(%error, "the bootstrap port has closed");
            }
        });
        Ok(Some(Arc::new(Self { host, port, locator, desk, legs, _server: AbortOnDropHandle::new(server) })))
    }

    async fn leg(
        &self,
        asked: &HandoffAsked,
        model: &ServedModel,
        jobs: &[Job],
        options: &SubmitOptions,
        heavy_work: &HeavyWork,
    ) -> Result<HandoffLeg, ApiError> {
        let (field, is_room) = (asked.field(), matches!(asked, HandoffAsked::Room(_)));
        require!(!model.info().is_foreign, field, "needs Baton's own workers, and other engines serve this model");
        let media = jobs.iter().flat_map(|job| &job.media).map(|item| item.data.len());
        let bytes = jobs.iter().map(|job| size_of_val(&*job.prompt)).chain(media).sum();
        let copies = jobs.to_vec();
        let digest = heavy_work.run(&options.tenant, bytes, move || Ok(prompts_digest(&copies))).await?;
        let issue = |name| {
            let ticket = HandoffTicket { host: self.host.clone(), port: self.port, name };
            let held = HeldPrompts::new(model.clone(), digest, jobs, options);
            self.desk.issue(ticket, field, held).map(HandoffLeg::Prefill)
        };
        let (HandoffAsked::Redeem(ticket) | HandoffAsked::Room(ticket)) = asked else {
            return issue(format!("{:032x}", rand::random::<u128>()));
        };

        let named = join_address(&ticket.host, ticket.port);
        let cause = match self.locator.find(&named).await {
            Ok(Located { is_here: true, .. }) if is_room => return issue(ticket.name.clone()),
            Ok(Located { link, .. }) => {
                let claim = TicketClaim {
                    name: ticket.name.clone(),
                    may_be_early: is_room,
                    prompts_digest: digest.as_bytes().to_vec(),
                    weights_version: model.weights_version(),
                    wanted: decode::importable(jobs),
                };
                match decode::claim(link, claim).await {
                    Ok(leg) => return Ok(leg),
                    Err(status) if status.code() == Code::FailedPrecondition => {
                        return Err(ApiError::invalid(field, status.message()));
                    }
                    Err(status) => root_cause(&status),
                }
            }
            Err(Unlocated::OtherSecret) => {
                return Err(ApiError::invalid(field, "the prefill server has another cluster secret"));
            }
            Err(Unlocated::Unreachable(cause)) => cause,
        };
        self.locator.forget(&named);
        tracing::warn!(address = named, cause, "cannot reach the prefill server of a handoff");
        // This router may be the one that the room meant, and must not give a whole answer that nobody will read.
        if is_room {
            let reason = format!("no Baton with --accept-handoffs answers at {named}; check its --bootstrap-port");
            return Err(ApiError::new(ErrorKind::Unavailable, reason).at("bootstrap_port"));
        }
        Ok(HandoffLeg::Decode { imports: Vec::new(), claim: Box::new(()) })
    }
}

#[async_trait]
impl HandoffApi for Handoffs {
    async fn begin_leg(
        &self,
        asked: &HandoffAsked,
        model: &ResolvedModel,
        jobs: &[Job],
        options: &SubmitOptions,
        heavy_work: &HeavyWork,
    ) -> Result<HandoffLeg, ApiError> {
        let leg = self.leg(asked, served(model), jobs, options, heavy_work).await;
        let outcome = match &leg {
            Ok(HandoffLeg::Prefill(_)) => "issued",
            Ok(HandoffLeg::Decode { imports, .. }) if imports.is_empty() => "computed",
            Ok(HandoffLeg::Decode { .. }) => "claimed",
            Err(_) => "refused",
        };
        self.legs.get_or_create(&[("outcome", outcome)]).inc();
        leg
    }
}

/// Covers all that the prompts' pages depend on, but for the weights.
fn prompts_digest(jobs: &[Job]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_derive_key("baton handoff prompts v1");
    let mut absorb = |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    for job in jobs {
        absorb(&Vec::from_iter(job.prompt.iter().flat_map(|id| id.to_le_bytes())));
        absorb(job.cache_salt.as_bytes());
        absorb(&Vec::from_iter(job.media.iter().flat_map(|item| item.span().digest)));
    }
    hasher.finalize()
}
