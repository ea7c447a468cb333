//! Finds the parts of a shape that obey a rule.

use std::collections::HashSet;

use serde_json::Value;

use super::rule::{ANYTHING, JsonType, Members, NOTHING, Name, Rule, RuleId};
use super::shape::{ListShape, NumberShape, ObjectShape, SizeRange, ValueShape, is_multiple};
use super::solver::Solver;
use crate::Result;

/// How many ways to fit one alternative of a `oneOf`, and no other, are kept for each of its shapes.
const MAX_WAYS: usize = 24;

pub fn is_same(first: &Value, second: &Value) -> bool {
    first == second || (first.is_f64() || second.is_f64()) && first.as_f64() == second.as_f64()
}

impl Solver {
    pub fn keep(&mut self, shape: ValueShape, id: RuleId) -> Result<Vec<ValueShape>> {
        let rule = self.rules.get(id);
        if rule.subject().is_some_and(|subject| subject != shape.json_type()) {
            return Ok(vec![shape]);
        }
        let kept = match (&*rule, shape) {
            (Rule::All(_), shape) => {
                let parts = self.rules.parts(id);
                self.spend(4 * parts.len(), id)?;
                return parts.into_iter().try_fold(vec![shape], |shapes, part| self.each(shapes, part, Self::keep));
            }
            (Rule::Any(options), shape) => return self.union(&shape, options, id, Self::keep),
            (Rule::One(options), shape) => return self.exactly_one(&shape, options, id),
            (&Rule::Not(inner), shape) => return self.each([shape], inner, Self::exclude),
            (&Rule::Doubtful(inner), shape) => return self.each([shape], inner, Self::keep),
            (Rule::Refused(_, reason), _) => return Err(self.rules.refusal(id, reason)),
            (Rule::Values(values), shape) => return self.among(shape, values, id),
            (Rule::Types(types), shape) if shape.is_among(types) => Some(shape),
            (Rule::Types(types), ValueShape::Number(number)) if types.contains(&JsonType::Integer) => {
                NumberShape { integer: true, ..number }.unless_empty().map(ValueShape::Number)
            }
            (Rule::Types(_), _) => None,
            (rule, ValueShape::Constant(value)) => self.satisfies(&value, rule).then_some(ValueShape::Constant(value)),
            (&Rule::Size(_, size), shape) => self.sized(shape, size)?,
            (&Rule::Minimum(bound), ValueShape::Number(number)) => number.above(bound).map(ValueShape::Number),
            (&Rule::Maximum(bound), ValueShape::Number(number)) => number.below(bound).map(ValueShape::Number),
            (&Rule::MultipleOf(of), ValueShape::Number(mut number)) => {
                add(&mut number.multiples, of);
                if !have_a_small_product(&number.multiples) {
                    return Err(self.rules.refusal(id, "its `multipleOf` values together have too many digits"));
                }
                Some(ValueShape::Number(number))
            }
            (&Rule::Pattern(pattern), ValueShape::Text(text)) => {
                self.with_pattern(text, pattern, true).map(ValueShape::Text)
            }
            (&Rule::Format(format), ValueShape::Text(mut text)) => {
                add(&mut text.formats, format);
                Some(ValueShape::Text(text))
            }
            (&Rule::Item(index, item), ValueShape::List(mut list)) => {
                list.spell_out(index + 1);
                list.first[index] = self.rules.both(list.first[index], item);
                Some(ValueShape::List(list))
            }
            (&Rule::ItemsFrom(start, item), ValueShape::List(mut list)) => {
                list.spell_out(start);
                for rule in list.first[start..].iter_mut().chain([&mut list.rest]) {
                    *rule = self.rules.both(*rule, item);
                }
                Some(ValueShape::List(list))
            }
            (Rule::Unique, ValueShape::List(list)) => {
                Some(ValueShape::List(ListShape { unique: list.unique.or(Some(id)), ..list }))
            }
            (Rule::Members(members), ValueShape::Object(object)) => self.with_members(object, members, id)?,
            (&Rule::Names(names), ValueShape::Object(object)) => self.with_names(object, names)?,
            (Rule::Required(names), ValueShape::Object(mut object)) => {
                for name in names {
                    self.key(&mut object, name)?.required = true;
                }
                self.unless_impossible(object)?
            }
            (_, shape) => Some(shape),
        };
        Ok(Vec::from_iter(kept))
    }

    /// What is left of the shape under at least one of the options.
    pub fn union(
        &mut self,
        shape: &ValueShape,
        options: &[RuleId],
        id: RuleId,
        apply: fn(&mut Self, ValueShape, RuleId) -> Result<Vec<ValueShape>>,
    ) -> Result<Vec<ValueShape>> {
        let mut all = Vec::new();
        for &option in options {
            let shapes = self.each([shape.clone()], option, apply)?;
            if shapes.contains(shape) {
                return Ok(vec![shape.clone()]);
            }
            all.extend(shapes);
        }
        self.distinct(all, id)
    }

    fn exactly_one(&mut self, shape: &ValueShape, options: &[RuleId], id: RuleId) -> Result<Vec<ValueShape>> {
        // A long list of titled constants is common, and comparing each with every other would take too long.
        if let Some(values) = self.distinct_strings(options) {
            return self.among(shape.clone(), &values, id);
        }
        let mut all = Vec::new();
        for (index, &option) in options.iter().enumerate() {
            for fitting in self.each([shape.clone()], option, Self::keep)? {
                let mut ways = vec![fitting];
                for (_, &other) in options.iter().enumerate().filter(|(other, _)| *other != index) {
                    ways = self.each(ways, other, Self::exclude)?;
                    if ways.len() > MAX_WAYS {
                        ways.truncate(MAX_WAYS);
                        self.gap = Some(id);
                    }
                    self.spend(1, id)?;
                }
                all.extend(ways);
            }
        }
        self.distinct(all, id)
    }

