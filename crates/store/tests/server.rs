//! A Redis server that dies, freezes, fills up or refuses us.

use std::time::Duration;

use baton_store::{RedisMemory, RedisUrl, StoreConfig, StoreEvent, check_redis};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::client::{Client, LONG, eventually, name, named};
use crate::places::{Place, Server};

#[test]
fn a_dead_server_is_a_miss_and_a_count_until_it_is_back() {
    let mut server = Server::new();
    let client = server.client();
    client.save(0..4);
    server.kill();
    assert_eq!([client.load(0..4), server.client().load(0..4)], [0, 0]);
    client.save(4..8);
    assert_eq!(client.store.counters().errors, 2);

    server.restart();
    eventually("the store works again", || {
        client.save(0..4);
        client.load(0..4) == 4
    });
}

#[test]
fn a_restart_between_calls_costs_no_error() {
    let mut server = Server::new();
    let client = server.client();
    client.save(0..4);
    server.restart();
    client.save(0..4);
    assert_eq!((client.load(0..4), client.store.counters().errors), (4, 0));
}

#[test]
fn a_frozen_server_holds_no_page_and_its_late_answers_confuse_nothing() {
    let server = Server::new();
    let client = server.client();
    client.save(0..8);
    assert_eq!(client.load(0..8), 8);
    let pid = Pid::from_child(&server.process);
    kill_process(pid, Signal::STOP).unwrap();
    waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    assert_eq!(client.load_within(0..32, Duration::from_millis(50)), 0);
    // Were each of a batch's replies waited for in turn, this would end at its deadline, with no timeout seen.
    client.save(8..72);
    client.store.load(4, named(0..4), LONG);
    assert_eq!(client.events.try_recv(), Ok(StoreEvent::Loaded { id: 4, pages: 0 }), "loads no longer wait");

    kill_process(pid, Signal::CONT).unwrap();
    eventually("the store works again", || client.load(4..8) == 4);
    let counters = client.store.counters();
    assert!(counters.errors > 0 && counters.damaged == 0, "{counters:?}");
}

#[test]
fn a_full_server_refuses_writes_and_still_serves_reads() {
    let server = Server::new();
    let client = server.client();
    client.save(0..4);
    server.run::<()>(redis::cmd("CONFIG").arg(&["SET", "maxmemory", "1"]));
    client.save(4..8);
    assert_eq!((client.load(0..8), client.store.counters().errors), (4, 1));
    let refusal = check_redis(server.url("secret").parse().unwrap()).unwrap_err().to_string();
    assert_eq!(refusal.matches("maxmemory").count(), 1, "{refusal}");
}

#[test]
fn a_server_that_evicts_only_keys_that_expire_can_evict_ours() {
    let server = Server::new();
    server.run::<()>(redis::cmd("CONFIG").arg(&["SET", "maxmemory-policy", "volatile-lru"]));
    let memory = check_redis(server.url("secret").parse().unwrap()).unwrap();
    assert_eq!(memory, Some(RedisMemory { max_bytes: 0, policy: "volatile-lru".into() }));
    assert_eq!(server.run::<usize>(&redis::cmd("DBSIZE")), 0, "the check leaves nothing");

    server.client().save(0..1);
    assert!(server.run::<i64>(redis::cmd("TTL").arg(format!("baton:page:v1:{}", name(0)))) > 29 * 24 * 3600);
}

#[test]
fn a_wrong_password_is_a_count_and_no_password_is_ever_printed() {
    let server = Server::new();
    let client = Client::open(StoreConfig::Redis(server.url("wrong").parse().unwrap())).unwrap();
    client.save(0..1);
    assert_eq!(client.store.counters().errors, 1);

    let config = StoreConfig::Redis("redis://user:hunter2@localhost:1234/3".parse().unwrap());
    let refusal = "http://user:hunter2@localhost".parse::<RedisUrl>().unwrap_err();
    assert!(!format!("{config} {config:?} {refusal}").contains("hunter2"));
    assert!("rediss://localhost".parse::<RedisUrl>().is_err());
}
