//! Renders `docs/reference/flags.md` from the command line's definition, and checks that the file is current.

use std::{env, fs};

use clap::{Arg, Command};

use super::names::variable_name;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/flags.md");
const REWRITE_VARIABLE: &str = "BATON_TEST_REWRITE";
const REWRITE_COMMAND: &str = "BATON_TEST_REWRITE=1 cargo test flag_reference";

fn render(baton: &Command) -> String {
    let commands: Vec<&Command> = baton.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    let mut page = format!(
        "# Flags\n\n\
         Every flag is also an environment variable. [Configuration](configuration.md) says which wins, and lists the\n\
         variables that are not flags. `{REWRITE_COMMAND}` writes this page from the code.\n\n\
         | Command | What it does |\n|---|---|\n"
    );
    for command in &commands {
        page += &format!("| [`baton {0}`](#baton-{0}) | {1} |\n", command.get_name(), about(command));
    }
    for command in commands {
        page += &section(command);
    }
    page
}

fn about(command: &Command) -> String {
    command.get_about().expect("every command has help").to_string()
}

/// A table for each heading of the command's help, in the order of the help.
fn section(command: &Command) -> String {
    let args: Vec<&Arg> = command.get_arguments().filter(|arg| !arg.is_hide_set()).collect();
    let mut headings = vec![None];
    for heading in args.iter().map(|arg| arg.get_help_heading()) {
        if !headings.contains(&heading) {
            headings.push(heading);
        }
    }
    let mut text = format!("\n## baton {}\n\n{}.\n", command.get_name(), about(command));
    for heading in headings {
        let rows: String = args.iter().filter(|arg| arg.get_help_heading() == heading).map(|arg| row(arg)).collect();
        if let Some(heading) = heading {
            text += &format!("\n### {heading}\n");
        }
        if !rows.is_empty() {
            text += &format!("\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n{rows}");
        }
    }
    text
}

fn row(arg: &Arg) -> String {
    let id = arg.get_id().as_str();
    let value = arg.get_value_names().map_or(id.to_uppercase(), |names| names[0].to_string());
    let takes_value = arg.get_action().takes_values();
    let flag = match arg.get_long() {
        None => value,
        Some(long) if takes_value => format!("--{long} {value}"),
        Some(long) => format!("--{long}"),
    };
    let flag = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default() + &flag;
    // The argument's own variable is not asked for, since that depends on the environment of this process.
    let variable = variable_name(arg.get_long().unwrap_or(id));

    let mut meaning = arg.get_long_help().or(arg.get_help()).expect("every flag has help").to_string();
    let defaults: Vec<_> = arg.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    let mut default = if defaults.is_empty() { String::new() } else { format!("`{}`", defaults.join(",")) };
    if arg.is_required_set() {
        default = "required".into();
    }
    // A default that depends on the machine or on other flags is described at the end of the help.
    if let Some((help, described)) = meaning.strip_suffix(']').and_then(|text| text.rsplit_once(" [default")) {
        (default, meaning) = (described.trim_start_matches([':', ' ']).to_owned(), help.to_owned());
    }
    let choices: Vec<String> = (arg.get_possible_values().iter())
        .filter(|choice| takes_value && !choice.is_hide_set())
        .map(|choice| match choice.get_help() {
            Some(help) => format!("<br>`{}`: {help}", choice.get_name()),
            None => format!("<br>`{}`", choice.get_name()),
        })
        .collect();
    let cells = [format!("`{flag}`"), format!("`{variable}`"), default, meaning + &choices.concat()];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|").replace('\n', " ")).join(" | "))
}

#[test]
fn flag_reference_is_current() {
    let page = render(&crate::command());
    if env::var_os(REWRITE_VARIABLE).is_some() {
        fs::write(FILE, &page).unwrap();
    }
    let is_current = fs::read_to_string(FILE).is_ok_and(|file| file == page);
    assert!(is_current, "docs/reference/flags.md is stale. Rewrite it with: {REWRITE_COMMAND}");
}
