//! The stand-in notices the mistakes that a GPU would punish only now and then. On a GPU these tests do not apply.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use cudarc::driver::result;

use crate::checkpoint::FORMATS;
use crate::gpu::gpu;
use crate::state_cases::StateCase;
use crate::{attention, matmul, recurrence_cases, rows, sampling, sparse_cases, stream_cases, variants};

const FAULT: &str = "BATON_TEST_FAULT";

/// Runs one test again with the fault set, in a process that may crash.
fn with_fault(test: &str, fault: &str) -> Output {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", &format!("faults::{test}")]).env(FAULT, fault).output().unwrap()
}

/// The comparison that covers a source file.
fn check_kernels(file: &str) {
    match file {
        "common.cuh" => rows::norms_match_the_cpu(),
        "experts.cu" => matmul::experts_match_the_cpu(),
        "attention.cuh" => _ = variants::compare_attention(&["attend_decode_latent"], &attention::TWO_STEPS),
        "matmul.cuh" => variants::compare_products(&["matmul_bf16_16x64"], FORMATS[0]),
        "pages.cu" => attention::heads_are_normalized_before_they_are_rotated_and_stored(),
        // A block of this case has several warps.
        "recurrence.cu" => recurrence_cases::CASES[3].assert_exact_however_it_is_cut(&mut gpu()),
        "index.cu" => sparse_cases::CASES[0].assert_right_in_any_chunks(&mut gpu()),
        "streams.cu" => stream_cases::assert_streams_are_exact(&mut gpu()),
        "ngrams.cu" => stream_cases::NgramCase.assert_exact_however_it_is_cut(&mut gpu()),
        "sampling.cu" => sampling::draws_and_logprobs_match_the_cpu(),
        _ => println!("nothing covers {file}, so its barriers will be reported as missed"),
    }
}

#[test]
fn stand_in_removing_any_barrier_is_caught() {
    let stand_in = baton_cuda_stand_in::load().expect("this needs the stand-in");
    if let Ok(site) = std::env::var(FAULT) {
        stand_in.remove_barrier(&site);
        return check_kernels(site.split(':').next().unwrap());
    }
    let mut sites = Vec::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/device")).unwrap().flatten() {
        let source = std::fs::read_to_string(file.path()).unwrap();
        let barriers = (1..).zip(source.lines()).filter(|(_, line)| line.contains("__syncthreads()"));
        sites.extend(barriers.map(|(number, _)| format!("{}:{number}", file.file_name().display())));
    }
    let passes = |site: &str| with_fault("stand_in_removing_any_barrier_is_caught", site).status.success();
    assert!(!sites.is_empty() && passes("common.cuh:0"), "the check fails with no barrier removed");
    sites.retain(|site| passes(site));
    assert!(sites.is_empty(), "no test needs the barriers at {sites:?}");
}

#[test]
fn stand_in_the_host_cannot_touch_device_memory() {
    const SIGSEGV: i32 = 11;
    baton_cuda_stand_in::load().expect("this needs the stand-in");
    if std::env::var(FAULT).is_ok() {
        let _context = gpu();
        // SAFETY: none. This is the mistake under test, in a process of its own.
        unsafe { (result::malloc_sync(4).unwrap() as *const u32).read_volatile() };
    } else {
        assert_eq!(with_fault("stand_in_the_host_cannot_touch_device_memory", "read").status.signal(), Some(SIGSEGV));
    }
}
