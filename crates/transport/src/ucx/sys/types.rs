//! The types and constants of `ucp.h` (1.13) that Baton uses, under their C names.
//!
//! UCX reads only the fields that a mask names and adds new ones at the end, so later versions accept these layouts.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type ucs_status_t = i8;
/// Null for "done", a small negative number for an error, or a request.
pub type ucs_status_ptr_t = *mut c_void;
pub type ucp_config_h = *mut c_void;
pub type ucp_context_h = *mut c_void;
pub type ucp_worker_h = *mut c_void;
pub type ucp_ep_h = *mut c_void;
pub type ucp_mem_h = *mut c_void;
pub type ucp_rkey_h = *mut c_void;

pub type ucp_err_handler_cb_t = unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t);
pub type ucp_am_recv_callback_t = unsafe extern "C" fn(
    arg: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t;
/// On x86-64 and AArch64 a `va_list` argument is passed as a pointer.
pub type ucs_log_func_t = unsafe extern "C" fn(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: c_uint,
    component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        fn constant_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),*]
        }
    };
}

constants! {
    UCS_OK: ucs_status_t = 0;
    UCS_INPROGRESS: ucs_status_t = 1;

    UCS_ERR_LAST: ucs_status_t = -100;
    UCS_LOG_LEVEL_FATAL: c_uint = 0;
    UCS_LOG_LEVEL_WARN: c_uint = 2;
    UCS_LOG_FUNC_RC_STOP: c_uint = 0;
    UCS_MEMORY_TYPE_HOST: c_uint = 0;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
    UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
    UCP_WORKER_PARAM_FIELD_FLAGS: u64 = 1 << 5;
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1 << 0;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        #[cfg(test)]
        fn layout_claims() -> Vec<String> {
            vec![$($(format!(
                "offsetof({structure}, {field}) == {} && sizeof((({structure} *)0)->{field}) == {}",
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
                structure = stringify!($name),
                field = stringify!($field),
            ),)*)*]
        }
    };
}

structures! {
    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: *const c_void,
        request_cleanup: *const c_void,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
    }
    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    ucp_err_handler_t {
        cb: Option<ucp_err_handler_cb_t>,
        arg: *mut c_void,
    }
    ucs_sock_addr_t {
        addr: *const c_void,
        addrlen: u32,
    }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const c_void,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: *mut c_void,
        name: *const c_char,
        local_sockaddr: ucs_sock_addr_t,
    }
    ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: *const c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
        recv_info: *mut c_void,
        memh: ucp_mem_h,
    }
    ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void,
    }
    ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: ucp_ep_h,
    }
}

/// The `UCS_PTR_STATUS` macro: `UCS_INPROGRESS` for a request.
pub fn ucs_ptr_status(pointer: ucs_status_ptr_t) -> ucs_status_t {
    match ucs_status_t::try_from(pointer as isize) {
        Ok(status @ UCS_ERR_LAST..=UCS_OK) => status,
        _ => UCS_INPROGRESS,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn constants_and_layouts_match_the_installed_headers() {
        let mut source = "#include <stddef.h>\n#include <ucp/api/ucp.h>\n#include <ucs/debug/log_def.h>\n".to_owned();
        for claim in [constant_claims(), layout_claims(), vec!["sizeof(ucs_status_t) == 1".into()]].concat() {
            source += &format!("_Static_assert({claim}, \"{claim}\");\n");
        }
        let mut compiler =
            Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().expect("needs cc");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "the bindings differ from the headers, or libucx-dev is missing");
    }

    #[test]
    fn a_status_pointer_has_three_meanings() {
        let status = |value: isize| ucs_ptr_status(value as ucs_status_ptr_t);
        assert_eq!([status(0), status(-15), status(0x7000_0000)], [UCS_OK, -15, UCS_INPROGRESS]);
    }
}
