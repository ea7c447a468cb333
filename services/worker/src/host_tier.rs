//! Opens the host tier that `--cache-host-memory` asks for.

use anyhow::{Context, Result, ensure};
use baton_engine::{Engine, EngineInfo};
use baton_sched::{TransferId, WorkerInput};
use baton_store::HostTier;

use crate::args::EngineArgs;
use crate::inbox::EngineInbox;

/// The tier holds the whole model's pages, so a group has only one, in its leader.
pub fn pages(flags: &EngineArgs, info: &EngineInfo) -> usize {
    flags.cache_host_memory.unwrap_or(0) / info.layout.page_bytes()
}

pub fn open(flags: &EngineArgs, engine: &dyn Engine, inbox: EngineInbox) -> Result<Option<HostTier>> {
    let (info, Some(bytes @ 1..)) = (engine.info(), flags.cache_host_memory) else { return Ok(None) };
    ensure!(
        !info.device.starts_with("cpu"),
        "a host tier needs a GPU: on the CPU the KV pool is already in host memory"
    );
    let on_copied = move |id, pages| inbox.send_input(WorkerInput::Copied(TransferId(id), pages));
    let open = |pages| HostTier::open(engine.whole_pages(), info.layout, [info.pages, pages], on_copied);
    let tier = Some(pages(flags, info)).filter(|&pages| pages > 0).map(open).transpose();
    tier.with_context(|| format!("cannot reserve the {bytes} bytes of --cache-host-memory"))
}
