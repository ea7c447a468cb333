//! Baton as its users run it: separate processes, a real etcd and real sockets.

mod adapters;
mod byte_fallback;
mod command_line;
mod cuda;
mod discovery;
mod doctor;
mod download;
mod drain;
mod families;
mod grammar;
mod groups;
mod handoff;
mod health;
mod identity;
mod overload;
mod pairing;
mod recovery;
mod reference;
mod roles;
mod routing;
mod security;
mod serve;
mod speculation;
mod telemetry;
mod tiers;
mod workload;
