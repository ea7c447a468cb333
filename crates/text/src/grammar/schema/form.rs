//! Puts a shape in llguidance's terms.

use llguidance::derivre::RegexAst;
use serde_json::{Map, Value, json};

use super::keys::{ObjectForm, object_forms};
use super::shape::{Bound, ListShape, NumberShape, SizeRange, TextShape, ValueShape};
use super::solver::Solver;
use super::terms::RuleId;
use crate::Result;

/// llguidance holds a bound's whole part in 64 bits.
const LARGEST_BOUND: f64 = 9e18;
/// From here on, a double does not hold every integer.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;
/// The most lists of distinct items that are written out.
const MAX_LISTS: usize = 512;

/// A set of values that llguidance can follow exactly.
pub enum ValueForm {
    Constant(Value),
    /// The schema of a number or a string.
    Scalar(Value),
    List(ListShape),
    Object(ObjectForm),
}

pub fn forms(solver: &mut Solver, shape: &ValueShape, id: RuleId) -> Result<Vec<ValueForm>> {
    let scalar = match shape {
        ValueShape::Constant(value) => {
            if value.as_number().and_then(|it| it.as_i128()).is_some_and(|it| it != it as f64 as i64 as i128) {
                return Err(solver.rules.refusal(id, format!("the constant {value} has too many digits")));
            }
            return Ok(vec![ValueForm::Constant(value.clone())]);
        }
        ValueShape::Number(number) => number_schema(number).ok_or("the bounds are too large to be enforced"),
        ValueShape::Text(text) => {
            text_schema(solver, text).ok_or("the patterns are too complex to be enforced together")
        }
        ValueShape::List(list) => return list_forms(solver, list),
        ValueShape::Object(object) => {
            return Ok(object_forms(solver, object, id)?.into_iter().map(ValueForm::Object).collect());
        }
    };
    Ok(vec![ValueForm::Scalar(scalar.map_err(|reason| solver.rules.refusal(id, reason))?)])
}

fn text_schema(solver: &mut Solver, text: &TextShape) -> Option<Value> {
    let mut demands: Vec<_> = text.formats.iter().map(|format| ("format", json!(format))).collect();
    let mut languages: Vec<_> = text.patterns.iter().map(|&(id, side)| solver.rules.patterns.side(id, side)).collect();
    while let Some(language) = languages.pop() {
        match language {
            // Apart, they stay small.
            RegexAst::And(parts) => languages.extend(parts),
            _ => demands.push(("pattern", solver.rules.patterns.write(&language)?.into())),
        }
    }
    let mut schema = with_size(json!({"type": "string"}), text.size, "Length");
    demand_all(&mut schema, demands);
    Some(schema)
}

fn list_forms(solver: &mut Solver, list: &ListShape) -> Result<Vec<ValueForm>> {
    let unique = match list.unique {
        Some(unique) if list.size.max > 1 => unique,
        _ => return Ok(vec![ValueForm::List(list.clone())]),
    };
    // A grammar has no memory, so the lists are written out.
    let constant =
        |shape: &ValueShape| if let ValueShape::Constant(value) = shape { Some(value.clone()) } else { None };
    let items: Option<Vec<_>> = match solver.expand(list.rest)? {
        Some(items) if list.first.is_empty() => items.shapes.iter().map(constant).collect(),
        _ => None,
    };
    let lists = items.and_then(|items| {
        distinct_lists(&items, list.size.max, false).or_else(|| distinct_lists(&items, list.size.max, true))
    });
    let reason = "`uniqueItems` can be enforced only for an `enum` of up to 9 items; use a list in place of a set";
    let lists = lists.ok_or_else(|| solver.rules.refusal(unique, reason))?;
    solver.spend(8 * lists.len(), unique)?;
    Ok(lists.into_iter().filter(|it| list.size.contains(it.len())).map(|it| ValueForm::Constant(it.into())).collect())
}

/// The lists of up to `most` of the items, in any order or only in the given one. Returns `None` if there are too many.
fn distinct_lists(items: &[Value], most: usize, in_order: bool) -> Option<Vec<Vec<Value>>> {
    let (mut lists, mut done) = (vec![Vec::<usize>::new()], 0);
    while let Some(list) = lists.get(done).filter(|list| list.len() < most).cloned() {
        let start = match list.last() {
            Some(last) if in_order => last + 1,
            _ => 0,
        };
        lists
            .extend((start..items.len()).filter(|item| !list.contains(item)).map(|item| [&list[..], &[item]].concat()));
        if lists.len() > MAX_LISTS {
            return None;
        }
        done += 1;
    }
    Some(lists.iter().map(|list| list.iter().map(|&item| items[item].clone()).collect()).collect())
}

pub fn with_size(mut schema: Value, size: SizeRange, of: &str) -> Value {
    if size.min > 0 {
        schema[format!("min{of}")] = size.min.into();
    }
    // No answer is long enough to reach a larger limit, on which llguidance would fail.
    if let Some(max) = size.limit().filter(|&max| max < i32::MAX as usize) {
        schema[format!("max{of}")] = max.into();
    }
    schema
}

/// Adds keywords to a schema. One that is there already goes under `allOf`.
fn demand_all(schema: &mut Value, demands: Vec<(&str, Value)>) {
    let mut repeated = Vec::new();
    for (keyword, value) in demands {
        if schema.get(keyword).is_none() {
            schema[keyword] = value;
        } else {
            repeated.push(Map::from_iter([("type".into(), schema["type"].clone()), (keyword.into(), value)]));
        }
    }
    if !repeated.is_empty() {
        schema["allOf"] = repeated.into();
    }
}

fn number_schema(number: &NumberShape) -> Option<Value> {
    let mut schema = json!({"type": if number.integer { "integer" } else { "number" }});
    let is_narrow = number.minimum.zip(number.maximum).is_some_and(|(low, high)| high.value - low.value < 1.0);
    let mut demands: Vec<_> = number.multiples.iter().map(|of| ("multipleOf", json!(of))).collect();
    let sides = [
        (number.minimum, 1.0, ["minimum", "exclusiveMinimum"]),
        (number.maximum, -1.0, ["maximum", "exclusiveMaximum"]),
    ];
    for (bound, inward, keywords) in sides {
        let Some(Bound { mut value, mut exclusive }) = bound else { continue };
        if value * inward > LARGEST_BOUND / 10.0 {
            return None;
        } else if value.abs() > LARGEST_EXACT {
            // The bound may have been rounded outward as it was read.
            value = (value + inward * value.abs() * f64::EPSILON).clamp(-LARGEST_BOUND, LARGEST_BOUND);
        } else if exclusive && is_narrow && value.fract() == 0.0 {
            // In a range such as (0, 0.5], llguidance lets the whole number through.
            (value, exclusive) = (value + inward * 1e-12_f64.max(value.abs() * f64::EPSILON), false);
        }
        demands.push((keywords[usize::from(exclusive)], value.into()));
    }
    demand_all(&mut schema, demands);
    Some(schema)
}
