//! Tests steps in flight, and groups.

use baton_cuda::CudaOptions;
use baton_kernels::{PageWork, View};

use crate::attention::{SHORT, contents, outputs};
use crate::gpu::{gpu, open, options};
use crate::graphs::in_group;

const NO_WORK: PageWork = PageWork { copies: &[], sequences: &[] };

#[test]
fn steps_in_flight_allocate_nothing_and_synchronize_once_each() {
    let expected = SHORT.whole(&mut gpu()).0;
    let mut rig = gpu();
    let (buffer, memory) = (SHORT.buffer(&mut rig, 16), SHORT.attach(&mut rig));
    let (stand_in, mut found) = (baton_cuda_stand_in::load(), Vec::new());
    let before = stand_in.map(|driver| driver.counters());

    for (step, positions) in [0..13, 13..29, 29..30, 30..46, 46..53].into_iter().enumerate() {
        if step == rig.depth() {
            assert!(rig.begin(NO_WORK).unwrap_err().to_string().contains("already in flight"));
            // The stand-in has run no step yet, and a copy of pages waits for none.
            let pages = std::thread::scope(|scope| scope.spawn(|| contents(&memory)).join().unwrap());
            assert!(stand_in.is_none() || pages.iter().all(|&byte| byte == 0xff));
        }
        if step >= rig.depth() {
            found.extend(outputs(&mut rig));
        }
        SHORT.attend(&mut rig, buffer, NO_WORK, &[SHORT.chunk(0, positions)]).unwrap();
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
    let (ragged, even) = ([0..21_001, 21_001..21_008, 21_008..21_008], [0..20, 20..40, 40..60]);
    in_group(&vec![options; ranks], |rank, mut rig| {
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
    });
}
