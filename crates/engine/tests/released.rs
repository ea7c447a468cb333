//! Tests that an engine really gives its memory back, and computes the same once it has it again.

use std::process::Command;

use baton_cuda::{CudaBackend, CudaOptions};
use baton_engine::{Checkpoint, Engine, EngineOptions, KvCapacity, MemoryParts, Result, Shard, hold_weights};
use baton_fixtures::generated::GeneratedLlama;
use baton_fixtures::{Driver, Fixture};
use baton_kernels::Backend;
use baton_kv::PageId;
use baton_protocol::Step;
use tempfile::TempDir;

use crate::updates::{behaviour, fresh, successor, update};
use crate::{assert_refused, options};

const WEIGHTS: MemoryParts = MemoryParts { weights: true, kv: false };
const KV: MemoryParts = MemoryParts { weights: false, kv: true };

fn release(driver: &mut Driver, parts: MemoryParts) -> Result<()> {
    driver.on_each(|engine| engine.release_memory(parts)).map(drop)
}

fn resume(driver: &mut Driver, parts: MemoryParts) -> Result<()> {
    driver.on_each(|engine| engine.resume_memory(parts)).map(drop)
}

fn of_engine<T: Send>(driver: &mut Driver, read: impl Fn(&dyn Engine) -> T + Sync) -> T {
    driver.on_each(|engine| Ok(read(engine))).unwrap().remove(0)
}

/// Other tests would disturb what a test measures of its process. So this runs it again alone, and returns true there.
fn is_alone(test: &str) -> bool {
    let is_alone = std::env::var_os("BATON_TEST_ALONE").is_some();
    if !is_alone {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", &format!("released::{test}")]).env("BATON_TEST_ALONE", "1");
        let output = alone.env("STAND_IN_MEMORY_MB", "64").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
    is_alone
}

#[test]
fn released_parts_come_back_without_their_folder_and_adapters_and_updates_work_meanwhile() {
    let (fixture, shared) = (Fixture::named("llama3"), EngineOptions { share_weights: true, ..options() });
    for options in [options(), shared] {
        let first = successor(&fixture.folder);
        let mut driver = Driver::load(first.path(), &options).unwrap();
        let before = fixture.run(&mut driver, 40).unwrap();
        drop(first);
        for _ in 0..2 {
            release(&mut driver, MemoryParts::ALL).unwrap();
        }
        let sequences = fixture.sequences(&mut driver).unwrap();
        assert!(sequences.iter().any(|sequence| sequence.adapter.is_some()));
        assert_refused(driver.step(&Step::default()), "the weights are released");
        resume(&mut driver, WEIGHTS).unwrap();
        assert_refused(driver.step(&Step::default()), "the KV memory is released");
        resume(&mut driver, MemoryParts::ALL).unwrap();
        assert!(driver.score(&sequences, 40).unwrap() == before);

        release(&mut driver, WEIGHTS).unwrap();
        update(&mut driver, &fixture.folder).unwrap();
        assert_eq!(of_engine(&mut driver, |engine| engine.released()), WEIGHTS);
        resume(&mut driver, WEIGHTS).unwrap();
        assert!(driver.score(&sequences, 40).unwrap() == crate::outputs(&fixture, &options).unwrap());
    }
}

#[test]
fn pages_are_not_released_under_a_guard_and_take_none_while_they_are() {
    let mut driver = Driver::load(&Fixture::named("llama3").folder, &options()).unwrap();
    let memory = of_engine(&mut driver, |engine| engine.memory().unwrap());
    let guard = memory.read(PageId(5)).unwrap();
    assert_refused(release(&mut driver, MemoryParts::ALL), "page 5 is in use");
    assert!(of_engine(&mut driver, |engine| engine.released()) == MemoryParts::NONE && memory.write(PageId(0)).is_ok());
    drop(guard);
    release(&mut driver, KV).unwrap();
    assert!(memory.read(PageId(0)).is_err());
}

#[test]
fn the_cpu_gives_its_memory_back_and_neighbours_share_their_weights_again() {
    if !is_alone("the_cpu_gives_its_memory_back_and_neighbours_share_their_weights_again") {
        return;
    }
    let resident_mib = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        (pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096) >> 20
    };
    // The model has 12 MiB of weights.
    let folder = TempDir::new().unwrap();
    GeneratedLlama { hidden: 256, intermediate: 4096, ..GeneratedLlama::tiny(1) }.write(folder.path()).unwrap();
    for share_weights in [false, true] {
        let options = EngineOptions { share_weights, kv: KvCapacity::Bytes(12 << 20), ..options() };
        let mut driver = Driver::load(folder.path(), &options).unwrap();
        let (before, memory) = (behaviour(&mut driver), of_engine(&mut driver, |engine| engine.memory().unwrap()));
        (0..memory.pages() as u32).for_each(|page| memory.write(PageId(page)).unwrap().host_mut().unwrap().fill(1));
        for parts in [KV, WEIGHTS] {
            let held = resident_mib();
            release(&mut driver, parts).unwrap();
            assert!(resident_mib() + 10 <= held, "{parts:?}: from {held} to {} MiB", resident_mib());
        }
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let is_shared = || hold_weights(&checkpoint, Shard::WHOLE, None, None).unwrap().is_some();
        assert!(!is_shared());
        resume(&mut driver, MemoryParts::ALL).unwrap();
        assert!(is_shared() == share_weights && behaviour(&mut driver) == before);
    }
}

#[test]
fn stand_in_a_gpu_gives_its_memory_back_and_resumes_once_there_is_room() {
    if !is_alone("stand_in_a_gpu_gives_its_memory_back_and_resumes_once_there_is_room") {
        return;
    }
    let (options, folder) = (crate::cuda::options(), Fixture::named("gptq_act_order").folder);
    let (mut driver, next) = (Driver::load(&folder, &options).unwrap(), successor(&folder));
    let (before, expected) = (behaviour(&mut driver), fresh(next.path(), &options));
    let mut trainer = CudaBackend::new(&CudaOptions::default()).unwrap();
    let free = |trainer: &CudaBackend| trainer.free_memory().unwrap().unwrap();
    let at_first = free(&trainer);
    release(&mut driver, KV).unwrap();
    let without_pages = free(&trainer);
    assert!(without_pages - at_first >= driver.info().pages * driver.info().layout.page_bytes());
    release(&mut driver, WEIGHTS).unwrap();
    assert!(free(&trainer) > without_pages);
    resume(&mut driver, MemoryParts::ALL).unwrap();
    assert!(free(&trainer) == at_first && behaviour(&mut driver) == before);

    release(&mut driver, MemoryParts::ALL).unwrap();
    for floats in (0..25).rev().map(|power| 1 << power) {
        let _ = trainer.allocate(1, floats);
    }
    update(&mut driver, next.path()).unwrap();
    assert_refused(resume(&mut driver, WEIGHTS), "for weights");
    assert_refused(resume(&mut driver, KV), "for the KV pool");
    assert_eq!(of_engine(&mut driver, |engine| engine.released()), MemoryParts::ALL);
    drop(trainer);
    resume(&mut driver, MemoryParts::ALL).unwrap();
    assert!(behaviour(&mut driver) == expected);
}
