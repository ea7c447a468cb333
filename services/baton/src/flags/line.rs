//! Screens a command line before clap sees it. Clap stops at the first flag that it does not know, and a line that was
//! written for another server has many.

use std::error::Error;
use std::ffi::{OsStr, OsString};

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command};

use super::config::FlagSetting;
use super::counterparts::{self, Harmless};
use super::names::{has_flag, nearest};

/// How alike a flag must be to one of ours, from 0 to 1, to count as a typing mistake.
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
fn as_flag(word: &OsStr) -> Option<FlagSetting> {
    let text = word.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
    name.starts_with(char::is_alphabetic).then(|| (name.replace('_', "-"), value))
}

fn as_word((name, value): FlagSetting) -> OsString {
    value.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into()
}

/// The value that `words` give to a flag.
pub fn value_of(words: &[OsString], flag: &str) -> Option<OsString> {
    words.iter().enumerate().find_map(|(index, word)| match as_flag(word).filter(|(name, _)| name == flag)? {
        (_, Some(value)) => Some(value.into()),
        (_, None) => words.get(index + 1).cloned(),
    })
}

/// Puts the settings before `words`, but for those flags that `words` give themselves.
pub fn with_settings(words: Vec<OsString>, settings: Vec<FlagSetting>) -> Vec<OsString> {
    let given: Vec<String> = words.iter().filter_map(|word| Some(as_flag(word)?.0)).collect();
    settings.into_iter().filter(|(name, _)| !given.contains(name)).map(as_word).chain(words).collect()
}

/// Sorts the words that follow the name of the subcommand `running`.
pub fn screen(command: &Command, running: &Command, words: Vec<OsString>) -> Screened {
    let is_short = |arg: &Arg, name: &str| arg.get_short().is_some_and(|short| name.chars().eq([short]));
    let ours = |name: &str| running.get_arguments().find(|arg| arg.get_long() == Some(name) || is_short(arg, name));
    let mut has_positional = running.get_positionals().all(|arg| !arg.get_default_values().is_empty());
    let is_server = has_flag(running, "config");
    let (mut screened, mut words) = (Screened::default(), words.into_iter().peekable());
    while let Some(word) = words.next_if(|word| word != "--") {
        match as_flag(&word) {
            Some((name, _)) if name == "h" || name == "help" => {
                return Screened { words: vec![word], ..Screened::default() };
            }
            Some((name, value)) if let Some(arg) = ours(&name) => {
                let name = arg.get_long().map_or(name, str::to_owned);
                let mut next_value = || words.next_if(|next| next != "--" && as_flag(next).is_none());
                let needs_value = value.is_none() && arg.get_action().takes_values();
                screened.words.push(as_word((name.clone(), value)));
                if needs_value {
                    screened.words.extend(next_value());
                }
                // vLLM separates a list by spaces. Until the model has been named, the next word could be that.
                while has_positional
                    && arg.get_value_delimiter().is_some()
                    && let Some(more) = next_value()
                {
                    screened.words.extend([as_word((name.clone(), None)), more]);
                }
            }
            Some((name, value)) => {
                let harmless = if is_server { counterparts::harmless(&name) } else { None };
                let takes_next = |next: &OsString| harmless != Some(Harmless::Switch) && as_flag(next).is_none();
                let value = value.or_else(|| Some(words.next_if(takes_next)?.to_string_lossy().into_owned()));
                if harmless.is_some_and(|harmless| harmless.with(value.as_deref())) {
                    screened.harmless.push(format!("--{name}"));
                } else {
                    screened.unknown.push((format!("--{}", name.escape_debug()), advice(command, running, &name)));
                }
            }
            None => {
                has_positional = true;
                screened.words.push(word);
            }
        }
    }
    screened.words.extend(words);
    screened
}

/// The flags among `words` whose values are refused, each with the reason. No value is shown, since one may be a key.
pub fn bad_values(running: &Command, words: &[OsString]) -> Vec<(String, String)> {
    let refusal = |(index, word): (usize, &OsString)| {
        let (name, value) = as_flag(word)?;
        let own = words[index..].iter().take(if value.is_some() { 1 } else { 2 });
        let error = running.clone().no_binary_name(true).try_get_matches_from(own).err()?;
        let is_about_it = error.get(ContextKind::InvalidArg)?.to_string().starts_with(&format!("--{name} "));
        let reason = match error.kind() {
            ErrorKind::ValueValidation => error.source()?.to_string(),
            ErrorKind::InvalidValue => format!("expected one of: {}", error.get(ContextKind::ValidValue)?),
            _ => return None,
        };
        is_about_it.then(|| (format!("--{name}"), reason))
    };
    words.iter().enumerate().filter_map(refusal).collect()
}

fn advice(command: &Command, running: &Command, typed: &str) -> String {
    if let Some(advice) = counterparts::advice(typed)
        && has_flag(running, "config")
    {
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
            ("--kv-cache-dtype fp8_e4m3", "--kv-type fp8"),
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
    fn a_list_may_have_spaces_once_the_model_is_named() {
        let expected = "m --served-model-name a --served-model-name b --balance";
        assert_eq!(of_serve("m --served-model-name a b --balance").words, words(expected));
        assert_eq!(of_serve("--served-model-name a m").words, words("--served-model-name a m"));
    }

    #[test]
    fn every_bad_value_is_found() {
        let command = crate::command();
        let line = words("m --max-model-len auto --tp 2 --balance --cache-write=never");
        let bad = bad_values(command.find_subcommand("serve").unwrap(), &line);
        assert_eq!(bad.iter().map(|(flag, _)| flag).collect::<Vec<_>>(), ["--max-model-len", "--cache-write"]);
        assert!(bad[0].1.contains("such as 4096") && bad[1].1.contains("through"), "{bad:?}");
    }

    #[test]
    fn the_line_wins_over_a_file() {
        let settings = [("tp", Some("2")), ("kv-tokens", Some("64")), ("balance", None)];
        let settings = settings.map(|(name, value)| (name.into(), value.map(String::from))).to_vec();
        assert_eq!(with_settings(words("m --kv_tokens 32"), settings), words("--tp=2 --balance m --kv_tokens 32"));
    }
}
