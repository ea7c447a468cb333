//! Long streams that between them carry every kind of generation state, for tests to interrupt.

use baton_tests::{Answer, Ask, Events, Model, Router, Stream, prompt, single_worker};
use baton_wire::v1::constraint::Kind;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

const LENGTH: u32 = 700;

fn long_string_schema() -> Value {
    let text = json!({"type": "string", "pattern": format!("^[a-z ]{{{}}}$", LENGTH - 100)});
    json!({"type": "object", "properties": {"text": text}, "required": ["text"], "additionalProperties": false})
}

fn asks() -> Vec<Ask> {
    let ask = |seed, length| Ask::new(prompt(seed, length)).tokens(LENGTH);
    vec![
        ask(1, 100),
        ask(2, 64).seeded(2).penalized(),
        ask(3, 81).seeded(3).choices(3),
        ask(4, 33).seeded(4).scoring_prompt(),
        ask(5, 50).seeded(5).matching("([a-m]{5}[0-9]{5}){60}"),
        ask(6, 17).seeded(6).constrained(Kind::JsonSchema(long_string_schema().to_string())),
    ]
}

async fn open_tool_call(router: &Router) -> Events {
    let body = json!({
        "messages": [{"role": "user", "content": "Take a note."}],
        "tools": [{"type": "function", "function": {"name": "note", "parameters": long_string_schema()}}],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "seed": 7,
        "max_tokens": 2 * LENGTH,
    });
    router.events("/v1/chat/completions", &body).await
}

/// The call's name and arguments.
async fn read_tool_call(events: Events) -> [String; 2] {
    let events = events.rest().await;
    let last = events.last().unwrap();
    assert_eq!(last["choices"][0]["finish_reason"], "tool_calls", "{last}");
    ["name", "arguments"].map(|key| {
        let pieces = events.iter().map(|event| &event["choices"][0]["delta"]["tool_calls"][0]["function"][key]);
        pieces.filter_map(Value::as_str).collect()
    })
}

/// The tiny model's undisturbed answers, worked out once for all tests.
pub struct Workload {
    answers: Vec<Answer>,
    tool_call: [String; 2],
}

impl Workload {
    pub async fn get() -> &'static Self {
        static WORKLOAD: OnceCell<Workload> = OnceCell::const_new();
        let work_out = async || {
            let model = Model::tiny();
            let single = single_worker(&model).await;
            let tool_call = read_tool_call(open_tool_call(&single).await).await;
            let arguments: Value = serde_json::from_str(&tool_call[1]).unwrap();
            assert_eq!(arguments["text"].as_str().unwrap().len(), LENGTH as usize - 100);
            Self { answers: single.generate_each_alone(&asks()).await, tool_call }
        };
        WORKLOAD.get_or_init(work_out).await
    }

    /// Returns once every stream has sent some tokens.
    pub async fn begin(&'static self, router: &Router) -> Running {
        let asks = asks();
        let streams = join_all(asks.iter().map(async |ask| {
            let mut stream = router.open(ask).await;
            stream.read(5).await;
            stream
        }));
        let (streams, tool_call) = tokio::join!(streams, open_tool_call(router));
        Running { expected: self, streams, tool_call }
    }

    /// Runs it whole, and checks it.
    pub async fn pass(&'static self, router: &Router) {
        self.begin(router).await.finish().await;
    }
}

pub struct Running {
    expected: &'static Workload,
    streams: Vec<Stream>,
    tool_call: Events,
}

impl Running {
    /// Reads to the end, and checks that no token was lost, doubled or changed.
    pub async fn finish(self) {
        let answers = join_all(self.streams.into_iter().map(Stream::finish));
        let (answers, tool_call) = tokio::join!(answers, read_tool_call(self.tool_call));
        Answer::assert_all_same(&answers, &self.expected.answers);
        assert_eq!(tool_call, self.expected.tool_call);
    }
}
