//! Writes the forms that can be finished as a schema.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::form::{self, ValueForm, with_size};
use super::keys::{ANY_KEY, ObjectForm};
use super::shape::{ListShape, ValueShape};
use super::solver::Solver;
use super::terms::{ANYTHING, NOTHING, RuleId};
use crate::Result;

/// The most optional keys over all the alternatives of one value. The parser tracks each key that may come next.
const MAX_OPTIONAL_KEYS: usize = 4_000;
/// Workers read JSON only to a depth of 128.
const MAX_INLINE_DEPTH: usize = 16;
/// A reference to a schema this short would save nothing.
const MAX_REPEATED_BYTES: usize = 48;

pub fn write(solver: &mut Solver, root: RuleId) -> Result<Value> {
    let (mut forms, mut free, mut users) = (BTreeMap::new(), HashSet::new(), HashMap::<_, Vec<RuleId>>::new());
    let mut pending = vec![root];
    while let Some(id) = pending.pop() {
        if forms.contains_key(&id) || free.contains(&id) {
            continue;
        }
        match forms_of(solver, id)? {
            Some(own) => {
                for part in own.iter().flat_map(parts) {
                    users.entry(part).or_default().push(id);
                    pending.push(part);
                }
                forms.insert(id, own);
            }
            None => _ = free.insert(id),
        }
    }

    let mut writer = SchemaWriter {
        finite: free.clone(),
        free,
        forms: &forms,
        users: &users,
        written: HashMap::new(),
        shared: Map::new(),
    };
    let mut pending: Vec<RuleId> = forms.keys().copied().collect();
    while let Some(id) = pending.pop() {
        solver.spend(forms[&id].len(), id)?;
        if !writer.finite.contains(&id) && forms[&id].iter().any(|form| writer.can_finish(form)) {
            writer.finite.insert(id);
            pending.extend(users.get(&id).into_iter().flatten());
        }
    }
    if !writer.finite.contains(&root) {
        return Err(solver.rules.refusal(root, "no value fits the schema"));
    }
    let mut schema = match writer.schema(root, 0, 1) {
        Value::Bool(_) => json!({}),
        schema => schema,
    };
    if !writer.shared.is_empty() {
        schema["$defs"] = writer.shared.into();
    }
    Ok(schema)
}

/// The forms of a rule, or `None` if any value will do.
fn forms_of(solver: &mut Solver, id: RuleId) -> Result<Option<Vec<ValueForm>>> {
    let expansion = solver.expand(id)?.ok_or_else(|| solver.rules.refusal(id, "the schema is too complex"))?;
    if id == ANYTHING || expansion.shapes == ValueShape::all() {
        return Ok(None);
    }
    if let Some(gap) = expansion.gap
        && expansion.shapes.is_empty()
    {
        return Err(solver
            .rules
            .refusal(gap, "`oneOf`, `not` or `if` needs a value that breaks this, and no grammar can"));
    }
    let mut forms = Vec::new();
    for shape in &expansion.shapes {
        forms.extend(form::forms(solver, shape, id)?);
        solver.spend(shape.weight(), id)?;
    }
    let optional = |form: &ValueForm| match form {
        ValueForm::Object(object) => object.keys.iter().filter(|key| !key.required && key.value != NOTHING).count(),
        _ => 0,
    };
    if forms.iter().map(optional).sum::<usize>() > MAX_OPTIONAL_KEYS {
        return Err(solver
            .rules
            .refusal(id, format!("its alternatives have more than {MAX_OPTIONAL_KEYS} optional keys")));
    }
    Ok(Some(forms))
}

fn parts(form: &ValueForm) -> Vec<RuleId> {
    match form {
        ValueForm::Constant(_) | ValueForm::Scalar(_) => Vec::new(),
        ValueForm::List(list) => list.first.iter().copied().chain([list.rest]).collect(),
        ValueForm::Object(object) => {
            object.keys.iter().map(|key| key.value).chain(object.others.iter().map(|&(_, value)| value)).collect()
        }
    }
}

struct SchemaWriter<'a> {
    forms: &'a BTreeMap<RuleId, Vec<ValueForm>>,
    users: &'a HashMap<RuleId, Vec<RuleId>>,
    /// The rules that every value satisfies.
    free: HashSet<RuleId>,
    /// The rules that some finite value satisfies. One that requires itself would never let an answer end.
    finite: HashSet<RuleId>,
    /// What stands for each rule that is used more than once.
    written: HashMap<RuleId, Value>,
    shared: Map<String, Value>,
}

