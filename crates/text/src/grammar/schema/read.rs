//! Reads the keywords of drafts 4 to 2020-12 into rules. Any other keyword is an annotation.

use std::collections::HashMap;

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value};

use super::formats::{self, StringFormat};
use super::rule::{Members, Rule, Rules};
use super::shape::{Bound, SizeRange};
use super::terms::{ANYTHING, JsonType, NOTHING, Name, RuleId};
use crate::Result;
use crate::grammar::refusal::invalid;

const DEFAULT_URI: &str = "json-schema:///";
const MAX_PATH_BYTES: usize = 200;
const MAX_CONTAINED: usize = 64;

/// A keyword's rule, or what is wrong with it.
type RuleOrReason = std::result::Result<Rule, String>;

pub fn read(schema: &Value) -> Result<(Rules, RuleId)> {
    let draft = Draft::default().detect(schema).unwrap_or_default();
    let mut contents = schema.clone();
    // The library refuses a draft that it does not know.
    contents.as_object_mut().map(|fields| fields.shift_remove("$schema"));
    let resource = draft.create_resource(contents);
    let uri = resource.id().filter(|id| !id.is_empty()).unwrap_or(DEFAULT_URI).to_owned();
    let registry = Registry::options().draft(draft).build([(&uri, resource)]).map_err(invalid)?;
    let root = registry.try_resolver(&uri).and_then(|resolver| resolver.lookup("#")).map_err(invalid)?;
    let mut reader = SchemaReader { rules: Rules::new(), draft, read: HashMap::new() };
    let root = reader.target(root.contents(), &SchemaPlace { resolver: root.resolver().clone(), path: "#".into() });
    Ok((reader.rules, root))
}

struct SchemaReader {
    rules: Rules,
    draft: Draft,
    /// The rule of each schema that has been read. The key is its address, since many references may lead to one
    /// schema.
    read: HashMap<*const Value, RuleId>,
}

struct SchemaPlace<'a> {
    resolver: Resolver<'a>,
    path: Name,
}

impl SchemaPlace<'_> {
    fn child(&self, step: impl std::fmt::Display) -> Self {
        Self { resolver: self.resolver.clone(), path: shortened(&format!("{}/{step}", self.path)) }
    }
}

fn shortened(path: &str) -> Name {
    match path.len().checked_sub(MAX_PATH_BYTES) {
        Some(excess) => format!("…{}", &path[path.ceil_char_boundary(excess)..]).into(),
        None => path.into(),
    }
}

/// The type of value that a keyword applies to, unless it applies to all.
fn subject(keyword: &str) -> Option<JsonType> {
    Some(match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => JsonType::Number,
        "minLength" | "maxLength" | "pattern" | "format" => JsonType::String,
        "items" | "prefixItems" | "minItems" | "maxItems" | "uniqueItems" | "contains" | "unevaluatedItems" => {
            JsonType::Array
        }
        "properties" | "patternProperties" | "additionalProperties" | "unevaluatedProperties" | "propertyNames" => {
            JsonType::Object
        }
        "required" | "minProperties" | "maxProperties" | "dependencies" | "dependentRequired" | "dependentSchemas" => {
            JsonType::Object
        }
        _ => return None,
    })
}

fn count(value: &Value) -> std::result::Result<usize, String> {
    let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
    count.map(|count| count as usize).ok_or_else(|| "must be a whole number".into())
}

fn names(value: &Value) -> std::result::Result<Vec<Name>, String> {
    let names = value.as_array().and_then(|names| names.iter().map(|name| name.as_str().map(Name::from)).collect());
    names.ok_or_else(|| "must be a list of strings".into())
}

fn types(value: &Value) -> RuleOrReason {
    let named = |name: &Value| match name.as_str() {
        Some("null") => Ok(JsonType::Null),
        Some("boolean") => Ok(JsonType::Boolean),
        Some("integer") => Ok(JsonType::Integer),
        Some("number") => Ok(JsonType::Number),
        Some("string") => Ok(JsonType::String),
        Some("array") => Ok(JsonType::Array),
        Some("object") => Ok(JsonType::Object),
        _ => Err(format!("cannot be {name}")),
    };
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    names.iter().map(named).collect::<std::result::Result<_, _>>().map(Rule::Types)
}

impl SchemaReader {
    fn schema(&mut self, schema: &Value, place: &SchemaPlace) -> RuleId {
        match place.resolver.in_subresource(self.draft.create_resource_ref(schema)) {
            Ok(resolver) => self.target(schema, &SchemaPlace { resolver, path: place.path.clone() }),
            // An id that is no URI matters only to references, which then fail by themselves.
            Err(_) => self.target(schema, place),
        }
    }

