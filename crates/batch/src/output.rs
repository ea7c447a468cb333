//! The output file, which is also the record of what is done.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::line_set::LineSet;
use crate::lines::{BoundedLines, content};
use crate::plan::InputSummary;
use crate::reply::{LineResponse, LineResult, MAX_REPLY_BYTES};
use crate::request::MAX_LINE_BYTES;

/// An id goes on with the input's fingerprint and the line's number.
const ID_PREFIX: &str = "batch_req_v1_";
/// A result holds a reply and a `custom_id`, and little else.
const MAX_RESULT_BYTES: usize = MAX_REPLY_BYTES + 2 * MAX_LINE_BYTES;
const LOGGED_FAILURES: u64 = 10;

/// `id` is first, so that even a torn line shows whose it is.
#[derive(Serialize)]
struct WrittenResult<'a> {
    id: String,
    custom_id: Option<&'a str>,
    response: Option<&'a LineResponse>,
    error: Option<WrittenError>,
}

#[derive(Serialize)]
struct WrittenError {
    code: &'static str,
    message: String,
    line: u64,
}

#[derive(Deserialize)]
struct EarlierResult {
    id: String,
    error: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResultCounts {
    pub done: u64,
    /// How many of those have an error.
    pub failed: u64,
}

/// An output that no other run can open.
pub struct OutputFile {
    file: File,
    path: PathBuf,
}

impl OutputFile {
    pub fn lock(path: &Path) -> Result<Self> {
        let name = path.display();
        // By custom, `-` means standard output.
        let is_file = path != Path::new("-") && fs::metadata(path).ok().is_none_or(|found| found.is_file());
        ensure!(is_file, "{name} is not a regular file, and a run resumes by reading its output");
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        match file.try_lock() {
            Ok(()) => Ok(Self { file, path: path.to_owned() }),
            Err(TryLockError::WouldBlock) => bail!("another `baton batch` is writing {name}"),
            Err(TryLockError::Error(error)) => bail!("cannot lock {name}: {error}"),
        }
    }

