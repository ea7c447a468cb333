//! The store against a real folder and a real Redis (`redis-server` must be installed).

mod client;
mod contract;
mod folder;
mod host;
mod places;
mod server;
mod ungrouped;
