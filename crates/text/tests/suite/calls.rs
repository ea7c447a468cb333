//! Every format of tool calls, as its parser reads it and as its grammar enforces it.

use std::sync::LazyLock;

use baton_text::{
    Constraint, Delta, GrammarEngine, GrammarSpec, NoCall, Output, OutputOptions, Reasoning, ReasoningFormat,
    TextFiles, Tool, ToolFormat, ToolTypes,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::grammar::{ENGINE, EOS, allowed, engine, matcher, walk};
use crate::output::{Answer, stream};
use crate::{PIECES, SMOL, encode, files, jumble, load};

const MARKS: &str = "<|tool_call|> <|/tool_call|> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> \
    <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜> ｜DSML｜ ]<]minimax[>[ \
    <minimax:tool_call> </minimax:tool_call> <|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_end|> \
    <|tool_call_argument_begin|> <|tool_calls_section_end|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> \
    <|eom|> <|tool_call> <tool_call|> <|\"|> <|channel> <channel|> <|tool_call_start|> <|python_start|> <|python_end|> \
    <mm:think> </mm:think> [ARGS]";

/// A token for each byte, and a special token for each of `marks`.
fn tokenizer_with(marks: &str) -> TextFiles {
    let mut tokenizer = PIECES.json("tokenizer.json").unwrap();
    let first = load(&PIECES).vocab_size();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, mark) in (first..).zip(marks.split_whitespace()) {
        let mut token = added[0].clone();
        (token["id"], token["content"]) = (id.into(), mark.into());
        added.push(token);
    }
    tokenizer["pre_tokenizer"] = Value::Null;
    tokenizer["decoder"] = json!({"type": "ByteFallback"});
    files([("tokenizer.json", tokenizer.to_string())])
}

/// A mark may be plain text to one model and a special token to another.
pub static VOCABULARIES: LazyLock<[(TextFiles, GrammarEngine); 2]> =
    LazyLock::new(|| ["[ARGS]", MARKS].map(tokenizer_with).map(|files| (files.clone(), engine(&files))));

