//! A schema as a graph of rules, each of which says one thing.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;

use serde_json::Value;

use super::pattern::Patterns;
use super::shape::{Bound, SizeRange, is_multiple};
use super::terms::{ANYTHING, JsonType, NOTHING, Name, PatternId, RuleId};
use crate::Error;
use crate::grammar::refusal::invalid;

pub enum Rule {
    All(Vec<RuleId>),
    Any(Vec<RuleId>),
    One(Vec<RuleId>),
    Not(RuleId),
    /// A rule that some validators check and some do not. An answer must satisfy it, and cannot count on breaking it.
    Doubtful(RuleId),
    Types(Vec<JsonType>),
    /// The allowed values, none of which is an array or an object.
    Values(Vec<Value>),
    Minimum(Bound),
    Maximum(Bound),
    MultipleOf(f64),
    /// The number of characters, items or keys.
    Size(JsonType, SizeRange),
    Pattern(PatternId),
    /// A format that llguidance knows.
    Format(&'static str),
    Item(usize, RuleId),
    ItemsFrom(usize, RuleId),
    Unique,
    Members(Members),
    Required(Vec<Name>),
    Names(RuleId),
    /// The schema is refused, for this reason, if a value of the type can occur here.
    Refused(Option<JsonType>, String),
}

pub struct Members {
    pub order: Vec<Name>,
    pub named: HashMap<Name, RuleId>,
    pub patterns: Vec<(PatternId, RuleId)>,
    pub others: RuleId,
}

impl Rule {
    /// The type that the rule is about. Values of any other type satisfy it.
    pub fn subject(&self) -> Option<JsonType> {
        match self {
            Self::Minimum(_) | Self::Maximum(_) | Self::MultipleOf(_) => Some(JsonType::Number),
            Self::Pattern(_) | Self::Format(_) => Some(JsonType::String),
            Self::Item(..) | Self::ItemsFrom(..) | Self::Unique => Some(JsonType::Array),
            Self::Members(_) | Self::Required(_) | Self::Names(_) => Some(JsonType::Object),
            Self::Size(subject, _) => Some(*subject),
            Self::Refused(subject, _) => *subject,
            _ => None,
        }
    }
}

pub struct Rules {
    /// Each rule with its path in the schema.
    rules: Vec<(Rc<Rule>, Name)>,
    /// Equal combinations get equal ids, so that a recursive schema leads to only so many.
    conjunctions: HashMap<Vec<RuleId>, RuleId>,
    conjuncts: HashMap<RuleId, Vec<RuleId>>,
    negations: HashMap<RuleId, RuleId>,
    pub patterns: Patterns,
}

impl Rules {
    pub fn new() -> Self {
        Self {
            rules: [Rule::All(Vec::new()), Rule::Any(Vec::new())].map(|rule| (Rc::new(rule), "#".into())).into(),
            conjunctions: HashMap::new(),
            conjuncts: HashMap::new(),
            negations: HashMap::from([(ANYTHING, NOTHING), (NOTHING, ANYTHING)]),
            patterns: Patterns::default(),
        }
    }

    pub fn add(&mut self, rule: Rule, path: &Name) -> RuleId {
        self.rules.push((Rc::new(rule), path.clone()));
        self.rules.len() - 1
    }

    pub fn replace(&mut self, id: RuleId, rule: Rule) {
        self.rules[id].0 = Rc::new(rule);
    }

    pub fn get(&self, id: RuleId) -> Rc<Rule> {
        self.rules[id].0.clone()
    }

    pub fn refusal(&self, id: RuleId, reason: impl Display) -> Error {
        invalid(format!("at {}: {reason}", self.rules[id].1))
    }

