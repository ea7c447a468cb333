//! Answers that are parsed as a checkpoint's `response_template` says.

use std::sync::Arc;

use baton_text::{Delta, Formats, Output, OutputOptions, ResponseTemplate, TextFiles, ToolFormat};
use serde_json::{Value, json};

use crate::calls::{VOCABULARIES, calls_of, options, parse};
use crate::output::stream;
use crate::{encode, files, load};

fn model(fields: Value) -> TextFiles {
    let template = json!({"start_anchor": ["BOT:", "RESULT:"], "defaults": {"role": "assistant"}, "fields": fields});
    files([("tokenizer_config.json", json!({"response_template": template}).to_string())])
}

fn reading(fields: Value, prompt: &str) -> OutputOptions {
    let template = Arc::new(ResponseTemplate::of_model(&model(fields)).unwrap().unwrap());
    OutputOptions { response: Some(template.after(prompt)), ..options(ToolFormat::Hermes) }
}

fn named_call() -> Value {
    json!({"type": "function", "function": {"name": "{name}", "arguments": "{content}"}})
}

fn fields() -> Value {
    json!({
        "thinking": {"open": "<|channel>", "close_pattern": r"<channel\|>\s*"},
        "tool_calls": {"open_pattern": r"\s*@(?P<name>\w+)", "close": [";", ";</s>"], "repeats": true,
                       "content": "kv-lines", "content_args": {"kv_sep": "="}, "transform": named_call()},
        "content": {"close_pattern": "</s>|$"},
    })
}

#[test]
fn regions_become_reasoning_content_and_calls() {
    let answer = parse(
        "<|channel> Hm, é <channel|> So.\n@plan\ncity = 12\ndays = 3.0\ncode=None;\n@pl; Done ",
        &reading(fields(), "BOT:"),
    );
    assert_eq!((&*answer.reasoning, &*answer.content), ("Hm, é", "So.\nDone"));
    assert_eq!(calls_of(&answer), json!([["plan", {"city": "12", "days": 3, "code": null}], ["pl", {}]]));
    assert_eq!(parse("@plan city = Os", &reading(fields(), "BOT:")).content, "@plan city = Os");
}

#[test]
fn the_prompt_may_have_begun_the_answer() {
    for (prompt, reasoning, content) in [
        ("BOT:<|channel>Old<channel|>Old USER: Hi BOT:<|channel>\n", "a", "b"),
        ("BOT:<|channel>Old RESULT:Well,", "", " a<channel|>b"),
    ] {
        let answer = parse(" a<channel|>b", &reading(fields(), prompt));
        assert_eq!((&*answer.reasoning, &*answer.content), (reasoning, content));
    }
}

#[test]
fn each_content_parser_makes_calls() {
    let tags = json!({"tag_pattern": r"<(?P<key>\w+)(?P<raw>!)?>(?P<value>.*?)</\1>", "merge_duplicates": true});
    let by_mark = json!({"tag_pattern": tags["tag_pattern"], "value_parser": {"name": "int"},
                         "value_parser_by": {"group": "raw", "parsers": {"!": {"name": "text"}}}});
    let lax = json!({"unquoted_keys": true, "string_delims": [["«", "»"]]});
    let each = json!({"function": {"name": "{name}", "arguments": "{arguments}"}});
    let dotted = json!({"function": {"name": "{content.f}", "arguments": "{content.x}"}});
    for (parser, settings, transform, text, expected) in [
        ("json", lax, named_call(), r#"{city:«a,b:"», days:"3"}"#, json!({"city": "a,b:\"", "days": 3})),
        ("json", json!({}), dotted, r#"{"f": "plan", "x": {"code": "null"}}"#, json!({"code": "null"})),
        (
            "xml-inline",
            tags,
            named_call(),
            "<days>1</days><days>2</days><stops>[]</stops>",
            json!({"days": [1, 2], "stops": []}),
        ),
        ("xml-inline", by_mark, named_call(), "<days!>1</days><city>2</city>", json!({"days": "1", "city": 2})),
        ("python-call-list", json!({}), each, "[plan(city='a', stops=[True])]", json!({"city": "a", "stops": [true]})),
    ] {
        let calls = json!({"open_pattern": "@(?P<name>plan)", "close": ";", "content": parser, "content_args": settings,
                           "transform": transform, "transform_each": parser == "python-call-list"});
        let answer = parse(&format!("@plan{text};"), &reading(json!({"tool_calls": calls}), ""));
        assert_eq!(calls_of(&answer), json!([["plan", expected]]), "{text}");
    }
}

#[test]
fn a_call_that_does_not_parse_is_content_and_the_stop_id_never_is() {
    let calls = json!({"open_pattern": r"\{call: (?P<name>\w+), ", "close": "}</s>", "content": "json", "transform": named_call()});
    let options = reading(json!({"tool_calls": calls, "content": {}}), "");
    let tokenizer = load(&VOCABULARIES[0].0);
    let call =
        vec![Delta::ToolCall { index: 0, name: "f".into() }, Delta::ToolArguments { index: 0, text: "{}".into() }];
    let content = |text: &'static str| (text, vec![Delta::Content(text.into())]);
    for (text, expected) in [("{call: f, {}}", call), content("{call: f, {\"a"), content("Hi")] {
        let (mut output, mut deltas) = (Output::new(&tokenizer, &[], &options), Vec::new());
        for id in encode(&tokenizer, text) {
            output.push(id, &mut deltas);
        }
        output.stop_at(tokenizer.token_id("</s>").unwrap());
        output.finish(&mut deltas);
        assert_eq!(deltas, expected);
    }
}

/// A search that began anew at each character, or for each token, would need hours for this.
#[test]
fn text_that_could_begin_an_anchor_is_read_once() {
    let text = format!("a{}b", " ".repeat(200_000));
    let ids: Vec<_> = text.bytes().map(|byte| 3 + u32::from(byte)).collect();
    assert!(stream(&load(&VOCABULARIES[0].0), &ids, &reading(fields(), "")).content == text);
}

#[test]
fn what_cannot_be_honoured_is_named_in_a_warning() {
    assert_eq!(Formats::warnings(&model(fields())), [""; 0]);
    for (fields, is_used, words) in [
        (json!({"thinking": {"open_pattern": "(?=.*x)"}}), false, "field `thinking`: `open_pattern`"),
        (json!({"content": {"content": "json"}}), false, "field `content`"),
        (json!({"tool_calls": {"content": "yaml"}}), false, "\"yaml\""),
        (json!({"content": {"opens": "a"}}), false, "`opens`"),
        (json!({"content": {}, "thinking": {}}), false, "only one field"),
        (json!({"content": {}, "score": {"open": "#", "content": "int"}}), true, "`score`"),
        (json!({"content": {"optional": false}}), true, "`optional`"),
    ] {
        let files = model(fields);
        let warnings = Formats::warnings(&files);
        assert!(warnings.len() == 1 && warnings[0].contains(words), "{warnings:?}");
        assert_eq!(ResponseTemplate::of_model(&files).is_ok(), is_used);
    }
}