    /// Reads a schema whose own `$id` has already been applied to `place`.
    fn target(&mut self, schema: &Value, place: &SchemaPlace) -> RuleId {
        let fields = match schema {
            _ if let Some(&id) = self.read.get(&std::ptr::from_ref(schema)) => return id,
            Value::Bool(true) => return ANYTHING,
            Value::Bool(false) => return NOTHING,
            Value::Object(fields) => fields,
            _ => return self.rules.add(Rule::Refused(None, "a schema must be an object".into()), &place.path),
        };
        let id = self.rules.add(Rule::All(Vec::new()), &place.path);
        self.read.insert(schema, id);
        let reference_only = self.draft <= Draft::Draft7 && fields.contains_key("$ref");
        let mut parts = Vec::new();
        for (keyword, value) in fields {
            let Some(rule) = self.keyword(keyword, value, fields, place).transpose() else { continue };
            let rule = rule.unwrap_or_else(|reason| Rule::Refused(subject(keyword), format!("`{keyword}` {reason}")));
            let part = self.rules.add(rule, &place.path);
            let doubtful = match keyword.as_str() {
                "$ref" => false,
                "format" => true,
                "dependencies" if self.draft > Draft::Draft7 => true,
                _ => reference_only || !self.draft.is_known_keyword(keyword),
            };
            parts.push(if doubtful { self.rules.add(Rule::Doubtful(part), &place.path) } else { part });
        }
        // A mere reference gets its target's id, so that the target is written once.
        let same = match parts[..] {
            [] => ANYTHING,
            [only]
                if let Rule::All(inner) = &*self.rules.get(only)
                    && let [target] = inner[..] =>
            {
                target
            }
            _ => id,
        };
        self.rules.replace(id, Rule::All(parts));
        self.read.insert(schema, same);
        same
    }

    fn keyword(
        &mut self,
        keyword: &str,
        value: &Value,
        fields: &Map<String, Value>,
        place: &SchemaPlace,
    ) -> std::result::Result<Option<Rule>, String> {
        let has = |keyword: &str| fields.contains_key(keyword);
        let bound = |exclusive| value.as_f64().map(|value| Bound { value, exclusive }).ok_or("must be a number");
        let is_set = |keyword: &str| fields.get(keyword).is_some_and(|value| *value == true);
        let sized = subject(keyword).unwrap_or(JsonType::Null);
        let at = || place.child(keyword);
        Ok(Some(match keyword {
            "$ref" => {
                let reference = value.as_str().ok_or("must be a string")?;
                let target = place.resolver.lookup(reference).map_err(|error| format!("leads nowhere: {error}"))?;
                let place = SchemaPlace { resolver: target.resolver().clone(), path: shortened(reference) };
                Rule::All(vec![self.target(target.contents(), &place)])
            }
            "allOf" => Rule::All(self.schemas(value, &at())?),
            "anyOf" => Rule::Any(self.schemas(value, &at())?),
            "oneOf" => Rule::One(self.schemas(value, &at())?),
            "not" => Rule::Not(self.schema(value, &at())),
            "if" if self.draft >= Draft::Draft7 && (has("then") || has("else")) => self.condition(value, fields, place),
            // pydantic cannot read a member of a union without its tag, even if the tag has a default.
            "discriminator" if has("oneOf") || has("anyOf") => match value["propertyName"].as_str() {
                Some(tag) => Rule::Required(vec![tag.into()]),
                None => return Ok(None),
            },
            "type" => types(value)?,
            "const" => self.values(std::slice::from_ref(value), &place.path),
            "enum" => self.values(value.as_array().ok_or("must be a list")?, &place.path),
            "minimum" => Rule::Minimum(bound(is_set("exclusiveMinimum"))?),
            "maximum" => Rule::Maximum(bound(is_set("exclusiveMaximum"))?),
            "exclusiveMinimum" if !value.is_boolean() => Rule::Minimum(bound(true)?),
            "exclusiveMaximum" if !value.is_boolean() => Rule::Maximum(bound(true)?),
            "multipleOf" => Rule::MultipleOf(value.as_f64().filter(|of| *of > 0.0).ok_or("must be above 0")?),
            "minLength" | "minItems" | "minProperties" => Rule::Size(sized, SizeRange::at_least(count(value)?)),
            "maxLength" | "maxItems" | "maxProperties" => Rule::Size(sized, SizeRange::at_most(count(value)?)),
            "pattern" => Rule::Pattern(self.rules.patterns.search(value.as_str().ok_or("must be a string")?)?),
            "format" => match value.as_str().and_then(formats::find) {
                Some(StringFormat::Known(name)) => Rule::Format(name),
                Some(StringFormat::Pattern(pattern)) => Rule::Pattern(self.rules.patterns.search(&pattern)?),
                None => return Ok(None),
            },
            "items" if value.is_array() => self.tuple(value, fields.get("additionalItems"), &at())?,
            "items" => {
                let first = fields.get("prefixItems").and_then(Value::as_array).map_or(0, Vec::len);
                Rule::ItemsFrom(if self.draft == Draft::Draft202012 { first } else { 0 }, self.schema(value, &at()))
            }
            "prefixItems" => self.tuple(value, None, &at())?,
            "uniqueItems" if *value != false => Rule::Unique,
            "contains" => self.contains(value, fields, &at())?,
            "properties" => self.members(fields, place)?,
            "patternProperties" if !has("properties") => self.members(fields, place)?,
            "additionalProperties" if !has("properties") && !has("patternProperties") => self.members(fields, place)?,
            "required" => Rule::Required(names(value)?),
            "propertyNames" => Rule::Names(self.schema(value, &at())),
            "dependencies" | "dependentRequired" | "dependentSchemas" => self.dependencies(value, &at())?,
            "unevaluatedProperties" if *value != true && !has("additionalProperties") => {
                self.unevaluated(value, fields, place)?
            }
            "unevaluatedItems" | "$dynamicRef" | "$recursiveRef" if *value != true => {
                return Err("is not supported".into());
            }
            _ => return Ok(None),
        }))
    }