impl SchemaWriter<'_> {
    fn can_finish(&self, form: &ValueForm) -> bool {
        match form {
            ValueForm::Constant(_) | ValueForm::Scalar(_) => true,
            ValueForm::List(list) => {
                (0..list.size.min.min(list.first.len() + 1)).all(|at| self.finite.contains(&list.item(at)))
            }
            ValueForm::Object(object) => {
                object.keys.iter().all(|key| !key.required || self.finite.contains(&key.value))
                    && (object.size.min == 0 || object.others.iter().any(|(_, value)| self.finite.contains(value)))
            }
        }
    }

    fn part(&mut self, id: RuleId, depth: usize) -> Value {
        self.schema(id, depth + 1, 0)
    }

    fn schema(&mut self, id: RuleId, depth: usize, other_uses: usize) -> Value {
        if self.free.contains(&id) || !self.finite.contains(&id) {
            return self.free.contains(&id).into();
        }
        if let Some(written) = self.written.get(&id) {
            return written.clone();
        }
        if self.users.get(&id).map_or(0, Vec::len) + other_uses == 1 && depth < MAX_INLINE_DEPTH {
            return self.alternatives(id, depth);
        }
        let reference = json!({"$ref": format!("#/$defs/{id}")});
        self.written.insert(id, reference.clone());
        let schema = self.alternatives(id, 0);
        let is_flat = self.forms[&id].iter().all(|form| parts(form).is_empty());
        if is_flat && schema.to_string().len() <= MAX_REPEATED_BYTES {
            self.written.insert(id, schema.clone());
            return schema;
        }
        self.shared.insert(id.to_string(), schema);
        reference
    }

    fn alternatives(&mut self, id: RuleId, depth: usize) -> Value {
        let (mut constants, mut types, mut options) = (Vec::new(), Vec::new(), Vec::new());
        for form in &self.forms[&id] {
            let schema = match form {
                _ if !self.can_finish(form) => continue,
                ValueForm::Constant(value) => {
                    constants.push(value);
                    continue;
                }
                ValueForm::Scalar(schema) => schema.clone(),
                ValueForm::List(list) => self.list(list, depth),
                ValueForm::Object(object) => self.object(object, depth),
            };
            match schema.as_object() {
                Some(fields) if fields.len() == 1 => types.push(schema["type"].clone()),
                _ => options.push(schema),
            }
        }
        if !constants.is_empty() {
            options.push(json!({"enum": constants}));
        }
        if !types.is_empty() {
            options.push(json!({"type": types}));
        }
        if options.len() == 1 { options.remove(0) } else { json!({"anyOf": options}) }
    }

    fn list(&mut self, list: &ListShape, depth: usize) -> Value {
        let mut schema = with_size(json!({"type": "array"}), list.size, "Items");
        if !list.first.is_empty() {
            schema["prefixItems"] = list.first.iter().map(|&item| self.part(item, depth)).collect();
        }
        if !self.free.contains(&list.rest) {
            schema["items"] = self.part(list.rest, depth);
        }
        schema
    }

    fn object(&mut self, object: &ObjectForm, depth: usize) -> Value {
        let mut schema = with_size(json!({"type": "object"}), object.size, "Properties");
        let others: Vec<_> = object.others.iter().filter(|(_, value)| self.finite.contains(value)).collect();
        let mut properties = Map::new();
        for key in &object.keys {
            if !others.is_empty() || self.finite.contains(&key.value) {
                properties.insert(key.name.to_string(), self.part(key.value, depth));
            }
        }
        if let ([(pattern, value)], true) = (&others[..], properties.is_empty())
            && pattern == ANY_KEY
        {
            if !self.free.contains(value) {
                schema["additionalProperties"] = self.part(*value, depth);
            }
            return schema;
        }
        schema["properties"] = properties.into();
        let required: Vec<&str> = object.keys.iter().filter(|key| key.required).map(|key| &*key.name).collect();
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        // As `additionalProperties`, other keys could spell a listed one with `\u` escapes, and so evade its rule.
        if !others.is_empty() {
            let patterns = others.into_iter().map(|(pattern, value)| (pattern.clone(), self.part(*value, depth)));
            schema["patternProperties"] = Map::from_iter(patterns).into();
        }
        schema["additionalProperties"] = false.into();
        schema
    }
}
