//! The pipelines of Llama 2, Mistral and Gemma, against the `tokenizers` library.
//!
//! `BATON_TEST_TOKENIZERS` adds model folders, separated by colons, to the three that are built here.

use std::sync::LazyLock;

use baton_text::{Constraint, Delta, GrammarEngine, Output, OutputOptions, TextFiles, Tokenizer};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::grammar::{EOS, assert_weather, matcher, walk, weather};
use crate::output::stream;
use crate::tokenizer::FRAGMENTS;
use crate::{SMOL, encode, files, jumble, load};

struct Case {
    name: String,
    files: TextFiles,
    ours: Tokenizer,
    library: tokenizers::Tokenizer,
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let gemma = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    let llama = [&gemma[..], &[json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})]].concat();
    let prepend = [json!({"type": "Prepend", "prepend": "▁"}), replace(" ", "▁")];
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let split = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let built = [
        ("Llama 2", build(json!({"type": "Sequence", "normalizers": prepend}), Value::Null, &llama, &[])),
        ("Mistral", build(Value::Null, metaspace, &llama, &[])),
        ("Gemma", build(replace(" ", "▁"), split, &gemma, &["\n", "\n\n", "▁▁", "▁▁▁", "<table>"])),
    ];
    let folders = std::env::var("BATON_TEST_TOKENIZERS").unwrap_or_default();
    let given = folders.split_terminator(':').map(|folder| (folder, TextFiles::read(folder.as_ref()).unwrap()));
    let case = |(name, files): (&str, TextFiles)| {
        let library = tokenizers::Tokenizer::from_bytes(files.get("tokenizer.json").unwrap()).unwrap();
        Case { name: name.into(), ours: load(&files), library, files }
    };
    built.into_iter().chain(given).map(case).collect()
});

