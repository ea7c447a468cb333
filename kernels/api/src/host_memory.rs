//! Finds how much host memory this process may have. Linux grants more than that, and then kills the process.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Free memory is looked at once for this many bytes, and this many more must stay free.
const STRIDE: usize = 64 << 20;

/// Returns the machine's memory, or the container's limit if that is lower.
pub fn host_memory_bytes() -> Option<usize> {
    let limits = own_limit_files().into_iter().filter_map(|file| limit(&file));
    of_machine("MemTotal:").into_iter().chain(limits).min()
}

fn free_bytes() -> Option<usize> {
    let room = |file: PathBuf| {
        let counts = fs::read_to_string(file.with_file_name("memory.stat")).ok()?;
        Some(limit(&file)?.saturating_sub(held_bytes(&counts)))
    };
    of_machine("MemAvailable:").into_iter().chain(own_limit_files().into_iter().filter_map(room)).min()
}

/// Refuses a further copy of the weights before it costs a serving worker its life. It keeps looking while the copy grows,
/// since the machine's other workers make theirs at the same time.
pub struct HostRoom {
    granted: usize,
    free_bytes: fn() -> Option<usize>,
}

impl Default for HostRoom {
    fn default() -> Self {
        Self { granted: STRIDE, free_bytes }
    }
}

impl HostRoom {
    /// Call it before this many more bytes are written.
    pub fn take(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.granted {
            let wanted = bytes.max(STRIDE);
            if let Some(free) = (self.free_bytes)().filter(|&free| free < wanted + STRIDE) {
                let free = free >> 20;
                return Err(Error::OutOfMemory(format!(
                    "the host has only {free} MiB left for this copy of the weights"
                )));
            }
            self.granted = wanted;
        }
        self.granted -= bytes;
        Ok(())
    }
}

fn field(text: &str, name: &str) -> Option<usize> {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

fn of_machine(name: &str) -> Option<usize> {
    Some(field(&fs::read_to_string("/proc/meminfo").ok()?, name)? * 1024)
}

fn limit(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// Sums what a cgroup's `memory.stat` lists as not reclaimable, under the names of either version.
fn held_bytes(counts: &str) -> usize {
    let either = |names: [&str; 2]| names.into_iter().find_map(|name| field(counts, name)).unwrap_or(0);
    either(["total_rss", "anon"]) + either(["total_shmem", "shmem"])
}

fn own_limit_files() -> Vec<PathBuf> {
    limit_files(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
}

/// Lists every file that could hold a memory limit on this process, in both versions of cgroups.
fn limit_files(groups: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for line in groups.lines() {
        let (root, group, file) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", group, "memory.max"),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"),
            _ => continue,
        };
        files.extend(
            Path::new(group).ancestors().map(|group| PathBuf::from(format!("{root}{}/{file}", group.display()))),
        );
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_any_enclosing_group_counts() {
        let files = limit_files("4:memory:/pods\n3:cpu:/pods\n0::/");
        let v1 = ["/sys/fs/cgroup/memory/pods/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
        assert_eq!(files, [v1[0], v1[1], "/sys/fs/cgroup/memory.max"].map(PathBuf::from));
    }

    #[test]
    fn cached_files_count_as_free_and_shared_memory_does_not() {
        assert_eq!(held_bytes("anon 100\nfile 5000\nshmem 20\nanon_thp 7\n"), 120);
        assert_eq!(held_bytes("rss 1\nshmem 2\ntotal_cache 5000\ntotal_rss 100\ntotal_shmem 20\n"), 120);
        assert!(free_bytes().unwrap() < host_memory_bytes().unwrap());
    }

    #[test]
    fn a_copy_that_would_fill_the_host_is_refused() {
        let mut room = HostRoom { free_bytes: || Some(200 << 20), ..HostRoom::default() };
        room.take(100 << 20).unwrap();
        assert!(room.take(150 << 20).unwrap_err().to_string().contains("only 200 MiB left"));
    }
}