fn tools() -> Vec<Tool> {
    let stop = json!({"type": "object", "properties": {"at": {"type": "string", "maxLength": 3}, "rest": {"type": "boolean"}},
                      "required": ["at"], "additionalProperties": false});
    let plan = json!({"required": ["city", "days"], "$defs": {"stop": stop}, "properties": {
        "city": {"type": "string", "maxLength": 12},
        "code": {"anyOf": [{"type": "string", "pattern": "^\\d{2}$"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "unit": {"enum": ["C", "Cel"]}}});
    vec![
        Tool { name: "plan".into(), parameters: plan, input: None },
        Tool { name: "pl".into(), parameters: Value::Null, input: None },
    ]
}

/// What the first call of every example means. Its city would be a number, but for the schema.
fn arguments() -> Value {
    json!({"city": "12", "days": 3, "stops": [{"at": "a\"b", "rest": true}]})
}

/// A call of `plan` and one of `pl`, as the models write them.
fn example(format: ToolFormat) -> String {
    const STOPS: &str = r#"[{"at": "a\"b", "rest": true}]"#;
    let json = format!(r#"{{"city": "12", "days": 3, "stops": {STOPS}}}"#);
    let objects =
        |key| [format!(r#"{{"name": "plan", "{key}": {json}}}"#), format!(r#"{{"name": "pl", "{key}": {{}}}}"#)];
    let each = |shape: &str| -> String {
        let members = [("city", "12", "true"), ("days", "3", "false"), ("stops", STOPS, "false")];
        members
            .map(|(key, value, text)| shape.replace("KEY", key).replace("VALUE", value).replace("TEXT", text))
            .concat()
    };
    let invoke =
        |space: &str, name: &str, inside: &str| format!("<{space}invoke name=\"{name}\">\n{inside}</{space}invoke>\n");
    let invokes = |space: &str, more: &str| {
        let inside = each(&format!("<{space}parameter name=\"KEY\"{more}>VALUE</{space}parameter>\n"));
        [invoke(space, "plan", &inside), invoke(space, "pl", "")]
    };
    let python = r#"plan(city="12", days=3, stops=[{"at": "a\"b", "rest": True}])"#;
    match format {
        ToolFormat::Hermes => objects("arguments").map(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n"),
        ToolFormat::Llama => objects("parameters").join("; "),
        ToolFormat::Mistral => format!("[TOOL_CALLS]plan[ARGS]{json}[TOOL_CALLS]pl[ARGS]{{}}"),
        ToolFormat::Granite => format!("<|tool_call|>[{}]", objects("arguments").join(", ")),
        ToolFormat::Phi => format!("<|tool_call|>[{}]<|/tool_call|>", objects("arguments").join(", ")),
        ToolFormat::QwenXml => format!(
            "<tool_call>\n<function=plan>\n{}</function>\n</tool_call>\n<tool_call>\n<function=pl>\n</function>\n</tool_call>",
            each("<parameter=KEY>\nVALUE\n</parameter>\n")
        ),
        ToolFormat::Glm45 => format!(
            "<tool_call>plan\n{}</tool_call>\n<tool_call>pl\n</tool_call>",
            each("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")
        ),
        ToolFormat::Glm47 => example(ToolFormat::Glm45).replace('\n', ""),
        ToolFormat::DeepseekV3 => format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>plan\n```json\n{json}\n```<｜tool▁call▁end｜>\n\
             <｜tool▁call▁begin｜>function<｜tool▁sep｜>pl\n```json\n{{}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        ),
        ToolFormat::DeepseekV31 => format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>plan<｜tool▁sep｜>{json}<｜tool▁call▁end｜>\
             <｜tool▁call▁begin｜>pl<｜tool▁sep｜>{{}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        ),
        ToolFormat::DeepseekV32 => {
            format!("<｜DSML｜function_calls>\n{}</｜DSML｜function_calls>", invokes("｜DSML｜", " string=\"TEXT\"").concat())
        }
        ToolFormat::DeepseekV4 => example(ToolFormat::DeepseekV32).replace("function_calls", "tool_calls"),
        ToolFormat::MinimaxM2 => format!("<minimax:tool_call>\n{}</minimax:tool_call>", invokes("", "").concat()),
        ToolFormat::MinimaxM3 => "<tool_call>\n<invoke name=\"plan\"><city>12</city><days>3</days><stops><item><at>a\"b</at>\
                                  <rest>true</rest></item></stops></invoke>\n<invoke name=\"pl\"></invoke>\n</tool_call>"
            .replace('<', "]<]minimax[>[<"),
        ToolFormat::Kimi => format!(
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.plan:4<|tool_call_argument_begin|>{json}\
             <|tool_call_end|><|tool_call_begin|>functions.pl:5<|tool_call_argument_begin|>{{}}<|tool_call_end|>\
             <|tool_calls_section_end|>"
        ),
        ToolFormat::Harmony => format!("<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{json}"),
        ToolFormat::Muse => {
            let [plan, pl] = invokes("atem:", "").map(|it| format!("<|message|><atem:function_calls>\n{it}</atem:function_calls>"));
            format!(" to=plan{plan}<|eom|><|start|>assistant to=pl{pl}")
        }
        ToolFormat::Gemma4 => "<|tool_call>call:plan{city:'12',days:3,stops:[{at:'a\"b',rest:true}]}<tool_call|>\
                               <|tool_call>call:pl{}<tool_call|>"
            .replace('\'', "<|\"|>"),
        ToolFormat::Lfm2 => format!("<|tool_call_start|>[{python}, pl()]<|tool_call_end|>"),
        ToolFormat::Pythonic => format!("[{python}, pl()]"),
        ToolFormat::PythonCode => format!("<code>{python}\npl()</code>"),
    }
}

fn reasoning(format: ToolFormat) -> Option<Reasoning> {
    format.reasoning().and_then(|format| format.after("<|start|>assistant"))
}

pub fn options(format: ToolFormat) -> OutputOptions {
    let tools = tools();
    let tool_types = ToolTypes::new(tools.iter().map(|tool| (tool.name.as_str(), &tool.parameters)));
    OutputOptions { tools: Some(format), reasoning: reasoning(format), tool_types, ..OutputOptions::default() }
}

/// The answer for `text`, which must be the same byte by byte and with its marks as special tokens.
#[track_caller]
pub fn parse(text: &str, options: &OutputOptions) -> Answer {
    let bytes: Vec<u32> = text.bytes().map(|byte| 3 + u32::from(byte)).collect();
    let tokenizer = load(&VOCABULARIES[1].0);
    let answer = stream(&tokenizer, &bytes, options);
    assert_eq!(stream(&tokenizer, &encode(&tokenizer, text), options), answer, "{text}");
    answer
}

pub fn calls_of(answer: &Answer) -> Value {
    let call =
        |(name, text): &(String, String)| json!([name, serde_json::from_str::<Value>(text).unwrap_or(json!(text))]);
    answer.calls.iter().map(call).collect()
}

fn spec(format: ToolFormat, instead: NoCall) -> GrammarSpec {
    let constraint = Constraint::ToolCalls { format, tools: tools(), parallel: true, instead };
    GrammarSpec { reasoning: reasoning(format), ..constraint.into() }
}

#[track_caller]
fn check(spec: &GrammarSpec, good: &[&str], bad: &[&str]) {
    for (files, engine) in VOCABULARIES.iter() {
        let start = matcher(engine, spec.clone());
        for (text, is_good) in good.iter().map(|text| (text, true)).chain(bad.iter().map(|text| (text, false))) {
            let mut matcher = start.clone();
            let is_taken = encode(&load(files), text).into_iter().all(|id| matcher.accept(id).is_ok());
            assert_eq!(is_taken && allowed(&mut matcher).contains(&EOS), is_good, "{text}");
        }
    }
}

/// Text for the user, as it may come before calls.
fn remark(format: ToolFormat) -> &'static str {
    match format {
        ToolFormat::Harmony => "<|channel|>commentary<|message|>So.<|end|><|start|>assistant",
        ToolFormat::Muse => " to=commentary<|message|>So.<|eom|><|start|>assistant",
        ToolFormat::Llama => "So.<|python_tag|>",
        ToolFormat::Pythonic => "So.<|python_start|>",
        _ => "So.\n\n",
    }
}

#[test]
fn every_format_is_read_with_the_types_of_the_schema() {
    for format in ToolFormat::all() {
        assert_eq!(format.to_string().parse(), Ok(format));
        let both = json!([["plan", arguments()], ["pl", {}]]);
        let expected = if format == ToolFormat::Harmony { json!([both[0]]) } else { both };
        for (lead, content) in [("", ""), (remark(format), "So.")] {
            let answer = parse(&format!("{lead}{}", example(format)), &options(format));
            assert_eq!((calls_of(&answer), &*answer.content), (expected.clone(), content), "{format}");
        }
    }
}

#[test]
fn a_call_that_is_cut_anywhere_loses_no_value() {
    for format in ToolFormat::all() {
        let text = example(format).replace("12", "Oslo");
        for (cut, _) in text.char_indices() {
            let answer = parse(&text[..cut], &options(format));
            let kept = answer.calls.iter().fold(answer.content.clone(), |all, (name, json)| all + name + json);
            // Muse has the name in a header too, which is no part of the text.
            for word in ["plan", "Osl", "days", "3", "rest"].into_iter().skip(usize::from(format == ToolFormat::Muse)) {
                assert_eq!(kept.contains(word), text[..cut].contains(word), "{format}: {word} in {}", &text[..cut]);
            }
            assert!(!answer.calls.is_empty() || format.reasoning().is_some() || answer.content == text[..cut]);
        }
    }
}

#[test]
fn damaged_calls_are_read_alike_in_any_tokens_and_are_content_unless_a_call_comes_of_them() {
    let (mut rng, mut with_calls) = (StdRng::seed_from_u64(7), 0);
    let tokenizer = load(&VOCABULARIES[1].0);
    for format in ToolFormat::all() {
        let ids = encode(&tokenizer, &example(format));
        for _ in 0..150 {
            let [from, to] = [(); 2].map(|()| rng.random_range(0..ids.len()));
            let noise = jumble(&mut rng, &["<", "\"", "'", "\\", "{", "]", ")", "\n", "é"], 2);
            let text = tokenizer.decode(&ids[..from], false) + &noise + &tokenizer.decode(&ids[to..], false);
            // The damage may spell another special token, such as `<s>`.
            let answer = parse(&text, &OutputOptions { keep_special: true, ..options(format) });
            with_calls += usize::from(!answer.calls.is_empty());
            assert!(!answer.calls.is_empty() || format.reasoning().is_some() || answer.content == text, "{text}");
        }
    }
    assert!(with_calls > 1000, "only {with_calls} had calls");
}

#[test]
fn what_models_vary_is_read_too() {
    let qwen = |inside: &str| format!("<function=plan>{inside}</tool_call>");
    for (format, text, expected) in [
        (ToolFormat::QwenXml, qwen("<parameter=city>\n\n a\n\n</parameter>"), json!({"city": "\n a\n"})),
        (
            ToolFormat::QwenXml,
            qwen("<parameter=code>12</parameter><parameter=x>12</parameter>"),
            json!({"code": "12", "x": 12}),
        ),
        (
            ToolFormat::QwenXml,
            qwen("<parameter=code>None</parameter><parameter=days>a</parameter>"),
            json!({"code": null, "days": "a"}),
        ),
        (
            ToolFormat::QwenXml,
            qwen("<parameter=stops>[{'rest': False}]</parameter>"),
            json!({"stops": [{"rest": false}]}),
        ),
        (
            ToolFormat::QwenXml,
            qwen(r#"<parameter=stops>["</parameter>"]</parameter>"#),
            json!({"stops": ["</parameter>"]}),
        ),
        (
            ToolFormat::Lfm2,
            r"<|tool_call_start|>[plan(a='\'\ud83c\udf26)\d', b=(-1.5e3, None,),)]".into(),
            json!({"a": "'🌦)\\d", "b": [-1500.0, null]}),
        ),
        (ToolFormat::Phi, r#"functools[{"name": "plan", "arguments": {}}]"#.into(), json!({})),
        (ToolFormat::Granite, r#"<tool_call> [{"name": "plan", "arguments": {}}]"#.into(), json!({})),
        (
            ToolFormat::Kimi,
            "<|tool_calls_section_begin|> <|tool_call_begin|> plan:0 <|tool_call_argument_begin|> <|tool_call_end|>"
                .into(),
            json!({}),
        ),
        (ToolFormat::Harmony, " to=functions.plan<|channel|>commentary json<|message|>".into(), json!({})),
        (
            ToolFormat::Muse,
            r#" to=plan.plan<|message|><atem:function_calls><atem:invoke name="plan.plan"></atem:invoke>"#.into(),
            json!({}),
        ),
        (
            ToolFormat::MinimaxM3,
            "<tool_call><invoke name=\"plan\"><stops></stops><city></city></invoke>".replace('<', "]<]minimax[>[<"),
            json!({"stops": [], "city": ""}),
        ),
    ] {
        let answer = parse(&text, &options(format));
        assert_eq!((calls_of(&answer), &*answer.content), (json!([["plan", expected]]), ""), "{text}");
    }
    for text in ["[1, 2]", "[see(this)]", "[a link](b)", "[f(a=b)]"] {
        assert_eq!(parse(text, &options(ToolFormat::Pythonic)).content, text);
    }
}

#[test]
fn a_string_between_tags_streams() {
    let tokenizer = load(&VOCABULARIES[1].0);
    let (mut output, mut deltas) = (Output::new(&tokenizer, &[], &options(ToolFormat::Glm47)), Vec::new());
    for id in encode(&tokenizer, "<tool_call>plan<arg_key>city</arg_key><arg_value>Os\"") {
        output.push(id, &mut deltas);
    }
    let arguments = Delta::ToolArguments { index: 0, text: r#"{"city": "Os\""#.into() };
    assert_eq!(deltas, [Delta::ToolCall { index: 0, name: "plan".into() }, arguments]);
}

/// A parser that read again all that it holds, for each character, would need minutes for each of these.
#[test]
fn long_and_deep_values_are_read_once() {
    let tokenizer = load(&VOCABULARIES[0].0);
    for format in ToolFormat::all() {
        let text = example(format).replace('3', &"[".repeat(100_000));
        let ids: Vec<_> = text.bytes().map(|byte| 3 + u32::from(byte)).collect();
        let answer = stream(&tokenizer, &ids, &options(format));
        assert!(answer.calls.iter().fold(answer.content.len(), |sum, (_, json)| sum + json.len()) > 100_000);
    }
}

#[test]
fn reasoning_is_read_and_may_come_before_constrained_text() {
    for (format, prompt, thought, header) in [
        (ReasoningFormat::Gemma4, "<|turn>model\n", "<|channel>thought\nHm<channel|>", ""),
        (ReasoningFormat::MinimaxM3, "ai\n", "<mm:think>Hm</mm:think>", ""),
        (ReasoningFormat::MinimaxM3, "ai\n", "</mm:think>", ""),
        (ReasoningFormat::MinimaxM3, "ai\n<mm:think>", "Hm</mm:think>", ""),
        (
            ReasoningFormat::Harmony,
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
        (ReasoningFormat::Harmony, "<|start|>assistant", "", "<|channel|>final<|message|>"),
        (
            ReasoningFormat::Muse,
            "<|start|>assistant",
            " to=self<|message|>Hm<|eom|><|start|>assistant",
            " to=user<|message|>",
        ),
    ] {
        assert_eq!(format.to_string().parse(), Ok(format));
        let reasoning = format.after(prompt);
        let [good, bad] = ["{}", "Yes"].map(|text| format!("{thought}{header}{text}"));
        let answer = parse(&good, &OutputOptions { reasoning, ..OutputOptions::default() });
        assert_eq!((&*answer.reasoning, &*answer.content), (if thought.contains("Hm") { "Hm" } else { "" }, "{}"));
        check(&GrammarSpec { reasoning, ..Constraint::JsonObject.into() }, &[&good], &[&bad]);
    }
    let muse = options(ToolFormat::Muse);
    let unended = parse(" to=self<|message|>Hm<|start|>assistant<|message|>Yes", &muse);
    assert_eq!((&*unended.reasoning, &*unended.content), ("Hm", "Yes"));
    assert_eq!(parse("total", &muse).content, "total");
    let continued = OutputOptions { reasoning: ReasoningFormat::Muse.after("<|message|>So"), ..muse };
    assert_eq!(parse(" to=be", &continued).content, " to=be");
}

#[test]
fn grammars_take_the_models_own_calls_and_no_invalid_ones() {
    for format in ToolFormat::all() {
        let good = example(format);
        let wrong = [("3", "0"), ("plan", "plot"), ("days", "daze"), ("12", "1234567890123"), ("rest", "best")];
        let wrong = wrong.map(|(old, new)| good.replace(old, new));
        let wrong = wrong.each_ref().map(String::as_str);
        let header = match format {
            ToolFormat::Harmony => "<|channel|>final<|message|>",
            ToolFormat::Muse => " to=user<|message|>",
            _ => "",
        };
        let [text, json] = ["Hello <", r#"{"a": 1}"#].map(|text| format!("{header}{text}"));
        check(&spec(format, NoCall::Forbidden), &[&good], &[&wrong[..], &[&text]].concat());

        let closer = if format == ToolFormat::Pythonic { "<|python_end|>" } else { "" };
        let [late, late_wrong] = [&good, wrong[0]].map(|calls| format!("{}{calls}{closer}", remark(format)));
        check(&spec(format, NoCall::Text), &[&good, &text, &late], &[wrong[0], wrong[1], &late_wrong]);

        let one_call = if format == ToolFormat::Llama { good.split("; ").next().unwrap() } else { &good };
        check(&spec(format, NoCall::Json(json!({"type": "object"}))), &[one_call, &json], &[&text]);
        let either = OutputOptions { calls_or_json: Some(["plan".into(), "pl".into()].into()), ..options(format) };
        assert_eq!(parse(&good, &either), parse(&good, &options(format)), "{format}");
        assert_eq!(parse(&json, &either).content, r#"{"a": 1}"#);
    }
}

#[test]
fn whatever_is_sampled_in_any_format_is_read_as_valid_calls() {
    let (mut rng, mut stops) = (StdRng::seed_from_u64(8), 0);
    let is_text = |value: &Value, most: usize| value.as_str().is_some_and(|text| text.chars().count() <= most);
    for format in ToolFormat::all() {
        for (files, engine) in VOCABULARIES.iter() {
            // Free reasoning would never end under uniform sampling, so the answer continues a message.
            let start = matcher(engine, GrammarSpec { reasoning: None, ..spec(format, NoCall::Forbidden) });
            for _ in 0..4 {
                let ids = walk(start.clone(), &mut rng);
                let answer = stream(&load(files), &ids, &OutputOptions { reasoning: None, ..options(format) });
                let text = load(files).decode(&ids, false);
                assert!(answer.content.is_empty() && !answer.calls.is_empty(), "{text}");
                for (name, json) in answer.calls {
                    let given: Value = serde_json::from_str(&json).unwrap();
                    let is_valid = |(key, value): (&String, &Value)| match key.as_str() {
                        "city" => is_text(value, 12),
                        "code" => value.is_null() || value.as_str().is_some_and(|code| code.parse::<u8>().is_ok()),
                        "days" => value.as_u64().is_some_and(|days| (1..=9).contains(&days)),
                        "stops" => value
                            .as_array()
                            .is_some_and(|all| all.len() <= 2 && all.iter().all(|it| is_text(&it["at"], 3))),
                        _ => key == "unit" && (value == "C" || value == "Cel"),
                    };
                    let is_plan = name == "plan" && !given["city"].is_null() && !given["days"].is_null();
                    assert!(is_plan || name == "pl" && given == json!({}), "{text}");
                    assert!(given.as_object().unwrap().iter().all(is_valid), "{text}");
                    stops += usize::from(given["stops"][0].is_object());
                }
            }
        }
    }
    assert!(stops > 10, "only {stops} calls had a list");
}

#[test]
fn a_tool_without_a_schema_takes_any_arguments() {
    let tools = ["plan", "pl"].map(|name| Tool { name: name.into(), parameters: json!({}), input: None }).to_vec();
    for format in ToolFormat::all() {
        let constraint =
            Constraint::ToolCalls { format, tools: tools.clone(), parallel: true, instead: NoCall::Forbidden };
        check(&GrammarSpec { reasoning: reasoning(format), ..constraint.into() }, &[&example(format)], &[]);
    }
}

#[test]
fn strings_without_quotes_follow_their_keywords_or_are_refused_by_name() {
    let spec = |format, name: &str, schema: Value| -> GrammarSpec {
        let tools = vec![Tool { name: "f".into(), parameters: json!({"properties": {name: schema}}), input: None }];
        Constraint::ToolCalls { format, tools, parallel: false, instead: NoCall::Forbidden }.into()
    };
    let call = |value: &str| format!("<tool_call>f<arg_key>a</arg_key><arg_value>{value}</arg_value></tool_call>");
    for (schema, good, bad) in [
        (json!({"type": "string", "format": "date"}), "2024-02-29", "2023-02-29"),
        (json!({"type": "string", "format": "email"}), "a.b@c.de", "a.b"),
        (json!({"type": "string", "format": "uri"}), "https://a.de/b?c=%20#d", "a b"),
        (json!({"type": "string", "pattern": "b\\n|^c", "minLength": 2}), "ab\nc", "c"),
        (json!({"type": "string"}), "</arg", "a</arg_value>b"),
        (json!({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}), "7", "3"),
    ] {
        check(&spec(ToolFormat::Glm47, "a", schema), &[&call(good)], &[&call(bad)]);
    }
    for (format, name, schema, reason) in [
        (ToolFormat::QwenXml, "a", json!({"type": "string", "format": "ipv6"}), "ipv6"),
        (ToolFormat::QwenXml, "a>b", json!({}), "`a>b`"),
        (ToolFormat::Gemma4, "a", json!({"type": "object", "minProperties": 1}), "minProperties"),
    ] {
        let error = VOCABULARIES[0].1.compile(&spec(format, name, schema)).unwrap_err().to_string();
        assert!(error.contains(reason) && error.contains("tool `f`"), "{error}");
    }
}

/// The lexer has only so much fuel for each mask, and a real vocabulary leads it into many more states.
#[test]
fn text_full_of_near_marks_stays_within_the_limits_of_a_mask() {
    let near = "a <b> <| <|en <|st é 東 </par </arg_ ]<] </｜ <|call";
    let schemas = json!({"properties": {"a": {"type": "string"}, "b": {"type": "string", "minLength": 9, "maxLength": 5000},
        "c": {"type": "string", "format": "uri", "maxLength": 2083}, "d": {"type": "string", "pattern": "^a.*l$", "maxLength": 99}}});
    let each = |shape: &str| {
        let members = [("a", near), ("b", near), ("c", "https://example.com/a?b=1"), ("d", near)];
        members.map(|(key, value)| shape.replace("KEY", key).replace("VALUE", value))
    };
    let harmony =
        ["analysis", "commentary"].map(|name| format!("<|channel|>{name}<|message|>{near}<|end|><|start|>assistant"));
    for (format, text) in [
        (ToolFormat::Harmony, harmony.concat()),
        (
            ToolFormat::QwenXml,
            format!("{near}<tool_call>\n<function=f>\n{}", each("<parameter=KEY>\nVALUE\n</parameter>\n").concat()),
        ),
        (ToolFormat::Gemma4, format!("<|tool_call>call:f{{{}", each("KEY:<|\"|>VALUE<|\"|>").join(","))),
    ] {
        let tools = vec![Tool { name: "f".into(), parameters: schemas.clone(), input: None }];
        let constraint = Constraint::ToolCalls { format, tools, parallel: true, instead: NoCall::Text };
        let mut matcher = matcher(&ENGINE, GrammarSpec { reasoning: reasoning(format), ..constraint.into() });
        for (place, id) in encode(&load(&SMOL), &text).into_iter().enumerate() {
            assert_eq!(matcher.mask().and_then(|_| matcher.accept(id)), Ok(()), "{format}, token {place}");
        }
    }
}
