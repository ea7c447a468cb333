//! Finds and opens the NVIDIA libraries that do not come with the driver. A process holds one build of each.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use baton_kernels::{Error, Result};
use libloading::Library;
use libloading::os::unix;

use super::{gpus, places};

/// The major versions of CUDA that Baton works with, the newest first.
const MAJORS: [u32; 2] = [13, 12];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LibraryKind {
    Nvrtc,
    Nccl,
    CublasLt,
}

pub struct LoadedLibrary {
    pub library: Library,
    pub path: PathBuf,
    /// This is the version that the library itself reports.
    pub version: String,
}

impl LibraryKind {
    fn name(self) -> &'static str {
        match self {
            Self::Nvrtc => "NVRTC",
            Self::Nccl => "NCCL",
            Self::CublasLt => "cuBLASLt",
        }
    }

    /// Run-time packages have only the versioned names.
    fn files(self, majors: &[u32]) -> Vec<String> {
        match self {
            Self::Nvrtc => majors.iter().map(|major| format!("libnvrtc.so.{major}")).collect(),
            Self::Nccl => vec!["libnccl.so.2".into()],
            Self::CublasLt => majors.iter().map(|major| format!("libcublasLt.so.{major}")).collect(),
        }
    }

    fn wheel_folder(self) -> &'static str {
        match self {
            Self::Nvrtc => "cuda_nvrtc",
            Self::Nccl => "nccl",
            Self::CublasLt => "cublas",
        }
    }

    fn requirement(self, major: u32) -> String {
        let name = self.wheel_folder().replace('_', "-");
        match self {
            Self::Nvrtc | Self::CublasLt if major > 12 => format!("'nvidia-{name}=={major}.*'"),
            _ => format!("nvidia-{name}-cu{major}"),
        }
    }

    fn version_call(self) -> &'static [u8] {
        match self {
            Self::Nvrtc => b"nvrtcVersion",
            Self::Nccl => b"ncclGetVersion",
            Self::CublasLt => b"cublasLtGetVersion",
        }
    }
}

/// Searches at the first call for each kind. The error says in one line how to get the library.
pub fn open(kind: LibraryKind) -> Result<&'static LoadedLibrary> {
    static OPENED: [OnceLock<Result<LoadedLibrary, String>>; 3] = [const { OnceLock::new() }; 3];
    OPENED[kind as usize].get_or_init(|| search(kind)).as_ref().map_err(|reason| Error::Unsupported(reason.clone()))
}

fn search(kind: LibraryKind) -> Result<LoadedLibrary, String> {
    // Compiling needs no driver, and then any version will do.
    let newest = gpus::driver_version().map_or(MAJORS[0], |(major, _)| major);
    let majors: Vec<u32> = MAJORS.into_iter().filter(|&major| major <= newest).collect();
    let files = kind.files(&majors);
    let by_name = [libc::RTLD_NOLOAD, 0].into_iter().flat_map(|flags| files.iter().map(move |file| (file, flags)));
    let by_name = by_name.map(|(file, flags)| (PathBuf::from(file), flags));
    let folders = places::folders(kind.wheel_folder(), &majors);
    let by_path = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));

    let (mut outdated, mut damage) = (None, None);
    for (file, flags) in by_name.chain(by_path.filter(|path| path.is_file()).map(|path| (path, 0))) {
        match load(kind, &file, flags) {
            Ok(loaded) if kind != LibraryKind::Nvrtc || knows_every_gpu(&loaded.library) => return Ok(loaded),
            Ok(loaded) => _ = outdated.get_or_insert(loaded),
            Err(error) if file.is_absolute() => _ = damage.get_or_insert(cause(&error)),
            Err(_) => {}
        }
    }
    outdated.ok_or_else(|| {
        let damage = damage.unwrap_or_else(|| format!("no {} was found", files.join(" or ")));
        let (name, requirement) = (kind.name(), kind.requirement(majors[0]));
        format!("{name} is not installed ({damage}); run `pip install {requirement}`, or set CUDA_HOME to a toolkit")
    })
}

/// Tells whether this build of NVRTC can compile for each GPU that Baton could use.
fn knows_every_gpu(library: &Library) -> bool {
    let Ok(driver) = gpus::find_driver() else { return true };
    // SAFETY: the types are those in nvrtc.h, and the list has the length that NVRTC asked for.
    let known = unsafe {
        let call = |name: &[u8]| library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name);
        let (Ok(count), Ok(list)) = (call(b"nvrtcGetNumSupportedArchs"), call(b"nvrtcGetSupportedArchs")) else {
            return false;
        };
        let mut length = 0;
        count(&mut length);
        let mut known = vec![0; length as usize];
        list(known.as_mut_ptr());
        known
    };
    driver.gpus.iter().all(|gpu| gpu.check().is_err() || known.contains(&(gpu.capability as c_int)))
}

/// Returns the loader's own words, which name the file or the symbol.
pub(super) fn cause(error: &dyn std::error::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

fn load(kind: LibraryKind, file: &Path, flags: c_int) -> Result<LoadedLibrary, libloading::Error> {
    let library = open_for_good(file, flags)?;
    // SAFETY: the symbol is not called.
    let symbol = unsafe { *library.get::<*const c_void>(kind.version_call())? };
    let (path, version) = (file_of(symbol).unwrap_or_else(|| file.into()), version(kind, &library)?);
    if kind == LibraryKind::Nvrtc {
        // NVRTC asks for this library by name when it compiles. Off the loader's path, that finds it only if it is
        // already open. If it lies elsewhere, NVRTC finds it or says so.
        let _ = open_for_good(&path.with_file_name(format!("libnvrtc-builtins.so.{version}")), 0);
    }
    Ok(LoadedLibrary { library, path, version })
}

/// The library stays loaded when its handle is dropped.
fn open_for_good(file: &Path, flags: c_int) -> Result<Library, libloading::Error> {
    // SAFETY: loading NVIDIA's library runs only its own initializers.
    unsafe { unix::Library::open(Some(file), unix::RTLD_LAZY | libc::RTLD_NODELETE | flags) }.map(Library::from)
}

fn file_of(symbol: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and the name that the call leaves there lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(symbol, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

fn version(kind: LibraryKind, library: &Library) -> Result<String, libloading::Error> {
    let dotted = |code: usize| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
    let (call, mut first, mut second) = (kind.version_call(), 0, 0);
    // SAFETY: the types are those in nvrtc.h, nccl.h and cublasLt.h, and none of the calls needs a GPU.
    unsafe {
        Ok(match kind {
            LibraryKind::Nvrtc => {
                library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(call)?(&mut first, &mut second);
                format!("{first}.{second}")
            }
            LibraryKind::Nccl => {
                library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(call)?(&mut first);
                dotted(first as usize)
            }
            LibraryKind::CublasLt => dotted(library.get::<unsafe extern "C" fn() -> usize>(call)?()),
        })
    }
}
