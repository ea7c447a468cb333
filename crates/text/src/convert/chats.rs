//! Has templates for the models whose makers give their format of chats only as Python code.

use serde_json::Value;

const KNOWN_ROLES: &str = "{% for turn in messages if turn.role not in ['system', 'user', 'assistant'] %}\
    {{ raise_exception('this model takes only the roles system, user and assistant') }}{% endfor %}";

pub const QWEN: &str = r"
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

pub const GROK: &str = r"
{%- for turn in messages %}
    {{- {'system': 'System: ', 'user': 'Human: ', 'assistant': 'Assistant: '}[turn.role] }}
    {{- turn.content if turn.role == 'assistant' else turn.content | trim }}
    {{- '<|separator|>\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}";

/// ChatGLM2 has no mark for a system message, which is a paragraph of its own here.
pub const CHATGLM2: &str = r"
{%- set rounds = namespace(count=0) %}[gMASK]<sop>
{%- for turn in messages %}
    {%- if turn.role == 'user' %}
        {%- set rounds.count = rounds.count + 1 %}
        {{- '[Round ' ~ rounds.count ~ ']\n\n问：' }}
    {%- elif turn.role == 'assistant' %}答：{% endif %}
    {{- turn.content + '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}答：{% endif %}";

/// The maker's code encodes a message apart from the line before it, which puts a space in front of it.
pub const CHATGLM3: &str = r"[gMASK]<sop>
{%- for turn in messages %}{{ '<|' + turn.role + '|>\n ' + turn.content }}{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}";

/// Puts a template where any that the model has of its own wins over it.
pub fn offer(config: &mut Value, template: &str) {
    if config["chat_template"].is_null() {
        config["chat_template"] = format!("{KNOWN_ROLES}{template}").into();
    }
}