/// SmolLM2's commonest English pieces, respelled. As in the real ones, `a` is both a piece and the byte `<0x61>`.
fn build(normalizer: Value, pre_tokenizer: Value, decoders: &[Value], plain_added: &[&str]) -> TextFiles {
    let smol = SMOL.json("tokenizer.json").unwrap();
    let merges = smol["model"]["merges"].as_array().unwrap().iter().take(3000);
    let merges: Vec<String> = merges
        .map(|merge| merge.as_str().unwrap().replace('Ġ', "▁"))
        .filter(|merge| merge.chars().all(|c| c.is_ascii() || c == '▁'))
        .collect();
    let specials = ["<unk>", "<s>", "</s>"];
    let names = (specials.iter().chain(plain_added).map(|name| name.to_string()))
        .chain((0..=255).map(|byte| format!("<0x{byte:02X}>")))
        .chain(('!'..='~').chain("▁é京".chars()).map(String::from))
        .chain(merges.iter().map(|merge| merge.replace(' ', "")));
    let mut vocab = serde_json::Map::new();
    for name in names {
        let id = vocab.len();
        vocab.entry(name).or_insert(id.into());
    }
    let added = specials.iter().chain(plain_added).map(|name| {
        json!({"id": vocab[*name], "content": name, "special": specials.contains(name),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let tokenizer = json!({
        "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer, "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>", "vocab": vocab,
                  "merges": merges},
    });
    files([("tokenizer.json", tokenizer.to_string())])
}

fn random_text(rng: &mut StdRng) -> String {
    let more = ["\n\n", "   ", "▁", "<0x41>", "</s>", "<table>", "[INST]", "\u{fffd}", "\0", " another"];
    jumble(rng, &[&FRAGMENTS[..], &more].concat(), 12)
}

impl Case {
    fn byte(&self, byte: u8) -> u32 {
        let id = |name: &str| self.ours.token_id(name);
        id(&format!("<0x{byte:02X}>")).or_else(|| id(&char::from(byte).to_string())).unwrap()
    }

    /// Ids that a model could draw and no encoder would: any token, and characters spelled byte by byte.
    fn random_ids(&self, rng: &mut StdRng) -> Vec<u32> {
        let piece = |rng: &mut StdRng| match rng.random_range(0..8) {
            0 => vec![rng.random_range(0..self.ours.vocab_size() as u32)],
            1 => vec![self.ours.token_id("▁").unwrap()],
            2 | 3 => FRAGMENTS.choose(rng).unwrap().bytes().map(|byte| self.byte(byte)).collect(),
            _ => encode(&self.ours, FRAGMENTS.choose(rng).unwrap()),
        };
        (0..rng.random_range(0..8)).flat_map(|_| piece(rng)).collect()
    }

    /// What a client gets by joining the `bytes` of logprobs.
    fn joined_bytes(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().flat_map(|&id| self.ours.token_bytes(id)).copied().collect()
    }

    fn is_whole(&self, ids: &[u32]) -> bool {
        String::from_utf8(self.joined_bytes(ids)).is_ok()
    }

    fn engine(&self) -> GrammarEngine {
        GrammarEngine::new(&self.files, self.ours.vocab_size(), &[EOS]).unwrap()
    }
}

fn for_each_case(rounds: usize, check: impl Fn(&Case, &mut StdRng)) {
    for case in CASES.iter() {
        println!("{}", case.name);
        let mut rng = StdRng::seed_from_u64(9);
        (0..rounds).for_each(|_| check(case, &mut rng));
    }
}

#[test]
fn ids_are_those_of_the_library() {
    for_each_case(1000, |case, rng| {
        let text = random_text(rng);
        assert_eq!(encode(&case.ours, &text), case.library.encode(text.as_str(), false).unwrap().get_ids(), "{text:?}");
    });
}

#[test]
fn a_stream_is_what_the_library_decodes_at_once() {
    for_each_case(2000, |case, rng| {
        let mut ids = if rng.random() { case.random_ids(rng) } else { encode(&case.ours, &random_text(rng)) };
        ids.truncate(rng.random_range(0..40));
        let keep_special = rng.random();
        let streamed = stream(&case.ours, &ids, &OutputOptions { keep_special, ..OutputOptions::default() }).content;
        assert_eq!(streamed, case.ours.decode(&ids, !keep_special), "{ids:?}");
        if case.is_whole(&ids) {
            assert_eq!(streamed, case.library.decode(&ids, !keep_special).unwrap(), "{ids:?}");
        }
    });
}

/// The library replaces a whole run of byte tokens, which would take back what a stream has sent.
#[test]
fn a_broken_character_spoils_only_itself() {
    for_each_case(1, |case, _| {
        let ids: Vec<u32> = b"\xe6\x9d\xb1\xf0\x9f\xe6\x9d\xb1\xe6".iter().map(|&byte| case.byte(byte)).collect();
        assert_eq!(stream(&case.ours, &ids, &OutputOptions::default()).content, "東\u{fffd}東\u{fffd}");
    });
}

#[test]
fn an_answer_and_its_logprob_bytes_continue_the_prompt() {
    for_each_case(2000, |case, rng| {
        let mut ids = [encode(&case.ours, "a"), case.random_ids(rng)].concat();
        ids.retain(|&id| !case.ours.is_special(id));
        let (prompt, answer) = ids.split_at(rng.random_range(1..=ids.len()));
        if !case.is_whole(prompt) || !case.is_whole(answer) {
            return;
        }
        let (mut output, mut deltas) = (Output::new(&case.ours, prompt, &OutputOptions::default()), Vec::new());
        answer.iter().for_each(|&id| _ = output.push(id, &mut deltas));
        let decode = |ids| case.library.decode(ids, true).unwrap();
        let added = decode(&ids)[decode(prompt).len()..].to_owned();
        assert_eq!(case.joined_bytes(answer), added.as_bytes());
        // Nothing is held back for `finish`.
        assert_eq!(deltas, Vec::from_iter((!added.is_empty()).then_some(Delta::Content(added))));
    });
}

#[test]
fn a_stop_string_is_found_however_it_is_spelled() {
    for_each_case(2000, |case, rng| {
        let ids = case.random_ids(rng);
        let text = case.library.decode(&ids, true).unwrap();
        let start = text.floor_char_boundary(rng.random_range(0..=text.len()));
        let stop: String = text[start..].chars().take(rng.random_range(1..5)).collect();
        if case.is_whole(&ids) && !stop.is_empty() {
            let answer =
                stream(&case.ours, &ids, &OutputOptions { stops: [&stop].into_iter().collect(), ..Default::default() });
            assert_eq!((&*answer.content, answer.stop), (&text[..text.find(&stop).unwrap()], Some(0)), "{stop:?}");
        }
    });
}

#[test]
fn the_text_that_is_shown_is_the_text_that_the_grammar_allowed() {
    for_each_case(1, |case, rng| {
        let (engine, constrained) = (case.engine(), OutputOptions { keep_first_space: true, ..Default::default() });
        let mut sample =
            |constraint| stream(&case.ours, &walk(matcher(&engine, constraint), rng), &constrained).content;
        let choices = [" yes", "no", "東京🌦", "a▁b", "<0x41>", "</s>", "\n\n  x"].map(String::from);
        for choice in &choices {
            assert_eq!(&sample(Constraint::Choice(vec![choice.clone()])), choice);
        }
        for _ in 0..20 {
            assert!(choices.contains(&sample(Constraint::Choice(choices.to_vec()))));
            let text = sample(Constraint::Regex("[ a-eé東🌦]{6}".into()));
            assert!(text.chars().count() == 6 && text.chars().all(|c| " abcdeé東🌦".contains(c)), "{text:?}");
            assert_weather(&sample(Constraint::JsonSchema(weather())));
        }
    });
}

#[test]
fn forced_text_comes_in_pieces_and_not_in_bytes() {
    for_each_case(1, |case, _| {
        let (text, engine) = ("One of the {\"best\": 12} 東京 days.", case.engine());
        // After a new line, the encoder adds no space of its own.
        let expected = encode(&case.ours, &format!("\n{text}")).split_off(encode(&case.ours, "\n").len());
        assert_eq!(
            matcher(&engine, Constraint::Choice(vec![text.into()])).look_ahead(&[], 64).unwrap().draft,
            expected
        );
    });
}

#[test]
fn a_decoder_that_strips_each_token_is_refused() {
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let files = build(Value::Null, Value::Null, &[strip, json!({"type": "Fuse"})], &[]);
    assert!(files.tokenizer().err().unwrap().to_string().contains("Strip"));
}
