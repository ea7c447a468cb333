//! Tests the device's pages as transfers and storage reach them, and the block tables that steps reach them through.

use std::ops::Range;

use baton_cuda::CudaOptions;
use baton_kernels::PageWork;
use baton_kv::{DeviceMemory, PageId};
use rand::RngExt;

use crate::attention::{CASES, Chunk, SHORT, TOLERANCE, WINDOWED, contents, overwrite};
use crate::gpu::{assert_near, cpu, cramped_gpu, gpu, open, options};
use crate::rig::{Rig, bits, seeded};

/// One back end computes a prompt. The other, whose pool holds an older text in the same pages, is handed the pages,
/// forks the sequence, and goes on with both.
fn hand_over(mut prefill: Rig, mut decode: Rig) -> (Vec<f32>, Vec<u8>) {
    let (computed, memory) = (SHORT.attach(&mut prefill), SHORT.attach(&mut decode));
    SHORT.step(&mut prefill, PageWork::default(), &[SHORT.chunk(0, 0..37)]);
    SHORT.step(&mut decode, PageWork::default(), &[Chunk { text: 2, ..SHORT.chunk(0, 0..48) }]);
    overwrite(&memory, &contents(&computed));

    let (original, mut fork) = (SHORT.chunk(0, 37..39), SHORT.chunk(1, 37..38));
    fork.pages[..2].copy_from_slice(&original.pages[..2]);
    let copies = &[(original.pages[2], fork.pages[2])];
    let found = SHORT.step(&mut decode, PageWork { copies, sequences: &[] }, &[original, fork]);
    (found, contents(&memory))
}

#[test]
fn pages_pass_between_gpus_and_cpus() {
    let (expected, pages) = hand_over(cpu(), cpu());
    for (case, prefill, decode) in
        [("GPU to CPU", gpu(), cpu()), ("CPU to GPU", cpu(), gpu()), ("GPU to GPU", gpu(), cramped_gpu())]
    {
        let found = hand_over(prefill, decode);
        assert_near(&found.0, &expected, TOLERANCE, case);
        assert!(found.1 == pages, "{case} leaves other pages");
    }
}

/// Writes ragged ranges of `within`, reads them back in reverse, and compares their checksums with the host's.
fn copy_and_check(device: &dyn DeviceMemory, within: Range<usize>, seed: u64) {
    let (rng, mut ranges, mut next) = (&mut seeded(seed), Vec::new(), within.start);
    for words in [1, 127, 0, 128, 129, 3, 700] {
        next += 8 * rng.random_range(0..2usize);
        ranges.push(next..next + 8 * words);
        next += 8 * words;
    }
    assert!(next <= within.end);
    let parts: Vec<Vec<u8>> = ranges.iter().map(|range| range.clone().map(|_| rng.random()).collect()).collect();
    let (reversed, mut found): (Vec<_>, _) = (ranges.iter().rev().cloned().collect(), parts.concat());
    found.fill(0);
    // SAFETY: no step runs, and each thread has its own part of the pool.
    let checksums = unsafe {
        device.upload(&parts.concat(), &ranges).unwrap();
        device.download(&reversed, &mut found).unwrap();
        device.checksums(&ranges).unwrap()
    };
    assert!(found.iter().eq(parts.iter().rev().flatten()));
    assert_eq!(checksums, Vec::from_iter(parts.iter().map(|part| crc_fast::crc64_nvme(part))));
}

#[test]
fn more_threads_than_lanes_copy_and_check_ranges_through_a_small_ring() {
    for mut rig in [gpu(), cramped_gpu()] {
        let memory = SHORT.attach(&mut rig);
        let (device, share) = (&**memory.device().unwrap(), memory.bytes() / 6);
        std::thread::scope(|scope| {
            for part in 0..6 {
                scope.spawn(move || copy_and_check(device, part * share..(part + 1) * share, part as u64));
            }
        });
        let past = memory.bytes() - 8..memory.bytes() + 8;
        // SAFETY: the call is refused.
        let refused = unsafe { device.download(std::slice::from_ref(&past), &mut [0; 16]) }.unwrap_err();
        assert!(refused.to_string().contains("outside the KV pool"), "{refused}");
    }
}

