//! Finds the shapes of each rule once, within a bound on the work.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use llguidance::derivre::RegexAst;

use super::pattern::{MAX_WORK, PatternId};
use super::rule::{ANYTHING, NOTHING, Name, Rule, RuleId, Rules};
use super::shape::{ObjectKey, ObjectShape, TextShape, ValueShape};
use crate::Result;

/// About a second. A step is the copying of one key.
const MAX_STEPS: usize = 20_000_000;
/// What applying a rule costs, besides the copying.
const RULE_STEPS: usize = 8;
const PATTERN_STEPS: usize = MAX_STEPS / MAX_WORK;
const MAX_DEPTH: usize = 2_000;
/// Looking further into a value than this is left to `write`.
const MAX_LOOK_DEPTH: usize = 400;
/// For one value. Constants do not count.
pub const MAX_SHAPES: usize = 512;

pub struct Expansion {
    pub shapes: Vec<ValueShape>,
    /// A rule under which valid values were left out.
    pub gap: Option<RuleId>,
}

pub struct Solver {
    pub rules: Rules,
    /// `None` while a rule is being expanded.
    expansions: HashMap<RuleId, Option<Rc<Expansion>>>,
    /// That of the expansion under way.
    pub gap: Option<RuleId>,
    steps: usize,
    depth: usize,
}

impl Solver {
    pub fn new(rules: Rules, steps: usize) -> Self {
        Self { rules, expansions: HashMap::new(), gap: None, steps, depth: 0 }
    }

    /// `None` if the answer is not known yet, as for a value that contains one like itself.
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

    pub fn distinct(&mut self, mut shapes: Vec<ValueShape>, id: RuleId) -> Result<Vec<ValueShape>> {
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

    /// The text, if any is left, with one more pattern that it must match or must not.
    pub fn with_pattern(&mut self, mut text: TextShape, pattern: PatternId, matching: bool) -> Option<TextShape> {
        if text.patterns.contains(&(pattern, matching)) {
            return Some(text);
        }
        let is_first = text == TextShape::default();
        let mut is_empty_with = |matching| {
            let language =
                RegexAst::And(vec![self.rules.patterns.of(&text), self.rules.patterns.side(pattern, matching)]);
            self.rules.patterns.is_empty(&language)
        };
        if !(is_first && matching) {
            if is_empty_with(matching) {
                return None;
            } else if is_empty_with(!matching) {
                return Some(text);
            }
        }
        text.patterns.push((pattern, matching));
        Some(text)
    }

    /// What the object demands of a key that it does not list.
    pub fn unlisted(&mut self, object: &ObjectShape, name: &str) -> Result<RuleId> {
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

    pub fn is_name(&mut self, name: &str, names: RuleId) -> Result<bool> {
        Ok(names == ANYTHING || !self.each([ValueShape::Constant(name.into())], names, Self::keep)?.is_empty())
    }

    /// Lists the key if need be.
    pub fn key<'a>(&mut self, object: &'a mut ObjectShape, name: &Name) -> Result<&'a mut ObjectKey> {
        self.spend(object.keys.len() / 4, ANYTHING)?;
        let position = object.position(name).unwrap_or(object.keys.len());
        if position == object.keys.len() {
            let value = self.unlisted(object, name)?;
            object.keys.push(ObjectKey { name: name.clone(), value, required: false, placed: false });
        }
        Ok(&mut object.keys[position])
    }

    pub fn unless_impossible(&mut self, object: ObjectShape) -> Result<Option<ValueShape>> {
        for key in object.keys.iter().filter(|key| key.required) {
            if self.is_empty(key.value)? {
                return Ok(None);
            }
        }
        Ok((object.required() <= object.size.max).then_some(ValueShape::Object(object)))
    }
}
