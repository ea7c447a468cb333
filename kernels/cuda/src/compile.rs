//! Compiles the embedded kernel sources for one GPU, and caches the result on disk.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io, thread};

use baton_kernels::{Error, Result};
use blake3::{Hash, Hasher, OUT_LEN};

use crate::driver::nvrtc;

/// This is the version of a cache file's format, which is the BLAKE3 hash of a cubin and then the cubin.
const CACHE_VERSION: u32 = 1;

/// Names a folder whose files replace the embedded ones, so that a kernel can be changed on a host without cargo.
pub const SOURCES_VARIABLE: &str = "BATON_KERNEL_SOURCES";

/// The translation units, which are compiled side by side.
const UNITS: [&str; 8] = [
    "attention_bf16",
    "attention_fp8",
    "basic",
    "matmul_bf16",
    "matmul_fp4",
    "matmul_fp8",
    "matmul_int4",
    "matmul_int8",
];

type SourceFile = (&'static str, &'static str);

macro_rules! sources {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../device/", $name)))),+] };
}

const EMBEDDED: &[SourceFile] = sources![
    "activation.cuh",
    "attention.cuh",
    "attention_bf16.cu",
    "attention_fp8.cu",
    "basic.cu",
    "checksum.cu",
    "common.cuh",
    "compression.cu",
    "convolution.cu",
    "defining.cu",
    "entries.cuh",
    "experts.cu",
    "index.cu",
    "intrinsics.cuh",
    "matmul.cuh",
    "matmul_bf16.cu",
    "matmul_fp4.cu",
    "matmul_fp8.cu",
    "matmul_int4.cu",
    "matmul_int8.cu",
    "ngrams.cu",
    "operands.cu",
    "pages.cu",
    "pooling.cu",
    "product.cuh",
    "recurrence.cu",
    "rows.cu",
    "sampling.cu",
    "softmax.cuh",
    "states.cuh",
    "streams.cu",
    "weights.cuh"
];

fn sources() -> Result<&'static [SourceFile]> {
    static REPLACED: OnceLock<Result<Vec<SourceFile>, String>> = OnceLock::new();
    let Some(folder) = variable(SOURCES_VARIABLE) else { return Ok(EMBEDDED) };
    let read = |&(name, _): &SourceFile| {
        let path = folder.join(name);
        let failed = |reason: &dyn Display| format!("{SOURCES_VARIABLE}: cannot read {}: {reason}", path.display());
        match fs::read_to_string(&path) {
            Ok(text) if text.contains('\0') => Err(failed(&"it is not text")),
            Ok(text) => Ok((name, &*text.leak())),
            Err(error) => Err(failed(&error)),
        }
    };
    REPLACED
        .get_or_init(|| EMBEDDED.iter().map(read).collect())
        .as_deref()
        .map_err(|error| Error::Invalid(error.clone()))
}

/// Returns the text of a unit's own file.
pub(crate) fn source(unit: &str) -> Result<&'static str> {
    let found = sources()?.iter().find(|(name, _)| name.strip_suffix(".cu") == Some(unit));
    Ok(found.expect("every unit has a file").1)
}

/// One unit's machine code.
pub struct CompiledUnit {
    pub name: &'static str,
    pub cubin: Vec<u8>,
    /// The log lists each kernel's registers and spills. It is empty if the cubin came from the cache.
    pub log: String,
}

fn options(capability: u32) -> Vec<String> {
    // Left to itself, the compiler could fuse a product and a sum in one kernel but not in another that must give the
    // same bits.
    let fixed = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=--verbose"];
    fixed.into_iter().map(String::from).chain([format!("--gpu-architecture=sm_{capability}")]).collect()
}

fn compile_unit(name: &'static str, capability: u32) -> Result<CompiledUnit> {
    let mut files = sources()?.to_vec();
    files.sort_by_key(|(file, _)| file.strip_suffix(".cu") != Some(name));
    let mut options = options(capability);
    // A hit in NVRTC's own cache would come with no log.
    if nvrtc::can_skip_cache() {
        options.push("--no-cache".into());
    }
    nvrtc::compile(&files, &options).map(|(cubin, log)| CompiledUnit { name, cubin, log })
}

fn each_unit(work: impl Fn(&'static str) -> Result<CompiledUnit> + Sync) -> Result<Vec<CompiledUnit>> {
    let work = &work;
    thread::scope(|scope| {
        let running = UNITS.map(|name| scope.spawn(move || work(name)));
        running.into_iter().map(|unit| unit.join().expect("compiling does not panic")).collect()
    })
}

/// Compiles every kernel for a [compute capability](crate::Gpu::capability). Needs NVRTC, but no driver.
pub fn compile(capability: u32) -> Result<Vec<CompiledUnit>> {
    each_unit(|name| compile_unit(name, capability))
}

/// Hashes all that decides the machine code.
pub(crate) fn fingerprint(capability: u32) -> Result<Hash> {
    let all = (nvrtc::version()?, options(capability), sources()?);
    Ok(Hasher::new().update(format!("{all:?}").as_bytes()).finalize())
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn default_cache() -> Option<PathBuf> {
    Some(variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("baton/kernels"))
}

/// Does [`compile`] through a cache. A cache that is missing, damaged or read-only costs only the time to compile.
pub fn cached(capability: u32, cache: Option<&Path>) -> Result<Vec<CompiledUnit>> {
    let Some(folder) = cache else { return compile(capability) };
    let stem = format!("v{CACHE_VERSION}-sm_{capability}-{}", &fingerprint(capability)?.to_hex()[..32]);
    let _lock = lock_entry(&folder.join(&stem));
    each_unit(|name| {
        let file = folder.join(format!("{stem}-{name}.cubin"));
        let stored = fs::read(&file).unwrap_or_default();
        if let Some((checksum, cubin)) = stored.split_first_chunk::<OUT_LEN>()
            && blake3::hash(cubin) == *checksum
        {
            return Ok(CompiledUnit { name, cubin: cubin.to_vec(), log: String::new() });
        }
        tracing::info!("compiling the CUDA kernels of {name}.cu for sm_{capability}");
        let compiled = compile_unit(name, capability)?;
        store(&file, &[blake3::hash(&compiled.cubin).as_bytes(), &compiled.cubin[..]].concat());
        Ok(compiled)
    })
}

/// Waits until no other process fills this part of the cache, so that workers which start together do the work once.
/// The lock is released when the file is dropped or its process ends.
pub(crate) fn lock_entry(entry: &Path) -> Option<fs::File> {
    fs::create_dir_all(entry.parent()?).ok()?;
    let file = fs::File::create(entry.with_extension("lock")).ok()?;
    file.lock().ok().map(|()| file)
}

/// Replaces a file of the cache atomically, or warns.
pub(crate) fn store(file: &Path, bytes: &[u8]) {
    let write = || -> io::Result<()> {
        let mut temporary = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        temporary.write_all(bytes)?;
        temporary.persist(file)?;
        Ok(())
    };
    if let Err(error) = write() {
        tracing::warn!("cannot write {}, so the next start will be as slow: {error}", file.display());
    }
}