#[test]
fn stand_in_remote_writes_are_flushed_only_where_the_device_does_not_order_them() {
    let (options, stand_in) = (options(), baton_cuda_stand_in::load().expect("this needs the stand-in"));
    let flushes = [0, 1].map(|gpu| {
        let (memory, before) = (SHORT.attach(&mut open(&CudaOptions { gpu, ..options.clone() })), stand_in.counters());
        memory.device().unwrap().flush_remote_writes().unwrap();
        stand_in.counters().rdma_flushes - before.rdma_flushes
    });
    assert_eq!(flushes, [1, 0]);
}

#[test]
fn a_page_that_has_left_the_window_is_never_read() {
    let defining = CudaOptions { variants: Some(Vec::new()), ..options() };
    for (case, window) in WINDOWED {
        for (mut rig, stride) in [(gpu(), 1), (cramped_gpu(), 2), (open(&defining), 3)] {
            let (whole, memory) = case.whole(&mut rig);
            let (whole, width) = (bits(&whole), whole.len() / case.tokens);
            for start in (window..case.tokens).step_by(stride * case.tokens / 14) {
                let end = case.tokens.min(start + if start % 3 == 0 { 20 } else { 1 });
                let chunk = Chunk { first: (start + 1 - window) / 16, ..case.chunk(0, start..end) };
                for &page in &chunk.pages[..chunk.first] {
                    memory.write(page).unwrap().copy_from(0, &vec![0xff; memory.layout().page_bytes()]).unwrap();
                }
                let found = bits(&case.step(&mut rig, PageWork::default(), &[chunk]));
                assert!(found == whole[start * width..end * width], "tokens {start}..{end} of {case:?}");
            }
        }
    }
}

#[test]
fn a_table_that_lacks_a_page_of_the_window_or_leaves_the_pool_is_refused() {
    let (case, mut rig) = (CASES[3], gpu());
    let (whole, _) = case.whole(&mut rig);
    let (buffer, last) = (case.buffer(&mut rig, 1), || case.chunk(0, 299..300));
    let mut outside = last();
    outside.pages[3] = PageId(1000);
    for (chunk, naming) in [(Chunk { first: 17, ..last() }, "before its block table"), (outside, "page 1000")] {
        let error = case.attend(&mut rig, buffer, PageWork::default(), &[chunk]).unwrap_err();
        assert!(error.to_string().contains(naming), "{error}");
        assert!(whole.ends_with(&case.step(&mut rig, PageWork::default(), &[last()])));
    }
}

#[test]
fn tables_stay_right_as_they_grow_change_and_are_dropped() {
    let (case, rng) = (SHORT, &mut seeded(6));
    // This buffer holds three tables at first.
    let mut rig = cramped_gpu();
    let (whole, memory) = case.whole(&mut rig);
    let (mut pages, width) = (case.chunk(0, 0..0).pages, whole.len() / case.tokens);
    for _ in 0..40 {
        // A page moves, as when a sequence adopts another's copy of it, and its old place is spoiled.
        let number = rng.random_range(0..pages.len());
        let (old, new) = (pages[number], PageId(pages[number].0 / 3 * 3 + (pages[number].0 + 1) % 3));
        memory.write(new).unwrap().copy_from(0, &memory.read(old).unwrap().to_vec().unwrap()).unwrap();
        memory.write(old).unwrap().copy_from(0, &vec![0xff; memory.layout().page_bytes()]).unwrap();
        pages[number] = new;

        let starts = [rng.random_range(0..26), rng.random_range(26..case.tokens)];
        let chunks = starts.map(|at| Chunk {
            sequence: rng.random_range(0..12),
            pages: pages[..=at / 16].to_vec(),
            ..case.chunk(0, at..at + 1)
        });
        let expected = starts.map(|at| bits(&whole[at * width..][..width])).concat();
        assert!(bits(&case.step(&mut rig, PageWork::default(), &chunks)) == expected, "at {starts:?}");
    }
}
