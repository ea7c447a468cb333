//! Starts the paths that this process has: plain tcp, and a UCX context for each medium that works.

use std::sync::Arc;

use baton_kv::KvMemory;

use crate::protocol::Abilities;
use crate::ucx::{Inventory, Medium, UcxContext, UcxWorker, message_context, put_context};
use crate::{TransportConfig, TransportKind};

pub struct Paths {
    pub abilities: Abilities,
    contexts: Vec<(Medium, Arc<UcxContext>)>,
}

/// The UCX media that a kind of transport may use, best first.
pub fn media_of(kind: TransportKind) -> &'static [Medium] {
    match kind {
        TransportKind::Auto => &[Medium::Verbs, Medium::SharedMemory],
        TransportKind::Rdma => &[Medium::Verbs],
        TransportKind::Ucx => &Medium::ALL,
        TransportKind::Tcp => &[],
    }
}

impl Paths {
    pub fn tcp_only() -> Self {
        Self { abilities: Abilities { tcp: true, ..Abilities::default() }, contexts: Vec::new() }
    }

    /// Starts those of `media` that work here. Fails if none does, or if RDMA devices were named and cannot be used.
    /// Without `memory`, verbs carry only messages.
    pub fn with_ucx(
        config: &TransportConfig,
        media: &[Medium],
        memory: Option<&Arc<KvMemory>>,
    ) -> Result<Self, String> {
        let inventory = Inventory::take().map_err(|error| error.to_string())?;
        let (mut contexts, mut failures) = (Vec::new(), Vec::new());
        for &medium in media {
            let context = match (medium, memory) {
                (Medium::Verbs, Some(memory)) => put_context(&inventory, config, memory),
                _ => message_context(medium, &inventory, config),
            };
            // A worker opens the devices, so trying one now finds what would otherwise fail the first transfer.
            match context.map(Arc::new).and_then(|context| UcxWorker::new(context.clone()).map(|_| context)) {
                Ok(context) => contexts.push((medium, context)),
                Err(error) if medium == Medium::Verbs && !config.rdma_devices.is_empty() => {
                    return Err(error.to_string());
                }
                Err(error) => {
                    let is_present = !inventory.devices(medium).is_empty()
                        || (medium == Medium::Verbs && inventory.unusable_rdma().is_some());
                    if media.len() > 1 && is_present {
                        tracing::warn!("{medium} is present but will not be used: {error}");
                    }
                    failures.push(error.to_string());
                }
            }
        }
        if contexts.is_empty() {
            return Err(failures.join("; "));
        }
        let abilities = Abilities {
            tcp: config.kind == TransportKind::Auto,
            media: contexts.iter().map(|(medium, _)| *medium).collect(),
            ucx_version: [inventory.version[0], inventory.version[1]],
            host: host(),
        };
        Ok(Self { abilities, contexts })
    }

    pub fn context(&self, medium: Medium) -> Option<&Arc<UcxContext>> {
        self.contexts.iter().find(|(other, _)| *other == medium).map(|(_, context)| context)
    }
}

/// Names the boot, the IPC namespace and the user. All must match to share memory, which containers on one machine
/// usually cannot.
fn host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/ipc").unwrap_or_default();
    format!("{} {} {}", boot.trim(), namespace.display(), rustix::process::geteuid().as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_medium_needs_both_ends_one_version_and_for_memory_one_host() {
        let ours = Abilities { tcp: true, media: Medium::ALL.into(), ucx_version: [1, 13], host: "a".into() };
        let shared = |peer: Abilities| ours.media_shared_with(&peer);
        assert_eq!(shared(ours.clone()), Medium::ALL);
        assert_eq!(shared(Abilities { host: "b".into(), ..ours.clone() }), [Medium::Verbs, Medium::Socket]);
        assert_eq!(shared(Abilities { media: vec![Medium::SharedMemory], ..ours.clone() }), [Medium::SharedMemory]);
        assert_eq!(shared(Abilities { ucx_version: [1, 22], ..ours.clone() }), []);
    }
}
