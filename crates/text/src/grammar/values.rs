//! Writes the grammar of a call's arguments, in the formats where they are not JSON. It works from a simplified schema.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::InputGrammar;
use super::input::{quoted_input, unquoted_input};
use super::lark::{Lark, one_of};
use super::refusal::{invalid, unsupported_in_format};
use super::unquoted::string_demands;
use crate::Result;
use crate::output::calls::literal::is_name_char;
use crate::output::calls::spell;
use crate::output::calls::syntax::{ArgumentSyntax, ArgumentTags, GEMMA_QUOTE, MAX_NAME_BYTES, MINIMAX_MARK};

/// A key that the schema does not list.
const OTHER_KEY: &str = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/";
/// A parser takes unquoted text for a number, a list or an object if it starts like this and the schema allows one.
const NOT_LIKE_JSON: &str = r"/\s*(?:[^-0-9\[{(\s](?s:.*))?/";
const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// One of the things that a schema allows.
#[derive(Clone, Copy)]
enum ValueOption<'a> {
    Constant(&'a Value),
    /// A type, and the schema that has its keywords.
    Typed(&'a str, &'a Value),
}

impl ValueOption<'_> {
    fn is_string(&self) -> bool {
        matches!(self, Self::Constant(Value::String(_)) | Self::Typed("string", _))
    }
}

/// Refuses a name that the parser would not read back.
pub(super) fn check_name(name: &str, syntax: ArgumentSyntax, is_key: bool) -> Result<()> {
    let is_readable = |c: char| match syntax {
        ArgumentSyntax::Python => is_name_char(c),
        ArgumentSyntax::Gemma if ":,{}'".contains(c) => false,
        _ => !"<>\"`".contains(c) && (!c.is_whitespace() || is_key && c == ' '),
    };
    let is_plain = name.chars().all(is_readable) && name.trim() == name && !name.starts_with('/');
    if !is_plain || name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(invalid(format!("the name `{name}` cannot be written in this model's format of calls")));
    }
    Ok(())
}

pub(super) struct ArgumentGrammar<'a, 'lark> {
    lark: &'a mut Lark<'lark>,
    syntax: ArgumentSyntax,
    root: &'a Value,
    /// The grammar of a custom tool's one string.
    input: Option<&'a InputGrammar>,
    /// The rule of each schema that has been met, by its text. A recursive schema finds its own rule here.
    rules: HashMap<String, String>,
}

impl<'a, 'lark> ArgumentGrammar<'a, 'lark> {
    pub fn write(
        lark: &'a mut Lark<'lark>,
        syntax: ArgumentSyntax,
        root: &'a Value,
        input: Option<&'a InputGrammar>,
    ) -> Result<String> {
        let mut grammar = Self { lark, syntax, root, input, rules: HashMap::new() };
        let objects = grammar.options(root).into_iter().filter_map(|option| match option {
            ValueOption::Typed("object", schema) => Some(grammar.members(schema, true)),
            ValueOption::Constant(Value::Object(_)) => {
                Some(Err(unsupported_in_format("`const` or `enum` on all the arguments")))
            }
            _ => None,
        });
        one_of(objects)
    }

