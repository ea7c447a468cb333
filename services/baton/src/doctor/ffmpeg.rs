//! The check on the programs with which a router decodes video and audio.

use super::report::CheckResult;
use super::report::Severity::Note;

pub fn examine() -> CheckResult {
    match baton_router::ffmpeg_version() {
        Ok(version) => CheckResult::good(format!("version {version}")),
        Err(error) => CheckResult::new(
            Note,
            format!("ffmpeg and ffprobe cannot be run: {error}"),
            "Install FFmpeg where routers run, if they are to take files of video or audio.",
        ),
    }
}
