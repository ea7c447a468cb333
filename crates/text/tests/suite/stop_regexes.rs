use std::sync::Arc;

use baton_text::{Delta, Output, OutputOptions, StopRegexes, StopTable};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use regex_automata::meta::Regex;

use crate::output::{parse, stream};
use crate::{PIECES, jumble, load};

fn compile(patterns: &[&str]) -> Result<StopRegexes, String> {
    StopRegexes::new(&Vec::from_iter(patterns.iter().map(|pattern| pattern.to_string())))
}

fn stopping(patterns: &[&str]) -> OutputOptions {
    let regexes = Arc::new(compile(patterns).unwrap());
    OutputOptions { stops: StopTable::default().with_regexes(Some(regexes)), ..OutputOptions::default() }
}

fn byte_ids(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| 3 + u32::from(byte)).collect()
}

#[test]
fn the_match_that_ends_first_stops_the_text() {
    let mut rng = StdRng::seed_from_u64(5);
    for _ in 0..300 {
        let parts = ["a", "b", "a+", "b*", "[ab]{2}", "(a|b🌦)", ".", "🌦?", r"\s", "[^a]"];
        let pattern = jumble(&mut rng, &parts, 3) + ["a", "🌦", "b+"][rng.random_range(0..3)];
        let (text, keep_stop) = (jumble(&mut rng, &["a", "a", "b", " ", "\n", "🌦"], 12), rng.random());
        let at_end = Regex::new(&format!("{pattern}$")).unwrap();
        let mut ends = (0..=text.len()).filter(|&end| text.is_char_boundary(end));
        let found = ends.find_map(|end| at_end.find(&text[..end]));
        let answer = parse(&text, &OutputOptions { keep_stop, ..stopping(&[&pattern]) });
        let length = found.map_or(text.len(), |found| if keep_stop { found.end() } else { found.start() });
        assert_eq!((&*answer.content, answer.stop), (&text[..length], found.map(|_| 0)), "{pattern:?} {text:?}");
    }
}

#[test]
fn boundaries_wait_for_the_next_character_and_ends_do_not() {
    for (pattern, text, kept) in [
        (r"\bné\b", "année nés né, oui", "année nés "),
        (r"[.!]$", "Yes. No.", "Yes"),
        (r"(?m)^b$", "ab\nbc\nb\nd", "ab\nbc\n"),
        (r"^b", "ab", "ab"),
        (r"(?i)end\Z", "the END of", "the "),
    ] {
        assert_eq!(parse(text, &stopping(&[pattern])).content, kept, "{pattern}");
    }
    assert_eq!(parse("a né.", &OutputOptions { keep_stop: true, ..stopping(&[r"né\b"]) }).content, "a né");
}

#[test]
fn strings_and_regexes_are_numbered_together_and_obey_min_tokens() {
    let stops = StopTable::from_iter(["z"]).with_regexes(Some(Arc::new(compile(&["q", r"\d"]).unwrap())));
    assert_eq!(Vec::from_iter(stops.stops()), ["z", "q", r"\d"]);
    let options = OutputOptions { stops, min_tokens: 2, ..OutputOptions::default() };
    let answer = stream(&load(&PIECES), &byte_ids("a1b2z"), &options);
    assert_eq!((&*answer.content, answer.stop), ("a1b", Some(2)));
}

#[test]
fn text_is_held_only_while_it_could_match_and_within_a_bound() {
    let released = |pattern: &str, text: &str| {
        let mut output = Output::new(&load(&PIECES), &[], &stopping(&[pattern]));
        let release = |id| {
            let mut deltas = Vec::new();
            output.push(id, &mut deltas);
            if let Some(Delta::Content(text)) = deltas.pop() { text } else { String::new() }
        };
        Vec::from_iter(byte_ids(text).into_iter().map(release))
    };
    assert_eq!(released(r"\d+;", "a12b3;"), ["a", "", "", "12b", "", ""]);
    assert_eq!(released("a.*z", &("a".repeat(1500) + "z")).concat().len(), 1501 - 1024);
}

#[test]
fn patterns_that_cannot_be_followed_cheaply_are_refused() {
    for (pattern, reason) in [
        ("(", "unclosed group"),
        ("a(?=b)", "look-around"),
        ("a*", "empty text"),
        ("(a{99}){99}", "parts"),
        (r"\w{900}", "too large"),
    ] {
        let error = compile(&[pattern]).unwrap_err();
        assert!(error.contains(reason), "{pattern}: {error}");
    }
}
