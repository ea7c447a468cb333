//! The marks of each format of tool calls. Grammars write them exactly, and parsers ignore the whitespace in them.

/// A run of calls is an opener, `first`, calls with `next` between them, `last` and `closer`. A call is its name,
/// `name_end`, its arguments and `call_end`.
pub(crate) struct CallSyntax {
    /// The usual one comes first.
    pub openers: &'static [&'static str],
    /// An answer that begins with this character may be calls with no opener and no closer.
    pub unmarked: Option<char>,
    pub first: &'static str,
    pub name_end: &'static str,
    pub arguments: ArgumentSyntax,
    pub call_end: &'static str,
    pub next: &'static str,
    pub last: &'static str,
    pub closer: &'static str,
}

#[derive(Clone, Copy)]
pub(crate) enum ArgumentSyntax {
    /// The whole call is one JSON object, with its arguments under this key.
    Envelope(&'static str),
    Json,
    /// Each argument is between tags. A string has no quotes, and any other value is JSON.
    Tagged(&'static ArgumentTags),
    /// Each value, at any depth, is an element named after its key, or `item` in a list.
    Nested,
    /// This is like JSON, but keys are bare and strings are between [`GEMMA_QUOTE`]s.
    Gemma,
    /// Keyword arguments, whose values are Python's literals.
    Python,
}

pub(crate) struct ArgumentTags {
    pub key_start: &'static str,
    pub key_end: &'static str,
    /// A format that marks the type of a value ends the key with this, unless the value is a string.
    pub json_key_end: Option<&'static str>,
    /// The usual one comes first, and the last is part of them all.
    pub value_ends: &'static [&'static str],
    pub after_value: &'static str,
}

pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";
/// MiniMax-M3 puts this before every tag.
pub(crate) const MINIMAX_MARK: &str = "]<]minimax[>[";
/// The longest name of a tool or of a parameter, where it is written outside JSON.
pub(crate) const MAX_NAME_BYTES: usize = 256;

impl CallSyntax {
    pub fn marks(&self) -> Vec<&'static str> {
        let mut marks =
            [self.openers, &[self.first, self.name_end, self.call_end, self.next, self.last, self.closer]].concat();
        match self.arguments {
            ArgumentSyntax::Tagged(tags) => marks.extend([tags.key_start, tags.key_end, tags.value_ends[0]]),
            ArgumentSyntax::Gemma => marks.push(GEMMA_QUOTE),
            _ => {}
        }
        marks
    }

    /// What is left of `first` after this opener, which may include it.
    pub fn first_after(&self, opener: &str) -> &'static str {
        let visible = self.first.trim();
        if !visible.is_empty() && opener.ends_with(visible) { "" } else { self.first }
    }
}

const BARE: CallSyntax = CallSyntax {
    openers: &[],
    unmarked: None,
    first: "",
    name_end: "",
    arguments: ArgumentSyntax::Json,
    call_end: "",
    next: "",
    last: "",
    closer: "",
};

/// `<tool_call>{"name": "f", "arguments": {…}}</tool_call>`
pub(crate) const HERMES: CallSyntax = CallSyntax {
    openers: &["<tool_call>"],
    first: "\n",
    arguments: ArgumentSyntax::Envelope("arguments"),
    next: "\n</tool_call>\n<tool_call>\n",
    closer: "\n</tool_call>",
    ..BARE
};

/// `{"name": "f", "parameters": {…}}`
pub(crate) const LLAMA: CallSyntax = CallSyntax {
    openers: &["<|python_tag|>"],
    unmarked: Some('{'),
    arguments: ArgumentSyntax::Envelope("parameters"),
    next: "; ",
    ..BARE
};

/// `[TOOL_CALLS][{"name": "f", "arguments": {…}}]`. Its reader also takes [`MISTRAL_HEADED`].
pub(crate) const MISTRAL: CallSyntax = CallSyntax {
    openers: &["[TOOL_CALLS]"],
    first: "[",
    arguments: ArgumentSyntax::Envelope("arguments"),
    next: ", ",
    last: "]",
    ..BARE
};

