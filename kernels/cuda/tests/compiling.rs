use std::fs;

use baton_cuda::Options;

use crate::gpu::{gpu, open, options};

#[test]
fn every_kernel_compiles_without_spills() {
    baton_cuda_stand_in::load();
    for capability in [80, 89, 90] {
        let log = baton_cuda::compile(capability).unwrap().log;
        let kernels = log.matches(&format!("for 'sm_{capability}'")).count();
        let clean = log.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads").count();
        assert!(kernels >= 24 && clean == kernels && !log.contains("warning"), "sm_{capability}: {log}");
    }
}

#[test]
fn a_gpu_that_nvrtc_does_not_know_is_one_line() {
    baton_cuda_stand_in::load();
    let message = baton_cuda::compile(990).err().unwrap().to_string();
    assert!(message.contains("architecture") && !message.contains('\n'), "{message}");
}

#[test]
fn cached_kernels_are_reused_unless_damaged() {
    let (folder, shared) = (tempfile::tempdir().unwrap(), options());
    let own = Options { cache: Some(folder.path().into()), ..options() };
    let arithmetic = gpu().arithmetic();
    let fingerprint = arithmetic.rsplit('/').next().unwrap();
    let mut files = fs::read_dir(shared.cache.unwrap()).unwrap().flatten();
    let cached = files.find(|file| file.file_name().to_string_lossy().contains(fingerprint)).unwrap();
    let (file, good) = (folder.path().join(cached.file_name()), fs::read(cached.path()).unwrap());
    let inode = || std::os::unix::fs::MetadataExt::ino(&fs::metadata(&file).unwrap());

    fs::write(&file, &good).unwrap();
    let first = inode();
    open(&own);
    assert_eq!(inode(), first);

    fs::write(&file, &good[..good.len() / 2]).unwrap();
    open(&own);
    assert!(fs::read(&file).unwrap() == good);
}
