//! Chat templates, rendered as transformers renders them.

mod formats;
mod history;
mod instructions;
mod jinja;
mod media;
mod messages;
mod sources;
mod tojson;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::formats::Formats;
use self::instructions::LateRoles;
use self::jinja::Jinja;
pub use self::media::{ChatMedia, VIDEO_STAND_IN};
use self::messages::{ArgumentForm, TemplateSupport};
use crate::{Error, ReasoningFormat, Result, TextFiles, ToolFormat};

/// Marks where the last message's text ends, whatever the template puts after it. The space shows whether it trims.
const OPEN_END: &str = "BATON_MESSAGE_CONTINUES_HERE ";
const PYTHON_TOOLS: &str = "python_tools";
/// MiniJinja recurses once for each operator in a chain. Only the pages that are touched cost memory.
const PARSER_STACK_BYTES: usize = 512 << 20;

/// A conversation as an OpenAI client sends it. `render` checks and normalizes the messages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chat<'a> {
    pub messages: &'a [Value],
    /// Each tool is `{"type": "function", "function": {…}}`.
    pub tools: &'a [Value],
    pub add_generation_prompt: bool,
    /// Leave the last message open. This overrides `add_generation_prompt`.
    pub continue_final_message: bool,
    /// More variables for the template, such as `enable_thinking` and `documents`.
    pub kwargs: Option<&'a Map<String, Value>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rendered {
    /// The text has its own special tokens, so encode it without adding any.
    pub text: String,
    /// The text has the template's placeholder for each of these.
    pub media: ChatMedia,
}

/// A parsed template, which is cheap to clone. Making one runs none of it.
#[derive(Clone)]
pub struct ChatTemplate {
    plain: Arc<ParsedTemplate>,
    /// Some models keep a second template for requests with tools.
    with_tools: Arc<ParsedTemplate>,
}

impl ChatTemplate {
    /// The model's own template, if it has one.
    pub fn from_files(files: &TextFiles) -> Result<Option<Self>> {
        let sources = sources::templates(files)?;
        if sources.is_empty() {
            return Ok(None);
        }
        Self::from_sources(&sources, files).map(Some).map_err(|error| match error {
            Error::Template(reason) => {
                Error::file("the model's chat template", format!("{reason}; mend it, or give one with --chat-template"))
            }
            error => error,
        })
    }

    /// Parses another template than the model's, with the model's special tokens.
    pub fn from_source(source: &str, files: &TextFiles) -> Result<Self> {
        let source = source.trim_start_matches('\u{feff}');
        Self::from_sources(&BTreeMap::from([(sources::DEFAULT.into(), source.into())]), files)
    }

    /// Checks that the model's template, or one to replace it, parses. Unlike the constructors, this cannot overflow
    /// the stack.
    pub fn check(replacement: Option<&str>, files: &TextFiles) -> Result<()> {
        let parse = || match replacement {
            Some(source) => Self::from_source(source, files).map(drop),
            None => Self::from_files(files).map(drop),
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
            let thread = thread.map_err(|error| Error::Template(error.to_string()))?;
            thread.join().unwrap_or_else(|_| Err(Error::Template("the parser failed on it".into())))
        })
    }

    fn from_sources(sources: &BTreeMap<String, String>, files: &TextFiles) -> Result<Self> {
        let tokens = files.special_tokens()?;
        let video_token = files.json("config.json")?["video_token_id"].is_u64();
        let compile = |name| {
            sources.get(name).map(|source| ParsedTemplate::new(source, &tokens, video_token).map(Arc::new)).transpose()
        };
        let plain = compile(sources::DEFAULT)?
            .ok_or_else(|| Error::Template(format!("none of {:?} is named `default`", sources.keys())))?;
        Ok(Self { with_tools: compile(sources::WITH_TOOLS)?.unwrap_or_else(|| plain.clone()), plain })
    }

    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let template = if chat.tools.is_empty() { &self.plain } else { &self.with_tools };
        // Most templates take a call's arguments as an object, but some add them to a string.
        template.render(chat, ArgumentForm::Parsed).or_else(|error| {
            let has_calls = chat.messages.iter().any(|message| message["tool_calls"].is_array());
            match error {
                Error::Template(_) if has_calls => (template.render(chat, ArgumentForm::Text))
                    .or_else(|_| template.render(chat, ArgumentForm::Objects))
                    .map_err(|_| error),
                _ => Err(error),
            }
        })
    }

    /// Whether the chat's prompt would be the same without its tools.
    pub fn ignores_tools(&self, chat: &Chat) -> bool {
        let with_tools_only = Self { plain: self.with_tools.clone(), ..self.clone() };
        let bare = with_tools_only.render(&Chat { tools: &[], ..*chat });
        !chat.tools.is_empty() && bare.is_ok() && bare == self.render(chat)
    }

    /// The form of tool call that the template teaches for this chat, if it is one we parse.
    pub fn tool_format(&self, chat: &Chat) -> Option<ToolFormat> {
        self.with_tools.tool_format(chat)
    }

    pub fn reasoning_format(&self) -> Option<ReasoningFormat> {
        self.plain.formats.reasoning
    }
}

