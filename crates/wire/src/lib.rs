//! Generated gRPC code, checked conversions and discovery.

/// The protocol between routers and workers, and among workers.
pub mod internal {
    tonic::include_proto!("baton.internal");
}

/// Every service's description, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
