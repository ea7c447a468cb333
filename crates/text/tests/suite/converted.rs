//! Tokenizers that come as tiktoken's ranks or as SentencePiece's model.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_text::{Chat, ChatTemplate, TextFiles};
use serde_json::{Value, json};

use crate::{encode, load};

const CONFIG: &str = "tokenizer_config.json";
const WORDS: [&str; 7] = ["bc", "ab", "abc", "xyz", "12", "34", "bA"];

fn tokens() -> impl Iterator<Item = Vec<u8>> {
    (0..=255).map(|byte| vec![byte]).chain(WORDS.map(Vec::from))
}

fn ranks() -> String {
    let lines: Vec<_> =
        tokens().zip(0..).map(|(token, rank)| format!("{} {rank}\n", BASE64_STANDARD.encode(token))).collect();
    lines.concat()
}

fn folder_with(name: &str, contents: impl AsRef<[u8]>, others: &[(&str, Value)]) -> baton_text::Result<TextFiles> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    for (name, contents) in others {
        std::fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    TextFiles::read(folder.path())
}

fn read(class: &str, damage: &str) -> baton_text::Result<TextFiles> {
    let named = json!({"264": {"content": "[EOS]", "special": true}, "270": {"content": "<|call|>", "special": false}});
    let config = json!({"tokenizer_class": class, "eos_token": "[EOS]", "added_tokens_decoder": named});
    folder_with("tiktoken.model", ranks() + damage, &[(CONFIG, config)])
}

/// Returns the names of a bare prompt's tokens, with a space between them.
fn names(files: &TextFiles, text: &str) -> String {
    let tokenizer = load(files);
    let ids = tokenizer.encode(text, true, usize::MAX).unwrap();
    ids.iter().map(|&id| tokenizer.token_name(id).unwrap()).collect::<Vec<_>>().join(" ")
}

fn chat(files: &TextFiles, roles: &[&str]) -> baton_text::Result<String> {
    let messages: Vec<_> =
        roles.iter().zip(1..).map(|(role, n)| json!({"role": role, "content": format!("m{n} ")})).collect();
    let chat = Chat { messages: &messages, add_generation_prompt: true, ..Chat::default() };
    Ok(ChatTemplate::from_files(files)?.expect("a template").render(&chat)?.text)
}

/// Writes a SentencePiece model whose ids from 3 are the bytes. `settings` are more fields for its trainer.
fn piece_model(settings: &[u8]) -> Vec<u8> {
    let field = |number: u8, contents: &[u8]| [&[number << 3 | 2, contents.len() as u8], contents].concat();
    let piece = |text: &str, score: f32, kind: u8| {
        field(1, &[field(1, text.as_bytes()), vec![0x15], score.to_le_bytes().into(), vec![0x18, kind]].concat())
    };
    let mut model = vec![piece("<unk>", 0.0, 2), piece("<s>", 0.0, 3), piece("</s>", 0.0, 3)];
    model.extend((0..=255).map(|byte| piece(&format!("<0x{byte:02X}>"), 0.0, 6)));
    model.extend(["<br>", "<cls>"].map(|text| piece(text, 0.0, 4)));
    let scores = [("so", -2.0), ("op", -1.0), ("▁s", -3.0), ("▁▁", -9.0), ("▁▁▁", -9.0)];
    model.extend(scores.map(|(text, score)| piece(text, score, 1)));
    model.extend(["▁", "s", "o", "p"].map(|text| piece(text, -20.0, 1)));
    // These choose BPE and byte fallback, and keep runs of spaces.
    model.extend([field(2, &[&[0x18, 2, 0x98, 2, 1], settings].concat()), field(3, &[0x20, 0])]);
    model.concat()
}