struct ParsedTemplate {
    jinja: Jinja,
    source: String,
    /// These two are found on first use, since finding them runs the template.
    support: OnceLock<TemplateSupport>,
    late_roles: OnceLock<LateRoles>,
    formats: Formats,
    /// The model has a token that stands for a video.
    video_token: bool,
}

impl ParsedTemplate {
    fn new(source: &str, special_tokens: &Map<String, Value>, video_token: bool) -> Result<Self> {
        let jinja = Jinja::new(source, special_tokens)?;
        Ok(Self {
            jinja,
            source: source.into(),
            support: OnceLock::new(),
            late_roles: OnceLock::new(),
            formats: Formats::of_source(source),
            video_token,
        })
    }

    /// SmolLM3's template has the model write Python for the tools in its variable `python_tools`.
    fn tool_format(&self, chat: &Chat) -> Option<ToolFormat> {
        let python_tools = chat.kwargs.and_then(|kwargs| kwargs.get(PYTHON_TOOLS));
        let is_given = python_tools.is_some_and(|it| *it == true || it.as_array().is_some_and(|all| !all.is_empty()));
        if is_given && self.source.contains(PYTHON_TOOLS) { Some(ToolFormat::PythonCode) } else { self.formats.tools }
    }

    fn late_roles(&self, support: &TemplateSupport) -> LateRoles {
        let render = |messages: &[Value]| {
            let (messages, _) = support.normalize(messages, ArgumentForm::Parsed).ok()?;
            self.jinja.render([("messages", &Value::Array(messages))]).ok()
        };
        *self.late_roles.get_or_init(|| LateRoles::probe(render))
    }

    fn render(&self, chat: &Chat, arguments: ArgumentForm) -> Result<Rendered> {
        let probe = || {
            TemplateSupport::probe(&self.source, self.video_token, |messages| {
                self.jinja.render([("messages", &messages)]).ok()
            })
        };
        let support = self.support.get_or_init(probe);
        let (mut messages, media) = support.normalize(chat.messages, arguments)?;
        if instructions::has_late(&messages) {
            messages = instructions::keep_in_place(messages, self.late_roles(support));
        }
        let formats = Formats { tools: self.tool_format(chat), ..self.formats };
        history::adapt(&mut messages, chat.tools, &self.source, formats);
        if chat.continue_final_message {
            messages::final_text(&mut messages)?.push_str(OPEN_END);
        }
        let tools = if chat.tools.is_empty() { Value::Null } else { chat.tools.into() };
        let prompt = json!(chat.add_generation_prompt && !chat.continue_final_message);
        let kwargs = chat.kwargs.into_iter().flatten().map(|(name, value)| (name.as_str(), value));
        let messages = Value::Array(messages);
        let mut variables = BTreeMap::from([("tools", &tools), ("add_generation_prompt", &prompt)]);
        variables.extend(kwargs.chain([("messages", &messages)]));
        if variables.get(PYTHON_TOOLS).is_some_and(|given| **given == true) {
            variables.extend([(PYTHON_TOOLS, &tools), ("tools", &Value::Null)]);
        }
        // MiniMax-M3's template has a switch of its own for thinking.
        let thinks = variables.get("enable_thinking").and_then(|given| given.as_bool());
        let mode = thinks.map(|thinks| json!(if thinks { "enabled" } else { "disabled" }));
        if let (Some(mode), Some(ReasoningFormat::MinimaxM3)) = (&mode, formats.reasoning) {
            variables.entry("thinking_mode").or_insert(mode);
        }
        let mut text = self.jinja.render(variables)?;
        if chat.continue_final_message {
            let end = text
                .rfind(OPEN_END.trim_end())
                .ok_or_else(|| Error::Template("it leaves out the last message, which cannot be continued".into()))?;
            text.truncate(if text[end..].starts_with(OPEN_END) { end } else { text[..end].trim_end().len() });
        }
        Ok(Rendered { text, media })
    }
}
