//! The flags that let a gateway split requests between this router and another.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::ensure;

use crate::front_args::seconds;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Behind a gateway")]
pub struct HandoffArgs {
    /// Hand KV to or from another Baton with the same cluster secret, as kv_transfer_params and bootstrap_* ask
    #[arg(long)]
    pub accept_handoffs: bool,
    /// The port at which the other Baton claims a handoff, which SGLang's gateways must be told (0 picks a free one)
    #[arg(long, default_value_t = 0, value_name = "PORT")]
    pub bootstrap_port: u16,
    /// The name or address at which the other Baton reaches this host [default: --host]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// Seconds that one leg of a handoff waits for the other
    #[arg(long = "handoff-timeout-seconds", default_value = "30", value_name = "SECONDS", value_parser = seconds)]
    pub handoff_timeout: Duration,
}

impl HandoffArgs {
    pub fn check(&self, host: IpAddr, has_secret: bool) -> anyhow::Result<()> {
        if !self.accept_handoffs {
            ensure!(self.bootstrap_port == 0, "--bootstrap-port needs --accept-handoffs");
            return Ok(());
        }
        ensure!(has_secret, "--accept-handoffs needs --cluster-secret, the same on both servers");
        ensure!(
            self.advertise.is_some() || !host.is_unspecified(),
            "with --accept-handoffs and --host {host}, --advertise must say how the other server reaches this one"
        );
        Ok(())
    }
}
