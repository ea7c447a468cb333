//! Renders a conversation into a prompt's text, and decides how its answer will be parsed.

use std::sync::atomic::Ordering;

use baton_text::{Formats, ReasoningFormat, ToolFormat};

use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use super::tools::AllowedCalls;
use crate::answer::Parsing;
use crate::args::RequestArgs;
use crate::conversation::Conversation;
use crate::error::{ApiError, text_error};
use crate::media_source::VideoSource;
use crate::model::ResolvedModel;
use crate::sandbox::{ChatTask, EncodedTask, RenderedChat, SandboxTask};
use crate::{limits, require};

/// Fills `prompt` with the conversation's text and media, and with what its answer is parsed and constrained by.
pub async fn render(
    preparation: Preparation<'_>,
    chat: Conversation,
    prompt: &mut TokenizedPrompt,
) -> Result<(), ApiError> {
    let (args, model) = (&preparation.preparer.args, preparation.model);
    let at_fault = if chat.template.is_some() { "chat_template" } else { "messages" };
    let (reasoning_text, parallel_tool_calls, continues_message) =
        (chat.reasoning, chat.parallel_tool_calls, chat.continue_final_message);
    let tools_checked = &model.text.tools_checked;
    let check_tools = !chat.tools.is_empty() && chat.template.is_none() && !tools_checked.load(Ordering::Relaxed);

    let shared_args = args.clone();
    let encode = move |model: &ResolvedModel| {
        let (chat, calls) = check(chat, &shared_args, model)?;
        let task = SandboxTask::Render { model: model.text.id, chat: ChatTask { check_tools, ..chat } };
        Ok((EncodedTask::new(&task, None), calls))
    };
    let (task, calls) = preparation.run(preparation.bytes, encode).await?;
    let rendered: RenderedChat =
        preparation.run_sandboxed(at_fault, task).await?.map_err(|error| text_error("messages", error))?;
    if check_tools && !tools_checked.swap(true, Ordering::Relaxed) && rendered.ignores_tools {
        tracing::warn!(
            "the chat template ignores `tools`, so the model is not told of them; \
             give one that lists them with --chat-template"
        );
    }

    let name = &model.info.served_name;
    let formats = args.formats_of(name, Formats { tools: rendered.tool_format, reasoning: rendered.reasoning_format });
    // Baton's own parsers stream arguments and have grammars, so they go first where they cover the model.
    let response_template = model.text.response_template.as_ref().filter(|template| {
        let lacks_calls = template.has_calls() && formats.tools.is_none();
        let lacks_reasoning = template.has_reasoning() && formats.reasoning.is_none();
        let covers_calls = template.has_calls() || formats.tools.is_none();
        args.wants_response_template(name).unwrap_or(lacks_calls || lacks_reasoning && covers_calls)
    });
    if let (Some(calls), Some(_), None) = (&calls, response_template, formats.tools) {
        require!(
            !calls.are_optional_under_grammar(prompt.item.settings.grammar.as_ref()),
            "tool_choice",
            "must be `required`, `none` or a function where tools are strict, limited or beside a JSON schema: \
             only this model's response_template describes its calls, and no grammar is made from that"
        );
    }
    // A grammar can hold any model to Hermes's format, so forced calls work even where the template teaches none.
    let tool_format = formats.tools.unwrap_or(match formats.reasoning {
        Some(ReasoningFormat::Harmony) => ToolFormat::Harmony,
        Some(ReasoningFormat::Muse) => ToolFormat::Muse,
        _ => ToolFormat::Hermes,
    });
    prompt.response = response_template.map(|template| template.after(&rendered.prompt.text));
    prompt.tool_types = calls.as_ref().map(|calls| calls.types.clone()).unwrap_or_default();
    prompt.parsing = Some(Parsing {
        reasoning: formats.reasoning.and_then(|format| format.after(&rendered.prompt.text)),
        reasoning_text,
        tools: calls.is_some().then_some(tool_format),
        has_response_template: prompt.response.is_some(),
        parallel_tool_calls,
        continues_message,
    });
    prompt.calls = calls;
    prompt.text = Some(rendered.prompt.text);
    let media = rendered.prompt.media;
    prompt.item.images.splice(..0, media.images.into_iter().map(Into::into));
    prompt.item.audio.splice(..0, media.audio.into_iter().map(Into::into));
    if !media.videos.is_empty() {
        let read = move |_: &ResolvedModel| media.videos.into_iter().map(VideoSource::from_json).collect();
        prompt.item.videos = preparation.run(preparation.bytes, read).await?;
    }
    Ok(())
}

/// Validates the conversation. Returns what the sandbox is to render, and the calls that the answer may make, if any.
fn check(
    mut chat: Conversation,
    args: &RequestArgs,
    model: &ResolvedModel,
) -> Result<(ChatTask, Option<AllowedCalls>), ApiError> {
    let tokenizer = model.tokenizer_for("messages")?;
    require!(!chat.messages.is_empty(), "messages", "must not be empty");
    require!(chat.messages.len() <= limits::MESSAGES, "messages", "has more than {} entries", limits::MESSAGES);
    require!(chat.tools.len() <= limits::TOOLS, "tools", "has more than {} entries", limits::TOOLS);
    let calls = AllowedCalls::new(&chat)?;
    let is_allowed = chat.template.is_none() || args.trust_request_chat_template;
    require!(is_allowed, "chat_template", "needs --trust-request-chat-template");
    tokenizer.hide_media_markers(&mut chat.messages);
    let mut variables = args.default_chat_template_kwargs.clone().unwrap_or_default();
    variables.extend(chat.template_variables);
    let task = ChatTask {
        template: chat.template,
        messages: chat.messages,
        tools: chat.tools,
        add_generation_prompt: chat.add_generation_prompt,
        continue_final_message: chat.continue_final_message,
        variables,
        check_tools: false,
    };
    Ok((task, calls))
}
