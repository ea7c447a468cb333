//! The link to a server of vLLM or SGLang. `baton-foreign` speaks to it, and states what it can do.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use baton_foreign::{EngineAddress, ForeignEngine, ForeignEngines};
use baton_protocol::{AdminCall, AdminReply, Load};
use baton_text::TextFiles;
use tokio::sync::OnceCell;

use super::link::{AdminCallError, Heartbeat, OrderQueue, ReportStream, WorkerDescription, WorkerLink};

pub struct ForeignLink {
    engines: ForeignEngines,
    address: EngineAddress,
    met: OnceCell<ForeignEngine>,
}

impl ForeignLink {
    /// Gives `None` for the address of one of Baton's own workers, which is no URL.
    pub fn open(engines: &ForeignEngines, address: &str) -> Option<Arc<dyn WorkerLink>> {
        Some(Arc::new(Self { engines: engines.clone(), address: address.parse().ok()?, met: OnceCell::new() }))
    }

    fn engine(&self) -> anyhow::Result<&ForeignEngine> {
        self.met.get().context("it has not described itself")
    }
}

#[async_trait]
impl WorkerLink for ForeignLink {
    async fn describe(&self) -> anyhow::Result<WorkerDescription> {
        let engine = self.met.get_or_try_init(|| self.engines.meet(self.address.clone())).await?;
        // The settings of all engines come from one `--tokenizer`.
        Ok(WorkerDescription { info: engine.info().clone(), generation_settings: b"foreign".into() })
    }

    async fn text_files(&self) -> anyhow::Result<TextFiles> {
        Ok(self.engines.text_files().clone())
    }

    async fn connect(&self, orders: OrderQueue, _: Heartbeat) -> anyhow::Result<ReportStream> {
        Ok(self.engine()?.connect(orders))
    }

    async fn inspect(&self) -> anyhow::Result<Load> {
        Ok(self.engine()?.load())
    }

    async fn administer(&self, call: AdminCall) -> Result<AdminReply, AdminCallError> {
        let unreachable = |error: anyhow::Error| AdminCallError::Unreachable(format!("{error:#}"));
        let engine = self.engine().map_err(unreachable)?;
        let cannot = |what: &str| AdminCallError::Rejected(format!("{} cannot {what}", engine.info().device));
        match call {
            AdminCall::FlushCache => {
                engine.flush_cache().await.map_err(unreachable)?.map_err(AdminCallError::Rejected)?
            }
            // It has no adapters of Baton's, and does not know which of its requests belong to other routers.
            AdminCall::ListAdapterRecords | AdminCall::Abort(_) => {}
            AdminCall::SetRole { .. } => return Err(cannot("change its role")),
            AdminCall::SetCordon(_) => return Err(cannot("be cordoned; take it out of discovery instead")),
            AdminCall::SetAdapter(_) => return Err(cannot("be given adapters by this router")),
            AdminCall::Training(_) => return Err(cannot("be paused or given new weights by this router")),
        }
        Ok(AdminReply { load: engine.load(), ..AdminReply::default() })
    }
}
