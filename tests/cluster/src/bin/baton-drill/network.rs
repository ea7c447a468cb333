//! Hosts on a bridge, all inside network namespaces that end with this process.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use baton_tests::{Host, Process, Program};

const INSIDE: &str = "DRILL_HAS_OWN_NETWORK";

pub struct Network {
    /// Each keeps one host's namespace alive while its worker is restarted.
    holders: Vec<Process>,
}

impl Network {
    /// The bridge's own address, for etcd and the router.
    pub const HUB: Host = Host { ip: std::net::IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1)), namespace_of: None };

    /// Starts this program again in an empty network namespace, unless it is in one already.
    pub fn enter() {
        if env::var_os(INSIDE).is_some() {
            return;
        }
        let mut unshare = Command::new("unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        let error =
            unshare.arg("--net").arg(env::current_exe().unwrap()).args(env::args_os().skip(1)).env(INSIDE, "1").exec();
        panic!("cannot run unshare (Debian: util-linux): {error}");
    }

    pub async fn build(hosts: usize) -> Self {
        let hub = Self::HUB;
        run(hub, "ip link set dev lo up").await;
        run(hub, "ip link add name hub up type bridge").await;
        run(hub, &format!("ip address add {}/24 dev hub", hub.ip)).await;

        let mut network = Self { holders: Vec::new() };
        let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        for index in 0..hosts {
            let holder = Program::new("unshare").args(&["--net", "sleep", "infinity"]).start("namespace");
            let pid = holder.pid();
            holder.until("to exist", async || namespace(pid) != namespace(std::process::id())).await;
            network.holders.push(holder);

            let host = network.host(index);
            run(hub, &format!("ip link add name port{index} up type veth peer name eth0 netns {pid}")).await;
            network.heal(index).await;
            run(host, "ip link set dev lo up").await;
            run(host, "ip link set dev eth0 up").await;
            run(host, &format!("ip address add {}/24 dev eth0", host.ip)).await;
        }
        network
    }

    pub fn host(&self, index: usize) -> Host {
        Host { ip: Ipv4Addr::new(10, 77, 0, 2 + index as u8).into(), namespace_of: Some(self.holders[index].pid()) }
    }

    /// Its packets vanish, with no error at either end.
    pub async fn cut_off(&self, index: usize) {
        run(Self::HUB, &format!("ip link set dev port{index} nomaster")).await;
    }

    /// Hosts so marked reach the hub and all other hosts, but not each other.
    pub async fn estrange(&self, index: usize) {
        run(Self::HUB, &format!("bridge link set dev port{index} isolated on")).await;
    }

    pub async fn heal(&self, index: usize) {
        run(Self::HUB, &format!("ip link set dev port{index} master hub")).await;
        run(Self::HUB, &format!("bridge link set dev port{index} isolated off")).await;
    }
}

async fn run(host: Host, command: &str) {
    let words: Vec<&str> = command.split(' ').collect();
    let (status, output) = Program::new(words[0]).args(&words[1..]).on(host).output().await;
    assert!(status.success(), "`{command}` failed (Debian: iproute2): {output}");
}
