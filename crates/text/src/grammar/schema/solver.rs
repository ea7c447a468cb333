//! Finds the shapes that a value may have under each rule, once for each rule and within a bound on the work.
//!
//! `keep` narrows a shape to what satisfies a rule, and `exclude` to what breaks it. Each calls the other at a `not`.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::pattern::MAX_WORK;
use super::rule::{Members, Rule, Rules};
use super::shape::{
    ListShape, NumberShape, ObjectKey, ObjectShape, SizeRange, ValueShape, between, have_a_small_product, is_multiple,
    is_same,
};
use super::terms::{ANYTHING, JsonType, NOTHING, Name, RuleId};
use crate::Result;

/// These take about a second. A step is the copying of one key.
const MAX_STEPS: usize = 20_000_000;
/// What applying a rule costs, besides the copying.
const RULE_STEPS: usize = 8;
const PATTERN_STEPS: usize = MAX_STEPS / MAX_WORK;
const MAX_DEPTH: usize = 2_000;
/// Looking further into a value than this is left to `write`.
const MAX_LOOK_DEPTH: usize = 400;
/// The most shapes for one value. Constants do not count.
pub const MAX_SHAPES: usize = 512;

/// How many ways to fit one alternative of a `oneOf`, and no other, are kept for each of its shapes.
const MAX_WAYS: usize = 24;

pub struct Expansion {
    pub shapes: Vec<ValueShape>,
    /// A rule under which valid values were left out.
    pub gap: Option<RuleId>,
}

pub struct Solver {
    pub rules: Rules,
    /// An entry is `None` while its rule is being expanded.
    expansions: HashMap<RuleId, Option<Rc<Expansion>>>,
    /// The `gap` of the expansion that is under way.
    gap: Option<RuleId>,
    steps: usize,
    depth: usize,
}

impl Solver {
    pub fn new(rules: Rules, steps: usize) -> Self {
        Self { rules, expansions: HashMap::new(), gap: None, steps, depth: 0 }
    }

    /// Finds the shapes of a rule. Returns `None` if they are not known yet, as for a value that contains one like
    /// itself.
    pub fn expand(&mut self, id: RuleId) -> Result<Option<Rc<Expansion>>> {
        match self.expansions.get(&id) {
            Some(known) => return Ok(known.clone()),
            None if self.depth > MAX_LOOK_DEPTH => return Ok(None),
            None => self.expansions.insert(id, None),
        };
        let outer_gap = self.gap.take();
        let shapes = self.each(ValueShape::all(), id, Self::keep)?;
        let expansion = Some(Rc::new(Expansion { shapes, gap: std::mem::replace(&mut self.gap, outer_gap) }));
        self.expansions.insert(id, expansion.clone());
        Ok(expansion)
    }

    /// Whether no value is known to be left under the rule.
    pub fn is_empty(&mut self, id: RuleId) -> Result<bool> {
        let empty = self.expand(id)?.filter(|expansion| expansion.shapes.is_empty());
        self.gap = empty.as_ref().and_then(|empty| empty.gap).or(self.gap);
        Ok(empty.is_some())
    }

    pub fn spent(&self) -> usize {
        self.steps + self.rules.patterns.work() * PATTERN_STEPS
    }

    pub fn spend(&mut self, steps: usize, id: RuleId) -> Result<()> {
        self.steps += steps;
        if self.spent() > MAX_STEPS {
            return Err(self.rules.refusal(id, "the schema is too complex"));
        }
        Ok(())
    }

