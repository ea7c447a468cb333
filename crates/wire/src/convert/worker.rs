//! A worker's description of itself, from the worker to a router.

use baton_kv::{CacheGroups, CacheKind};
use baton_protocol::{Capabilities, GroupRank, Pairing, ProtocolRange, WorkerInfo};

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
            capabilities: Capabilities {
                token_rules: info.token_rules,
                training: info.training,
                training_outputs: info.training_outputs,
                video_and_audio: info.video_and_audio,
                ..Capabilities::default()
            },
            arithmetic: info.arithmetic,
            model: info.model.unwrap_or_default().into(),
            kv_tokens: info.kv_tokens,
            max_running: info.max_running,
            max_waiting: info.max_waiting,
            warning: info.warning,
            text_digest: info.text_digest,
            group: info.group.map(|proto::GroupRank { id, rank, ranks }| GroupRank { id, rank, ranks }),
        }
    }
}

impl From<&proto::WorkerInfo> for Pairing {
    fn from(info: &proto::WorkerInfo) -> Self {
        let proto::Pairing { weights, tokenizer, kv_type, page_tokens, cache_groups } =
            info.pairing.clone().unwrap_or_default();
        let protocol = info.protocol.unwrap_or_default().into();
        let kinds: Vec<CacheKind> = cache_groups.into_iter().map(CacheKind::from).collect();
        let groups = CacheGroups::new(&kinds, page_tokens as usize).unwrap_or(CacheGroups::full(page_tokens as usize));
        Self { protocol, weights, tokenizer, kv_type, page_tokens, page_bytes: info.page_bytes, groups }
    }
}

impl From<proto::CacheGroup> for CacheKind {
    fn from(group: proto::CacheGroup) -> Self {
        match (group.window as usize, group.state_pages as usize) {
            (0, 0) => Self::Full,
            (keys, 0) => Self::Window(keys),
            (_, pages) => Self::State { pages },
        }
    }
}

impl From<CacheKind> for proto::CacheGroup {
    fn from(kind: CacheKind) -> Self {
        match kind {
            CacheKind::Full => Self::default(),
            CacheKind::Window(keys) => Self { window: keys as u32, state_pages: 0 },
            CacheKind::State { pages } => Self { window: 0, state_pages: pages as u32 },
        }
    }
}

impl From<proto::ProtocolRange> for ProtocolRange {
    fn from(proto::ProtocolRange { oldest, newest }: proto::ProtocolRange) -> Self {
        Self { oldest, newest }
    }
}
