//! The grammars of custom tools, which hold in each format's own way to write a string.

use baton_text::{Constraint, GrammarSpec, InputGrammar, NoCall, OutputOptions, Tool, ToolFormat, ToolTypes};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use crate::calls::VOCABULARIES;
use crate::grammar::{ENGINE, check, matcher, walk};
use crate::load;
use crate::output::stream;

const EDITS: &str = r#"
// Each edit names a file, and lists its new lines.
?start: "BEGIN" LF edit+ "END"i LF?
edit: "file " /.+/ LF line~1..3 -> change
    # A removal has no lines.
    | "drop " NAME LF
line: ("+" | "-") /(.*)/ LF
NAME.2: ("a".."c" | D)+
%import common.LF
%import common.DIGIT -> D
"#;

const LISTS: &str = r#"
start: item
item: "[" [item ("," item)*] "]" | ESCAPED_STRING | INT
%import common (ESCAPED_STRING, INT, WS)
%ignore WS
"#;

fn parameters() -> Value {
    json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})
}

fn spec(format: ToolFormat, input: InputGrammar) -> GrammarSpec {
    let tools = vec![Tool { name: "run".into(), parameters: parameters(), input: Some(input) }];
    Constraint::ToolCalls { format, tools, parallel: false, instead: NoCall::Forbidden }.into()
}

fn lark(text: &str) -> InputGrammar {
    InputGrammar::Lark(text.into())
}

fn call(format: ToolFormat, input: &str) -> String {
    let inside = match format {
        ToolFormat::Hermes => format!(r#"{{"name": "run", "arguments": {{"input": {}}}}}"#, json!(input)),
        _ => format!("<function=run>\n<parameter=input>\n{input}\n</parameter>\n</function>"),
    };
    format!("<tool_call>\n{inside}\n</tool_call>")
}

fn tagged() -> ToolFormat {
    "qwen3_coder".parse().unwrap()
}

#[track_caller]
fn check_inputs(format: ToolFormat, grammar: InputGrammar, good: &[&str], bad: &[&str]) {
    let [good, bad] = [good, bad].map(|inputs| Vec::from_iter(inputs.iter().map(|input| call(format, input))));
    let [good, bad] = [&good, &bad].map(|calls| Vec::from_iter(calls.iter().map(String::as_str)));
    check(spec(format, grammar), &good, &bad);
}

#[test]
fn a_grammar_holds_whether_or_not_its_text_is_escaped() {
    for format in [ToolFormat::Hermes, tagged()] {
        let good = ["BEGIN\nfile a \"b\"\n+\tif x < 1: print('\\n')\n-\ndrop c1\nend\n", "BEGIN\ndrop a\nEND"];
        let bad = ["BEGIN\nEND", "BEGIN\ndrop d\nEND", "BEGIN\nfile a\n+\n+\n+\n+\nEND", "BEGIN\\ndrop a\\nEND"];
        check_inputs(format, lark(EDITS), &good, &bad);
        let regex = InputGrammar::Regex(r#"^\d+/"[^"]*"\n$"#.into());
        check_inputs(format, regex, &["12/\"a\\\té\"\n"], &["12/\"a\"", "x12/\"\"\n", "1/\"\"\"\n"]);
        let spaced = lark("start: \"a\" \"\\\"\"+\n%import common.WS\n%ignore WS");
        check_inputs(format, spaced, &["a\"", " a \n\"\t\" "], &["a", "a b\""]);
    }
}

#[test]
fn a_recursive_grammar_holds_in_a_json_string() {
    let good = ["[1, \"a\\\"b\",\n\t[[], \"\"]]", "7"];
    check_inputs(ToolFormat::Hermes, lark(LISTS), &good, &["[1", "[1,]", "\"a", "[1 2]"]);
}

#[test]
fn whatever_is_sampled_in_any_format_is_read_as_input_that_matches() {
    let grammar = lark(r#"start: "a" ("\"" | "\\" | "\n" | "é")~3 /[0-9]/"#);
    let (mut rng, parameters) = (StdRng::seed_from_u64(3), parameters());
    for format in ToolFormat::all() {
        for (files, engine) in VOCABULARIES.iter() {
            let tool_types = ToolTypes::new([("run", &parameters)]);
            let options = OutputOptions { tools: Some(format), tool_types, ..OutputOptions::default() };
            let ids = walk(matcher(engine, spec(format, grammar.clone())), &mut rng);
            let (answer, text) = (stream(&load(files), &ids, &options), load(files).decode(&ids, false));
            let arguments: Value = serde_json::from_str(&answer.calls[0].1).unwrap();
            let input: Vec<char> = arguments["input"].as_str().unwrap().chars().collect();
            let ['a', middle @ .., '0'..='9'] = &input[..] else { panic!("{text}") };
            assert!(middle.len() == 3 && middle.iter().all(|c| "\"\\\né".contains(*c)), "{text}");
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_reason() {
    let cases = [
        (tagged(), lark(LISTS), "a recursive grammar"),
        (ToolFormat::Hermes, lark("start: missing"), "`missing` is not defined"),
        (ToolFormat::Hermes, lark("other: \"a\""), "`start` is not defined"),
        (ToolFormat::Hermes, lark("start: %json {}"), "`%json` is not supported"),
        (ToolFormat::Hermes, lark("start: \"a"), "`\"` is not supported"),
        (ToolFormat::Hermes, lark("%declare A\nstart: A"), "found `%declare A`"),
        (ToolFormat::Hermes, InputGrammar::Regex("a^b".into()), "anchors only at its ends"),
        (ToolFormat::Hermes, InputGrammar::Regex("(?=a)".into()), "look-around"),
    ];
    for (format, grammar, reason) in cases {
        let error = ENGINE.compile(&spec(format, grammar)).unwrap_err().to_string();
        assert!(error.contains(reason) && error.contains("the tool `run`"), "{error}");
    }
}