#[test]
fn kimis_ranks_encode_as_tiktoken_does() {
    let tokenizer = load(&read("TikTokenTokenizer", "").unwrap());
    let pieces =
        |text| encode(&tokenizer, text).iter().map(|&id| tokenizer.token_text(id)).collect::<Vec<_>>().join("|");
    // A whole word needs no merges, numbers are cut after three digits, and a capital begins a word.
    assert_eq!(["abcab", "xyz", "xyzz", "1234", "bA"].map(pieces), ["abc|ab", "xyz", "x|y|z|z", "12|3|4", "b|A"]);
    assert_eq!(encode(&tokenizer, "<|call|>[EOS]<|reserved_token_263|>"), [270, 264, 263]);
    assert_eq!((tokenizer.eos_id(), tokenizer.vocab_size()), (Some(264), 263 + 256));
    let text = "東京 it's\u{ad}\u{7f}\r\n🌦<|call|>";
    assert_eq!(tokenizer.decode(&encode(&tokenizer, &format!("{text}[EOS]")), true), text);
}

#[test]
fn other_ranks_are_not_guessed_at() {
    assert!(!read("QWenTokenizer", "").unwrap().has_tokenizer());
    let error = read("TikTokenTokenizer", "YWE= 7\n").unwrap_err().to_string();
    assert!(error.starts_with("tiktoken.model: line 264"), "{error}");
}

#[test]
fn kimis_converted_file_keeps_its_fingerprint() {
    assert_eq!(read("TikTokenTokenizer", "").unwrap().fingerprint(), "fd6f2d9f603a099d6af0a1b200476147");
}

#[test]
fn qwens_ranks_get_their_special_tokens_and_chatml() {
    let files = folder_with("qwen.tiktoken", ranks().replace('\n', "\r\n"), &[]).unwrap();
    assert_eq!(encode(&load(&files), "<|endoftext|><|im_end|><|extra_204|>"), [263, 265, 470]);
    assert_eq!(names(&files, "abc12"), "abc 1 2");
    assert_eq!(names(&files, "e\u{301}"), names(&files, "é"));
    let turn = "<|im_start|>user\nm1 <|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        chat(&files, &["user"]).unwrap(),
        format!("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{turn}")
    );
    assert!(
        chat(&files, &["system", "user"]).unwrap().starts_with("<|im_start|>system\nm1 <|im_end|>\n<|im_start|>user")
    );
    assert!(chat(&files, &["user", "tool"]).unwrap_err().to_string().contains("only the roles"));
    let own = folder_with("qwen.tiktoken", ranks(), &[(CONFIG, json!({"chat_template": "own"}))]).unwrap();
    assert_eq!(chat(&own, &["user"]).unwrap(), "own");
}

#[test]
fn glm4s_ranks_begin_a_prompt_with_two_tokens() {
    let named = json!({"263": {"content": "[gMASK]"}, "264": {"content": "<sop>"}});
    let config = json!({"tokenizer_class": "ChatGLM4Tokenizer", "added_tokens_decoder": named});
    let files = folder_with("tokenizer.model", ranks(), &[(CONFIG, config)]).unwrap();
    assert_eq!(names(&files, "1234"), "[gMASK] <sop> 12 3 4");
}

#[test]
fn groks_special_tokens_come_before_its_ranks() {
    let listed = |first, tokens: Vec<Vec<u8>>| -> Value {
        tokens.iter().zip(first..).map(|(bytes, id): (_, u32)| json!({"bytes": bytes, "token": id})).collect()
    };
    let special = listed(0, ["<|pad|>", "<|separator|>", "<|eos|>"].map(Vec::from).into());
    let file = json!({"regular_tokens": listed(3, tokens().collect()), "special_tokens": special, "word_split": "V1"});
    let files = folder_with("tokenizer.tok.json", file.to_string(), &[]).unwrap();
    assert_eq!(encode(&load(&files), "abcab12<|separator|>"), [261, 260, 52, 53, 1]);
    let expected = "System: m1<|separator|>\n\nHuman: m2<|separator|>\n\nAssistant: m3 <|separator|>\n\nAssistant:";
    assert_eq!(chat(&files, &["system", "user", "assistant"]).unwrap(), expected);
    let error = folder_with("tokenizer.tok.json", file.to_string().replace("V1", "V2"), &[]).unwrap_err();
    assert!(error.to_string().contains("word_split"), "{error}");
}

