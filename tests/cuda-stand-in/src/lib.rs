//! For tests only: builds the stand-in CUDA driver in `driver/`, loads it, and controls it.
//!
//! With `BATON_TEST_GPU=1` nothing is built or loaded, and tests use the machine's own driver.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use libloading::Library;

pub fn real_gpu() -> bool {
    std::env::var_os("BATON_TEST_GPU").is_some_and(|value| value == "1")
}

/// Returns a folder under the running test's target folder, for the stand-in and for compiled kernels.
pub fn folder() -> PathBuf {
    // Checkouts that share a target folder each need their own, since it is built from their kernels.
    if let Some(folder) = std::env::var_os("BATON_TEST_CUDA_FOLDER") {
        return folder.into();
    }
    let test = std::env::current_exe().expect("a test has a path");
    test.ancestors().nth(3).expect("tests run from target/PROFILE/deps").join("cuda")
}

/// Returns the folder of NVRTC and the stand-in's libraries, brought up to date.
pub fn libraries() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let (script, libraries) = (concat!(env!("CARGO_MANIFEST_DIR"), "/build.sh"), folder().join("lib"));
        let built = Command::new(script).arg(&libraries).status().is_ok_and(|status| status.success());
        assert!(built, "the CUDA tests need g++, objcopy and pip: {script} failed");
        libraries
    })
}

/// Returns a folder into which pip has installed NVIDIA's wheel of NVRTC for CUDA 12 or 13.
pub fn nvrtc_wheel(major: u32) -> PathBuf {
    let (script, libraries) = (concat!(env!("CARGO_MANIFEST_DIR"), "/fetch-nvrtc.sh"), folder().join("lib"));
    let status = Command::new(script).arg(&libraries).arg(major.to_string()).status();
    assert!(status.is_ok_and(|status| status.success()), "the CUDA tests need pip: {script} failed");
    libraries.join(format!("nvrtc-{major}"))
}

/// Returns nVIDIA's disassembler, from its wheel.
pub fn nvdisasm() -> PathBuf {
    let (script, libraries) = (concat!(env!("CARGO_MANIFEST_DIR"), "/fetch-nvdisasm.sh"), folder().join("lib"));
    let status = Command::new(script).arg(&libraries).status();
    assert!(status.is_ok_and(|status| status.success()), "the CUDA tests need pip: {script} failed");
    libraries.join("nvdisasm")
}

/// Returns the variables with which a child process finds the driver, and shares the tests' compiled kernels.
pub fn environment() -> Vec<(&'static str, OsString)> {
    let mut variables = vec![("XDG_CACHE_HOME", folder().into())];
    if !real_gpu() {
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let paths = [libraries().to_owned()].into_iter().chain(std::env::split_paths(&inherited));
        variables
            .push(("LD_LIBRARY_PATH", std::env::join_paths(paths).expect("the target folder's name has no colon")));
    }
    variables
}

/// What the calling thread has asked of the driver so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// This counts allocations of both device and pinned memory.
    pub allocations: u64,
    /// Waits by the host.
    pub synchronizations: u64,
    /// Launches into a capture count too, but not the replays of its graph.
    pub launches: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    pub captures: u64,
    pub graph_launches: u64,
    /// The executable graphs that exist now.
    pub graphs: u64,
    pub rdma_flushes: u64,
}

/// Faults apply to work that the calling thread queues from then on.
pub struct StandIn {
    driver: Library,
    _others: [Library; 4],
}

/// Loads the stand-in by path, after which the product finds it by name. `None` on a real GPU.
pub fn load() -> Option<&'static StandIn> {
    static LOADED: OnceLock<StandIn> = OnceLock::new();
    // SAFETY: these libraries' initializers only fill their own tables.
    let open = |name| unsafe { Library::new(libraries().join(name)) }.expect("the library was built");
    let others = ["libcublasLt.so.12", "libnccl.so.2", "libnvrtc-builtins.so.12.9", "libnvrtc.so.12"];
    (!real_gpu()).then(|| LOADED.get_or_init(|| StandIn { driver: open("libcuda.so"), _others: others.map(open) }))
}

impl StandIn {
    /// # Safety
    /// `T` is the type of the control's one parameter.
    unsafe fn control<T>(&self, name: &str, argument: T) {
        // SAFETY: the caller promises the parameter's type.
        unsafe { self.driver.get::<unsafe extern "C" fn(T) -> c_int>(name.as_bytes()).expect(name)(argument) };
    }

    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        // SAFETY: the control fills in a struct of this layout.
        unsafe { self.control("standInCounters", &raw mut counters) };
        counters
    }

    /// Returns what products and asynchronous copies have read from the allocations of this size.
    pub fn streamed_bytes(&self, allocation_bytes: usize) -> usize {
        let mut size_then_bytes = allocation_bytes as u64;
        // SAFETY: the control reads and overwrites one integer.
        unsafe { self.control("standInStreamedBytes", &raw mut size_then_bytes) };
        size_then_bytes as usize
    }

    /// Has asynchronous copies into shared memory land as they start, instead of at their wait.
    pub fn land_copies_early(&self, early: bool) {
        // SAFETY: the control takes an integer.
        unsafe { self.control("standInLandCopiesEarly", c_int::from(early)) };
    }

    /// Ignores the `__syncthreads()` at a site such as `matmul.cuh:120`. An empty site restores it.
    pub fn remove_barrier(&self, site: &str) {
        let site = CString::new(site).expect("a site has no NUL");
        // SAFETY: the control copies a C string.
        unsafe { self.control::<*const c_char>("standInRemoveBarrier", site.as_ptr()) };
    }

    /// Has the driver run out of memory whenever a graph is made executable.
    pub fn refuse_graphs(&self, refuses: bool) {
        // SAFETY: the control takes an integer.
        unsafe { self.control("standInRefuseGraphs", c_int::from(refuses)) };
    }

    /// For the rest of the process, GPUs have this much memory, which costs nothing, and drop all work. That leaves the
    /// host's work to be timed.
    pub fn idle(&self, memory_bytes: u64) {
        // SAFETY: the control takes an integer.
        unsafe { self.control("standInIdle", memory_bytes) };
    }
}
