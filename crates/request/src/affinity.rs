//! A number that the requests of one conversation share, so that every router gives them the same version of a model.

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::request::{Prompt, Request};

/// This runs where the request was read, so it looks only at this many bytes or ids at each end of a text.
const END_LENGTH: usize = 1024;
const MAX_PARTS: usize = 4;
/// A conversation's first question is looked for among this many messages.
const MAX_OPENING_MESSAGES: usize = 16;

/// Gives the affinity of a session that the client has named.
pub fn session_affinity(name: &str) -> u64 {
    with_text(0, name)
}

/// Without a session, a chat goes by its first question, which later turns repeat. Its system prompt would not do,
/// since a whole application shares that. Any other request goes by its first prompt.
pub fn request_affinity(request: &Request, session: Option<u64>) -> u64 {
    session.unwrap_or_else(|| match request.items.first().map(|item| &item.prompt) {
        None => 0,
        Some(Prompt::Text(text)) => with_text(0, text),
        Some(Prompt::Pair(query, _)) => with_text(0, query),
        Some(Prompt::Tokens(ids)) => {
            xxh3_64(&Vec::from_iter(ends(ids).into_iter().flatten().flat_map(|id| id.to_le_bytes())))
        }
        Some(Prompt::Chat(chat)) => {
            let question = chat.messages.iter().take(MAX_OPENING_MESSAGES).find(|message| message["role"] == "user");
            question.or(chat.messages.first()).map_or(0, |message| of_content(&message["content"]))
        }
    })
}

/// A text counts the same whether it is the whole content or its only part.
fn of_content(content: &Value) -> u64 {
    let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice).iter().take(MAX_PARTS);
    let texts = parts
        .flat_map(|part| {
            [
                part,
                &part["text"],
                &part["image_url"]["url"],
                &part["video_url"]["url"],
                &part["audio_url"]["url"],
                &part["input_audio"]["data"],
            ]
        })
        .filter_map(Value::as_str);
    texts.fold(0, with_text)
}

fn with_text(seed: u64, text: &str) -> u64 {
    ends(text.as_bytes()).into_iter().fold(seed, |seed, bytes| xxh3_64_with_seed(bytes, seed))
}

fn ends<T>(items: &[T]) -> [&[T]; 2] {
    let (start, rest) = items.split_at(items.len().min(END_LENGTH));
    [start, &rest[rest.len().saturating_sub(END_LENGTH)..]]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::conversation::Conversation;
    use crate::request::RequestItem;

    fn of(prompt: Prompt, session: Option<&str>) -> u64 {
        let items = vec![RequestItem { prompt, ..RequestItem::default() }];
        request_affinity(&Request { items, ..Request::default() }, session.map(session_affinity))
    }

    fn chat(turns: &[(&str, Value)]) -> u64 {
        let messages = turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
        of(Prompt::Chat(Box::new(Conversation { messages, ..Conversation::default() })), None)
    }

    #[test]
    fn a_conversation_keeps_its_affinity_and_a_shared_start_does_not_merge_requests() {
        let first = chat(&[("system", json!("It is Monday.")), ("user", json!("Hello"))]);
        let question = ("user", json!([{"type": "text", "text": "Hello"}]));
        assert_eq!(first, chat(&[("system", json!("It is Tuesday.")), question, ("user", json!("More"))]));
        assert_ne!(first, chat(&[("system", json!("It is Monday.")), ("user", json!("Goodbye"))]));

        let ids = |last| Prompt::Tokens([vec![7; 9000], vec![last]].concat());
        assert_ne!(of(ids(1), None), of(ids(2), None));
        assert_eq!(of(ids(1), Some("s")), of(ids(2), Some("s")));
    }
}
