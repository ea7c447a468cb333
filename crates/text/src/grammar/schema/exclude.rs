//! Finds the parts of a shape that break a rule. `not`, `oneOf`, `if`, `contains` and dependencies all come to this.

use serde_json::Value;

use super::keep::is_same;
use super::rule::{ANYTHING, JsonType, Members, NOTHING, Name, Rule, RuleId};
use super::shape::{Bound, ListShape, NumberShape, ObjectShape, SizeRange, ValueShape, is_multiple};
use super::solver::Solver;
use crate::Result;

impl Solver {
    pub fn exclude(&mut self, shape: ValueShape, id: RuleId) -> Result<Vec<ValueShape>> {
        let rule = self.rules.get(id);
        if rule.subject().is_some_and(|subject| subject != shape.json_type()) {
            return Ok(Vec::new());
        }
        Ok(match (&*rule, shape) {
            (Rule::All(_), shape) => self.break_any(shape, id)?,
            (Rule::Any(options), shape) => self.break_all(shape, options)?,
            (Rule::One(options), shape) => {
                // Values that fit two options break it too.
                self.gap = Some(id);
                self.break_all(shape, options)?
            }
            (&Rule::Not(inner), shape) => self.each([shape], inner, Self::keep)?,
            (&Rule::Doubtful(inner), shape) => {
                if !self.each([shape], inner, Self::exclude)?.is_empty() {
                    self.gap = Some(id);
                }
                Vec::new()
            }
            (Rule::Refused(_, reason), _) => return Err(self.rules.refusal(id, reason)),
            (Rule::Types(types), shape) if shape.is_among(types) => Vec::new(),
            (Rule::Types(types), ValueShape::Number(_)) if types.contains(&JsonType::Integer) => self.left_out(id),
            (Rule::Types(_), shape) => vec![shape],
            (Rule::Values(values), shape) => self.other_than(shape, values, id)?,
            (rule, ValueShape::Constant(value)) => {
                Vec::from_iter((!self.satisfies(&value, rule)).then_some(ValueShape::Constant(value)))
            }
            (Rule::Size(_, size), shape) => {
                let sized: Result<Vec<_>> = size.outside().map(|size| self.sized(shape.clone(), size)).collect();
                sized?.into_iter().flatten().collect()
            }
            (Rule::Minimum(bound), ValueShape::Number(it)) => {
                Vec::from_iter(it.below(bound.opposite()).map(ValueShape::Number))
            }
            (Rule::Maximum(bound), ValueShape::Number(it)) => {
                Vec::from_iter(it.above(bound.opposite()).map(ValueShape::Number))
            }
            (&Rule::MultipleOf(of), ValueShape::Number(it)) if it.multiples.iter().any(|&own| is_multiple(own, of)) => {
                Vec::new()
            }
            (&Rule::Pattern(pattern), ValueShape::Text(text)) => {
                Vec::from_iter(self.with_pattern(text, pattern, false).map(ValueShape::Text))
            }
            (&Rule::Item(index, item), ValueShape::List(list)) => Vec::from_iter(self.break_item(list, index, item)?),
            (&Rule::ItemsFrom(start, item), ValueShape::List(list)) => {
                // The item could also be any later one.
                let last = start.max(list.first.len());
                let ways: Result<Vec<_>> = (start..=last).map(|at| self.break_item(list.clone(), at, item)).collect();
                self.spend((last - start) * last, id)?;
                ways?.into_iter().flatten().collect()
            }
            (Rule::Required(names), ValueShape::Object(object)) => {
                let ways: Result<Vec<_>> = names.iter().map(|name| self.without(object.clone(), name)).collect();
                ways?.into_iter().flatten().collect()
            }
            (Rule::Members(members), ValueShape::Object(object)) => self.break_members(&object, members, id)?,
            _ => self.left_out(id),
        })
    }

    fn left_out(&mut self, id: RuleId) -> Vec<ValueShape> {
        self.gap = Some(id);
        Vec::new()
    }

    fn break_all(&mut self, shape: ValueShape, options: &[RuleId]) -> Result<Vec<ValueShape>> {
        options.iter().try_fold(vec![shape], |shapes, &option| self.each(shapes, option, Self::exclude))
    }

    fn break_any(&mut self, shape: ValueShape, id: RuleId) -> Result<Vec<ValueShape>> {
        let parts = self.rules.parts(id);
        self.spend(4 * parts.len(), id)?;
        if let ValueShape::Object(object) = &shape
            && let Some(apart) = self.tell_apart(object, &parts)?
        {
            return Ok(vec![apart]);
        }
        self.union(&shape, &parts, id, Self::exclude)
    }

    /// The usual ways in which one object differs from another: by a tag, or by a key that only the other has. Each
    /// keeps all that the object declares, and spares a search that would multiply its shapes.
    fn tell_apart(&mut self, object: &ObjectShape, parts: &[RuleId]) -> Result<Option<ValueShape>> {
        let mut foreign = None;
        for &part in parts {
            let differs = match &*self.rules.get(part) {
                Rule::Types(types) => !types.contains(&JsonType::Object),
                Rule::Members(members) => self.has_other_tag(object, members)?,
                Rule::Required(names) => {
                    let mut lacks = false;
                    self.spend(names.len() * object.keys.len() / 4, part)?;
                    for name in names {
                        lacks |= self.value_of(object, name)? == NOTHING;
                        foreign = foreign.or_else(|| object.position(name).is_none().then(|| name.clone()));
                    }
                    lacks
                }
                _ => false,
            };
            if differs {
                return Ok(Some(ValueShape::Object(object.clone())));
            }
        }
        foreign.map_or(Ok(None), |name| self.without(object.clone(), &name))
    }