    /// Reads what earlier runs wrote, and removes a last line that was cut short. A file that holds anything else is
    /// refused and left as it is.
    pub fn resume(self, input: InputSummary) -> Result<ResultLog> {
        let name = self.path.display().to_string();
        let id_prefix = format!("{ID_PREFIX}{:016x}_", input.fingerprint);
        let (mut earlier, mut counts, mut whole_bytes) = (LineSet::default(), ResultCounts::default(), 0);
        let mut lines = BoundedLines::new(&self.file, MAX_RESULT_BYTES);
        let mut lacks_newline = false;
        while let Some(line) = lines.read().with_context(|| format!("cannot read {name}"))? {
            let foreign = || format!("line {} of {name} is not a result of `baton batch`", line.number);
            let foreign = || format!("{}; name another output, or remove that line if it is damaged", foreign());
            let bytes = line.bytes.with_context(foreign)?;
            let result = serde_json::from_slice::<EarlierResult>(content(bytes)).ok();
            if result.is_none() && !bytes.ends_with(b"\n") && is_torn(content(bytes), &id_prefix) {
                self.file.set_len(whole_bytes).with_context(|| format!("cannot write {name}"))?;
                break;
            }
            whole_bytes += bytes.len() as u64;
            lacks_newline = !bytes.ends_with(b"\n");
            if content(bytes).is_empty() {
                continue;
            }
            let result = result.filter(|result| result.id.starts_with(ID_PREFIX)).with_context(foreign)?;
            let Some(number) = result.id.strip_prefix(&id_prefix) else {
                bail!("{name} holds the results of another input, or the input has changed; remove it to start over");
            };
            let number = number.parse().ok().filter(|&number| number <= input.last_line).with_context(foreign)?;
            ensure!(!earlier.contains(number), "line {} of {name} repeats an earlier result; remove it", line.number);
            earlier.insert(number);
            counts.done += 1;
            counts.failed += u64::from(result.error.is_some());
        }
        ensure!(counts.done <= input.lines, "{name} has more results than the input has lines");
        let mut log = ResultLog { output: self, id_prefix, earlier, counts, new_failures: 0 };
        if lacks_newline {
            log.append(b"\n")?;
        }
        Ok(log)
    }
}

/// Whether `tail` is the start of a result. A power cut can leave zeros in place of the last bytes.
fn is_torn(tail: &[u8], id_prefix: &str) -> bool {
    let start = format!(r#"{{"id":"{id_prefix}"#);
    let written = &tail[..tail.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    written.iter().zip(start.as_bytes()).all(|(found, expected)| found == expected)
}

pub struct ResultLog {
    output: OutputFile,
    id_prefix: String,
    /// The lines that had a result when this run began.
    pub earlier: LineSet,
    pub counts: ResultCounts,
    new_failures: u64,
}

impl ResultLog {
    /// Appends the result in one write and keeps no buffer, so a kill can tear only the last line.
    pub fn record(&mut self, line: u64, custom_id: Option<&str>, result: &LineResult) -> Result<()> {
        let error = result.error.as_ref().map(|error| {
            let message = format!("line {line}: {}", error.message);
            WrittenError { code: error.code, message, line }
        });
        let id = format!("{}{line}", self.id_prefix);
        let written = WrittenResult { id, custom_id, response: result.response.as_ref(), error };
        let mut bytes = serde_json::to_vec(&written)?;
        // JSON has line breaks only between its tokens, where a server may have put some.
        bytes.retain(|&byte| byte != b'\n' && byte != b'\r');
        bytes.push(b'\n');
        self.append(&bytes)?;
        self.counts.done += 1;
        if let Some(error) = written.error {
            self.counts.failed += 1;
            self.log_failure(&error.message);
        }
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.output.file.sync_data().with_context(|| self.cannot_write())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.file.write_all(bytes).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.output.path.display())
    }

    fn log_failure(&mut self, message: &str) {
        self.new_failures += 1;
        if self.new_failures <= LOGGED_FAILURES {
            tracing::warn!("{message}");
        } else if self.new_failures == LOGGED_FAILURES + 1 {
            tracing::warn!("more lines have failed, and only the output will list them");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::LineError;

    const SAMPLE: &[u8] = include_bytes!("../tests/data/output-v1.jsonl");
    const INPUT: InputSummary = InputSummary { fingerprint: 0x0123_4567_89ab_cdef, lines: 4, last_line: 5 };

    /// Resumes from `bytes`, adds a result, and gives the counts that a further run finds.
    fn counts_after(bytes: &[u8]) -> Result<ResultCounts> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, bytes)?;
        let resume = || OutputFile::lock(file.path())?.resume(INPUT);
        let log = resume().inspect_err(|_| assert_eq!(fs::read(&file).unwrap(), bytes));
        log?.record(5, None, &LineError::new("code", "two\nlines").into())?;
        Ok(resume()?.counts)
    }

    #[test]
    fn an_output_that_is_cut_at_any_byte_keeps_exactly_its_whole_results() {
        for cut in 0..=SAMPLE.len() {
            let whole = SAMPLE.iter().take(cut + 1).filter(|&&byte| byte == b'\n').count() as u64;
            let expected = ResultCounts { done: whole + 1, failed: whole.min(2) + 1 };
            assert_eq!(counts_after(&SAMPLE[..cut]).unwrap(), expected, "cut at {cut}");
        }
        assert_eq!(counts_after(&[SAMPLE, b"{\"i\0\0\0"].concat()).unwrap().done, 4);
    }

    #[test]
    fn any_other_file_is_refused_and_left_alone() {
        let sample = str::from_utf8(SAMPLE).unwrap();
        for (text, cause) in [
            ("my notes".to_owned(), "line 1 of"),
            (r#"{"id":"batch_req_123","error":null}"#.to_owned(), "line 1 of"),
            (sample.replacen("null", "nul", 1), "line 1 of"),
            (sample.replace("cdef_4", "cdef_6"), "is not a result"),
            (sample.replace("cdef_", "0000_") + "{", "the input has changed"),
            (sample.repeat(2), "line 4 of"),
        ] {
            let error = counts_after(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
