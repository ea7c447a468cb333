//! Bindings to the part of UCX that Baton uses. The library is opened at run time, so a binary starts without it.

mod types;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libc::FILE;
use libloading::Library;

pub use types::*;

/// The major and minor version that these bindings describe, and the oldest that they work with.
pub const API_VERSION: (c_uint, c_uint) = (1, 13);

#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    #[error("UCX is not installed (on Debian: apt install libucx0): {0}")]
    Missing(String),
    #[error("the installed UCX is unusable; version 1.13 or later is needed: {0}")]
    Unusable(String),
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// UCX's functions, under their C names.
        pub struct Ucx {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Ucx {
            fn resolve(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is that of the C header, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    fn ucp_config_read(*const c_char, *const c_char, *mut ucp_config_h) -> ucs_status_t;
    fn ucp_config_modify(ucp_config_h, *const c_char, *const c_char) -> ucs_status_t;
    fn ucp_config_release(ucp_config_h);
    fn ucp_init_version(c_uint, c_uint, *const ucp_params_t, ucp_config_h, *mut ucp_context_h) -> ucs_status_t;
    fn ucp_cleanup(ucp_context_h);
    fn ucp_context_print_info(ucp_context_h, *mut FILE);
    fn ucp_mem_map(ucp_context_h, *const ucp_mem_map_params_t, *mut ucp_mem_h) -> ucs_status_t;
    fn ucp_mem_print_info(*const c_char, ucp_context_h, *mut FILE);
    fn ucp_mem_unmap(ucp_context_h, ucp_mem_h) -> ucs_status_t;
    fn ucp_rkey_pack(ucp_context_h, ucp_mem_h, *mut *mut c_void, *mut usize) -> ucs_status_t;
    fn ucp_rkey_buffer_release(*mut c_void);
    fn ucp_rkey_destroy(ucp_rkey_h);
    fn ucp_worker_create(ucp_context_h, *const ucp_worker_params_t, *mut ucp_worker_h) -> ucs_status_t;
    fn ucp_worker_destroy(ucp_worker_h);
    fn ucp_worker_get_address(ucp_worker_h, *mut *mut c_void, *mut usize) -> ucs_status_t;
    fn ucp_worker_release_address(ucp_worker_h, *mut c_void);
    fn ucp_worker_set_am_recv_handler(ucp_worker_h, *const ucp_am_handler_param_t) -> ucs_status_t;
    fn ucp_worker_progress(ucp_worker_h) -> c_uint;
    fn ucp_worker_get_efd(ucp_worker_h, *mut c_int) -> ucs_status_t;
    fn ucp_worker_arm(ucp_worker_h) -> ucs_status_t;
    fn ucp_ep_create(ucp_worker_h, *const ucp_ep_params_t, *mut ucp_ep_h) -> ucs_status_t;
    fn ucp_ep_close_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_flush_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_print_info(ucp_ep_h, *mut FILE);
    fn ucp_ep_rkey_unpack(ucp_ep_h, *const c_void, *mut ucp_rkey_h) -> ucs_status_t;
    fn ucp_put_nbx(ucp_ep_h, *const c_void, usize, u64, ucp_rkey_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_am_send_nbx(
        ucp_ep_h, c_uint, *const c_void, usize, *const c_void, usize, *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_request_check_status(*mut c_void) -> ucs_status_t;
    fn ucp_request_free(*mut c_void);
    fn ucs_status_string(ucs_status_t) -> *const c_char;
    fn ucs_log_push_handler(ucs_log_func_t);
    fn ucs_debug_disable_signals();
}

impl Ucx {
    /// Opens `libucp.so.0` on the first call. The process keeps its own signal handlers.
    pub fn get() -> Result<&'static Self, LoadError> {
        static UCX: OnceLock<Result<Ucx, LoadError>> = OnceLock::new();
        UCX.get_or_init(|| Self::open("libucp.so.0")).as_ref().map_err(Clone::clone)
    }

    /// UCX's major, minor and release numbers.
    pub fn version(&self) -> [c_uint; 3] {
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: three valid places to write.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        [major, minor, release]
    }

    fn open(file: &str) -> Result<Self, LoadError> {
        // The loader's own words, which name the file or the symbol, are in the error's source.
        let cause = |error: &dyn std::error::Error| error.source().unwrap_or(error).to_string();
        // SAFETY: UCX's constructors read its settings and install signal handlers, which are removed below.
        let library = unsafe { Library::new(file) }.map_err(|error| LoadError::Missing(cause(&error)))?;
        let ucx = Self::resolve(Box::leak(Box::new(library))).map_err(|error| LoadError::Unusable(cause(&error)))?;
        // SAFETY: takes no arguments; it puts back the handlers that were there before.
        unsafe { (ucx.ucs_debug_disable_signals)() };
        let [major, minor, _] = ucx.version();
        if (major, minor) < API_VERSION {
            return Err(LoadError::Unusable(format!("found {major}.{minor}")));
        }
        Ok(ucx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handlers() -> [libc::sighandler_t; 5] {
        [libc::SIGHUP, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE].map(|signal| {
            // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action.sa_sigaction
            }
        })
    }

    #[test]
    fn loading_leaves_the_signal_handlers_alone() {
        // Other tests load UCX too, so this one runs again in a process of its own.
        if std::env::var_os("BATON_TEST_ALONE").is_none() {
            let name = "ucx::sys::tests::loading_leaves_the_signal_handlers_alone";
            let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
            let output = alone.args(["--exact", name]).env("BATON_TEST_ALONE", "1").output().unwrap();
            let text = String::from_utf8_lossy(&output.stdout);
            return assert!(output.status.success() && text.contains("1 passed"), "{text}");
        }
        let before = handlers();
        assert_eq!(Ucx::get().unwrap().version()[0], 1);
        assert_eq!(handlers(), before);
    }

    #[test]
    fn a_missing_or_foreign_library_is_an_ordinary_error() {
        assert!(matches!(Ucx::open("libucp-absent.so.0"), Err(LoadError::Missing(why)) if why.contains("absent")));
        assert!(matches!(Ucx::open("libm.so.6"), Err(LoadError::Unusable(why)) if why.contains("ucp_")));
    }
}
