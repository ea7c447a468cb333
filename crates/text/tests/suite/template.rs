use baton_text::{Chat, ChatMedia, ChatTemplate, Error, Formats, ReasoningFormat, Rendered, TextFiles, ToolFormat};
use serde_json::{Value, json};

use crate::{SMOL, files};

const ECHO: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}\
                    {% if add_generation_prompt %}<assistant>{% endif %}";
const PARTS_ONLY: &str = "{% for m in messages %}{% for part in m.content %}\
                          {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}|{% endfor %}";

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::from_source(source, &TextFiles::default()).unwrap()
}

fn chat(messages: &Value) -> Chat<'_> {
    Chat { messages: messages.as_array().unwrap(), add_generation_prompt: true, ..Chat::default() }
}

fn user(content: impl Into<Value>) -> Value {
    json!([{"role": "user", "content": content.into()}])
}

fn render(source: &str, variables: Value) -> Result<String, Error> {
    Ok(template(source).render(&Chat { kwargs: variables.as_object(), ..chat(&user("hi")) })?.text)
}

#[test]
fn a_real_model_renders_its_own_template() {
    let text = ChatTemplate::from_files(&SMOL).unwrap().unwrap().render(&chat(&user("Grüß dich"))).unwrap().text;
    assert!(text.starts_with("<|im_start|>system\n"));
    assert!(text.ends_with("<|im_end|>\n<|im_start|>user\nGrüß dich<|im_end|>\n<|im_start|>assistant\n"));
}

#[test]
fn templates_are_found_wherever_they_are_stored() {
    let config = |templates: Value| ("tokenizer_config.json", json!({"chat_template": templates}).to_string());
    let listed = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    std::fs::write(folder.path().join("additional_chat_templates/tool_use.jinja"), "tools").unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), "\u{feff}plain\r\n").unwrap();
    for (files, with_tools) in [
        (files([config(json!("plain"))]), "plain"),
        (files([config(listed)]), "tools"),
        (files([config(json!("old")), ("chat_template.json", config(json!("plain")).1)]), "plain"),
        (files([config(json!("old")), ("chat_template.jinja", "plain".into())]), "plain"),
        (TextFiles::read(folder.path()).unwrap(), "tools"),
    ] {
        let (template, messages) = (ChatTemplate::from_files(&files).unwrap().unwrap(), user("hi"));
        assert_eq!(template.render(&chat(&messages)).unwrap().text, "plain");
        assert_eq!(template.render(&Chat { tools: &[json!({})], ..chat(&messages) }).unwrap().text, with_tools);
    }
    assert!(ChatTemplate::from_files(&files([config(Value::Null)])).unwrap().is_none());
    assert!(ChatTemplate::from_files(&files([config(json!(7))])).is_err());
}

#[test]
fn special_tokens_come_in_both_spellings() {
    let files = files([
        ("tokenizer_config.json", json!({"bos_token": {"content": "<s>"}, "pad_token": null}).to_string()),
        ("special_tokens_map.json", json!({"eos_token": "</s>"}).to_string()),
    ]);
    let template = ChatTemplate::from_source("{{ bos_token }}{{ pad_token }}{{ eos_token }}", &files).unwrap();
    assert_eq!(template.render(&chat(&user(""))).unwrap().text, "<s></s>");
}

