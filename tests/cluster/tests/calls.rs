//! Tool calls and reasoning, from a model's files to the reply.

use baton_tests::{Cluster, Model, Router, single_worker};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const GRANITE: &str = include_str!("../../models/reference/granite-4.0-350m.jsonl");
const MESSAGES: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

/// What a reply says, in a form that a stream and a whole reply share.
#[derive(Debug, Default, PartialEq)]
struct Said {
    ids: Vec<Value>,
    content: String,
    reasoning: String,
    /// Each call's name, and then its arguments.
    calls: String,
    finish: String,
}

impl Said {
    fn add(&mut self, choice: &Value, key: &str) {
        let (text, message) = (|value: &Value| value.as_str().unwrap_or_default().to_owned(), &choice[key]);
        self.ids.extend(choice["token_ids"].as_array().into_iter().flatten().cloned());
        self.content += &text(&message["content"]);
        self.reasoning += &text(&message["reasoning_content"]);
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            self.calls += &(text(&call["function"]["name"]) + &text(&call["function"]["arguments"]));
        }
        self.finish += &text(&choice["finish_reason"]);
    }
}

/// Asks for a whole reply and for a stream, which must agree. Also returns the prompt's ids.
async fn chat(router: &Router, mut body: Value) -> (Said, Value) {
    (body["temperature"], body["return_token_ids"]) = (json!(0), json!(true));
    let (mut whole, mut streamed) = (Said::default(), Said::default());
    let reply = router.post(CHAT, &body).await.ok();
    whole.add(&reply["choices"][0], "message");
    body["stream"] = json!(true);
    for event in router.events(CHAT, &body).await.rest().await {
        streamed.add(&event["choices"][0], "delta");
    }
    assert_eq!(whole, streamed);
    (whole, reply["prompt_token_ids"].clone())
}

#[tokio::test]
async fn granite_calls_a_tool_unforced_and_answers_from_its_result_as_in_transformers() {
    let model = Model::at(baton_fixtures::downloaded("ibm-granite/granite-4.0-350m", "BATON_TEST_TOOL_MODEL"));
    let cluster = Cluster::split(&model).await;
    let (_prefill, decode) = cluster.pair(&[]).await;
    for (turn, line) in GRANITE.lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        let body = json!({"messages": case["messages"], "tools": case["tools"], "max_tokens": 40});
        let (said, prompt_ids) = chat(&cluster.router, body).await;
        assert_eq!((&prompt_ids, &json!(said.ids)), (&case["prompt_ids"], &case["output_ids"]));
        let expected = match turn {
            0 => ("", r#"get_weather{"city": "Oslo"}"#, "tool_calls"),
            _ => (case["text"].as_str().unwrap(), "", "stop"),
        };
        assert_eq!((&*said.content, &*said.calls, &*said.finish), expected);
    }
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}

fn with_templates(chat_template: &str, response_template: Value) -> Model {
    Model::tiny().edited("tokenizer_config.json", |config| {
        (config["chat_template"], config["response_template"]) = (json!(chat_template), response_template);
    })
}

fn asking_for_a_call(more: Value) -> Value {
    let parameters = json!({"properties": {"a": {"const": "1"}, "b": {"enum": [2]}}, "required": ["a", "b"]});
    let mut body = json!({"messages": [{"role": "user", "content": "Hi"}], "parallel_tool_calls": false, "max_tokens": 200,
                          "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// Has the model write exactly `text`, which is then parsed as a free answer would be.
fn scripted(text: &str) -> Value {
    let format = json!({"type": "const_string", "value": text});
    asking_for_a_call(json!({"response_format": {"type": "structural_tag", "format": format}}))
}

#[tokio::test]
async fn a_forced_call_has_the_templates_format_and_the_schemas_types() {
    let model = with_templates(&format!("{MESSAGES}{{# <tool_call><function= #}}"), Value::Null);
    let router = single_worker(&model).await;
    let (said, _) = chat(&router, asking_for_a_call(json!({"tool_choice": "required"}))).await;
    assert_eq!((&*said.content, &*said.calls, &*said.finish), ("", r#"f{"a": "1", "b": 2}"#, "tool_calls"));
    assert_eq!(router.get("/model_info").await.ok()["tool_call_parser"], "qwen3_coder");
}

#[tokio::test]
async fn the_headers_of_channels_never_reach_a_reply() {
    let model =
        with_templates(&format!("{MESSAGES}{{# <|channel|><|message|><|call|> #}}<|start|>assistant"), Value::Null);
    let router = single_worker(&model).await;
    // The random model must not choose the channel `analysis`, in which it would write for ever.
    let letter = router.post("/tokenize", &json!({"prompt": "a", "add_special_tokens": false})).await.ok();
    let bias = json!({letter["tokens"][0].to_string(): -100});
    let mut body =
        scripted("<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Yes");
    body["logit_bias"] = bias.clone();
    let (said, _) = chat(&router, body.clone()).await;
    assert_eq!((&*said.reasoning, &*said.content), ("Hm.", "Yes"));
    body["separate_reasoning"] = json!(false);
    assert_eq!(chat(&router, body).await.0.content, "Hm.Yes");

    let (said, _) = chat(&router, asking_for_a_call(json!({"tool_choice": "required", "logit_bias": bias}))).await;
    assert_eq!((&*said.content, said.calls.replace(char::is_whitespace, "")), ("", r#"f{"a":"1","b":2}"#.into()));
}

#[tokio::test]
async fn a_response_template_parses_what_no_known_format_does() {
    let call = json!({"type": "function", "function": {"name": "{name}", "arguments": "{content}"}});
    let fields = json!({
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "kv-lines", "transform": call},
        "content": {},
    });
    let model = with_templates(&format!("{MESSAGES}BOT:(("), json!({"start_anchor": "BOT:", "fields": fields}));
    let router = single_worker(&model).await;
    let (said, _) = chat(&router, scripted("Hm.)) So. @f a: 1\nb: 2;")).await;
    assert_eq!((&*said.reasoning, &*said.content, &*said.calls), ("Hm.", "So.", r#"f{"a":"1","b":2}"#));

    let (forced, _) = chat(&router, asking_for_a_call(json!({"tool_choice": "required"}))).await;
    assert_eq!(forced.calls.replace(char::is_whitespace, ""), r#"f{"a":"1","b":2}"#);
    let either = asking_for_a_call(json!({"response_format": {"type": "json_object"}}));
    let refusal = router.post(CHAT, &either).await.json().to_string();
    assert!(refusal.contains("tool_choice") && refusal.contains("response_template"), "{refusal}");
}

#[tokio::test]
async fn an_unknown_format_of_calls_is_warned_of_at_the_start() {
    let model = with_templates(&format!("{{{{ tools }}}}{MESSAGES}"), json!({"version": 2}));
    let cluster = Cluster::start(&model, &[]).await;
    let log = cluster.worker("both", &[]).await.log();
    assert!(log.contains("--tool-call-parser") && log.contains("`response_template`: its `version` is 2"), "{log}");
    cluster.finish().await;
}
