//! A worker's description of itself, from the worker to a router.

use baton_protocol::{Capabilities, Pairing, ProtocolRange, WorkerInfo};

use crate::internal as proto;

impl From<proto::WorkerInfo> for WorkerInfo {
    fn from(info: proto::WorkerInfo) -> Self {
        Self {
            pairing: Pairing::from(&info),
            id: info.id,
            address: info.address,
            pid: info.pid,
            device: info.device,
            version: info.version,
            capabilities: Capabilities::default(),
            arithmetic: info.arithmetic,
            model: info.model.unwrap_or_default().into(),
            kv_tokens: info.kv_tokens,
            max_running: info.max_running,
            max_waiting: info.max_waiting,
            warning: info.warning,
            text_digest: info.text_digest,
        }
    }
}

impl From<&proto::WorkerInfo> for Pairing {
    fn from(info: &proto::WorkerInfo) -> Self {
        let proto::Pairing { weights, tokenizer, kv_type, page_tokens } = info.pairing.clone().unwrap_or_default();
        let protocol = info.protocol.unwrap_or_default().into();
        Self { protocol, weights, tokenizer, kv_type, page_tokens, page_bytes: info.page_bytes }
    }
}

impl From<proto::ProtocolRange> for ProtocolRange {
    fn from(proto::ProtocolRange { oldest, newest }: proto::ProtocolRange) -> Self {
        Self { oldest, newest }
    }
}
