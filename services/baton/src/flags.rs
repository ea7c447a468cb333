//! Every flag is also a `BATON_*` variable, and that is how `serve` hands flags to its children.

use std::ffi::{OsStr, OsString};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

/// Gives each argument of each subcommand its variable, unless it names one itself.
pub fn with_variables(command: Command) -> Command {
    command.mut_subcommands(with_variables).mut_args(|arg| {
        // Help would print the variable's value, which may be a key.
        let arg = arg.hide_env_values(true);
        if arg.get_env().is_some() {
            return arg;
        }
        let name = arg.get_long().unwrap_or(arg.get_id().as_str()).replace('-', "_").to_uppercase();
        arg.env(format!("BATON_{name}"))
    })
}

/// What the user set among `args`, as the variables that set the same in another process.
pub fn as_variables<'a>(args: impl Iterator<Item = &'a Arg>, given: &ArgMatches) -> Vec<(OsString, OsString)> {
    args.filter_map(|arg| {
        let id = arg.get_id().as_str();
        if given.value_source(id)? == ValueSource::DefaultValue {
            return None;
        }
        let values: Vec<&OsStr> = given.get_raw(id)?.collect();
        let delimiter = arg.get_value_delimiter().map(String::from).unwrap_or_default();
        Some((arg.get_env()?.to_owned(), values.join(OsStr::new(&delimiter))))
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use clap::ArgAction;

    use super::*;

    #[test]
    fn given_flags_become_variables_and_defaults_do_not() {
        let command = with_variables(Command::new("example").args([
            Arg::new("pool").long("example-pool"),
            Arg::new("devices").long("example-devices").action(ArgAction::Append).value_delimiter(','),
            Arg::new("switch").long("example-switch").action(ArgAction::SetTrue),
            Arg::new("other").long("example-other").default_value("1"),
        ]));
        let line = "example --example-pool 64 --example-devices a,b --example-devices c --example-switch";
        let given = command.clone().get_matches_from(line.split(' '));
        let expected =
            [("BATON_EXAMPLE_POOL", "64"), ("BATON_EXAMPLE_DEVICES", "a,b,c"), ("BATON_EXAMPLE_SWITCH", "true")];
        assert_eq!(as_variables(command.get_arguments(), &given), expected.map(|(k, v)| (k.into(), v.into())));
    }

    /// A variable holds one string, so a flag that repeats needs a delimiter to be settable through it.
    #[test]
    fn every_flag_is_documented_and_fits_a_variable() {
        let command = crate::command();
        command.clone().debug_assert();
        for subcommand in command.get_subcommands() {
            for arg in subcommand.get_arguments() {
                let name = format!("{} {}", subcommand.get_name(), arg.get_id());
                assert!(arg.get_env().is_some_and(|env| env.to_string_lossy().starts_with("BATON_")), "{name}");
                assert!(arg.get_help().is_some(), "{name} has no help");
                let repeats = matches!(arg.get_action(), ArgAction::Append);
                assert!(!repeats || arg.get_value_delimiter().is_some(), "{name} repeats and has no delimiter");
            }
        }
    }
}
