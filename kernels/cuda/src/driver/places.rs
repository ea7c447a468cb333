//! Lists the folders in which NVIDIA's libraries may lie when they are not on the loader's path.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, fs, iter, thread};

const PYTHON_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_PYTHON_BYTES: u64 = 1 << 16;

/// Lists the most specific folders first. Python is asked only if the iterator gets that far.
///
/// A wheel for CUDA 12 has a folder of its own, named by `wheel`. From 13 on most wheels share one, such as `cu13`.
pub(super) fn folders(wheel: &'static str, majors: &[u32]) -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let chosen = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).flat_map(|root| toolkit(&root));
    let prefixes = own_prefix().into_iter().chain(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable));
    let installed = prefixes.flat_map(move |prefix| {
        let in_wheels = sites(&prefix).into_iter().flat_map(move |site| wheels(&site, wheel, majors));
        in_wheels.chain(toolkit(&prefix))
    });
    let system = entries(Path::new("/usr/local"), "cuda").into_iter().flat_map(|root| toolkit(&root));
    let python = iter::once_with(python_paths).flatten();
    let python = python.flat_map(move |path| [wheels(path, wheel, majors), toolkit(path)].concat());
    chosen.chain(installed).chain(system).chain(python)
}

/// Returns the folder above the program's, as `/usr/local` is for `/usr/local/bin/baton`.
fn own_prefix() -> Option<PathBuf> {
    let prefix = env::current_exe().ok()?.ancestors().nth(2)?.to_owned();
    // Above a program that was unpacked in /tmp, any user could leave a library.
    (fs::metadata(&prefix).ok()?.permissions().mode() & 0o002 == 0).then_some(prefix)
}

fn toolkit(root: &Path) -> Vec<PathBuf> {
    let targets = entries(&root.join("targets"), "").into_iter().map(|target| target.join("lib"));
    [root.join("lib64"), root.join("lib")].into_iter().chain(targets).collect()
}

/// Lists where pip puts packages under a prefix. The first two are for `pip install --target`.
fn sites(prefix: &Path) -> Vec<PathBuf> {
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib), "python3"));
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    [prefix.join("lib/baton"), prefix.to_owned()].into_iter().chain(packages).collect()
}

fn wheels(site: &Path, wheel: &str, majors: &[u32]) -> Vec<PathBuf> {
    // NCCL's file has one name for every version of CUDA, so only its package's name tells them apart.
    let package = format!("nvidia_{wheel}_cu");
    let builds = entries(site, &package);
    let supported = |build: &PathBuf| majors.iter().any(|major| is_named(build, &format!("{package}{major}-")));
    let own = (builds.is_empty() || builds.iter().any(supported)).then(|| format!("nvidia/{wheel}/lib"));
    let shared = entries(&site.join("nvidia"), "cu1").into_iter().rev().map(|folder| folder.join("lib"));
    shared.chain(own.map(|own| site.join(own))).chain([site.join("torch/lib")]).collect()
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Lists a folder's entries whose names begin with `start`, in order.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = all.filter(|path| is_named(path, start)).collect();
    found.sort();
    found
}

/// Returns where `python3` would import PyTorch and its wheels from, and the prefix in which conda keeps their
/// libraries.
fn python_paths() -> &'static [PathBuf] {
    static PATHS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    PATHS.get_or_init(|| {
        let printed = ask_python().unwrap_or_default();
        // The working folder is listed as an empty line.
        printed.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
    })
}

fn ask_python() -> Option<String> {
    let mut command = Command::new("python3");
    command.args(["-c", r"import sys; print(*sys.path, sys.prefix, sep='\n')"]);
    let mut python = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (mut output, (sender, answer)) = (python.stdout.take()?.take(MOST_PYTHON_BYTES), mpsc::sync_channel(1));
    thread::spawn(move || {
        let mut printed = String::new();
        let _ = output.read_to_string(&mut printed).map(|_| sender.send(printed));
    });
    let printed = answer.recv_timeout(PYTHON_TIMEOUT).ok();
    // Python has usually ended by now.
    let _ = python.kill().and_then(|()| python.wait());
    printed
}
