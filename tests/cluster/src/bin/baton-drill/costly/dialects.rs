//! Spelling a wish as a request of each route.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use baton_tests::grpc_body;
use baton_wire::v1::{self, constraint};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::case::{Case, Constraint, Wish};
use super::stage::Shape;

/// Keeps a batch of token ids within the values that one JSON body may have.
const BATCH_TOKENS: usize = 1_970_000;
/// Room in the context for a chat template's own tokens, and for an image's.
const TEMPLATE_TOKENS: usize = 128;
const IMAGE_TOKEN: (&str, u32) = ("<image>", 256);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Chat,
    Completions,
    Embeddings,
    Vllm,
    Sglang,
    Encode,
    Tokenize,
    TokenizeChat,
    Detokenize,
    GrpcGenerate,
    GrpcEmbed,
    GrpcTokenize,
    GrpcDetokenize,
}

impl Dialect {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Vllm => "/inference/v1/generate",
            Self::Sglang => "/generate",
            Self::Encode => "/encode",
            Self::Tokenize | Self::TokenizeChat => "/tokenize",
            Self::Detokenize => "/detokenize",
            Self::GrpcGenerate => "/baton.v1.Inference/Generate",
            Self::GrpcEmbed => "/baton.v1.Inference/Embed",
            Self::GrpcTokenize => "/baton.v1.Inference/Tokenize",
            Self::GrpcDetokenize => "/baton.v1.Inference/Detokenize",
        }
    }

    pub fn is_grpc(self) -> bool {
        self.path().starts_with("/baton.")
    }
}

pub fn body(case: &mut Case, shape: Shape) -> Bytes {
    let Case { wish, dice, dialect, .. } = case;
    let (prompts, reserved) = (wish.prompts.max(1), TEMPLATE_TOKENS * (1 + wish.images.len()));
    let length = match dialect {
        Dialect::Tokenize | Dialect::TokenizeChat | Dialect::GrpcTokenize if prompts == 1 => wish.prompt_tokens,
        Dialect::Tokenize | Dialect::GrpcTokenize | Dialect::Detokenize | Dialect::GrpcDetokenize => {
            wish.prompt_tokens.min(BATCH_TOKENS / prompts)
        }
        _ => wish.prompt_tokens.min(BATCH_TOKENS / prompts).min(shape.context - reserved - 16),
    };
    // Each prompt starts in its own way, so that none finds its pages cached.
    let text = |start: String| start.chars().cycle().take(length.max(2)).collect::<String>();
    let texts = (0..prompts).map(|_| text(dice.letters(61))).collect();
    let max_tokens = wish.max_tokens.min(shape.context.saturating_sub(length + reserved)).max(4);
    Speller { wish, texts, max_tokens, vocabulary: shape.vocabulary }.spell(*dialect)
}

/// In these models' tokenizers, a letter is a token whose id is its byte.
fn ids_of(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// The keys of all the objects, without those whose value is null.
fn merged<const N: usize>(objects: [Value; N]) -> Value {
    let entries = objects.into_iter().flat_map(|object| serde_json::from_value::<Map<_, _>>(object).unwrap());
    Value::Object(entries.filter(|(_, value)| !value.is_null()).collect())
}

struct Speller<'a> {
    wish: &'a Wish,
    texts: Vec<String>,
    max_tokens: usize,
    vocabulary: usize,
}

