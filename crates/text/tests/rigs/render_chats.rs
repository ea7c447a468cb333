//! Renders chats for `tests/compare_templates.py`: `render_chats MODEL_FOLDER < chats.jsonl`.
//! Each line has `messages` and may have `template`, `tools`, `kwargs` and `continue_final_message`.

use std::error::Error;
use std::path::PathBuf;

use baton_text::{Chat, ChatTemplate, TextFiles};
use serde_json::{Value, json};

fn render(files: &TextFiles, case: &Value) -> Result<Value, Box<dyn Error>> {
    let template = match case["template"].as_str() {
        Some(source) => ChatTemplate::from_source(source, files)?,
        None => ChatTemplate::from_files(files)?.ok_or("the model has no chat template")?,
    };
    let list = |key| case[key].as_array().map_or(&[][..], Vec::as_slice);
    let rendered = template.render(&Chat {
        messages: list("messages"),
        tools: list("tools"),
        add_generation_prompt: true,
        continue_final_message: case["continue_final_message"] == true,
        kwargs: case["kwargs"].as_object(),
    })?;
    Ok(json!({"ids": files.tokenizer()?.encode(&rendered.text, false, usize::MAX)?, "text": rendered.text}))
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: render_chats MODEL_FOLDER")?);
    let files = TextFiles::read(&folder)?;
    for line in std::io::stdin().lines() {
        let reply = render(&files, &serde_json::from_str(&line?)?);
        println!("{}", reply.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}
