//! Runs FFmpeg's programs on an untrusted file, from within a child.
//!
//! The file lies in memory and is the program's standard input, where it can seek. Only containers that refer to
//! nothing outside themselves are allowed, so a playlist cannot make the program open a path or a URL.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use baton_media::MAX_IMAGE_PIXELS;
use baton_text::{Error, Result};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

const CONTAINERS: &str = "mov,matroska,avi,mpegts,ogg,gif,wav,mp3,flac,aac";
const CONTAINER_NAMES: &str = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, Ogg, GIF, WAV, MP3, FLAC or AAC";
/// FFmpeg says one of these of a file that is cut short, though it may go on as if nothing were missing.
const CUT_SHORT: [&str; 3] = ["partial file", "ended prematurely", "moov atom not found"];
const MAX_LOG_BYTES: u64 = 1 << 20;

/// Tells the router the id of a program that works for the child, so that it counts against the task's limits.
pub type Announce<'a> = &'a dyn Fn(u32);

/// Returns the version of the FFmpeg that the sandbox would run.
pub fn ffmpeg_version() -> io::Result<String> {
    Command::new("ffprobe").arg("-version").output()?;
    let banner = Command::new("ffmpeg").arg("-version").output()?.stdout;
    let version = String::from_utf8_lossy(&banner).split_whitespace().nth(2).map(String::from);
    version.ok_or_else(|| io::Error::other("it does not tell its version"))
}

/// The request is at fault. Its field is filled in by the router.
pub fn refusal(reason: impl ToString) -> Error {
    Error::Message { field: String::new(), reason: reason.to_string() }
}

pub fn cut_short() -> Error {
    refusal("the file is cut short")
}

fn broken(error: io::Error) -> Error {
    let reason = match error.kind() {
        io::ErrorKind::NotFound => {
            "the router needs `ffmpeg` and `ffprobe` on its PATH to decode this; install them".into()
        }
        _ => error.to_string(),
    };
    Error::Files { file: "FFmpeg".into(), reason }
}

fn memory_file() -> Result<File> {
    memfd_create("media", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map(File::from)
        .map_err(|error| broken(error.into()))
}

/// FFmpeg complains of each damaged packet, and a file in memory counts against no limit of the task. So this one
/// cannot grow.
fn log_file() -> Result<File> {
    let log = memory_file()?;
    log.set_len(MAX_LOG_BYTES).and_then(|()| Ok(fcntl_add_seals(&log, SealFlags::GROW)?)).map_err(broken)?;
    Ok(log)
}

pub struct FfmpegInput<'a> {
    file: File,
    announce: Announce<'a>,
}

impl<'a> FfmpegInput<'a> {
    pub fn new(contents: &[u8], announce: Announce<'a>) -> Result<Self> {
        let mut file = memory_file()?;
        file.write_all(contents).map_err(broken)?;
        Ok(Self { file, announce })
    }

    /// Starts `program`, which is a name and the arguments before the input. `output` has those after it. Both are
    /// split at spaces.
    pub fn start(&self, program: &str, output: &str) -> Result<FfmpegRun> {
        let input = format!(
            "-v error -threads 1 -max_pixels {MAX_IMAGE_PIXELS} -protocol_whitelist file -format_whitelist {CONTAINERS} \
             -i file:/proc/self/fd/0"
        );
        let mut words = [program, &input, output].into_iter().flat_map(str::split_whitespace);
        let (mut command, log) = (Command::new(words.next().unwrap_or_default()), log_file()?);
        command.args(words).stdin(self.file.try_clone().map_err(broken)?).stdout(Stdio::piped());
        let mut child = command.stderr(log.try_clone().map_err(broken)?).spawn().map_err(broken)?;
        (self.announce)(child.id());
        let output = BufReader::new(child.stdout.take().expect("the output is piped"));
        Ok(FfmpegRun { child, output, log })
    }
}

/// Dropping it ends the program.
pub struct FfmpegRun {
    child: Child,
    pub output: BufReader<ChildStdout>,
    log: File,
}

impl FfmpegRun {
    /// Returns the rest of the output, or `None` if that is longer than `limit`.
    pub fn finish(mut self, limit: usize) -> Result<Option<Vec<u8>>> {
        let (mut rest, mut log) = (Vec::new(), Vec::new());
        if (&mut self.output).take(limit as u64 + 1).read_to_end(&mut rest).map_err(broken)? > limit {
            return Ok(None);
        }
        let status = self.child.wait().map_err(broken)?;
        let written = self.log.stream_position().map_err(broken)?;
        self.log.rewind().and_then(|()| (&self.log).take(written).read_to_end(&mut log)).map_err(broken)?;
        let log = String::from_utf8_lossy(&log);
        if CUT_SHORT.iter().any(|sign| log.contains(sign)) {
            return Err(cut_short());
        }
        if status.success() {
            return Ok(Some(rest));
        }
        let first = log.lines().next().map_or_else(|| format!("FFmpeg ended with {status}"), String::from);
        Err(if first.contains("not on whitelist") || first.contains("fd/0: Invalid data") {
            refusal(format_args!("the file is not {CONTAINER_NAMES}"))
        } else if first.contains("matches no streams") {
            refusal("the file has no such track")
        } else {
            // A line may begin with the address of the part that wrote it.
            refusal(format_args!("the file cannot be decoded: {}", first.rsplit("] ").next().unwrap_or_default()))
        })
    }
}

impl Drop for FfmpegRun {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_takes_nothing_past_its_bound() {
        let mut log = log_file().unwrap();
        log.write_all(&vec![b'a'; MAX_LOG_BYTES as usize]).unwrap();
        assert!(log.write_all(b"a").is_err());
    }
}
