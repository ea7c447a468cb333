//! JSON schemas: what each keyword lets through, and that every answer can be finished.

use baton_text::{Constraint, Matcher, TextFiles, Tokenizer};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::grammar::{ENGINE, EOS, allowed, check, engine, matcher};
use crate::{PIECES, load};

const MAX_TOKENS: usize = 3_000;

/// Writes at random, with a taste for the schema's own keys, and a growing one for whatever ends a value.
pub struct Sampler {
    tokenizer: Tokenizer,
    /// For each ASCII character, its token.
    characters: Vec<Option<u32>>,
}

/// Its keys, and the words in its patterns.
pub fn names_in(schema: &Value) -> Vec<String> {
    let keys = schema["properties"].as_object().into_iter().flat_map(|named| named.keys().map(String::as_str));
    let words = schema["pattern"].as_str().unwrap_or_default().split(|c: char| !c.is_alphanumeric());
    let words = words.flat_map(|word| [word, word.get(1..).unwrap_or_default()]).filter(|word| !word.is_empty());
    let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
    let parts = fields.chain(schema.as_array().into_iter().flatten());
    keys.chain(words).map(String::from).chain(parts.flat_map(names_in)).collect()
}

impl Sampler {
    pub fn new(files: &TextFiles) -> Self {
        let tokenizer = load(files);
        let token = |byte: u8| (0..tokenizer.vocab_size() as u32).rev().find(|&id| tokenizer.token_bytes(id) == [byte]);
        Self { characters: (0..128).map(token).collect(), tokenizer }
    }

    /// `None` if it did not end in time, and an error if it met a dead end.
    pub fn answer(&self, mut matcher: Matcher, names: &[String], rng: &mut StdRng) -> Result<Option<String>, String> {
        let (mut text, mut wish, patience) = (Vec::new(), Vec::new(), rng.random_range(20.0..300.0));
        let (mut in_string, mut escaped) = (false, false);
        let token = |byte: &u8| self.characters.get(usize::from(*byte)).copied().flatten();
        for step in 0..MAX_TOKENS {
            let failure = |error| format!("{error} after {}", String::from_utf8_lossy(&text));
            let mask = matcher.mask().map_err(failure)?;
            let is_allowed = |id: &u32| mask[*id as usize / 32] >> (id % 32) & 1 == 1;
            if matcher.is_finished() || is_allowed(&EOS) && rng.random_bool(0.3) {
                return String::from_utf8(text).map(Some).map_err(|error| error.to_string());
            }
            let wished = wish.pop().as_ref().and_then(token).filter(is_allowed);
            if wished.is_none() {
                wish.clear();
            }
            let among = |bytes: &[u8]| bytes.iter().filter_map(token).filter(is_allowed).collect::<Vec<_>>();
            let closers = among(if in_string { b"\"" } else { b"}]," });
            let closes = rng.random_bool((step as f64 / patience).clamp(if in_string { 0.3 } else { 0.05 }, 0.9));
            let favourite = among(b"\"{[,:-.@/_ 01259aefnt").choose(rng).copied().filter(|_| rng.random_bool(0.7));
            let id = wished.or(closers.first().copied().filter(|_| closes)).or(favourite).or_else(|| {
                let ids = (0..mask.len() as u32 * 32).filter(|id| *id != EOS && is_allowed(id));
                ids.collect::<Vec<_>>().choose(rng).copied()
            });
            let Some(id) = id else { continue };
            matcher.accept(id).map_err(failure)?;
            let opens_key = !in_string && text.trim_ascii_end().last().is_some_and(|last| b"{,".contains(last));
            for &byte in self.tokenizer.token_bytes(id) {
                (in_string, escaped) = (in_string != (byte == b'"' && !escaped), byte == b'\\' && !escaped);
                text.push(byte);
            }
            let wants_name = in_string && wish.is_empty() && rng.random_bool(if opens_key { 0.8 } else { 0.05 });
            if let Some(name) = names.choose(rng).filter(|_| wants_name) {
                wish = name.bytes().chain([b'"']).rev().collect();
            }
        }
        Ok(None)
    }
}

/// Also checks that answers sampled under the schema come to an end.
#[track_caller]
fn fits(schema: Value, good: &[&str], bad: &[&str]) {
    let (sampler, mut rng) = (Sampler::new(&PIECES), StdRng::seed_from_u64(7));
    let start = matcher(&engine(&PIECES), Constraint::JsonSchema(schema.clone()));
    for _ in 0..10 {
        let answer = sampler.answer(start.clone(), &names_in(&schema), &mut rng).unwrap();
        assert!(answer.is_some(), "an answer did not end under {schema}");
    }
    check(Constraint::JsonSchema(schema), good, bad);
}

#[track_caller]
fn matches(pattern: &str, good: &[&str], bad: &[&str]) {
    let [good, bad] = [good, bad].map(|texts| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>());
    let [good, bad] = [&good, &bad].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    fits(json!({"type": "string", "pattern": pattern}), &good, &bad);
}

