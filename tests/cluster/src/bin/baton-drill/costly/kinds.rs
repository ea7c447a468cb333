//! The ways in which a legal request can be costly. The numbers are the limits of `docs/reference/limits.md`.

use std::io::Cursor;

use image::{GrayImage, ImageFormat};
use serde_json::{Map, Value, json};

use super::case::Constraint::{Choice, Grammar, Regex, Schema};
use super::case::{Dice, Manner, Wish};
use super::dialects::Dialect::{self, *};

pub struct Kind {
    pub name: &'static str,
    /// Those that can say it.
    pub dialects: &'static [Dialect],
    pub apply: fn(&mut Wish, &mut Dice),
}

const GENERATING: &[Dialect] = &[Chat, Completions, Vllm, Sglang, GrpcGenerate];
const BATCHED: &[Dialect] = &[Completions, Sglang];
const WITH_IMAGES: &[Dialect] = &[Chat, Sglang, GrpcGenerate];
const TEMPLATED: &[Dialect] = &[Chat, TokenizeChat];

const fn kind(name: &'static str, dialects: &'static [Dialect], apply: fn(&mut Wish, &mut Dice)) -> Kind {
    Kind { name, dialects, apply }
}

pub const KINDS: &[Kind] = &[
    kind("forced text", GENERATING, |wish, dice| {
        let length = dice.up_to(200_000);
        wish.constraint = Some(Regex(dice.variant(&[format!("a{{{length}}}"), "ab".repeat(length / 2)])));
    }),
    kind("stop tables", BATCHED, |wish, dice| {
        (wish.prompts, wish.choices) = (dice.variant(&[7, 32]), dice.up_to(128));
        add_stops(wish, dice);
    }),
    kind("ambiguous regex", GENERATING, |wish, dice| {
        let part = dice.variant(&["a?", "(a|b)*a", "\\w?", "(a{1,9}){1,9}"]);
        wish.constraint = Some(Regex(part.repeat(dice.up_to(120_000) / part.len())));
    }),
    kind("abandoned grammars", &[Sglang, Completions], |wish, dice| {
        (wish.clients, wish.prompts, wish.manner) = (4, dice.up_to(2048), Manner::Leaves(1.0));
        wish.constraint = Some(Regex(format!("a{{{}}}", dice.up_to(1_000_000_000))));
    }),
    kind("optional properties", GENERATING, |wish, dice| {
        (wish.stream, wish.max_tokens) = (true, 2000);
        let count = dice.variant(&[500, 100, 5000]);
        wish.constraint = Some(Schema(object_of(count, &json!({"type": "null"}))));
    }),
    kind("large images", WITH_IMAGES, |wish, dice| {
        let (width, height) = dice.variant(&[(7071, 7071), (50_000, 1000), (1000, 50_000)]);
        let count = dice.variant(&[3, 32]);
        add_images(wish, dice, count, width, height);
    }),
    kind("cyclic template", TEMPLATED, |wish, dice| {
        let show = dice.variant(&["{{ n }}", "{{ n | tojson }}", "{{ n == n.s }}"]);
        wish.template = Some(format!("{{% set n=namespace(s=1) %}}{{% set n.s=n %}}{show}."));
    }),
    kind("slow reader", GENERATING, |wish, dice| {
        (wish.manner, wish.stream, wish.clients) = (Manner::Stalls, true, dice.up_to(4));
        (wish.max_tokens, wish.top_logprobs) = (dice.up_to(4000), 128);
    }),
    kind(
        "long prompt",
        &[Chat, Completions, Vllm, Sglang, GrpcGenerate, Embeddings, Encode, GrpcEmbed],
        |wish, dice| {
            wish.prompt_tokens = dice.variant(&[8000, 30_000, 65_536]);
        },
    ),
    kind("long choices", GENERATING, |wish, dice| {
        (wish.choices, wish.max_tokens) = (dice.up_to(128), dice.up_to(30_000))
    }),
    kind("batch", BATCHED, |wish, dice| {
        (wish.prompts, wish.choices, wish.prompt_tokens) = (dice.up_to(2048), 2, dice.up_to(900));
    }),
    kind("sampling tables", GENERATING, |wish, dice| {
        (wish.biased_ids, wish.stop_ids, wish.penalties) = (dice.up_to(4096), dice.up_to(1024), true);
        (wish.choices, wish.max_tokens) = (dice.up_to(128), 64);
        add_stops(wish, dice);
    }),
    kind("logprobs", GENERATING, |wish, dice| {
        (wish.top_logprobs, wish.named_ids) = dice.variant(&[(128, 0), (128, 1024), (1, 1024)]);
        wish.choices = dice.variant(&[32, 128, 1]);
        wish.max_tokens =
            dice.variant(&[100_000, 16_000_000]) / wish.choices / (wish.top_logprobs + wish.named_ids + 1);
    }),
    kind("prompt logprobs", GENERATING, |wish, dice| {
        (wish.scores_prompt, wish.top_logprobs) = (true, 128);
        (wish.prompt_tokens, wish.choices) = dice.variant(&[(1000, 16), (14_000, 1), (900, 128)]);
    }),
    kind("hidden states", &[Sglang, GrpcGenerate], |wish, dice| {
        wish.hidden_states = true;
        (wish.prompt_tokens, wish.choices) = dice.variant(&[(2000, 16), (2000, 128), (60_000, 1)]);
    }),
    kind("nested schema", GENERATING, |wish, dice| {
        let wrap = dice.variant::<fn(Value) -> Value>(&[
            |inner| json!({"type": "array", "items": inner, "minItems": 1000}),
            |inner| json!({"anyOf": [{"type": "array", "items": inner}, {"type": "array", "maxItems": 100_000}]}),
        ]);
        let leaf = json!({"type": "string", "minLength": dice.up_to(100_000)});
        (wish.constraint, wish.max_tokens) = (Some(Schema((0..16).fold(leaf, |inner, _| wrap(inner)))), 500);
    }),
    kind("ambiguous grammar", GENERATING, |wish, dice| {
        let doubling: String = (0..40).map(|level| format!("r{level} ::= r{0} r{0}\n", level + 1)).collect();
        let grammars = ["root ::= root root | [a-z]".to_owned(), format!("root ::= r0\n{doubling}r40 ::= \"a\"")];
        (wish.constraint, wish.max_tokens) = (Some(Grammar(dice.variant(&grammars))), dice.up_to(2000));
    }),
    kind("many choices of text", &[Chat, Completions, Vllm, GrpcGenerate], |wish, dice| {
        wish.constraint = Some(Choice((0..dice.up_to(15_000)).map(|_| dice.letters(12)).collect()));
        (wish.choices, wish.max_tokens) = (dice.up_to(128), 16);
    }),
    kind("tools", &[Chat], |wish, dice| {
        let parameters = object_of(dice.variant(&[4, 40]), &json!({"type": "integer"}));
        let tool = |index| json!({"name": format!("f{index}"), "strict": true, "parameters": parameters});
        wish.tools =
            (0..dice.variant(&[128, 512])).map(|index| json!({"type": "function", "function": tool(index)})).collect();
    }),
    kind("messages", TEMPLATED, |wish, dice| {
        (wish.messages, wish.prompt_tokens) = (dice.up_to(8192), dice.variant(&[8192, 30_000_000]));
    }),
    kind("busy template", TEMPLATED, |wish, dice| {
        wish.template = Some(String::from(dice.variant(&[
            "{% set n=namespace(s='ab') %}{% for i in range(60) %}{% set n.s=n.s~n.s %}{% endfor %}.",
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}.",
            "{% for a in range(9999) %}{{ ('a' * 9999999) | replace('a', 'bb') | length }}{% endfor %}",
            "{% macro f(x) %}{{ f(x) }}{% endmacro %}{{ f(1) }}",
        ])));
    }),
    kind("many images", WITH_IMAGES, |wish, dice| {
        wish.choices = dice.up_to(128);
        add_images(wish, dice, 32, 1000, 1000);
    }),
    kind("embeddings", &[Embeddings, Encode, GrpcEmbed], |wish, dice| {
        (wish.prompts, wish.prompt_tokens) = (dice.up_to(2048), dice.variant(&[4, 900]));
    }),
    kind("tokenizing", &[Tokenize, GrpcTokenize], |wish, dice| {
        (wish.prompts, wish.prompt_tokens) = dice.variant(&[(15, 131_072), (2048, 900), (1, 30_000_000)]);
    }),
    kind("detokenizing", &[Detokenize, GrpcDetokenize], |wish, dice| {
        (wish.prompts, wish.prompt_tokens) = dice.variant(&[(15, 131_072), (2048, 900)]);
    }),
    kind("large bodies", &[Chat, Completions, Vllm, Sglang, Embeddings, Encode, Tokenize], |wish, dice| {
        (wish.clients, wish.padding) = (dice.variant(&[4, 16]), dice.up_to(900_000));
    }),
];

fn add_stops(wish: &mut Wish, dice: &mut Dice) {
    wish.stops = (0..dice.up_to(64)).map(|_| dice.letters(1024)).collect();
}

fn object_of(properties: usize, each: &Value) -> Value {
    let properties: Map<_, _> = (0..properties).map(|index| (format!("p{index}"), each.clone())).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// Blank images, which are small as files. Bytes after their end keep any cache from taking them for one.
fn add_images(wish: &mut Wish, dice: &mut Dice, count: usize, width: u32, height: u32) {
    let mut png = Cursor::new(Vec::new());
    GrayImage::new(width, height).write_to(&mut png, ImageFormat::Png).unwrap();
    wish.images = (0..count).map(|_| [png.get_ref(), dice.letters(8).as_bytes()].concat()).collect();
}
