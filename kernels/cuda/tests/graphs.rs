//! Tests which steps share a graph, on one GPU and in a group.

use std::sync::{Barrier, Mutex};

use baton_cuda::CudaOptions;
use baton_kernels::{PageWork, Result};

use crate::attention::{CASES, SHORT, outputs};
use crate::gpu::{cramped_gpu, gpu, open, options};
use crate::rig::{Rig, bits};

fn graph_counts() -> Option<[u64; 2]> {
    baton_cuda_stand_in::load().map(|stand_in| stand_in.counters()).map(|it| [it.captures, it.graph_launches])
}

#[test]
fn one_graph_serves_many_positions_until_its_tasks_outgrow_it() {
    for (mut rig, is_roomy) in [(gpu(), true), (cramped_gpu(), false)] {
        let case = CASES[1];
        let (whole, buffer) = (bits(&case.whole(&mut rig).0), case.buffer(&mut rig, 2));
        let (width, before) = (whole.len() / case.tokens, graph_counts());
        rig.expect_repeats(true);
        // The two rows see 2, 3 or 4 segments in all, then 5 or 6, and then 3 again.
        for positions in [[3, 255], [4, 256], [300, 511], [301, 512], [513, 530], [302, 514], [5, 257]] {
            case.attend(&mut rig, buffer, PageWork::default(), &positions.map(|at| case.chunk(0, at..at + 1))).unwrap();
            rig.submit().unwrap();
            let expected = positions.map(|at| &whole[at * width..][..width]).concat();
            assert!(bits(&outputs(&mut rig)) == expected, "at {positions:?}");
        }
        if let Some((before, after)) = before.zip(graph_counts()).filter(|_| is_roomy) {
            assert_eq!([after[0] - before[0], after[1] - before[1]], [2, 5]);
        }
    }
}

#[test]
fn a_step_with_another_argument_is_not_replayed() {
    let mut rig = gpu();
    SHORT.attach(&mut rig);
    rig.expect_repeats(true);
    let (input, output) = (rig.allocate(1, 1).unwrap(), rig.allocate(1, 1).unwrap());
    for (value, scale) in (1..).zip([2.0, 2.0, 2.0, 3.0, 2.0, 3.0, 3.0]) {
        rig.begin(PageWork::default()).unwrap();
        rig.write(&[value as f32], input).unwrap();
        rig.copy(input, scale, output).unwrap();
        rig.submit().unwrap();
        rig.complete().unwrap();
        assert_eq!(rig.get(output), [value as f32 * scale]);
    }
}

/// Opens a GPU for each of the options, joins them in a group, and has each do the work on a thread of its own.
pub fn in_group<T: Send>(options: &[CudaOptions], work: impl Fn(usize, Rig) -> T + Sync) -> Vec<T> {
    let (id, turn) = (Mutex::new(Vec::new()), Barrier::new(options.len()));
    let run = &|rank: usize| {
        let mut rig = open(&CudaOptions { gpu: rank, ..options[rank].clone() });
        let mut broadcast = |bytes: &mut [u8]| {
            if rank == 0 {
                *id.lock().unwrap() = bytes.to_vec();
            }
            turn.wait();
            bytes.copy_from_slice(&id.lock().unwrap());
            Ok(())
        };
        assert!(rig.join(rank, options.len(), &mut broadcast).unwrap());
        work(rank, rig)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..options.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Gathers in three steps, and returns how many of them were replayed.
fn gather_thrice(rank: usize, mut rig: Rig, repeats: bool) -> Result<u64> {
    SHORT.attach(&mut rig);
    rig.expect_repeats(repeats);
    let view = rig.allocate(1, 2)?;
    for step in [10.0, 20.0, 30.0] {
        rig.begin(PageWork::default())?;
        rig.write(&[step + rank as f32], view.columns(rank..rank + 1))?;
        rig.all_gather(view, &[0..1, 1..2])?;
        rig.submit()?;
        rig.complete()?;
        assert_eq!(rig.get(view), [step, step + 1.0]);
    }
    Ok(graph_counts().expect("this needs the stand-in")[1])
}

#[test]
fn stand_in_ranks_use_graphs_only_if_all_will_capture_alike() {
    let replays = |other| in_group(&[options(), other], |rank, rig| gather_thrice(rank, rig, true).unwrap());
    assert_eq!(replays(options()), [2, 2]);
    assert_eq!(replays(CudaOptions { graphs: false, ..options() }), [0, 0]);
    assert_eq!(replays(CudaOptions { staging_bytes: Some(4096), ..options() }), [0, 0]);
}

#[test]
fn stand_in_a_gather_that_only_one_rank_captures_fails() {
    let outcomes = in_group(&[options(), options()], |rank, rig| gather_thrice(rank, rig, rank == 0));
    assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
}

#[test]
fn stand_in_a_group_whose_capture_is_refused_names_the_flag() {
    for error in in_group(&[options(), options()], |rank, rig| {
        baton_cuda_stand_in::load().expect("this needs the stand-in").refuse_graphs(true);
        gather_thrice(rank, rig, true).unwrap_err()
    }) {
        assert!(error.to_string().contains("--no-cuda-graphs"), "{error}");
    }
}
