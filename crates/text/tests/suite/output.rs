use baton_text::{Delta, Output, OutputOptions, Reasoning, ReasoningFormat, Tokenizer, ToolFormat};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{PIECES, SMOL, encode, jumble, load};

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<(String, String)>,
    pub stop: Option<usize>,
}

pub fn stream(tokenizer: &Tokenizer, ids: &[u32], options: &OutputOptions) -> Answer {
    let (mut output, mut answer, mut deltas) = (Output::new(tokenizer, &[], options), Answer::default(), Vec::new());
    for &id in ids {
        let mut released = Vec::new();
        answer.stop = output.push(id, &mut released);
        deltas.extend(released);
    }
    output.finish(&mut deltas);
    for delta in deltas {
        match delta {
            Delta::Content(text) => answer.content += &text,
            Delta::Reasoning(text) => answer.reasoning += &text,
            Delta::ToolCall { index, name } => {
                assert_eq!(index, answer.calls.len());
                answer.calls.push((name, String::new()));
            }
            Delta::ToolArguments { index, text } => {
                assert_eq!(index + 1, answer.calls.len());
                answer.calls[index].1 += &text;
            }
        }
    }
    assert_eq!(output.tool_calls(), answer.calls.len());
    answer
}

/// The answer for `text`, which must be the same byte by byte and with a token boundary at any position.
pub fn parse(text: &str, options: &OutputOptions) -> Answer {
    let bytes: Vec<u32> = b" ".iter().chain(text.as_bytes()).map(|&byte| 3 + u32::from(byte)).collect();
    let answer = stream(&load(&PIECES), &bytes, options);
    let smol = load(&SMOL);
    for (cut, _) in text.char_indices() {
        let ids = [encode(&smol, &text[..cut]), encode(&smol, &text[cut..])].concat();
        assert_eq!(stream(&smol, &ids, options), answer, "{text:?} cut at {cut}");
    }
    answer
}

fn stopping(stops: &[&str]) -> OutputOptions {
    OutputOptions { stops: stops.iter().collect(), ..OutputOptions::default() }
}

pub fn calling(format: ToolFormat) -> OutputOptions {
    OutputOptions { tools: Some(format), ..OutputOptions::default() }
}

fn thinking(open: bool) -> OutputOptions {
    OutputOptions { reasoning: Some(Reasoning { format: ReasoningFormat::Think, open }), ..OutputOptions::default() }
}

#[track_caller]
fn assert_calls(format: ToolFormat, text: &str, content: &str, calls: &[(&str, &str)]) {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.to_string())).collect();
    assert_eq!(parse(text, &calling(format)), Answer { content: content.into(), calls, ..Answer::default() });
}

#[test]
fn any_bytes_stream_as_they_decode_at_once() {
    let (tokenizer, mut rng) = (load(&PIECES), StdRng::seed_from_u64(2));
    let bytes = "a é東🌦".as_bytes();
    for _ in 0..2000 {
        let ids: Vec<_> = (0..8).map(|_| 3 + u32::from(bytes[rng.random_range(0..bytes.len())])).collect();
        assert_eq!(stream(&tokenizer, &ids, &OutputOptions::default()).content, tokenizer.decode(&ids, true));
    }
}

#[test]
fn the_first_space_stays_only_after_a_prompt() {
    let tokenizer = load(&PIECES);
    let hi = tokenizer.token_id("▁hi").unwrap();
    for (prompt, expected) in [(&[1][..], "hi"), (&[1, hi], " hi")] {
        let mut deltas = Vec::new();
        Output::new(&tokenizer, prompt, &OutputOptions::default()).push(hi, &mut deltas);
        assert_eq!(deltas, [Delta::Content(expected.into())]);
    }
}

#[test]
fn special_tokens_show_only_on_request_or_as_marks() {
    let tokenizer = load(&PIECES);
    let ids = encode(&tokenizer, "[THINK]a[/THINK]b[TOOL_CALLS]f{}</s>");
    assert_eq!(stream(&tokenizer, &ids, &OutputOptions::default()).content, "abf{}");
    let kept = OutputOptions { keep_special: true, ..OutputOptions::default() };
    assert_eq!(stream(&tokenizer, &ids, &kept).content, "[THINK]a[/THINK]b[TOOL_CALLS]f{}</s>");
    let parsed = OutputOptions { reasoning: ReasoningFormat::Mistral.after(""), ..calling(ToolFormat::Mistral) };
    let calls = vec![("f".into(), "{}".into())];
    assert_eq!(
        stream(&tokenizer, &ids, &parsed),
        Answer { reasoning: "a".into(), content: "b".into(), calls, stop: None }
    );
}

