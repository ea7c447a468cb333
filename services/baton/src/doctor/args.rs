//! The doctor's flags for test transfers.

use std::net::IpAddr;

use baton_transport::{PortRange, TransportKind};
use clap::Args;

#[derive(Args)]
#[command(next_help_heading = "Transfer")]
pub struct TransferArgs {
    /// The address to take test transfers on [default: the one that faces each worker]
    #[arg(long)]
    pub host: Option<IpAddr>,
    /// The address at which workers reach this machine, if it is not that one
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// How pages travel: auto, rdma, ucx or tcp
    #[arg(long, default_value = "auto")]
    pub transport: TransportKind,
    /// The RDMA devices to use, such as mlx5_0:1, separated by commas [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub rdma_devices: Vec<String>,
    /// The ports to take test transfers on, such as 7000-7015; one must be free [default: any]
    #[arg(long, value_name = "RANGE")]
    pub transfer_ports: Option<PortRange>,
}