#[test]
fn expressions_give_what_python_gives() {
    let variables = json!({"v": {"z": "é<'\n🌦", "a": [1, 2.0, 1e-7, 1e16, null, true], "e": {}}, "flag": false});
    for (source, expected) in [
        ("{{ v | tojson }}", r#"{"z": "é<'\n🌦", "a": [1, 2.0, 1e-07, 1e+16, null, true], "e": {}}"#),
        ("{{ v.z | tojson(ensure_ascii=true) }}", r#""\u00e9<'\n\ud83c\udf26""#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=true) }}", "{\n  \"a\": [],\n  \"b\": [\n    1\n  ]\n}"),
        ("{{ {'a': 1, 'b': 2} | tojson(separators=(',', ':')) }}", r#"{"a":1,"b":2}"#),
        ("{{ [flag, none, 'a'] }}", "[False, None, 'a']"),
        ("{{ v.a[2] }} {{ v.a[3] | string }}", "1e-07 1e+16"),
        ("{{ ' a,b '.strip().split(',')[-1].upper() }}{{ v.get('x', 1) }}", "B1"),
        ("{{ tools is iterable }} {{ 'a' is sequence }} {{ documents is none }}", "False True True"),
        ("  {% if true %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
        ("a {%- generation -%} b {% endgeneration %}\nc", "ab c"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ strftime_now('%Y') | int > 2000 }} {{ strftime_now('%d %b') | length }}", "True 6"),
    ] {
        assert_eq!(render(source, variables.clone()).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_template_can_refuse_and_cannot_run_away() {
    let shared = "{% set n = namespace(v=1) %}{% for i in range(60) %}{% set n.v = [n.v, n.v] %}{% endfor %}";
    for (source, reason) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "too long"),
        ("{% for a in range(9999) %}{{ 'x' * 9999999 }}{% endfor %}", "too much"),
        (&format!("{shared}{{{{ n.v | tojson }}}}"), "too much"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'tokenizer.json' %}", "not found"),
    ] {
        let error = render(source, Value::Null).unwrap_err().to_string();
        assert!(error.contains(reason), "{source}: {error}");
    }
    assert!(ChatTemplate::from_source("{% if %}", &TextFiles::default()).is_err());
}

#[test]
fn checking_a_template_neither_runs_it_nor_overflows_the_stack() {
    let cycle = "{% set n=namespace(s=1) %}{% set n.s=n %}{{ n }}";
    for source in [cycle, &format!("{{{{ x{} }}}}", ".x".repeat(131_000))] {
        assert_eq!(ChatTemplate::check(Some(source), &TextFiles::default()), Ok(()));
    }
    assert!(ChatTemplate::check(Some("{% if %}"), &TextFiles::default()).is_err());
}

#[test]
fn the_last_message_can_be_left_open() {
    let messages = json!([{"role": "user", "content": "So, "}, {"role": "assistant", "content": "So, "}]);
    let open = Chat { continue_final_message: true, ..chat(&messages) };
    assert_eq!(template(ECHO).render(&open).unwrap().text, "<user>So, </><assistant>So, ");
    let trimming = template(&ECHO.replace("m.content", "m.content | trim"));
    assert_eq!(trimming.render(&open).unwrap().text, "<user>So,</><assistant>So,");
    assert_eq!(template(PARTS_ONLY).render(&open).unwrap().text, "So, |So, ");
    assert!(template("{{ messages[0].content }}").render(&open).is_err());
}

#[test]
fn content_takes_the_shape_that_the_template_reads() {
    let texts = user(json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]));
    assert_eq!(template(ECHO).render(&chat(&texts)).unwrap().text, "<user>a\nb</><assistant>");
    assert_eq!(template(PARTS_ONLY).render(&chat(&texts)).unwrap().text, "ab|");
    assert_eq!(template(PARTS_ONLY).render(&chat(&user("a"))).unwrap().text, "a|");
    let picture = user(json!([{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": "a"}]));
    let expected = Rendered {
        text: "<image>a|".into(),
        media: ChatMedia { images: vec!["data:,".into()], ..ChatMedia::default() },
    };
    assert_eq!(template(PARTS_ONLY).render(&chat(&picture)), Ok(expected));
    assert!(template(ECHO).render(&chat(&picture)).unwrap_err().to_string().contains("takes no images"));
}

#[test]
fn earlier_calls_reach_the_template_as_it_expects_them() {
    let call = json!({"function": {"name": "f", "arguments": "{\"a\":1}"}});
    let messages = json!([{"role": "assistant", "content": null, "tool_calls": [call]}]);
    for (arguments, expected) in [("a | tojson", r#"[]{"a": 1}"#), ("'=' + a", r#"[]={"a":1}"#)] {
        let source = format!(
            "[{{{{ messages[0].content }}}}]{{% set a = messages[0].tool_calls[0].function.arguments %}}{{{{ {arguments} }}}}"
        );
        assert_eq!(template(&source).render(&chat(&messages)).unwrap().text, expected);
    }
}

#[test]
fn arguments_given_as_an_object_are_spaced_as_models_write_them() {
    let call = json!({"function": {"name": "f", "arguments": {"b": 1, "a": [2, 3]}}});
    let messages = json!([{"role": "assistant", "tool_calls": [call]}]);
    let text = template("{{ '=' + messages[0].tool_calls[0].function.arguments }}").render(&chat(&messages));
    assert_eq!(text.unwrap().text, r#"={"b": 1, "a": [2, 3]}"#);
}

#[test]
fn later_instructions_stay_in_place_whatever_the_template_does_with_them() {
    let roles =
        ["system", "developer", "user", "system", "assistant", "tool", "developer", "assistant", "system", "user"];
    let messages = roles.iter().enumerate().map(|(index, role)| json!({"role": role, "content": index.to_string()}));
    let messages = Value::from_iter(messages);
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let (show, is_late) = ("{{ m.role[0] }}{{ m.content }} ", "m.role == 'system' and not loop.first");
    let refusing = each(&format!("{{% if {is_late} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{show}"));
    let dropping = each(&format!("{{% if not ({is_late}) and m.role != 'developer' %}}{show}{{% endif %}}"));
    let hoisting = ["==", "!="].map(|is| each(&format!("{{% if m.role {is} 'system' %}}{show}{{% endif %}}"))).concat();
    let joined = "s0+1 u2+3 a4 t5+6 a7 u8+9 ";
    for (source, expected) in [
        (each(show), "s0 s1 u2 s3 a4 t5 s6 a7 s8 u9 "),
        (each(show) + "{# developer #}", "s0 d1 u2 s3 a4 t5 d6 a7 s8 u9 "),
        (each(&format!("{{% if m.role != 'developer' %}}{show}{{% endif %}}")), "s0 s1 u2 s3 a4 t5 s6 a7 s8 u9 "),
        (refusing.replace("m.content", "m.content[0].text"), joined),
        (refusing, joined),
        (dropping, joined),
        (hoisting, joined),
    ] {
        assert_eq!(template(&source).render(&chat(&messages)).unwrap().text.replace("\n\n", "+"), expected, "{source}");
    }
}

#[test]
fn a_bad_message_is_named() {
    for (messages, expected) in [
        (json!([]), "messages"),
        (json!(["hi"]), "messages[0]"),
        (json!([{"content": "hi"}]), "messages[0].role"),
        (json!([{"role": "user"}]), "messages[0].content"),
        (user(7), "messages[0].content"),
        (user(json!([{"type": "input_audio"}])), "messages[0].content[0]"),
        (json!([{"role": "assistant", "tool_calls": [7]}]), "messages[0].tool_calls[0].function.name"),
    ] {
        let result = template(ECHO).render(&chat(&messages));
        assert!(matches!(&result, Err(Error::Message { field, .. }) if field == expected), "{result:?}");
    }
}

#[test]
fn formats_are_read_from_the_template() {
    for (source, tools, reasoning) in [
        (ECHO, None, None),
        ("<tool_call> </think>", Some(ToolFormat::Hermes), Some(ReasoningFormat::Think)),
        ("<tool_call><function=f>", Some(ToolFormat::QwenXml), None),
        ("<tool_call></arg_key>\n<arg_key>", Some(ToolFormat::Glm45), None),
        ("<tool_call><arg_key></arg_key><arg_value>", Some(ToolFormat::Glm47), None),
        ("<｜tool▁sep｜> ```json", Some(ToolFormat::DeepseekV3), None),
        ("<｜tool▁sep｜>", Some(ToolFormat::DeepseekV31), None),
        ("]<]minimax[>[ <tool_call> <invoke <mm:think>", Some(ToolFormat::MinimaxM3), Some(ReasoningFormat::MinimaxM3)),
        ("<|channel|><|message|><|call|>", Some(ToolFormat::Harmony), Some(ReasoningFormat::Harmony)),
        (" to=self<|message|><atem:invoke", Some(ToolFormat::Muse), Some(ReasoningFormat::Muse)),
        ("<|tool_call> <|channel>thought", Some(ToolFormat::Gemma4), Some(ReasoningFormat::Gemma4)),
        ("<|tool_call|>", Some(ToolFormat::Granite), None),
        ("<|python_tag|>", Some(ToolFormat::Llama), None),
        ("[TOOL_CALLS] [THINK]", Some(ToolFormat::Mistral), Some(ReasoningFormat::Mistral)),
    ] {
        assert_eq!(
            (template(source).tool_format(&Chat::default()), template(source).reasoning_format()),
            (tools, reasoning)
        );
    }
}

#[test]
fn cut_arguments_do_not_end_a_chat_whose_template_needs_objects() {
    let source = "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ c.function.name }}(\
                  {% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}){% endfor %}{% endfor %}";
    let calls =
        [r#"{"text": "whole"}"#, r#"{"text": "cut"#].map(|it| json!({"function": {"name": "f", "arguments": it}}));
    let messages = json!([{"role": "assistant", "tool_calls": calls}]);
    assert_eq!(template(source).render(&chat(&messages)).unwrap().text, "f(text=whole)f()");
}

#[test]
fn an_unknown_format_and_a_template_that_is_only_code_are_warned_of() {
    let warnings = |name, text: &str| Formats::warnings(&files([(name, text.into())])).concat();
    assert!(warnings("chat_template.jinja", "{{ tools }} Write CALL(…).").contains("--tool-call-parser"));
    for model in ["deepseek_v32", "deepseek_v4"] {
        assert!(warnings("config.json", &json!({"model_type": model}).to_string()).contains("--chat-template FILE"));
    }
    for source in [ECHO, "{{ tools }}<tool_call>"] {
        assert_eq!(warnings("chat_template.jinja", source), "");
    }
}

/// Renders a turn with reasoning and a call, and then its result. `signs` decide which formats are detected.
fn render_turn(signs: &str, each_message: &str, content: &str, variables: Value) -> String {
    let call = json!({"id": "x", "function": {"name": "f", "arguments": r#"{"a": ["b", true]}"#}});
    let messages = json!([{"role": "assistant", "content": content, "reasoning": "Hm", "tool_calls": [call]},
                          {"role": "tool", "tool_call_id": "x", "content": "7"}]);
    let source = format!("{{# {signs} #}}{{% for message in messages %}}{each_message}|{{% endfor %}}");
    let tools = [json!({"type": "function", "function": {"name": "f"}})];
    template(&source).render(&Chat { tools: &tools, kwargs: variables.as_object(), ..chat(&messages) }).unwrap().text
}

#[test]
fn earlier_turns_are_put_where_the_template_looks() {
    let (content, harmony) = ("{{ message.content }}", "<|channel|><|message|><|call|>");
    let parts = "{% if message.content is string %}{{ message.content }}{% else %}\
                 {% for part in message.content %}{{ part['thinking'] or part.text }},{% endfor %}{% endif %}";
    let ids = "{{ message.tool_calls[0].id if message.tool_calls else message.tool_call_id }}";
    for (signs, each_message, given, expected) in [
        (harmony, "{{ message.thinking }}", "", "Hm||"),
        (harmony, "{{ message.thinking }}", "So", "||"),
        ("[THINK]", parts, "So", "Hm,So,|7|"),
        ("<|tool_calls_section_begin|>", ids, "", "functions.f:0|functions.f:0|"),
        (
            "<tool_call>",
            content,
            "So",
            "So\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [\"b\", true]}}\n</tool_call>|7|",
        ),
        ("<tool_call> tool_calls", content, "So", "So|7|"),
        ("<|tool_call_start|>", content, "", "<|tool_call_start|>[f(a=[\"b\", True])]<|tool_call_end|>|7|"),
        ("<|tool|><|/tool|>", "{{ message['tools'] }}", "", "[{\"name\": \"f\"}]|||"),
    ] {
        assert_eq!(render_turn(signs, each_message, given, Value::Null), expected);
    }
}

#[test]
fn switches_reach_the_templates_that_name_them_otherwise() {
    let off = json!({"enable_thinking": false});
    assert_eq!(render_turn("<mm:think>", "{{ thinking_mode }}", "", off), "disabled|disabled|");
    let python = "{{ tools }} {{ python_tools | length }} {{ message.content }}";
    let text = render_turn("<tool_call>", python, "", json!({"python_tools": true}));
    assert_eq!(text, "None 1 <code>f(a=[\"b\", True])</code>|None 1 7|");
}