#[test]
fn stops_agree_with_a_search_of_the_whole_text() {
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..600 {
        let fragments = ["a", "a", "b", " ", "🌦"];
        let stops = [(); 3].map(|()| jumble(&mut rng, &fragments, 5));
        let (text, keep_stop) = (jumble(&mut rng, &fragments, 12), rng.random());
        let first = stops.iter().filter(|stop| !stop.is_empty());
        let first = first.filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        let answer =
            parse(&text, &OutputOptions { stops: stops.iter().collect(), keep_stop, ..OutputOptions::default() });
        let length = first.map_or(text.len(), |(end, start)| if keep_stop { end } else { start });
        assert_eq!(answer.content, text[..length], "{text:?} {stops:?}");
        assert_eq!(answer.stop.map(|index| &*stops[index]), first.map(|(end, start)| &text[start..end]));
    }
}

#[test]
fn text_is_held_only_while_it_could_be_a_stop() {
    let tokenizer = load(&PIECES);
    let mut output = Output::new(&tokenizer, &[], &stopping(&["abc"]));
    let released = b"xabab".map(|byte| {
        let mut deltas = Vec::new();
        output.push(3 + u32::from(byte), &mut deltas);
        deltas.pop()
    });
    assert_eq!(released, [Some(Delta::Content("x".into())), None, None, Some(Delta::Content("ab".into())), None]);
}

/// A parser that read again all that it holds, for each character, would need hours for this.
#[test]
fn a_long_run_of_held_text_is_read_once() {
    let tokenizer = load(&PIECES);
    let options = OutputOptions { tools: Some(ToolFormat::Llama), ..thinking(false) };
    let (mut output, mut deltas) = (Output::new(&tokenizer, &[], &options), Vec::new());
    let text = "\n".repeat(500_000) + "x";
    for byte in text.bytes() {
        output.push(3 + u32::from(byte), &mut deltas);
    }
    assert!(deltas == [Delta::Content(text)]);
}

#[test]
fn a_stop_within_min_tokens_is_text() {
    let ids = b"a.b.c".map(|byte| 3 + u32::from(byte));
    assert_eq!(stream(&load(&PIECES), &ids, &OutputOptions { min_tokens: 2, ..stopping(&["."]) }).content, "a.b");
}

#[test]
fn reasoning_is_split_from_content() {
    for (open, text, reasoning, content) in [
        (false, "\n<think>\nIs a </b?\n</think>\n\nYes </think>", "Is a </b?\n", "Yes </think>"),
        (false, " <thin air> <think>", "", " <thin air> <think>"),
        (false, "<think>cut </thi", "cut </thi", ""),
        (false, "<thi", "", "<thi"),
        (true, "Hmm</think>Yes", "Hmm", "Yes"),
        (true, "<think>Hmm</think>Yes", "Hmm", "Yes"),
        (true, "</think>Yes", "", "Yes"),
    ] {
        let answer = parse(text, &thinking(open));
        assert_eq!((&*answer.reasoning, &*answer.content), (reasoning, content), "{text:?}");
    }
}

#[test]
fn the_prompt_says_where_reasoning_stands() {
    let open = |prompt| ReasoningFormat::Think.after(prompt).map(|reasoning| reasoning.open);
    assert_eq!(["assistant\n", "<think>\n", "<think>\n\n</think>\n\n"].map(open), [Some(false), Some(true), None]);
}

#[test]
fn reasoning_tokens_are_counted_with_their_marks() {
    let tokenizer = load(&PIECES);
    let options = OutputOptions { reasoning: ReasoningFormat::Mistral.after(""), ..OutputOptions::default() };
    let mut output = Output::new(&tokenizer, &[], &options);
    for id in encode(&tokenizer, "[THINK]hi[/THINK]hi hi") {
        output.push(id, &mut Vec::new());
    }
    assert_eq!(output.reasoning_tokens(), 3);
}