#[test]
fn no_comma_is_allowed_where_no_key_could_follow() {
    let flag = json!({"type": "boolean"});
    let schema = json!({"type": "object", "properties": {"n": flag}, "required": ["n"], "additionalProperties": false,
        "patternProperties": {"^n$": flag}});
    let mut start = matcher(&engine(&PIECES), Constraint::JsonSchema(schema.clone()));
    br#"{"n":true"#.iter().for_each(|&byte| start.accept(3 + u32::from(byte)).unwrap());
    assert!(!allowed(&mut start).contains(&(3 + u32::from(b','))));
    fits(schema, &[r#"{"n":true}"#], &[]);
}

#[test]
fn a_value_that_could_never_end_is_not_begun() {
    let endless = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/endless"}}, "required": ["next"]});
    let schema = json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/endless"}, "again": {"$ref": "#"}},
        "additionalProperties": false, "$defs": {"endless": endless}});
    fits(schema, &["{}", r#"{"again":{"again":{}}}"#], &[r#"{"a":{}}"#]);
}

#[test]
fn one_of_means_exactly_one() {
    let tagged = |kind: &str, size: &str| {
        json!({"type": "object", "required": [size], "properties": {
            "kind": {"const": kind, "default": kind, "type": "string"}, size: {"type": "integer"}}})
    };
    let shapes = json!([tagged("circle", "radius"), tagged("square", "side")]);
    let (circle, square) = (r#"{"kind":"circle","radius":1}"#, r#"{"kind":"square","side":1}"#);
    fits(json!({"oneOf": shapes}), &[circle, square, r#"{"side":1}"#], &[r#"{"radius":1,"side":1}"#, "{}"]);
    let union = json!({"discriminator": {"propertyName": "kind"}, "oneOf": shapes});
    fits(union, &[circle, square], &[r#"{"side":1}"#, r#"{"kind":"circle","side":1}"#]);
    let titled: Value = (0..3_000).map(|zone| json!({"const": format!("z{zone}"), "title": "Zone"})).collect();
    fits(json!({"oneOf": titled}), &[r#""z2999""#], &[r#""z3000""#]);
    fits(json!({"oneOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}), &[r#""a""#, r#""c""#], &[r#""b""#]);
    let ranges = json!({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]});
    fits(ranges, &["2", "6"], &["3", "5"]);
    let texts = json!({"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "z$"}]});
    fits(texts, &[r#""ab""#, r#""bz""#], &[r#""az""#, r#""b""#]);
}

#[test]
fn negations_conditions_and_dependencies() {
    fits(
        json!({"type": ["string", "integer"], "not": {"enum": ["no", 3]}}),
        &[r#""not""#, "2", "4"],
        &[r#""no""#, "3"],
    );
    let object = |more: Value| {
        let mut schema = json!({"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}});
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        schema
    };
    let (a, b, both) = (r#"{"a":1}"#, r#"{"b":1}"#, r#"{"a":1,"b":1}"#);
    fits(object(json!({"not": {"required": ["a", "b"]}})), &["{}", a, b], &[both]);
    fits(object(json!({"dependentRequired": {"a": ["b"]}})), &["{}", b, both], &[a]);
    fits(object(json!({"dependencies": {"a": {"maxProperties": 1}}})), &[a, b], &[both]);
    fits(object(json!({"minProperties": 1, "maxProperties": 1})), &[a, b, r#"{"c":1}"#], &["{}", both]);
    let condition = json!({"required": ["a"], "if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]},
        "else": {"properties": {"b": false}}});
    fits(object(condition), &[both, r#"{"a":2}"#], &[a, r#"{"a":2,"b":1}"#]);
    let sealed = json!({"allOf": [object(json!({}))], "properties": {"c": true}, "unevaluatedProperties": false});
    fits(sealed, &[r#"{"a":1,"c":1}"#], &[r#"{"d":1}"#]);
    fits(json!({"type": "array", "contains": {"const": 1}}), &["[1]", "[1,2]"], &["[]", "[2]"]);
}

#[test]
fn keys_obey_names_and_patterns() {
    let record = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    fits(record(json!({"type": "string"})), &[r#"{"x":null}"#], &[r#"{"x":1}"#]);
    fits(record(json!({"enum": ["a", "b"]})), &["{}", r#"{"a":null,"b":null}"#], &[r#"{"c":null}"#, r#"{"a":1}"#]);
    fits(record(json!({"pattern": "^a", "maxLength": 2})), &[r#"{"ab":null}"#], &[r#"{"abc":null}"#, r#"{"b":null}"#]);
    let overlapping = json!({"type": "object", "properties": {"ab": {"type": "integer"}},
        "patternProperties": {"^a": {"minimum": 1}, "b$": {"maximum": 2}}, "additionalProperties": {"type": "null"}});
    let bad = [r#"{"ab":3}"#, r#"{"axb":0}"#, r#"{"axb":3}"#, r#"{"c":1}"#];
    fits(overlapping, &[r#"{"ab":2,"a":3,"b":0,"axb":1,"c":null}"#], &bad);
    let unanchored = json!({"type": "object", "patternProperties": {"[0-9a-f]{32}": {"type": "null"}}});
    let [good, bad] = ["null", "1"].map(|value| format!(r#"{{"{}":{value}}}"#, "a".repeat(32)));
    check(Constraint::JsonSchema(unanchored), &[&good], &[&bad]);
    let open = json!({"type": "object", "properties": {"a": {"type": "null"}}});
    fits(open, &[r#"{"a":null,"b":1}"#], &[r#"{"a":null,"\u0061":1}"#]);
}

#[test]
fn sets_of_listed_items() {
    let set = |items: Value| json!({"type": "array", "items": {"enum": items}, "uniqueItems": true, "minItems": 1});
    fits(set(json!([1, 2, 3])), &["[1]", "[3,1,2]"], &["[]", "[1,2,1]"]);
    fits(set(json!([1, 2, 3, 4, 5, 6, 7, 8, 9])), &["[1,2,3,4,5,6,7,8,9]", "[2,9]"], &["[9,9]"]);
}

#[test]
fn patterns_may_look_ahead() {
    matches(r"\bcat\b", &["cat", "a cat."], &["cats", "scat", "dog"]);
    matches(r"^(?=.*\d)(?!.*\.\.)[a-z\d.]{3,8}$", &["a.1", "123"], &["abc", "a..1", "a1"]);
    matches(
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}$|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,2}0*$)",
        &["12", "-1.50"],
        &["+", "12.34"],
    );
    matches(r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", &["P1W", "P1DT2H", "PT2H"], &["P", "PT", "P1DT"]);
    matches(r"^[[\]]\<$", &["[<", "]<"], &["a<"]);
}

#[test]
fn formats_are_enforced_or_annotations() {
    let text = |format: &str| json!({"type": "string", "format": format});
    fits(text("path"), &[r#""any text""#], &["1"]);
    fits(
        text("date"),
        &[r#""2024-02-29""#, r#""2025-12-31""#],
        &[r#""2025-02-29""#, r#""0000-01-01""#, r#""2025-04-31""#],
    );
    let uuid = |version| format!(r#""01234567-89ab-{version}def-8123-456789abcdef""#);
    fits(text("uuid4"), &[&uuid(4)], &[&uuid(1)]);
}

#[test]
fn bounds_at_the_ends_of_what_a_double_holds() {
    fits(json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), &["-1.5", "123456789"], &["null"]);
    fits(json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), &["0.001", "0.5"], &["0", "0.0", "0.6"]);
    fits(json!({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}), &["-1.5", "-1.01"], &["-1", "-1.0"]);
}

#[test]
fn hundreds_of_optional_keys_do_not_end_an_answer() {
    let properties: Value = (0..1_000).map(|key| (format!("k{key}"), json!({"type": "null"}))).collect();
    let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
    let answer = Sampler::new(&crate::SMOL).answer(
        matcher(&ENGINE, Constraint::JsonSchema(schema.clone())),
        &names_in(&schema),
        &mut StdRng::seed_from_u64(1),
    );
    assert!(answer.unwrap().is_some());
    check(Constraint::JsonSchema(schema), &[r#"{"k0":null,"k1":null,"k999":null}"#], &[r#"{"k1000":null}"#]);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_its_path() {
    let doubling: Value = (0..40).map(|key| (format!("a{key}"), json!([format!("b{key}")]))).collect();
    for (field, reason) in [
        (json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true}), "`uniqueItems`"),
        (json!({"type": "string", "pattern": r"(a)\1"}), "back references"),
        (json!({"type": "string", "pattern": "(?<=a)b"}), "look-behind"),
        (json!({"type": "object", "minProperties": 2}), "`minProperties`"),
        (json!({"type": "number", "not": {"multipleOf": 2}}), "no grammar can"),
        (json!({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}), "`multipleOf` values"),
        (json!({"const": 9_007_199_254_740_993_u64}), "too many digits"),
        (json!({"anyOf": [{"$ref": "#/$defs/Item/properties/field"}]}), "circle"),
        (json!({"dependentRequired": doubling}), "alternatives"),
    ] {
        let schema = json!({"$ref": "#/$defs/Item", "$defs": {"Item": {"properties": {"field": field}}}});
        let error = ENGINE.compile(&Constraint::JsonSchema(schema).into()).unwrap_err().to_string();
        assert!(error.contains("at #/$defs/Item/properties/field") && error.contains(reason), "{error}");
    }
}

#[test]
fn a_definition_is_written_once_however_often_it_is_used() {
    let uses: Value = (0..500).map(|key| (format!("k{key}"), json!({"$ref": "#/$defs/a", "title": "A"}))).collect();
    let schema = json!({"properties": uses, "$defs": {"a": {"enum": ["a long and much used constant".repeat(9)]}}});
    let compiled = ENGINE.compile(&Constraint::JsonSchema(schema).into()).unwrap();
    assert_eq!(compiled.matches("much used").count(), 9);
}
