//! A tool loop through chat, Responses and Messages: equal tokens, a warm cache, and a worker's death in mid-call.

use baton_tests::{Cluster, Events, Model, Router, Worker};
use serde_json::{Value, json};

/// It keeps earlier reasoning, and refuses a system message after the first, as Qwen3.5's does.
const TEMPLATE: &str = "\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}\
{% if m.role == 'system' and not loop.first %}{{ raise_exception('a system message must come first') }}{% endif %}\
<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:<think>{% endif %}";
const SYSTEM: &str = "You edit files.";
const TASK: &str = "Tidy the notes.";
const PAGE: u64 = 16;
const THINKING_TOKENS: usize = 40;

#[derive(Clone, Copy, Debug)]
enum ChatApi {
    Chat,
    Responses,
    Messages,
}

const APIS: [ChatApi; 3] = [ChatApi::Chat, ChatApi::Responses, ChatApi::Messages];

/// A client that keeps its conversation in one API's shapes, and hands each answer back as it came.
struct Agent {
    api: ChatApi,
    history: Vec<Value>,
}

/// A turn's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct TurnTokens {
    prompt: u64,
    cached: u64,
    generated: u64,
}

fn merged(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// JavaScript clients parse a call's arguments, and write them again without spaces.
fn respace(arguments: &mut Value) {
    *arguments = serde_json::from_str::<Value>(arguments.as_str().unwrap()).unwrap().to_string().into();
}

impl Agent {
    fn new(api: ChatApi) -> Self {
        let system = json!({"role": "system", "content": SYSTEM});
        let history = match api {
            ChatApi::Chat => vec![system, json!({"role": "user", "content": TASK})],
            ChatApi::Responses => vec![json!({"role": "user", "content": [{"type": "input_text", "text": TASK}]})],
            ChatApi::Messages => vec![json!({"role": "user", "content": [{"type": "text", "text": TASK}]})],
        };
        Self { api, history }
    }

    fn request(&self, more: Value) -> (&'static str, Value) {
        let text = json!({"type": "string", "pattern": "^[a-z]{1500}$"});
        let schema = json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
        let (tool, history) = (json!({"name": "write", "description": "Saves a file"}), &self.history);
        let function = merged(tool.clone(), json!({"parameters": schema, "strict": false}));
        let (path, body) = match self.api {
            ChatApi::Chat => {
                let tools = json!([{"type": "function", "function": function}]);
                ("/v1/chat/completions", json!({"messages": history, "tools": tools, "max_tokens": 2000}))
            }
            ChatApi::Responses => {
                let tools = [merged(json!({"type": "function"}), function)];
                let codex =
                    json!({"store": false, "include": ["reasoning.encrypted_content"], "max_output_tokens": 2000});
                ("/v1/responses", merged(json!({"instructions": SYSTEM, "input": history, "tools": tools}), codex))
            }
            ChatApi::Messages => {
                let billing = format!("x-anthropic-billing-header: cc_version=2.1; cch={:05x};", history.len());
                let system = json!([{"type": "text", "text": billing},
                                    {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]);
                let tools = [merged(tool, json!({"input_schema": schema, "strict": false}))];
                let body = json!({"system": system, "messages": history, "tools": tools, "max_tokens": 2000});
                // Every other turn has its reasoning only in the signature.
                let display = if history.len() % 2 == 0 { "omitted" } else { "summarized" };
                ("/v1/messages?beta=true", merged(body, json!({"thinking": {"type": "adaptive", "display": display}})))
            }
        };
        (path, merged(merged(body, json!({"temperature": 0})), more))
    }

    /// Has the model think in `x`s, and then write `answer`, which holds a call. Adds the call's result.
    async fn turn(&mut self, router: &Router, answer: &str, result: &str, salt: &str) -> TurnTokens {
        let script = json!({"format": {"type": "const_string", "value": answer}});
        // A grammar allows new lines after the reasoning, which this template would not repeat.
        let bias = json!({b'x'.to_string(): 100, b'\n'.to_string(): -100});
        let thinking = json!({"thinking_token_budget": THINKING_TOKENS, "logit_bias": bias});
        let (path, body) = self.request(merged(json!({"structural_tag": script, "cache_salt": salt}), thinking));
        let mut reply = router.post(path, &body).await.ok();
        let usage = reply["usage"].take();
        let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap();
        let (prompt, cached, generated) = match self.api {
            ChatApi::Chat => {
                let mut message = reply["choices"][0]["message"].take();
                respace(&mut message["tool_calls"][0]["function"]["arguments"]);
                let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result});
                self.history.extend([message, result]);
                (count("/prompt_tokens"), count("/prompt_tokens_details/cached_tokens"), count("/completion_tokens"))
            }
            ChatApi::Responses => {
                self.history.append(reply["output"].as_array_mut().unwrap());
                let call = self.history.last_mut().unwrap();
                respace(&mut call["arguments"]);
                let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": result});
                self.history.push(result);
                (count("/input_tokens"), count("/input_tokens_details/cached_tokens"), count("/output_tokens"))
            }
            ChatApi::Messages => {
                let result =
                    json!([{"type": "tool_result", "tool_use_id": reply["content"][2]["id"], "content": result}]);
                self.history.push(json!({"role": "assistant", "content": reply["content"]}));
                self.history.push(json!({"role": "user", "content": result}));
                let cached = count("/cache_read_input_tokens");
                (count("/input_tokens") + cached, cached, count("/output_tokens"))
            }
        };
        TurnTokens { prompt, cached, generated }
    }

    fn remind(&mut self, text: &str) {
        let role = if let ChatApi::Responses = self.api { "developer" } else { "system" };
        self.history.push(json!({"role": role, "content": text}));
    }

    /// Runs the loop's turn of this number.
    async fn scripted_turn(&mut self, router: &Router, number: usize, salt: &str) -> TurnTokens {
        let arguments =
            format!(r#"{{"text": "é\n{}", "at": {{"z": {number}, "a": [1.5, null]}}}}"#, "n".repeat(9 * number));
        let answer = format!(r#"Step {number}.<tool_call>{{"name": "write", "arguments": {arguments}}}</tool_call>"#);
        let tokens = self.turn(router, &answer, &"Saved. ".repeat(number + 1), salt).await;
        if number % 3 == 1 {
            self.remind("Keep it short.");
        }
        tokens
    }

    /// Starts a stream with a call of 1,500 letters that the model chooses.
    async fn long_call(&self, router: &Router) -> CallStream {
        let choice = if let ChatApi::Messages = self.api { json!({"type": "any"}) } else { json!("required") };
        let ends_after_call = json!({baton_fixtures::generated::EOS_ID.to_string(): 100});
        let (path, body) =
            self.request(json!({"tool_choice": choice, "thinking_token_budget": 0, "logit_bias": ends_after_call}));
        CallStream { events: router.events(path, &body).await, arguments: String::new(), has_ended: false }
    }
}

/// A stream of any of the three APIs, read for the arguments of its call.
struct CallStream {
    events: Events,
    arguments: String,
    has_ended: bool,
}

impl CallStream {
    /// Returns the event's `type`.
    async fn read_event(&mut self) -> Value {
        let event = self.events.next().await.unwrap();
        let (kind, choice) = (event["type"].as_str().unwrap_or_default(), &event["choices"][0]);
        let piece = match kind {
            "content_block_delta" => &event["delta"]["partial_json"],
            "response.function_call_arguments.delta" => &event["delta"],
            _ => &choice["delta"]["tool_calls"][0]["function"]["arguments"],
        };
        self.arguments += piece.as_str().unwrap_or_default();
        self.has_ended = kind == "response.completed"
            || event["delta"]["stop_reason"] == "tool_use"
            || choice["finish_reason"] == "tool_calls";
        event["type"].clone()
    }

    async fn read(&mut self, bytes: usize) {
        while self.arguments.len() < bytes && !self.has_ended {
            self.read_event().await;
        }
    }

    async fn finish(mut self) -> String {
        self.read(usize::MAX).await;
        self.arguments
    }
}

async fn start_cluster() -> Cluster {
    let model = Model::tiny().edited("tokenizer_config.json", |config| config["chat_template"] = json!(TEMPLATE));
    // With this target, no timing on a busy machine can talk the router out of a fetch.
    let flags = ["--disaggregate", "always", "--first-token-target-ms", "600000", "--keep-alive-seconds", "0.1"];
    Cluster::start(&model, &flags).await
}

async fn computed_tokens(workers: [&Worker; 2]) -> u64 {
    let [first, second] = workers.map(|worker| worker.probes.metric("baton_worker_tokens_total"));
    (first.await + second.await) as u64
}

#[tokio::test]
async fn ten_turns_have_equal_tokens_on_each_api_and_compute_only_what_is_new() {
    let cluster = start_cluster().await;
    let (router, (prefill, decode)) = (&cluster.router, cluster.pair(&[]).await);
    let mut loops = Vec::new();
    for api in APIS {
        let (mut agent, mut turns) = (Agent::new(api), Vec::<TurnTokens>::new());
        for number in 0..10 {
            let before = computed_tokens([&prefill, &decode]).await;
            let turn = agent.scripted_turn(router, number, &format!("{api:?}")).await;
            // The last token of an answer is sampled, and never computed.
            let computed = computed_tokens([&prefill, &decode]).await - before - (turn.generated - 1);
            let new = turn.prompt - turns.last().map_or(0, |last| last.prompt + last.generated);
            println!("{api:?}, turn {number}: {turn:?}, of which {new} are new and {computed} were computed");
            assert!(computed <= new + PAGE, "{api:?}, turn {number}");
            assert!(turn.prompt - turn.cached <= new + PAGE, "{api:?}, turn {number}");
            turns.push(turn);
        }
        loops.push((agent, turns));
    }

    // Pages are named after their tokens. So if an API finds all that chat has left in the cache, it has equal tokens.
    let expected = loops[0].1.clone();
    for (position, (agent, turns)) in loops.iter_mut().enumerate() {
        assert_eq!(*turns, expected, "{:?}", agent.api);
        let last = agent.scripted_turn(router, 10, "shared").await;
        assert_eq!(last.cached, if position == 0 { 0 } else { (last.prompt - 1) / PAGE * PAGE }, "{:?}", agent.api);
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_call_goes_on_unchanged_on_each_api_when_its_worker_dies() {
    let cluster = start_cluster().await;
    let (router, (_prefill, decode)) = (&cluster.router, cluster.pair(&[]).await);
    let expected = Agent::new(ChatApi::Chat).long_call(router).await.finish().await;
    assert_eq!(serde_json::from_str::<Value>(&expected).unwrap()["text"].as_str().unwrap().len(), 1500);

    let begin = async |api| {
        let mut stream = Agent::new(api).long_call(router).await;
        stream.read(100).await;
        stream
    };
    let mut streams = decode.crawl(futures::future::join_all(APIS.map(begin))).await;
    // The worker is frozen now, so the stream of Messages soon has only pings to send.
    while streams[2].read_event().await != "ping" {}
    decode.kill();
    for stream in streams {
        assert_eq!(stream.finish().await, expected);
    }
    assert_eq!(router.failovers().await, 3);
    cluster.finish().await;
}
