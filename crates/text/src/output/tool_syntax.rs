//! What is particular to each tool-call format: how a template shows it, its marks, and how a call begins.

pub(crate) const HERMES_CLOSER: &str = "</tool_call>";
pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";

/// What a visible character means when it follows the mark that opens a call.
pub(super) enum Opening {
    /// It is punctuation, and the call is still to come.
    Punctuation,
    /// It opens a call written as `{"name": …, "arguments": …}`.
    Object,
    /// It begins a call written as `name[ARGS]{…}`.
    Headed,
    NotACall,
}

pub(super) trait ToolSyntax: Sync {
    /// Whether a chat template's source shows that the model writes this format.
    fn is_taught_by(&self, template: &str) -> bool;

    /// Every mark of the format, starting with the one that opens a call.
    fn markers(&self) -> &'static [&'static str];

    /// Whether an answer may begin with a call that has no mark.
    fn starts_unmarked(&self) -> bool {
        false
    }

    fn after_opener(&self, c: char) -> Opening {
        if c == '{' { Opening::Object } else { Opening::NotACall }
    }
}

pub(super) struct HermesSyntax;

impl ToolSyntax for HermesSyntax {
    fn is_taught_by(&self, template: &str) -> bool {
        // Some models put XML or plain lines between the same tags.
        template.contains("<tool_call>") && !template.contains("<function=") && !template.contains("<arg_key>")
    }

    fn markers(&self) -> &'static [&'static str] {
        &["<tool_call>", HERMES_CLOSER]
    }
}

pub(super) struct LlamaSyntax;

impl ToolSyntax for LlamaSyntax {
    fn is_taught_by(&self, template: &str) -> bool {
        let has = |text| template.contains(text);
        // A fine-tune of Llama may keep its headers and put calls between tags.
        !has("<tool_call>") && (has("<|python_tag|>") || has("<|start_header_id|>") && has("\"parameters\""))
    }

    fn markers(&self) -> &'static [&'static str] {
        &["<|python_tag|>"]
    }

    fn starts_unmarked(&self) -> bool {
        true
    }
}

pub(super) struct MistralSyntax;

impl ToolSyntax for MistralSyntax {
    fn is_taught_by(&self, template: &str) -> bool {
        template.contains("[TOOL_CALLS]")
    }

    fn markers(&self) -> &'static [&'static str] {
        &["[TOOL_CALLS]", "[CALL_ID]", MISTRAL_ARGUMENTS]
    }

    fn after_opener(&self, c: char) -> Opening {
        match c {
            '[' => Opening::Punctuation,
            '{' => Opening::Object,
            _ => Opening::Headed,
        }
    }
}
