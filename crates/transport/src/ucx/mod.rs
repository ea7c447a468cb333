//! Owning wrappers around UCX.
//!
//! `baton doctor` reads the inventory, and the transfer benchmark sends bare messages. What can reach pages, namely
//! registration and puts, stays private to this crate.
#![allow(unsafe_code)]

mod context;
mod endpoint;
mod inventory;
mod medium;
mod nics;
mod region;
mod settings;
mod sys;
mod worker;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Once;

use self::sys::Ucx;

pub use context::UcxContext;
pub use endpoint::UcxEndpoint;
pub use inventory::{Inventory, Resource, locked_memory_limit};
pub use medium::Medium;
pub(crate) use region::PutSource;
pub use region::RemoteWindow;
pub use settings::message_context;
pub(crate) use settings::put_context;
pub use worker::{MessageHeader, UcxWorker};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

/// Opens the library, and sends its log to `tracing` rather than to standard output.
pub(crate) fn library() -> Result<&'static Ucx, Error> {
    static REDIRECT: Once = Once::new();
    let ucx = Ucx::get().map_err(|error| Error(error.to_string()))?;
    // SAFETY: `log` has the signature that UCX expects.
    REDIRECT.call_once(|| unsafe { (ucx.ucs_log_push_handler)(log) });
    Ok(ucx)
}

fn check(ucx: &Ucx, status: sys::ucs_status_t, action: &str) -> Result<(), Error> {
    if status >= sys::UCS_OK {
        return Ok(());
    }
    // SAFETY: UCX returns a static string for any status.
    let reason = unsafe { CStr::from_ptr((ucx.ucs_status_string)(status)) };
    Err(Error(format!("UCX cannot {action}: {}", reason.to_string_lossy())))
}

/// What `print` writes to a C stream. UCX 1.13 tells which transports it has and uses in no other way.
fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut buffer, mut length) = (std::ptr::null_mut(), 0);
    // SAFETY: once the stream is closed, `buffer` holds `length` bytes and is ours to free.
    unsafe {
        let stream = libc::open_memstream(&mut buffer, &mut length);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        let text = String::from_utf8_lossy(bytes(buffer.cast(), length)).into_owned();
        libc::free(buffer.cast());
        text
    }
}

/// # Safety
/// Unless `length` is 0, `start` must point to that many bytes, which outlive the result.
unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: the caller promises that the bytes are there.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), length) } }
}

unsafe extern "C" {
    fn vsnprintf(buffer: *mut c_char, size: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

unsafe extern "C" fn log(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_uint,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint {
    let mut buffer = [0u8; 1024];
    // SAFETY: UCX passes a format with its arguments, and the size bounds the write.
    unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, arguments) };
    let message = CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy();
    match level {
        sys::UCS_LOG_LEVEL_FATAL => tracing::error!(target: "ucx", "{message}"),
        // Some settings are given in two spellings, of which each version knows one.
        _ if message.starts_with("invalid configuration") => tracing::debug!(target: "ucx", "{message}"),
        _ if level <= sys::UCS_LOG_LEVEL_WARN => tracing::warn!(target: "ucx", "{message}"),
        // UCX logs at these levels only if `UCX_LOG_LEVEL` asks for them.
        _ => tracing::info!(target: "ucx", "{message}"),
    }
    sys::UCS_LOG_FUNC_RC_STOP
}
