//! The `signature` of a thinking block. It proves nothing. Where a request asks to omit the reasoning, it carries that
//! to the next turn, since routers keep no conversations and the prompt must repeat what the model wrote.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Clients store signatures, so this names the format's version. It is 12 characters, which keeps the whole base64.
const PREFIX: &str = "BatonThinkV1";

/// `omitted` is the reasoning that the block does not show, which may be none.
pub fn sign(omitted: &str) -> String {
    let mut signature = PREFIX.to_owned();
    BASE64_STANDARD.encode_string(omitted, &mut signature);
    signature
}

/// Gives nothing for another server's signature, so that a conversation can move here.
pub fn omitted_reasoning(signature: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(signature.strip_prefix(PREFIX)?).ok()?).ok()
}