impl Speller<'_> {
    fn spell(&self, dialect: Dialect) -> Bytes {
        let Self { wish, texts, .. } = self;
        let all_ids = || texts.iter().map(|text| ids_of(text));
        let (stream, top) = (json!({"stream": wish.stream}), (wish.top_logprobs > 0).then_some(wish.top_logprobs));
        let prompt_logprobs = top.filter(|_| wish.scores_prompt);
        let mut body = match dialect {
            Dialect::Chat => {
                let scoring =
                    json!({"logprobs": top.is_some(), "top_logprobs": top, "prompt_logprobs": prompt_logprobs});
                merged([self.conversation(), self.openai_sampling(), scoring, stream])
            }
            Dialect::Completions => {
                let own = json!({"prompt": texts, "logprobs": top, "echo": wish.scores_prompt});
                merged([own, self.openai_sampling(), stream])
            }
            Dialect::Vllm => {
                let scoring = json!({"logprobs": top, "prompt_logprobs": prompt_logprobs});
                let sampling = merged([self.openai_sampling(), scoring]);
                merged([json!({"token_ids": ids_of(&texts[0]), "sampling_params": sampling}), stream])
            }
            Dialect::Sglang => merged([self.sglang(), stream]),
            Dialect::Embeddings => json!({"input": texts}),
            Dialect::Encode => json!({"input_ids": all_ids().collect::<Vec<_>>()}),
            Dialect::Tokenize => json!({"prompt": texts, "return_token_strs": true}),
            Dialect::TokenizeChat => merged([self.conversation()]),
            Dialect::Detokenize => json!({"tokens": all_ids().collect::<Vec<_>>()}),
            Dialect::GrpcGenerate => return grpc_body(&self.grpc()),
            Dialect::GrpcEmbed => {
                let inputs = all_ids().map(|token_ids| v1::embed_request::Input { token_ids }).collect();
                return grpc_body(&v1::EmbedRequest { inputs, ..Default::default() });
            }
            Dialect::GrpcTokenize => {
                return grpc_body(&v1::TokenizeRequest { text: texts[0].clone(), ..Default::default() });
            }
            Dialect::GrpcDetokenize => {
                return grpc_body(&v1::DetokenizeRequest { token_ids: ids_of(&texts[0]), ..Default::default() });
            }
        };
        body["unknown_field"] = vec![json!({}); wish.padding].into();
        serde_json::to_vec(&body).unwrap().into()
    }

    fn ids(&self, count: usize) -> Vec<u32> {
        (0..count.min(self.vocabulary) as u32).collect()
    }

    /// The highest ids, so that the bytes that a grammar needs end nothing.
    fn stop_ids(&self) -> Vec<u32> {
        (IMAGE_TOKEN.1 + 8..self.vocabulary as u32).rev().take(self.wish.stop_ids).collect()
    }

    fn image_urls(&self) -> impl Iterator<Item = String> {
        self.wish.images.iter().map(|png| format!("data:image/png;base64,{}", STANDARD.encode(png)))
    }

    fn conversation(&self) -> Value {
        let (wish, text) = (self.wish, &self.texts[0]);
        let each = &text[..text.len().div_ceil(wish.messages.max(1))];
        let mut messages = vec![json!({"role": "user", "content": each}); wish.messages.max(1)];
        if !wish.images.is_empty() {
            let parts = self.image_urls().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
            messages[0]["content"] = parts.collect();
        }
        let tools = (!wish.tools.is_empty()).then_some(&wish.tools);
        let tool_choice = tools.map(|_| "required");
        json!({"messages": messages, "tools": tools, "tool_choice": tool_choice, "chat_template": wish.template})
    }

    /// What OpenAI's, vLLM's and SGLang's routes spell alike.
    fn sampling(&self) -> Value {
        let wish = self.wish;
        let bias: Map<_, _> = self.ids(wish.biased_ids).iter().map(|id| (id.to_string(), json!(0.5))).collect();
        json!({
            "n": wish.choices.max(1), "ignore_eos": true, "stop": wish.stops, "stop_token_ids": self.stop_ids(),
            "logit_bias": bias, "frequency_penalty": wish.penalties.then_some(0.5),
            "repetition_penalty": wish.penalties.then_some(1.1), "top_p": wish.penalties.then_some(0.99),
        })
    }

    fn openai_sampling(&self) -> Value {
        let constraint = self.wish.constraint.as_ref().map(|constraint| match constraint {
            Constraint::Regex(regex) => json!({"regex": regex}),
            Constraint::Schema(schema) => json!({"json": schema}),
            Constraint::Grammar(grammar) => json!({"grammar": grammar}),
            Constraint::Choice(values) => json!({"choice": values}),
        });
        let named = (self.wish.named_ids > 0).then(|| self.ids(self.wish.named_ids));
        let own = json!({"max_tokens": self.max_tokens, "seed": 1, "structured_outputs": constraint, "logprob_token_ids": named});
        merged([self.sampling(), own])
    }

    fn sglang(&self) -> Value {
        let wish = self.wish;
        let constraint = match &wish.constraint {
            None => json!({}),
            Some(Constraint::Regex(regex)) => json!({"regex": regex}),
            Some(Constraint::Schema(schema)) => json!({"json_schema": schema.to_string()}),
            Some(Constraint::Grammar(grammar)) => json!({"ebnf": grammar}),
            Some(Constraint::Choice(values)) => json!({"regex": values.join("|")}),
        };
        let own = json!({"max_new_tokens": self.max_tokens, "sampling_seed": 1});
        let has_images = !wish.images.is_empty();
        let text = match self.texts.as_slice() {
            [_, _, ..] if !has_images => json!(self.texts),
            texts => json!(IMAGE_TOKEN.0.repeat(wish.images.len()) + &texts[0]),
        };
        json!({
            "text": text, "image_data": has_images.then(|| self.image_urls().collect::<Vec<_>>()),
            "sampling_params": merged([self.sampling(), constraint, own]),
            "return_logprob": wish.top_logprobs > 0, "top_logprobs_num": wish.top_logprobs,
            "return_text_in_logprobs": wish.top_logprobs > 0, "logprob_start_len": wish.scores_prompt.then_some(0),
            "token_ids_logprob": (wish.named_ids > 0).then(|| self.ids(wish.named_ids)),
            "return_hidden_states": wish.hidden_states,
        })
    }

    fn grpc(&self) -> v1::GenerateRequest {
        let wish = self.wish;
        let sampling = v1::Sampling {
            max_tokens: Some(self.max_tokens as u32),
            n: Some(wish.choices.max(1) as u32),
            seed: Some(1),
            ignore_eos: true,
            stop: wish.stops.clone(),
            stop_token_ids: self.stop_ids(),
            logit_bias: self.ids(wish.biased_ids).into_iter().map(|id| (id, 0.5)).collect(),
            frequency_penalty: wish.penalties.then_some(0.5),
            repetition_penalty: wish.penalties.then_some(1.1),
            ..Default::default()
        };
        let logprobs = (wish.top_logprobs > 0)
            .then(|| v1::LogprobsOptions { top: wish.top_logprobs as u32, token_ids: self.ids(wish.named_ids) });
        let prompt_logprobs = logprobs.clone().filter(|_| wish.scores_prompt);
        let kind = wish.constraint.clone().map(|constraint| match constraint {
            Constraint::Regex(regex) => constraint::Kind::Regex(regex),
            Constraint::Schema(schema) => constraint::Kind::JsonSchema(schema.to_string()),
            Constraint::Grammar(grammar) => constraint::Kind::Grammar(grammar),
            Constraint::Choice(values) => constraint::Kind::Choice(constraint::Choices { values }),
        });
        let hidden_states = wish.hidden_states;
        v1::GenerateRequest {
            token_ids: [vec![IMAGE_TOKEN.1; wish.images.len()], ids_of(&self.texts[0])].concat(),
            images: wish.images.iter().map(|png| v1::Image { data: png.clone() }).collect(),
            sampling: Some(sampling),
            constraint: kind.map(|kind| v1::Constraint { kind: Some(kind), ..Default::default() }),
            output: Some(v1::Output { logprobs, prompt_logprobs, hidden_states, text: true, ..Default::default() }),
            ..Default::default()
        }
    }
}
