//! The input's lines in the order in which they run: the bad ones, and then the rest by shared prefix.
//!
//! The input is read once, into a nameless copy. It may thus be a pipe, and an edit cannot reach a run that has begun.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::line_set::LineSet;
use crate::lines::{BoundedLines, content};
use crate::prefix::prefix_key;
use crate::request::{BadLine, LineRequest, MAX_LINE_BYTES, custom_id_of};
use crate::sort::{DiskSorter, SortedRecords};

const RUN_BYTES: usize = 2 << 20;

/// What an output must know of its input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InputSummary {
    /// A hash of each line's number and content. It does not change with the encoding or the line endings.
    pub fingerprint: u64,
    /// How many lines are not blank.
    pub lines: u64,
    pub last_line: u64,
}

/// The order of the fields is that of the sort.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct PlanEntry {
    /// It is empty for a bad line, so that those come first.
    prefix_key: Vec<u8>,
    line: u64,
    /// The offset and length in the copy, which lacks the lines that are too long.
    place: Option<(u64, usize)>,
    /// The earlier line that has the same `custom_id`.
    duplicate_of: Option<u64>,
}

/// The hash of a `custom_id`, and the number of its line.
type IdUse = (Option<u128>, u64);

pub struct WorkPlan {
    pub input: InputSummary,
    copy: File,
    entries: SortedRecords<PlanEntry>,
}

impl WorkPlan {
    /// The copy and the sorted runs go to `folder`.
    pub fn read(source: impl Read, folder: &Path, stop: &CancellationToken) -> Result<Self> {
        let no_room = || format!("cannot keep a temporary copy in {}", folder.display());
        let mut copy = BufWriter::new(tempfile::tempfile_in(folder).with_context(no_room)?);
        let mut by_id = DiskSorter::new(folder, RUN_BYTES).with_context(no_room)?;
        let (mut input, mut hasher, mut offset) = (InputSummary::default(), Xxh3::new(), 0);
        // Bytes that are not UTF-8 pass through, so that their line is refused and not silently changed.
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let mut lines = BoundedLines::new(decoded, MAX_LINE_BYTES);
        while let Some(line) = lines.read()? {
            ensure!(!stop.is_cancelled(), "stopped while reading it");
            let text = line.bytes.map(content);
            if text.is_some_and(<[u8]>::is_empty) {
                continue;
            }
            (input.lines, input.last_line) = (input.lines + 1, line.number);
            let kept = text.unwrap_or_default();
            [&line.number.to_le_bytes(), kept, b"\n"].into_iter().for_each(|part| hasher.update(part));
            copy.write_all(kept).with_context(no_room)?;
            let place = text.map(|text| (offset, text.len()));
            offset += kept.len() as u64;

            let parsed = text.ok_or_else(BadLine::too_long).and_then(LineRequest::parse);
            let id_use: IdUse = (custom_id_of(&parsed).map(|id| xxh3_128(id.as_bytes())), line.number);
            let prefix_key = parsed.as_ref().map(prefix_key).unwrap_or_default();
            let heap_bytes = prefix_key.capacity();
            let entry = PlanEntry { prefix_key, line: line.number, place, duplicate_of: None };
            by_id.push((id_use, entry), heap_bytes).with_context(no_room)?;
        }
        ensure!(input.lines > 0, "it holds no request");
        input.fingerprint = hasher.digest();
        let entries = order(by_id, folder, stop).with_context(no_room)?.context("stopped while sorting it")?;
        Ok(Self { input, copy: copy.into_inner().with_context(no_room)?, entries })
    }

    /// Takes the next bad line that is not `done`. Take all of them before any request.
    pub fn next_bad_line(&mut self, done: &LineSet) -> Result<Option<(u64, BadLine)>> {
        while let Some(entry) = self.entries.pop_if(|entry| entry.prefix_key.is_empty())? {
            if done.contains(entry.line) {
                continue;
            }
            let text = self.text(&entry)?;
            let parsed = text.as_deref().ok_or_else(BadLine::too_long).and_then(LineRequest::parse);
            let bad = match entry.duplicate_of.zip(custom_id_of(&parsed)) {
                Some((first, custom_id)) => BadLine::duplicate(custom_id, first),
                None => parsed.err().ok_or_else(damaged_copy)?,
            };
            return Ok(Some((entry.line, bad)));
        }
        Ok(None)
    }

