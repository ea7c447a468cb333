//! Compiles the kernels with NVRTC.

use std::fs;

use baton_cuda::CudaOptions;

use crate::gpu::{gpu, open, options};

#[test]
fn a_gpu_that_nvrtc_does_not_know_is_one_line() {
    baton_cuda_stand_in::load();
    let message = baton_cuda::compile(990).err().unwrap().to_string();
    assert!(message.contains("architecture") && !message.contains('\n'), "{message}");
}

#[test]
fn cached_kernels_are_reused_unless_damaged() {
    let (folder, shared) = (tempfile::tempdir().unwrap(), options());
    let own = CudaOptions { cache: Some(folder.path().into()), ..options() };
    let arithmetic = gpu().arithmetic();
    let fingerprint = arithmetic.rsplit('/').next().unwrap();
    let files = fs::read_dir(shared.cache.unwrap()).unwrap().flatten();
    for cached in files.filter(|file| file.file_name().to_string_lossy().contains(fingerprint)) {
        fs::copy(cached.path(), folder.path().join(cached.file_name())).unwrap();
    }
    let mut copies = fs::read_dir(folder.path()).unwrap().flatten().map(|file| file.path());
    let file = copies.find(|path| path.to_string_lossy().ends_with("matmul_bf16.cubin")).unwrap();
    let (good, inode) =
        (fs::read(&file).unwrap(), || std::os::unix::fs::MetadataExt::ino(&fs::metadata(&file).unwrap()));

    let first = inode();
    open(&own);
    assert_eq!(inode(), first);

    fs::write(&file, &good[..good.len() / 2]).unwrap();
    open(&own);
    assert!(fs::read(&file).unwrap() == good);
}