    /// Applies a rule to each of the shapes. Every recursion passes through here.
    pub fn each(
        &mut self,
        shapes: impl IntoIterator<Item = ValueShape>,
        id: RuleId,
        apply: fn(&mut Self, ValueShape, RuleId) -> Result<Vec<ValueShape>>,
    ) -> Result<Vec<ValueShape>> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.rules.refusal(id, "references lead in a circle, or nest too deeply"));
        }
        let (mut all, mut sources) = (Vec::new(), 0);
        for shape in shapes {
            self.spend(RULE_STEPS + shape.weight(), id)?;
            all.extend(apply(self, shape, id)?);
            sources += 1;
        }
        self.depth -= 1;
        if sources > 1 { self.distinct(all, id) } else { Ok(all) }
    }

    fn distinct(&mut self, mut shapes: Vec<ValueShape>, id: RuleId) -> Result<Vec<ValueShape>> {
        self.spend(shapes.iter().map(ValueShape::weight).sum(), id)?;
        let mut seen = HashSet::new();
        let is_new: Vec<bool> = shapes.iter().map(|shape| seen.insert(shape)).collect();
        let mut is_new = is_new.into_iter();
        shapes.retain(|_| is_new.next() == Some(true));
        if shapes.iter().filter(|shape| !matches!(shape, ValueShape::Constant(_))).count() > MAX_SHAPES {
            return Err(self.rules.refusal(id, format!("the value has more than {MAX_SHAPES} alternatives")));
        }
        Ok(shapes)
    }

    /// What the object demands of a key that it does not list.
    fn unlisted(&mut self, object: &ObjectShape, name: &str) -> Result<RuleId> {
        let mut value = if self.is_name(name, object.names)? { ANYTHING } else { NOTHING };
        for &id in &object.members {
            if let Rule::Members(members) = &*self.rules.get(id) {
                self.spend(1 + members.patterns.len(), id)?;
                let demand = self.rules.member(members, name);
                value = self.rules.both(value, demand);
            }
        }
        Ok(value)
    }

    fn is_name(&mut self, name: &str, names: RuleId) -> Result<bool> {
        Ok(names == ANYTHING || !self.each([ValueShape::Constant(name.into())], names, Self::keep)?.is_empty())
    }

    /// Finds a key of the object, and first adds it to the list if it is not there.
    fn key<'a>(&mut self, object: &'a mut ObjectShape, name: &Name) -> Result<&'a mut ObjectKey> {
        self.spend(object.keys.len() / 4, ANYTHING)?;
        let position = object.position(name).unwrap_or(object.keys.len());
        if position == object.keys.len() {
            let value = self.unlisted(object, name)?;
            object.keys.push(ObjectKey { name: name.clone(), value, required: false, placed: false });
        }
        Ok(&mut object.keys[position])
    }

    fn unless_impossible(&mut self, object: ObjectShape) -> Result<Option<ValueShape>> {
        for key in object.keys.iter().filter(|key| key.required) {
            if self.is_empty(key.value)? {
                return Ok(None);
            }
        }
        Ok((object.required() <= object.size.max).then_some(ValueShape::Object(object)))
    }
}

/// The methods that keep the parts of a shape that satisfy a rule.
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
            (rule, ValueShape::Constant(value)) => {
                self.rules.satisfies(&value, rule).then_some(ValueShape::Constant(value))
            }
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
                self.rules.patterns.narrow(text, pattern, true).map(ValueShape::Text)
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
    fn union(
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
        if let Some(values) = self.rules.distinct_strings(options) {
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
            if fits {
                kept.push(ValueShape::Constant(value.clone()));
            }
        }
        Ok(kept)
    }

    fn sized(&mut self, mut shape: ValueShape, size: SizeRange) -> Result<Option<ValueShape>> {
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

    /// Moves the key to the end, unless earlier `properties` have fixed its place.
    fn place(&mut self, object: &mut ObjectShape, name: &Name) -> Result<()> {
        if !std::mem::replace(&mut self.key(object, name)?.placed, true)
            && let Some(position) = object.position(name)
        {
            object.keys[position..].rotate_left(1);
        }
        Ok(())
    }
}

/// The methods that keep the parts of a shape that break a rule. `not`, `oneOf`, `if`, `contains` and dependencies all
/// come to this.
impl Solver {
    fn exclude(&mut self, shape: ValueShape, id: RuleId) -> Result<Vec<ValueShape>> {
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
                if self.rules.satisfies(&value, rule) {
                    Vec::new()
                } else {
                    vec![ValueShape::Constant(value)]
                }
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
                Vec::from_iter(self.rules.patterns.narrow(text, pattern, false).map(ValueShape::Text))
            }
            (&Rule::Item(index, item), ValueShape::List(list)) => Vec::from_iter(self.break_item(list, index, item)?),
            (&Rule::ItemsFrom(start, item), ValueShape::List(list)) => {
                // The item that breaks the rule could also be any later one.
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

    /// Gives up on the values that break a rule, and records that in `gap`.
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

    /// Tries the usual ways in which one object differs from another: by a tag, or by a key that only the other has.
    /// Each keeps all that the object declares, and spares a search that would multiply its shapes.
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
                        if foreign.is_none() && object.position(name).is_none() {
                            foreign = Some(name.clone());
                        }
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
            let Some(own) = self.expand(key.value)? else { continue };
            if demand != ANYTHING
                && own.shapes.iter().all(|shape| matches!(shape, ValueShape::Constant(_)))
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
                Vec::from_iter(self.rules.patterns.narrow(text, listed, false).map(ValueShape::Text))
            }
            ValueShape::Number(number) => between(number, values).into_iter().map(ValueShape::Number).collect(),
            shape => vec![shape],
        })
    }
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
