//! `BATON_*` variables that set nothing. They are not refused, since one environment may serve several releases.

use std::fmt;

use clap::Command;

use super::counterparts;
use super::names::{PREFIX, nearest, variable_name};

/// How alike two names must be, from 0 to 1, for one to be offered in place of the other.
const LIKENESS: f64 = 0.6;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Strays {
    /// No command reads these.
    pub unknown: Vec<Unknown>,
    /// Only other commands read these.
    pub elsewhere: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Unknown {
    name: String,
    meant: Option<String>,
}

impl fmt::Display for Unknown {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is not a setting, and is ignored", self.name.escape_debug())?;
        match &self.meant {
            Some(meant) => write!(formatter, "; did you mean {meant}?"),
            None => Ok(()),
        }
    }
}

impl Strays {
    /// Finds the variables of `environment` that the subcommand `running` does not read.
    pub fn find(command: &Command, running: &str, environment: impl Iterator<Item = (String, String)>) -> Self {
        let own: Vec<&str> = command.find_subcommand(running).into_iter().flat_map(variables).collect();
        // The running command's variables are listed again at the end, so that they win a tie for the nearest name.
        let all: Vec<&str> = command.get_subcommands().flat_map(variables).chain(own.iter().copied()).collect();
        let mut strays = Self::default();
        for (name, value) in environment {
            let Some(setting) = name.strip_prefix(PREFIX) else { continue };
            let is_for_developers = setting.starts_with("TEST_") || name == baton_cuda::SOURCES_VARIABLE;
            if own.contains(&name.as_str()) || is_for_developers || is_service_link(&name, &value) {
                continue;
            }
            if all.contains(&name.as_str()) {
                strays.elsewhere.push(name);
            } else {
                strays.unknown.push(Unknown { meant: meant(setting, &all), name });
            }
        }
        strays
    }
}

fn variables(command: &Command) -> impl Iterator<Item = &str> {
    command.get_arguments().filter_map(|arg| arg.get_env()?.to_str())
}

fn meant(setting: &str, known: &[&str]) -> Option<String> {
    if let Some(flag) = counterparts::flag(&setting.replace('_', "-").to_lowercase()) {
        return Some(variable_name(flag));
    }
    let settings = known.iter().map(|name| &name[PREFIX.len()..]);
    nearest(&setting.to_uppercase(), settings, LIKENESS).map(|setting| format!("{PREFIX}{setting}"))
}

/// Whether Kubernetes set it, for a Service named `baton` or `baton-…`. Such a `BATON_PORT` is `tcp://10.0.0.1:8000`.
pub fn is_service_link(name: &str, value: &str) -> bool {
    let is_address = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.ends_with("_PORT") && is_address
        || name.split("_PORT_").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_a_router(environment: &str) -> Strays {
        let pairs = environment.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        Strays::find(&crate::command(), "router", pairs.map(|(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn an_unknown_variable_is_named_with_what_was_likely_meant() {
        for (name, meant) in [
            ("BATON_APIKEY", Some("BATON_API_KEY")),
            ("BATON_POLICEY", Some("BATON_POLICY")),
            ("BATON_prot", Some("BATON_PORT")),
            ("BATON_QUEUE_TIMEOUT", Some("BATON_QUEUE_TIMEOUT_MS")),
            ("BATON_TENSOR_PARALLEL_SIZE", Some("BATON_TP")),
            ("BATON_COLOUR_OF_THE_SKY", None),
            ("BATON_", None),
        ] {
            let unknown = Unknown { name: name.into(), meant: meant.map(String::from) };
            assert_eq!(of_a_router(&format!("{name}=1")).unknown, [unknown]);
        }
    }

    #[test]
    fn those_of_other_commands_and_of_kubernetes_are_not_unknown() {
        let strays = of_a_router(
            "PATH=/bin BATON_POLICY=round-robin BATON_KV_TOKENS=64 BATON_TEST_MODEL=/model
             BATON_SERVICE_HOST=127.0.0.1 BATON_SERVICE_PORT=8000 BATON_SERVICE_PORT_HTTP=8000
             BATON_PORT=tcp://127.0.0.1:8000 BATON_PORT_8000_TCP=tcp://127.0.0.1:8000 BATON_PORT_8000_TCP_PROTO=tcp
             BATON_ETCD_SERVICE_HOST=127.0.0.1 BATON_ETCD_PORT=tcp://127.0.0.1:2379 BATON_ETCD_PORT_2379_TCP_PORT=2379",
        );
        assert_eq!(strays, Strays { unknown: Vec::new(), elsewhere: vec!["BATON_KV_TOKENS".into()] });
    }
}
