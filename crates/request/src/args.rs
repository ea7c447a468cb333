//! The flags that decide how requests are prepared, and how large they may be.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use baton_protocol::LogprobsMode;
use baton_text::{Formats, ReasoningFormat, ToolFormat};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::json::Alternatives;

#[derive(Clone, Debug, clap::Args)]
pub struct RequestArgs {
    /// A Jinja chat template to use in place of the model's
    #[arg(long, env = "BATON_CHAT_TEMPLATE", value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Variables for the chat template, as a JSON object; a request's own take precedence
    #[arg(long, env = "BATON_DEFAULT_CHAT_TEMPLATE_KWARGS", value_name = "JSON")]
    pub default_chat_template_kwargs: Option<serde_json::Map<String, serde_json::Value>>,
    /// How the model writes tool calls: hermes, qwen3_coder, harmony, response_template and others [default: as its template does]
    #[arg(long, env = "BATON_TOOL_CALL_PARSER", value_name = "FORMAT")]
    pub tool_call_parser: Option<ParserChoice<ToolFormat>>,
    /// How the model marks reasoning: think, mistral, gemma4, harmony and others [default: as its template does]
    #[arg(long, env = "BATON_REASONING_PARSER", value_name = "FORMAT")]
    pub reasoning_parser: Option<ParserChoice<ReasoningFormat>>,
    /// --chat-template for single models, where several are served
    #[arg(long, env = "BATON_MODEL_CHAT_TEMPLATE", value_delimiter = ',', value_name = "MODEL=FILE")]
    pub model_chat_template: Vec<ForModel<PathBuf>>,
    /// --tool-call-parser for single models
    #[arg(long, env = "BATON_MODEL_TOOL_CALL_PARSER", value_delimiter = ',', value_name = "MODEL=FORMAT")]
    pub model_tool_call_parser: Vec<ForModel<ParserChoice<ToolFormat>>>,
    /// --reasoning-parser for single models
    #[arg(long, env = "BATON_MODEL_REASONING_PARSER", value_delimiter = ',', value_name = "MODEL=FORMAT")]
    pub model_reasoning_parser: Vec<ForModel<ParserChoice<ReasoningFormat>>>,
    /// Accept a chat template sent with a request
    #[arg(long, env = "BATON_TRUST_REQUEST_CHAT_TEMPLATE")]
    pub trust_request_chat_template: bool,
    /// Hosts that images, videos and audio may be fetched from, as HOST or HOST:PORT [default: none, only data URLs]
    #[arg(long, env = "BATON_ALLOW_IMAGE_HOSTS", value_delimiter = ',', value_name = "LIST")]
    pub allow_image_hosts: Vec<String>,
    /// Most alternatives that a request may have listed for each token; -1 allows the whole vocabulary
    #[arg(long, env = "BATON_MAX_LOGPROBS", default_value = "128", value_name = "N", allow_negative_numbers = true)]
    pub max_logprobs: Alternatives,
    /// Take logprobs from the raw logits, after penalties and temperature, or after top-k, top-p and min-p too [default: scaled on /generate, raw elsewhere]
    #[arg(long, env = "BATON_LOGPROBS_MODE", value_name = "MODE", value_parser = logprobs_mode())]
    pub logprobs_mode: Option<LogprobsMode>,
    /// Add routed experts to each choice of chat, completions and /inference/v1/generate, if the model has experts
    #[arg(long, env = "BATON_ENABLE_RETURN_ROUTED_EXPERTS")]
    pub enable_return_routed_experts: bool,
    /// Largest request body or gRPC message
    #[arg(long, env = "BATON_MAX_BODY_BYTES", default_value_t = 32 << 20, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(1024..=1 << 30))]
    pub max_body_bytes: usize,
    /// Memory that open requests may hold together; one may hold half [default: 32 largest bodies, at least 1 GiB]
    #[arg(long, env = "BATON_REQUEST_MEMORY_BYTES", value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(16 << 20..=1 << 44))]
    request_memory_bytes: Option<usize>,
}

/// The first and the last name are vLLM's.
fn logprobs_mode() -> impl TypedValueParser<Value = LogprobsMode> {
    PossibleValuesParser::new(["raw_logprobs", "scaled_logprobs", "processed_logprobs"]).map(|name| match &*name {
        "scaled_logprobs" => LogprobsMode::Scaled,
        "processed_logprobs" => LogprobsMode::Processed,
        _ => LogprobsMode::Raw,
    })
}

impl RequestArgs {
    pub fn request_memory_bytes(&self) -> usize {
        self.request_memory_bytes.unwrap_or(32 * self.max_body_bytes.max(32 << 20))
    }

    /// The formats that the flags name for this model, or else those that were `found` in its template.
    pub fn formats_of(&self, model: &str, found: Formats) -> Formats {
        let (tools, reasoning) = self.parsers_of(model);
        let tools = tools.and_then(ParserChoice::format).or(found.tools);
        let reasoning = reasoning.and_then(ParserChoice::format).or(found.reasoning);
        // The calls of a format with channels cannot be read without them.
        Formats { tools, reasoning: tools.and_then(ToolFormat::reasoning).or(reasoning) }
    }

    /// Whether the flags ask for the model's response template, or `None` if they name no parser.
    pub fn wants_response_template(&self, model: &str) -> Option<bool> {
        let (tools, reasoning) = self.parsers_of(model);
        tools.map(|it| it.format().is_none()).or(reasoning.map(|it| it.format().is_none()))
    }

    fn parsers_of(&self, model: &str) -> (Option<ParserChoice<ToolFormat>>, Option<ParserChoice<ReasoningFormat>>) {
        (
            ForModel::find(&self.model_tool_call_parser, model).copied().or(self.tool_call_parser),
            ForModel::find(&self.model_reasoning_parser, model).copied().or(self.reasoning_parser),
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ParserChoice<T> {
    Format(T),
    /// The checkpoint's own description of its answers.
    ResponseTemplate,
}

impl<T> ParserChoice<T> {
    fn format(self) -> Option<T> {
        if let Self::Format(format) = self { Some(format) } else { None }
    }
}

impl<T: FromStr> FromStr for ParserChoice<T> {
    type Err = T::Err;

    fn from_str(name: &str) -> Result<Self, T::Err> {
        match name {
            "response_template" | "hf" => Ok(Self::ResponseTemplate),
            _ => name.parse().map(Self::Format),
        }
    }
}

/// A flag's value for the model of one served name, and for its adapters.
#[derive(Clone, Debug)]
pub struct ForModel<T> {
    pub model: String,
    pub value: T,
}

impl<T> ForModel<T> {
    pub fn find<'a>(settings: &'a [Self], model: &str) -> Option<&'a T> {
        settings.iter().rfind(|setting| setting.model == model).map(|setting| &setting.value)
    }
}

impl<T: FromStr<Err: Display>> FromStr for ForModel<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, value) = text.split_once('=').ok_or("expected a model's served name, `=`, and the value")?;
        Ok(Self { model: model.to_owned(), value: value.parse().map_err(|error: T::Err| error.to_string())? })
    }
}
