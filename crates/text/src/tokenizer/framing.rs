//! Finds the special tokens that a tokenizer puts around one text or a pair, and where the second token type begins.

use tokenizers::{Encoding, Token};

use crate::{Error, Result};

/// The ids of one text, or of a pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct EncodedInput {
    pub ids: Vec<u32>,
    /// The position from which the tokens have type 1, if any have.
    pub second_segment: Option<u32>,
}

pub(super) struct Frame(Vec<FramePart>);

struct FramePart {
    /// `None` stands for the next text.
    special: Option<u32>,
    is_second_type: bool,
}

impl Frame {
    /// `texts` is 1 or 2.
    pub fn of(encoder: &tokenizers::Tokenizer, texts: usize, add_special: bool) -> Result<Self> {
        // Each text's number stands in for its tokens: the mask tells them from what was added.
        let stand_in = |text: u32| Encoding::from_tokens(vec![Token::new(text, String::new(), (0, 0))], text);
        let framed = encoder.post_process(stand_in(0), (texts > 1).then(|| stand_in(1)), add_special);
        let framed = framed.map_err(|error| Error::Encode(error.to_string()))?;
        let (ids, types) = (framed.get_ids(), framed.get_type_ids());
        let is_special = |at: usize| framed.get_special_tokens_mask()[at] == 1;
        let has_each_text = (0..ids.len()).filter(|&at| !is_special(at)).map(|at| ids[at]).eq(0..texts as u32);
        if !has_each_text || !types.is_sorted() || types.last() > Some(&1) {
            return Err(Error::Encode("the tokenizer's post-processor arranges texts in an unsupported way".into()));
        }
        let part = |at: usize| FramePart { special: is_special(at).then_some(ids[at]), is_second_type: types[at] == 1 };
        Ok(Self((0..ids.len()).map(part).collect()))
    }

    pub fn special_tokens(&self) -> usize {
        self.0.iter().filter(|part| part.special.is_some()).count()
    }

    pub fn around(&self, texts: Vec<Vec<u32>>) -> EncodedInput {
        let (mut input, mut texts) = (EncodedInput::default(), texts.into_iter());
        for part in &self.0 {
            if part.is_second_type {
                input.second_segment.get_or_insert(input.ids.len() as u32);
            }
            match part.special {
                Some(id) => input.ids.push(id),
                None => input.ids.extend(texts.next().unwrap_or_default()),
            }
        }
        input
    }
}