    /// Gives the next request that is not `done` to `take`, with the number of its line.
    pub fn next_request<T>(&mut self, done: &LineSet, take: impl FnOnce(u64, LineRequest) -> T) -> Result<Option<T>> {
        while let Some(entry) = self.entries.pop()? {
            if !done.contains(entry.line) {
                let text = self.text(&entry)?.unwrap_or_default();
                return Ok(Some(take(entry.line, LineRequest::parse(&text).map_err(|_| damaged_copy())?)));
            }
        }
        Ok(None)
    }

    fn text(&self, entry: &PlanEntry) -> Result<Option<Vec<u8>>> {
        let Some((offset, length)) = entry.place else { return Ok(None) };
        let mut text = vec![0; length];
        self.copy.read_exact_at(&mut text, offset).context("cannot read the temporary copy of the input")?;
        Ok(Some(text))
    }
}

/// Marks the duplicates, which lie together in `by_id`, and sorts again by prefix. Gives `None` after `stop`.
fn order(
    by_id: DiskSorter<(IdUse, PlanEntry)>,
    folder: &Path,
    stop: &CancellationToken,
) -> Result<Option<SortedRecords<PlanEntry>>> {
    let (mut by_id, mut by_prefix) = (by_id.sorted()?, DiskSorter::new(folder, RUN_BYTES)?);
    let mut first: IdUse = (None, 0);
    while let Some((id_use, mut entry)) = by_id.pop()? {
        if stop.is_cancelled() {
            return Ok(None);
        }
        if id_use.0.is_some() && id_use.0 == first.0 {
            (entry.prefix_key, entry.duplicate_of) = (Vec::new(), Some(first.1));
        } else {
            first = id_use;
        }
        let heap_bytes = entry.prefix_key.capacity();
        by_prefix.push(entry, heap_bytes)?;
    }
    Ok(Some(by_prefix.sorted()?))
}

fn damaged_copy() -> anyhow::Error {
    anyhow!("the temporary copy of the input is damaged")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn plan(input: &[u8]) -> WorkPlan {
        WorkPlan::read(input, &std::env::temp_dir(), &CancellationToken::new()).unwrap()
    }

    fn line(id: usize, prompt: &str) -> String {
        format!("{}\n", json!({"custom_id": id.to_string(), "url": "/v1/completions", "body": {"prompt": prompt}}))
    }

    fn order_of(input: &str) -> Vec<u64> {
        let mut plan = plan(input.as_bytes());
        std::iter::from_fn(|| plan.next_request(&LineSet::default(), |line, _| line).unwrap()).collect()
    }

    #[test]
    fn prompts_are_grouped_at_every_depth_of_their_prefixes() {
        let prompt =
            |id: usize| [(id % 2, 3000), (id % 3, 200), (id, 100)].map(|(n, times)| n.to_string().repeat(times));
        let order = order_of(&(1..=60).map(|id| line(id, &prompt(id).concat())).collect::<String>());
        let groups = |modulus: u64| order.chunk_by(|a, b| a % modulus == b % modulus).count();
        assert_eq!((order.len(), groups(2), groups(6)), (60, 2, 6));
    }

    #[test]
    fn prompts_too_short_to_share_a_page_keep_their_order() {
        assert_eq!(order_of(&[line(1, "c"), line(2, "a"), line(3, "b")].concat()), [1, 2, 3]);
    }

    #[test]
    fn the_fingerprint_follows_the_requests_and_not_how_they_were_saved() {
        let clean = line(1, "é") + &line(2, "b");
        let expected = plan(clean.as_bytes()).input;
        let windows = format!("\u{feff}{}\r\n \r\n", clean.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [windows.as_bytes(), &utf16, clean.trim_end().as_bytes()] {
            assert_eq!(plan(saved).input, expected);
        }
        for changed in [clean.replace('é', "e"), format!("\n{clean}"), line(2, "b") + &line(1, "é")] {
            assert_ne!(plan(changed.as_bytes()).input.fingerprint, expected.fingerprint);
        }
        // Outputs hold the fingerprint, so a later release must compute the same one.
        assert_eq!(expected.fingerprint, 16_840_161_657_601_906_526);
    }
}