    fn schemas(&mut self, list: &Value, place: &SchemaPlace) -> std::result::Result<Vec<RuleId>, String> {
        let list = list.as_array().ok_or("must be a list")?;
        Ok(list.iter().enumerate().map(|(index, schema)| self.schema(schema, &place.child(index))).collect())
    }

    fn all(&mut self, rules: impl IntoIterator<Item = Rule>, path: &Name) -> Rule {
        Rule::All(rules.into_iter().map(|rule| self.rules.add(rule, path)).collect())
    }

    fn field(&mut self, fields: &Map<String, Value>, keyword: &str, place: &SchemaPlace) -> RuleId {
        fields.get(keyword).map_or(ANYTHING, |schema| self.schema(schema, &place.child(keyword)))
    }

    fn condition(&mut self, test: &Value, fields: &Map<String, Value>, place: &SchemaPlace) -> Rule {
        let test = self.schema(test, &place.child("if"));
        let cases = [(test, "then"), (self.rules.not(test), "else")].map(|(case, keyword)| {
            let outcome = self.field(fields, keyword, place);
            self.rules.add(Rule::All(vec![case, outcome]), &place.path)
        });
        Rule::Any(cases.into())
    }

    fn values(&mut self, values: &[Value], path: &Name) -> Rule {
        let (composite, plain): (Vec<_>, Vec<_>) =
            values.iter().partition(|value| value.is_array() || value.is_object());
        let plain = Rule::Values(plain.into_iter().cloned().collect());
        if composite.is_empty() {
            return plain;
        }
        let mut options = vec![self.rules.add(plain, path)];
        for value in composite {
            let mut exactly = |value: &Value| {
                let rule = self.values(std::slice::from_ref(value), path);
                self.rules.add(rule, path)
            };
            let mut parts = Vec::new();
            if let Value::Array(items) = value {
                parts.push(Rule::Types(vec![JsonType::Array]));
                parts.push(Rule::Size(JsonType::Array, SizeRange { min: items.len(), max: items.len() }));
                parts.extend(items.iter().enumerate().map(|(index, item)| Rule::Item(index, exactly(item))));
            } else if let Value::Object(fields) = value {
                let order: Vec<Name> = fields.keys().map(|name| name.as_str().into()).collect();
                let named = order.iter().cloned().zip(fields.values().map(exactly)).collect();
                parts.extend([Rule::Types(vec![JsonType::Object]), Rule::Required(order.clone())]);
                parts.push(Rule::Members(Members { order, named, patterns: Vec::new(), others: NOTHING }));
            }
            let rule = self.all(parts, path);
            options.push(self.rules.add(rule, path));
        }
        Rule::Any(options)
    }

    fn tuple(&mut self, first: &Value, rest: Option<&Value>, place: &SchemaPlace) -> RuleOrReason {
        let first = self.schemas(first, place)?;
        let rest = rest.map(|rest| Rule::ItemsFrom(first.len(), self.schema(rest, place)));
        let items = first.into_iter().enumerate().map(|(index, item)| Rule::Item(index, item));
        Ok(self.all(items.chain(rest), &place.path))
    }