    fn options(&self, schema: &'a Value) -> Vec<ValueOption<'a>> {
        if let Some(target) = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?)) {
            return self.options(target);
        }
        let types = match (&schema["anyOf"], &schema["enum"], &schema["type"]) {
            (Value::Array(schemas), ..) => return schemas.iter().flat_map(|schema| self.options(schema)).collect(),
            (_, Value::Array(constants), _) => return constants.iter().map(ValueOption::Constant).collect(),
            (.., Value::Array(types)) => types.iter().filter_map(Value::as_str).collect(),
            (.., Value::String(name)) => vec![name.as_str()],
            _ if *schema == false => Vec::new(),
            _ => TYPES.into(),
        };
        let expand = |name| match name {
            "boolean" => vec![ValueOption::Constant(&Value::Bool(true)), ValueOption::Constant(&Value::Bool(false))],
            "null" => vec![ValueOption::Constant(&Value::Null)],
            _ => vec![ValueOption::Typed(name, schema)],
        };
        types.into_iter().flat_map(expand).collect()
    }

    /// The text that ends every value, and the mark that no string may hold unless its format has escapes.
    fn value_end(&self) -> (String, Option<&'static str>) {
        match self.syntax {
            ArgumentSyntax::Tagged(tags) => {
                ([tags.value_ends[0], tags.after_value].concat(), tags.value_ends.last().copied())
            }
            ArgumentSyntax::Nested => (format!("{MINIMAX_MARK}</"), Some(MINIMAX_MARK)),
            ArgumentSyntax::Gemma => (String::new(), Some(GEMMA_QUOTE)),
            _ => (String::new(), None),
        }
    }

    fn separator(&self) -> &'static str {
        match self.syntax {
            ArgumentSyntax::Gemma => "\",\"",
            ArgumentSyntax::Python => "\", \"",
            _ => "",
        }
    }

    /// Matches a value and its end. With tags, it starts with the end of the key if that shows the value's type.
    fn value(&mut self, schema: &'a Value) -> Result<String> {
        let text = schema.to_string();
        if let Some(rule) = self.rules.get(&text) {
            return Ok(rule.clone());
        }
        let (rule, place) = self.lark.reserve_rule();
        self.rules.insert(text, rule.clone());

        let mut options = self.options(schema);
        let (end, forbidden) = self.value_end();
        options.retain(|option| match (option, forbidden) {
            (ValueOption::Constant(Value::String(text)), Some(mark)) => !text.contains(mark),
            _ => true,
        });
        let tags = if let ArgumentSyntax::Tagged(tags) = self.syntax { Some(tags) } else { None };
        let shows_type = tags.map_or(!matches!(self.syntax, ArgumentSyntax::Nested), |it| it.json_key_end.is_some());
        let is_bare = |option: &ValueOption| match option {
            ValueOption::Typed(_, schema) => schema.as_object().is_none_or(|keywords| keywords.len() <= 1),
            ValueOption::Constant(value) => value.is_null() || value.is_boolean() || value.is_string(),
        };
        let is_like_json = |option: &ValueOption| {
            !option.is_string() && !matches!(option, ValueOption::Constant(Value::Null | Value::Bool(_)))
        };
        // If nothing narrows any of the types, then any text is valid however it is read.
        let has_text = options.iter().any(|option| matches!(option, ValueOption::Typed("string", _)));
        let is_any_text = !shows_type && has_text && options.iter().all(is_bare);
        let is_ambiguous = !shows_type && !is_any_text && options.iter().any(is_like_json);
        if is_any_text {
            let has_elements = |option: &ValueOption| matches!(option, ValueOption::Typed("array" | "object", _));
            options.retain(|option| option.is_string() || tags.is_none() && has_elements(option));
        }

        let (strings, others): (Vec<_>, Vec<_>) = options.into_iter().partition(ValueOption::is_string);
        let mut bodies = Vec::new();
        for (options, key_end) in [(strings, tags.map(|it| it.key_end)), (others, tags.and_then(|it| it.json_key_end))]
        {
            let lead = self.lark.literal(key_end.filter(|_| shows_type).unwrap_or_default());
            if !options.is_empty() {
                let options = one_of(options.into_iter().map(|option| self.option(option, &end, is_ambiguous)))?;
                bodies.push(Ok(format!("{lead} {options}")));
            }
        }
        self.lark.define_rule(place, &one_of(bodies)?);
        Ok(rule)
    }

    fn option(&mut self, option: ValueOption<'a>, end: &str, is_ambiguous: bool) -> Result<String> {
        use ArgumentSyntax::{Gemma, Nested, Python, Tagged};
        let (name, schema) = match option {
            ValueOption::Constant(value) => return Ok(self.lark.literal(&(spell::value(self.syntax, value) + end))),
            ValueOption::Typed(name, schema) => (name, schema),
        };
        let bracket = |syntax, [open, close]: [char; 2], inside: String| match syntax {
            Nested => inside,
            _ => format!("\"{open}\" {inside} \"{close}\""),
        };
        if let (Some(input), Python) = (self.input, self.syntax) {
            return quoted_input(self.lark, input);
        }
        let value = match (name, self.syntax) {
            ("string", Gemma | Nested | Tagged(_)) => {
                let mut demands = string_demands(schema, self.value_end().1)?;
                demands.extend(is_ambiguous.then(|| NOT_LIKE_JSON.into()));
                demands.extend(self.input.map(|input| unquoted_input(self.lark, input)).transpose()?);
                let quote = if let Gemma = self.syntax { GEMMA_QUOTE } else { "" };
                let text = self.lark.text_before(&demands, &[quote, end].concat());
                return Ok(format!("{} {text}", self.lark.literal(quote)));
            }
            ("array", Gemma | Nested | Python) => bracket(self.syntax, ['[', ']'], self.items(schema)?),
            ("object", Gemma | Nested | Python) => bracket(self.syntax, ['{', '}'], self.members(schema, false)?),
            _ => {
                let mut alone = if schema.is_object() { schema.clone() } else { json!({}) };
                alone["type"] = name.into();
                if alone.to_string().contains("\"$ref\"")
                    && let Some(definitions) = self.root.get("$defs")
                {
                    alone["$defs"] = definitions.clone();
                }
                self.lark.simple_json(alone)?
            }
        };
        Ok(format!("{value} {}", self.lark.literal(end)))
    }

    fn items(&mut self, schema: &'a Value) -> Result<String> {
        let count = |keyword: &str| schema[keyword].as_u64().map(|count| count as usize);
        let (least, most, separator) = (count("minItems").unwrap_or(0), count("maxItems"), self.separator());
        let rest = schema.get("items").unwrap_or(&Value::Bool(true));
        let mut first: Vec<_> = schema["prefixItems"].as_array().into_iter().flatten().collect();
        // The first item differs from the others, in having no separator before it.
        if first.is_empty() {
            first.push(rest);
        }
        let mut tail = String::from("\"\"");
        if *rest != false && most.is_none_or(|most| most > first.len()) {
            let most = most.map(|most| (most - first.len()).to_string()).unwrap_or_default();
            tail = format!("({separator} {}){{{},{most}}}", self.item(rest)?, least.saturating_sub(first.len()));
        }
        for (index, item) in first.into_iter().enumerate().rev() {
            tail = if *item == false || most.is_some_and(|most| index >= most) {
                "\"\"".into()
            } else {
                let (lead, optional) = (if index > 0 { separator } else { "" }, if index < least { "" } else { "?" });
                let body = format!("({lead} {} {tail}){optional}", self.item(item)?);
                self.lark.rule("", &body)
            };
        }
        Ok(tail)
    }

    fn item(&mut self, schema: &'a Value) -> Result<String> {
        match self.syntax {
            ArgumentSyntax::Nested => self.member(Some("item"), schema, false),
            _ => self.value(schema),
        }
    }

    /// An object has other keys than its listed ones only if it lists none.
    fn members(&mut self, schema: &'a Value, is_call: bool) -> Result<String> {
        let mut listed: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        let of_keys = if listed.is_empty() { "patternProperties" } else { "minProperties" };
        if let Some(keyword) = [of_keys, "minProperties", "maxProperties"].iter().find(|it| !schema[**it].is_null()) {
            return Err(unsupported_in_format(&format!("`{keyword}`")));
        }
        let (separator, others) = (self.separator(), schema.get("additionalProperties").unwrap_or(&Value::Bool(true)));
        if listed.is_empty() && *others != false {
            let member = self.member(None, others, is_call)?;
            let member = self.lark.rule("", &member);
            return Ok(format!("({member} ({separator} {member})*)?"));
        } else if let ArgumentSyntax::Gemma = self.syntax {
            // Its template sorts the keys, so the model does.
            listed.sort_by_key(|(key, _)| key.to_lowercase());
        }
        // These match the remaining members, where they are the first ones and where they follow another.
        let (mut first, mut later) = (String::from("\"\""), String::from("\"\""));
        for (key, value) in listed.into_iter().rev().filter(|(_, value)| **value != false) {
            let member = self.member(Some(key), value, is_call)?;
            let present = self.lark.rule("", &format!("{member} {later}"));
            let is_required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
            let or = |absent: &str| if is_required { String::new() } else { format!("| {absent}") };
            first = self.lark.rule("", &format!("{present} {}", or(&first)));
            later = self.lark.rule("", &format!("{separator} {present} {}", or(&later)));
        }
        Ok(first)
    }

    /// Without a `key`, matches any plain one.
    fn member(&mut self, key: Option<&str>, schema: &'a Value, is_call: bool) -> Result<String> {
        let value = self.value(schema)?;
        let between = |before: &str, after: &str| match key {
            Some(key) => self.lark.literal(&[before, key, after].concat()),
            None => format!("{} {OTHER_KEY} {}", self.lark.literal(before), self.lark.literal(after)),
        };
        let member = match (self.syntax, key) {
            (ArgumentSyntax::Python, Some(key)) if !is_call => {
                return Ok(format!("{} {value}", self.lark.literal(&format!("{}: ", json!(key)))));
            }
            (ArgumentSyntax::Python, None) if !is_call => format!("{} {value}", between("\"", "\": ")),
            (ArgumentSyntax::Python, _) => format!("{} {value}", between("", "=")),
            (ArgumentSyntax::Tagged(ArgumentTags { key_start, key_end, json_key_end, .. }), _) => {
                format!("{} {value}", between(key_start, if json_key_end.is_some() { "" } else { key_end }))
            }
            (ArgumentSyntax::Nested, _) => {
                format!("{} {value} {}", between(&format!("{MINIMAX_MARK}<"), ">"), between("", ">"))
            }
            _ => format!("{} {value}", between("", ":")),
        };
        key.map_or(Ok(()), |key| check_name(key, self.syntax, true)).map(|()| member)
    }
}
