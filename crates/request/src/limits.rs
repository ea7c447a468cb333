//! What one request may ask for. `docs/reference/limits.md` lists these.

pub const JSON_DEPTH: usize = 64;
/// The most values in one JSON body.
pub const JSON_VALUES: usize = 2_000_000;
/// The most tokens of a prompt that is only converted to or from text. A longer context raises the limit to its own
/// length.
pub const TOKENIZED: usize = 1 << 17;
pub const TOKENIZED_IN_BATCH: usize = 2_000_000;
pub const PROMPTS: usize = 2048;
pub const CHOICES: usize = 128;
/// The most prompts times choices in one request.
pub const SEQUENCES: usize = 4096;
/// The most bytes that a request's scaled frames may take. Its samples may take as many again.
pub const DECODED_MEDIA_BYTES: usize = 128 << 20;
pub const AUDIO_SECONDS: usize = 1800;
pub const MESSAGES: usize = 8192;
pub const TOOLS: usize = 512;
/// The longest name of a namespace, which is repeated for each of its tools.
pub const NAMESPACE_BYTES: usize = 256;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const STOP_REGEXES: usize = 32;
/// The most bytes that a prompt's stop regexes have together.
pub const STOP_REGEX_BYTES: usize = 1024;
pub const BAD_WORDS: usize = 1024;
pub const BAD_WORD_BYTES: usize = 128;
pub const STOP_IDS: usize = 1024;
pub const SCORED_IDS: usize = 1024;
pub const BIASED_IDS: usize = 4096;
/// The most logprobs and hidden-state values in one reply.
pub const REPORTED_NUMBERS: usize = 1 << 24;
/// The most prompt tokens that are scored under penalties. Each carries a list of those before it through its step.
pub const PENALIZED_SCORES: usize = 8192;
/// The most numbers of routed experts in one reply.
pub const ROUTED_EXPERTS: usize = 1 << 28;
pub const REQUEST_ID_BYTES: usize = 256;
pub const SALT_BYTES: usize = 1024;
pub const PINNED_WORKERS: usize = 2;
/// The most bytes of grammars, biases and bad words in a batch, counted once for each prompt that gets a copy.
pub const COPIED_BYTES: usize = 64 << 20;
/// Every request pays this much for its task and its bookkeeping.
pub const REQUEST_BYTES: usize = 16 << 10;
/// The replies to GET that wait for their clients may take this much together.
pub const VIEW_BYTES: usize = 64 << 20;
/// A reply or an event that is larger than this is written on a thread of its own, in pieces of this size.
pub const PIECE_BYTES: usize = 128 << 10;
/// A writing thread pays this much, for its stack and for the pieces between it and the socket.
pub const WRITER_BYTES: usize = 5 * PIECE_BYTES;