/// `[TOOL_CALLS]f[ARGS]{…}`
pub(crate) const MISTRAL_HEADED: CallSyntax =
    CallSyntax { openers: MISTRAL.openers, name_end: "[ARGS]", next: "[TOOL_CALLS]", ..BARE };

/// `<|tool_call|>[{"name": "f", "arguments": {…}}]`. Granite 3.1 spells the opener without bars.
pub(crate) const GRANITE: CallSyntax = CallSyntax { openers: &["<|tool_call|>", "<tool_call>"], ..MISTRAL };

/// `<|tool_call|>[{"name": "f", "arguments": {…}}]<|/tool_call|>`. vLLM's template teaches the second opener.
pub(crate) const PHI: CallSyntax =
    CallSyntax { openers: &["<|tool_call|>", "functools["], closer: "<|/tool_call|>", ..MISTRAL };

/// `<tool_call><function=f><parameter=a>x</parameter></function></tool_call>`. The first tag is sometimes missing.
pub(crate) const QWEN_XML: CallSyntax = CallSyntax {
    openers: &["<tool_call>", "<function="],
    first: "\n<function=",
    name_end: ">\n",
    arguments: ArgumentSyntax::Tagged(&ArgumentTags {
        key_start: "<parameter=",
        key_end: ">\n",
        json_key_end: None,
        value_ends: &["\n</parameter>", "</parameter>"],
        after_value: "\n",
    }),
    call_end: "</function>",
    next: "\n</tool_call>\n<tool_call>\n<function=",
    last: "\n</tool_call>",
    ..BARE
};

const GLM_TAGS: ArgumentTags = ArgumentTags {
    key_start: "<arg_key>",
    key_end: "</arg_key><arg_value>",
    json_key_end: None,
    value_ends: &["</arg_value>"],
    after_value: "",
};

/// `<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>`
pub(crate) const GLM_47: CallSyntax = CallSyntax {
    openers: &["<tool_call>"],
    arguments: ArgumentSyntax::Tagged(&GLM_TAGS),
    call_end: "</tool_call>",
    next: "<tool_call>",
    ..BARE
};

/// This is [`GLM_47`] with each part on a line of its own.
pub(crate) const GLM_45: CallSyntax = CallSyntax {
    name_end: "\n",
    arguments: ArgumentSyntax::Tagged(&ArgumentTags {
        key_end: "</arg_key>\n<arg_value>",
        after_value: "\n",
        ..GLM_TAGS
    }),
    next: "\n<tool_call>",
    ..GLM_47
};

/// The name follows the word `function`, and the arguments are in a Markdown fence.
pub(crate) const DEEPSEEK_V3: CallSyntax = CallSyntax {
    openers: &["<｜tool▁calls▁begin｜>"],
    first: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_end: "\n```json\n",
    next: "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    last: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..BARE
};

/// `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{…}<｜tool▁call▁end｜>`
pub(crate) const DEEPSEEK_V31: CallSyntax = CallSyntax {
    openers: DEEPSEEK_V3.openers,
    first: "<｜tool▁call▁begin｜>",
    name_end: "<｜tool▁sep｜>",
    next: "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    last: "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..BARE
};

/// `<｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter></｜DSML｜invoke>`
pub(crate) const DEEPSEEK_V32: CallSyntax = CallSyntax {
    openers: &["<｜DSML｜function_calls>"],
    first: "\n<｜DSML｜invoke name=\"",
    name_end: "\">\n",
    arguments: ArgumentSyntax::Tagged(&ArgumentTags {
        key_start: "<｜DSML｜parameter name=\"",
        key_end: "\" string=\"true\">",
        json_key_end: Some("\" string=\"false\">"),
        value_ends: &["</｜DSML｜parameter>"],
        after_value: "\n",
    }),
    call_end: "</｜DSML｜invoke>",
    next: "\n<｜DSML｜invoke name=\"",
    last: "\n</｜DSML｜function_calls>",
    ..BARE
};

/// This differs from V3.2's only in the name of the block.
pub(crate) const DEEPSEEK_V4: CallSyntax =
    CallSyntax { openers: &["<｜DSML｜tool_calls>"], last: "\n</｜DSML｜tool_calls>", ..DEEPSEEK_V32 };

