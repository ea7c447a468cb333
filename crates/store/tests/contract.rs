//! What holds for every back end.

use baton_kv::PageId;
use baton_store::{StoreCounters, StoreEvent};

use crate::client::{LONG, name, named};
use crate::places::Place;

macro_rules! in_every_place {
    ($($test:ident,)*) => {
        mod folder {
            $(#[test] fn $test() { super::$test::<crate::places::Folder>() })*
        }
        mod redis {
            $(#[test] fn $test() { super::$test::<crate::places::Server>() })*
        }
    };
}

in_every_place! {
    pages_come_back_after_a_restart_up_to_the_first_miss,
    a_page_that_is_present_is_not_written_again,
    a_touch_follows_earlier_saves_and_tells_what_is_missing,
    a_clean_stop_finishes_queued_writes,
    a_job_stops_before_a_page_that_is_in_use,
    a_damaged_entry_is_a_miss_and_a_count_and_is_then_mended,
    the_version_1_entry_still_opens_and_is_what_we_write,
}

fn pages_come_back_after_a_restart_up_to_the_first_miss<P: Place>() {
    let place = P::new();
    let writer = place.client();
    writer.save(0..70);
    writer.save(71..80);
    drop(writer);
    let reader = place.client();
    assert_eq!([reader.load(0..80), reader.load(70..80), reader.load(75..76), reader.load(0..0)], [70, 0, 1, 0]);
    assert_eq!(reader.store.counters(), StoreCounters { hits: 71, misses: 20, ..StoreCounters::default() });
}

fn a_page_that_is_present_is_not_written_again<P: Place>() {
    let place = P::new();
    place.client().save(10..50);
    let client = place.client();
    client.save(0..60);
    assert_eq!((client.store.counters().written, client.load(0..60)), (20, 60));
}

fn a_touch_follows_earlier_saves_and_tells_what_is_missing<P: Place>() {
    let place = P::new();
    let client = place.client();
    client.store.save(1, named(2..50));
    client.store.touch(2, (0..51).rev().map(name).collect());
    let events = [(); 2].map(|()| client.events.recv_timeout(LONG).unwrap());
    assert_eq!(
        events,
        [StoreEvent::Saved { id: 1, pages: 48 }, StoreEvent::Touched { id: 2, missing: [50, 1, 0].map(name).into() }]
    );
}

fn a_clean_stop_finishes_queued_writes<P: Place>() {
    let place = P::new();
    let writer = place.client();
    writer.memory.fill(0..200);
    (0..200).for_each(|page| writer.store.save(page.into(), named(page..page + 1)));
    assert!(writer.store.close(LONG));
    assert_eq!(writer.events.try_iter().count(), 200);
    assert_eq!(place.client().load(0..200), 200);
}

fn a_damaged_entry_is_a_miss_and_a_count_and_is_then_mended<P: Place>() {
    let place = P::new();
    let client = place.client();
    client.save(0..4);
    let intact = place.read(2);
    let altered = |at: usize, to: u8| [&intact[..at], &[to], &intact[at + 1..]].concat();
    let damages = [
        ("truncated", intact[..intact.len() - 1].to_vec()),
        ("lengthened", [&intact[..], &[0; 1000]].concat()),
        ("a flipped bit", altered(60, intact[60] ^ 1)),
        ("a later version", altered(7, 2)),
        ("zeroed by a power cut", vec![0; intact.len()]),
        ("another page's entry", place.read(3)),
    ];
    for (count, (damage, entry)) in (1..).zip(damages) {
        place.write(2, &entry);
        assert_eq!((client.load(0..4), client.store.counters().damaged), (2, count), "{damage}");
        client.save(0..4);
        assert_eq!(client.load(0..4), 4, "{damage}");
    }
}

fn the_version_1_entry_still_opens_and_is_what_we_write<P: Place>() {
    let entry = include_bytes!("data/entry-v1.bin");
    let (old, new) = (P::new(), P::new());
    old.write(0xab, entry);
    assert_eq!(old.client().load(0xab..0xac), 1);
    new.client().save(0xab..0xac);
    assert_eq!(new.read(0xab), entry);
}

fn a_job_stops_before_a_page_that_is_in_use<P: Place>() {
    let place = P::new();
    let client = place.client();
    client.save(0..4);
    let reader = client.memory.0.read(PageId(2)).unwrap();
    client.store.load(1, named(0..4), LONG);
    assert_eq!(client.events.recv_timeout(LONG), Ok(StoreEvent::Loaded { id: 1, pages: 2 }));
    drop(reader);
    let _writer = client.memory.0.write(PageId(5)).unwrap();
    client.store.save(2, named(4..8));
    assert_eq!(client.events.recv_timeout(LONG), Ok(StoreEvent::Saved { id: 2, pages: 1 }));
    assert_eq!(client.store.counters().errors, 2);
}
