//! The size cap, sharing, and disks that fail or hang.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use baton_store::{StoreConfig, StoreEvent};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::client::{Client, ENTRY_BYTES, LONG, PAGE_BYTES, eventually, named};
use crate::places::{Folder, Place};

fn holding(entries: u64) -> Folder {
    Folder { max_bytes: entries * ENTRY_BYTES, ..Folder::new() }
}

fn present(folder: &Folder) -> Vec<u8> {
    (0..=u8::MAX).filter(|&page| folder.path(page).exists()).collect()
}

/// Opening the entry then blocks until somebody writes to it, as on a disk that hangs.
fn make_hang(folder: &Folder, page: u8) {
    fs::remove_file(folder.path(page)).unwrap();
    mkfifoat(CWD, folder.path(page), Mode::RUSR | Mode::WUSR).unwrap();
}

#[test]
fn the_least_recently_used_entries_go_and_other_files_stay() {
    let folder = holding(10);
    let client = folder.client();
    client.save(0..10);
    let foreign = folder.path(2).with_file_name("notes.txt");
    fs::write(&foreign, [0; 5000]).unwrap();
    client.load(0..1);
    client.save(1..2);
    client.save(10..11);
    assert_eq!(present(&folder), [0, 1, 4, 5, 6, 7, 8, 9, 10]);
    assert!(foreign.exists());
}

#[test]
fn a_prefix_that_was_touched_from_its_end_loses_its_end_first() {
    let folder = holding(10);
    let client = folder.client();
    client.save(0..10);
    assert_eq!(client.touch((0..10).rev()), []);
    client.save(20..21);
    assert_eq!(client.load(0..10), 8);
}

#[test]
fn workers_that_share_a_folder_keep_one_cap_and_see_only_whole_entries() {
    let folder = holding(20);
    std::thread::scope(|scope| {
        for worker in 0..4 {
            let client = folder.client();
            scope.spawn(move || {
                for first in (0..200).step_by(5).map(|first| first + 3 * worker) {
                    client.save(first..first + 5);
                    client.load(first..first + 10);
                }
                let counters = client.store.counters();
                assert_eq!((counters.damaged, counters.errors), (0, 0));
            });
        }
    });
    assert!((10..=20).contains(&present(&folder).len()), "{:?}", present(&folder));
}

#[test]
fn the_cap_holds_after_a_damaged_ledger_a_crash_or_a_lower_setting() {
    let mut folder = holding(10);
    let client = folder.client();
    client.save(0..10);
    fs::write(folder.root.path().join("v1/ledger"), [0; 16]).unwrap();
    fs::write(folder.root.path().join("v1/incoming"), "half an entry").unwrap();
    client.save(10..12);
    assert_eq!(present(&folder), Vec::from_iter(2..12));
    folder.max_bytes = ENTRY_BYTES;
    folder.client().save(20..23);
    assert_eq!(present(&folder), [22]);
}

#[test]
fn a_failed_write_is_counted_and_writing_resumes_even_in_a_deleted_folder() {
    let folder = Folder::new();
    let client = folder.client();
    // Writes to it fail as on a full disk.
    fs::remove_file(folder.root.path().join("v1/ledger")).unwrap();
    std::os::unix::fs::symlink("/dev/full", folder.root.path().join("v1/ledger")).unwrap();
    client.save(0..2);
    assert_eq!((client.store.counters().errors, client.load(0..2)), (1, 0));

    fs::remove_dir_all(folder.root.path()).unwrap();
    client.save(0..2);
    assert_eq!(client.load(0..2), 2);
    assert_eq!(fs::metadata(folder.path(0)).unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn a_load_ends_at_its_deadline_and_writes_nothing_later() {
    let folder = Folder::new();
    let client = folder.client();
    client.save(0..2);
    let entry = folder.read(0);
    make_hang(&folder, 0);
    assert_eq!(client.load_within(0..1, Duration::from_millis(500)), 0);
    assert_eq!(client.store.counters().late, 1);
    assert_eq!(client.load(1..2), 1, "other loads go on");

    fs::write(folder.path(0), entry).unwrap();
    drop(client.store);
    // The channel closes when the last of the store's threads has left.
    assert_eq!(client.events.iter().count(), 0);
    assert_eq!(client.memory.page(0), [0; PAGE_BYTES]);
}

#[test]
fn while_the_disk_hangs_a_cancel_gives_pages_back_and_no_load_waits() {
    let folder = Folder::new();
    let client = folder.client();
    client.save(0..2);
    make_hang(&folder, 0);
    client.store.save(5, named(0..2));
    client.store.cancel(5);
    assert_eq!(client.events.try_recv(), Ok(StoreEvent::Saved { id: 5, pages: 0 }));

    eventually("both readers hang", || {
        client.load_within(0..1, Duration::from_millis(20));
        client.store.counters().refused > 0
    });
    client.store.load(6, named(1..2), LONG);
    assert_eq!(client.events.try_recv(), Ok(StoreEvent::Loaded { id: 6, pages: 0 }));
}

#[test]
fn a_full_queue_refuses_at_once_and_closing_gives_every_page_back() {
    let folder = Folder::new();
    // Another client, because a save keeps its place in the queue until just after its event.
    folder.client().save(0..1);
    let client = folder.client();
    make_hang(&folder, 0);
    (0..=1024).for_each(|id| client.store.save(id, named(0..2)));
    assert_eq!(client.events.recv_timeout(LONG), Ok(StoreEvent::Saved { id: 1024, pages: 0 }));
    assert_eq!(client.store.counters().refused, 2);
    assert!(!client.store.close(Duration::from_millis(10)));
    assert_eq!(client.events.try_iter().count(), 1024);
}

#[test]
fn an_unusable_folder_or_cap_is_refused_by_name() {
    let folder = Folder::new();
    let path = folder.root.path().join("file");
    fs::write(&path, "").unwrap();
    let refusal = |config| Client::open(config).err().unwrap().to_string();
    assert!(refusal(StoreConfig::Folder { path: path.clone(), max_bytes: 1 << 20 }).contains(path.to_str().unwrap()));
    assert!(refusal(StoreConfig::Folder { path, max_bytes: ENTRY_BYTES - 1 }).contains("holds no page"));
}
