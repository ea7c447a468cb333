use std::sync::LazyLock;

use baton_text::{
    Constraint, GrammarEngine, GrammarSpec, MAX_GRAMMAR_BYTES, Matcher, NoCall, OutputOptions, ReasoningFormat,
    TextFiles, Tool, ToolFormat,
};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::output::{calling, stream};
use crate::{PIECES, SMOL, encode, load};

/// A special token in every tokenizer here.
pub const EOS: u32 = 2;

/// With a padded vocabulary, as many models have.
pub fn engine(files: &TextFiles) -> GrammarEngine {
    GrammarEngine::new(files, load(files).vocab_size() + 40, &[EOS]).unwrap()
}

pub static ENGINE: LazyLock<GrammarEngine> = LazyLock::new(|| engine(&SMOL));

pub fn matcher(engine: &GrammarEngine, spec: impl Into<GrammarSpec>) -> Matcher {
    engine.matcher(&engine.compile(&spec.into()).unwrap()).unwrap()
}

pub fn allowed(matcher: &mut Matcher) -> Vec<u32> {
    let mask = matcher.mask().unwrap();
    (0..mask.len() as u32 * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

#[track_caller]
pub fn check(spec: impl Into<GrammarSpec>, good: &[&str], bad: &[&str]) {
    let start = matcher(&ENGINE, spec);
    let matches = |text: &str| {
        let mut matcher = start.clone();
        encode(&load(&SMOL), text).into_iter().all(|id| matcher.accept(id).is_ok())
            && allowed(&mut matcher).contains(&EOS)
    };
    for text in good {
        assert!(matches(text), "refused {text:?}");
    }
    for text in bad {
        assert!(!matches(text), "accepted {text:?}");
    }
}

/// Samples uniformly under the masks, and checks that forced tokens are just what the masks allow.
pub fn walk(mut matcher: Matcher, rng: &mut StdRng) -> Vec<u32> {
    let (mut ids, mut replay) = (Vec::new(), matcher.clone());
    while !matcher.is_finished() {
        let mut next = matcher.look_ahead(&[], 64).unwrap().draft;
        let was_forced = !next.is_empty();
        if !was_forced {
            next.push(*allowed(&mut matcher).choose(rng).unwrap());
        }
        for id in next {
            assert!(!was_forced || allowed(&mut replay) == [id]);
            matcher.accept(id).and(replay.accept(id)).unwrap();
            ids.push(id);
        }
    }
    assert_eq!(allowed(&mut matcher), [EOS]);
    ids
}

pub fn weather() -> Value {
    json!({"type": "object", "required": ["city_of_interest", "days"], "additionalProperties": false, "properties": {
        "city_of_interest": {"type": "string", "maxLength": 12}, "days": {"$ref": "#/$defs/few"}},
        "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}}})
}

#[track_caller]
pub fn assert_weather(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap();
    assert!(value["city_of_interest"].is_string() && (1..=9).contains(&value["days"].as_i64().unwrap()), "{text}");
}

#[test]
fn whatever_is_sampled_fits_the_schema() {
    let mut rng = StdRng::seed_from_u64(5);
    for (files, engine) in [(&SMOL, ENGINE.clone()), (&PIECES, engine(&PIECES))] {
        for _ in 0..10 {
            let ids = walk(matcher(&engine, Constraint::JsonSchema(weather())), &mut rng);
            assert_weather(&load(files).decode(&ids, false));
        }
    }
}

#[test]
fn required_calls_are_what_the_parser_reads() {
    let mut rng = StdRng::seed_from_u64(6);
    let tools = vec![
        Tool { name: "weather".into(), parameters: weather(), input: None },
        Tool { name: "we".into(), parameters: Value::Null, input: None },
    ];
    for (files, engine) in [(&SMOL, ENGINE.clone()), (&PIECES, engine(&PIECES))] {
        for format in [ToolFormat::Hermes, ToolFormat::Llama, ToolFormat::Mistral] {
            for parallel in [false, true, true] {
                let calls =
                    Constraint::ToolCalls { format, tools: tools.clone(), parallel, instead: NoCall::Forbidden };
                let answer = stream(&load(files), &walk(matcher(&engine, calls), &mut rng), &calling(format));
                assert!(answer.content.is_empty() && (answer.calls.len() == 1 || parallel && answer.calls.len() > 1));
                for (name, arguments) in answer.calls {
                    match &*name {
                        "we" => assert_eq!(serde_json::from_str::<Value>(&arguments).unwrap(), json!({})),
                        "weather" => assert_weather(&arguments),
                        other => panic!("called {other}"),
                    }
                }
            }
        }
    }
}

fn weather_or(format: ToolFormat, instead: NoCall) -> Constraint {
    let tools = vec![Tool { name: "weather".into(), parameters: weather(), input: None }];
    Constraint::ToolCalls { format, tools, parallel: true, instead }
}

/// A call that fits the tool, then one with wrong arguments and one of another tool.
fn calls(format: ToolFormat) -> [String; 3] {
    [("weather", 1), ("weather", 0), ("other", 1)].map(|(name, days)| {
        let arguments = format!(r#"{{"city_of_interest": "Oslo", "days": {days}}}"#);
        match format {
            ToolFormat::Hermes => {
                format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
            }
            ToolFormat::Llama => format!(r#"{{"name": "{name}", "parameters": {arguments}}}"#),
            _ => format!(r#"[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}}}]"#),
        }
    })
}

#[test]
fn calls_in_free_text_must_be_valid() {
    for format in [ToolFormat::Hermes, ToolFormat::Llama, ToolFormat::Mistral] {
        let lead = if format == ToolFormat::Llama { "Wait. <|python_tag|>" } else { "Wait. " };
        let ([good, wrong, other], spec) = (calls(format), weather_or(format, NoCall::Text));
        let late = [&good, &wrong, &other].map(|call| format!("{lead}{call}"));
        let trailing = format!(r#"{good} {{"name": "other", "arguments": {{}}}}"#);
        check(
            spec.clone(),
            &["", "No {call} <tool", &good, &late[0]],
            &[&wrong, &other, &late[1], &late[2], &trailing],
        );

        let thinking = GrammarSpec { reasoning: ReasoningFormat::Think.after(""), ..spec.clone().into() };
        let [good, wrong] = [&good, &wrong].map(|call| format!("<think>{}</think>\n\n{call}", late[2]));
        check(thinking, &["Hello", "<think>a</think>b", &good], &[&wrong]);

        // Here the opener is a special token, which a model could also spell out.
        let start = matcher(&engine(&PIECES), spec);
        let takes =
            |ids: Vec<u32>| ids.into_iter().try_fold(start.clone(), |mut it, id| it.accept(id).map(|()| it)).is_ok();
        for (text, is_valid) in late.iter().zip([true, false, false]) {
            assert_eq!(takes(encode(&load(&PIECES), text)), is_valid, "{text}");
            assert_eq!(takes(text.bytes().map(|byte| 3 + u32::from(byte)).collect()), is_valid, "{text}");
        }
    }
}

#[test]
fn an_answer_is_a_call_or_fits_the_schema() {
    let schema = json!({"type": ["object", "array"], "required": ["name", "parameters"], "additionalProperties": false,
        "properties": {"name": {"$ref": "#/$defs/text"}, "parameters": {"$ref": "#/$defs/text"}},
        "$defs": {"text": {"type": "string", "pattern": "^[^w]*$", "minLength": 1, "maxLength": 99}}});
    let answers = [r#"{"name": "<tool_call>{}", "parameters": "[TOOL_CALLS]a{}"}"#, r#"[["<|python_tag|>{}"]]"#];
    for format in [ToolFormat::Hermes, ToolFormat::Llama, ToolFormat::Mistral] {
        let [good, wrong, other] = calls(format);
        let spec = weather_or(format, NoCall::Json(schema.clone()));
        check(spec, &[&good, answers[0], answers[1]], &[&wrong, &other, "{}", "Hello"]);
        let options = OutputOptions { calls_or_json: Some(["weather".into()].into()), ..calling(format) };
        let parse = |text| stream(&load(&SMOL), &encode(&load(&SMOL), text), &options);
        assert_eq!((parse(&good).calls.len(), &*parse(&good).content), (1, ""));
        for answer in answers {
            assert_eq!((parse(answer).calls.len(), &*parse(answer).content), (0, answer));
        }
    }
}

#[test]
fn fixed_text_is_forced_in_the_tokenizers_own_tokens() {
    let text = "The capital of France is Paris.";
    assert_eq!(
        matcher(&ENGINE, Constraint::Choice(vec![text.into()])).look_ahead(&[], 64).unwrap().draft,
        encode(&load(&SMOL), text)
    );
    let forced = matcher(&engine(&PIECES), Constraint::Regex("hi hi</s>".into())).look_ahead(&[], 64).unwrap().draft;
    assert_eq!(load(&PIECES).decode(&forced, true), "hi hi</s>");
}

#[test]
fn long_forced_text_keeps_its_tokens_and_has_a_limit() {
    let text = "The capital of France is Paris, naïvely. ".repeat(60) + "Done";
    let ids = walk(matcher(&ENGINE, Constraint::Choice(vec![text.clone()])), &mut StdRng::seed_from_u64(1));
    assert_eq!(ids, encode(&load(&SMOL), &text));

    let mut endless = matcher(&ENGINE, Constraint::Grammar("start: /[xy]/ A A A\nA: /a{100000}b/".into()));
    endless.accept(encode(&load(&SMOL), "x")[0]).unwrap();
    assert!(endless.mask().unwrap_err().to_string().contains("forces more than 262144 bytes"));
}

#[test]
fn a_draft_ends_at_the_first_guess_that_the_grammar_forbids() {
    let id = |text| encode(&load(&SMOL), text)[0];
    let mut digits = matcher(&ENGINE, Constraint::Regex("[0-9]{2}[a-z]+".into()));
    let found = digits.look_ahead(&[id("1"), id("2"), id("3"), id("a")], 16).unwrap();
    assert_eq!(found.draft, [id("1"), id("2")]);
    let mut masks = vec![digits.mask().unwrap()];
    masks.extend(found.draft.iter().map(|&token| digits.accept(token).and_then(|()| digits.mask()).unwrap()));
    assert_eq!(found.masks, masks);
}

#[test]
fn an_interrupt_stops_only_the_matchers_that_were_detached_for_it() {
    let (mut shared, interrupt) = (matcher(&ENGINE, Constraint::JsonObject), baton_text::Interrupt::default());
    let mut own = shared.detach(&interrupt).clone();
    assert_eq!(own.mask(), shared.mask());
    interrupt.raise();
    assert!(own.mask().is_err() && shared.mask().is_ok());
}

#[test]
fn json_whitespace_is_bounded() {
    let wide = format!("{{\n{}}}", " ".repeat(21));
    check(Constraint::JsonObject, &["{}", "{\"a\": [1, {}]}", "{\n  \"a\": 1\n}"], &["[]", "{\n\n}", &wide, "{} "]);
    let spaced = |pattern: &str| GrammarSpec { whitespace: Some(pattern.into()), ..Constraint::JsonObject.into() };
    check(spaced(""), &["{\"a\":1}"], &["{\"a\": 1}"]);
    check(spaced(r"\s*"), &["{\n\n}", "{}"], &[]);
}

#[test]
fn regexes_and_choices() {
    check(Constraint::Regex(r"^\d{2}/(a|é)+$".into()), &["12/aé"], &["1/a", "12/", "١٢/a"]);
    check(Constraint::Regex(String::new()), &[""], &["a"]);
    let choices = ["no", "not \"now\"", "a|b\n"];
    check(Constraint::Choice(choices.map(String::from).into()), &choices, &["", "not", "a"]);
}

#[test]
fn gbnf_and_lark() {
    let sums = "# Sums: nested\nroot ::= term (ws [-+] ws term)*\nterm ::=\n  [0-9]{1,3} |\n  \"(\" root \")\"\nws ::= | \" \"";
    check(Constraint::Grammar(sums.into()), &["1", "(1 + 23)-456"], &["", "1234", "(1", "1  + 2"]);
    let overlapping = r##"root ::= "a"+ "ab" my-end  my-end ::= [^\]\x41-Z] "#\u00e9"? ."##;
    check(Constraint::Grammar(overlapping.into()), &["aab/\n", "aaabx#é!"], &["abxy", "aab]y", "aabBy"]);
    check(Constraint::Grammar("start: WORD (\",\" WORD)*\nWORD: /[a-z]+/".into()), &["a,bc"], &["a,"]);
}

#[test]
fn structural_tags() {
    let structure =
        |name: &str| json!({"begin": format!("<call={name}>"), "schema": {"type": "integer"}, "end": "</call>"});
    let listed = json!({"structures": [structure("a"), structure("b")], "triggers": ["<call="]});
    let good = ["", "text <cal", "x <call=a>1</call> y <call=b>2</call>"];
    check(Constraint::StructuralTag(listed), &good, &["<call=c>1</call>", "x <call=a>no</call>", "<call=a>1"]);

    let special = json!({"structures": [{"begin": "<repo_name>n=", "schema": {"type": "null"}, "end": "<reponame>"}], "triggers": ["<repo"]});
    check(Constraint::StructuralTag(special), &["a<repo_name>n=null<reponame>b"], &["a<repo_name>b"]);

    let note = json!({"type": "tag", "begin": "<n>", "content": {"type": "any_text"}, "end": "</n>"});
    let answer = json!({"type": "or", "elements": [{"type": "const_string", "value": "no"}, {"type": "regex", "pattern": "[0-9]+"}]});
    let notes = json!({"type": "tags_with_separator", "tags": [note], "separator": ",", "at_least_one": true});
    let format = json!({"format": {"type": "sequence", "elements": [notes, answer]}});
    check(Constraint::StructuralTag(format), &["<n>a</n>no", "<n></n>,<n>b</n>12"], &["no", "<n>a</n>yes"]);
}

#[test]
fn reasoning_comes_before_the_constraint() {
    let after =
        |prompt| GrammarSpec { reasoning: ReasoningFormat::Think.after(prompt), ..Constraint::JsonObject.into() };
    check(after(""), &["{}", "<think>a {</think>\n\n{}"], &["a</think>{}", "<think>a</think>b"]);
    check(after("<think>"), &["a</think>{}"], &["{}"]);
}

#[test]
fn a_bad_grammar_is_refused_with_its_reason() {
    let free = json!({"type": "any_text"});
    for (constraint, reason) in [
        (Constraint::JsonSchema(json!({"type": "nonsense"})), "nonsense"),
        (Constraint::JsonSchema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Constraint::JsonSchema(json!({"$ref": "#/$defs/absent"})), "absent"),
        (Constraint::JsonSchema(json!(7)), "must be an object"),
        (Constraint::Regex("(a".into()), "unclosed"),
        (Constraint::Regex("a".repeat(MAX_GRAMMAR_BYTES)), "larger"),
        (Constraint::Regex("a?".repeat(60_000)), "1000 optional parts"),
        (Constraint::Choice(Vec::new()), "nothing to choose"),
        (Constraint::Grammar("root ::= absent".into()), "absent"),
        (Constraint::Grammar("root ::= \"a".into()), "missing"),
        (Constraint::Grammar("root ::= ::= a".into()), "name"),
        (Constraint::StructuralTag(json!({"format": {"type": "sequence", "elements": [free, free]}})), "free text"),
    ] {
        let error = ENGINE.compile(&constraint.into()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    let without = GrammarEngine::new(&TextFiles::default(), 9, &[]).unwrap();
    assert!(without.compile(&Constraint::JsonObject.into()).unwrap_err().to_string().contains("tokenizer"));
}

#[test]
fn a_grammar_that_would_fail_within_an_answer_fails_its_trial() {
    let explosive = "([a-z ]*[aeiou ][a-z ]{200})+Q";
    let properties =
        json!({"free": {"type": "string"}, "far": {"type": "string", "pattern": format!("^{explosive}$")}});
    let in_schema = json!({"type": "object", "properties": properties, "required": ["free", "far"]});
    for (constraint, reason) in
        [(Constraint::Regex(explosive.into()), "would fail at"), (Constraint::JsonSchema(in_schema), "its patterns")]
    {
        let spec = constraint.into();
        assert!(ENGINE.compile(&spec).is_ok());
        let error = ENGINE.compile_and_try(&spec).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_trial_finds_where_an_ambiguous_grammar_becomes_slow() {
    let slow_after = |constraint: Constraint| ENGINE.compile_and_try(&constraint.into()).unwrap().slow_after;
    assert!(slow_after(Constraint::Grammar("start: s\ns: s s | s s s | /[a-z ]/".into())).is_some());
    assert_eq!(slow_after(Constraint::Grammar("start: s\ns: s \"+\" s | /[0-9]+/".into())), None);
    assert_eq!(slow_after(Constraint::JsonSchema(weather())), None);
}

#[test]
fn a_long_chain_of_rules_does_not_overflow_the_stack() {
    let chain: String = (0..12_000).map(|rule| format!("r{rule}: r{}\n", rule + 1)).collect();
    check(Constraint::Grammar(format!("start: r0\n{chain}r12000: \"a\"")), &["a"], &["b"]);
}

#[test]
fn a_model_may_have_no_end_token() {
    let engine = GrammarEngine::new(&PIECES, load(&PIECES).vocab_size(), &[]).unwrap();
    let mut matcher = matcher(&engine, Constraint::Regex("a".into()));
    matcher.accept(3 + u32::from(b'a')).unwrap();
    assert!(matcher.is_finished());
    assert!(matcher.mask().unwrap_err().to_string().contains("no stop id"));
}
