//! Reads a file line by line, and never holds more than a limit of one line.

use std::io::{self, BufRead, BufReader, Read};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BUFFER_BYTES: usize = 64 << 10;

pub struct BoundedLines<R> {
    reader: BufReader<R>,
    limit: usize,
    buffer: Vec<u8>,
    number: u64,
}

pub struct FileLine<'a> {
    /// It counts from 1, as an editor does.
    pub number: u64,
    /// The line with its ending, or `None` if it is over the limit.
    pub bytes: Option<&'a [u8]>,
}

impl<R: Read> BoundedLines<R> {
    pub fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(BUFFER_BYTES, reader), limit, buffer: Vec::new(), number: 0 }
    }

    pub fn read(&mut self) -> io::Result<Option<FileLine<'_>>> {
        self.buffer.clear();
        if (&mut self.reader).take(self.limit as u64 + 1).read_until(b'\n', &mut self.buffer)? == 0 {
            return Ok(None);
        }
        self.number += 1;
        let fits = self.buffer.len() <= self.limit || self.buffer.ends_with(b"\n");
        if !fits {
            self.reader.skip_until(b'\n')?;
        }
        Ok(Some(FileLine { number: self.number, bytes: fits.then_some(&self.buffer) }))
    }
}

/// Any line may start with a byte order mark, since files are joined with `cat`.
pub fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_over_the_limit_is_skipped_whole() {
        let mut lines = BoundedLines::new(&b"1234\n12345\n\n123456789\n1234"[..], 4);
        let expected: [Option<&[u8]>; 5] = [Some(b"1234\n"), None, Some(b"\n"), None, Some(b"1234")];
        for (number, bytes) in (1..).zip(expected) {
            let line = lines.read().unwrap().unwrap();
            assert_eq!((line.number, line.bytes), (number, bytes));
        }
        assert!(lines.read().unwrap().is_none());
    }
}
