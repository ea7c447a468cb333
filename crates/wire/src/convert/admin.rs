//! Admin calls, from a router to a worker, and their replies.

use baton_protocol::{AbortScope, AdapterRecord, AdminCall, AdminReply};

use crate::internal as proto;
use crate::internal::admin_request::Kind;

impl From<AdminCall> for proto::AdminRequest {
    fn from(call: AdminCall) -> Self {
        let kind = match call {
            AdminCall::FlushCache => Kind::FlushCache(proto::FlushCache {}),
            AdminCall::SetRole { role, if_epoch } => {
                Kind::SetRole(proto::SetRole { role: proto::Role::from(role).into(), if_epoch })
            }
            AdminCall::SetCordon(cordoned) => Kind::SetCordon(proto::SetCordon { cordoned }),
            AdminCall::SetAdapter(record) => Kind::SetAdapter(record.into()),
            AdminCall::ListAdapterRecords => Kind::ListAdapterRecords(proto::ListAdapterRecords {}),
            AdminCall::Abort(scope) => Kind::Abort(scope.into()),
            AdminCall::Training(call) => Kind::Training(call.into()),
        };
        Self { kind: Some(kind) }
    }
}

/// An owner's ids travel in a field of their own, so that a worker that knows no tenants aborts nothing.
impl From<AbortScope> for proto::Abort {
    fn from(AbortScope { request_ids, all, owner }: AbortScope) -> Self {
        match owner {
            Some(owner) => Self { owned_ids: request_ids, owner, ..Self::default() },
            None => Self { request_ids, all, ..Self::default() },
        }
    }
}

impl From<proto::AdminReply> for AdminReply {
    fn from(reply: proto::AdminReply) -> Self {
        Self {
            load: reply.load.unwrap_or_default().into(),
            adapter_records: reply.adapter_records.into_iter().map(Into::into).collect(),
            aborted: reply.aborted,
            training: reply.training.unwrap_or_default().into(),
        }
    }
}

impl From<AdapterRecord> for proto::AdapterRecord {
    fn from(AdapterRecord { name, version, path, digest, on_demand }: AdapterRecord) -> Self {
        Self { name, version, path, digest, on_demand }
    }
}

impl From<proto::AdapterRecord> for AdapterRecord {
    fn from(proto::AdapterRecord { name, version, path, digest, on_demand }: proto::AdapterRecord) -> Self {
        Self { name, version, path, digest, on_demand }
    }
}
