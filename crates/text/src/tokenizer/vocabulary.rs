//! The bytes of every token, worked out once so that decoding is a table look-up.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::steps::steps;
use crate::files::TOKENIZER;
use crate::{Error, Result};

/// This is far above any real vocabulary, and keeps a stray id from sizing the table.
const MAX_TOKENS: u32 = 1 << 22;
/// WordPiece's clean-up takes away the space before these.
const UNSPACED: [&str; 9] = [".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"];

pub(super) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<u32>,
    special: Vec<bool>,
    /// For the first byte of special tokens' names, the lengths that they have.
    pub special_lengths: BTreeMap<u8, BTreeSet<usize>>,
    pub drops_first_space: bool,
}

impl Vocabulary {
    pub fn new(encoder: &tokenizers::Tokenizer) -> Result<Self> {
        let spelling = Spelling::of(encoder)?;
        let added = encoder.get_added_tokens_decoder();
        let count = encoder.get_vocab(true).into_values().max().map_or(0, |last| last.saturating_add(1));
        if count > MAX_TOKENS {
            return Err(Error::file(TOKENIZER, format!("has token ids above {MAX_TOKENS}")));
        }
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for id in 0..count {
            if let Some(name) = encoder.id_to_token(id) {
                spelling.append(&name, added.contains_key(&id), &mut bytes);
            }
            bounds.push(bytes.len() as u32);
        }
        let special = (0..count).map(|id| added.get(&id).is_some_and(|token| token.special)).collect();
        let mut special_lengths = BTreeMap::<u8, BTreeSet<usize>>::new();
        for name in added.values().filter(|token| token.special).map(|token| token.content.as_bytes()) {
            if let Some(first) = name.first() {
                special_lengths.entry(*first).or_default().insert(name.len());
            }
        }
        Ok(Self { bytes, bounds, special, special_lengths, drops_first_space: spelling.drops_first_space })
    }

    pub fn len(&self) -> usize {
        self.special.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.get(id as usize) == Some(&true)
    }
}

/// What the tokenizer's decoder does to each token.
#[derive(Default)]
struct Spelling {
    /// Each character stands for one byte, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` is a byte.
    byte_fallback: bool,
    replacements: Vec<(String, String)>,
    /// With no decoder, tokens are joined by spaces.
    spaced: bool,
    /// A WordPiece token that begins with this continues a word, and gets no space.
    continuation: Option<String>,
    drops_first_space: bool,
}

impl Spelling {
    fn of(encoder: &tokenizers::Tokenizer) -> Result<Self> {
        let steps = steps(json!(encoder.get_decoder()));
        let mut spelling = Self { spaced: steps.is_empty(), drops_first_space: steps.is_empty(), ..Self::default() };
        let mut fused = false;
        for step in steps {
            let text = |pointer| step.pointer(pointer).and_then(|value| value.as_str()).unwrap_or_default().to_owned();
            match text("/type").as_str() {
                "ByteLevel" => spelling.byte_level = true,
                "ByteFallback" => spelling.byte_fallback = true,
                "Fuse" => fused = true,
                "Replace" if !text("/pattern/String").is_empty() => {
                    spelling.replacements.push((text("/pattern/String"), text("/content")));
                }
                "Metaspace" => {
                    spelling.replacements.push((text("/replacement"), " ".into()));
                    spelling.drops_first_space = step["prepend_scheme"] != "never";
                }
                "WordPiece" => {
                    (spelling.spaced, spelling.drops_first_space) = (true, true);
                    spelling.continuation = Some(text("/prefix"));
                    let closed_up = UNSPACED.iter().filter(|_| step["cleanup"] == true);
                    spelling.replacements.extend(closed_up.map(|text| (format!(" {text}"), (*text).to_owned())));
                }
                // Before `Fuse` it would strip every token.
                "Strip" if fused && step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => {
                    spelling.drops_first_space = true;
                }
                _ => return Err(Error::file(TOKENIZER, format!("the decoder {step} is not supported"))),
            }
        }
        Ok(spelling)
    }

    fn append(&self, name: &str, added: bool, bytes: &mut Vec<u8>) {
        if self.byte_level && !added && name.chars().all(|c| byte_of(c).is_some()) {
            bytes.extend(name.chars().filter_map(byte_of));
        } else if let Some(byte) = fallback_byte(name).filter(|_| self.byte_fallback) {
            bytes.push(byte);
        } else {
            let name = match self.continuation.as_ref().and_then(|prefix| name.strip_prefix(prefix.as_str())) {
                None if self.spaced => format!(" {name}"),
                rest => rest.unwrap_or(name).to_owned(),
            };
            bytes.extend(self.replacements.iter().fold(name, |name, (a, b)| name.replace(a, b)).bytes());
        }
    }
}

fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// GPT-2's alphabet: printable Latin-1 bytes stand for themselves, and the other 68 follow U+0100 in order.
fn byte_of(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}
