//! Looks up the names of flags and of their variables.

use clap::Command;

pub const PREFIX: &str = "BATON_";

pub fn variable_name(flag: &str) -> String {
    format!("{PREFIX}{}", flag.replace('-', "_").to_uppercase())
}

pub fn has_flag(command: &Command, name: &str) -> bool {
    command.get_arguments().any(|arg| arg.get_long() == Some(name) && !arg.is_hide_set())
}

/// The last of the names most like `typed`, if it is at least so alike, from 0 to 1.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>, least: f64) -> Option<&'a str> {
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(typed, name);
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|best| likeness(best) >= least)
}
