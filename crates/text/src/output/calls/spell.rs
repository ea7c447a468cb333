//! Writes values and calls as a model would.

use serde_json::Value;

use super::json::quoted;
use super::syntax::{ArgumentSyntax, CallSyntax, GEMMA_QUOTE, MINIMAX_MARK};

/// Spells a value, or with tags a whole argument's value.
pub(crate) fn value(syntax: ArgumentSyntax, given: &Value) -> String {
    use ArgumentSyntax::{Gemma, Json, Nested, Python, Tagged};
    let part = |part| value(if let Tagged(_) = syntax { Json } else { syntax }, part);
    let element = |name: &str, inside| format!("{MINIMAX_MARK}<{name}>{}{MINIMAX_MARK}</{name}>", part(inside));
    let join = |parts: Vec<String>| parts.join(if let Gemma = syntax { "," } else { ", " });
    match (syntax, given) {
        (Tagged(_) | Nested, Value::String(text)) => text.clone(),
        (Gemma, Value::String(text)) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        (Python, Value::Null) => "None".into(),
        (Python, Value::Bool(flag)) => if *flag { "True" } else { "False" }.into(),
        (Nested, Value::Array(items)) => items.iter().map(|item| element("item", item)).collect(),
        (Nested, Value::Object(members)) => members.iter().map(|(key, member)| element(key, member)).collect(),
        (_, Value::Array(items)) => format!("[{}]", join(items.iter().map(part).collect())),
        (_, Value::Object(members)) => {
            let key = |key: &str| if let Gemma = syntax { format!("{key}:") } else { quoted(key) + ": " };
            format!("{{{}}}", join(members.iter().map(|(name, member)| key(name) + &part(member)).collect()))
        }
        _ => given.to_string(),
    }
}

/// Spells calls, given as names and arguments, if the format is one of JSON objects or of Python.
pub(crate) fn calls<'a>(syntax: &CallSyntax, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> Option<String> {
    let call = |(name, arguments): (&str, &Value)| match syntax.arguments {
        ArgumentSyntax::Envelope(key) => {
            Some(format!("{{\"name\": {}, \"{key}\": {}}}", quoted(name), value(syntax.arguments, arguments)))
        }
        ArgumentSyntax::Python => {
            let members = arguments.as_object().into_iter().flatten();
            let members: Vec<_> = members.map(|(key, it)| format!("{key}={}", value(syntax.arguments, it))).collect();
            Some(format!("{name}({})", members.join(", ")))
        }
        _ => None,
    };
    let run = [syntax.first, &calls.map(call).collect::<Option<Vec<_>>>()?.join(syntax.next), syntax.last].concat();
    Some(if syntax.unmarked.is_some() { run } else { [*syntax.openers.first()?, &run, syntax.closer].concat() })
}
