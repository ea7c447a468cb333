//! Rewrites a SentencePiece model of the BPE kind as a `tokenizer.json`.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde_json::{Value, json};

use super::protobuf::WireValue::{Bytes, Number};
use super::protobuf::fields;
use super::tokens::AddedTokens;
use crate::{Error, Result};

// These are kinds of piece.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
/// Such a piece is taken whole wherever the text has it.
const USER_DEFINED: u64 = 4;

const BPE: u64 = 2;
const SPACE: &str = "▁";

struct TextPiece<'a> {
    text: &'a str,
    score: f32,
    kind: u64,
}

#[derive(Default)]
pub struct PieceModel<'a> {
    file: &'a str,
    pieces: Vec<TextPiece<'a>>,
    algorithm: u64,
    byte_fallback: bool,
    ends_with_space: bool,
    rewrites_characters: bool,
    adds_first_space: bool,
    removes_spaces: bool,
}

impl<'a> PieceModel<'a> {
    pub fn read(file: &'a str, bytes: &'a [u8]) -> Result<Self> {
        let model = Self::parse(file, bytes).filter(|model| !model.pieces.is_empty());
        let model = model.ok_or_else(|| Error::file(file, "is damaged, or is not a SentencePiece model"))?;
        let limits = [
            (model.algorithm != BPE, "is not of the BPE kind"),
            (model.rewrites_characters, "has rules of normalization"),
            (model.ends_with_space, "puts spaces at the ends of pieces"),
        ];
        let Some((_, cause)) = limits.into_iter().find(|limit| limit.0) else { return Ok(model) };
        let advice = "put a tokenizer.json in its place, such as one that transformers' save_pretrained writes";
        Err(Error::file(file, format!("cannot be converted, since it {cause}; {advice}")))
    }

    /// The numbers are those of the fields in SentencePiece's `ModelProto`.
    fn parse(file: &'a str, bytes: &'a [u8]) -> Option<Self> {
        let mut model = Self { file, adds_first_space: true, removes_spaces: true, ..Self::default() };
        for (section, value) in fields(bytes)? {
            let (1..=3, Bytes(contents)) = (section, value) else { continue };
            let mut piece = TextPiece { text: "", score: 0.0, kind: NORMAL };
            for (field, value) in fields(contents)? {
                match (section, field, value) {
                    (1, 1, Bytes(text)) => piece.text = str::from_utf8(text).ok()?,
                    (1, 2, Bytes(score)) => piece.score = f32::from_le_bytes(score.try_into().ok()?),
                    (1, 3, Number(kind)) => piece.kind = kind,
                    (2, 3, Number(algorithm)) => model.algorithm = algorithm,
                    (2, 24, Number(flag)) => model.ends_with_space = flag != 0,
                    (2, 35, Number(flag)) => model.byte_fallback = flag != 0,
                    (3, 2, Bytes(rules)) => model.rewrites_characters = !rules.is_empty(),
                    (3, 3, Number(flag)) => model.adds_first_space = flag != 0,
                    (3, 4, Number(flag)) => model.removes_spaces = flag != 0,
                    _ => {}
                }
            }
            model.pieces.extend((section == 1).then_some(piece));
        }
        Some(model)
    }

    pub fn count(&self) -> usize {
        self.pieces.len()
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.pieces.iter().position(|piece| piece.text == text)
    }

    /// `frame` names the tokens before and after a bare prompt. With `spaces_each_part`, the text after an added token
    /// gets a first space as the whole text does.
    pub fn tokenizer(&self, mut added: AddedTokens, frame: [&[&str]; 2], spaces_each_part: bool) -> Result<Value> {
        for (id, piece) in self.pieces.iter().enumerate().filter(|(_, piece)| matches!(piece.kind, UNKNOWN | CONTROL)) {
            added.0.entry(id).or_insert_with(|| (piece.text.to_owned(), true));
        }
        let of_kind = |kind| {
            let kept =
                self.pieces.iter().enumerate().filter(|(id, piece)| piece.kind == kind && !added.0.contains_key(id));
            kept.map(|(_, piece)| piece).collect::<Vec<_>>()
        };
        let replace = |pattern: Value, new: &str| json!({"type": "Replace", "pattern": pattern, "content": new});
        let (mut normalizers, mut splitters) = (Vec::new(), Vec::new());
        let mut decoders =
            vec![replace(json!({"String": SPACE}), " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.removes_spaces {
            normalizers.push(replace(json!({"Regex": r"\A +| +\z"}), ""));
            normalizers.push(replace(json!({"Regex": " +"}), " "));
        }
        if self.adds_first_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            if spaces_each_part {
                normalizers.push(json!({"type": "Prepend", "prepend": SPACE}));
            } else {
                splitters.push(
                    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": false}),
                );
            }
        }
        normalizers.push(replace(json!({"String": " "}), SPACE));
        // As added tokens, these would have a space put after them. So they are cut out later, and looked up whole.
        let mut wholes = of_kind(USER_DEFINED);
        if !wholes.is_empty() {
            wholes.sort_by_key(|piece| Reverse(piece.text.len()));
            let pattern = wholes.iter().map(|piece| regex_syntax::escape(piece.text)).collect::<Vec<_>>().join("|");
            splitters
                .push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
        }
        let unknown = self.pieces.iter().position(|piece| piece.kind == UNKNOWN).map(|id| &added.0[&id].0);
        let mut tokenizer = json!({
            "version": "1.0",
            "added_tokens": added.as_json(),
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
            "post_processor": added.framing(frame)?,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": self.byte_fallback,
                      "ignore_merges": !wholes.is_empty()},
        });
        let texts = self.pieces.iter().map(|piece| piece.text.to_owned()).enumerate();
        tokenizer["model"]["vocab"] = added.vocabulary(self.file, texts)?;
        tokenizer["model"]["merges"] = merges(&of_kind(NORMAL));
        Ok(tokenizer)
    }
}

/// SentencePiece joins the two neighbours that make the piece with the best score, and among equals the leftmost. That is
/// the one whose left part has grown the longest.
fn merges(pieces: &[&TextPiece]) -> Value {
    let known: HashSet<&str> = pieces.iter().map(|piece| piece.text).collect();
    let mut merges = Vec::new();
    for piece in pieces {
        let halves = piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at));
        merges.extend(
            halves.filter(|(left, right)| known.contains(left) && known.contains(right)).map(|it| (piece.score, it)),
        );
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.0.len().cmp(&a.1.0.len())));
    merges.into_iter().map(|(_, (left, right))| json!([left, right])).collect()
}
