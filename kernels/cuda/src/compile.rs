//! The embedded kernel sources, compiled for one GPU and cached on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use baton_kernels::Result;
use blake3::{Hash, Hasher, OUT_LEN};

use crate::driver::nvrtc;

/// Of a cache file, which is the BLAKE3 hash of a cubin, then the cubin.
const CACHE_VERSION: u32 = 1;

macro_rules! sources {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../device/", $name)))),+] };
}

const SOURCES: &[(&str, &str)] = sources![
    "all.cu",
    "attention.cu",
    "common.cuh",
    "experts.cu",
    "intrinsics.cuh",
    "matmul.cu",
    "pages.cu",
    "rows.cu",
    "sampling.cu"
];

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Lists each kernel's registers and spills.
    pub log: String,
}

fn options(capability: u32) -> Vec<String> {
    // Left to itself, the compiler could fuse a product and a sum in one kernel and not in its twin.
    let fixed = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=--verbose"];
    fixed.into_iter().map(String::from).chain([format!("--gpu-architecture=sm_{capability}")]).collect()
}

/// Compiles every kernel for a [compute capability](crate::Gpu::capability). Needs NVRTC, but no driver.
pub fn compile(capability: u32) -> Result<Compiled> {
    nvrtc::compile(SOURCES, &options(capability)).map(|(cubin, log)| Compiled { cubin, log })
}

/// Covers all that decides the machine code.
pub(crate) fn fingerprint(capability: u32, nvrtc: (u32, u32)) -> Hash {
    Hasher::new().update(format!("{:?}", (nvrtc, options(capability), SOURCES)).as_bytes()).finalize()
}

pub(crate) fn default_cache() -> Option<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?.join("baton/kernels"))
}

/// A cache that is missing, damaged or read-only costs only the time to compile.
pub(crate) fn cached_cubin(capability: u32, fingerprint: Hash, cache: Option<&Path>) -> Result<Vec<u8>> {
    let Some(folder) = cache else { return Ok(compile(capability)?.cubin) };
    let file = folder.join(format!("v{CACHE_VERSION}-sm_{capability}-{}.cubin", &fingerprint.to_hex()[..32]));
    let stored = fs::read(&file).unwrap_or_default();
    if let Some((checksum, cubin)) = stored.split_first_chunk::<OUT_LEN>()
        && blake3::hash(cubin) == *checksum
    {
        return Ok(cubin.to_vec());
    }
    tracing::info!("compiling the CUDA kernels for sm_{capability}");
    let cubin = compile(capability)?.cubin;
    if let Err(error) = store(folder, &file, &cubin) {
        tracing::warn!("cannot cache the CUDA kernels in {}: {error}", folder.display());
    }
    Ok(cubin)
}

fn store(folder: &Path, file: &Path, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&[blake3::hash(cubin).as_bytes(), cubin].concat())?;
    draft.persist(file)?;
    Ok(())
}
