//! An operator's calls, as a router passes them on.

use std::collections::HashSet;

use baton_engine::Engine;
use baton_protocol::{Role, Tenant};
use baton_sched::WorkerCore;
use baton_wire::internal::admin_request::Kind;
use baton_wire::internal::{self, Abort, AdminReply};
use tonic::Status;

use crate::adapters::AdapterLoader;

/// The caller adds the worker's load to the reply.
pub fn carry_out(
    call: Kind,
    core: &mut WorkerCore,
    adapters: &mut AdapterLoader,
    engine: &mut dyn Engine,
) -> Result<AdminReply, Status> {
    let (mut reply, has_encoder_role) = (AdminReply::default(), core.load().role == Role::Encoder);
    match call {
        Kind::FlushCache(_) => core.flush_cache(),
        Kind::SetRole(_) if has_encoder_role => {
            return Err(Status::invalid_argument("an encoder lacks the weights for any other role"));
        }
        Kind::SetRole(change) if matches!(change.role(), internal::Role::Unspecified | internal::Role::Encoder) => {
            return Err(Status::invalid_argument("a role is prefill, decode or both"));
        }
        Kind::SetRole(change) => {
            let (from, to) = (core.load().role, Role::from(change.role()));
            if !core.set_role(to, change.if_epoch) {
                return Err(Status::failed_precondition("the worker's role has changed since"));
            }
            tracing::info!(from = from.name(), to = to.name(), "changing role");
        }
        Kind::SetCordon(change) => {
            tracing::info!("{}", if change.cordoned { "cordoned" } else { "uncordoned" });
            core.set_cordon(change.cordoned);
        }
        // No adapter applies to an encoder, but routers bring every worker up to date.
        Kind::SetAdapter(_) if has_encoder_role => {}
        Kind::SetAdapter(record) => adapters.apply(record.into(), core.adapters(), engine)?,
        Kind::ListAdapterRecords(_) => reply.adapter_records = adapters.records().cloned().map(Into::into).collect(),
        Kind::Abort(scope) => reply.aborted = abort(&scope, core),
        // The service passes on the training calls that it knows in another message.
        Kind::Training(_) => return Err(Status::unimplemented("this worker does not know that call")),
    }
    Ok(reply)
}

fn abort(scope: &Abort, core: &mut WorkerCore) -> Vec<String> {
    let (of_anyone, of_owner) =
        (HashSet::<_>::from_iter(&scope.request_ids), HashSet::<_>::from_iter(&scope.owned_ids));
    let owner = Tenant::from(&*scope.owner).weighted().id;
    core.abort(|spec| {
        let id = &spec.job().request_id;
        scope.all || of_anyone.contains(id) || spec.tenant.id == owner && of_owner.contains(id)
    })
}
