//! Reads the content blocks of a request, and turns those that a model only reads into the parts of a chat message.

use baton_request::{ApiError, require};
use serde_json::{Value, json};

/// A content block, with the path that names it in errors. A plain string counts as a block of text.
pub struct InputBlock {
    value: Value,
    pub path: String,
}

/// What a user, a tool or the system prompt shows the model.
pub enum InputPart {
    Text(String),
    ImageUrl(String),
}

impl InputPart {
    pub fn into_json(self) -> Value {
        let (kind, value) = match self {
            Self::Text(text) => ("text", Value::String(text)),
            Self::ImageUrl(url) => ("image_url", Value::from_iter([("url", url)])),
        };
        Value::from_iter([("type", json!(kind)), (kind, value)])
    }
}

/// Reads a `content`, which is a string or a list of blocks.
pub fn read_blocks(content: Value, path: &str) -> Result<impl Iterator<Item = InputBlock>, ApiError> {
    let blocks = match content {
        Value::Array(blocks) => blocks,
        Value::String(_) => vec![content],
        _ => return Err(ApiError::invalid(path, "must be a string or a list of blocks")),
    };
    Ok(blocks.into_iter().enumerate().map(move |(index, value)| {
        let value =
            if value.is_string() { Value::from_iter([("type", json!("text")), ("text", value)]) } else { value };
        InputBlock { value, path: format!("{path}[{index}]") }
    }))
}

impl InputBlock {
    pub fn kind(&self) -> &str {
        self.value["type"].as_str().unwrap_or_default()
    }

    /// Gives null if the block lacks the field.
    pub fn take(&mut self, field: &str) -> Value {
        self.value.get_mut(field).map(Value::take).unwrap_or_default()
    }

    pub fn text(&mut self, field: &str) -> Result<String, ApiError> {
        match self.take(field) {
            Value::String(text) => Ok(text),
            _ => Err(ApiError::invalid(format!("{}.{field}", self.path), "must be a string")),
        }
    }

    /// Makes the error for a block that is not of the `allowed` types.
    pub fn misplaced(&self, allowed: &str) -> ApiError {
        ApiError::invalid(format!("{}.type", self.path), format_args!("must be {allowed}, not `{}`", self.kind()))
    }

    /// Adds the parts of the blocks in this block's `content`, if it has any.
    pub fn add_inner_parts(&mut self, parts: &mut Vec<InputPart>) -> Result<(), ApiError> {
        match self.take("content") {
            Value::Null => Ok(()),
            content => read_blocks(content, &format!("{}.content", self.path))?.try_for_each(|it| it.add_parts(parts)),
        }
    }

    pub fn add_parts(mut self, parts: &mut Vec<InputPart>) -> Result<(), ApiError> {
        let cites = self.value["citations"]["enabled"] == true;
        require!(!cites, format!("{}.citations", self.path), "are not supported");
        match self.kind() {
            "text" => parts.push(InputPart::Text(self.text("text")?)),
            "image" => parts.push(InputPart::ImageUrl(self.source().image_url()?)),
            // Every tool is in the prompt from the start, so there is nothing to load.
            "tool_reference" => parts.push(InputPart::Text(self.text("tool_name")?)),
            "search_result" => {
                self.add_headings(["title", "source"], parts);
                self.add_inner_parts(parts)?;
            }
            "document" => {
                self.add_headings(["title", "context"], parts);
                let mut source = self.source();
                match source.kind() {
                    "text" => parts.push(InputPart::Text(source.text("data")?)),
                    "content" => source.add_inner_parts(parts)?,
                    _ => return Err(source.misplaced("`text` or `content` (send a PDF's text or its pages as images)")),
                }
            }
            _ => return Err(self.misplaced("`text`, `image`, `document`, `search_result` or a user's `tool_result`")),
        }
        Ok(())
    }

    fn add_headings(&mut self, fields: [&str; 2], parts: &mut Vec<InputPart>) {
        parts.extend(fields.into_iter().filter_map(|field| self.text(field).ok()).map(InputPart::Text));
    }

    fn source(&mut self) -> Self {
        Self { value: self.take("source"), path: format!("{}.source", self.path) }
    }

    fn image_url(mut self) -> Result<String, ApiError> {
        match self.kind() {
            // An image's format is read from its bytes.
            "base64" => Ok(format!("data:;base64,{}", self.text("data")?)),
            "url" => self.text("url"),
            _ => Err(self.misplaced("`base64` or `url`")),
        }
    }
}
