//! The `tojson` of transformers, which is Python's `json.dumps` to the byte.

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind, State};

const MAX_DEPTH: usize = 160;
const MAX_INDENT: usize = 64;

pub(super) fn tojson(state: &State, value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options
        .get::<Option<Value>>("indent")?
        .filter(|indent| !indent.is_none())
        .map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(MAX_INDENT))));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(failure("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut writer = JsonWriter { state, indent, comma, colon, ascii, sort_keys, out: String::new(), paid: 0 };
    writer.value(value, 0)?;
    Ok(writer.out)
}

struct JsonWriter<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort_keys: bool,
    out: String,
    /// The fuel charged so far. It is charged while writing, since a small value that shares its parts can have an
    /// enormous text.
    paid: usize,
}

impl JsonWriter<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.charge()?;
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(failure("tojson: the value is nested too deeply")),
            ValueKind::None => self.out += "null",
            ValueKind::Bool => self.out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.out += &value.to_string(),
            ValueKind::Number => self.out += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            kind => return Err(failure(format!("tojson: cannot write a value that is {kind}"))),
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sort_keys {
            let mut keys: Vec<_> = items.collect();
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.out.push(if is_map { '{' } else { '[' });
        let mut empty = true;
        for mut item in items {
            if !std::mem::take(&mut empty) {
                self.out += &self.comma;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string());
                self.out += &self.colon;
                item = value.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if self.indent.is_none() {
            return Ok(());
        }
        self.out.push('\n');
        for _ in 0..depth {
            self.out.extend(self.indent.as_deref());
            self.charge()?;
        }
        Ok(())
    }

    fn string(&mut self, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ascii && c > '~' {
                self.out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(c);
            }
        }
    }

    fn charge(&mut self) -> Result<(), Error> {
        let due = self.out.len() / 16;
        self.state.consume_fuel((due - std::mem::replace(&mut self.paid, due)) as u64)
    }
}

/// Python and Rust both print the shortest digits that read back, and switch to an exponent at the same sizes.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

pub(super) fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
