//! What a process and its children use, as `/proc` tells it.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

/// A process, with all that it has started.
#[derive(Clone, Copy)]
pub struct Family(pub u32);

impl Family {
    /// Processor time so far, also that of children which have ended.
    pub fn seconds(self) -> f64 {
        let own_and_reaped = |pid| stat(&format!("/proc/{pid}")).into_iter().skip(11).take(4);
        let ticks: f64 = self.members().into_iter().flat_map(own_and_reaped).map(|it| it.parse::<f64>().unwrap()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }

    /// Whether any thread runs or wants to. Unlike a rate, this holds on a busy machine too.
    pub fn is_working(self) -> bool {
        self.members().into_iter().flat_map(threads).any(|thread| stat(&thread).first().is_some_and(|it| it == "R"))
    }

    /// The most that the process itself has had resident since the last call.
    pub fn take_peak_mib(self) -> u64 {
        let peak = mib(self.0, "VmHWM:");
        fs::write(format!("/proc/{}/clear_refs", self.0), "5").expect("the process has ended");
        peak
    }

    /// Kills the process if its family ever holds more than `cap_mib`. A limit on address space would not do, since
    /// the allocator reserves far more than it uses.
    pub fn cap_memory(self, cap_mib: u64) {
        std::thread::spawn(move || {
            while mib(self.0, "VmRSS:") > 0 {
                let members = self.members();
                if members.iter().map(|&pid| mib(pid, "VmRSS:")).sum::<u64>() > cap_mib {
                    eprintln!("killing process {}, which has passed the cap of {cap_mib} MiB", self.0);
                    members
                        .iter()
                        .flat_map(|&pid| Pid::from_raw(pid as i32))
                        .for_each(|pid| _ = kill_process(pid, Signal::KILL));
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        });
    }

    fn members(self) -> Vec<u32> {
        let lists = threads(self.0).flat_map(|thread| fs::read_to_string(format!("{thread}/children")));
        let children = lists.flat_map(|list| list.split_whitespace().flat_map(str::parse).collect::<Vec<_>>());
        children.flat_map(|child| Self(child).members()).chain([self.0]).collect()
    }
}

fn threads(pid: u32) -> impl Iterator<Item = String> {
    fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path().display().to_string())
}

/// The fields after the name, or none if it has ended.
fn stat(folder: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("{folder}/stat")).unwrap_or_default();
    text.rsplit(')').next().unwrap().split_whitespace().take(15).map(str::to_owned).collect()
}

fn mib(pid: u32, label: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok());
    kibibytes.unwrap_or(0u64).div_ceil(1024)
}
