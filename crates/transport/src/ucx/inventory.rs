//! What UCX can do on this machine.

use std::net::{IpAddr, Ipv4Addr};
use std::{ffi::CStr, fmt, ptr};

use rustix::process::{Resource as Limit, getrlimit};
use serde::{Deserialize, Serialize};

use super::{Error, UcxContext, library};

/// A family of UCX transports, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    /// Reliable RDMA connections: the only medium on which the sender writes the pages itself.
    Verbs,
    SharedMemory,
    /// UCX's own tcp.
    Socket,
}

impl Medium {
    pub const ALL: [Self; 3] = [Self::Verbs, Self::SharedMemory, Self::Socket];

    pub(super) fn of(transport: &str) -> Option<Self> {
        match transport {
            "sysv" | "posix" => Some(Self::SharedMemory),
            "tcp" => Some(Self::Socket),
            // Not `rc_gda`, with which a GPU's kernels drive the card.
            "rc_verbs" | "rc_mlx5" => Some(Self::Verbs),
            _ => None,
        }
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Verbs => "RDMA",
            Self::SharedMemory => "UCX shared memory",
            Self::Socket => "UCX tcp",
        })
    }
}

/// One transport on one device, such as `rc_verbs` on `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub transport: String,
    pub device: String,
}

impl Resource {
    /// `None` for transports that carry no pages.
    pub fn medium(&self) -> Option<Medium> {
        Medium::of(&self.transport)
    }
}

#[derive(Clone, Debug)]
pub struct Inventory {
    /// Major, minor and release.
    pub version: [u32; 3],
    /// Those that `UCX_TLS` and `UCX_NET_DEVICES` allow.
    pub resources: Vec<Resource>,
}

impl Inventory {
    /// Loads UCX and asks it. Opens no port.
    pub fn take() -> Result<Self, Error> {
        let description = UcxContext::with_settings(baton_ucx_sys::UCP_FEATURE_AM, &[])?.describe();
        Ok(Self { version: library()?.version(), resources: parse_resources(&description) })
    }

    pub(super) fn has(&self, transport: &str) -> bool {
        self.resources.iter().any(|resource| resource.transport == transport)
    }

    /// The names of the devices that offer `medium`, each once.
    pub fn devices(&self, medium: Medium) -> Vec<&str> {
        let offering = self.resources.iter().filter(|resource| resource.medium() == Some(medium));
        let mut devices: Vec<&str> = offering.map(|resource| resource.device.as_str()).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }
}

/// The bytes that this process may pin, which for RDMA must cover the KV pool; `None` if unlimited.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Limit::Memlock).current
}

/// Reads lines such as `#  resource 1  :  md 1  dev 1  flags -- tcp/lo`.
fn parse_resources(description: &str) -> Vec<Resource> {
    let lines = description.lines().filter(|line| line.split_whitespace().nth(1) == Some("resource"));
    lines
        .filter_map(|line| line.split_whitespace().find_map(|word| word.split_once('/')))
        .map(|(transport, device)| Resource { transport: transport.into(), device: device.into() })
        .collect()
}

/// The interface on which UCX would listen at `address` and nowhere else. UCX takes an interface's first address of a
/// family, so any other address has none; nor has `::1`, which UCX skips.
pub(super) fn interface_at(address: IpAddr) -> Option<String> {
    let mut interfaces = interface_addresses();
    interfaces.retain(|(_, other)| match other {
        IpAddr::V4(_) => address.is_ipv4(),
        IpAddr::V6(other) => address.is_ipv6() && !other.is_unicast_link_local() && !other.is_loopback(),
    });
    let position = interfaces.iter().position(|(_, other)| *other == address)?;
    let name = &interfaces[position].0;
    interfaces[..position].iter().all(|(earlier, _)| earlier != name).then(|| name.clone())
}

fn interface_addresses() -> Vec<(String, IpAddr)> {
    let mut found = Vec::new();
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid until it is freed, and each address has the type that its family names.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    Ipv4Addr::from((*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()).into()
                }
                Some(libc::AF_INET6) => IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr),
                _ => continue,
            };
            found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address));
        }
        libc::freeifaddrs(list);
    }
    found
}
