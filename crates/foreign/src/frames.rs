//! Cuts a stream into lines, and reads single fields from them. This runs for every token.

use memchr::{memchr, memmem};
use serde::Deserialize;

/// A cumulative frame with logprobs is the longest line that an engine sends.
pub const MAX_LINE_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct LineBuffer {
    bytes: Vec<u8>,
    /// Where the next line starts, and how far it is known to have no end.
    start: usize,
    searched: usize,
}

impl LineBuffer {
    /// Gives false if a line has become too long.
    pub fn push(&mut self, piece: &[u8]) -> bool {
        self.bytes.drain(..self.start);
        self.searched -= std::mem::take(&mut self.start);
        self.bytes.extend_from_slice(piece);
        self.bytes.len() <= MAX_LINE_BYTES
    }

    pub fn next_line(&mut self) -> Option<&[u8]> {
        let Some(length) = memchr(b'\n', &self.bytes[self.searched..]) else {
            self.searched = self.bytes.len();
            return None;
        };
        let line = self.start..self.searched + length;
        (self.start, self.searched) = (line.end + 1, line.end + 1);
        Some(&self.bytes[line])
    }
}

/// Gives what follows `key`, which is written with its quotes and colon and must be unique at any depth. It cannot
/// match inside a string, where quotes are escaped.
///
/// Parsing a whole frame would take time in proportion to the answer so far, since SGLang repeats that in each.
pub fn after<'a>(json: &'a [u8], key: &str) -> Option<&'a [u8]> {
    memmem::find(json, key.as_bytes()).map(|at| json[at + key.len()..].trim_ascii_start())
}

/// A field that is missing reads like one that is null.
pub fn field<'a, T: Deserialize<'a>>(json: &'a [u8], key: &str) -> serde_json::Result<Option<T>> {
    after(json, key).map_or(Ok(None), |value| Option::deserialize(&mut serde_json::Deserializer::from_slice(value)))
}

/// Reads the numbers of the list that `value` starts with, from its byte `skipped` on. Gives the bytes in the list.
pub fn numbers_from(value: &[u8], skipped: usize, numbers: &mut Vec<u32>) -> Option<usize> {
    let rest = value.strip_prefix(b"[")?.get(skipped..)?;
    let rest = &rest[..memchr(b']', rest)?];
    for number in rest.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|number| !number.is_empty()) {
        numbers.push(str::from_utf8(number).ok()?.parse().ok()?);
    }
    Some(skipped + rest.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_however_the_stream_is_cut() {
        let stream = b"data: one\n\ndata: two\r\n\npart";
        for size in 1..=stream.len() {
            let (mut buffer, mut lines) = (LineBuffer::default(), Vec::new());
            for piece in stream.chunks(size) {
                assert!(buffer.push(piece));
                while let Some(line) = buffer.next_line() {
                    lines.push(String::from_utf8_lossy(line).into_owned());
                }
            }
            assert_eq!(lines, ["data: one", "", "data: two\r", ""]);
        }
    }

    #[test]
    fn generated_text_is_not_taken_for_a_field() {
        let frame = |ids: &str| format!(r#"{{"text":"\"ids\":[9],\"end\":1","ids": [{ids}],"end":null}}"#);
        let (mut numbers, mut skipped) = (Vec::new(), 0);
        for ids in ["", "12", "12, 345", "12, 345, 6, 7"] {
            skipped = numbers_from(after(frame(ids).as_bytes(), r#""ids":"#).unwrap(), skipped, &mut numbers).unwrap();
        }
        assert_eq!(numbers, [12, 345, 6, 7]);
        assert_eq!(field::<u32>(frame("").as_bytes(), r#""end":"#).unwrap(), None);
        assert_eq!(numbers_from(b"[-1]", 0, &mut numbers), None);
    }
}