    pub fn both(&mut self, first: RuleId, second: RuleId) -> RuleId {
        match (first, second) {
            (NOTHING, _) | (_, NOTHING) => return NOTHING,
            (ANYTHING, only) | (only, ANYTHING) => return only,
            _ => {}
        }
        let conjuncts = |id| self.conjuncts.get(&id).cloned().unwrap_or_else(|| vec![id]);
        let (mut all, mut seen) = ([conjuncts(first), conjuncts(second)].concat(), HashSet::new());
        all.retain(|id| seen.insert(*id));
        let mut key = all.clone();
        key.sort_unstable();
        match (&*key, self.conjunctions.get(&key)) {
            (&[id], _) | (_, Some(&id)) => id,
            _ => {
                let id = self.add(Rule::All(all.clone()), &self.rules[first].1.clone());
                self.conjunctions.insert(key, id);
                self.conjuncts.insert(id, all);
                id
            }
        }
    }

    pub fn not(&mut self, id: RuleId) -> RuleId {
        if let Some(&negation) = self.negations.get(&id) {
            return negation;
        }
        let negation = self.add(Rule::Not(id), &self.rules[id].1.clone());
        self.negations.extend([(id, negation), (negation, id)]);
        negation
    }

    /// What `members` demands of the value of one key.
    pub fn member(&mut self, members: &Members, name: &str) -> RuleId {
        let mut rule = members.named.get(name).copied();
        for &(pattern, value) in &members.patterns {
            if self.patterns.matches(pattern, name) {
                rule = Some(self.both(rule.unwrap_or(ANYTHING), value));
            }
        }
        rule.unwrap_or(members.others)
    }

    /// If each option only lists strings, and no two list the same, returns all those strings.
    pub fn distinct_strings(&self, options: &[RuleId]) -> Option<Vec<Value>> {
        let mut strings = Vec::new();
        for &option in options {
            let parts: Vec<_> = self.parts(option).into_iter().map(|part| self.get(part)).collect();
            let mut parts =
                parts.iter().filter(|part| !matches!(&***part, Rule::Types(types) if *types == [JsonType::String]));
            let (Rule::Values(values), None) = (&**parts.next()?, parts.next()) else { return None };
            strings.extend(values.iter().cloned());
        }
        let distinct: HashSet<&str> = strings.iter().filter_map(Value::as_str).collect();
        (distinct.len() == strings.len()).then_some(strings)
    }

    /// Whether a constant satisfies a rule about numbers or strings. A listed value is taken to have its format.
    pub fn satisfies(&mut self, value: &Value, rule: &Rule) -> bool {
        let (number, text) = (value.as_f64().unwrap_or_default(), value.as_str().unwrap_or_default());
        match *rule {
            Rule::Minimum(bound) => bound.is_below(number),
            Rule::Maximum(bound) => bound.is_above(number),
            Rule::MultipleOf(of) => is_multiple(number, of),
            Rule::Size(_, size) => size.contains(text.chars().count()),
            Rule::Pattern(pattern) => self.patterns.matches(pattern, text),
            _ => true,
        }
    }

    /// The rules that must all hold for `id` to. Those that declare keys come first, as the others build on them.
    pub fn parts(&self, id: RuleId) -> Vec<RuleId> {
        let (mut parts, mut pending, mut seen) = (Vec::new(), vec![id], HashSet::new());
        while let Some(id) = pending.pop() {
            match &*self.rules[id].0 {
                _ if !seen.insert(id) => {}
                Rule::All(all) => pending.extend(all.iter().rev()),
                _ => parts.push(id),
            }
        }
        parts.sort_by_key(|&id| self.order(id));
        parts
    }

    fn order(&self, id: RuleId) -> u8 {
        match *self.rules[id].0 {
            Rule::Types(_) | Rule::Values(_) => 0,
            Rule::Members(_) => 1,
            Rule::Doubtful(inner) => self.order(inner),
            Rule::Any(_) | Rule::One(_) => 3,
            Rule::Not(_) => 4,
            Rule::Refused(..) => 5,
            _ => 2,
        }
    }
}
