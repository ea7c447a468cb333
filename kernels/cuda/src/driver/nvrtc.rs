//! Calls NVRTC, which is NVIDIA's run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use baton_kernels::{Error, Result};
use libloading::Library;

use super::libraries::{self, LibraryKind};

type CText = *const c_char;
type SizeCall = unsafe extern "C" fn(*mut c_void, *mut usize) -> c_int;
type FetchCall = unsafe extern "C" fn(*mut c_void, *mut u8) -> c_int;

struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> CText,
    create: unsafe extern "C" fn(*mut *mut c_void, CText, CText, c_int, *const CText, *const CText) -> c_int,
    destroy: unsafe extern "C" fn(*mut *mut c_void) -> c_int,
    compile: unsafe extern "C" fn(*mut c_void, c_int, *const CText) -> c_int,
    log: (SizeCall, FetchCall),
    cubin: (SizeCall, FetchCall),
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc, libloading::Error>> = OnceLock::new();
        let library = &libraries::open(LibraryKind::Nvrtc)?.library;
        let damaged = |error: &libloading::Error| {
            Error::Unsupported(format!("NVRTC is damaged ({}); install it again", libraries::cause(error)))
        };
        NVRTC.get_or_init(|| Self::bind(library)).as_ref().map_err(damaged)
    }

    fn bind(library: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those in nvrtc.h, and the library is never closed.
        unsafe {
            Ok(Self {
                version: *library.get(b"nvrtcVersion")?,
                error_string: *library.get(b"nvrtcGetErrorString")?,
                create: *library.get(b"nvrtcCreateProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                log: (*library.get(b"nvrtcGetProgramLogSize")?, *library.get(b"nvrtcGetProgramLog")?),
                cubin: (*library.get(b"nvrtcGetCUBINSize")?, *library.get(b"nvrtcGetCUBIN")?),
            })
        }
    }

    fn reason(&self, status: c_int) -> String {
        // SAFETY: NVRTC returns a static string for any status.
        unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into_owned()
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Device(format!("NVRTC failed with {}", self.reason(status)))) }
    }
}

pub fn version() -> Result<(u32, u32)> {
    let (nvrtc, mut major, mut minor) = (Nvrtc::get()?, 0, 0);
    // SAFETY: the call writes two integers.
    nvrtc.check(unsafe { (nvrtc.version)(&mut major, &mut minor) })?;
    Ok((major as u32, minor as u32))
}

/// Tells whether NVRTC takes `--no-cache`. The versions that do keep a cache, and a hit in it comes without ptxas's
/// report.
pub fn can_skip_cache() -> bool {
    version().is_ok_and(|version| version >= (12, 9))
}

struct NvrtcProgram {
    nvrtc: &'static Nvrtc,
    handle: *mut c_void,
}

impl NvrtcProgram {
    fn output(&self, (size, fetch): (SizeCall, FetchCall)) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive, and the call writes one integer.
        self.nvrtc.check(unsafe { size(self.handle, &mut length) })?;
        let mut bytes = vec![0; length];
        // SAFETY: the buffer has the size that NVRTC asked for.
        self.nvrtc.check(unsafe { fetch(self.handle, bytes.as_mut_ptr()) }).map(|()| bytes)
    }
}

impl Drop for NvrtcProgram {
    fn drop(&mut self) {
        // SAFETY: the program was created and is destroyed once.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}

/// Compiles the first of the (name, text) files, which may include the others. Returns the cubin and the log.
pub fn compile(files: &[(&str, &str)], options: &[String]) -> Result<(Vec<u8>, String)> {
    let nvrtc = Nvrtc::get()?;
    let terminated = |text: &str| CString::new(text).expect("sources and options hold no NUL");
    let files: Vec<_> = files.iter().map(|(name, text)| (terminated(name), terminated(text))).collect();
    let (names, texts): (Vec<CText>, Vec<_>) = files.iter().map(|file| (file.0.as_ptr(), file.1.as_ptr())).unzip();
    let (mut handle, headers) = (null_mut(), files.len() as c_int - 1);
    // SAFETY: both lists have `headers` strings after their first, which outlive the program.
    nvrtc.check(unsafe {
        (nvrtc.create)(&mut handle, texts[0], names[0], headers, texts[1..].as_ptr(), names[1..].as_ptr())
    })?;
    let program = NvrtcProgram { nvrtc, handle };

    let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
    let pointers: Vec<CText> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the program is alive, and so are the options.
    let status = unsafe { (nvrtc.compile)(program.handle, pointers.len() as c_int, pointers.as_ptr()) };
    let log = String::from_utf8_lossy(&program.output(nvrtc.log).unwrap_or_default()).replace('\0', "");
    if status != 0 {
        let cause = log.lines().find(|line| line.contains("error")).unwrap_or_default();
        if cause.contains("--gpu-architecture") {
            let (major, minor) = version()?;
            let reason = format!("NVRTC {major}.{minor} does not know this GPU's architecture; install a newer one");
            return Err(Error::Unsupported(reason));
        }
        return Err(Error::Device(format!("NVRTC cannot compile the kernels ({}): {cause}", nvrtc.reason(status))));
    }
    Ok((program.output(nvrtc.cubin)?, log))
}
