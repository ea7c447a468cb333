//! Every flag is also a `BATON_*` variable, and that is how `serve` hands flags to its children.

mod config;
mod counterparts;
mod line;
mod names;
#[cfg(test)]
mod reference;
mod strays;

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Error, value_parser};

use self::config::FlagSetting;
use self::names::{has_flag, variable_name};
pub use self::strays::Strays;

/// Gives each argument of each subcommand its variable. Hidden ones pass between Baton's own processes, and get none.
pub fn with_variables(command: Command) -> Command {
    command.mut_subcommands(with_variables).mut_args(|mut arg| {
        if matches!(arg.get_action(), ArgAction::SetTrue) {
            arg = arg.value_parser(BoolishValueParser::new());
        }
        let name = variable_name(arg.get_long().unwrap_or(arg.get_id().as_str()));
        if arg.is_hide_set() || env::var(&name).is_ok_and(|value| strays::is_service_link(&name, &value)) {
            return arg.env(None);
        }
        // Help would print the variable's value, which may be a key.
        arg.env(name).hide_env_values(true)
    })
}

/// Gives the servers `--config`.
pub fn with_config(command: Command) -> Command {
    let config = Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf));
    let config = config.help("A YAML file of further flags, such as `kv-tokens: 4096`").help_heading(None::<&str>);
    command.mut_subcommands(|subcommand| match subcommand.get_name() {
        "serve" | "router" | "worker" => subcommand.arg(config.clone()),
        _ => subcommand,
    })
}

/// Parses this process's command line, environment and `--config`, or exits with the mistakes. Also returns the flags
/// of other servers that were passed over.
pub fn parse(command: Command) -> (ArgMatches, Vec<String>) {
    parse_words(command, env::args_os().collect())
}

/// Parses `words` as the flags of the subcommand `name`, which another command runs in its own process. `defaults`
/// apply where the words do not give those flags.
pub fn parse_for(command: Command, name: &str, words: Vec<OsString>, defaults: Vec<FlagSetting>) -> ArgMatches {
    let words = [vec![command.get_name().into(), name.into()], line::with_settings(words, defaults)].concat();
    let (mut matches, harmless) = parse_words(command, words);
    report_harmless(&harmless);
    matches.remove_subcommand().expect("it was named").1
}

pub fn report_harmless(harmless: &[String]) {
    if !harmless.is_empty() {
        tracing::info!("these flags change nothing in Baton: {}", harmless.join(", "));
    }
}

fn parse_words(mut command: Command, mut words: Vec<OsString>) -> (ArgMatches, Vec<String>) {
    let Some(mut running) = words.get(1).and_then(|name| command.find_subcommand(name)).cloned() else {
        return (command.get_matches_from(words), Vec::new());
    };
    let mut given = words.split_off(2);
    let file = line::value_of(&given, "config").or_else(|| env::var_os(variable_name("config")));
    if let Some(file) = file
        && has_flag(&running, "config")
    {
        let settings =
            config::apply(Path::new(&file), &mut running).unwrap_or_else(|error| refuse(format!("{error:#}")));
        given = line::with_settings(given, settings);
        command = command.mut_subcommand(running.get_name(), |_| running.clone());
    }

    let screened = line::screen(&command, &running, given);
    let parsed = command.try_get_matches_from_mut(words.iter().chain(&screened.words));
    if !screened.unknown.is_empty() || parsed.is_err() {
        let has_unknown = !screened.unknown.is_empty();
        let mistakes = [screened.unknown, line::bad_values(&running, &screened.words)].concat();
        if has_unknown || mistakes.len() > 1 {
            let width = mistakes.iter().map(|(flag, _)| flag.len()).max().unwrap_or(0);
            let lines: String = mistakes.iter().map(|(flag, advice)| format!("\n  {flag:width$}  {advice}")).collect();
            refuse(format!("`baton {}` cannot take these flags:{lines}", running.get_name()));
        }
    }
    let matches = parsed.unwrap_or_else(|mut error| {
        command.find_subcommand(running.get_name()).and_then(|built| blame_variable(&mut error, built));
        error.exit()
    });
    (matches, screened.harmless)
}

fn refuse(message: String) -> ! {
    Error::raw(ErrorKind::UnknownArgument, message + "\n").exit()
}

/// Names the variable that a bad value came from, in place of the value, which may hold a password.
fn blame_variable(error: &mut Error, running: &Command) -> Option<()> {
    let (shown, value) = (error.get(ContextKind::InvalidArg)?.to_string(), error.get(ContextKind::InvalidValue)?);
    let name = running.get_arguments().find(|arg| arg.to_string() == shown)?.get_env()?.to_str()?;
    if env::var(name).ok()? == value.to_string() {
        error.insert(ContextKind::InvalidValue, ContextValue::String(format!("${name}")));
    }
    Some(())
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
    fn every_flag_has_help_and_its_unit_and_fits_a_variable() {
        let command = crate::command();
        command.clone().debug_assert();
        for subcommand in command.get_subcommands() {
            for arg in subcommand.get_arguments().filter(|arg| !arg.is_hide_set()) {
                let name = format!("{} {}", subcommand.get_name(), arg.get_id());
                assert!(arg.get_help().is_some(), "{name} has no help");
                let repeats = matches!(arg.get_action(), ArgAction::Append);
                assert!(!repeats || arg.get_value_delimiter().is_some(), "{name} repeats and has no delimiter");
                let unit = match arg.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
                    Some("MS") => "-ms",
                    Some("SECONDS") => "-seconds",
                    _ => "",
                };
                assert!(arg.get_long().is_none_or(|flag| flag.ends_with(unit)), "{name} lacks its unit");
            }
        }
    }
}