#[test]
fn hermes_calls() {
    let check = |text: &str, content, calls: &[_]| assert_calls(ToolFormat::Hermes, text, content, calls);
    let nested = r#"{"a": {"b": [1, "}\"</tool_call>🌦"]}}"#;
    check(
        &format!("Sure.\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {nested}}}\n</tool_call>"),
        "Sure.",
        &[("f", nested)],
    );
    check(
        "<tool_call>{\"arguments\": {}, \"id\": 7, \"name\": \"f\"}</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call> Done",
        "Done",
        &[("f", "{}"), ("g", "{}")],
    );
    check(r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>"#, "", &[("f", r#"{"a": 1}"#)]);
    check(r#"<tool_call>{"name": "f", "arguments": null}</tool_call>"#, "", &[("f", "{}")]);
    check(r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, "", &[("f", r#"{"a": 1}"#)]);
    check(r#"<tool_call>{"name": "f", "arguments": {"a": "cu"#, "", &[("f", r#"{"a": "cu"#)]);
    for text in
        ["a <tool_cal b ", "<tool_call></tool_call>", "<tool_call>{\"name\": \"cu", "<tool_call>{\"a\": 1}</tool_call>"]
    {
        check(text, text, &[]);
    }
}

#[test]
fn llama_calls() {
    let check = |text, content, calls: &[_]| assert_calls(ToolFormat::Llama, text, content, calls);
    check(r#" {"type": "function", "name": "f", "parameters": {"a": 1}}"#, "", &[("f", r#"{"a": 1}"#)]);
    check(
        r#"Hm <|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "arguments": {}}"#,
        "Hm",
        &[("f", "{}"), ("g", "{}")],
    );
    for text in [r#"{"name": "Ada", "age": 36}"#, r#"Like {"name": "f", "parameters": {}}"#, " {x}", "  "] {
        check(text, text, &[]);
    }
}

#[test]
fn mistral_calls() {
    let check = |text, content, calls: &[_]| assert_calls(ToolFormat::Mistral, text, content, calls);
    let both = [("f", r#"{"a": [1]}"#), ("g", "{}")];
    check(
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": [1]}, "id": "x"}, {"name": "g", "arguments": {}}]"#,
        "",
        &both,
    );
    check(r#"Ok[TOOL_CALLS]f[ARGS]{"a": [1]}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}"#, "Ok", &both);
    check("[TOOL_CALLS]no such {thing}", "[TOOL_CALLS]no such {thing}", &[]);
}

#[test]
fn jumbled_marks_parse_alike_in_any_chunks_and_lose_no_plain_text() {
    let fragments = [
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
        "<think>",
        "</think>",
        "<",
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\\",
        ":",
        ",",
        " ",
        "\n",
        "f",
        "1",
        "🌦",
        "{\"name\": \"f\"",
        ", \"arguments\": ",
        "{\"a\": 1}",
    ];
    let (mut rng, mut calls) = (StdRng::seed_from_u64(4), 0);
    for round in 0..900 {
        let (format, start) = [(ToolFormat::Hermes, 0), (ToolFormat::Mistral, 2), (ToolFormat::Llama, 4)][round % 3];
        let call = [fragments[start], fragments[21], fragments[22]][..rng.random_range(0..=3)].concat();
        let text = jumble(&mut rng, &fragments, 3) + &call + &jumble(&mut rng, &fragments, 8);
        let reasoning = thinking(rng.random()).reasoning.filter(|_| round % 4 == 0);
        let answer = parse(&text, &OutputOptions { reasoning, ..calling(format) });
        calls += answer.calls.len();
        if answer.calls.is_empty() && reasoning.is_none() {
            assert_eq!(answer.content, text);
        }
    }
    assert!(calls > 30, "the jumbles held only {calls} calls");
}

#[test]
fn a_special_token_stops_the_text_without_being_shown() {
    let tokenizer = load(&SMOL);
    let ids = encode(&tokenizer, "a<repo_name>b<|im_start|>c<|im_start|>user d");
    let shown = |stops| {
        let answer = stream(&tokenizer, &ids, &stopping(stops));
        (answer.content, answer.stop)
    };
    assert_eq!(shown(&["<repo_name>"]), ("a".into(), Some(0)));
    assert_eq!(shown(&["<|im_start|>user"]), ("abc".into(), Some(0)));
    assert_eq!(shown(&["|", "<repo_name>x"]), ("abcuser d".into(), None));
}
