//! `baton chat`: a conversation in the terminal, one line a turn.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::ctrl_c;

use super::{RouterClient, printable};

#[derive(Args)]
pub struct ChatArgs {
    #[command(flatten)]
    router: RouterClient,
    /// The model to talk to, if the router serves several
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// A system message to start the conversation with
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long)]
    temperature: Option<f64>,
    /// The longest answer, in tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// Makes the answers repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub async fn run(args: ChatArgs) -> Result<()> {
    args.router.send(args.router.request(Method::GET, "/v1/models")?).await?;
    let interactive = stdin().is_terminal();
    if interactive {
        eprintln!("Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.");
    }

    let opening: Vec<Value> = args.system.iter().map(|text| message("system", text)).collect();
    let mut messages = opening.clone();
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let line = tokio::select! {
            line = lines.next_line() => line.context("cannot read the next line")?,
            _ = ctrl_c() => None,
        };
        match line.as_deref().map(str::trim) {
            None => return Ok(()),
            Some("") => {}
            Some("/clear") => messages.clone_from(&opening),
            Some(text) => {
                messages.push(message("user", text));
                match take_turn(&args, &messages).await {
                    Ok(answer) => {
                        if interactive && let Some(summary) = answer.summary() {
                            eprintln!("{summary}");
                        }
                        messages.push(message("assistant", &answer.text));
                    }
                    Err(error) if interactive => {
                        messages.pop();
                        eprintln!("error: {error:#}");
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

async fn take_turn(args: &ChatArgs, messages: &[Value]) -> Result<ChatAnswer> {
    let mut answer = ChatAnswer { asked: Instant::now(), first_token: None, text: String::new(), tokens: None };
    let outcome = tokio::select! {
        outcome = stream(args, messages, &mut answer) => outcome,
        _ = ctrl_c() => Ok(()),
    };
    if outcome.is_ok() || answer.first_token.is_some() {
        writeln!(stdout())?;
    }
    outcome.map(|()| answer)
}

async fn stream(args: &ChatArgs, messages: &[Value], answer: &mut ChatAnswer) -> Result<()> {
    let body = json!({
        "model": args.model,
        "messages": messages,
        "temperature": args.temperature,
        "max_tokens": args.max_tokens,
        "seed": args.seed,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let mut response = args.router.send(args.router.request(Method::POST, "/v1/chat/completions")?.json(&body)).await?;
    let mut unread = Vec::new();
    while let Some(bytes) = response.chunk().await.context("the router broke off")? {
        unread.extend_from_slice(&bytes);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = unread.drain(..=end).collect();
            match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                Some(b"[DONE]") => return Ok(()),
                Some(event) => answer.show(&serde_json::from_slice(event)?)?,
                None => {}
            }
        }
    }
    bail!("the router broke off")
}

struct ChatAnswer {
    asked: Instant,
    first_token: Option<Duration>,
    text: String,
    tokens: Option<u64>,
}

impl ChatAnswer {
    fn show(&mut self, event: &Value) -> Result<()> {
        if let Some(message) = event["error"]["message"].as_str() {
            bail!("{}", printable(message));
        }
        self.tokens = event["usage"]["completion_tokens"].as_u64().or(self.tokens);
        let piece = |key: &str| event["choices"][0]["delta"][key].as_str().unwrap_or_default();
        let (reasoning, content) = (piece("reasoning_content"), piece("content"));
        if reasoning.is_empty() && content.is_empty() {
            return Ok(());
        }
        self.first_token.get_or_insert_with(|| self.asked.elapsed());
        self.text.push_str(content);
        // Reasoning is no part of the answer, so it stays out of a pipe.
        eprint!("{}", printable(reasoning));
        write!(stdout(), "{}", printable(content))?;
        Ok(stdout().flush()?)
    }

    fn summary(&self) -> Option<String> {
        let (tokens, first) = (self.tokens?, self.first_token?);
        let rate = tokens.saturating_sub(1) as f64 / (self.asked.elapsed() - first).as_secs_f64();
        Some(format!("[{tokens} tokens, the first after {} ms, then {rate:.0} a second]", first.as_millis()))
    }
}
