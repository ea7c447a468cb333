//! Sets up MiniJinja to behave like the Jinja environment of transformers.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, State};
use serde_json::{Map, Value as Json};

use super::tojson::{failure, float, tojson};
use crate::{Error, Result};

const NAME: &str = "template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// One unit pays for an instruction or for 64 bytes of data, so this bounds both time and memory.
const FUEL: u64 = 2_000_000;
/// This is low enough for the stack of any thread.
const MAX_RECURSION: usize = 200;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str, globals: &Map<String, Json>) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template(format!("it is larger than {MAX_SOURCE_BYTES} bytes")));
        }
        let mut env = Environment::new();
        env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(describe)?);
        env.set_auto_escape_callback(|_| AutoEscape::None);
        env.set_fuel(Some(FUEL));
        env.set_recursion_limit(MAX_RECURSION);
        env.set_debug(false);
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        env.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &spell_float(value)));
        env.add_filter("string", |state: &State, value: &Value| minijinja::filters::string(state, &spell_float(value)));
        env.add_filter("tojson", tojson);
        env.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        // The time is in UTC, so that every router renders the same prompt.
        env.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC))
                .map_err(failure)
        });
        env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        env.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
        });
        env.add_global("tools", ());
        env.add_global("documents", ());
        for (name, value) in globals {
            env.add_global(name.clone(), convert(value));
        }
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        env.add_template_owned(NAME, source).map_err(describe)?;
        Ok(Self(env))
    }

    /// Of two variables with one name, the later counts.
    pub fn render<'a>(&self, variables: impl IntoIterator<Item = (&'a str, &'a Json)>) -> Result<String> {
        let context = Value::from_pairs(variables.into_iter().map(|(name, value)| (name, convert(value))));
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(describe)
    }
}

fn describe(error: minijinja::Error) -> Error {
    let reason = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it runs too long or writes too much".into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    Error::Template(error.line().map_or_else(|| reason.clone(), |line| format!("{reason} (line {line})")))
}

/// Spells a float as Python does. MiniJinja would write `1e-07` in full.
fn spell_float(value: &Value) -> Value {
    match (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone())) {
        Some(Ok(number)) => float(number).into(),
        _ => value.clone(),
    }
}

fn convert(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(n) => n.as_i128().map_or_else(|| Value::from(n.as_f64()), Value::from),
        Json::String(text) => Value::from(text),
        Json::Array(items) => Value::from(items.iter().map(convert).collect::<Vec<_>>()),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| (key, convert(value)))),
    }
}

/// `{% generation %}` marks the assistant's text for training. To a renderer it is only a scope.
fn without_generation_tags(source: &str) -> String {
    let rename = |tag: &str| {
        let name = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
            _ => tag.to_owned(),
        }
    };
    source.split("{%").map(rename).collect::<Vec<_>>().join("{%")
}
