//! Completes a converted tokenizer with its vocabulary, its added tokens and what goes around a prompt.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::files::TOKENIZER_CONFIG;
use crate::{Error, Result};

/// The tokens that are found in a text before it is split. Each id has a name, and says whether it is special.
#[derive(Default)]
pub struct AddedTokens(pub BTreeMap<usize, (String, bool)>);

impl AddedTokens {
    /// Makes special tokens with consecutive ids.
    pub fn numbered(first: usize, names: impl Iterator<Item = String>) -> Self {
        Self((first..).zip(names.map(|name| (name, true))).collect())
    }

    pub fn configured(config: &Value) -> Self {
        let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
        let token = |(id, token): (&String, &Value)| {
            Some((id.parse().ok()?, (token["content"].as_str()?.to_owned(), token["special"] != false)))
        };
        Self(listed.filter_map(token).collect())
    }

    /// Adds the tokens of an `added_tokens.json`.
    pub fn add_older(&mut self, ids: &Value) {
        for (name, id) in ids.as_object().into_iter().flatten() {
            if let Some(id) = id.as_u64() {
                self.0.entry(id as usize).or_insert_with(|| (name.clone(), false));
            }
        }
    }

    /// `id` is the token's place in the vocabulary, if it has one.
    pub fn make_special(&mut self, name: &str, id: Option<usize>) {
        let added = self.0.iter().find(|(_, token)| token.0 == name).map(|(id, _)| *id);
        self.0.extend(added.or(id).map(|id| (id, (name.to_owned(), true))));
    }

    pub fn as_json(&self) -> Value {
        let token = |(id, (name, is_special)): (&usize, &(String, bool))| {
            json!({"id": id, "content": name, "special": is_special,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        };
        self.0.iter().map(token).collect()
    }

    /// Lists `tokens` and then these, which replace any of the same id. The library would give an added token the next
    /// free id, unless the vocabulary has one for it.
    pub fn vocabulary(&self, file: &str, tokens: impl Iterator<Item = (usize, String)>) -> Result<Value> {
        let added = self.0.iter().map(|(id, (name, _))| (*id, name.clone()));
        let mut vocabulary = Map::new();
        for (id, name) in tokens.filter(|(id, _)| !self.0.contains_key(id)).chain(added) {
            if vocabulary.insert(name, id.into()).is_some() {
                return Err(Error::file(file, format!("a token comes twice, in it or in {TOKENIZER_CONFIG}")));
            }
        }
        Ok(vocabulary.into())
    }

    /// Returns the post-processor that puts these tokens before and after a bare prompt.
    pub fn framing(&self, [before, after]: [&[&str]; 2]) -> Result<Value> {
        let mut markers = Map::new();
        for name in before.iter().chain(after) {
            let missing = || Error::file(TOKENIZER_CONFIG, format!("prompts need the token {name}, which is missing"));
            let (id, _) = self.0.iter().find(|(_, token)| token.0 == *name).ok_or_else(missing)?;
            markers.insert((*name).to_owned(), json!({"id": name, "ids": [id], "tokens": [name]}));
        }
        let framed = |text: &str| {
            let marker = |name: &&str| json!({"SpecialToken": {"id": name, "type_id": 0}});
            let start = before.iter().map(marker).chain([json!({"Sequence": {"id": text, "type_id": 0}})]);
            start.chain(after.iter().map(marker)).collect::<Vec<_>>()
        };
        let (single, pair) = (framed("A"), [framed("A"), framed("B")].concat());
        Ok(json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": markers}))
    }
}