    fn has_other_tag(&mut self, object: &ObjectShape, members: &Members) -> Result<bool> {
        for key in object.keys.iter().filter(|key| key.required) {
            let demand = self.rules.member(members, &key.name);
            if demand == NOTHING {
                return Ok(true);
            }
            let Some(own) = self.expand(key.value)?.filter(|_| demand != ANYTHING) else { continue };
            if own.shapes.iter().all(|shape| matches!(shape, ValueShape::Constant(_)))
                && self.each(own.shapes.clone(), demand, Self::exclude)? == own.shapes
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn value_of(&mut self, object: &ObjectShape, name: &str) -> Result<RuleId> {
        object.position(name).map_or_else(|| self.unlisted(object, name), |position| Ok(object.keys[position].value))
    }

    fn without(&mut self, mut object: ObjectShape, name: &Name) -> Result<Option<ValueShape>> {
        self.spend(object.keys.len(), ANYTHING)?;
        if self.value_of(&object, name)? != NOTHING {
            self.key(&mut object, name)?.value = NOTHING;
        }
        let is_required = object.position(name).is_some_and(|position| object.keys[position].required);
        Ok((!is_required).then_some(ValueShape::Object(object)))
    }

    /// The rule for the values of `own` that break `demand`, if there are any. It is `own` if they all do.
    fn breaking(&mut self, own: RuleId, demand: RuleId) -> Result<Option<RuleId>> {
        let negation = self.rules.not(demand);
        let narrowed = self.rules.both(own, negation);
        if own == demand || self.is_empty(narrowed)? {
            return Ok(None);
        }
        let expansions = self.expand(own)?.zip(self.expand(narrowed)?);
        Ok(Some(if expansions.is_some_and(|(own, narrowed)| own.shapes == narrowed.shapes) { own } else { narrowed }))
    }

    fn break_item(&mut self, mut list: ListShape, index: usize, demand: RuleId) -> Result<Option<ValueShape>> {
        let Some(item) = self.breaking(list.item(index), demand)? else { return Ok(None) };
        if item != list.item(index) {
            list.spell_out(index + 1);
            list.first[index] = item;
        }
        self.sized(ValueShape::List(list), SizeRange::at_least(index + 1))
    }

    fn break_members(&mut self, object: &ObjectShape, members: &Members, id: RuleId) -> Result<Vec<ValueShape>> {
        let own: Vec<Name> = object.keys.iter().map(|key| key.name.clone()).collect();
        let mut ways = Vec::new();
        // A key that the object does not declare is a last resort.
        for names in [&own, &members.order] {
            for name in names {
                let (own, demand) = (self.value_of(object, name)?, self.rules.member(members, name));
                self.spend(2 * object.keys.len(), id)?;
                let Some(value) = self.breaking(own, demand)? else { continue };
                let mut way = object.clone();
                let key = self.key(&mut way, name)?;
                (key.value, key.required) = (value, true);
                if way == *object {
                    return Ok(vec![ValueShape::Object(way)]);
                }
                ways.extend(self.unless_impossible(way)?);
            }
            if !ways.is_empty() {
                return Ok(ways);
            }
        }
        let limits_others = members.others != ANYTHING || !members.patterns.is_empty();
        Ok(if limits_others && !object.members.contains(&id) { self.left_out(id) } else { Vec::new() })
    }

    fn other_than(&mut self, shape: ValueShape, values: &[Value], id: RuleId) -> Result<Vec<ValueShape>> {
        self.spend(values.len(), id)?;
        Ok(match shape {
            ValueShape::Constant(constant) if values.iter().any(|value| is_same(value, &constant)) => Vec::new(),
            ValueShape::Text(text) if values.iter().any(Value::is_string) => {
                let listed = self.rules.patterns.listing(values.iter().filter_map(Value::as_str));
                Vec::from_iter(self.with_pattern(text, listed, false).map(ValueShape::Text))
            }
            ValueShape::Number(number) => between(number, values).into_iter().map(ValueShape::Number).collect(),
            shape => vec![shape],
        })
    }
}

/// The stretches that are left of a range when the values are taken out.
fn between(number: NumberShape, values: &[Value]) -> Vec<NumberShape> {
    let mut holes: Vec<f64> = values.iter().filter_map(Value::as_f64).filter(|&hole| number.contains(hole)).collect();
    holes.sort_by(f64::total_cmp);
    let (mut stretches, mut rest) = (Vec::new(), Some(number));
    for value in holes {
        let hole = Bound { value, exclusive: true };
        stretches.extend(rest.clone().and_then(|rest| rest.below(hole)));
        rest = rest.and_then(|rest| rest.above(hole));
    }
    stretches.extend(rest);
    stretches
}
