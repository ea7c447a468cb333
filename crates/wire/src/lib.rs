//! What routers and workers share: generated gRPC code, secured connections, discovery and telemetry.

mod convert;
mod discovery;
mod etcd;
mod folder;
mod known_models;
mod link;
mod lobby;
mod pairing;
mod probes;
mod records;
mod telemetry;
mod tls;
mod watched;

use std::error::Error;

pub use convert::room_id;
pub use discovery::{Etcd, Listing, Registration, WorkerRecord};
pub use etcd::EtcdArgs;
pub use known_models::MODEL_MEMORY;
pub use link::{Link, MAX_MESSAGE_BYTES, Security, SecurityArgs, add_reflection};
pub use lobby::{Lobby, next_connection};
pub use pairing::{PROTOCOL, check_pairing, check_protocol};
pub use probes::{Probes, metrics_reply, serve_probes};
pub use records::{ModelRecord, ModelRecords, RecordError, RecordsView, Revised};
pub use telemetry::{LogFormat, Telemetry, TelemetryArgs, continue_trace, record_phase, traceparent, tracing_enabled};
pub use tls::front_tls;
pub use watched::Watched;

/// The protocol between routers and workers, and among workers.
pub mod internal {
    tonic::include_proto!("baton.internal");

    impl Role {
        /// The role as flags and JSON spell it.
        pub fn name(self) -> &'static str {
            match self {
                Self::Prefill => "prefill",
                Self::Decode => "decode",
                Self::Both | Self::Unspecified => "both",
                Self::Encoder => "encoder",
            }
        }
    }

    impl std::str::FromStr for Role {
        type Err = String;

        fn from_str(name: &str) -> Result<Self, String> {
            [Self::Prefill, Self::Decode, Self::Both]
                .into_iter()
                .find(|role| role.name() == name)
                .ok_or_else(|| "a role is prefill, decode or both".to_owned())
        }
    }
}

/// The public gRPC interface.
pub mod v1 {
    tonic::include_proto!("baton.v1");
}

/// Every service's description, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// A setting that cannot work. The text names the flag and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(String);

impl SetupError {
    fn new(setting: &str, cause: &(dyn Error + 'static)) -> Self {
        Self(format!("{setting}: {}", root_cause(cause)))
    }
}

/// The innermost error's text. gRPC errors wrap it in layers that only say "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<tonic::Status>()) {
        (Some(source), _) => root_cause(source),
        (None, Some(status)) => status.message().to_owned(),
        (None, None) => error.to_string(),
    }
}
