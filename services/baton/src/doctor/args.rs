//! The doctor's flags for test transfers, and for a model.

use std::net::IpAddr;

use baton_engine::ServingPlan;
use baton_transport::{PortRange, TransportKind};
use baton_worker::{EngineArgs, ShapeFlags};
use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use serde_json::{Map, Value};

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

/// These of a worker's flags decide whether its model loads, and what memory it needs.
const MODEL_FLAGS: [&str; 10] = [
    "revision",
    "max_model_len",
    "override_generation_config",
    "quantize",
    "kv_type",
    "tp",
    "pp",
    "expert_parallel",
    "dp_attention",
    "spare_experts",
];

pub struct ModelArgs {
    pub model: Option<String>,
    pub revision: Option<String>,
    pub overrides: Option<Map<String, Value>>,
    pub plan: ServingPlan,
}

impl Args for ModelArgs {
    fn augment_args(command: Command) -> Command {
        let worker = EngineArgs::augment_args(Command::new("worker"));
        let flags = worker.get_arguments().filter(|flag| MODEL_FLAGS.contains(&flag.get_id().as_str()));
        let help = "A hub name or a folder, to check without its weights";
        command
            .arg(Arg::new("model").value_name("MODEL").help(help).help_heading(None))
            .args(flags.map(|flag| flag.clone().help_heading("Model")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ModelArgs {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        let size = |flag: &str| given.get_one::<usize>(flag).copied();
        let flags = ShapeFlags {
            tp: size("tp").unwrap_or(1),
            pp: size("pp").unwrap_or(1),
            expert_parallel: given.get_flag("expert_parallel"),
            dp_attention: given.get_flag("dp_attention"),
            spare_experts: size("spare_experts").unwrap_or(0),
        };
        let shape =
            flags.shape().map_err(|error| clap::Error::raw(ErrorKind::ArgumentConflict, format!("{error}\n")))?;
        Ok(Self {
            model: given.get_one("model").cloned(),
            revision: given.get_one("revision").cloned(),
            overrides: given.get_one("override_generation_config").cloned(),
            plan: ServingPlan {
                ranks: shape.ranks,
                stages: shape.stages,
                spread: shape.spread,
                kv_type: *given.get_one("kv_type").expect("it has a default"),
                quantizes: given.contains_id("quantize"),
                max_length: size("max_model_len"),
            },
        })
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(given).map(|args| *self = args)
    }
}
