//! What the router needs to know about the size of `baton.v1` messages.

use prost::encoding::{DecodeContext, decode_key, skip_field};

/// A decoded entry of a repeated field takes this much, in a list that has grown by doubling.
const FIELD_BYTES: usize = 48;
/// An entry takes at least two bytes on the wire.
const MOST_GROWTH: usize = FIELD_BYTES / 2;

/// Estimates the most memory that the request `message` of `method` can take once it is decoded.
pub fn decoded_message_bytes(method: &str, mut message: &[u8]) -> usize {
    let mut bytes = 0;
    while !message.is_empty() {
        let before = message.len();
        let skipped = decode_key(&mut message)
            .and_then(|(tag, kind)| skip_field(kind, tag, &mut message, DecodeContext::default()).map(|()| tag));
        // Decoding will fail at this point too, so the rest takes no memory.
        let Ok(tag) = skipped else { break };
        let growth = match (method, tag) {
            // Media and text are as large in memory as on the wire.
            ("Generate" | "GenerateUnary", 8 | 155 | 156) | ("Tokenize", 1 | 4) => 1,
            // A token id may be a single byte on the wire.
            ("Generate" | "GenerateUnary" | "Embed" | "EmbedStream" | "Detokenize" | "NamePages", 1) => {
                2 * size_of::<u32>()
            }
            _ => MOST_GROWTH,
        };
        bytes += FIELD_BYTES + growth * (before - message.len());
    }
    bytes
}

/// Marks a response with a message that is slow to encode, so that the router keeps it from stalling other streams.
#[derive(Clone, Copy)]
pub struct LargeReply;
