//! NVIDIA's run-time compiler.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;

use baton_kernels::{Error, Result};
use cudarc::nvrtc::{result, sys};

use super::probe::recent_enough;

fn check(status: sys::nvrtcResult) -> Result<()> {
    status.result().map_err(|error| Error::Device(format!("NVRTC failed with {:?}", error.0)))
}

pub fn version() -> Result<(u32, u32)> {
    // SAFETY: loading NVIDIA's library runs only its own initializers, and the symbol is not called.
    if !unsafe { sys::is_culib_present() && sys::culib().get::<*const ()>(b"nvrtcVersion").is_ok() } {
        return Err(Error::Unsupported(
            "NVRTC is not installed (libnvrtc.so.12 was not found): add the lib folder of the CUDA toolkit, or of \
             the nvidia-cuda-nvrtc-cu12 wheel, to LD_LIBRARY_PATH"
                .into(),
        ));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    let version = (major as u32, minor as u32);
    recent_enough("NVRTC", version).map(|()| version)
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created and is destroyed once.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// Compiles the first of the (name, text) files, which may include the others. Returns the cubin and the log.
pub fn compile(files: &[(&str, &str)], options: &[String]) -> Result<(Vec<u8>, String)> {
    version()?;
    let terminated = |text: &str| CString::new(text).expect("embedded sources hold no NUL");
    let files: Vec<_> = files.iter().map(|(name, text)| (terminated(name), terminated(text))).collect();
    let (names, texts): (Vec<*const c_char>, Vec<_>) =
        files.iter().map(|file| (file.0.as_ptr(), file.1.as_ptr())).unzip();
    let (mut handle, headers) = (null_mut(), files.len() as i32 - 1);
    // SAFETY: both lists have `headers` strings after their first, which outlive the program.
    check(unsafe {
        sys::nvrtcCreateProgram(&mut handle, texts[0], names[0], headers, texts[1..].as_ptr(), names[1..].as_ptr())
    })?;
    let program = Program(handle);

    // SAFETY: the program is alive.
    let (outcome, log) = unsafe { (result::compile_program(program.0, options), result::get_program_log(program.0)) };
    let log = String::from_utf8_lossy(bytemuck::cast_slice(&log.unwrap_or_default())).replace('\0', "");
    if let Err(error) = outcome {
        let cause = log.lines().find(|line| line.contains("error")).unwrap_or_default();
        return Err(Error::Device(format!("NVRTC cannot compile the kernels ({:?}): {cause}", error.0)));
    }
    let mut size = 0;
    // SAFETY: the program is compiled, and the call writes one integer.
    check(unsafe { sys::nvrtcGetCUBINSize(program.0, &mut size) })?;
    let mut cubin = vec![0u8; size];
    // SAFETY: the buffer has the size that NVRTC asked for.
    check(unsafe { sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()) })?;
    Ok((cubin, log))
}