    fn contains(&mut self, item: &Value, fields: &Map<String, Value>, place: &SchemaPlace) -> RuleOrReason {
        let (item, least) = (self.schema(item, place), fields.get("minContains").map_or(Ok(1), count)?);
        if fields.contains_key("maxContains") || least > MAX_CONTAINED {
            return Err(format!(
                "cannot be enforced with `maxContains`, or with a `minContains` above {MAX_CONTAINED}"
            ));
        }
        if least != 1 {
            // Putting the items first is only one way to contain them, so an array that breaks this rule may still be
            // valid.
            let first = (0..least).map(|index| Rule::Item(index, item));
            let rule = self.all(first.chain([Rule::Size(JsonType::Array, SizeRange::at_least(least))]), &place.path);
            return Ok(Rule::Doubtful(self.rules.add(rule, &place.path)));
        }
        let none = Rule::ItemsFrom(0, self.rules.not(item));
        let lacking = self.all([Rule::Types(vec![JsonType::Array]), none], &place.path);
        Ok(Rule::Not(self.rules.add(lacking, &place.path)))
    }

    fn members(&mut self, fields: &Map<String, Value>, place: &SchemaPlace) -> RuleOrReason {
        let entries = |keyword| match fields.get(keyword).map(Value::as_object) {
            Some(None) => Err(format!("cannot be read, as `{keyword}` is not an object")),
            entries => Ok(entries.flatten().into_iter().flatten()),
        };
        let others = self.field(fields, "additionalProperties", place);
        let mut members = Members { order: Vec::new(), named: HashMap::new(), patterns: Vec::new(), others };
        for (name, schema) in entries("properties")? {
            let rule = self.schema(schema, &place.child(format_args!("properties/{name}")));
            members.order.push(name.as_str().into());
            members.named.insert(name.as_str().into(), rule);
        }
        for (pattern, schema) in entries("patternProperties")? {
            let rule = self.schema(schema, &place.child(format_args!("patternProperties/{pattern}")));
            let pattern =
                self.rules.patterns.search(pattern).map_err(|reason| format!("has a pattern that {reason}"))?;
            members.patterns.push((pattern, rule));
        }
        Ok(Rule::Members(members))
    }

    fn dependencies(&mut self, dependencies: &Value, place: &SchemaPlace) -> RuleOrReason {
        let mut all = Vec::new();
        for (name, demand) in dependencies.as_object().ok_or("must be an object")? {
            let demand = match demand {
                Value::Array(_) => self.rules.add(Rule::Required(names(demand)?), &place.path),
                schema => self.schema(schema, &place.child(name)),
            };
            let present = [Rule::Types(vec![JsonType::Object]), Rule::Required(vec![name.as_str().into()])];
            let present = self.all(present, &place.path);
            let present = self.rules.add(present, &place.path);
            all.push(Rule::Any(vec![self.rules.not(present), demand]));
        }
        Ok(self.all(all, &place.path))
    }

    /// Which keys count as evaluated is known in advance only if no alternative declares any.
    fn unevaluated(&mut self, others: &Value, fields: &Map<String, Value>, place: &SchemaPlace) -> RuleOrReason {
        if ["anyOf", "oneOf", "if", "dependentSchemas"].iter().any(|keyword| fields.contains_key(*keyword)) {
            return Err("cannot be enforced beside alternatives".into());
        }
        let mut siblings = vec![self.members(fields, place)?];
        for (keyword, value) in fields.iter().filter(|(keyword, _)| *keyword == "allOf" || *keyword == "$ref") {
            siblings.extend(self.keyword(keyword, value, fields, place)?);
        }
        let siblings = self.all(siblings, &place.path);
        let siblings = self.rules.add(siblings, &place.path);
        let others = self.schema(others, &place.child("unevaluatedProperties"));
        let mut evaluated = Members { order: Vec::new(), named: HashMap::new(), patterns: Vec::new(), others };
        for part in self.rules.parts(siblings) {
            match &*self.rules.get(part) {
                Rule::Members(members) => {
                    evaluated.named.extend(members.order.iter().map(|name| (name.clone(), ANYTHING)));
                    evaluated.patterns.extend(members.patterns.iter().map(|&(pattern, _)| (pattern, ANYTHING)));
                }
                Rule::Any(_) | Rule::One(_) => return Err("cannot be enforced beside alternatives".into()),
                _ => {}
            }
        }
        // An `additionalProperties` among the siblings evaluates more keys than these.
        Ok(Rule::Doubtful(self.rules.add(Rule::Members(evaluated), &place.path)))
    }
}
