//! The checks of NVIDIA's driver, the libraries that go with it, and each GPU.

use anyhow::Result;
use baton_cuda::Gpu;
use baton_cuda::libraries::{self, LibraryKind};
use indicatif::HumanBytes;

use super::report::Severity::{Note, Problem};
use super::report::{CheckResult, DoctorReport};

const USES_THE_CPU: &str = "Workers here will use the CPU.";

pub fn examine(report: &mut DoctorReport) -> Result<()> {
    let driver = match baton_cuda::find_driver() {
        Ok(driver) => driver,
        Err(error) if baton_cuda::has_driver() => {
            return report.add("cuda", CheckResult::new(Problem, error, USES_THE_CPU));
        }
        Err(error) => {
            let advice =
                format!("{USES_THE_CPU} A GPU needs driver 525 or later, and in a container NVIDIA's runtime.");
            return report.add("cuda", CheckResult::new(Note, error, advice));
        }
    };
    let (major, minor) = driver.version;
    report.add("cuda", CheckResult::good(format!("a driver for CUDA {major}.{minor}")))?;
    for (subject, kind, severity, without_it) in [
        ("nvrtc", LibraryKind::Nvrtc, Problem, USES_THE_CPU),
        ("cublaslt", LibraryKind::CublasLt, Note, "Baton's own kernels will compute every product."),
        ("nccl", LibraryKind::Nccl, Note, "Only --tp has a use for it."),
    ] {
        let finding = match libraries::open(kind) {
            Ok(found) => CheckResult::good(format!("{} at {}", found.version, found.path.display())),
            Err(error) => CheckResult::new(severity, error, without_it),
        };
        report.add(subject, finding)?;
    }
    driver.gpus.iter().enumerate().try_for_each(|(index, found)| report.add(&format!("gpu {index}"), gpu(found)))
}

fn gpu(gpu: &Gpu) -> CheckResult {
    // A missing NVRTC has been reported.
    let compiles = || libraries::open(LibraryKind::Nvrtc).map_or(Ok(()), |_| baton_cuda::check_compiler(gpu));
    match gpu.check().and_then(|()| compiles()) {
        Ok(()) => {
            CheckResult::good(format!("{}, sm_{}, {}", gpu.name, gpu.capability, HumanBytes(gpu.memory_bytes as u64)))
        }
        Err(error) => CheckResult::new(Problem, error, "A worker that is given this GPU will use the CPU."),
    }
}
