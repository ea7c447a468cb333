//! Tests the device's pages as a cache of the arena, steps in flight, and groups.

use std::sync::{Barrier, Mutex};

use baton_cuda::CudaOptions;
use baton_kernels::{PageWork, View};
use baton_kv::KvMemory;

use crate::attention::{Chunk, SHORT, TOLERANCE, contents, outputs};
use crate::gpu::{assert_near, cpu, gpu, open, options};
use crate::rig::{Rig, bits};

const NO_WORK: PageWork = PageWork { arrived: &[], copies: &[], sequences: &[] };

fn overwrite(arena: &KvMemory, bytes: &[u8]) {
    assert_eq!(bytes.len(), arena.bytes());
    // SAFETY: the range is the whole arena, and no step is running.
    unsafe { arena.base().copy_from(bytes.as_ptr(), bytes.len()) };
}

/// One back end computes a prompt. The other, whose pool holds an older text in the same pages, is handed the arena,
/// forks the sequence, and goes on with both.
pub fn hand_over(mut prefill: Rig, mut decode: Rig) -> (Vec<f32>, Vec<u8>) {
    let (computed, arena) = (SHORT.attach(&mut prefill, 4), SHORT.attach(&mut decode, 8));
    SHORT.step(&mut prefill, NO_WORK, &[SHORT.chunk(0, 0..37)]);
    SHORT.step(&mut decode, NO_WORK, &[Chunk { text: 2, ..SHORT.chunk(0, 0..48) }]);
    overwrite(&arena, &contents(&computed));

    let (original, mut fork) = (SHORT.chunk(0, 37..39), SHORT.chunk(1, 37..38));
    fork.pages[..2].copy_from_slice(&original.pages[..2]);
    let (arrived, copies) = (original.pages.clone(), [(original.pages[2], fork.pages[2])]);
    let found = SHORT.step(&mut decode, PageWork { arrived: &arrived, copies: &copies, ..NO_WORK }, &[original, fork]);
    (found, contents(&arena))
}

#[test]
fn pages_pass_between_gpus_and_cpus() {
    let (expected, pages) = hand_over(cpu(), cpu());
    for (case, prefill, decode) in
        [("GPU to CPU", gpu(), cpu()), ("CPU to GPU", cpu(), gpu()), ("GPU to GPU", gpu(), gpu())]
    {
        let found = hand_over(prefill, decode);
        assert_near(&found.0, &expected, TOLERANCE, case);
        assert!(found.1 == pages, "{case} leaves other pages");
    }
}

#[test]
fn an_arena_larger_than_the_pool_is_a_host_tier() {
    let run = |resident_pages| {
        let mut rig = gpu();
        SHORT.attach(&mut rig, resident_pages);
        let turns = [0..21, 21..22, 22..53]
            .into_iter()
            .flat_map(|part| (0..3).map(move |text| SHORT.chunk(text, part.clone())));
        turns.flat_map(|chunk| bits(&SHORT.step(&mut rig, NO_WORK, &[chunk]))).collect::<Vec<_>>()
    };
    assert!(run(SHORT.pages()) == run(3 * SHORT.pages()));
}

#[test]
fn a_step_that_the_pool_cannot_hold_is_refused_and_leaves_no_trace() {
    let (mut rig, chunk) = (gpu(), SHORT.chunk(0, 0..48));
    SHORT.attach(&mut rig, 2);
    let expected = SHORT.step(&mut rig, NO_WORK, &[SHORT.chunk(0, 0..20)]);
    SHORT.step(&mut rig, NO_WORK, &[SHORT.chunk(1, 0..32)]);
    let tables = [chunk.pages[..].into()];
    let sequences = &[baton_kernels::SequenceRows::new(0, 48, &tables)];
    assert!(rig.begin(PageWork { sequences, ..NO_WORK }).unwrap_err().to_string().contains("more pages than"));
    assert!(expected.ends_with(&SHORT.step(&mut rig, NO_WORK, &[SHORT.chunk(0, 19..20)])));
}

#[test]
fn steps_in_flight_allocate_nothing_and_synchronize_once_each() {
    let expected = SHORT.whole(&mut gpu()).0;
    let mut rig = gpu();
    let (buffer, arena) = (SHORT.buffer(&mut rig, 16), SHORT.attach(&mut rig, SHORT.pages()));
    let (stand_in, mut found) = (baton_cuda_stand_in::load(), Vec::new());
    let before = stand_in.map(|driver| driver.counters());

    for (step, positions) in [0..13, 13..29, 29..30, 30..46, 46..53].into_iter().enumerate() {
        if step == rig.depth() {
            assert!(rig.begin(NO_WORK).unwrap_err().to_string().contains("already in flight"));
            // The stand-in has run nothing yet.
            assert!(stand_in.is_none() || contents(&arena).iter().all(|&byte| byte == 0xff));
        }
        if step >= rig.depth() {
            found.extend(outputs(&mut rig));
        }
        SHORT.attend(&mut rig, buffer, NO_WORK, &[SHORT.chunk(0, positions)]);
        rig.submit().unwrap();
    }
    (0..rig.depth()).for_each(|_| found.extend(outputs(&mut rig)));

    assert!(found == expected);
    if let Some((before, after)) = before.zip(stand_in.map(|driver| driver.counters())) {
        assert_eq!((after.allocations - before.allocations, after.synchronizations - before.synchronizations), (0, 5));
    }
}

#[test]
fn free_memory_stays_within_the_share() {
    let mut rig = open(&CudaOptions { memory_share: 0.25, ..options() });
    let (total, before) = (baton_cuda::probe().unwrap().gpus[0].memory_bytes, rig.free_memory().unwrap().unwrap());
    assert!((total / 8..total / 4).contains(&before));
    rig.allocate(1000, 1000).unwrap();
    assert_eq!(rig.free_memory().unwrap(), Some(before - 4_000_000));
}

#[test]
fn ranks_gather_columns_in_either_type() {
    let options = options();
    let ranks = baton_cuda::probe().unwrap().gpus.len().min(3);
    let (id, turn) = (Mutex::new(Vec::new()), Barrier::new(ranks));
    let (ragged, even) = ([0..21_001, 21_001..21_008, 21_008..21_008], [0..20, 20..40, 40..60]);
    let run = |rank: usize| {
        let mut rig = open(&CudaOptions { gpu: rank, ..options.clone() });
        let mut broadcast = |bytes: &mut [u8]| {
            if rank == 0 {
                *id.lock().unwrap() = bytes.to_vec();
            }
            turn.wait();
            bytes.copy_from_slice(&id.lock().unwrap());
            Ok(())
        };
        assert!(rig.join(rank, ranks, &mut broadcast).unwrap());
        // In the first, the widest part makes the rows go in several batches. The last is gathered where it lies.
        for (parts, rows, is_bf16) in [(&ragged, 140, false), (&ragged, 2, true), (&even, 5, true), (&even, 1, true)] {
            let (parts, columns) = (&parts[..ranks], parts[ranks - 1].end);
            let whole: Vec<f32> = (0..rows * columns).map(|index| (index % 251) as f32).collect();
            let view = View { is_bf16, ..rig.allocate(rows, columns).unwrap() };
            let own = whole.chunks(columns).flat_map(|row| &row[parts[rank].clone()]).copied().collect::<Vec<_>>();
            rig.write(&own, view.columns(parts[rank].clone())).unwrap();
            rig.all_gather(view, parts).unwrap();
            assert!(rig.get(view) == whole, "rank {rank}, {rows} rows of {parts:?}");
        }
    };
    std::thread::scope(|scope| (0..ranks).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}
