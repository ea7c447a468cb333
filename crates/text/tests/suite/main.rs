mod byte_fallback;
mod calls;
mod converted;
mod corpus;
mod grammar;
mod input_grammar;
mod output;
mod response;
mod schema;
mod stop_regexes;
mod template;
mod thinking;
mod tokenizer;

use std::sync::LazyLock;

use baton_text::{TextFiles, Tokenizer};
use serde_json::{Value, json};

/// SmolLM2: byte-level, like Llama 3 and Qwen.
static SMOL: LazyLock<TextFiles> = LazyLock::new(|| {
    TextFiles::read(&baton_fixtures::downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "BATON_TEST_MODEL")).unwrap()
});

fn files<const N: usize>(contents: [(&str, String); N]) -> TextFiles {
    TextFiles::from_pieces(contents.map(|(name, text)| (name.to_owned(), text.into_bytes())))
}

/// A small tokenizer built like those of Llama 2 and Mistral. Id `3 + b` is the byte `b`.
static PIECES: LazyLock<TextFiles> = LazyLock::new(|| {
    let specials = ["<unk>", "<s>", "</s>", "[TOOL_CALLS]", "<|python_tag|>", "[THINK]", "[/THINK]"];
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let words = specials[3..].iter().chain(&["▁", "h", "i", "hi", "▁hi"]).map(|word| word.to_string());
    let names: Vec<_> = specials[..3].iter().map(|name| name.to_string()).chain(bytes).chain(words).collect();
    let vocab: Value = names.into_iter().zip(0..).collect();
    let added = specials.map(|name| {
        json!({"id": vocab[name], "content": name, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let prompt = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added,
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": prompt, "pair": prompt,
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": ["h i", "▁ hi"]},
    });
    files([("tokenizer.json", tokenizer.to_string())])
});

fn load(files: &TextFiles) -> Tokenizer {
    files.tokenizer().unwrap()
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(text, false, usize::MAX).unwrap()
}

/// Up to `most` of `fragments`, strung together at random.
fn jumble(rng: &mut impl rand::RngExt, fragments: &[&str], most: usize) -> String {
    (0..rng.random_range(0..=most)).map(|_| fragments[rng.random_range(0..fragments.len())]).collect()
}