    /// The strings of options that each list some and say nothing more, if no two list the same.
    fn distinct_strings(&self, options: &[RuleId]) -> Option<Vec<Value>> {
        let mut strings = Vec::new();
        for &option in options {
            let parts: Vec<_> = self.rules.parts(option).into_iter().map(|part| self.rules.get(part)).collect();
            let mut parts =
                parts.iter().filter(|part| !matches!(&***part, Rule::Types(types) if *types == [JsonType::String]));
            let (Rule::Values(values), None) = (&**parts.next()?, parts.next()) else { return None };
            strings.extend(values.iter().cloned());
        }
        let distinct: HashSet<&str> = strings.iter().filter_map(Value::as_str).collect();
        (distinct.len() == strings.len()).then_some(strings)
    }

    fn among(&mut self, shape: ValueShape, values: &[Value], id: RuleId) -> Result<Vec<ValueShape>> {
        self.spend(values.len(), id)?;
        let mut kept = Vec::new();
        for value in values {
            let fits = match (&shape, value) {
                (ValueShape::Constant(constant), value) if is_same(constant, value) => return Ok(vec![shape]),
                (ValueShape::Number(number), value) => value.as_f64().is_some_and(|value| number.contains(value)),
                (ValueShape::Text(text), Value::String(value)) => {
                    let mut patterns = text.patterns.iter();
                    text.size.contains(value.chars().count())
                        && patterns.all(|&(pattern, matching)| self.rules.patterns.matches(pattern, value) == matching)
                }
                _ => false,
            };
            kept.extend(fits.then(|| ValueShape::Constant(value.clone())));
        }
        Ok(kept)
    }

    /// For the rules about numbers and strings. A listed value is taken to have its format.
    pub fn satisfies(&mut self, value: &Value, rule: &Rule) -> bool {
        let (number, text) = (value.as_f64().unwrap_or_default(), value.as_str().unwrap_or_default());
        match *rule {
            Rule::Minimum(bound) => bound.is_below(number),
            Rule::Maximum(bound) => bound.is_above(number),
            Rule::MultipleOf(of) => is_multiple(number, of),
            Rule::Size(_, size) => size.contains(text.chars().count()),
            Rule::Pattern(pattern) => self.rules.patterns.matches(pattern, text),
            _ => true,
        }
    }

    pub fn sized(&mut self, mut shape: ValueShape, size: SizeRange) -> Result<Option<ValueShape>> {
        let own = match &mut shape {
            ValueShape::Text(text) => &mut text.size,
            ValueShape::List(list) => &mut list.size,
            ValueShape::Object(object) => &mut object.size,
            _ => return Ok(Some(shape)),
        };
        let Some(narrowed) = own.within(size) else { return Ok(None) };
        *own = narrowed;
        match shape {
            ValueShape::Object(object) => self.unless_impossible(object),
            ValueShape::Text(text) if !text.patterns.is_empty() => {
                let language = self.rules.patterns.of(&text);
                Ok((!self.rules.patterns.is_empty(&language)).then_some(ValueShape::Text(text)))
            }
            shape => Ok(Some(shape)),
        }
    }

    fn with_members(&mut self, mut object: ObjectShape, members: &Members, id: RuleId) -> Result<Option<ValueShape>> {
        for name in &members.order {
            self.place(&mut object, name)?;
        }
        self.spend(object.keys.len() * (1 + members.patterns.len()), id)?;
        for key in &mut object.keys {
            let demand = self.rules.member(members, &key.name);
            key.value = self.rules.both(key.value, demand);
        }
        // A rule that says nothing of other keys is in the listed ones now.
        if !members.patterns.is_empty() || members.others != ANYTHING {
            add(&mut object.members, id);
        }
        self.unless_impossible(object)
    }

    fn with_names(&mut self, mut object: ObjectShape, names: RuleId) -> Result<Option<ValueShape>> {
        object.names = self.rules.both(object.names, names);
        for key in &mut object.keys {
            if !self.is_name(&key.name, names)? {
                key.value = NOTHING;
            }
        }
        for shape in self.each(ValueShape::all(), object.names, Self::keep)? {
            if let ValueShape::Constant(Value::String(name)) = shape {
                self.place(&mut object, &name.into())?;
            }
        }
        self.unless_impossible(object)
    }

    /// Puts the key last, unless it has its place.
    fn place(&mut self, object: &mut ObjectShape, name: &Name) -> Result<()> {
        if !std::mem::replace(&mut self.key(object, name)?.placed, true)
            && let Some(position) = object.position(name)
        {
            object.keys[position..].rotate_left(1);
        }
        Ok(())
    }
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

/// llguidance multiplies them in 32 bits, after shifting all of them by the most decimals that one has.
fn have_a_small_product(multiples: &[f64]) -> bool {
    let decimals =
        multiples.iter().map(|of| of.to_string().split_once('.').map_or(0, |(_, digits)| digits.len())).max();
    let shift = 10_f64.powi(decimals.unwrap_or(0) as i32);
    multiples.len() < 2 || multiples.iter().map(|of| of * shift).product::<f64>() <= f64::from(u32::MAX)
}
