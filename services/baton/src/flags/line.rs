//! A command line before clap sees it. Clap stops at the first flag that it does not know, and one that was written for
//! another server has many.

use std::ffi::{OsStr, OsString};

use clap::Command;

use super::config::Setting;
use super::counterparts::{self, Harmless};
use super::{has_flag, nearest};

/// How alike a flag must be to one of ours, from 0 to 1, to count as a slip of the hand.
const LIKENESS: f64 = 0.75;

#[derive(Debug, Default)]
pub struct Screened {
    /// What is left for clap.
    pub words: Vec<OsString>,
    /// Flags of other servers that change nothing here.
    pub harmless: Vec<String>,
    /// Every other flag that `running` lacks, with what to do about it.
    pub unknown: Vec<(String, String)>,
}

/// Reads `--name`, `--name=value`, and vLLM's `--under_scores` and `-tp`. A negative number is no flag.
fn as_flag(word: &OsStr) -> Option<Setting> {
    let text = word.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
    name.starts_with(char::is_alphabetic).then(|| (name.replace('_', "-"), value))
}

fn as_word((name, value): Setting) -> OsString {
    value.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into()
}

/// The value that `words` give to a flag.
pub fn value_of(words: &[OsString], flag: &str) -> Option<OsString> {
    words.iter().enumerate().find_map(|(index, word)| match as_flag(word).filter(|(name, _)| name == flag)? {
        (_, Some(value)) => Some(value.into()),
        (_, None) => words.get(index + 1).cloned(),
    })
}

/// Puts before `words` the settings that they do not make themselves.
pub fn with_settings(words: Vec<OsString>, settings: Vec<Setting>) -> Vec<OsString> {
    let given: Vec<String> = words.iter().filter_map(|word| Some(as_flag(word)?.0)).collect();
    settings.into_iter().filter(|(name, _)| !given.contains(name)).map(as_word).chain(words).collect()
}

/// Sorts the words that follow the name of the subcommand `running`.
pub fn screen(command: &Command, running: &Command, words: Vec<OsString>) -> Screened {
    let is_ours = |name: &str| running.get_arguments().any(|arg| arg.get_long() == Some(name));
    let is_server = has_flag(running, "config");
    let (mut screened, mut words) = (Screened::default(), words.into_iter().peekable());
    while let Some(word) = words.next_if(|word| word != "--") {
        match as_flag(&word) {
            Some((name, _)) if name == "h" || name == "help" => {
                return Screened { words: vec![word], ..Screened::default() };
            }
            Some((name, value)) if is_ours(&name) => screened.words.push(as_word((name, value))),
            Some((name, value)) => {
                let harmless = counterparts::harmless(&name).filter(|_| is_server);
                let takes_next = |next: &OsString| harmless != Some(Harmless::Switch) && as_flag(next).is_none();
                let value = value.or_else(|| Some(words.next_if(takes_next)?.to_string_lossy().into_owned()));
                if harmless.is_some_and(|harmless| harmless.with(value.as_deref())) {
                    screened.harmless.push(format!("--{name}"));
                } else {
                    screened.unknown.push((format!("--{}", name.escape_debug()), advice(command, running, &name)));
                }
            }
            None => screened.words.push(word),
        }
    }
    screened.words.extend(words);
    screened
}

fn advice(command: &Command, running: &Command, typed: &str) -> String {
    if let Some(advice) = counterparts::advice(typed).filter(|_| has_flag(running, "config")) {
        return advice.into();
    }
    let flag = counterparts::flag(typed).unwrap_or(typed);
    if has_flag(running, flag) {
        return format!("Baton's flag for that is '--{flag}'");
    }
    let owners = command.get_subcommands().filter(|other| has_flag(other, flag));
    let owners: Vec<String> = owners.map(|owner| format!("`baton {}`", owner.get_name())).collect();
    if !owners.is_empty() {
        return format!("'--{flag}' is a flag of {}", owners.join(", "));
    }
    let ours = running.get_arguments().filter(|arg| !arg.is_hide_set()).filter_map(|arg| arg.get_long());
    nearest(typed, ours, LIKENESS)
        .map_or("Baton has no such setting".into(), |ours| format!("did you mean '--{ours}'?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split_whitespace().map(OsString::from).collect()
    }

    fn of_serve(line: &str) -> Screened {
        let command = crate::command();
        screen(&command, command.find_subcommand("serve").unwrap(), words(line))
    }

    #[test]
    fn harmless_flags_leave_with_their_values_and_nothing_else() {
        let line = "--dtype auto --enforce-eager m --swap-space=4 --max_model_len 32k -tp 2 --api-key=a_b -- --x";
        let screened = of_serve(line);
        assert_eq!(screened.words, words("m --max-model-len 32k --tp 2 --api-key=a_b -- --x"));
        assert_eq!(screened.harmless, ["--dtype", "--enforce-eager", "--swap-space"]);
        assert_eq!(screened.unknown, []);
    }

    #[test]
    fn each_other_flag_gets_its_own_advice() {
        let cases = [
            ("--dtype float32", "weights keep"),
            ("--tensor-parallel-size 2", "'--tp'"),
            ("--gpu-memory-utilization 0.9", "--kv-memory 40GiB"),
            ("--data-parallel-size 2", "more workers"),
            ("--hf-overrides {}", "config.json"),
            ("--disaggregation-mode decode", "'--role' is a flag of `baton worker`"),
            ("--max-runing -1", "did you mean '--max-running'?"),
            ("--enable-levitation", "no such setting"),
        ];
        let unknown = of_serve(&cases.map(|(flag, _)| flag).join(" ")).unknown;
        assert_eq!(unknown.len(), cases.len(), "{unknown:?}");
        for ((typed, expected), (flag, advice)) in cases.iter().zip(&unknown) {
            assert!(typed.starts_with(flag) && advice.contains(expected), "{flag}: {advice}");
        }
    }

    #[test]
    fn the_line_wins_over_a_file() {
        let settings = [("tp", Some("2")), ("kv-tokens", Some("64")), ("balance", None)];
        let settings = settings.map(|(name, value)| (name.into(), value.map(String::from))).to_vec();
        assert_eq!(with_settings(words("m --kv_tokens 32"), settings), words("--tp=2 --balance m --kv_tokens 32"));
    }
}
