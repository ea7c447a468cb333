//! Finding NVIDIA's libraries with nothing but the driver on the loader's path. NVRTC is NVIDIA's own, from its wheels.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use baton_cuda_stand_in::{libraries, nvrtc_wheel};
use baton_tests::{Host, Model, Program, Router};
use tempfile::TempDir;

use crate::doctor::finding;

const SITE: &str = "lib/python3.12/site-packages";

/// A machine with the stand-in driver, and `baton` in the prefix `own`.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        // Beside the binary, so that it can be linked.
        let machine = Self(TempDir::new_in(libraries()).unwrap());
        symlink(libraries().join("libcuda.so"), machine.folder("driver").join("libcuda.so")).unwrap();
        let (built, own) = (Program::baton_path(), machine.folder("own/bin").join("baton"));
        fs::hard_link(&built, &own).or_else(|_| fs::copy(&built, &own).map(drop)).unwrap();
        machine.program("python3", "exit 1");
        machine
    }

    fn folder(&self, name: &str) -> PathBuf {
        let folder = self.0.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// Puts a shell script on the path.
    fn program(&self, name: &str, script: &str) {
        // A child writes it: a file that this process had open for writing could be busy when it is run.
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        let path = self.folder("path").join(name);
        assert!(Command::new("sh").args(["-c", write]).arg(path).arg(script).status().unwrap().success());
    }

    /// Returns the folder that NVRTC is then in.
    fn install_nvrtc(&self, major: u32, site: &str) -> PathBuf {
        let inside = if major == 12 { "nvidia/cuda_nvrtc/lib" } else { "nvidia/cu13/lib" };
        self.link_all(&nvrtc_wheel(major).join(inside), &format!("{site}/{inside}"))
    }

    fn link_all(&self, from: &Path, to: &str) -> PathBuf {
        let to = self.folder(to);
        for file in fs::read_dir(from).unwrap().flatten() {
            symlink(file.path(), to.join(file.file_name())).unwrap();
        }
        to
    }

    /// A library that can only tell its version.
    fn pose(&self, folder: &str, file: &str, source: &str) -> PathBuf {
        let (path, source_file) = (self.folder(folder).join(file), self.folder("sources").join("version.c"));
        fs::write(&source_file, source).unwrap();
        assert!(Command::new("gcc").args(["-shared", "-o"]).args([&path, &source_file]).status().unwrap().success());
        path
    }

    fn baton(&self, subcommand: &str, driver: u32) -> Program {
        let path = format!("{}:{}", self.folder("path").display(), std::env::var("PATH").unwrap());
        let program = Program::new(self.folder("own/bin").join("baton")).arg(subcommand).env("PATH", path);
        let program = program.env("LD_LIBRARY_PATH", self.folder("driver")).env("STAND_IN_DEVICES", "1");
        let program = program.env("STAND_IN_DRIVER_VERSION", (driver * 1000).to_string());
        ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].iter().fold(program, |all, name| all.env(name, ""))
    }
}

async fn bare_machine() -> Machine {
    let machine = Machine::new();
    let (_, output) = machine.baton("doctor", 13).output().await;
    let is_bare = [" nvrtc ", " cublaslt ", " nccl "].iter().all(|name| !finding(&output, name).0.starts_with("ok"));
    assert!(is_bare, "these tests need a machine without CUDA, so pass `--skip libraries::` here: {output}");
    machine
}

/// The doctor also compiles for the GPU, which NVRTC cannot do without its builtins.
async fn assert_finds_nvrtc(doctor: Program, version: &str, folder: &Path) {
    let (status, output) = doctor.output().await;
    let expected = format!("{version} at {}/libnvrtc.so.{}", folder.display(), &version[..2]);
    assert!(status.success() && finding(&output, " nvrtc ").0.ends_with(&expected), "no {expected} in {output}");
    assert!(finding(&output, " gpu 0 ").0.starts_with("ok"), "{output}");
}

#[tokio::test]
async fn nvrtc_12_and_13_are_found_in_toolkits_and_wheels() {
    for (major, version) in [(12, "12.9"), (13, "13.0")] {
        let machine = bare_machine().await;
        let doctor = || machine.baton("doctor", major);
        let wheel = machine.install_nvrtc(major, &format!("venv/{SITE}"));
        assert_finds_nvrtc(doctor().env("VIRTUAL_ENV", machine.folder("venv")), version, &wheel).await;
        for (variable, inside) in
            [("CUDA_HOME", "lib64"), ("CUDA_PATH", "targets/x86_64-linux/lib"), ("CONDA_PREFIX", "lib")]
        {
            let toolkit = machine.link_all(&wheel, &format!("{variable}/{inside}"));
            assert_finds_nvrtc(doctor().env(variable, machine.folder(variable)), version, &toolkit).await;
        }
        // Each of these comes before the last.
        for site in [&format!("own/{SITE}"), "own/lib/baton"] {
            let wheel = machine.install_nvrtc(major, site);
            assert_finds_nvrtc(doctor(), version, &wheel).await;
        }
    }
}

