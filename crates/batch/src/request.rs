//! One line of the input: the request that it holds, or what is wrong with it.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// This is twice the largest body that a router takes by default.
pub const MAX_LINE_BYTES: usize = 64 << 20;
const MAX_QUOTED_CHARS: usize = 100;

/// The routes that only compute an answer. A file must not be able to abort requests or change the cluster.
const ROUTES: [&str; 15] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/rerank",
    "/v2/rerank",
    "/v1/score",
    "/classify",
    "/tokenize",
    "/detokenize",
    "/inference/v1/generate",
    "/generate",
    "/encode",
];

/// An object's fields as they were written, so that no number is rounded and no schema is reordered.
pub type RawFields<'a> = BTreeMap<String, &'a RawValue>;

pub struct LineRequest<'a> {
    pub custom_id: String,
    pub route: &'static str,
    pub body: RawFields<'a>,
}

#[derive(Debug)]
pub struct LineError {
    pub code: &'static str,
    pub message: String,
}

#[derive(Debug)]
pub struct BadLine {
    pub custom_id: Option<String>,
    pub error: LineError,
}

impl LineError {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl From<LineError> for BadLine {
    fn from(error: LineError) -> Self {
        Self { custom_id: None, error }
    }
}

impl BadLine {
    pub fn too_long() -> Self {
        LineError::new("line_too_long", format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20)).into()
    }

    /// The error has no `custom_id`, or a reader that collects results by id would lose that of the first line.
    pub fn duplicate(custom_id: &str, first_line: u64) -> Self {
        let message = format!("line {first_line} already has the custom_id {}", quoted(custom_id));
        LineError::new("duplicate_custom_id", message).into()
    }
}

impl<'a> LineRequest<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, BadLine> {
        let fields = fields_of(line)?;
        let Some(custom_id) = text(&fields, "custom_id").filter(|id| !id.is_empty()) else {
            return Err(LineError::new("invalid_custom_id", "`custom_id` must be a string that is not empty").into());
        };
        match route_of(&fields).and_then(|route| Ok((route, body_of(&fields)?))) {
            Ok((route, body)) => Ok(Self { custom_id, route, body }),
            Err(error) => Err(BadLine { custom_id: Some(custom_id), error }),
        }
    }
}

pub fn custom_id_of<'a>(parsed: &'a Result<LineRequest, BadLine>) -> Option<&'a str> {
    match parsed {
        Ok(request) => Some(&request.custom_id),
        Err(bad) => bad.custom_id.as_deref(),
    }
}

fn fields_of(line: &[u8]) -> Result<RawFields<'_>, LineError> {
    let line = str::from_utf8(line).map_err(|error| {
        let message = format!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1);
        LineError::new("invalid_encoding", message)
    })?;
    serde_json::from_str(line).map_err(|error| {
        // The parser's own message counts this line as line 1, and may quote all of it.
        let cause = if line.contains('\r') {
            ", and end in LF or CRLF, not in CR alone".to_owned()
        } else if error.is_data() {
            String::new()
        } else {
            format!(": {}", error.to_string().replace(" at line 1 column ", " at column "))
        };
        LineError::new("invalid_json_line", format!("each line must be one whole JSON object{cause}"))
    })
}

fn text(fields: &RawFields, name: &str) -> Option<String> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

fn route_of(fields: &RawFields) -> Result<&'static str, LineError> {
    let is_post = text(fields, "method").is_some_and(|method| method.eq_ignore_ascii_case("POST"));
    if fields.contains_key("method") && !is_post {
        return Err(LineError::new("invalid_method", "`method` must be POST"));
    }
    // Azure's files leave out the version, and some routes are served both with and without it.
    fn bare(path: &str) -> &str {
        path.trim_matches('/').trim_start_matches("v1/")
    }
    let url = text(fields, "url");
    let route = url.as_deref().and_then(|url| ROUTES.into_iter().find(|route| bare(route) == bare(url)));
    route.ok_or_else(|| {
        let found = url.map(|url| format!(" is {}, but", quoted(&url))).unwrap_or_default();
        LineError::new("invalid_url", format!("`url`{found} must be one of {}", ROUTES.join(", ")))
    })
}

fn body_of<'a>(fields: &RawFields<'a>) -> Result<RawFields<'a>, LineError> {
    let body: Option<RawFields> = fields.get("body").and_then(|&body| serde_json::from_str(body.get()).ok());
    let body = body.ok_or_else(|| LineError::new("invalid_body", "`body` must be a JSON object"))?;
    // A router reads 1 and "true" as true too.
    if body.get("stream").is_some_and(|stream| !["false", "null", "0", "\"false\""].contains(&stream.get())) {
        return Err(LineError::new("invalid_body", "a batch cannot stream; remove `body.stream`"));
    }
    Ok(body)
}

fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(MAX_QUOTED_CHARS).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_may_lack_its_version_and_the_body_stays_as_it_was_written() {
        let body = r#"{"seed":18446744073709551615,"stream":false,"x":{"b": 1.10, "a": "\ud83d"}}"#;
        for (url, route) in [("chat/completions/", "/v1/chat/completions"), ("/v1/tokenize", "/tokenize")] {
            let line = format!(r#"{{"custom_id": "a", "url": "{url}", "body": {body}}}"#);
            let request = LineRequest::parse(line.as_bytes()).unwrap();
            assert_eq!((request.route, serde_json::to_string(&request.body).unwrap().as_str()), (route, body));
        }
    }
}