#[test]
fn a_sentencepiece_model_merges_by_score_and_keeps_its_own_pieces_whole() {
    let of = |config| {
        let others = [(CONFIG, config), ("added_tokens.json", json!({"<new>": 270}))];
        folder_with("tokenizer.model", piece_model(&[]), &others).unwrap()
    };
    let llama = of(json!({"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}));
    assert_eq!(names(&llama, "sop<br>so    é</s>s"), "<s> ▁s op <br> so ▁▁▁ ▁ <0xC3> <0xA9> </s> ▁s");
    let (tokenizer, text) = (load(&llama), " so\n<br>  東京<new>");
    assert_eq!(tokenizer.decode(&encode(&tokenizer, text), true), text);
    assert_eq!((tokenizer.eos_id(), tokenizer.token_id("<new>")), (Some(2), Some(270)));
    let newer = of(json!({"tokenizer_class": "LlamaTokenizer", "legacy": false, "add_bos_token": false}));
    assert_eq!(names(&newer, "s</s>s"), "▁s </s> s");
    let ernie = of(json!({"tokenizer_class": "Ernie4_5_Tokenizer", "cls_token": "<cls>"}));
    assert_eq!((names(&ernie, "s"), load(&ernie).special_id("<cls>")), ("▁s".into(), Some(260)));
    let grok = [("config.json", json!({"architectures": ["Grok1ModelForCausalLM"]}))];
    assert_eq!(names(&folder_with("tokenizer.model", piece_model(&[]), &grok).unwrap(), "s"), "▁s");
    assert!(!of(json!({"tokenizer_class": "BaichuanTokenizer"})).has_tokenizer());
}

#[test]
fn chatglms_markers_are_not_found_inside_words() {
    let of = |mut config: Value| {
        config["tokenizer_class"] = "ChatGLMTokenizer".into();
        folder_with("tokenizer.model", piece_model(&[]), &[(CONFIG, config)]).unwrap()
    };
    let sop = json!({"content": "sop", "special": false, "single_word": false, "lstrip": false, "rstrip": false,
                     "normalized": true});
    let newest = of(json!({"added_tokens_decoder": {"273": sop}, "chat_template": "[gMASK]sop<|user|>"}));
    assert_eq!(names(&newest, "osop"), "[gMASK] <sop> ▁ o s op");
    assert_eq!(encode(&load(&newest), &chat(&newest, &["user"]).unwrap()), [271, 273, 276]);
    let third = chat(&of(json!({"name_or_path": "THUDM/chatglm3-6b"})), &["system", "user"]).unwrap();
    assert_eq!(third, "[gMASK]<sop><|system|>\n m1 <|user|>\n m2 <|assistant|>");
    let second = chat(&of(json!({"name_or_path": "THUDM/chatglm2-6b"})), &["user", "assistant", "user"]).unwrap();
    assert_eq!(second, "[gMASK]<sop>[Round 1]\n\n问：m1 \n\n答：m2 \n\n[Round 2]\n\n问：m3 \n\n答：");
}

#[test]
fn a_sentencepiece_model_that_cannot_be_converted_says_what_to_do() {
    let config = [(CONFIG, json!({"tokenizer_class": "ChatGLMTokenizer"}))];
    let error = |bytes: &[u8]| folder_with("tokenizer.model", bytes, &config).unwrap_err().to_string();
    assert!(error(&piece_model(&[0x18, 1])).contains("not of the BPE kind; put a tokenizer.json"));
    for damaged in [&piece_model(&[])[..100], b"version https://git-lfs.github.com/spec/v1\n", b""] {
        assert!(error(damaged).starts_with("tokenizer.model: is damaged"));
    }
}

#[test]
fn a_llama_whose_tokenizer_cannot_be_converted_still_takes_token_ids() {
    // These are of another kind than BPE, are empty, have a token twice, and have an id that only loading refuses.
    let cases = [
        (piece_model(&[0x18, 1]), json!({})),
        (Vec::new(), json!({})),
        (piece_model(&[]), json!({"so": 270})),
        (piece_model(&[]), json!({"<new>": 1 << 22})),
    ];
    for (model, added) in cases {
        let others = [(CONFIG, json!({"tokenizer_class": "LlamaTokenizer"})), ("added_tokens.json", added)];
        let files = folder_with("tokenizer.model", model, &others).unwrap();
        assert!(files.check().unwrap().is_none());
        // Workers of earlier releases pair only with this.
        assert_eq!(files.fingerprint(), "none");
    }
}
