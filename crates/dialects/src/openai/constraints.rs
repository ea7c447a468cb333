//! Reads structured output in each of the spellings that OpenAI, vLLM and SGLang have for it.

use baton_request::{ApiError, Charge, GenerationSettings, RequestedGrammar, json_text, require};
use baton_text::{Constraint, GrammarSpec};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::json::Unsupported;

/// Adds the constraint that an API has in a field of its own, unless the request has one in another spelling too.
pub fn add_constraint(
    settings: &mut GenerationSettings,
    field: &'static str,
    constraint: Constraint,
) -> Result<(), ApiError> {
    let other =
        settings.grammar.replace(RequestedGrammar { field, spec: constraint.into() }).map_or("", |other| other.field);
    require!(other.is_empty(), field, "cannot be combined with `{other}`");
    Ok(())
}

/// At most one constraint may be given.
#[derive(Default, Deserialize, JsonSchema)]
pub struct Constraints {
    pub response_format: Option<ResponseFormat>,
    pub structured_outputs: Option<StructuredOutputs>,
    /// A JSON schema, or its text.
    pub guided_json: Option<Value>,
    pub guided_regex: Option<String>,
    pub guided_choice: Option<Vec<String>>,
    pub guided_grammar: Option<String>,
    pub guided_whitespace_pattern: Option<String>,
    /// A JSON schema, or its text.
    pub json_schema: Option<Value>,
    pub regex: Option<String>,
    pub ebnf: Option<String>,
    /// Structural tags, or their JSON text.
    pub structural_tag: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub struct ResponseFormat {
    r#type: FormatType,
    json_schema: Option<NamedSchema>,
    /// With `json_object`, as llama.cpp takes it; with `json_schema`, in place of the nested one.
    schema: Option<Value>,
    structures: Option<Value>,
    triggers: Option<Value>,
    format: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
    StructuralTag,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct NamedSchema {
    schema: Value,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct StructuredOutputs {
    /// A JSON schema, or its text.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// Lark or GBNF.
    grammar: Option<String>,
    structural_tag: Option<Value>,
    /// A regex for the whitespace between JSON tokens. By default that is bounded.
    whitespace_pattern: Option<String>,
    disable_any_whitespace: Option<bool>,
    #[serde(default, rename = "disable_additional_properties")]
    #[schemars(skip)]
    _disable_additional_properties: Unsupported,
}

impl ResponseFormat {
    fn into_constraint(self) -> Result<Option<Constraint>, ApiError> {
        Ok(match (self.r#type, self.json_schema.map(|named| named.schema).or(self.schema)) {
            (FormatType::Text, _) => None,
            (FormatType::JsonObject | FormatType::JsonSchema, Some(schema)) => Some(Constraint::JsonSchema(schema)),
            (FormatType::JsonObject, None) => Some(Constraint::JsonObject),
            (FormatType::JsonSchema, None) => {
                return Err(ApiError::invalid("response_format.json_schema", "is required"));
            }
            (FormatType::StructuralTag, _) => {
                let fields = [("structures", self.structures), ("triggers", self.triggers), ("format", self.format)];
                let present = fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
                Some(Constraint::StructuralTag(Map::from_iter(present).into()))
            }
        })
    }
}

impl Constraints {
    pub fn into_grammar(self, memory: &Charge) -> Result<Option<RequestedGrammar>, ApiError> {
        use Constraint::{Choice, Grammar as Rules, JsonObject, JsonSchema, Regex, StructuralTag};
        let outputs = self.structured_outputs.unwrap_or_default();
        let spellings = [
            ("response_format", self.response_format.map_or(Ok(None), ResponseFormat::into_constraint)?),
            ("structured_outputs.json", outputs.json.map(JsonSchema)),
            ("structured_outputs.json_object", (outputs.json_object == Some(true)).then_some(JsonObject)),
            ("structured_outputs.regex", outputs.regex.map(Regex)),
            ("structured_outputs.choice", outputs.choice.map(Choice)),
            ("structured_outputs.grammar", outputs.grammar.map(Rules)),
            ("structured_outputs.structural_tag", outputs.structural_tag.map(StructuralTag)),
            ("guided_json", self.guided_json.map(JsonSchema)),
            ("guided_regex", self.guided_regex.map(Regex)),
            ("guided_choice", self.guided_choice.map(Choice)),
            ("guided_grammar", self.guided_grammar.map(Rules)),
            ("json_schema", self.json_schema.map(JsonSchema)),
            ("regex", self.regex.map(Regex)),
            ("ebnf", self.ebnf.map(Rules)),
            ("structural_tag", self.structural_tag.map(StructuralTag)),
        ];
        let mut given = spellings.into_iter().filter_map(|(field, constraint)| Some((field, constraint?)));
        let Some((field, constraint)) = given.next() else { return Ok(None) };
        let other = given.next().map_or("", |(other, _)| other);
        require!(other.is_empty(), field, "cannot be combined with `{other}`");
        let constraint = match constraint {
            JsonSchema(Value::String(text)) => JsonSchema(json_text(field, &text, memory)?),
            StructuralTag(Value::String(text)) => StructuralTag(json_text(field, &text, memory)?),
            constraint => constraint,
        };
        let whitespace = match outputs.disable_any_whitespace {
            Some(true) => Some(String::new()),
            _ => outputs.whitespace_pattern.or(self.guided_whitespace_pattern),
        };
        Ok(Some(RequestedGrammar { field, spec: GrammarSpec { constraint, whitespace, reasoning: None } }))
    }
}