#[tokio::test]
async fn pytorchs_libraries_are_found_without_importing_it() {
    let machine = bare_machine().await;
    let nvrtc = machine.install_nvrtc(13, "site");
    let cublas =
        machine.pose("site/nvidia/cu13/lib", "libcublasLt.so.13", "long cublasLtGetVersion() { return 130102; }");
    let nccl =
        machine.pose("site/nvidia/nccl/lib", "libnccl.so.2", "int ncclGetVersion(int* v) { *v = 22809; return 0; }");
    machine.folder("site/nvidia_nccl_cu13-2.28.9.dist-info");
    fs::write(machine.folder("site/torch").join("__init__.py"), "raise SystemExit(1)").unwrap();
    fs::remove_file(machine.folder("path").join("python3")).unwrap();
    let doctor = |driver| machine.baton("doctor", driver).env("PYTHONPATH", machine.folder("site"));

    assert_finds_nvrtc(doctor(13), "13.0", &nvrtc).await;
    let (_, output) = doctor(13).output().await;
    assert!(finding(&output, " cublaslt ").0.ends_with(&format!("13.1.2 at {}", cublas.display())), "{output}");
    assert!(finding(&output, " nccl ").0.ends_with(&format!("2.28.9 at {}", nccl.display())), "{output}");

    let (_, output) = doctor(12).output().await;
    assert!(!output.contains(machine.folder("site").to_str().unwrap()), "CUDA 13 needs a newer driver: {output}");
}

#[tokio::test]
async fn the_newest_that_suits_the_driver_and_the_gpu_is_taken() {
    let machine = bare_machine().await;
    let [old, new] = [12, 13].map(|major| machine.install_nvrtc(major, "own/lib/baton"));
    assert_finds_nvrtc(machine.baton("doctor", 13), "13.0", &new).await;
    assert_finds_nvrtc(machine.baton("doctor", 12), "12.9", &old).await;

    // CUDA 13 calls this GPU sm_110.
    let doctor = |capability| machine.baton("doctor", 13).env("STAND_IN_CAPABILITY", capability);
    assert_finds_nvrtc(doctor("101"), "12.9", &old).await;
    let (status, output) = doctor("990").output().await;
    assert!(!status.success() && finding(&output, " gpu 0 ").0.contains("install a newer one"), "{output}");
}

#[tokio::test]
async fn python_is_asked_last_and_cannot_hold_up_the_start() {
    let machine = bare_machine().await;
    let asked = machine.folder("python").join("asked");
    machine.program("python3", &format!("touch '{}'; exec sleep 1000", asked.display()));
    machine.install_nvrtc(12, "own/lib/baton");
    machine.pose("own/lib/baton/nvidia/nccl/lib", "libnccl.so.2", "int ncclGetVersion(int* v) { return *v = 0; }");
    let cublas = "long cublasLtGetVersion() { return 120901; }";
    let cublas = machine.pose("own/lib/baton/nvidia/cublas/lib", "libcublasLt.so.12", cublas);
    let (_, output) = machine.baton("doctor", 12).output().await;
    assert!(finding(&output, " cublaslt ").0.contains("12.9.1 at") && !asked.exists(), "{output}");

    fs::write(cublas, "damaged").unwrap();
    let (status, output) = machine.baton("doctor", 12).output().await;
    let (line, _) = finding(&output, " cublaslt ");
    assert!(status.success() && line.starts_with("note") && line.contains("lib/libcublasLt.so.12: "), "{output}");
    assert!(asked.exists());
}

#[tokio::test]
async fn a_folder_that_anyone_can_write_to_is_not_searched() {
    let machine = bare_machine().await;
    machine.install_nvrtc(12, "own/lib/baton");
    fs::set_permissions(machine.folder("own"), fs::Permissions::from_mode(0o1777)).unwrap();
    let (_, output) = machine.baton("doctor", 12).output().await;
    assert!(finding(&output, " nvrtc ").0.starts_with("PROBLEM"), "{output}");
}

#[tokio::test]
async fn without_nvrtc_the_cpu_serves_and_the_cure_suits_the_driver() {
    let machine = bare_machine().await;
    let model = Model::tiny();
    for (driver, cure) in [(12, "pip install nvidia-cuda-nvrtc-cu12"), (13, "pip install 'nvidia-cuda-nvrtc==13.*'")] {
        let router = Router::spawn(Host::LOOPBACK, machine.baton("serve", driver).arg(model.path()));
        router.answers("/ready").await;
        crate::cuda::assert_warns_of_the_cpu(&router, &["NVRTC is not installed", cure]).await;
    }
}