const INVOKE_TAGS: ArgumentTags = ArgumentTags {
    key_start: "<parameter name=\"",
    key_end: "\">",
    json_key_end: None,
    value_ends: &["</parameter>"],
    after_value: "\n",
};

/// `<invoke name="f"><parameter name="a">x</parameter></invoke>`
pub(crate) const MINIMAX_M2: CallSyntax = CallSyntax {
    openers: &["<minimax:tool_call>"],
    first: "\n<invoke name=\"",
    name_end: "\">\n",
    arguments: ArgumentSyntax::Tagged(&INVOKE_TAGS),
    call_end: "</invoke>",
    next: "\n<invoke name=\"",
    last: "\n</minimax:tool_call>",
    ..BARE
};

/// `<invoke name="f"><a>x</a></invoke>`, with [`MINIMAX_MARK`] before each tag.
pub(crate) const MINIMAX_M3: CallSyntax = CallSyntax {
    openers: &["]<]minimax[>[<tool_call>"],
    first: "\n]<]minimax[>[<invoke name=\"",
    name_end: "\">",
    arguments: ArgumentSyntax::Nested,
    call_end: "]<]minimax[>[</invoke>",
    next: "\n]<]minimax[>[<invoke name=\"",
    last: "\n]<]minimax[>[</tool_call>",
    ..BARE
};

/// `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{…}<|tool_call_end|>`
pub(crate) const KIMI: CallSyntax = CallSyntax {
    openers: &["<|tool_calls_section_begin|>"],
    first: "<|tool_call_begin|>",
    name_end: "<|tool_call_argument_begin|>",
    next: "<|tool_call_end|><|tool_call_begin|>",
    last: "<|tool_call_end|><|tool_calls_section_end|>",
    ..BARE
};

/// A call is a message of its own, which ends the answer.
pub(crate) const HARMONY: CallSyntax =
    CallSyntax { first: "<|channel|>commentary to=functions.", name_end: " <|constrain|>json<|message|>", ..BARE };

/// This is [`MINIMAX_M2`] with other tags, in a message to the tool.
pub(crate) const MUSE: CallSyntax = CallSyntax {
    openers: &["<atem:function_calls>"],
    first: "\n<atem:invoke name=\"",
    arguments: ArgumentSyntax::Tagged(&ArgumentTags {
        key_start: "<atem:parameter name=\"",
        value_ends: &["</atem:parameter>"],
        ..INVOKE_TAGS
    }),
    call_end: "</atem:invoke>",
    next: "\n<atem:invoke name=\"",
    last: "\n</atem:function_calls>",
    ..MINIMAX_M2
};

/// `<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>`
pub(crate) const GEMMA_4: CallSyntax = CallSyntax {
    openers: &["<|tool_call>"],
    first: "call:",
    name_end: "{",
    arguments: ArgumentSyntax::Gemma,
    call_end: "}",
    next: "<tool_call|><|tool_call>call:",
    last: "<tool_call|>",
    ..BARE
};

/// `<|tool_call_start|>[f(a="x"), g()]<|tool_call_end|>`
pub(crate) const LFM_2: CallSyntax = CallSyntax {
    openers: &["<|tool_call_start|>"],
    unmarked: None,
    first: "[",
    name_end: "(",
    arguments: ArgumentSyntax::Python,
    call_end: ")",
    next: ", ",
    last: "]",
    closer: "<|tool_call_end|>",
};

/// `[f(a="x"), g()]`, as Llama 4 writes it.
pub(crate) const PYTHONIC: CallSyntax =
    CallSyntax { openers: &["<|python_start|>"], unmarked: Some('['), closer: "<|python_end|>", ..LFM_2 };

/// `<code>f(a="x")</code>`, as SmolLM3 writes it when it is given `python_tools`.
pub(crate) const PYTHON_CODE: CallSyntax =
    CallSyntax { openers: &["<code>"], first: "", next: "\n", last: "</code>", closer: "", ..LFM_2 };
