//! Makes tool calls of the value that a region holds.

use serde_json::{Map, Value};

use super::content::ContentKind;
use super::template::ResponseField;
use crate::output::calls::types::{ToolTypes, ValueKinds};

/// Each call's name and the JSON of its arguments, or `None` if the text is not what the template describes. `groups`
/// has the named groups of the region's anchors.
pub(super) fn calls(
    field: &ResponseField,
    text: &str,
    groups: &Map<String, Value>,
    types: &ToolTypes,
) -> Option<Vec<(String, String)>> {
    let fill_with = |shape, more: Map<String, Value>| fill(shape, &groups.clone().into_iter().chain(more).collect());
    let value = match (&field.transform, field.parser.parse(text)?) {
        (None, value) => value,
        (Some(shape), Value::Array(items)) if field.transforms_each => {
            items.iter().map(|item| fill_with(shape, item.as_object()?.clone())).collect::<Option<_>>()?
        }
        (Some(_), _) if field.transforms_each => return None,
        (Some(shape), value) => fill_with(shape, Map::from_iter([("content".into(), value)]))?,
    };
    let listed = if let Value::Array(items) = value { items } else { vec![value] };
    let call = |mut call: Value| {
        let function = call.get_mut("function")?;
        let name = function["name"].as_str().filter(|name| !name.is_empty())?.to_owned();
        let arguments = match function["arguments"].take() {
            Value::Null => "{}".into(),
            Value::String(text) => text,
            Value::Object(mut members) => {
                let parameters = types.of_tool(&name);
                for (key, member) in &mut members {
                    retype(member, parameters.member(key).kinds(), &field.parser.kind);
                }
                Value::Object(members).to_string()
            }
            other => other.to_string(),
        };
        Some((name, arguments))
    };
    listed.into_iter().map(call).collect()
}

/// Copies `shape`, with each string such as `{name}` or `{content.key}` replaced by that part of `scope`.
fn fill(shape: &Value, scope: &Value) -> Option<Value> {
    match shape {
        Value::Object(members) => members.iter().map(|(key, part)| Some((key.clone(), fill(part, scope)?))).collect(),
        Value::Array(items) => items.iter().map(|item| fill(item, scope)).collect(),
        _ => {
            let path = shape.as_str().and_then(|text| text.strip_prefix('{')?.strip_suffix('}'));
            match path.filter(|path| !path.is_empty() && path.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)))
            {
                Some(path) => path.split('.').try_fold(scope, |value, key| value.get(key)).cloned(),
                None => Some(shape.clone()),
            }
        }
    }
}

/// Gives a string the type that its parameter declares, unless the model's own text had a way to say the type.
fn retype(value: &mut Value, kinds: ValueKinds, parser: &ContentKind) {
    match (parser, value) {
        (ContentKind::Tags { by_group: Some(_), .. }, _) => {}
        (ContentKind::Json { .. } | ContentKind::PythonCalls, _) if kinds.may_be_string() => {}
        // Such a list has the values of a repeated key.
        (_, Value::Array(items)) if !kinds.declare(ValueKinds::LIST) => {
            items.iter_mut().for_each(|item| cast(item, kinds))
        }
        (_, value) => cast(value, kinds),
    }
}

fn cast(value: &mut Value, kinds: ValueKinds) {
    let Some(text) = value.as_str().map(str::trim) else { return };
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    let whole = number.filter(|number| number.fract() == 0.0 && number.abs() < i64::MAX as f64);
    let integer = text.parse::<i64>().ok().or(whole.map(|number| number as i64));
    let flag = ["false", "true", "0", "1"].iter().position(|word| text.eq_ignore_ascii_case(word));
    let container = |is_wanted: fn(&Value) -> bool| serde_json::from_str(text).ok().filter(is_wanted);
    let readings = [
        (ValueKinds::INTEGER, integer.map(Value::from)),
        (ValueKinds::NUMBER, integer.filter(|_| !text.contains('.')).map(Value::from).or(number.map(Value::from))),
        (ValueKinds::BOOLEAN, flag.map(|index| (index % 2 == 1).into())),
        (ValueKinds::NULL, matches!(text, "null" | "None").then_some(Value::Null)),
        (ValueKinds::LIST, container(Value::is_array)),
        (ValueKinds::OBJECT, container(Value::is_object)),
    ];
    if let Some(reading) = readings.into_iter().find_map(|(kind, reading)| reading.filter(|_| kinds.declare(kind))) {
        *value = reading;
    }
}
